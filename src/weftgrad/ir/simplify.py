"""Rules that simplify elementwise expressions, in the tensor graph and in kernels alike.

There is no fast-math: a rule must give the same bits for every input, NaN, infinities and the
sign of zero included. That is why `x * 0`, `x - x` and `x + 0.0` stay as they are for floats.
Only a NaN's own sign and payload are free, as they are between processors.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from weftgrad.ir.dtype import DType, bool_
from weftgrad.ir.expr import (
    FALSE,
    TRUE,
    Binary,
    Bitcast,
    Cast,
    Const,
    Expr,
    Op,
    Unary,
    Where,
    const,
    is_const,
)
from weftgrad.ir.rewrite import RuleSet, rule

# A double holds enough bits that rounding its result again to a narrower float is exact.
_EXACT: dict[Op, Callable[..., Any]] = {
    Op.NEG: operator.neg,
    Op.ABS: abs,
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
}
_IDENTITIES = {Op.MUL: 1, Op.DIV: 1, Op.SUB: 0, Op.ADD: -0.0, Op.OR: 0, Op.XOR: 0}


@rule(Unary, Binary)
def fold_constants(node: Unary | Binary) -> Expr | None:
    values = [x.value for x in node.inputs if isinstance(x, Const)]
    if len(values) < len(node.inputs):
        return None
    if node.op is Op.DIV and node.dtype.is_float and values[1] != 0:
        return const(values[0] / values[1], node.dtype)
    if node.op is Op.NOT and node.dtype is bool_:
        return const(not values[0], bool_)
    return const(_EXACT[node.op](*values), node.dtype) if node.op in _EXACT else None


@rule(Cast)
def fold_constant_cast(node: Cast) -> Expr | None:
    """Only where the value is kept, so that rounding and overflow are defined in one place."""
    if isinstance(node.x, Const) and (node.dtype.is_float or math.isfinite(node.x.value)):
        folded = const(node.x.value, node.dtype)
        return folded if folded.value == node.x.value else None
    return None


@rule(Binary)
def drop_identity_operand(node: Binary) -> Expr | None:
    """x * 1, x / 1, x - 0, x + -0.0, x & true, x | false -> x."""
    identity = _IDENTITIES.get(node.op)
    if node.op is Op.AND and node.dtype is bool_:
        identity = True
    if identity is None:
        return None
    if is_const(node.b, identity):
        return node.a
    return node.b if node.op not in (Op.DIV, Op.SUB) and is_const(node.a, identity) else None


@rule(Binary)
def multiply_by_exact_reciprocal(node: Binary) -> Expr | None:
    """x / 2**k -> x * 2**-k, which rounds the same way and is several times faster."""
    match node:
        case Binary(Op.DIV, x, Const(float(by))) if abs(math.frexp(by)[0]) == 0.5:
            inverse = const(1 / by, node.dtype)
            return x * inverse if inverse.value * by == 1 else None
    return None


@rule(Unary)
def cancel_double_negation(node: Unary) -> Expr | None:
    match node:
        case Unary(Op.NEG | Op.NOT as outer, Unary(inner, x)) if inner is outer:
            return x
    return None


@rule(Where)
def pick_known_branch(node: Where) -> Expr | None:
    known = node.condition is TRUE or node.yes is node.no
    picked = node.yes if known else node.no if node.condition is FALSE else None
    return picked if picked is not None and picked.shape == node.shape else None


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if narrow.is_float:
        is_wider = wide.is_float and wide.bitsize > narrow.bitsize
        return is_wider and wide.mantissa >= narrow.mantissa and wide.bias >= narrow.bias
    return not wide.is_float and wide.min <= narrow.min and narrow.max <= wide.max


@rule(Cast, Bitcast)
def drop_round_trip(node: Cast | Bitcast) -> Expr | None:
    """Widening and narrowing again changes nothing. The other way round rounds, and must stay."""
    if node.x.dtype is node.dtype:
        return node.x
    match node:
        case Cast(Cast(x, middle), dtype) if x.dtype is dtype and _holds(middle, dtype):
            return x
        case Bitcast(Bitcast(x), dtype):
            return x.bitcast(dtype)
    return None


SIMPLIFY = RuleSet(
    fold_constants,
    fold_constant_cast,
    drop_identity_operand,
    multiply_by_exact_reciprocal,
    cancel_double_negation,
    pick_known_branch,
    drop_round_trip,
)
