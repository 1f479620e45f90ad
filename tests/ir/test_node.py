"""Interning, the walks and the rewriter."""

import copy
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import float32, int32
from weftgrad.ir.expr import Binary, Op, Unary, Where, const
from weftgrad.ir.index import Var
from weftgrad.ir.kernel.available import Available
from weftgrad.ir.kernel.statements import Buffer, Load, Local
from weftgrad.ir.node import digest, find, substitute, walk
from weftgrad.ir.rewrite import RuleSet, rewrite, rule, tracing_rules
from weftgrad.ir.simplify import SIMPLIFY

x, y = Local("x", float32), Local("y", float32)


def chain(start, step, length=5000):
    for _ in range(length):
        start = step(start)
    return start


def test_equal_structure_is_one_object():
    assert x * y + 1 is Local("x", float32) * y + 1
    assert x * y is not y * x
    assert Where(x < y, x, y) is Where(x < y, x, no=y, rare=False)
    assert copy.deepcopy(x + y) is x + y


def test_constants_differ_by_their_bits():
    assert const(0.0, float32) is not const(-0.0, float32)
    assert const(math.nan, float32) is const(float("nan"), float32)
    assert const(1, int32) is not const(1, float32)


def test_nodes_are_immutable_and_replace_makes_another():
    with pytest.raises(AttributeError, match="immutable"):
        x.name = "z"
    assert (x + y).replace(op=Op.MUL) is x * y


@pytest.mark.parametrize(
    "build",
    [
        lambda: Local("x", float32, lanes=4),
        lambda: Local("x", float32, name="y"),
        lambda: Local("x"),
        lambda: Local("x", float32, (), 4),
        lambda: x.replace(lanes=4),
    ],
)
def test_wrong_fields_are_refused(build):
    with pytest.raises(TypeError, match="name, dtype, shape"):
        build()


def test_an_unused_node_is_freed_at_once():
    reference = weakref.ref(Local("brief", float32) + 1)
    assert reference() is None


def test_threads_get_the_same_objects():
    def build(_):
        return [Local(f"shared{n}", float32) + n for n in range(2000)]

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(build, range(4))
    assert all(a is b for other in others for a, b in zip(first, other, strict=True))


def test_walks_need_no_recursion():
    deep = chain(x, lambda node: abs(node) * 1)
    assert len(walk(deep)) == 10_002
    assert substitute(deep, {x: y}) is chain(y, lambda node: abs(node) * 1)
    assert rewrite(deep, SIMPLIFY) is chain(x, abs)
    assert digest(deep) != digest(deep.a)
    assert len(repr(deep)) < 200


def test_a_shared_node_is_visited_once():
    doubled = chain(x, lambda node: node + node, 200)  # 2**200 paths.
    assert len(find(Binary, doubled)) == 200
    assert substitute(doubled, {x: y}).symbols == {y}
    assert rewrite(doubled, SIMPLIFY) is doubled


def test_children_come_before_parents():
    assert walk((x + y) * x) == [x, y, x + y, (x + y) * x]


def test_substitution_is_simultaneous_and_restores_normal_forms():
    assert substitute((x - y, (x,)), {x: y, y: x}) == (y - x, (y,))
    assert substitute(abs(x + y), {x + y: x}) is abs(x)
    i, j = Var("i", 0, 99), Var("j", 0, 3)
    assert substitute(i // 4, {i: 4 * j + 1}) is j


def test_digest_is_the_same_in_another_process():
    source = """
        from weftgrad.ir.dtype import float32
        from weftgrad.ir.kernel.statements import Local
        from weftgrad.ir.node import digest
        print(digest(Local("x", float32) * Local("y", float32) + 1))"""
    assert run_python(source, PYTHONHASHSEED=1).strip() == digest(x * y + 1)
    assert len({digest(n) for n in (x * y + 1, y * x + 1, x * y + 2, x + 0.0, x + -0.0)}) == 5


@rule(Binary)
def subtraction_to_addition(node):
    return node.a + -node.b if node.op is Op.SUB else None


@rule(Binary)
def addition_to_subtraction(node):
    negates = node.op is Op.ADD and isinstance(node.b, Unary)
    return node.a - node.b.x if negates else None


@rule(Unary)
def grow(node):
    return abs(node + 1)


def test_the_result_of_a_rule_is_rewritten_too():
    with tracing_rules() as fired:
        assert rewrite(x - -y, RuleSet(subtraction_to_addition) + SIMPLIFY) is x + y
    assert fired == {"subtraction_to_addition": 1, "cancel_double_negation": 1}


def test_rules_that_never_end_are_named():
    with pytest.raises(CompilerError, match=r"addition_to_subtraction, subtraction_to_addition$"):
        rewrite(x - y, RuleSet(subtraction_to_addition, addition_to_subtraction))
    with pytest.raises(CompilerError, match=r"loop: grow$"):
        rewrite(abs(x), RuleSet(grow))


def test_a_name_lasts_until_its_block_ends_or_its_inputs_change():
    names, load = Available(), Load(Buffer("b", float32, 4), 0)
    names[x + 1], names[load] = "outer", "loaded"
    with names.scope():
        names[y + 1] = "inner"
        names.overwrite([load.buffer])
        assert names[y + 1] == "inner"
    assert [node in names for node in (x + 1, y + 1, load)] == [True, False, False]
