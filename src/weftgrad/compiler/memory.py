"""Packs temporaries into one arena, so that those whose lifetimes are apart share bytes."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)
ALIGNMENT = 64  # A cache line, so that two cores never write to the same one.


def pack(uses: Sequence[Sequence[T]], sizes: Mapping[T, int]) -> tuple[dict[T, int], int]:
    """Given the temporaries that each step uses: each one's offset, and the arena's size."""
    last_use = {item: step for step, items in enumerate(uses) for item in items}
    offsets: dict[T, int] = {}
    gaps: list[tuple[int, int]] = []  # (start, stop), in order, with no two touching.
    end = 0

    def room(item: T) -> int:
        return max(1, -(-sizes[item] // ALIGNMENT)) * ALIGNMENT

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
