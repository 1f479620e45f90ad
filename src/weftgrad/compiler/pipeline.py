"""The compiler's stages in order: rewrite, lay out, partition, fuse, order, generate, place."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from weftgrad.compiler.convolution import CONVOLUTION_RULES, widen_convolution
from weftgrad.compiler.fusion import Call, fuse
from weftgrad.compiler.in_place import share_memory
from weftgrad.compiler.layout import Layout
from weftgrad.compiler.lowering import Lowering
from weftgrad.compiler.memory import pack
from weftgrad.compiler.ordering import order_calls
from weftgrad.compiler.partition import choose_stored, elements, is_worth_fusing
from weftgrad.compiler.rewrites import GRAPH_RULES, bytes_of
from weftgrad.graph.primitives import Contiguous, Empty, Graph, Slot, Write
from weftgrad.graph.views import View
from weftgrad.ir.expr import Const, Expr
from weftgrad.ir.index import high, low
from weftgrad.ir.kernel import Buffer, Kernel, Load, Store
from weftgrad.ir.node import postorder, substitute
from weftgrad.ir.plan import Access, Memory, Plan, Step
from weftgrad.ir.rewrite import RuleSet, rewrite
from weftgrad.ir.simplify import SIMPLIFY
from weftgrad.ir.target import Target
from weftgrad.kernel.nest import Nest
from weftgrad.kernel.templates import generate

_RULES = GRAPH_RULES + CONVOLUTION_RULES + SIMPLIFY
_RULES_FOR_CORES = RuleSet(widen_convolution) + _RULES
_generate = lru_cache(maxsize=512)(generate)


def compile_graph(graph: Graph, target: Target, optimize: bool = True) -> Plan:
    rules = _RULES if target.threads else _RULES_FOR_CORES
    results = [bytes_of(node) for node in rewrite(graph.outputs, rules)]
    users = _users(results)
    optimize = optimize and is_worth_fusing(users)
    written_over = [bytes_of(node.old) for node in users if isinstance(node, Write)]
    layout = Layout(users, {*results, *written_over})
    results = _give_each_a_buffer(results, layout)

    stored = dict.fromkeys([*graph.slots, *choose_stored(_users(results), set(results), optimize)])
    buffers = {node: Buffer(f"n{i}", node.dtype, elements(node)) for i, node in enumerate(stored)}
    inputs, outputs = [buffers[slot] for slot in graph.slots], [buffers[node] for node in results]
    overwrites = {outputs[output]: inputs[slot] for output, slot in graph.overwrites}

    calls = fuse(Lowering(buffers, layout), outputs, merge=optimize)
    calls = order_calls(calls, set(outputs), overwrites)
    calls, homes = share_memory(calls, set(inputs), set(outputs), overwrites)

    fresh = [homes.get(buffer, buffer) for buffer in outputs if buffer not in overwrites]
    regions = {buffer: number for number, buffer in enumerate((*inputs, *fresh))}
    where = tuple(regions[overwrites.get(b) or homes.get(b, b)] for b in outputs)
    kernels, steps, arena_bytes = _steps(calls, homes, regions, graph, target)
    memory = Memory(len(inputs), tuple(buffer.nbytes for buffer in fresh), where, arena_bytes)
    return Plan(kernels, steps, memory, graph.variables)


def _users(results: Sequence[Expr]) -> dict[Expr, list[Expr]]:
    """Every node, after its inputs, with the nodes that read it."""
    users: dict[Expr, list[Expr]] = {n: [] for n in postorder(results, lambda node: node.inputs)}
    for node in users:
        for operand in dict.fromkeys(node.inputs):
            users[operand].append(node)
    return users


def _give_each_a_buffer(results: Sequence[Expr], layout: Layout) -> list[Expr]:
    """Puts a row-major copy for each result that cannot itself be that buffer."""
    taken: dict[Expr, None] = {}
    copies: dict[Expr, Expr] = {}  # The last copy of each, for the next to start from.
    for node in results:
        unfit = isinstance(node, Slot | View | Const | Empty) or not layout.is_row_major(node)
        own = copies.get(node, node)
        while own in taken or (own is node and unfit):
            own = Contiguous(own)
        copies[node], taken[own] = own, None
    return list(taken)


def _generalize(call: Call, alignment: int) -> tuple[Nest, dict[Buffer, tuple[Buffer, int]]]:
    """Numbers the buffers by first use, and cuts each down to the part that is accessed.

    Equal layers, and equal work on different slices, then give the same nest. Also gives, for
    each new buffer, the old one and the element of it where the new one starts.
    """
    ends: dict[Buffer, list[int]] = {}
    accesses: list[Load | Store] = [*call.loads, *call.nest.stores]
    for access in accesses:
        ends.setdefault(access.buffer, []).extend((low(access.offset), high(access.offset)))
    parts: dict[Buffer, tuple[Buffer, int]] = {}
    for old, offsets in ends.items():
        start, last = (min(max(end, 0), old.size - 1) for end in (min(offsets), max(offsets)))
        start -= start % max(1, alignment // old.dtype.itemsize)
        parts[Buffer(f"b{len(parts)}", old.dtype, last + 1 - start)] = old, start

    def shift(node: Any) -> Any:
        start = parts[node.buffer][1] if isinstance(node, Load | Store) else 0
        return node.replace(offset=node.offset - start) if start else node

    return substitute(call.nest, {old: new for new, (old, _) in parts.items()}, shift), parts


def _steps(
    calls: Sequence[Call],
    homes: dict[Buffer, Buffer],
    regions: dict[Buffer, int],
    graph: Graph,
    target: Target,
) -> tuple[tuple[Kernel, ...], tuple[Step, ...], int]:
    """Generates the kernels, and finds each of their arguments a place."""
    launches: list[tuple[Kernel, list[tuple[Buffer, int]]]] = []
    for number, call in enumerate(calls):
        nest, parts = _generalize(call, target.alignment)
        for kernel in _generate(nest, target):
            # What a template adds is scratch, which needs a name of its own for each call.
            places = [
                parts.get(b) or (b.replace(name=f"{b.name}@{number}"), 0) for b in kernel.arguments
            ]
            launches.append((kernel, [(homes.get(b, b), start) for b, start in places]))

    temporaries = [[b for b, _ in places if b not in regions] for _, places in launches]
    offsets, arena_bytes = pack(temporaries, {b: b.nbytes for used in temporaries for b in used})

    numbers: dict[Kernel, int] = {}
    steps = []
    for kernel, places in launches:
        written, accesses = kernel.writes, []
        for argument, (buffer, start) in zip(kernel.arguments, places, strict=True):
            offset = offsets.get(buffer, 0) + start * buffer.dtype.itemsize
            region = regions.get(buffer, len(regions))
            accesses.append(Access(region, offset, argument.nbytes, argument in written))
        variables = tuple(graph.variables.index(var) for var in kernel.variables)
        steps.append(Step(numbers.setdefault(kernel, len(numbers)), tuple(accesses), variables))
    return tuple(numbers), tuple(steps), arena_bytes
