"""Checks a Module after a pass. Nodes check their own operands' types; this checks the rest.

At every stage:
1. Each input that is read is declared, and so is each variable.
2. The outputs are as many as before, with the same dtypes, and the same sizes unless sharded.
   Each is row-major, unless its order in memory stands for a permutation that it had.
   A complex one may have become real pairs.
3. Only a Result reads a tuple, and only an Update's region has a Placeholder. A subgraph reads
   only its Parameters, which have the types of the operands, and nothing else has any.

And from these stages on:
4. CANONICAL: there is no Concat, no marker but Contiguous, and no complex number.
5. LOWERED: no contraction has windows.
6. MATERIALIZED: each anchor has a buffer, and each output has one of its own.
7. FUSED: a buffer is written once, and before it is read, and every output is written.
8. PLANNED: a step stays within the regions that the plan sizes, and writes to an input only if an
   output overwrites that. Each Repeat has its End.

The bodies of loops and branches are checked as graphs of their own, while they are compiled.
"""

from __future__ import annotations

from weftgrad.compiler.module import Module, Stage
from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import real_of
from weftgrad.ir.expr import Expr
from weftgrad.ir.graph.analysis import bytes_of, elements, is_anchor
from weftgrad.ir.graph.control import ControlFlow, ForLoop, Parameter, Position
from weftgrad.ir.graph.custom import CustomGradient
from weftgrad.ir.graph.graph import Graph
from weftgrad.ir.graph.primitives import (
    Concat,
    Contiguous,
    Contract,
    Empty,
    Marker,
    Placeholder,
    Slot,
    Update,
)
from weftgrad.ir.graph.printer import call_of, names_of
from weftgrad.ir.graph.results import MultiResult, Result
from weftgrad.ir.graph.views import Permute, View
from weftgrad.ir.index import hint, prod
from weftgrad.ir.plan import End, Plan, Repeat


class _InvalidError(Exception):
    """With what is wrong, and the node where, if there is one."""


def verify_module(module: Module, before: Module, blame: str) -> None:
    """Raises a CompilerError that names the fault, its node and the pass that made it."""
    try:
        if module.graph is not before.graph or module.stage <= Stage.LOWERED:
            _check_outputs(module, before)
            _check_nodes(module)
        if module.stage is Stage.MATERIALIZED:
            _check_buffers(module)
        if module.stage is Stage.FUSED:
            _check_order(module)
        if module.stage is Stage.PLANNED:
            _check_plan(module.plan)
    except _InvalidError as fault:
        problem, node = fault.args
        raise CompilerError(f"after {blame}{_place(module.graph, node)}: {problem}") from None


def _place(graph: Graph, node: Expr | None) -> str:
    if node not in (names := names_of(graph)):
        return ""
    return f", at {names[node]} = {call_of(node, names.__getitem__)}"


def _require(holds: object, otherwise: str, node: Expr | None = None) -> None:
    if not holds:
        raise _InvalidError(otherwise, node)


def _check_outputs(module: Module, before: Module) -> None:
    new, old = module.graph.outputs, before.graph.outputs
    _require(len(new) == len(old), f"{len(old)} outputs have become {len(new)}")
    is_sharding = module.stage is Stage.RECORDED and len(module.targets) > 1
    for node, was in zip(new, old, strict=True):
        _require(not isinstance(node, MultiResult), "a tuple is an output", node)
        _require(
            node.dtype in (was.dtype, real_of(was.dtype)), f"this output was {was.dtype.name}", node
        )
        is_as_large = prod(node.shape) * node.dtype.itemsize == prod(was.shape) * was.dtype.itemsize
        _require(is_as_large or is_sharding, f"this output had the shape {was.shape}", node)
        is_in_order = module.layout.is_row_major(node) or isinstance(bytes_of(was), Permute)
        _require(is_in_order, "an output is not row-major", node)


