"""Memory planning: packs temporaries into one arena, where those never live together share bytes.

a is live in steps 0-1, b in 1-2, c in 2-3   ->   a at 0, b at 64, c at 0
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from typing import TypeVar

from weftgrad.ir.index import Size, hint, maximum
from weftgrad.ir.plan import ALIGNMENT

T = TypeVar("T", bound=Hashable)
WORTH_REPACKING, MOST_REPACKED = 8 << 20, 2000  # Wasted bytes, and temporaries.


def pack(uses: Sequence[Sequence[T]], sizes: Mapping[T, int]) -> tuple[dict[T, int], int]:
    """Given the temporaries that each step uses: each one's offset, and the arena's size."""
    rooms = {x: max(1, -(-sizes[x] // ALIGNMENT)) * ALIGNMENT for items in uses for x in items}
    first_use = {item: step for step, items in reversed([*enumerate(uses)]) for item in items}
    last_use = {item: step for step, items in enumerate(uses) for item in items}
    changes = [0] * (len(uses) + 1)
    for item, room in rooms.items():
        changes[first_use[item]] += room
        changes[last_use[item] + 1] -= room
    live, packing = list(itertools.accumulate(changes)), _in_order_of_use(uses, rooms, last_use)
    if packing[1] - max(live) < WORTH_REPACKING or len(rooms) > MOST_REPACKED:
        return packing
    # Training frees its temporaries as a stack does. So those at the peak go first, by lifetime.
    peak, largest = live.index(max(live)), sorted(rooms, key=lambda item: -rooms[item])
    stacked = sorted(
        largest,
        key=lambda x: (first_use[x] <= peak <= last_use[x]) * (first_use[x] - last_use[x] - 1),
    )
    others = (_lowest_fit(order, rooms, first_use, last_use) for order in (largest, stacked))
    return min(packing, *others, key=lambda pair: pair[1])


def share_regions(
    uses: Sequence[Sequence[T]], sizes: Mapping[T, Size]
) -> tuple[dict[T, int], list[Size]]:
    """As `pack`, for symbolic sizes: each temporary's region, and the size of each region.

    Which of them share memory decides which steps wait for each other, so that must not change with
    the sizes. Those never live together take turns in a region, which fits the largest.
    """
    first_use = {item: step for step, items in reversed([*enumerate(uses)]) for item in items}
    last_use = {item: step for step, items in enumerate(uses) for item in items}
    numbers, busy, members = dict[T, int](), list[int](), list[dict[Size, None]]()
    for item in sorted(last_use, key=lambda item: -hint(sizes[item])):
        live = (2 << last_use[item]) - (1 << first_use[item])  # A bit for each step.
        number = next((i for i, steps in enumerate(busy) if not steps & live), len(busy))
        if number == len(busy):
            busy.append(0)
            members.append({})
        numbers[item] = number
        busy[number] |= live
        members[number][sizes[item]] = None
    return numbers, [reduce(maximum, each) for each in members]


def _lowest_fit(
    order: Sequence[T],
    rooms: Mapping[T, int],
    first_use: Mapping[T, int],
    last_use: Mapping[T, int],
) -> tuple[dict[T, int], int]:
    """Wastes less, since it sees whole lifetimes, but takes quadratic time."""
    placed: list[tuple[int, int, int, int]] = []  # Bytes from and to, and steps from and to.
    offsets = {}
    for item in order:
        offset, room, first, last = 0, rooms[item], first_use[item], last_use[item]
        for start, stop, since, until in placed:
            if offset + room <= start:
                break
            if since <= last and first <= until:
                offset = max(offset, stop)
        bisect.insort(placed, (offset, offset + room, first, last))
        offsets[item] = offset
    return offsets, max(stop for _, stop, _, _ in placed)


def _in_order_of_use(
    uses: Sequence[Sequence[T]], rooms: Mapping[T, int], last_use: Mapping[T, int]
) -> tuple[dict[T, int], int]:
    offsets: dict[T, int] = {}
    gaps: list[tuple[int, int]] = []  # (start, stop), in order, with no two touching.
    end, room = 0, rooms.__getitem__
    for step, items in enumerate(uses):
        for item in sorted(dict.fromkeys(items), key=room, reverse=True):
            if item in offsets:
                continue
            fitting = [gap for gap in gaps if gap[1] - gap[0] >= room(item)]
            # Failing a gap that fits, one at the very end still saves part of the growth.
            fallback = gaps[-1] if gaps and gaps[-1][1] == end else (end, end)
            start, stop = min(fitting, key=lambda gap: gap[1] - gap[0], default=fallback)
            if start < stop:
                gaps.remove((start, stop))
            if start + room(item) < stop:
                bisect.insort(gaps, (start + room(item), stop))
            offsets[item], end = start, max(end, start + room(item))
        for item in dict.fromkeys(items):
            if last_use[item] == step:
                _release(gaps, offsets[item], offsets[item] + room(item))
    return offsets, end


def _release(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    i = bisect.bisect(gaps, (start, stop))
    if i < len(gaps) and gaps[i][0] == stop:
        stop = gaps.pop(i)[1]
    if i and gaps[i - 1][1] == start:
        i -= 1
        start = gaps.pop(i)[0]
    gaps.insert(i, (start, stop))
