"""Follows each allocation to its end, and gives every device's use of memory over time."""

from __future__ import annotations

import itertools
import time
import weakref
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from weftgrad.runtime.executable import Executable
from weftgrad.viz.compiled import Site
from weftgrad.viz.lines import Line

MOST_SAMPLES = 40_000  # For one device. Beyond that, close ones are merged, and extremes stay.
Sample = tuple[float, int]


class Temporaries(NamedTuple):
    """Those of one run."""

    executable: Executable
    sizes: tuple[int, ...]


Maker = Site | Temporaries | Line | None


@dataclass(eq=False, slots=True)
class _Block:
    device: str
    nbytes: int
    maker: Maker
    address: int = 0
    owner: weakref.ref[Any] | None = None
    is_counted: bool = False  # Under its maker, which then has to stay.


@dataclass
class Usage:
    """Of one device."""

    samples: list[Sample] = field(default_factory=list)  # Each holds until the next.
    now: int = 0
    peak: Sample = (0.0, 0)
    _held: Counter[Maker] = field(default_factory=Counter)
    _held_at_peak: Counter[Maker] | None = None  # None while the peak lasts.

    @property
    def held_at_peak(self) -> Counter[Maker]:
        return +self._held if self._held_at_peak is None else self._held_at_peak

    def change(self, moment: float, nbytes: int, maker: Maker) -> None:
        if nbytes < 0 and self._held_at_peak is None:
            self._held_at_peak = +self._held
        self._held[maker] += nbytes
        if not self._held[maker]:
            del self._held[maker]
        self.now += nbytes
        if self.now > self.peak[1]:
            self.peak, self._held_at_peak = (moment, self.now), None
        if self.samples and self.samples[-1][0] >= moment:  # A device's clock may lag a little.
            moment, last = self.samples[-1]
            if last < self.now:
                del self.samples[-1]
        self.samples.append((moment, self.now))
        if len(self.samples) > MOST_SAMPLES:
            self.samples = _thinned(self.samples)


def _thinned(samples: list[Sample]) -> list[Sample]:
    """The lowest, the highest and the last in each of some thousands of equal times."""
    start = samples[0][0]
    width, kept = (samples[-1][0] - start) / (MOST_SAMPLES // 8) or 1, list[Sample]()
    for _, group in itertools.groupby(samples, lambda sample: (sample[0] - start) // width):
        close = list(group)
        ends = [close.index(pick(close, key=itemgetter(1))) for pick in (min, max)]
        kept += (close[i] for i in sorted({*ends, len(close) - 1}))
    return kept


class MemoryHistory:
    """Changes are only queued as they happen. `catch_up` adds them to `devices`."""

    def __init__(self) -> None:
        self.devices: defaultdict[str, Usage] = defaultdict(Usage)
        self._changes: deque[tuple[float, int, _Block]] = deque()  # With a sign.
        self._alive: set[_Block] = set()  # A weak reference that has died calls nothing back.
        self._at: dict[tuple[str, int], _Block] = {}

    def allocated(
        self, owner: object, device: str, address: int, nbytes: int, line: Line | None
    ) -> None:
        self._at[device, address] = block = _Block(device, nbytes, line, address)
        self._alive.add(block)
        self._changes.append((time.perf_counter(), 1, block))
        # The callback is made of builtins, since Python code there would lose a Ctrl-C.
        end = zip(iter(time.perf_counter, None), [-1], [block], strict=False)
        block.owner = weakref.ref(owner, partial(next, map(self._changes.append, end)))

    def written_by(self, site: Site, address: int) -> None:
        """A result counts as made by its kernel, not by the line that waited for it."""
        block = self._at.get((site.step.device, address))
        if block and block.owner and block.owner() and not block.is_counted:
            block.maker = site

    def used(self, device: str, nbytes: int, maker: Temporaries, start: float, end: float) -> None:
        block = _Block(device, nbytes, maker)
        self._changes += (start, 1, block), (end, -1, block)

    def catch_up(self) -> None:
        changes = [self._changes.popleft() for _ in range(len(self._changes))]
        for moment, sign, block in sorted(changes, key=itemgetter(0)):
            block.is_counted = True
            self.devices[block.device].change(moment, sign * block.nbytes, block.maker)
            if sign < 0 and block.owner:
                self._alive.remove(block)
                if self._at.get(place := (block.device, block.address)) is block:
                    del self._at[place]