def _check_nodes(module: Module) -> None:
    graph, regions = module.graph, set[Expr]()
    slots, variables = set(graph.slots), set(graph.variables)
    for node, users in graph.users.items():
        _require(not isinstance(node, Slot) or node in slots, "the input is not declared", node)
        if len(module.targets) == 1:  # Sharding adds one that the plan itself sets.
            _require(node.symbols <= variables, "a variable is not declared", node)
        if isinstance(node, MultiResult):
            _require(not isinstance(node, CustomGradient), "only autograd may see this", node)
            for user in users:
                _require(isinstance(user, Result), "only a Result may read a tuple", user)
        _require(not isinstance(node, Parameter | Position), "only a subgraph has this", node)
        if isinstance(node, ControlFlow):
            _check_subgraphs(node, node)
        if isinstance(node, Placeholder) or (isinstance(node, View) and node.source in regions):
            regions.add(node)
            for user in users:
                is_region = isinstance(user, Update) and node not in (user.old, user.new)
                _require(is_region or isinstance(user, View), "it reads a Placeholder", user)
        if module.stage >= Stage.CANONICAL:
            is_left_over = isinstance(node, Concat | Marker) and not isinstance(node, Contiguous)
            _require(not node.dtype.is_complex, "a complex number is left", node)
            _require(not is_left_over, "a canonical graph has no such operation", node)
        if module.stage >= Stage.LOWERED and isinstance(node, Contract):
            _require(not node.windows, "a convolution is left", node)


def _check_subgraphs(node: ControlFlow, outermost: Expr) -> None:
    parameters = {Parameter(i, x.dtype, x.shape) for i, x in enumerate(node.operands)}
    for x in (x for body in node.bodies for x in body.nodes):
        _require(not isinstance(x, Slot), "a subgraph reads an input of the graph", outermost)
        fits = x in parameters or not isinstance(x, Parameter)
        _require(fits, f"a subgraph's {x} is not like that operand", outermost)
        has_loop = isinstance(node, ForLoop) or not isinstance(x, Position)
        _require(has_loop, "only a ForLoop has a Position", outermost)
        if isinstance(x, ControlFlow):
            _check_subgraphs(x, outermost)


def _check_buffers(module: Module) -> None:
    for node in module.graph.users:
        may_be_inlined = not is_anchor(node) or (isinstance(node, Contract) and node.accumulator)
        _require(node in module.buffers or may_be_inlined, "an anchor has no buffer", node)
    taken: set[Expr] = set(module.graph.slots)
    for node in module.graph.outputs:
        _require(node in module.buffers and node not in taken, "it needs its own buffer", node)
        taken.add(node)


def _check_order(module: Module) -> None:
    undefined = (b for x, b in module.buffers.items() if isinstance(x, Empty) or not elements(x))
    ready, overwritten = {*module.inputs, *undefined}, set(module.overwrites.values())
    written = set(module.inputs) - overwritten
    for op in module.ops:
        for buffer in op.reads:
            _require(buffer in ready, f"{op.nest.name} reads {buffer.name} before it is written")
        for buffer in op.writes:
            is_filled_first = buffer in op.bases and buffer not in module.aliases
            _require(buffer not in written or is_filled_first, f"{buffer.name} is overwritten")
        written.update(op.writes)
        ready.update(op.writes)
    for buffer in module.outputs:
        _require(buffer in ready, f"the output {buffer.name} is never written")


def _check_plan(plan: Plan | None) -> None:
    if plan is None:
        raise _InvalidError("there is no plan", None)
    for steps, memory in plan.parts:
        sizes = dict(enumerate((*memory.fresh, *memory.arenas), memory.inputs))
        open_counters: list[int] = []
        for number, step in enumerate(steps):
            if isinstance(step, Repeat):
                open_counters.append(step.counter)
            elif isinstance(step, End):
                _require(open_counters[-1:] == [step.counter], f"step {number} ends no Repeat")
                open_counters.pop()
            for region, offset, nbytes, written in step.accesses:
                end = sizes.get(region, offset + nbytes)
                _require(0 <= offset <= hint(end - nbytes), f"step {number} leaves region {region}")
                is_ours = region in sizes or region in memory.results
                _require(is_ours or not written, f"step {number} writes to input {region}")
        _require(not open_counters, "a Repeat has no End")
