"""Takes a vector of indices apart, and finds the runs of lanes that one wide access can serve."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from weftgrad.ir.expr import Expr, Negative
from weftgrad.ir.index import Index, Lane, Lookup, Size, known_factor, terms_of, weighted_sum
from weftgrad.ir.kernel.statements import Buffer, Shuffle, Space

ALIGNMENT = 16  # Bytes, of every global and shared buffer, and of the widest access.


def at_lane(index: Size, lane: int) -> Size:
    if not isinstance(index, Index) or not index.shape:
        return index
    if isinstance(index, Lane):
        return lane
    if isinstance(index, Lookup):
        return Lookup(Shuffle(index.value, index.value, (lane,)), index.high)
    result: Size = index.map_children(lambda child: at_lane(child, lane))  # type: ignore[arg-type]
    return result


def is_negative(index: Size) -> Expr:
    """g*a + c < 0 as a + c // g < 0, so that lanes which pass an edge together share one test."""
    terms, constant = terms_of(index)
    factor = math.gcd(*(coefficient for _, coefficient in terms)) or 1
    return Negative.make(weighted_sum([(t, c // factor) for t, c in terms], constant // factor))


def runs(buffer: Buffer, offsets: Sequence[Size], masks: Sequence[str]) -> Iterator[slice]:
    """Cuts the lanes, in order, into aligned runs of 16, 8 or 4 bytes, and single elements."""
    widths = () if buffer.space is Space.REGISTER else (ALIGNMENT, 8, 4)
    counts = [width // buffer.dtype.itemsize for width in widths if width > buffer.dtype.itemsize]

    def is_run(first: int, count: int) -> bool:
        if first + count > len(offsets) or known_factor(offsets[first]) % count:
            return False
        terms, constant = terms_of(offsets[first])
        return all(
            masks[first + i] == masks[first]
            and terms_of(offsets[first + i]) == (terms, constant + i)
            for i in range(1, count)
        )

    first = 0
    while first < len(offsets):
        count = next((count for count in counts if is_run(first, count)), 1)
        yield slice(first, first + count)
        first += count
