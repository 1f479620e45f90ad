"""Compiles the body of each loop and branch as a graph of its own, into its operation's buffers.

    h, ys = for_loop(h0, xs, w)         h = copy(h0)
        body: tanh(h @ w + xs[t])  ->   for t < 100:
                                            next[j] = ys[8*t + j] = tanh(xs[8*t + j] + ...)
                                            h = copy(next)

To the passes, a carry is an input that an output overwrites, so it is updated in place wherever an
optimiser's weight would be. Where it cannot be, it is copied back, or if it is large, double
buffered. What is stacked is stored straight to its place in the stack.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weftgrad.codegen.nest import Anchor
from weftgrad.compiler.module import Block, Devices, FusedOp, Module
from weftgrad.compiler.passes.in_place import copy_op
from weftgrad.ir import watching
from weftgrad.ir.dtype import int64
from weftgrad.ir.expr import Expr, IndexValue
from weftgrad.ir.graph.analysis import bytes_of
from weftgrad.ir.graph.control import (
    Conditional,
    ControlFlow,
    ForLoop,
    Parameter,
    Position,
    Subgraph,
)
from weftgrad.ir.graph.graph import Graph
from weftgrad.ir.graph.primitives import Slot
from weftgrad.ir.index import Size, Var, high, hint
from weftgrad.ir.kernel.statements import Buffer, Load, Store
from weftgrad.ir.node import substitute
from weftgrad.ir.plan import Placement

Lower = Callable[[Module], Module]  # Runs the passes that come before this one.
_STORES_ANYWHERE = Anchor.MAP, Anchor.ROW, Anchor.CONTRACT
# Double buffering costs two copies for the loop, and memory that nothing else can share.
FEWEST_SWAPS, LEAST_SWAPPED_BYTES = 4, 4096


def with_bodies(module: Module, lower: Lower) -> Module:
    if not any(op.control for op in module.ops):
        return module
    compiler, variables = _Bodies(lower, module), module.graph.variables
    ops = [x for op in module.ops for x in compiler.compiled(op, _operands(module, op), variables)]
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
        self._numbers = itertools.count()

    def compiled(
        self, op: FusedOp, operands: Sequence[Buffer], variables: tuple[Var, ...]
    ) -> list[FusedOp]:
        """The op with its blocks, between any copies that those need."""
        if not (node := op.control):
            return [op]
        blocks = []
        for body in node.bodies:
            with watching.watcher.inside(node):
                blocks.append(self._block(op, node, body, operands, variables))
        if isinstance(node, Conditional):
            blocks[1] = blocks[1]._replace(wanted=False)
        swapped = [(operands[i], first) for i, (first, _) in blocks[0].swaps.items()]
        return [
            *(copy_op(result, first, op) for result, first in swapped),
            replace(op, blocks=tuple(blocks)),
            *(copy_op(first, result, op) for result, first in swapped),
        ]

    def _block(
        self,
        op: FusedOp,
        node: ControlFlow,
        body: Subgraph,
        operands: Sequence[Buffer],
        variables: tuple[Var, ...],
    ) -> Block:
        outer, prefix = self._module, f"body{next(self._numbers)}_"
        trips, counter, position = _counting(node, len(variables) - len(outer.graph.variables))
        graph = _graph_of(node, body, position, (*variables, counter), op.devices)
        inner = self._lower(Module(graph, outer.targets, outer.generate, outer.optimize))

        def own(buffer: Buffer) -> Buffer:
            return buffer.replace(name=prefix + buffer.name)

        ops, names, swaps = list(inner.ops), dict(zip(inner.inputs, operands, strict=True)), {}
        for i, copy in _worth_swapping(inner, trips).items():
            old, new = inner.inputs[i], inner.aliases.get(inner.outputs[i], inner.outputs[i])
            names[old], swaps[i] = own(old), (own(old), own(new))
            ops.remove(copy)
        starts: dict[Buffer, Size] = {}  # Of each buffer that becomes a part of a stack.
        for output, result in list(zip(inner.outputs, op.writes, strict=True))[node.carried :]:
            if isinstance(node, Conditional):
                names[inner.aliases.get(output, output)] = result
                continue
            part = (
                output if _can_move(output, inner) else output.replace(name=f"{output.name}_copy")
            )
            ops += [] if part is output else [copy_op(output, part, op)]
            names[part], starts[part] = result, position * output.size
        for buffer in (*(b for x in ops for b in (*x.reads, *x.writes)), *inner.aliases.values()):
            names.setdefault(buffer, own(buffer))
        for new, old in inner.aliases.items():
            self.aliases[names[new]] = self.aliases.get(names[old], names[old])

        moved = []
        for x in ops:
            its_operands = [names[b] for b in _operands(inner, x)]
            moved += self.compiled(_moved(x, names, starts), its_operands, graph.variables)
        watching.watcher.inlined(moved, names)
        flag = None if isinstance(node, ForLoop) else operands[0]
        return Block(moved, counter, trips, flag, swaps)


def _counting(node: ControlFlow, depth: int) -> tuple[Size | None, Var, Size]:
    """The trips, the counter, and the Position. Equal loops at one depth share their kernels."""
    if not isinstance(node, ForLoop):
        return (1 if isinstance(node, Conditional) else None), Var(f"loop{depth}", 0, 0), 0
    counter = Var(f"loop{depth}", 0, max(high(node.length) - 1, 0), hint(node.length) // 2)
    return node.length, counter, node.length - 1 - counter if node.reverse else counter


def _worth_swapping(body: Module, trips: Size | None) -> dict[int, FusedOp]:
    """For some carries, by number: the op that would copy the next value back."""
    if trips is not None and high(trips) < FEWEST_SWAPS:
        return {}
    large = {x: i for i, x in enumerate(body.inputs) if hint(x.nbytes) >= LEAST_SWAPPED_BYTES}
    return {large[op.writes[0]]: op for op in body.ops if op.writes[0] in large}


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
