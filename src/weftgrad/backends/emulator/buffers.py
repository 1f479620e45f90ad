"""A kernel's buffers while it runs: loads, stores and atomics, and the checks on them.

Threads run in lockstep here, so a race would never show in a result. Races are therefore found by
shadow memory: a record of who has touched each element since the last barrier.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from weftgrad.backends.emulator.faults import Fault, first
from weftgrad.backends.emulator.memory import POISON
from weftgrad.backends.emulator.values import (
    EVERYONE,
    Array,
    Mark,
    Value,
    held_as,
    listed,
    some,
    spread,
    unless_defined,
)
from weftgrad.ir.dtype import bool_
from weftgrad.ir.kernel.statements import Buffer, Space

_UNWRITTEN = -2  # In place of a mark, which the read that finds it will supply.
_NO_THREAD = np.iinfo(np.int32).max


class Accessors:
    """Shadow memory: for each element, the lowest and the highest thread that has touched it.

    That is enough to tell whether anyone else has.
    """

    def __init__(self, size: int) -> None:
        self.size, self.is_empty = size, True

    def add(self, places: Array, who: Array) -> None:
        if self.is_empty:
            self.lowest = np.full(self.size, _NO_THREAD, np.int32)
            self.highest = np.full(self.size, -1, np.int32)
            self.is_empty = False
        np.minimum.at(self.lowest, places, who)
        np.maximum.at(self.highest, places, who)

    def other_than(self, places: Array, who: Array, count: int = 1) -> Array:
        """For each access, an accessor of its element outside the `count` from `who` on, or -1."""
        if self.is_empty:
            return np.full(1, -1)
        lowest, highest = self.lowest.take(places), self.highest.take(places)
        return np.where(lowest < who, lowest, np.where(highest >= who + count, highest, -1))

    def forget(self, elements: Array) -> None:
        if elements.all():
            self.is_empty = True
        elif not self.is_empty:
            self.lowest[elements], self.highest[elements] = _NO_THREAD, -1


class Elements(ABC):
    """A buffer in a running kernel. Methods take offsets, the lanes that are `on`, and threads."""

    def __init__(self, buffer: Buffer, data: Array) -> None:
        self.buffer = buffer
        self.data = data.view(np.uint8 if buffer.dtype is bool_ else held_as(buffer.dtype))
        self.size = self.data.size if buffer.space is Space.GLOBAL else buffer.max_size

    def locate(self, offsets: Array, on: Array, threads: Array, verb: str) -> Array:
        """Places in `data`. A lane that is off gets a harmless one."""
        if on is not EVERYONE:
            offsets = offsets * on
        name, size = self.buffer.name, self.size
        if some(offsets.view(np.uint64) >= size):  # Unsigned, a negative offset is huge.
            thread, offset = first(on & ((offsets < 0) | (offsets >= size)), threads, offsets)
            raise Fault(f"out of bounds: it {verb} {name}[{offset}], of {size} elements", thread)
        return offsets

    def load(self, offsets: Array, on: Array, threads: Array, mark: int) -> Value:
        """`mark` goes on elements that nothing has written."""
        places = self.locate(offsets, on, threads, "reads")
        self.note_read(places, on, threads)
        data, marks = self.data.take(places), self.marks_at(places, mark)
        if self.buffer.dtype is bool_:
            data = data != 0
        if on is EVERYONE:
            return Value(data, marks)
        return Value(np.where(on, data, data.dtype.type(0)), _kept(marks, on))

    def store(self, offsets: Array, value: Value, on: Array, threads: Array) -> None:
        places = self.locate(offsets, on, threads, "writes")
        data = value.data.view(self.data.dtype)
        self.write(*listed(on, places, data, value.all_marks, threads))

    def atomic(
        self, op: np.ufunc, offsets: Array, value: Value, on: Array, threads: Array, mark: int
    ) -> None:
        places = self.locate(offsets, on, threads, "updates")
        places, data, marks, threads = listed(on, places, value.data, value.all_marks, threads)
        if (old_marks := self.marks_at(places, mark)) is not None:
            marks = np.maximum(marks, old_marks)
        self.note_atomic(places, marks | (marks != 0), threads)
        op.at(self.data, places, data)

    @abstractmethod
    def marks_at(self, places: Array, mark: int) -> Array | None: ...

    @abstractmethod
    def write(self, places: Array, data: Array, marks: Array, threads: Array) -> None:
        """Takes flat arrays. Of equal places, the last one wins."""

    @abstractmethod
    def note_atomic(self, places: Array, marks: Array, threads: Array) -> None: ...

    def note_read(self, places: Array, on: Array, threads: Array) -> None:
        return None

    def barrier(self, arrived: Array, tasks: Array) -> None:
        """Those of the running `tasks` that have `arrived` have passed a barrier on this buffer."""
        return None


def _kept(marks: Array | None, on: Array) -> Array | None:
    return None if marks is None else unless_defined(marks * on)


class Scratch(Elements):
    """A buffer of which each owner has a copy: each thread of registers, each task of shared."""

    def __init__(self, buffer: Buffer, owners: tuple[int, int]) -> None:
        count = owners[0] * owners[1]
        super().__init__(buffer, np.full(count * buffer.max_nbytes, POISON, np.uint8))
        self.starts = np.arange(count).reshape(1, *owners) * buffer.max_size
        self.marks = np.full(self.data.size, _UNWRITTEN, Mark)

    def locate(self, offsets: Array, on: Array, threads: Array, verb: str) -> Array:
        places: Array = super().locate(offsets, on, threads, verb) + self.starts
        return places

    def marks_at(self, places: Array, mark: int) -> Array | None:
        marks = self.marks.take(places)
        return np.where(marks == _UNWRITTEN, mark, marks) if some(marks) else None

    def write(self, places: Array, data: Array, marks: Array, threads: Array) -> None:
        self.data[places], self.marks[places] = data, marks

    def note_atomic(self, places: Array, marks: Array, threads: Array) -> None:
        np.maximum.at(self.marks, places, marks)


class Shared(Scratch):
    """Between two barriers, threads may share an element only to read it, or only in atomics."""

    def __init__(self, buffer: Buffer, tasks: int) -> None:
        super().__init__(buffer, (tasks, 1))
        self.accessors = {kind: Accessors(self.data.size) for kind in ("read", "write", "atomic")}
        self.copies: dict[str, Array] = {}  # By element, the `thread` and `group` of one in flight.

    def record_access(self, kind: str, places: Array, threads: Array) -> None:
        if self.copies and some(early := self.copies["thread"].take(places) >= 0):
            thread, other, place = first(early, threads, self.copies["thread"].take(places), places)
            element = f"{self.buffer.name}[{place % self.buffer.max_size}]"
            what = f"a missing wait: its {kind} of {element} comes before the end of a copy by"
            raise Fault(what, thread, other=other)
        self.accessors[kind].add(places, threads)
        for earlier, accessors in self.accessors.items():
            if accessors.is_empty or earlier == kind != "write":
                continue
            others = accessors.other_than(places, threads)
            if some(others >= 0):
                thread, other, place = first(others >= 0, threads, others, places)
                element = f"{self.buffer.name}[{place % self.buffer.max_size}]"
                what = f"a race on {element}: no barrier parts its {kind} from the {earlier} of"
                raise Fault(what, thread, other=other)

    def note_read(self, places: Array, on: Array, threads: Array) -> None:
        self.record_access("read", *listed(on, places, threads))

    def write(self, places: Array, data: Array, marks: Array, threads: Array) -> None:
        self.record_access("write", places, threads)
        super().write(places, data, marks, threads)

    def note_atomic(self, places: Array, marks: Array, threads: Array) -> None:
        self.record_access("atomic", places, threads)
        super().note_atomic(places, marks, threads)

    def start_copy(
        self, offsets: Array, value: Value, on: Array, threads: Array, groups: Array
    ) -> None:
        """The data is there at once, but nobody may touch it before `end_copies`."""
        self.store(offsets, value, on, threads)
        self.copies = self.copies or {k: np.full(self.data.size, -1) for k in ("thread", "group")}
        places, *facts = listed(on, self.locate(offsets, on, threads, "writes"), threads, groups)
        self.copies["thread"][places], self.copies["group"][places] = facts

    def end_copies(self, done: Array, threads: Array) -> None:
        """Each thread has awaited `done` groups. Their writes count as made now."""
        if self.copies:
            places = np.flatnonzero(self.copies["thread"] >= 0)
            owners = self.copies["thread"][places]
            limits = spread(done, threads.shape).take(owners - threads.flat[0])
            ended = self.copies["group"][places] < limits
            self.copies["thread"][places[ended]] = -1
            self.record_access("write", places[ended], owners[ended].astype(np.int32))

    def barrier(self, arrived: Array, tasks: Array) -> None:
        for accessors in self.accessors.values():
            accessors.forget(np.repeat(arrived, self.buffer.max_size))
