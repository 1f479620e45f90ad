"""One run of an executable, and what becomes of it if it cannot go on.

By the time that a run starts, tensors stand for its results, and their old values may be
overwritten. So a run that stops, for a signal or for want of memory, is not undone. It hands out
buffers that are still to be computed, and finishes when one of them is first needed. If a step
itself fails, those buffers raise instead: they never give bytes that were not computed.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from weftgrad.errors import DeviceError
from weftgrad.runtime.buffer import DeviceBuffer, Sharded, Stored, donate_or_copy
from weftgrad.runtime.checks import Check, all_passed, unread
from weftgrad.runtime.device import LOCK
from weftgrad.runtime.executable import Executable, Part
from weftgrad.runtime.interrupts import Uninterrupted, is_signal_waiting


def run(
    executable: Executable,
    regions: list[DeviceBuffer],
    values: tuple[int, ...] = (),
    holders: Sequence[Any] = (),
    checks: Sequence[Check] = (),
) -> None:
    """Sets each holder's `buffer` to a result, whatever happens.

    `regions` has the inputs, then what `executable.allocate` gave. An input is overwritten in place
    only if that list holds the last reference to it. The last results belong to `checks`, and are
    left for `raise_failed_check`.
    """
    this = _Run(executable, regions, values, checks)
    try:
        this.advance(may_stop=bool(holders))  # Only holders can bring it to an end later.
    finally:
        results = (
            map(regions.__getitem__, executable.memory.results) if this.is_done else this.stop()
        )
        stored = _by_output(executable, results) if executable.is_sharded else results
        for holder, buffer in zip(holders, stored, strict=False):
            holder.buffer = buffer


def run_at_once(
    executable: Executable,
    regions: list[DeviceBuffer],
    values: tuple[int, ...],
    holders: Sequence[Any],
    checks: Sequence[Check],
) -> None:
    """`run`, for one batch on one device, which overwrites nothing and whose holders are new."""
    executable.submit(executable.parts[0], executable.begin(regions, values), values)
    for holder, region in zip(holders, executable.memory.results, strict=False):
        holder.buffer = regions[region]
    if checks:
        _leave_checks(executable, regions, values, checks)


def _leave_checks(
    executable: Executable,
    regions: list[DeviceBuffer],
    values: tuple[int, ...],
    checks: Sequence[Check],
) -> None:
    """Those that the host can see at once to have passed are dropped."""
    last = executable.memory.results[-len(checks) :]
    if executable.ends_in_host_memory and all_passed(checks, map(regions.__getitem__, last)):
        return
    results = _by_output(executable, map(regions.__getitem__, executable.memory.results))
    bound = dict(zip(executable.variables, values, strict=True))
    for check, result in zip(checks, results[-len(checks) :], strict=True):
        unread.append((check, bound, result.parts[0]))


def _by_output(executable: Executable, buffers: Iterable[DeviceBuffer]) -> list[Stored]:
    remaining, outputs = iter(buffers), list[Stored]()
    for placement in executable.placements:
        parts = tuple([next(remaining) for _ in placement.devices])
        outputs.append(Sharded(parts, placement) if len(parts) > 1 else parts[0])
    return outputs


class _Run:
    is_done = False
    _left: list[Part] | None = None  # The last first. None until the run has begun.
    _failure: str | None = None

    def __init__(
        self,
        executable: Executable,
        regions: list[DeviceBuffer],
        values: tuple[int, ...],
        checks: Sequence[Check],
    ) -> None:
        self._checks = checks
        self._executable, self._regions, self._values = executable, regions, values

    def advance(self, may_stop: bool = True) -> None:
        executable = self._executable
        if self._left is None:
            for region in executable.overwritten:
                donate_or_copy(self._regions, region)
            self._entries = executable.begin(self._regions, self._values)
            self._left = executable.parts[::-1]
        try:
            while self._left:
                executable.submit(self._left.pop(), self._entries, self._values)
                if self._left and may_stop and is_signal_waiting():
                    return
        except BaseException as error:
            self._failure = f"{type(error).__name__}: {error}"
            raise
        self.is_done = True
        if self._checks:
            _leave_checks(executable, self._regions, self._values, self._checks)

    def stop(self) -> list[DeviceBuffer]:
        """Stand-ins for the results. Only they hold this run, so it ends when they do."""
        results = [self._regions[i] for i in self._executable.memory.results]
        promised = [buffer.allocator.borrow(0, buffer.nbytes, None) for buffer in results]
        for buffer in promised:
            buffer.pending = self._resume
        self._promised = list(map(weakref.ref, promised))
        if self._failure:
            self._regions = []
        elif self._left:
            self._temporaries = [a.arena.give_up() for a, _ in self._executable.arenas]
        return promised

    def _resume(self) -> None:
        with LOCK:
            while not self.is_done:
                if self._failure:
                    raise DeviceError(
                        f"this tensor has no values, as the run for it failed with {self._failure}"
                    )
                with Uninterrupted():
                    if not self.is_done:  # A signal's handler may just have finished it.
                        self._prepare_to_resume()
                        self._go_on()

    def _prepare_to_resume(self) -> None:
        if self._left is None:
            self._executable.reserve()
            return
        for part in self._left:
            part.link.reserve()
        # An input that another library sees may have been moved out of the way of a new value.
        self._entries[1 : 1 + len(self._regions)] = [buffer.address for buffer in self._regions]

    def _go_on(self) -> None:
        had_begun = self._left is not None
        self.advance()
        if self.is_done:
            for reference, i in zip(self._promised, self._executable.memory.results, strict=True):
                if buffer := reference():
                    buffer.become(self._regions[i])
            self._regions = []  # A later run may want to claim them.
        elif not had_begun:
            self._temporaries = [a.arena.give_up() for a, _ in self._executable.arenas]
