"""Takes a recording, and gives the rows that say where its time went, for either report."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from weftgrad.ir.index import evaluator
from weftgrad.ir.kernel.statements import Buffer
from weftgrad.viz.compiled import Compilation, Site
from weftgrad.viz.lines import Line
from weftgrad.viz.memory import Temporaries, Usage
from weftgrad.viz.recompiles import Change
from weftgrad.viz.recording import Miss, Recording, Tally


def clock(recording: Recording) -> dict[str, float]:
    """Seconds, which add up to the whole program's."""
    rest = recording.end - recording.start - recording.seconds_outside_python
    return {
        "kernels and copies": recording.timing.seconds,
        "compiling": recording.compiling_seconds,
        "Python and the rest": max(rest, 0),
        "recording": recording.own_seconds,
    }


def hottest(recording: Recording) -> list[list[Site]]:
    """Equal kernels of one line share a row, as those of a model's equal layers do."""
    rows: defaultdict[tuple[Any, ...], list[Site]] = defaultdict(list)
    for site in recording.sites:
        if site.runs:
            rows[site.program.key if site.program else site.name, site.line].append(site)
    ranked = [sorted(sites, key=lambda site: -site.seconds) for sites in rows.values()]
    return sorted(ranked, key=lambda sites: -sum(site.seconds for site in sites))


class Repeats(NamedTuple):
    """Plans that one line had compiled again, for one kind of cause."""

    plans: list[Compilation]
    first: Change

    @property
    def seconds(self) -> float:
        return sum(plan.seconds for plan in self.plans)


def repeats(recording: Recording) -> list[Repeats]:
    rows: dict[tuple[Any, ...], Repeats] = {}
    for plan, (_, change) in recording.recompiles.items():
        rows.setdefault((plan.line, change.what), Repeats([], change)).plans.append(plan)
    return sorted(rows.values(), key=lambda row: -row.seconds)


def stages(recording: Recording) -> list[tuple[str, float]]:
    return sorted(recording.stage_seconds.items(), key=lambda pair: -pair[1])


def misses(recording: Recording) -> list[tuple[Miss, Tally]]:
    return sorted(recording.misses.items(), key=lambda pair: -pair[1].seconds)


class Holding(NamedTuple):
    """A part of the memory in use."""

    nbytes: int
    line: Line | None
    makers: tuple[Site | None, ...] = ()  # The one that wrote most first. None is for no kernel.
    plan: Compilation | None = None  # For temporaries, which then have parts.
    parts: tuple[Holding, ...] = ()


def at_peak(recording: Recording, device: str, usage: Usage) -> list[Holding]:
    """Tensors by the line that made them, and the temporaries of the plan that was running."""
    held = usage.held_at_peak
    rows = _by_line((x, n) for x, n in held.items() if not isinstance(x, Temporaries))
    for maker, nbytes in held.items():
        if isinstance(maker, Temporaries):
            plan = recording.plan_of.get(maker.executable)
            parts = _by_line(_fullest(plan, maker, device)) if plan else ()
            rows.append(Holding(nbytes, plan.line if plan else None, (), plan, tuple(parts)))
    return sorted(rows, key=lambda row: -row.nbytes)


def _by_line(amounts: Iterable[tuple[Site | Line | None, int]]) -> list[Holding]:
    totals, makers = Counter[Line | None](), defaultdict[Line | None, dict[Site | None, None]](dict)
    for maker, nbytes in sorted(amounts, key=lambda pair: -pair[1]):
        line = maker.line if isinstance(maker, Site) else maker
        totals[line] += nbytes
        makers[line][maker if isinstance(maker, Site) else None] = None
    return [Holding(nbytes, line, tuple(makers[line])) for line, nbytes in totals.most_common()]


def _fullest(plan: Compilation, run: Temporaries, device: str) -> list[tuple[Site, int]]:
    """The writer and size of each temporary that is live at the step where most bytes are."""
    sites = [site for site in plan.sites if site.executable is run.executable]
    value = evaluator(dict(zip(run.executable.variables, run.sizes, strict=True)))
    ranges: dict[Buffer, list[int]] = {}
    for turn, site in enumerate(sites):
        for buffer in (buffer for name, buffer in site.temporaries if name == device):
            ranges.setdefault(buffer, [turn, turn, value(buffer.nbytes)])[1] = turn
    changes = [0] * (len(sites) + 1)
    for first, last, nbytes in ranges.values():
        changes[first] += nbytes
        changes[last + 1] -= nbytes
    totals = list(itertools.accumulate(changes))
    turn = totals.index(max(totals))
    return [(sites[first], n) for first, last, n in ranges.values() if first <= turn <= last]
