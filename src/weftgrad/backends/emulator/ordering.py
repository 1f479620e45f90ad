"""Whether accesses by different roles, and by the engines that they start, are in order.

Copies and products are carried out at once, so a missing wait would never show in a result. Vector
clocks find it. Each *actor* counts its own events: a group of threads its arrivals, a barrier its
phases, and an engine what it was given. A Clock says how many of each actor's are known to be over,
and only waiting adds to that.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from weftgrad.backends.emulator.buffers import Shared
from weftgrad.backends.emulator.faults import Fault
from weftgrad.backends.emulator.values import Array, some
from weftgrad.ir.kernel.statements import Buffer

Clock = Counter[str]  # By the actors' names, which are fit for a message.
Event = tuple[str, int]


@dataclass
class Phases:
    """The state of one mbarrier."""

    name: str
    count: int
    ended: int = 0
    arrivals: int = 0
    nbytes: int = 0  # Announced, and not yet there.
    last_load: int = 0  # The phase with which it ends.
    gathered: Clock = field(default_factory=Clock)  # What those who have arrived know.
    published: Clock = field(default_factory=Clock)  # The same, when the last phase ended.
    passed: Clock = field(default_factory=Clock)  # Who has waited for that end, and when.

    @property
    def load(self) -> Event:
        """What a bulk load that starts now is part of."""
        return f"a bulk load on {self.name}", self.ended + 1

    def change(self, arrivals: int, nbytes: int, clock: Clock, thread: int) -> None:
        self.arrivals, self.nbytes = self.arrivals + arrivals, self.nbytes + nbytes
        self.gathered |= clock
        if self.nbytes < 0:
            raise Fault(f"a wrong byte count: {self.name} gets {-self.nbytes} too many", thread)
        if self.arrivals > self.count:
            raise Fault(f"{self.name} gets more than its {self.count} arrivals in a phase", thread)
        if self.arrivals == self.count and not self.nbytes:
            for late in self.passed - self.gathered:  # The parity would flip twice unseen.
                raise Fault(f"a wrong phase: {self.name} may move on before {late} waits", thread)
            self.published = self.gathered | Clock(dict([self.load]))
            self.ended, self.arrivals, self.passed = self.ended + 1, 0, Clock()

    def __str__(self) -> str:
        state = f"{self.arrivals} of {self.count} arrivals, and expects {self.nbytes} more bytes"
        return f"{self.name}, whose phase {self.ended} has {state}"


@dataclass
class Turn:
    """The warpgroup that is running, and its vector clock."""

    name: str = ""
    clock: Clock = field(default_factory=Clock)


class Watched(Shared):
    """A task's shared buffer while it has roles. It knows each actor's last use of each element."""

    def __init__(self, before: Shared, turn: Turn) -> None:
        super().__init__(before.buffer, 1)
        self.data, self.marks, self.turn = before.data, before.marks, turn
        self.uses: dict[tuple[str, str], Array] = {}
        self.writers = np.full(self.data.size, -1)  # The thread, if it was a plain store.

    def use(self, kind: str, places: Array, event: Event, thread: int) -> None:
        for (earlier, actor), times in self.uses.items():
            is_harmless = earlier == kind != "write"
            if not is_harmless and some(unknown := times.take(places) > self.turn.clock[actor]):
                element = _element(self.buffer, places[unknown])
                what = f"its {kind} of {element} is not ordered after the {earlier} by {actor}"
                raise Fault(f"a missing wait or a wrong phase: {what}", thread)
        if (key := (kind, event[0])) not in self.uses:
            self.uses[key] = np.zeros(self.data.size, np.int32)
        self.uses[key][places] = event[1]

    def record_access(self, kind: str, places: Array, threads: Array) -> None:
        name = self.turn.name
        self.use(kind, places, (name, self.turn.clock[name]), int(threads[0]))
        # Within a group, only a round trip through the barriers orders one thread after another.
        super().record_access(kind, places, threads)
        if kind != "read":
            self.writers[places] = threads

    def require_fence(self, places: Array, fenced_warp: Array | int, thread: int) -> None:
        """An engine sees a plain store only after a fence, and only `BulkStore` has one."""
        writers = self.writers.take(places)
        if some(unseen := (writers >= 0) & (writers // 32 != fenced_warp)):
            element = _element(self.buffer, places[unseen])
            raise Fault(f"no fence lets an engine see the plain store to {element}", thread)

    def leave(self, threads: Array) -> None:
        """These threads have arrived somewhere. From here on, the clocks judge what they did."""
        for accessors in self.accessors.values():
            if not accessors.is_empty:
                accessors.forget(
                    (accessors.lowest >= threads.min()) & (accessors.highest <= threads.max())
                )


def _element(buffer: Buffer, places: Array) -> str:
    return f"{buffer.name}[{places.flat[0]}]"
