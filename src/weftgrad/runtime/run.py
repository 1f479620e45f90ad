"""One run of an executable on given buffers, and what becomes of it if it is cut short.

By the time that a run starts, tensors stand for its results, and their old values may be
overwritten. So a run that stops, for a signal or for want of memory, is not undone. It hands out
pending buffers, and resumes when one of them is first needed. If a step itself fails, those buffers
raise instead: they never give bytes that were not computed.

A run with a while loop may never end, so no tensor may wait for it. It is made before any tensor
stands for its results, on copies of what it overwrites, and an interrupt simply abandons it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any, NamedTuple

from weftgrad.errors import DeviceError
from weftgrad.runtime.buffer import DeviceBuffer, Sharded, Stored, donate_or_copy
from weftgrad.runtime.checks import Check, all_passed, unread
from weftgrad.runtime.device import LOCK
from weftgrad.runtime.executable import Executable, Segment
from weftgrad.runtime.footprint import Footprint
from weftgrad.runtime.interrupts import Interruptible, Uninterrupted, is_signal_waiting

_address = attrgetter("address")


class Addresses(NamedTuple):
    """Those of some regions in a row, so that a run need not read each of a model's weights."""

    first: int
    addresses: list[int]
    moves: int  # They hold while `DeviceBuffer.moves` is this.


def run(executable: Executable, regions: list[DeviceBuffer], sizes: tuple[int, ...] = ()) -> None:
    """Runs to the end and checks nothing: for the runtime's own work, such as a BEAM trial."""
    Run(executable, regions, executable.footprint(sizes), ()).advance(may_stop=False)


class Run:
    """An executable bound to its buffers. Call `advance`, then `results` even if that raised.

    `regions` has the inputs, then what `executable.allocate` gave. An input is overwritten in place
    only if that list holds the last reference to it.
    """

    def __init__(
        self,
        executable: Executable,
        regions: list[DeviceBuffer],
        footprint: Footprint,
        checks: Sequence[Check],
        known: Addresses | None = None,
    ) -> None:
        self._known = known
        self._executable, self._regions = executable, regions
        self._footprint, self._sizes, self._checks = footprint, footprint.sizes, checks
        self._segments: list[Segment] | None = None  # None until the run has begun.
        self._next = 0
        self._temporaries: list[Any] | None = None  # Their memory, once it has stopped halfway.
        self._failure: str | None = None
        self._is_done = False

    def advance(self, may_stop: bool = True) -> None:
        """Submits the batches that are left. It may stop between two if a signal is waiting."""
        if self._is_done:
            return
        executable, segments = self._executable, self._segments
        if segments is None:
            for region in executable.overwritten:
                donate_or_copy(self._regions, region)
            segments = self.begin(self._addresses())
        entries, jump, count = self._entries, executable.table.jump, len(segments)
        try:
            while self._next < count:
                executable.submit(segments[self._next], entries, self._sizes)
                self._next, entries[jump] = self._next + 1 + entries[jump], 0
                if self._next < count and may_stop and is_signal_waiting():
                    return
        except BaseException as error:
            self._failure = f"{type(error).__name__}: {error}"
            raise
        self._is_done = True
        if jump:
            executable.end(entries)
        if self._checks:
            self._queue_checks()

    def begin(self, addresses: Sequence[int]) -> list[Segment]:
        """`advance` does this, with the regions' own addresses, unless it has been done."""
        self._entries = self._executable.begin(addresses, self._footprint)
        self._segments = self._executable.segments
        return self._segments

    def _addresses(self) -> list[int]:
        regions, known = self._regions, self._known
        if known is None or known.moves != DeviceBuffer.moves:
            return [*map(_address, regions)]
        before, after = regions[: known.first], regions[known.first + len(known.addresses) :]
        return [*map(_address, before), *known.addresses, *map(_address, after)]

    def complete(self) -> None:
        """Runs to the end while nothing stands for its results, so any signal may be handled."""
        while not self._is_done:
            with Uninterrupted():
                self._prepare_to_resume()
                self.advance()
                self._keep_temporaries()
            with Interruptible(nullcontext):
                pass

    def results(self) -> list[Stored]:
        """One for each output. They are pending if the run has not ended."""
        results: list[Any] = []
        for region in self._executable.memory.results:
            results.append(self._regions[region])
        if not self._is_done:
            results = self._suspend(results)
        if self._executable.is_sharded:
            results = self._by_output(results)
        return results[: -len(self._checks)] if self._checks else results

    def _by_output(self, buffers: Iterable[DeviceBuffer]) -> list[Stored]:
        remaining, outputs = iter(buffers), list[Stored]()
        for placement in self._executable.placements:
            parts = tuple([next(remaining) for _ in placement.devices])
            outputs.append(Sharded(parts, placement) if len(parts) > 1 else parts[0])
        return outputs

    def _queue_checks(self) -> None:
        """For `raise_failed_check`, unless the host can see at once that they have passed."""
        executable, checks, buffer_of = self._executable, self._checks, self._regions.__getitem__
        last = executable.memory.results[-len(checks) :]
        if executable.ends_in_host_memory and all_passed(checks, map(buffer_of, last)):
            return
        results = self._by_output(map(buffer_of, executable.memory.results))
        bound = dict(zip(executable.variables, self._sizes, strict=True))
        for check, result in zip(checks, results[-len(checks) :], strict=True):
            unread.append((check, bound, result.parts[0]))

    # ---- Stopping and resuming ----

    def _suspend(self, results: list[DeviceBuffer]) -> list[DeviceBuffer]:
        """Pending buffers in place of these. Only they hold this run, so it ends when they do."""
        pending = [buffer.allocator.borrow(0, buffer.nbytes, None) for buffer in results]
        for buffer in pending:
            buffer.pending = self._resume
        self._pending = list(map(weakref.ref, pending))
        if self._failure:
            self._regions = []
        else:
            self._keep_temporaries()
        return pending

    def _keep_temporaries(self) -> None:
        """If it has stopped halfway, since other runs may come before it goes on."""
        if self._segments and not self._is_done and self._temporaries is None:
            self._temporaries = [a.arena.give_up() for a, _ in self._footprint.arenas]

    def _resume(self) -> None:
        with LOCK:
            while not self._is_done:
                if self._failure:
                    raise DeviceError(
                        f"this tensor has no values, as the run for it failed with {self._failure}"
                    )
                with Uninterrupted():
                    if not self._is_done:  # A signal's handler may just have finished it.
                        self._prepare_to_resume()
                        self._continue()

    def _prepare_to_resume(self) -> None:
        if self._segments is None:
            self._executable.reserve(self._footprint)
            return
        for segment in self._segments:
            segment.link.reserve()
        # An input in exported memory may since have been moved, to make way for a new value.
        self._entries[1 : 1 + len(self._regions)] = [buffer.address for buffer in self._regions]

    def _continue(self) -> None:
        self.advance()
        self._keep_temporaries()
        if self._is_done:
            for reference, i in zip(self._pending, self._executable.memory.results, strict=True):
                if buffer := reference():
                    buffer.become(self._regions[i])
            self._regions = []  # A later run may want them donated.
