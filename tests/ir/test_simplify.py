"""No simplifier rule changes a result: expressions are evaluated by NumPy before and after."""

import itertools

import numpy as np
import pytest
from edge_values import NUMPY, assert_same, cast_by_torch, edges

from weftgrad import dtypes
from weftgrad.errors import DTypeError
from weftgrad.ir.dtype import widened
from weftgrad.ir.expr import FALSE, TRUE, Binary, Bitcast, Cast, Const, Op, Unary, Where, const
from weftgrad.ir.graph.primitives import Placeholder
from weftgrad.ir.rewrite import rewrite, tracing_rules
from weftgrad.ir.simplify import SIMPLIFY


def divide(a, b):
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, 0, (a - np.fmod(a, b)) // b).astype(a.dtype)


UNARY = {Op.NEG: np.negative, Op.ABS: np.abs, Op.NOT: np.invert}
BINARY = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: divide,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
}


def evaluate(node, x):
    """With the array `x` for the Placeholder."""
    operands = [evaluate(operand, x) for operand in node.inputs]
    match node:
        case Placeholder():
            return x
        case Const(value, dtype):
            return np.full(x.shape, value, NUMPY[dtype])
        case Cast(_, dtype):
            return cast_by_torch(operands[0], dtype)
        case Bitcast(_, dtype):
            return operands[0].view(NUMPY[dtype])
        case Where():
            return np.where(*operands)
    wide = [operand.astype(NUMPY[widened(node.inputs[0].dtype)]) for operand in operands]
    result = (UNARY | BINARY)[node.op](*wide)
    return result if result.dtype == NUMPY[node.dtype] else cast_by_torch(result, node.dtype)


def candidates(dtype):
    """Everything that a rule might match, and its near misses, as (node class, *fields)."""
    x = Placeholder(dtype, ())
    constants = [const(value, dtype) for value in edges(dtype).tolist()]
    for op, operand in itertools.product(UNARY, [x, *constants]):
        yield Unary, op, operand
    for outer, inner in itertools.product(UNARY, UNARY):
        yield lambda a, b: Unary(a, Unary(b, x)), outer, inner
    for op, (i, c) in itertools.product(BINARY, enumerate(constants)):
        yield from ((Binary, op, *pair) for pair in [(x, c), (c, x), (x, x), (c, c)])
        yield from ((Binary, op, c, other) for other in constants[i % 7 :: 7])
    for condition in (TRUE, FALSE, x.ne(0)):
        yield from ((Where, condition, *pair) for pair in [(x, x), (x, constants[1])])
    for other in dtypes.all:
        yield Cast, Cast(x, other), dtype
        yield lambda middle: Bitcast(Bitcast(x, middle), dtype), other
        yield from ((Cast, c, other) for c in constants)


def simplified(dtype):
    for make, *fields in candidates(dtype):
        try:
            before = make(*fields)
        except DTypeError:
            continue
        if (after := rewrite(before, SIMPLIFY)) is not before:
            yield before, after


@pytest.mark.parametrize("dtype", dtypes.all, ids=str)
def test_no_rule_changes_a_result(dtype):
    x = edges(dtype)
    if dtype.bitsize == 8:
        x = np.arange(256, dtype=np.uint8).view(x.dtype)
    with np.errstate(all="ignore"):
        for before, after in simplified(dtype):
            got, want = evaluate(after, x), evaluate(before, x)
            if got.dtype != want.dtype or got.tobytes() != want.tobytes():  # Unless they are NaN.
                assert_same(got, want, f"{before} became {after}")


def test_the_candidates_reach_every_rule():
    with tracing_rules() as fired:
        list(simplified(dtypes.float32))
    assert set(fired) == {rule.name for rule in SIMPLIFY.rules}


def test_what_must_stay():
    x = Placeholder(dtypes.float32, ())
    narrowed = x.cast(dtypes.float16).cast(dtypes.float32)
    for node in (x * 0, x - x, x / x, x + 0.0, 0 - x, x / 3, x / 2.0**-149, narrowed):
        assert rewrite(node, SIMPLIFY) is node
