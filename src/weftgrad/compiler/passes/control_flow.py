"""Simplifies loops and branches: removes what is dead, and moves what is free into their bodies.

    h, n, ys = for_loop(h0, n0, permute(w))          h = for_loop(h0, w)
        body: h @ p2, n + 1, h                  ->       body: h @ permute(p1)
    return h                                         return h

An operand needs a buffer. A view has none, so the body had better read through it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache

from weftgrad.compiler.module import Module
from weftgrad.compiler.passes.canonicalize import canonicalize, in_memory
from weftgrad.ir import watching
from weftgrad.ir.expr import Const, Elementwise, Expr, IndexValue, effort
from weftgrad.ir.graph.analysis import elements
from weftgrad.ir.graph.control import (
    Conditional,
    ControlFlow,
    ForLoop,
    Parameter,
    Position,
    Subgraph,
    WhileLoop,
)
from weftgrad.ir.graph.primitives import Empty, Iota
from weftgrad.ir.graph.results import Result
from weftgrad.ir.graph.views import After, View
from weftgrad.ir.node import postorder

DEEPEST_SUNK = 32


def simplify_control_flow(module: Module) -> Module:
    if not any(isinstance(node, ControlFlow) for node in module.graph.users):
        return module
    module = _replaced(module, _pruned(module.graph.outputs))
    module = canonicalize(module)  # A result has a buffer, and what took its place may have none.
    new: dict[Expr, Expr] = {}
    for node in module.graph.users:
        same = node.with_inputs([new[x] for x in node.inputs])
        new[node] = _with_free_work_inside(same) if isinstance(same, ControlFlow) else same
    return _replaced(module, new)


def _replaced(module: Module, new: Mapping[Expr, Expr]) -> Module:
    watching.watcher.replaced(new.items())
    return module.with_outputs([new[x] for x in module.graph.outputs])


def _rebuilt(
    node: ControlFlow, operands: Sequence[Expr], bodies: Sequence[Sequence[Expr]], carried: int
) -> ControlFlow:
    graphs = [Subgraph(tuple(outputs)) for outputs in bodies]
    rest = (carried, node.length, node.reverse) if isinstance(node, ForLoop) else ()
    return type(node)(tuple(operands), *graphs, *rest)


# ---- Dead results ----


def _pruned(outputs: Sequence[Expr]) -> dict[Expr, Expr]:
    """What each live node becomes. Liveness flows backwards, through each operation's bodies."""
    order, live = postorder(outputs, lambda node: node.inputs), set(outputs)
    taken: defaultdict[Expr, set[int]] = defaultdict(set)
    slimmed: dict[Expr, tuple[ControlFlow, list[int]]] = {}
    for node in filter(live.__contains__, reversed(order)):
        if same := _unchanged_carry(node):
            live.add(same)
        elif isinstance(node, ControlFlow):
            slimmed[node] = _slimmed(node, taken[node])
            live.update(slimmed[node][0].inputs)
        else:
            live.update(node.inputs)
            if isinstance(node, Result):
                taken[node.operation].add(node.number)

    new: dict[Expr, Expr] = {}
    for node in filter(live.__contains__, order):
        if same := _unchanged_carry(node):
            new[node] = new[same]
        elif isinstance(node, Result) and node.operation in slimmed:
            new[node] = Result(new[node.operation], slimmed[node.operation][1].index(node.number))  # type: ignore[arg-type]
        else:
            own = slimmed[node][0] if node in slimmed else node
            new[node] = own.with_inputs([new[x] for x in own.inputs])
    return new


def _never_changes(loop: ControlFlow, number: int) -> bool:
    if number >= loop.carried or (isinstance(loop, WhileLoop) and number == 0):
        return False
    output = loop.bodies[0].outputs[number]
    is_passed_on = isinstance(output, Parameter) and output.number == number
    return is_passed_on or (isinstance(loop, ForLoop) and loop.length == 0)


def _unchanged_carry(node: Expr) -> Expr | None:
    """The operand that a loop's result is, if the loop leaves that carry alone."""
    if isinstance(node, Result) and isinstance(loop := node.operation, ControlFlow):
        return loop.operands[node.number] if _never_changes(loop, node.number) else None
    return None


def _slimmed(node: ControlFlow, taken: Collection[int]) -> tuple[ControlFlow, list[int]]:
    """With only these results and the carries that they need. Also gives their old numbers."""
    predicate = set() if isinstance(node, ForLoop) else {0}
    needed = {*taken, *(() if isinstance(node, Conditional) else predicate)}
    while True:
        kept, bodies = sorted(needed), []
        for body in node.bodies:
            new = _pruned(outputs := [body.outputs[i] for i in kept])
            watching.watcher.replaced(new.items())
            bodies.append(Subgraph(tuple(new[x] for x in outputs)))
        read = {x.number for body in bodies for x in body.nodes if isinstance(x, Parameter)}
        carries = {i for i in read if i < node.carried and not _never_changes(node, i)}
        if carries <= needed:
            break
        needed |= carries
    carried = [i for i in kept if i < node.carried]
    numbers = [*carried, *sorted((read | predicate).difference(carried))]

    def renumbered(leaf: Parameter | Position) -> Expr:
        return (
            leaf.replace(number=numbers.index(leaf.number)) if isinstance(leaf, Parameter) else leaf
        )

    operands = [node.operands[i] for i in numbers]
    return _rebuilt(node, operands, [x.applied(renumbered) for x in bodies], len(carried)), kept


# ---- Views and the like ----


def _with_free_work_inside(node: ControlFlow) -> ControlFlow:
    first = max(node.carried, isinstance(node, Conditional))  # These stay as they are.
    captured: dict[Expr, Parameter] = {}

    @cache
    def inside(x: Expr, is_part: bool = False) -> Expr:
        """`is_part` of an expression that is better recomputed than stored."""
        is_part = _is_cheap(x) and (is_part or _unpacks(x))
        if is_part or _is_free(x):
            return x.with_inputs([inside(y, is_part) for y in x.inputs])
        return captured.setdefault(x, Parameter(first + len(captured), x.dtype, x.shape))

    def leaf(x: Parameter | Position) -> Expr:
        return x if isinstance(x, Position) or x.number < first else inside(node.operands[x.number])

    bodies = [body.applied(leaf) for body in node.bodies]
    return _rebuilt(
        node, [*map(in_memory, (*node.operands[:first], *captured))], bodies, node.carried
    )


def _is_free(x: Expr) -> bool:
    return isinstance(x, View | Const | IndexValue | Iota | Empty) and not isinstance(x, After)


def _is_cheap(x: Expr) -> bool:
    return _is_free(x) or (isinstance(x, Elementwise) and effort(x) <= 1)


def _unpacks(x: Expr) -> bool:
    """Whether it is little work on far fewer bytes, as a quantised weight or a causal mask is."""
    cone = postorder([x], lambda y: y.inputs if _is_cheap(y) else ())
    held = sum(elements(y) * y.dtype.itemsize for y in cone if not _is_cheap(y))
    is_short = sum(isinstance(y, Elementwise) for y in cone) <= DEEPEST_SUNK
    return isinstance(x, Elementwise) and is_short and elements(x) * x.dtype.itemsize > 2 * held
