"""Takes the timestamps of what runs, and gives each step's total and the events of the timeline."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from weftgrad.runtime.device import LOCK
from weftgrad.runtime.executable import Executable, Segment
from weftgrad.viz.compiled import Site
from weftgrad.viz.memory import MemoryHistory, Temporaries

MOST_EVENTS = 200_000  # Later runs still count in the totals.


class Event(NamedTuple):
    site: Site
    queue: str
    start: float
    end: float


class _Timed(NamedTuple):
    """A segment that has run."""

    run: Temporaries
    segment: Segment
    times: Sequence[float]
    start: float
    end: float


class Timing:
    """`add` leaves most work to `catch_up`, or it would slow the very loop that is measured."""

    def __init__(self, memory: MemoryHistory) -> None:
        self.events: list[Event] = []
        self.events_left_out = 0
        self.runs: defaultdict[Executable, list[list[float]]] = defaultdict(list)  # From and to.
        self.seconds = 0.0  # On the clock, so that devices that work at the same time count once.
        self._memory = memory
        self._sites: dict[int, Site] = {}  # By the identity of their step.
        self._writers: defaultdict[Executable, dict[int, Site]] = defaultdict(dict)  # By region.
        self._last_run: tuple[list[int], list[float]] = [], []
        self._waiting: list[_Timed] = []
        self._waiting_events = 0

    @property
    def sites(self) -> list[Site]:
        return list(self._sites.values())

    def expect(self, site: Site) -> None:
        self._sites[id(site.step)], memory = site, site.executable.memory
        for access in site.step.accesses:
            if access.written and 0 <= access.region - memory.inputs < len(memory.fresh):
                self._writers[site.executable][access.region] = site

    def add(
        self, run: Temporaries, segment: Segment, times: Sequence[float], entries: list[int]
    ) -> None:
        """The segments of one run have the same list for their relocation table."""
        start, end = min(times), max(times)
        self.seconds += end - start
        if entries is self._last_run[0]:  # Its temporaries have been in use in between, too.
            start, self._last_run[1][1] = self._last_run[1][1], end
        else:
            self._last_run = entries, [start, end]
            if len(self.events) + self._waiting_events < MOST_EVENTS:
                self.runs[run.executable].append(self._last_run[1])
            for region, site in self._writers[run.executable].items():
                self._memory.written_by(site, entries[1 + region])
        self._waiting.append(_Timed(run, segment, array("d", times), start, end))
        self._waiting_events += len(segment.timed)
        if self._waiting_events > MOST_EVENTS:
            self.catch_up()

    def catch_up(self) -> None:
        """Brings the sites, the events and the memory's history up to date."""
        with LOCK:
            for timed in self._waiting:
                self._count(timed)
            self._waiting, self._waiting_events = [], 0
            self._memory.catch_up()

    def _count(self, timed: _Timed) -> None:
        run, steps, times = timed.run, timed.segment.timed, timed.times
        has_room = len(self.events) < MOST_EVENTS
        for (queue, step), start, end in zip(steps, times[::2], times[1::2], strict=True):
            if (site := self._sites.get(id(step))) is None:
                self._sites[id(step)] = site = Site(run.executable, step)
            site.seconds, site.fastest = site.seconds + end - start, min(site.fastest, end - start)
            site.runs[run.sizes] += 1
            if has_room:
                self.events.append(Event(site, queue, start, end))
        self.events_left_out += len(steps) * (not has_room)
        for allocator, nbytes in run.executable.footprint(run.sizes).arenas:
            if nbytes:
                self._memory.used(allocator.device, nbytes, run, timed.start, timed.end)
