"""How a template is chosen, and what a new one can count on."""

import itertools
import textwrap
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pytest
from kernel_support import generated_kernels, run_kernel
from support import check, normal, stored

from weftgrad import Device
from weftgrad.backends.cpu.processor import BASELINES
from weftgrad.codegen import loops, templates
from weftgrad.codegen.builder import Builder
from weftgrad.codegen.nest import Anchor, Fold, Nest
from weftgrad.codegen.templates import alternatives, cpu, generate
from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import float32
from weftgrad.ir.index import Axis
from weftgrad.ir.kernel.statements import Buffer, Load, Store
from weftgrad.ir.node import find

TARGET = replace(BASELINES["avx2"].target(1), winograd=2)
ROW, COLUMN = Axis("i", 3), Axis("j", 7)


def doubling(offset):
    store = Store(
        Buffer("out", float32, 21), 7 * ROW + COLUMN, Load(Buffer("x", float32, 21), offset) * 2
    )
    return Nest(Anchor.MAP, (ROW, COLUMN), (), (store,))


def giving(*names):
    return lambda nest, target: ([Builder(name, target).finish()] for name in names)


def test_the_first_template_that_accepts_is_used_and_the_search_gets_all(monkeypatch):
    monkeypatch.setitem(cpu.TEMPLATES, Anchor.MAP, (giving(), giving(*"abc"), giving("x")))
    nest = doubling(7 * ROW + COLUMN)
    assert [kernel.name for kernel in generate(nest, TARGET)] == ["a"]
    assert [kernel.name for (kernel,) in alternatives(nest, TARGET)] == list("axbc")


def test_later_candidates_are_not_built_unless_asked_for(monkeypatch):
    def endless(nest, target):
        for number in itertools.count():
            built.append(number)
            yield [Builder("k", target).finish()]

    built = []
    monkeypatch.setitem(cpu.TEMPLATES, Anchor.MAP, (endless, endless))
    generate(doubling(7 * ROW + COLUMN), TARGET)
    assert built == [0]


def test_a_nest_that_all_decline_is_an_error(monkeypatch):
    monkeypatch.setitem(cpu.TEMPLATES, Anchor.MAP, (giving(),))
    with pytest.raises(CompilerError, match="no template accepts map_3_7"):
        generate(doubling(7 * ROW + COLUMN), TARGET)


def test_the_example_in_the_contract_works(monkeypatch):
    names = vars(loops) | vars(templates) | {"Iterator": Iterator, "Fold": Fold, "find": find}
    exec(textwrap.dedent(templates.__doc__.split("\n\n")[2]), names)
    monkeypatch.setitem(cpu.TEMPLATES, Anchor.MAP, (names["copy"], giving("general")))
    target, x, out = Device["CPU"].target, normal(21), np.zeros(21, np.float32)
    (kernel,) = generate(doubling(7 * ROW + COLUMN), target)  # The two axes come merged.
    run_kernel(kernel, x=x, out=out)
    check(out, 2 * x)
    assert generate(doubling(ROW + 3 * COLUMN), target)[0].name == "general"


@pytest.mark.parametrize(
    ("method", "left", "right", "chosen"),
    [
        ("matmul", (64, 256), (256,), "row"),
        ("matmul", (256,), (256, 64), "column"),
        ("matmul", (64, 256), (256, 64), "contract"),
        ("conv2d", (1, 128, 30, 30), (128, 128, 3, 3), "winograd"),
        ("conv2d", (1, 128, 30, 30), (128, 128, 5, 5), "contract"),
    ],
)
def test_each_contraction_goes_to_its_template(method, left, right, chosen):
    result = getattr(stored(normal(*left)), method)(stored(normal(*right)))
    kinds = {kernel.name.split("_")[0] for kernel in generated_kernels(result, TARGET)}
    assert kinds & {"row", "column", "contract", "winograd"} == {chosen}
