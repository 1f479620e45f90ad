"""Ring collectives: takes an Exchange, and gives the copies and additions that make it, in rounds.

    all_reduce over n devices   ->   n - 1 rounds of copy and add (a reduce-scatter),
                                     then n - 1 rounds of copy (an all-gather)

Within a round nothing depends on anything else. In a ring, each device only ever reads from the one
before it, so every link carries the same bytes, and their total does not grow with the ring.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from weftgrad.ir.graph.exchanges import Exchange, Pattern
from weftgrad.ir.index import Size, high
from weftgrad.ir.kernel.statements import Buffer
from weftgrad.ir.plan import ALIGNMENT


class Span(NamedTuple):
    """Elements of one device's instance of a buffer."""

    device: str
    buffer: Buffer
    start: int
    size: Size  # Symbolic only for a kernel's argument.

    def part(self, start: int, size: int) -> Span:
        """Cut short where it would run past the end."""
        start = min(start, whole := high(self.size))
        return Span(self.device, self.buffer, self.start + start, min(size, whole - start))

    def row(self, i: int, rows: int) -> Span:
        return self.part(i * (size := high(self.size) // rows), size)


class Move(NamedTuple):
    source: Span
    to: Span


class Add(NamedTuple):
    """All three are on one device."""

    left: Span
    right: Span
    to: Span


Round = list[Move] | list[Add]


def rounds(exchange: Exchange, source: Buffer, result: Buffer) -> Iterator[Round]:
    sources = [Span(device, source, 0, source.max_size) for device in exchange.origin]
    results = [Span(device, result, 0, result.max_size) for device in exchange.destination]
    count, numbers = len(sources), range(len(sources))

    def nearest(i: int) -> Span:
        """Of origins that all have the same values."""
        return next((s for s in sources if s.device == results[i].device), sources[i % count])

    match exchange.pattern:
        case Pattern.COPY:
            yield [Move(nearest(i), to) for i, to in enumerate(results)]
        case Pattern.SCATTER:
            yield [Move(nearest(i).row(i, len(results)), to) for i, to in enumerate(results)]
        case Pattern.GATHER if exchange.origin != exchange.destination:
            yield [Move(sources[i], to.row(i, count)) for to in results for i in numbers]
        case Pattern.GATHER:
            rows = [[to.row(i, count) for i in numbers] for to in results]
            yield [Move(sources[i], rows[i][i]) for i in numbers]
            yield from _pass_around(rows)
        case Pattern.ALL_TO_ALL:
            for turn in numbers:
                pairs = [((j + turn) % count, j) for j in numbers]
                yield [Move(sources[i].row(j, count), results[j].row(i, count)) for i, j in pairs]
        case Pattern.REDUCE_SCATTER:
            rows = [[span.row(i, count) for i in numbers] for span in sources]
            yield from _add_around(rows, results, f"{result.name}_received")
        case Pattern.ALL_REDUCE:
            size = -(-source.max_size // count // ALIGNMENT) * ALIGNMENT
            rows, sums = (
                [[span.part(i * size, size) for i in numbers] for span in spans]
                for spans in (sources, results)
            )
            yield from _add_around(rows, [sums[i][i] for i in numbers], f"{result.name}_received")
            yield from _pass_around(sums)


def _add_around(rows: list[list[Span]], totals: list[Span], name: str) -> Iterator[Round]:
    """Row i starts at device i + 1, grows at each device on its way, and ends in `totals[i]`."""
    count, model = len(rows), rows[0][0]
    growing = [rows[(i + 1) % count][i] for i in range(count)]
    for hop in range(2, count + 1):
        # Two take turns, since a device receives one row while the next still reads its last.
        inbox = Buffer(f"{name}{hop % 2}", model.buffer.dtype, model.size)
        own = [rows[(i + hop) % count][i] for i in range(count)]
        received = [Span(span.device, inbox, 0, span.size) for span in own]
        yield list(map(Move, growing, received))
        growing = totals if hop == count else received
        yield list(map(Add, own, received, growing))


def _pass_around(rows: list[list[Span]]) -> Iterator[Round]:
    """Device i has row i, and ends up with all."""
    count = len(rows)
    for hop in range(1, count):
        yield [
            Move(rows[(i + hop - 1) % count][i], rows[(i + hop) % count][i]) for i in range(count)
        ]
