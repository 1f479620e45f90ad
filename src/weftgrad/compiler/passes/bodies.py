"""Compiles the body of each loop and branch as a graph of its own, into its operation's buffers.

    h, ys = for_loop(h0, xs, w)         h = copy(h0)
        body: tanh(h @ w + xs[t])  ->   for t < 100:
                                            next[j] = ys[8*t + j] = tanh(xs[8*t + j] + ...)
                                            h = copy(next)

To the passes, a carry is an input that an output overwrites, so it is updated in place wherever an
optimiser's weight would be. What is stacked is stored straight to its place in the stack.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weftgrad.codegen.nest import Anchor
from weftgrad.compiler.module import Block, Devices, FusedOp, Module
from weftgrad.compiler.passes.in_place import copy_op
from weftgrad.ir.dtype import int64
from weftgrad.ir.expr import Expr, IndexValue
from weftgrad.ir.graph.analysis import bytes_of
from weftgrad.ir.graph.control import ControlFlow, ForLoop, Parameter, Position, Subgraph, WhileLoop
from weftgrad.ir.graph.graph import Graph
from weftgrad.ir.graph.primitives import Slot
from weftgrad.ir.index import Size, Var, high, hint
from weftgrad.ir.kernel.statements import Buffer, Load, Store
from weftgrad.ir.node import substitute
from weftgrad.ir.plan import Placement

Lower = Callable[[Module], Module]  # Runs the passes that come before this one.
_STORES_ANYWHERE = Anchor.MAP, Anchor.ROW, Anchor.CONTRACT


def with_bodies(module: Module, lower: Lower) -> Module:
    if not any(op.control for op in module.ops):
        return module
    compiler = _Bodies(lower, module)
    operands = {op: _operands(module, op) for op in module.ops}
    ops = [compiler.compiled(op, operands[op], module.graph.variables) for op in module.ops]
    return replace(module, ops=ops, aliases=compiler.aliases)


def _operands(module: Module, op: FusedOp) -> list[Buffer]:
    """The buffer of each operand. That of a carry is its result's."""
    if not (node := op.control):
        return []
    captured = [module.buffers[bytes_of(x)] for x in node.operands[node.carried :]]
    return [*op.writes[: node.carried], *captured]


class _Bodies:
    """Gives the buffers of all bodies, at any depth, names and aliases in the outermost module."""

    def __init__(self, lower: Lower, module: Module) -> None:
        self._lower, self._module, self.aliases = lower, module, dict(module.aliases)
        self._numbers: Iterator[int] = itertools.count()

    def compiled(
        self, op: FusedOp, operands: Sequence[Buffer], variables: tuple[Var, ...]
    ) -> FusedOp:
        if not (node := op.control):
            return op
        blocks = []
        for body, wanted in zip(node.bodies, (True, False), strict=False):
            trips = (
                node.length
                if isinstance(node, ForLoop)
                else None
                if isinstance(node, WhileLoop)
                else 1
            )
            last = 0 if trips is None else max(high(trips) - 1, 0)
            # Named by its depth alone, so that equal loops share their kernels.
            depth = len(variables) - len(self._module.graph.variables)
            counter = Var(f"loop{depth}", 0, last, 0 if trips is None else hint(trips) // 2)
            ops = self._ops(op, node, body, operands, counter, (*variables, counter))
            flag = None if isinstance(node, ForLoop) else operands[0]
            blocks.append(Block(ops, counter, trips, flag, wanted))
        return replace(op, blocks=tuple(blocks))

    def _ops(
        self,
        op: FusedOp,
        node: ControlFlow,
        body: Subgraph,
        operands: Sequence[Buffer],
        counter: Var,
        variables: tuple[Var, ...],
    ) -> list[FusedOp]:
        position: Size = (
            node.length - 1 - counter if isinstance(node, ForLoop) and node.reverse else counter
        )
        outer = self._module
        graph = _graph_of(node, body, position, variables, op.devices)
        inner = self._lower(Module(graph, outer.targets, outer.generate, outer.optimize))

        names = dict(zip(inner.inputs, operands, strict=True))
        starts: dict[Buffer, Size] = {}  # Of each buffer that becomes a part of a stack.
        ops, prefix = list(inner.ops), f"body{next(self._numbers)}_"
        for output, result in list(zip(inner.outputs, op.writes, strict=True))[node.carried :]:
            if not isinstance(node, ForLoop):
                names[inner.aliases.get(output, output)] = result
                continue
            slot = output
            if not _can_move(output, inner):
                ops.append(copy_op(output, slot := output.replace(name=f"{output.name}_copy"), op))
            names[slot], starts[slot] = result, position * output.size
        for buffer in (*(b for x in ops for b in (*x.reads, *x.writes)), *inner.aliases.values()):
            names.setdefault(buffer, buffer.replace(name=prefix + buffer.name))
        for new, old in inner.aliases.items():
            self.aliases[names[new]] = self.aliases.get(names[old], names[old])

        def compiled(own: FusedOp) -> FusedOp:
            """The viewer shows a loop as one node, so all its kernels count as that one's."""
            moved = replace(_moved(own, names, starts), members=op.members)
            return self.compiled(moved, [names[x] for x in _operands(inner, own)], variables)

        return list(map(compiled, ops))


def _graph_of(
    node: ControlFlow, body: Subgraph, position: Size, variables: tuple[Var, ...], devices: Devices
) -> Graph:
    slots = tuple(Slot(i, x.dtype, x.shape) for i, x in enumerate(node.operands))

    def leaf(x: Parameter | Position) -> Expr:
        return slots[x.number] if isinstance(x, Parameter) else IndexValue.make(position, int64)

    outputs, carries = body.applied(leaf), tuple((i, i) for i in range(node.carried))
    placements = (Placement(devices),) * len(slots)
    return Graph(outputs, slots, variables, carries, placements, (devices,) * len(outputs))


def _can_move(buffer: Buffer, module: Module) -> bool:
    """Whether only loads and stores use it, so that it may lie at any offset of another."""
    for op in module.ops:
        if buffer in op.writes and (op.bases or op.nest.anchor not in _STORES_ANYWHERE):
            return False
        if buffer in op.reads and (op.bases or op.nest.anchor is Anchor.CUSTOM):
            return False
    return buffer not in module.aliases


def _moved(op: FusedOp, names: Mapping[Buffer, Buffer], starts: Mapping[Buffer, Size]) -> FusedOp:
    shifts = {names[buffer]: start for buffer, start in starts.items()}

    def shift(node: Any) -> Any:
        is_moved = isinstance(node, Load | Store) and node.buffer in shifts
        return node.replace(offset=node.offset + shifts[node.buffer]) if is_moved else node

    bases = {names[new]: names[old] for new, old in op.bases.items()}
    return replace(op, nest=substitute(op.nest, names, shift), bases=bases)
