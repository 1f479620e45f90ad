"""Global memory during one launch, with race detection.

Threads may share an element to read it, in atomics, or to store the same value. A barrier lifts
that rule among the threads of a task, but nothing does among tasks.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from weftgrad.backends.emulator.buffers import Accessors, Elements
from weftgrad.backends.emulator.faults import Fault, first, require_defined
from weftgrad.backends.emulator.memory import Region
from weftgrad.backends.emulator.values import COMPUTED, Array, Mark, listed, some
from weftgrad.ir.kernel.asynchronous import roles_of
from weftgrad.ir.kernel.statements import Buffer, Kernel


def open_arguments(
    kernel: Kernel, regions: dict[Buffer, Region], threads_per_task: int
) -> dict[Buffer, Elements]:
    """An update in place has one address under two names, which then share their records."""
    names = defaultdict(list)
    for buffer, region in regions.items():
        names[region.data.ctypes.data, buffer.dtype.itemsize].append(buffer)
    arguments: dict[Buffer, Elements] = {}
    for buffers in names.values():
        size, history = max(regions[b].data.size // b.dtype.itemsize for b in buffers), {}
        if not kernel.writes.isdisjoint(buffers):
            history = {k: Accesses(size, threads_per_task) for k in ("read", "store", "atomic")}
        for buffer in buffers:
            arguments[buffer] = Argument(buffer, regions[buffer], history, bool(roles_of(kernel)))
    return arguments


class Accesses:
    """Shadow memory for one kind of access: since the task's last barrier, and before it."""

    def __init__(self, size: int, threads_per_task: int) -> None:
        self.recent, self.earlier = Accessors(size), Accessors(size)
        self.threads_per_task = threads_per_task

    def conflicting(self, places: Array, threads: Array, in_own_task: bool = True) -> Array:
        """For each new access, a thread whose access to the element is not ordered with it."""
        size = self.threads_per_task
        leaders = threads - threads % size
        others = np.maximum(
            self.recent.other_than(places, leaders, size),
            self.earlier.other_than(places, leaders, size),
        )
        if not in_own_task:
            return others
        return np.where(others >= 0, others, self.recent.other_than(places, threads))

    def barrier(self, tasks: Array) -> None:
        """An element that several tasks have touched stays recent, as it is a race for anyone."""
        if self.recent.is_empty:
            return
        recent, size = self.recent, self.threads_per_task
        task = recent.highest // size
        settled = np.isin(task, tasks) & (recent.lowest // size == task)
        self.earlier.add(np.flatnonzero(settled), recent.highest[settled])
        recent.forget(settled)


class Argument(Elements):
    """A global buffer. `history` has the accesses by kind, and is empty if it is only read."""

    def __init__(
        self, buffer: Buffer, region: Region, history: dict[str, Accesses], has_roles: bool
    ) -> None:
        super().__init__(buffer, region.data)
        self.bits = region.data.view(f"u{buffer.dtype.itemsize}")
        self.undefined = region.undefined.view(self.bits.dtype)
        self.history, self.has_roles = history, has_roles

    def marks_at(self, places: Array, mark: int) -> Array | None:
        undefined = self.undefined.take(places)
        return (undefined != 0) * Mark(mark) if some(undefined) else None

    def record_access(self, kind: str, places: Array, threads: Array) -> None:
        self.history[kind].recent.add(places, threads)
        for other_kind, accesses in self.history.items():
            if other_kind == kind or (accesses.recent.is_empty and accesses.earlier.is_empty):
                continue
            # An engine stores what the threads of its task have read, in an order not kept here.
            is_trusted = self.has_roles and "read" in (kind, other_kind)
            others = accesses.conflicting(places, threads, in_own_task=not is_trusted)
            how = f"{kind} may come before the {other_kind}"
            self.refuse(others >= 0, places, threads, others, how)

    def note_read(self, places: Array, on: Array, threads: Array) -> None:
        if self.history:
            self.record_access("read", *listed(on, places, threads))

    def write(self, places: Array, data: Array, marks: Array, threads: Array) -> None:
        self.refuse_computed(marks, threads)
        bits = data.view(self.bits.dtype)
        self.require_agreement(places, bits, threads)  # With earlier statements.
        self.bits[places] = bits
        every_byte = self.bits.dtype.type(int.from_bytes(b"\1" * bits.itemsize))
        self.undefined[places] = (marks != 0) * every_byte
        self.record_access("store", places, threads)
        self.require_agreement(places, bits, threads)  # Within this one.

    def require_agreement(self, places: Array, bits: Array, threads: Array) -> None:
        if some(differs := self.bits.take(places) != bits):
            others = self.history["store"].conflicting(places, threads)
            how = "value differs from the store"
            self.refuse(differs & (others >= 0), places, threads, others, how)

    def note_atomic(self, places: Array, marks: Array, threads: Array) -> None:
        self.refuse_computed(marks, threads)
        self.record_access("atomic", places, threads)

    def refuse(self, racing: Array, places: Array, threads: Array, others: Array, how: str) -> None:
        if some(racing):
            thread, other, place = first(racing, threads, others, places)
            raise Fault(f"a race on {self.buffer.name}[{place}]: its {how} of", thread, other=other)

    def refuse_computed(self, marks: Array, threads: Array) -> None:
        if some(marks):
            use = f"went into what it stores in {self.buffer.name}"
            require_defined(marks, marks & COMPUTED != 0, threads, use)

    def barrier(self, arrived: Array, tasks: Array) -> None:
        for accesses in self.history.values():
            accesses.barrier(tasks[arrived])
