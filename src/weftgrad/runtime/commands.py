"""What devices are told to do: batches of commands on queues, as hardware takes them.

Each device has a compute queue, and perhaps a copy queue. A queue starts its commands in order,
but they may overlap, except across a barrier. Queues synchronise through counters that only rise
(timeline semaphores): one for each queue, and each device's timeline, which counts its finished
batches.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from weftgrad.ir.plan import Control, Copy, Execute

COMPUTE, COPY, TIMELINE = "compute", "copy", "timeline"


class Counter(NamedTuple):
    """A device's timeline, or the progress of one of its queues, which also names that queue."""

    device: str
    kind: str

    def __str__(self) -> str:
        return f"the {self.kind}{' queue' * (self.kind != TIMELINE)} of {self.device}"


Queue = Counter


@dataclass(frozen=True, slots=True)
class Wait:
    """Blocks the queue until the counter has reached the value.

    Values count from the start of the batch, so that one encoding serves every run. A timeline is
    at 0 once the device's previous batch is done.
    """

    counter: Counter
    value: int


@dataclass(frozen=True, slots=True)
class Signal:
    """Sets the counter, once all that is before it on its queue is done."""

    counter: Counter
    value: int


@dataclass(frozen=True, slots=True)
class QueueBarrier:
    """What follows on the queue starts only when all that is before it is done."""


@dataclass(frozen=True, slots=True)
class Timestamp:
    """Records the device's time, and is a barrier. Each step of a timed batch lies between two."""


Command = Wait | Signal | QueueBarrier | Timestamp | Execute | Copy | Control


@dataclass(frozen=True)
class Batch:
    """The commands that are submitted together, each with its queue."""

    devices: tuple[str, ...]  # All that it runs on, or whose memory it touches.
    # Only the order within each queue counts. But every signal here comes before the waits for it,
    # so one thread can service all queues by going down the list.
    commands: list[tuple[Queue, Command]]

    @property
    def steps(self) -> list[tuple[Queue, Execute | Copy]]:
        return [(queue, c) for queue, c in self.commands if isinstance(c, Execute | Copy)]
