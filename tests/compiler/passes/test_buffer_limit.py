"""The compiler keeps kernels within a target's `most_buffers`. These need no adapter."""

from dataclasses import replace
from functools import reduce

import pytest
from graph_support import ONE_CORE, assert_pass, assert_unchanged, inputs, module_of
from kernel_support import generated_kernels
from support import close, normal, stored

from weftgrad import Device
from weftgrad.compiler.passes.buffer_limit import REASON, limit_sources
from weftgrad.ir.dtype import float32
from weftgrad.ir.expr import Expr
from weftgrad.ir.kernel.statements import Local
from weftgrad.ir.node import postorder

LEAVES = a, b, c, d, e = [Local(name, float32) for name in "abcde"]


def newly_stored(result, most):
    nodes = postorder([result], lambda node: node.inputs)
    given = dict.fromkeys([*LEAVES, result], "given")
    chosen = limit_sources(nodes, given, most)
    assert list(chosen) == [node for node in nodes if node in chosen]
    return [node for node, reason in chosen.items() if reason == REASON]


def test_nothing_is_stored_while_the_sources_fit():
    assert newly_stored((a + b) * (a - c) * (b + c), most=3) == []


def test_a_chain_is_cut_as_late_as_it_can_be():
    assert newly_stored(reduce(Expr.__add__, LEAVES), most=3) == [a + b + c]


def test_the_operand_with_the_most_sources_is_stored():
    assert newly_stored((a + b) * (c + d + e), most=3) == [c + d + e]


def test_a_new_buffer_counts_for_readers_that_were_seen_before():
    shared = a + b
    early, late = shared * (a * b * c), shared * (d + e)
    # Once `shared` is stored for the sake of `late`, it is a fourth source of `early`.
    assert {shared, a * b * c} <= {*newly_stored(early + late, most=3)}


def test_a_node_with_too_many_operands_of_its_own_is_left_alone():
    assert newly_stored(a.fma(b, c), most=2) == []


def total(xs):
    return reduce(lambda x, y: x * 0.5 + y, xs)


PROGRAMS = {
    "chain": total,
    "views": lambda xs: total([x.T.flip(0) for x in xs]).T + total(xs),
    "rows": lambda xs: total(xs[:6]).softmax(1) * total(xs[6:]).sum(1, keepdim=True),
    "product": lambda xs: total(xs[:5]) @ total(xs[5:9]) + total(xs[9:]),
    "gather": lambda xs: total(xs[:6]).gather(1, total(xs[6:]).argmax(1, keepdim=True)),
    "broadcast": lambda xs: total([x[0].expand(500, 6) for x in xs]).sum(0),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("most", [4, 8])
def test_kernels_keep_to_the_limit(name, most):
    result = PROGRAMS[name]([stored(normal(6, 6, seed=i)) for i in range(12)])
    free = Device["CPU"].target
    assert max(len(k.arguments) for k in generated_kernels(result, free)) > most
    kernels = generated_kernels(result, replace(free, most_buffers=most))
    assert max(len(k.arguments) for k in kernels) <= most


def test_results_do_not_change(monkeypatch):
    def results():
        xs = [stored(normal(6, 6, seed=i)) for i in range(12)]
        return [PROGRAMS[name](xs).numpy() for name in ("views", "rows")]

    wanted, cpu = results(), Device["CPU"]
    limited = replace(cpu.target, most_buffers=4)
    monkeypatch.setattr(type(cpu), "target", limited, raising=False)
    for got, want in zip(results(), wanted, strict=True):
        close(got, want)


def test_an_expression_with_too_many_inputs_is_split():
    a, b, c, d = inputs(*[(4,)] * 4)
    module = module_of(a * b + c + d, target=replace(ONE_CORE, most_buffers=4))
    before = """
        %0: float32[4] = input(0)  # in n0: it is an input
        %1: float32[4] = input(1)  # in n1: it is an input
        %2: float32[4] = mul(%0, %1)
        %3: float32[4] = input(2)  # in n2: it is an input
        %4: float32[4] = add(%2, %3)
        %5: float32[4] = input(3)  # in n3: it is an input
        %6: float32[4] = add(%4, %5)  # in n4: it is a result, or a tensor of the program still holds it
        return %6"""
    after = """
        %0: float32[4] = input(0)  # in n0: it is an input
        %1: float32[4] = input(1)  # in n1: it is an input
        %2: float32[4] = mul(%0, %1)
        %3: float32[4] = input(2)  # in n2: it is an input
        %4: float32[4] = add(%2, %3)  # in n4: its reader would have more buffers than the device allows
        %5: float32[4] = input(3)  # in n3: it is an input
        %6: float32[4] = add(%4, %5)  # in n5: it is a result, or a tensor of the program still holds it
        return %6"""
    assert_pass("limit_buffers", module, before, after)


def test_a_target_without_a_limit_splits_nothing():
    module = module_of(sum(inputs(*[(4,)] * 40)))
    assert_unchanged("limit_buffers", module)
