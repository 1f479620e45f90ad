"""Planning: runs a template on each fused op, and gives every kernel argument its place in memory.

    t = max(x, axis=0)         column_64_8(input0[0:2048], writes arena0[0:256])
    y = sum(x - t, axis=1) ->  row_8_64(input0[0:2048], arena0[0:256], writes output0[0:32])

An op becomes a step on each of its devices. An Exchange becomes rounds of copies, and those are
spread between the kernels that follow and do not need them, so that copying overlaps computing.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from weftgrad.codegen.nest import Anchor, Nest
from weftgrad.codegen.templates import generate
from weftgrad.compiler.arena import pack, share_regions
from weftgrad.compiler.module import Block, FusedOp, Module
from weftgrad.compiler.prepacking import Prepacking, inverse_of, layout_digest
from weftgrad.compiler.sharding.rings import Add, Move, Round, Span, rounds
from weftgrad.ir import watching
from weftgrad.ir.dtype import DType
from weftgrad.ir.graph.exchanges import Exchange, ProcessCollective
from weftgrad.ir.index import Axis, Size, high, low
from weftgrad.ir.kernel.printer import print_kernel
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Store
from weftgrad.ir.node import substitute
from weftgrad.ir.plan import (
    SHARD,
    Access,
    Collective,
    Copy,
    End,
    Execute,
    Memory,
    Plan,
    Prepack,
    Repeat,
    Step,
    Swap,
)
from weftgrad.ir.target import Target
from weftgrad.support import progress

Instance = tuple[str, Buffer]  # A buffer on one device.
Placed = tuple[tuple[Step, ...], Memory]


class Draft(NamedTuple):
    """A step whose arguments are still buffers, and not yet places in memory."""

    step: Step | None  # Without its accesses. With none, it only keeps the spans' memory in use.
    spans: Sequence[Span]
    written: Sequence[bool]  # For each span.
    op: FusedOp | None = None


def _instances(drafts: Sequence[Draft]) -> dict[Instance, None]:
    """Those that the drafts touch, in order of first use."""
    return dict.fromkeys((span.device, span.buffer) for draft in drafts for span in draft.spans)


def generate_plan(module: Module) -> Module:
    graph, aliases, overwrites = module.graph, module.aliases, module.overwrites
    inputs, outputs = module.inputs, module.outputs
    constant = graph.constant_inputs if module.optimize and len(module.targets) == 1 else ()
    # A buffer that is written in parts, or in another's memory, is not any one kernel's result.
    excluded = {*outputs, *aliases, *aliases.values()}
    excluded.update(buffer for op in module.all_ops if op.control for buffer in op.writes)
    blocks = (block for op in module.all_ops for block in op.blocks)
    excluded.update(buffer for block in blocks for pair in block.swaps.values() for buffer in pair)
    weights = [inputs[slot] for slot in constant]
    readers = Counter(buffer for op in module.all_ops for buffer in op.reads)
    replaceable = {x for x in weights if graph.has_private_weights and readers[x] == 1}
    prepacking = Prepacking(weights, excluded, replaceable, graph.has_private_weights)
    planner = _Planner(module, prepacking)
    with watching.watcher.stage("templates"):
        for op in progress.counted("writing kernels", module.ops):
            planner.add(op)
    given = [(name, b) for b, p in zip(inputs, graph.placements, strict=True) for name in p.devices]
    taken = [
        (name, overwrites.get(buffer) or aliases.get(buffer, buffer))
        for buffer, names in zip(outputs, graph.destinations, strict=True)
        for name in names
    ]
    (steps, memory), prepacks = planner.place(given, taken)
    plan = Plan(tuple(planner.kernels), steps, memory, graph.variables, module.placements, prepacks)
    return replace(module, plan=plan)


def _generalize(op: FusedOp, alignment: int) -> tuple[Nest, dict[Buffer, tuple[Buffer, int]]]:
    """Numbers the buffers by first use, and cuts each down to the part that is accessed.

    Equal layers, and equal work on different slices, then give the same nest. Also gives, for
    each new buffer, the old one and the element of it where the new one starts.
    """
    ends: dict[Buffer, list[int]] = {}
    accesses: list[Load | Store] = [*op.loads, *op.nest.stores]
    for access in accesses:
        ends.setdefault(access.buffer, []).extend((low(access.offset), high(access.offset)))
    parts: dict[Buffer, tuple[Buffer, int]] = {}
    for old, offsets in ends.items():
        start, size = 0, old.size
        if isinstance(size, int):
            start, last = (min(max(end, 0), size - 1) for end in (min(offsets), max(offsets)))
            start -= start % max(1, alignment // old.dtype.itemsize)
            size = last + 1 - start
        parts[old.replace(name=f"b{len(parts)}", size=size)] = old, start

    def shift(node: Any) -> Any:
        start = parts[node.buffer][1] if isinstance(node, Load | Store) else 0
        return node.replace(offset=node.offset - start) if start else node

    return substitute(op.nest, {old: new for new, (old, _) in parts.items()}, shift), parts


@lru_cache(maxsize=64)
def _addition(dtype: DType, size: Size, target: Target) -> Kernel:
    i, (left, right, to) = Axis("i0", size), (Buffer(f"b{n}", dtype, size) for n in range(3))
    nest = Nest(Anchor.MAP, (i,), (), (Store(to, i, Load(left, i) + Load(right, i)),))
    (kernel,) = generate(nest, target)
    return kernel


@dataclass(eq=False)
class _InFlight:
    """An Exchange of which some rounds are left."""

    op: FusedOp
    source: Buffer
    result: Buffer
    rounds: Iterator[Round]
    last: Sequence[Move] = ()


@dataclass(eq=False)
class _OpenBlock:
    """A body whose ops are being drafted."""

    op: FusedOp
    block: Block
    first: int  # The position of its Repeat among the drafts.
    hoisted: list[Draft] = field(default_factory=list)  # They go before that.


class _Planner:
    """Drafts the steps of one op after another. `place` comes last, as it needs live ranges."""

    def __init__(self, module: Module, prepacking: Prepacking) -> None:
        self._aliases, self._targets = module.aliases, module.targets
        self._generate, self._prepacking = module.generate, prepacking
        self._variables = {var: i for i, var in enumerate(module.graph.variables)}
        self.kernels: dict[Kernel, int] = {}
        self._drafts: list[Draft] = []
        self._prepacked: list[Draft] = []
        self._in_flight: list[_InFlight] = []
        self._open: list[_OpenBlock] = []  # The innermost last.
        self._launches, self._blocks = itertools.count(), itertools.count()
        self._first_counter = len(self._variables)

    def _memory_of(self, buffer: Buffer) -> Buffer:
        return self._aliases.get(buffer, buffer)

    def add(self, op: FusedOp) -> None:
        reads, writes = ([*map(self._memory_of, buffers)] for buffers in (op.reads, op.writes))
        for exchange in list(self._in_flight):
            if exchange.result in (*reads, *writes) or exchange.source in writes:
                self._finish(exchange)
        match op.communication:
            case Exchange() as node:
                its_rounds = rounds(node, op.reads[0], op.writes[0])
                self._in_flight.append(exchange := _InFlight(op, reads[0], writes[0], its_rounds))
                self._advance(exchange)
            case ProcessCollective(_, _, root, device):
                spans = [Span(device, buffer, 0, buffer.size) for buffer in (*op.reads, *op.writes)]
                step = Collective(device, (), spans[0].buffer.dtype.name, root)
                self._drafts.append(Draft(step, spans, (False, True), op))
            case _ if op.control:
                for exchange in list(self._in_flight):  # Or its copies would end up in the body.
                    self._finish(exchange)
                for block in op.blocks:
                    self._add_block(op, block)
            case _:
                self._launch(op)
                for exchange in list(self._in_flight):
                    self._advance(exchange)

    def _add_block(self, op: FusedOp, block: Block) -> None:
        """All devices have the same flag, so the first one's is read."""
        device, number = op.devices[0], next(self._blocks)
        self._variables[block.counter] = self._first_counter + number
        flag = [Span(device, block.flag, 0, 1)] if block.flag else []
        self._open.append(opened := _OpenBlock(op, block, len(self._drafts)))
        repeat = Repeat(device, (), number, block.trips, block.wanted)
        self._drafts.append(Draft(repeat, flag, [False] * len(flag), op))
        for inner in block.ops:
            self.add(inner)
        self._open.pop()
        for pair, name in itertools.product(block.swaps.values(), op.devices):
            spans = [Span(name, buffer, 0, buffer.size) for buffer in pair]
            self._drafts.append(Draft(Swap(name, ()), spans, (True, True), op))
        # What is older than an iteration, or outlasts it, keeps its memory throughout the loop.
        lasting = [Span(d, b, 0, b.size) for d in op.devices for b in (*op.writes, *op.loaded)]
        lasting += [span for draft in opened.hoisted for span in draft.spans]
        self._drafts[opened.first : opened.first] = [*opened.hoisted, Draft(None, lasting, ())]
        self._drafts += Draft(End(device, (), number), (), (), op), Draft(None, lasting, ())

    def _invariant_in(
        self, buffers: Collection[Buffer], symbols: Collection[Any]
    ) -> _OpenBlock | None:
        """The outermost of the open loops, up to any branch, in which none of these changes."""
        found = None
        for opened in reversed(self._open):
            op, block = opened.op, opened.block
            fixed = {*map(self._memory_of, op.loaded)} | self._prepacking.made
            changes = block.counter in symbols or not fixed >= {*map(self._memory_of, buffers)}
            if changes or block.trips == 1:
                break
            found = opened
        return found

    def _launch(self, op: FusedOp) -> None:
        number = next(self._launches)
        by_target: defaultdict[Target, list[tuple[int, str]]] = defaultdict(list)
        for shard, device in enumerate(op.devices):
            by_target[self._targets[device]].append((shard, device))
        for target, devices in by_target.items():
            nest, parts = _generalize(op, target.alignment)
            invariant = [x.buffer for x in op.loads if self._invariant_in([x.buffer], x.symbols)]
            if weights := self._prepacking.worth_packing(op, invariant):
                constant = tuple(b for b in parts if parts[b][0] in weights)
                nest = nest.replace(constant_inputs=constant)
            for kernel in self._generate(nest, target):
                # What a template adds is scratch, which needs a name of its own for each op.
                places = [
                    (*(parts.get(b) or (b.replace(name=f"{b.name}@{number}"), 0)), b.size)
                    for b in kernel.arguments
                ]
                for shard, device in devices:
                    spans = [Span(device, *place) for place in places]
                    self._execute(op, kernel, device, spans, shard)
                buffers = [buffer for buffer, _, _ in places]
                if self._prepacking.takes(op, kernel, buffers):
                    self._prepacked.append(self._drafts.pop())
                elif self._open and (read := self._prepacking.packs(op, kernel, buffers)):
                    self._hoist(read, kernel, len(devices))

    def _hoist(self, read: Collection[Buffer], kernel: Kernel, count: int) -> None:
        """Moves the last drafts, which pack an operand, out of the loops that leave that alone."""
        if loop := self._invariant_in(read, kernel.variables):
            drafts = self._drafts[-count:]
            if self._prepacking.has_room_for([b for b in kernel.arguments if b in kernel.writes]):
                loop.hoisted += drafts
                del self._drafts[-count:]

    def _execute(
        self, op: FusedOp, kernel: Kernel, device: str, spans: Sequence[Span], shard: int = 0
    ) -> None:
        variables = tuple([self._variables.get(var, SHARD) for var in kernel.variables])
        step = Execute(
            device, (), self.kernels.setdefault(kernel, len(self.kernels)), variables, shard
        )
        written = [buffer in kernel.writes for buffer in kernel.arguments]
        self._drafts.append(Draft(step, spans, written, op))

    def _advance(self, exchange: _InFlight) -> None:
        """Up to and including its next copies."""
        # Its last copies keep their memory until now, or the kernels since would wait for them.
        self._drafts.append(Draft(None, [span for move in exchange.last for span in move], ()))
        for tasks in exchange.rounds:
            moves = []
            for task in tasks:
                if isinstance(task, Move) and task.to.size:
                    moves.append(task)
                    step = Copy(task.to.device, ())
                    self._drafts.append(Draft(step, task, (False, True), exchange.op))
                elif isinstance(task, Add) and task.to.size:
                    device, buffer, _, size = task.to
                    kernel = _addition(buffer.dtype, size, self._targets[device])
                    spans = [task[int(b.name[1:])] for b in kernel.arguments]
                    self._execute(exchange.op, kernel, device, spans)
            if moves:
                exchange.last = moves
                return
        self._in_flight.remove(exchange)

    def _finish(self, exchange: _InFlight) -> None:
        while exchange in self._in_flight:
            self._advance(exchange)

    def place(
        self, inputs: Sequence[Instance], results: Sequence[Instance]
    ) -> tuple[Placed, tuple[Prepack, ...]]:
        """The steps of every run, and those that prepack weights for them."""
        for exchange in list(self._in_flight):
            self._finish(exchange)
        groups, made = self._prepack_groups(), self._prepacking.made
        read = {x for x in _instances(self._drafts) if x[1] in made} if groups else set()
        packed = [[x for x in _instances(group) if x in read] for group in groups]
        main = self._place(self._drafts, [*inputs, *itertools.chain.from_iterable(packed)], results)
        regions, kernels, prepacks = {x: i for i, x in enumerate(inputs)}, list(self.kernels), []
        used = {*_instances(self._drafts), *results}
        for group, kept in zip(groups, packed, strict=True):
            weights = [x for x in _instances(group) if x in regions]
            steps, memory = self._place(group, weights, kept)
            layout = layout_digest(kernels, steps, memory)
            (step, _, _, op), inverse = group[0], None
            if len(group) == len(weights) == 1 and op and weights[0] not in used:
                assert isinstance(step, Execute)
                inverse = inverse_of(kernels[step.kernel], op, weights[0][1])
            numbers, text = tuple(regions[x] for x in weights), inverse and print_kernel(inverse)
            prepacks.append(Prepack(layout, numbers, steps, memory, text or ""))
        return main, tuple(prepacks)

    def _prepack_groups(self) -> list[list[Draft]]:
        """The smallest that pass no buffers between them, so that each can be shared alone."""
        group_of: dict[Buffer, tuple[int, ...]] = {}
        for i, draft in enumerate(self._prepacked):
            joined = {j for span in draft.spans for j in group_of.get(span.buffer, ())}
            group = (*sorted(joined), i)
            buffers = {span.buffer for j in group for span in self._prepacked[j].spans}
            group_of |= dict.fromkeys(buffers & self._prepacking.made, group)
        return [[self._prepacked[i] for i in group] for group in sorted(set(group_of.values()))]

    def _place(
        self, drafts: Sequence[Draft], inputs: Sequence[Instance], results: Sequence[Instance]
    ) -> Placed:
        regions = {instance: i for i, instance in enumerate(dict.fromkeys([*inputs, *results]))}
        uses: dict[str, list[list[Buffer]]] = {device: [] for device in self._targets}
        swapped = _instances([draft for draft in drafts if isinstance(draft.step, Swap)])
        own = {instance: i for i, instance in enumerate([*regions, *swapped])}
        for draft in drafts:
            used: defaultdict[str, list[Buffer]] = defaultdict(list)
            for span in draft.spans:
                if (span.device, buffer := self._memory_of(span.buffer)) not in own:
                    used[span.device].append(buffer)
            for device, buffers in used.items():
                uses[device].append(buffers)

        places = {instance: (region, 0) for instance, region in own.items()}
        arenas: list[tuple[str, Size]] = [(device, buffer.nbytes) for device, buffer in swapped]
        for device, temporaries in uses.items():
            first = len(regions) + len(arenas)
            sizes = {b: b.nbytes for buffers in temporaries for b in buffers}
            fixed = {b: nbytes for b, nbytes in sizes.items() if isinstance(nbytes, int)}
            offsets, nbytes = pack([[b for b in bs if b in fixed] for bs in temporaries], fixed)
            varying = [[b for b in bs if b not in fixed] for bs in temporaries]
            numbers, more = share_regions(varying, sizes)
            places |= {(device, b): (first, offset) for b, offset in offsets.items()}
            places |= {(device, b): (first + 1 + number, 0) for b, number in numbers.items()}
            arenas += [(device, size) for size in (nbytes, *more)]

        def access(span: Span, written: bool) -> Access:
            region, offset = places[span.device, self._memory_of(span.buffer)]
            itemsize = span.buffer.dtype.itemsize
            return Access(region, offset + span.start * itemsize, span.size * itemsize, written)

        steps = tuple(
            step._replace(accesses=tuple(map(access, spans, written)))
            for step, spans, written, _ in drafts
            if step is not None
        )
        watching.watcher.placed([draft for draft in drafts if draft.step is not None], regions)
        return steps, Memory(
            devices=tuple(device for device, _ in (*regions, *arenas)),
            fresh=tuple(buffer.nbytes for _, buffer in list(regions)[len(inputs) :]),
            arenas=tuple(size for _, size in arenas),
            results=tuple(regions[instance] for instance in results),
        )
