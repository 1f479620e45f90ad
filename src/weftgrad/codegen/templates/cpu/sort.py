"""A stable argsort of unsigned keys, by insertion sort or LSD radix sort. A task does whole rows.

    # before
    out[i, rank] = Ranked(k, key[i, k], rank)
    # after, for each of this task's rows
    keys[:] = key[i, :]
    starts = for each byte of the keys, the prefix sums of its histogram
    for each byte, from the lowest:
        for k in range(K):
            move keys[k] and order[k] to starts[byte][digit]++ in the spare arrays
    out[i, :] = order[:]

That takes linear time whatever the data. A short row, or a small top-k, is kept in order by
insertion instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import lanes_for, parallel, store_all, strips, task_count
from weftgrad.codegen.nest import Nest, Ranked, position, volume
from weftgrad.ir.dtype import DType, int64
from weftgrad.ir.expr import Expr, IndexValue, const
from weftgrad.ir.index import Size, clamped, high
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Space, Store
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

MOST_INSERTED = 64
DIGIT_BITS = 8
# Every thread gets scratch memory, busy or not. Longer rows get a part of a temporary instead.
LONGEST_IN_SCRATCH = 1 << 16


@dataclass(frozen=True)
class _Array:
    """One row's part of a buffer."""

    b: Builder
    buffer: Buffer
    start: Size
    length: Size

    def offset(self, i: Size | Expr) -> Size:
        return self.start + (clamped(i, self.length) if isinstance(i, Expr) else i)

    def __getitem__(self, i: Size | Expr) -> Expr:
        return Load(self.buffer, self.offset(i))

    def __setitem__(self, i: Size | Expr, value: Expr) -> None:
        self.b.store(self.buffer, self.offset(i), value)


def _scratch(b: Builder, dtype: DType, length: int, hint: str) -> _Array:
    return _Array(b, b.scratch(dtype, length, hint), 0, length)


def sort(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    b = Builder(nest.name, target)
    (ranked,), (rank,) = find(Ranked, nest), nest.inner
    length, rows = ranked.axis.extent, volume(nest.axes)
    with parallel(b, nest.axes, task_count(target, rows * length * 100)) as place:

        def row_of(dtype: DType, hint: str) -> _Array:
            if high(length) <= LONGEST_IN_SCRATCH:
                return _scratch(b, dtype, high(length), hint)
            whole = b.scratch(dtype, rows * length, hint, Space.GLOBAL)
            return _Array(b, whole, substitute(position(nest.axes), place) * length, length)

        keys = row_of(ranked.key.dtype, "keys")
        copy = Store(keys.buffer, keys.offset(ranked.axis), substitute(ranked.key, place))
        for strip in strips(b, ranked.axis, lanes_for(target, copy, length)):
            b.add(strip.vectorize(copy))

        if high(rank.extent) <= MOST_INSERTED:
            order = _by_insertion(b, keys, ranked, rank.extent)
        else:
            spare = row_of(ranked.key.dtype, "keys")
            orders = row_of(ranked.dtype, "order"), row_of(ranked.dtype, "order")
            order = _by_radix(b, (keys, spare), orders, ranked.axis.extent)

        stores = substitute(substitute(nest.stores, {ranked: order[rank]}), place)
        for strip in strips(b, rank, lanes_for(target, nest, rank.extent)):
            store_all(b, strip.vectorize(stores))
    yield [b.finish()]


def _by_insertion(b: Builder, keys: _Array, ranked: Ranked, count: Size) -> _Array:
    """Keeps the smallest `count` so far in order. Most keys of a long row fail one comparison."""
    room = high(count) + 1  # What falls off the end lands in the last place.
    best, order = (
        _scratch(b, ranked.key.dtype, room, "best"),
        _scratch(b, ranked.dtype, room, "order"),
    )
    with b.loop(0, ranked.axis.extent) as i:
        key = b.local(keys[i], hint="key")
        here, most = IndexValue.make(i, int64), IndexValue.make(count, int64)
        gap = b.local((here < most).where(here, most), hint="gap")
        with b.while_(gap > 0):
            with b.if_(best[gap - 1] <= key):
                b.break_()
            best[gap], order[gap] = best[gap - 1], order[gap - 1]
            b.assign(gap, gap - 1)
        best[gap], order[gap] = key, here.cast(ranked.dtype)
    return order


def _by_radix(
    b: Builder, keys: tuple[_Array, _Array], orders: tuple[_Array, _Array], length: Size
) -> _Array:
    """Sorts by one digit after another, from the lowest, back and forth between two arrays."""
    dtype, values = orders[0].buffer.dtype, 1 << DIGIT_BITS
    shifts = range(0, keys[0].buffer.dtype.bitsize, DIGIT_BITS)
    starts = [_scratch(b, dtype, values, "starts") for _ in shifts]

    def digit(key: Expr, shift: int) -> Expr:
        return ((key >> shift) & values - 1).cast(int64)

    # One pass counts every digit's values, and prefix sums turn the counts into places.
    with b.loop(0, values, "value") as value:
        for counts in starts:
            counts[value] = const(0, dtype)
    with b.loop(0, length) as i:
        for shift, counts in zip(shifts, starts, strict=True):
            counts[digit(keys[0][i], shift)] += 1
    totals = [b.local(const(0, dtype), hint="total") for _ in shifts]
    with b.loop(0, values, "value") as value:
        for total, counts in zip(totals, starts, strict=True):
            count = b.local(counts[value])
            counts[value] = total
            b.assign(total, total + count)

    for number, (shift, places) in enumerate(zip(shifts, starts, strict=True)):
        old, new = number % 2, 1 - number % 2
        with b.loop(0, length) as i:
            key = b.local(keys[old][i], hint="key")
            place = b.local(places[digit(key, shift)], hint="place")
            places[digit(key, shift)] = place + 1
            orders[new][place] = orders[old][i] if number else IndexValue.make(i, dtype)
            if shift != shifts[-1]:
                keys[new][place] = key
    return orders[len(shifts) % 2]
