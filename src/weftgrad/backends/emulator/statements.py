"""Runs statements for a group of threads, in lockstep.

Where threads diverge, each path runs in turn with only its own threads active, and they reconverge
at the end of the statement. Running is a generator, which yields where a group must wait for
another: see `roles.py`.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator
from functools import reduce
from typing import Any

import numpy as np

from weftgrad.backends.emulator import dots
from weftgrad.backends.emulator.arithmetic import ATOMIC
from weftgrad.backends.emulator.buffers import Elements, Shared
from weftgrad.backends.emulator.expressions import Expressions
from weftgrad.backends.emulator.faults import Fault, first
from weftgrad.backends.emulator.steps import Step
from weftgrad.backends.emulator.values import (
    NOBODY,
    Array,
    Value,
    as_words,
    choose,
    computed,
    constant,
    narrowed,
    spread,
)
from weftgrad.backends.emulator.warps import require_whole_groups
from weftgrad.ir.dtype import uint32
from weftgrad.ir.expr import TRUE
from weftgrad.ir.index import Var
from weftgrad.ir.kernel.asynchronous import AsyncCopy, AwaitCopies, Roles
from weftgrad.ir.kernel.dots import (
    WORD_BYTES,
    ClearTile,
    ConfigureTiles,
    LoadTile,
    MultiplyTiles,
    StoreTile,
    TileStatement,
)
from weftgrad.ir.kernel.statements import (
    Assign,
    Atomic,
    Barrier,
    Break,
    Buffer,
    If,
    Local,
    Loop,
    Require,
    Store,
    Switch,
    While,
)
from weftgrad.ir.target import Target

Turns = Generator[Any, None, None]


class Group(Expressions):
    """The interpreter: runs statements for many threads at once (SIMT), under an active mask."""

    def __init__(self, target: Target, threads: Array, buffers: dict[Buffer, Elements]) -> None:
        super().__init__(target, threads, buffers)
        self.owners: dict[Local, Array] = {}  # The threads that declared each local.
        self.copy_groups: Array = np.zeros((1, 1, 1), int)  # How many each thread has ended.
        self.tile_shapes: tuple[tuple[int, int], ...] = ()
        self.tiles: dict[int, Value] = {}  # A lane for each word.

    def bind(self, var: Var, value: Value) -> None:
        """The compiler has relied on a variable's bounds, so they must be true."""
        self.values[var] = value
        if isinstance(value.data, int) and var.low <= value.data <= var.high:
            return
        if (outside := ((value.array < var.low) | (value.array > var.high)) & self.active).any():
            thread, number = first(outside, self.threads, value.array)
            raise Fault(f"{var} is {number}, outside its bounds [{var.low}, {var.high}]", thread)

    def run(self, steps: list[Step], active: Array) -> Turns:
        """Leaves those active that reach the end: `active` itself, unless some break out."""
        self.active = active
        for step in steps:
            if self.active is NOBODY:
                break
            self.statement = step.statement
            self.evaluate(step.nodes)
            yield from self.step(step)

    def step(self, step: Step) -> Turns:
        match statement := step.statement:
            case Assign(local, value):
                self.assign(local, self.values[value], step.declares)
            case Store(buffer, offset, value, mask):
                offsets, on = self.access(offset, mask)
                if on is not NOBODY:
                    self.buffers[buffer].store(offsets, self.values[value], on, self.threads)
            case Loop():
                yield from self.loop(statement, step)
            case If(condition):
                holds = self.defined(self.values[condition], "a branch")
                yield from self.branch(step, [holds, ~holds])
            case Barrier():
                self.barrier(statement)
            case Atomic():
                self.atomic(statement)
            case While():
                yield from self.repeat(statement, step)
            case Switch(value, cases):
                subject = self.defined(self.values[value], "a branch")
                matches = [subject == number for number, _ in cases]
                yield from self.branch(step, [*matches, ~reduce(np.logical_or, matches, NOBODY)])
            case Break():
                self.active = NOBODY
            case Require(condition, message):
                fails = ~self.defined(self.values[condition], "a check") & self.active
                if fails.any():
                    raise Fault(message, *first(fails, self.threads))
            case AsyncCopy():
                self.start_copy(statement)
            case AwaitCopies(pending, buffers):
                self.copy_groups = self.copy_groups + self.active
                for buffer in buffers:
                    done = (self.copy_groups - pending) * self.active
                    self.shared(buffer).end_copies(done, self.threads)
            case TileStatement():
                self.tile_statement(statement)
            case Roles():
                yield step  # Other groups take over.

    def assign(self, local: Local, value: Value, declares: bool) -> None:
        if declares:
            self.owners[local] = self.active
        elif self.active is not self.owners[local]:  # The others keep what they had.
            value = choose(self.active, value, self.values[local])
        self.values[local] = value

    def atomic(self, atomic: Atomic) -> None:
        op, buffer, value = ATOMIC[atomic.op], atomic.buffer, self.values[atomic.value]
        if buffer.dtype.bitsize < 32 or (buffer.dtype.is_float and "bitwise" in op.__name__):
            raise self.refuse(f"there is no atomic {atomic.op} of {buffer.dtype}")
        offsets, on = self.access(atomic.offset, TRUE)
        self.buffers[buffer].atomic(op, offsets, value, on, self.threads, self.mark_for(buffer))

    def barrier(self, barrier: Barrier) -> None:
        threads, size = self.threads, self.threads.shape[2]
        require_whole_groups(self.active, threads, size, "task reach this barrier")
        arrived, tasks = spread(self.active, threads.shape)[0, :, 0], threads[0, :, 0] // size
        for buffer in barrier.buffers:
            self.buffers[buffer].barrier(arrived, tasks)

    def shared(self, buffer: Buffer) -> Shared:
        self.require_async_copies()
        if not isinstance(found := self.buffers[buffer], Shared):
            raise self.refuse(f"{buffer.name} is not shared among threads")
        return found

    def start_copy(self, copy: AsyncCopy) -> None:
        to, on = self.access(copy.offset, TRUE)
        offsets, reading = self.access(copy.source_offset, copy.mask)
        lanes = np.arange(16 // copy.buffer.dtype.itemsize).reshape(-1, 1, 1)
        if (odd := on & (to % lanes.size != 0) | reading & (offsets % lanes.size != 0)).any():
            raise Fault("its copy is not aligned to 16 bytes", *first(odd, self.threads))
        mark = self.mark_for(copy.source)
        value = self.buffers[copy.source].load(offsets + lanes, reading, self.threads, mark)
        self.shared(copy.buffer).start_copy(to + lanes, value, on, self.threads, self.copy_groups)

    # ---- Tiles ----

    def tile_statement(self, statement: TileStatement) -> None:
        """The verifier has checked their shapes."""
        match statement:
            case ConfigureTiles(shapes):
                self.tile_shapes, self.tiles = shapes, {}
                for tile in range(len(shapes)):
                    self.tiles[tile] = constant(0, uint32)
            case ClearTile(tile):
                self.set_tile(tile, constant(0, uint32))
            case LoadTile(tile, buffer):
                offsets, mark = self.tile_offsets(statement), self.mark_for(buffer)
                value = self.buffers[buffer].load(offsets, self.active, self.threads, mark)
                self.set_tile(tile, as_words(value, len(offsets)))
            case StoreTile(tile, buffer):
                offsets = self.tile_offsets(statement)
                self.buffers[buffer].store(offsets, self.tiles[tile], self.active, self.threads)
            case MultiplyTiles(name, total, a, b):
                operands = [self.matrix(tile) for tile in (a, b, total)]
                sums = dots.multiply_tiles(self.instruction(name), *operands)
                result = computed(None, *(self.tiles[tile] for tile in (a, b, total)))
                marks = None if result.marks is None else result.marks.max(0, keepdims=True)
                self.set_tile(total, Value(sums.reshape(-1, *sums.shape[2:]), marks))

    def set_tile(self, tile: int, value: Value) -> None:
        self.tiles[tile] = choose(self.active, value, self.tiles[tile])

    def matrix(self, tile: int) -> Array:
        (rows, words), data = self.tile_shapes[tile], self.tiles[tile].data
        return spread(data, (rows * words, *data.shape[1:])).reshape(rows, words, *data.shape[1:])

    def tile_offsets(self, access: LoadTile | StoreTile) -> Array:
        rows, words = self.tile_shapes[access.tile]
        length = words * WORD_BYTES // access.buffer.dtype.itemsize
        row, within = np.divmod(np.arange(rows * length).reshape(-1, 1, 1), length)
        offsets: Array = self.access(access.offset, TRUE)[0] + within
        return offsets + row * self.size(access.stride).array  # type: ignore[no-any-return]

    # ---- Control flow ----

    def branch(self, step: Step, conditions: list[Array]) -> Turns:
        before, left = self.active, []
        entered = [narrowed(before, condition) for condition in conditions]
        for path in zip(step.blocks, entered, strict=True):
            yield from self.run(*path)
            left.append(self.active)
        some_broke_out = any(a is not b for a, b in zip(entered, left, strict=True))
        self.active = narrowed(before, reduce(np.logical_or, left)) if some_broke_out else before

    def loop(self, loop: Loop, step: Step) -> Turns:
        before = self.active
        start = self.defined(self.size(loop.start), "the start of a loop")
        stop = self.defined(self.size(loop.stop), "the end of a loop")
        for trip in itertools.count():
            goes_on = start + trip < stop
            if goes_on is not True:
                self.active = NOBODY if goes_on is False else narrowed(self.active, goes_on)
            if self.active is NOBODY:
                break
            self.statement = loop
            self.bind(loop.var, Value(start + trip))
            self.evaluate(step.each_trip)
            yield from self.run(step.blocks[0], self.active)
        self.active = before

    def repeat(self, loop: While, step: Step) -> Turns:
        before = self.active
        while True:
            goes_on = self.defined(self.values[loop.condition], "a branch")
            yield from self.run(step.blocks[0], narrowed(self.active, goes_on))
            if self.active is NOBODY:
                break
            self.statement = loop
            self.evaluate(step.nodes)
        self.active = before
