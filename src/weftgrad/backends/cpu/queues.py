"""Encodes batches as the lists that `replay` in `pool.ll` runs.

One thread services the queues of all CPU devices, in the batch's order, and gives every core to
each kernel in turn. So barriers cost nothing, and there is no queue for copies.
"""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections import defaultdict

from weftgrad.backends.cpu.codegen import Library, Loader
from weftgrad.backends.cpu.memory import HostMemory
from weftgrad.backends.cpu.pool import entry_points, pool_of
from weftgrad.backends.cpu.processor import host, thread_count
from weftgrad.codegen.render.llvm.cpu import ENTRY
from weftgrad.ir.plan import Execute
from weftgrad.runtime.buffer import Allocator
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.commands import TIMELINE, Batch, Counter, Queue, Signal, Timestamp, Wait
from weftgrad.runtime.linking import BATCH_SHIFT, Table, Word
from weftgrad.runtime.program import Program
from weftgrad.runtime.waiting import wait_until

_END, _WAIT = 0, 1  # In the place of a kernel's address.
_ONE_TASK = 0, 1


class CpuQueues:
    """The `Queues` of all CPU devices: their counters, scratch memory and loaded code."""

    has_copy_queue, holds_the_host = False, True

    def __init__(self) -> None:
        self.counters: defaultdict[Counter, ctypes.c_int64] = defaultdict(ctypes.c_int64)
        self.scratch = Allocator("CPU", HostMemory()).arena  # For each thread.
        self._loader = Loader(host("native"))
        self._libraries: Recent[str, Library] = Recent(1024)

    def library(self, program: Program) -> Library:
        known = self._libraries.get(program.key)
        return known or self._libraries.put(
            program.key, self._loader.load(program.code.image, ENTRY)
        )

    def link(self, batch: Batch, table: Table) -> CommandList:
        return CommandList(self, batch, table)


class CommandList:
    """The `Link` of a batch: a flat list of words that `replay` interprets, with no Python."""

    def __init__(self, queues: CpuQueues, batch: Batch, table: Table) -> None:
        used = dict.fromkeys(step.kernel for _, step in batch.steps if isinstance(step, Execute))
        self._libraries = {kernel: queues.library(table.programs[kernel]) for kernel in used}
        self._scratch, self._threads = queues.scratch, thread_count()
        self._stride = max((table.programs[k].code.scratch_bytes for k in used), default=0)
        self._timelines = [queues.counters[Counter(name, TIMELINE)] for name in batch.devices]
        self._pack = struct.Struct(f"{2 + table.size + 2 * len(batch.devices)}q").pack
        stamps = sum(isinstance(command, Timestamp) for _, command in batch.commands)
        self._times = array("q", bytes(16 * stamps))  # Seconds and nanoseconds of each.

        self._words = array("q")
        self._waits: dict[int, tuple[Queue, Wait]] = {}  # By their offset in bytes.
        next_time = self._times.buffer_info()[0]
        for queue, command in batch.commands:
            match command:
                case Execute(kernel=kernel):
                    self._add(self._libraries[kernel].addresses[ENTRY], table.launch(command))
                case Wait(counter, value) | Signal(counter, value):
                    if isinstance(command, Wait):
                        self._waits[8 * len(self._words)] = queue, command
                    function = (
                        _WAIT if isinstance(command, Wait) else entry_points()["signal_counter"]
                    )
                    where = 0, ctypes.addressof(queues.counters[counter])
                    self._add(
                        function, [_ONE_TASK, where, table.value(counter, value, batch.devices)]
                    )
                case Timestamp():
                    self._add(entry_points()["timestamp"], [_ONE_TASK, (0, next_time)])
                    next_time += 16
        self._words.append(_END)
        self._start = self._words.buffer_info()[0]

    def _add(self, function: int, words: list[Word]) -> None:
        self._words.extend((function, len(words)))
        self._words.extend([number for word in words for number in word] + [0] * len(words))

    def reserve(self) -> None:
        if self._stride * self._threads > self._scratch.nbytes:
            self._scratch.reserve(self._stride * self._threads)

    def submit(self, entries: list[int]) -> None:
        pool = pool_of(self._threads)
        timelines: list[int] = []
        for timeline in self._timelines:
            timelines += (value := timeline.value, value << BATCH_SHIFT)
        table = self._pack(self._scratch.address, self._stride, *entries, *timelines)
        if stopped := pool.replay(pool.state, self._start, table):
            self._resume(stopped, table)

    def _resume(self, at: int, table: bytes) -> None:
        """Polls a replay that stopped at an unsatisfied wait, until it has run to the end."""
        pool = pool_of(self._threads)

        def has_ended() -> bool:
            nonlocal at
            at = pool.replay(pool.state, at, table)
            return not at

        def describe() -> str:
            queue, wait = self._waits[at - self._start]
            return f"{queue} waits for signal {wait.value} of {wait.counter}"

        wait_until(has_ended, describe)

    def timestamps(self) -> list[float]:
        return [s + ns / 1e9 for s, ns in zip(self._times[::2], self._times[1::2], strict=True)]
