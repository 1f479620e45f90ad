"""Helpers for tests of graph passes. Nothing here compiles machine code or runs a kernel."""

import textwrap

import numpy as np

from weftgrad import Tensor
from weftgrad.codegen.templates import generate
from weftgrad.compiler.module import Module
from weftgrad.compiler.pipeline import run_passes
from weftgrad.compiler.printer import print_module
from weftgrad.ir.target import Target
from weftgrad.lazy.graphs import Request, graph_of
from weftgrad.lazy.realize import pending_graph

ONE_CORE = Target(16, 16, 1, 32 << 10, 512 << 10, masked_memory=False, converts_float16=False)


def inputs(*shapes, dtype="float32"):
    """A tensor with a buffer for each shape. Each becomes an input of the graph."""
    return [Tensor(np.zeros(shape, dtype)) for shape in shapes]


def module_of(*outputs, target=ONE_CORE, overwrites=(), constant_inputs=(), optimize=True):
    """What the compiler would be given for these tensors."""
    records, places = [x._value for x in outputs], [x.device for x in outputs]
    order, leaves = pending_graph(records)
    placements = [leaf.buffer.placement for leaf in leaves]
    graph = graph_of(
        Request(order, leaves, records, places, placements, overwrites, constant_inputs)
    )
    return Module(graph, dict.fromkeys(graph.devices, target), generate, optimize)


def around(name, module):
    """The module as text, just before the pass of this name and just after it."""
    modules = run_passes(module)
    texts, at = [print_module(x) for x in modules.values()], list(modules).index(name)
    return texts[at - 1], texts[at]


def assert_pass(name, module, before, after):
    given, made = around(name, module)
    assert given == textwrap.dedent(before).strip()
    assert made == textwrap.dedent(after).strip()


def assert_unchanged(name, module):
    before, after = around(name, module)
    assert before == after
