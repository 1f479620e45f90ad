"""Takes a plan's steps, and gives batches of commands, with the host's own work between them.

Every batch guarantees:

- No deadlock, in whatever order its queues are serviced: a wait is only ever for an earlier step.
- Nothing touches a device before its previous batch is done.
- Each device's timeline rises once, after all work on the device and on its memory.
- A queue waits for another only where their steps touch the same bytes, and one of them writes.
- No wait is redundant, given the other waits.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from weftgrad.ir.plan import Collective, Control, Copy, End, Execute, Repeat, Step
from weftgrad.runtime.backend import Looping
from weftgrad.runtime.commands import (
    COMPUTE,
    COPY,
    TIMELINE,
    Batch,
    Command,
    Counter,
    Queue,
    QueueBarrier,
    Signal,
    Timestamp,
    Wait,
)
from weftgrad.runtime.dependencies import Tracker

# For each device, its family's Queues object, or None if it has no queues. Devices of one family
# can reach each other's memory and counters.
Families = Mapping[str, object]
Values = dict[Counter, int]


def family_of(step: Step, devices: Sequence[str], families: Families) -> object:
    """The family whose queues can take the step, or None. `devices` has each region's device."""
    family = families[step.device]
    is_local = all(families[devices[access.region]] == family for access in step.accesses)
    return family if is_local and not isinstance(step, Collective) else None


def schedule(
    steps: Sequence[Step],
    devices: Sequence[str],
    families: Families,
    timed: bool = False,
    load: Callable[[Step], float] = lambda step: 0,
) -> Iterator[Batch | Step]:
    """A step that no queue can take splits the batch. So does a total `load` of 1.

    A loop that its queue runs by itself is never split. It may pause, and by then other batches may
    have moved the counters on, so it shares no batch with another device's work.
    """
    builder, current, total, at = None, None, math.inf, 0
    is_shared = len(set(devices)) > 1
    while at < len(steps):
        unit = [steps[at]] if timed else _native_loop(steps, at, families) or [steps[at]]
        step, is_loop, at = unit[0], len(unit) > 1, at + len(unit)
        is_queued = is_loop or isinstance(step, Execute | Copy)
        family = family_of(step, devices, families) if is_queued else None
        if builder and (family != current or total >= 1 or (is_loop and is_shared)):
            yield builder.finish()
            builder = None
        if family is None:
            yield step
            continue
        if builder is None:
            builder, current, total = _BatchBuilder(devices, timed), family, 0
        for step in unit:
            assert not isinstance(step, Collective)
            builder.add(step)
            total += load(step) + (is_loop and is_shared)
    if builder:
        yield builder.finish()


def _native_loop(steps: Sequence[Step], at: int, families: Families) -> Sequence[Step] | None:
    """From a Repeat to its End, if all that is on one device, whose queue can run it."""
    repeat = steps[at]
    if not (isinstance(repeat, Repeat) and isinstance(families[repeat.device], Looping)):
        return None
    unit = steps[at : steps.index(End(repeat.device, (), repeat.counter), at) + 1]
    return unit if all(step.device == repeat.device for step in unit) else None


class _BatchBuilder:
    """Builds one batch. Steps count from 1, and a queue's counter is the last it has finished."""

    def __init__(self, devices: Sequence[str], timed: bool) -> None:
        self._devices, self._timed = devices, timed
        self._tracker = Tracker()
        self._steps: list[tuple[Queue, list[Command]]] = []  # Each with what comes before it.
        self._signalled: set[int] = set()
        self._last_barrier: Values = {}
        self._last_use: defaultdict[str, Values] = defaultdict(dict)  # Of a device, by each queue.
        # A vector clock: the values that a queue has waited for, itself or through others. It is
        # replaced and never changed, so that each step can keep the one it had at no cost.
        self._known: defaultdict[Queue, Values] = defaultdict(dict)
        self._known_at: list[Values] = [{}]

    def add(self, step: Execute | Copy | Control) -> None:
        queue = Queue(step.device, COPY if isinstance(step, Copy) else COMPUTE)
        number = len(self._steps) + 1
        needs = self._tracker.add(queue, number, step.accesses)
        follows_own = needs.pop(queue, 0) >= self._last_barrier.get(queue, 1)
        for device in (step.device, *[self._devices[access.region] for access in step.accesses]):
            needs[Counter(device, TIMELINE)] = 0
            self._last_use[device][queue] = number
        commands = self._waits(queue, needs)
        if self._timed:
            commands += (Timestamp(), step, Timestamp())
        elif follows_own:
            commands += (QueueBarrier(), step)
            self._last_barrier[queue] = number
        else:
            commands.append(step)
        self._steps.append((queue, commands))
        self._known_at.append(self._known[queue])

    def _waits(self, queue: Queue, needs: Values) -> list[Command]:
        """The fewest waits that imply all of `needs`."""
        known = self._known[queue]
        waits: list[Command] = []
        # The latest first, since waiting for a step also brings all that it has waited for.
        for counter, value in sorted(needs.items(), key=lambda need: -need[1]):
            if known.get(counter, -1) < value:
                waits.append(Wait(counter, value))
                self._signalled.add(value)
                more = {c: v for c, v in self._known_at[value].items() if v > known.get(c, -1)}
                self._known[queue] = known = known | more | {counter: value}
        return waits

    def finish(self) -> Batch:
        endings: list[tuple[Queue, Command]] = []
        for device, users in self._last_use.items():
            queue = Queue(device, COMPUTE)
            waits = self._waits(queue, {user: n for user, n in users.items() if user != queue})
            endings += [(queue, c) for c in (*waits, Signal(Counter(device, TIMELINE), 1))]
        commands: list[tuple[Queue, Command]] = []
        for number, (queue, own) in enumerate(self._steps, 1):
            commands += [(queue, command) for command in own]
            if number in self._signalled:
                commands.append((queue, Signal(queue, number)))
        return Batch(tuple(self._last_use), commands + endings)
