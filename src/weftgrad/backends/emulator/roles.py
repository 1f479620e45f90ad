"""Runs the roles of one task. Each warpgroup is a Group of its own, and they take turns."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from weftgrad.backends.emulator import warps
from weftgrad.backends.emulator.buffers import Scratch, Shared
from weftgrad.backends.emulator.faults import Fault
from weftgrad.backends.emulator.ordering import Clock, Event, Phases, Turn, Watched
from weftgrad.backends.emulator.statements import Group, Turns
from weftgrad.backends.emulator.steps import Step
from weftgrad.backends.emulator.values import EVERYONE, Array, Value, computed, spread
from weftgrad.ir.expr import TRUE
from weftgrad.ir.index import Size
from weftgrad.ir.kernel.asynchronous import (
    CHUNK,
    LINE,
    WARP,
    WARPGROUP,
    Arrive,
    Await,
    AwaitProducts,
    AwaitStores,
    BulkLoad,
    BulkStore,
    Descriptor,
    GroupMultiply,
    Role,
    Roles,
    StoreMatrices,
    TensorMap,
    held_by,
    swizzle,
)
from weftgrad.ir.kernel.statements import Buffer, Local, Space, Statement


@dataclass
class _Task:
    barriers: dict[Buffer, list[Phases]]
    turn: Turn


def take_turns(whole: Group, step: Step) -> Iterator[Group]:
    """Gives each group just before it runs, so that the caller knows whom to blame for a fault."""
    roles, limits = step.statement, whole.target.threads
    assert isinstance(roles, Roles)
    if limits is None or not limits.has_warpgroups:
        raise whole.refuse("the target has no warpgroups")
    barriers = {
        b: [Phases(f"{b.name}[{i}]", n) for i in range(b.max_size)] for b, n in roles.barriers
    }
    task = _Task(barriers, Turn())
    for buffer, elements in whole.buffers.items():
        if isinstance(elements, Shared):
            whole.buffers[buffer] = Watched(elements, task.turn)

    running: dict[_Warpgroup, Turns] = {}
    for part in step.blocks[0]:
        role = part.statement
        assert isinstance(role, Role)
        for _ in range(role.warpgroups):
            group = _Warpgroup(whole, len(running), min(role.threads, WARPGROUP), task)
            running[group] = group.run(part.blocks[0], EVERYONE)
    known = Clock()
    while running:
        before = sum(group.progress for group in running), len(running)
        for group, turns in list(running.items()):
            task.turn.name, task.turn.clock = group.name, group.clock
            yield group
            if next(turns, None) is None:
                group.end()
                known |= group.clock
                del running[group]
        if before == (sum(group.progress for group in running), len(running)):
            others = "".join(f"; {g.name} for {g.awaited}" for g in running if g is not group)
            raise group.refuse(f"a deadlock: it waits for {group.awaited}{others}")
    for phases in (phases for array in barriers.values() for phases in array):
        if phases.last_load > known[phases.load[0]]:
            raise group.refuse(f"a missing wait: the task ends during {phases.load[0]}")


class _Warpgroup(Group):
    """One warpgroup of a role, with its vector clock and its asynchronous work in flight."""

    def __init__(self, whole: Group, number: int, size: int, task: _Task) -> None:
        def own(array: Any) -> Any:
            varies = isinstance(array, np.ndarray) and array.shape[2] > 1
            return array[:, :, number * WARPGROUP :][:, :, :size] if varies else array

        super().__init__(whole.target, own(whole.threads), dict(whole.buffers))
        self.values = {node: Value(own(x.data), own(x.marks)) for node, x in whole.values.items()}
        self.owners, self.reads = dict.fromkeys(whole.owners, EVERYONE), whole.reads
        self.task, self.name, self.leader = task, f"warpgroup {number}", int(self.threads.flat[0])
        self.clock, self.progress = Clock({self.name: 1}), 0
        self.awaited: Phases | None = None
        self.started = Clock()  # What its two engines have been given.
        self.products, self.stores = f"a product of {self.name}", f"a bulk store of {self.name}"
        self.in_flight: deque[GroupMultiply] = deque()
        for buffer in (b for b in self.buffers if b.space is Space.REGISTER):
            self.buffers[buffer] = Scratch(buffer, (1, size))

    def step(self, step: Step) -> Turns:
        self.progress += 1
        if self.in_flight:
            self.require_free_registers(step.statement)
        match statement := step.statement:
            case Await():
                yield from self.wait(statement)
            case Arrive(barriers, index, nbytes):
                count = -(-self.threads.size // WARP)
                self.phases(barriers, index).change(count, count * nbytes, self.clock, self.leader)
                self.clock[self.name] += 1
                for elements in self.buffers.values():
                    if isinstance(elements, Watched):
                        elements.leave(self.threads)
            case BulkLoad():
                self.bulk_load(statement)
            case BulkStore():
                self.bulk_store(statement)
            case StoreMatrices(buffer, offset, value):
                rows, on = self.access(offset, TRUE)
                offsets = warps.matrix_elements(rows, False, on, self.threads)
                self.buffers[buffer].store(offsets, self.values[value], on, self.threads)
            case GroupMultiply():
                self.multiply(statement)
            case AwaitStores(pending):
                self.wait_for_engine(self.stores, pending)
            case AwaitProducts(pending, freed):
                self.wait_for_engine(self.products, pending)
                while len(self.in_flight) > pending:
                    # The compiler is free to move a use of any other to before the wait.
                    sums = self.in_flight.popleft().sums
                    if sums not in (*freed, *(product.sums for product in self.in_flight)):
                        raise self.refuse(f"the wait ends a product, but does not name {sums.name}")
            case _:
                yield from super().step(step)

    def end(self) -> None:
        for engine in self.started - self.clock:
            raise Fault(f"a missing wait: its role ends during {engine}", self.leader)

    # ---- Waiting ----

    def require_everyone(self, threads: int | None = None) -> None:
        if threads not in (None, self.threads.size):
            raise self.refuse(f"this is for {threads} threads, not for {self.threads.size}")
        warps.require_whole_groups(self.active, self.threads, self.threads.size, "role reach this")

    def uniform(self, x: Size, among: int = WARPGROUP) -> list[int]:
        """Its value in each run of so many threads, which must agree."""
        array = self.defined(Value(self.size(x).array, self.size(x).marks), "an address")
        runs = spread(array, self.threads.shape).reshape(-1, min(among, self.threads.size))
        if (runs != runs[:, :1]).any():
            raise self.refuse(f"{x} differs among {runs.shape[1]} threads that act as one")
        return [int(number) for number in runs[:, 0]]

    def phases(self, barriers: Buffer, index: Size) -> Phases:
        self.require_everyone()
        (number,), array = self.uniform(index), self.task.barriers.get(barriers, [])
        if not 0 <= number < len(array):
            raise self.refuse(f"{barriers.name}[{number}] is not a barrier")
        return array[number]

    def wait(self, wait: Await) -> Turns:
        self.awaited = phases = self.phases(wait.barriers, wait.index)
        while [phases.ended % 2] == self.uniform(wait.parity):
            yield phases
        self.clock |= phases.published
        phases.passed[self.name] = self.clock[self.name]

    def start(self, engine: str) -> Event:
        self.started[engine] += 1
        return engine, self.started[engine]

    def wait_for_engine(self, engine: str, pending: int) -> None:
        self.require_everyone(WARPGROUP)
        self.clock |= Clock({engine: self.started[engine] - pending})

    def require_free_registers(self, statement: Statement) -> None:
        if isinstance(statement, AwaitProducts):
            return
        written = () if statement.blocks() else statement.writes
        used = {*written, *(symbol for x in statement.operands() for symbol in x.symbols)}
        if isinstance(statement, GroupMultiply):  # Products into the same sums queue up.
            used.discard(statement.sums)
        for product in self.in_flight:
            for local in (x for x in (product.sums, product.a) if x in used):
                if isinstance(local, Local) and (local is product.sums or local in written):
                    raise self.refuse(f"a missing wait: {local.name} belongs to {self.products}")

    # ---- Engines ----

    def places(self, tiles: Buffer, offsets: Array) -> tuple[Watched, Array]:
        elements, places = self.buffers[tiles], swizzle(offsets).reshape(-1, 1, 1)
        if not isinstance(elements, Watched):
            raise self.refuse(f"{tiles.name} is not in shared memory")
        return elements, elements.locate(places, EVERYONE, self.threads[:, :, :1], "uses")

    def boxes(self, copy: BulkLoad | BulkStore) -> Iterator[tuple[int, Array, Array, Array]]:
        """By warp: its first thread, offsets in the tile and in memory, and what is inside."""
        tensor, is_store = copy.map, isinstance(copy, BulkStore)
        (start,), shape, strides = (
            [self.uniform(x)[0] for x in part]
            for part in ([tensor.start], tensor.shape, tensor.strides)
        )
        if flaw := TensorMap(tensor.buffer, start, (*shape,), (*strides,), tensor.box).flaw():
            raise self.refuse(f"at these sizes there is no such tensor map: {flaw}")
        sizes = zip(*(self.uniform(x, WARP) for x in (copy.offset, *copy.corner)), strict=True)
        for warp, (offset, *corner) in enumerate(sizes):
            thread = self.leader + WARP * warp
            if offset % LINE:
                raise Fault(f"a tile at {offset} is not aligned to 128 bytes", thread)
            if corner[-1] % CHUNK or (is_store and min(corner) < 0):
                raise Fault(f"an illegal instruction: no box can have the corner {corner}", thread)
            at = np.indices(tensor.box).reshape(len(corner), -1) + np.array(corner)[:, None]
            ends = np.array(shape)[:, None]
            ends[-1] += -ends[-1] % CHUNK * is_store  # As recorded on a card.
            offsets = start + np.array(strides) @ at
            inside = ((at >= 0) & (at < ends)).all(0)
            within = offset + np.arange(tensor.box_size)
            yield thread, within, offsets.reshape(-1, 1, 1), inside.reshape(-1, 1, 1)

    def bulk_load(self, copy: BulkLoad) -> None:
        self.require_everyone(1)
        phases, source = self.phases(copy.barriers, copy.index), copy.map.buffer
        ((thread, within, offsets, inside),) = self.boxes(copy)
        value = self.buffers[source].load(offsets, inside, self.threads, self.mark_for(source))
        tiles, places = self.places(copy.tiles, within)
        tiles.use("write", places, phases.load, thread)
        tiles.data[places], tiles.marks[places] = value.data, value.all_marks
        tiles.writers[places], phases.last_load = -1, phases.load[1]
        phases.change(0, -2 * copy.map.box_size, Clock(), thread)

    def bulk_store(self, copy: BulkStore) -> None:
        self.require_everyone(WARPGROUP)
        event = self.start(self.stores)
        for thread, within, offsets, inside in self.boxes(copy):
            value = self.read(copy.tiles, within, event, thread // WARP)
            self.buffers[copy.map.buffer].store(offsets, value, inside, np.int32([[[thread]]]))  # type: ignore[arg-type]

    def read(self, buffer: Buffer, offsets: Array, event: Event, fenced_warp: int = -1) -> Value:
        tiles, places = self.places(buffer, offsets)
        tiles.use("read", places, event, self.leader)
        tiles.require_fence(places, fenced_warp, self.leader)
        return Value(tiles.data.take(places), tiles.marks_at(places, self.mark_for(buffer)))

    def operand(self, x: Descriptor | Local, side: int, depth: int, event: Event) -> Value:
        """As a matrix of `side` by `depth`."""
        if isinstance(x, Local):
            held, slots = self.values[x], np.argsort(_cells(depth), axis=None)
            parts = [
                spread(a, (depth // 2, 1, WARPGROUP)).take(slots)
                for a in (held.data, held.all_marks)
            ]
        else:
            (offset,), (i, k) = self.uniform(x.offset), np.indices((side, depth))
            if offset % CHUNK:
                raise self.refuse(f"an operand at {offset} is not aligned to 16 bytes")
            across = x.replace(is_transposed=not x.is_transposed).advance(i)
            held = self.read(x.tiles, offset + x.advance(k) + across, event)
            parts = [held.data, spread(held.all_marks, held.data.shape)]
        return Value(*(part.reshape(side, depth) for part in parts))

    def multiply(self, product: GroupMultiply) -> None:
        self.require_everyone(WARPGROUP)
        event, dtype, cells = (
            self.start(self.products),
            product.b.tiles.dtype,
            _cells(product.columns),
        )
        a = self.operand(product.a, 64, product.depth, event)
        b = self.operand(product.b, product.columns, product.depth, event)
        left, right = (warps.numbers(x.data, dtype).astype(np.float64) for x in (a, b))
        marks = np.maximum(a.all_marks.max(1)[:, None], b.all_marks.max(1))
        new = Value((left @ right.T).take(cells), marks.take(cells) if marks.any() else None)
        adds = self.defined(self.values[product.adds], "a product")
        if adds.any() != adds.all():
            raise self.refuse("only some threads of its warpgroup add to their sums")
        parts = [new, self.values[product.sums]] if adds.any() else [new]
        total = sum((part.data for part in parts[1:]), new.data)
        self.values[product.sums] = computed(total.astype(np.float32), *parts)
        self.in_flight.append(product)


def _cells(columns: int) -> Array:
    """The row-major position of each element of each thread, in a matrix of 64 rows."""
    element, _, thread = np.indices((columns // 2, 1, WARPGROUP))
    row, column = held_by(thread // WARP, thread % WARP, element)
    cells: Array = row * columns + column
    return cells
