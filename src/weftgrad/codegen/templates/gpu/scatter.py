"""Scatter and scatter-add, with a thread for each write. Writes collide only along one axis, k.

# before
out[index[k], j] += x[k, j]
# after, so a sum of floats is in no fixed order
atomic(add, out[index[k], j], x[k, j])

# before: with no combiner, the last write must win
out[index[k], j] = x[k, j]
# after: three kernels elect it
last[index[k]] = 0
atomic(max, last[index[k]], k)
if last[index[k]] == k: out[index[k], j] = x[k, j]
"""

from __future__ import annotations

from collections.abc import Iterator

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import loops
from weftgrad.codegen.nest import Axes, Nest, is_contiguous, points, position, volume
from weftgrad.codegen.templates.gpu.threads import each_thread, threads_of
from weftgrad.ir.dtype import int32, int64
from weftgrad.ir.expr import Binary, IndexValue, Op, const
from weftgrad.ir.index import Axis, Lookup, Min, Size, factors_of, high, symbols_of, terms_of
from weftgrad.ir.kernel.statements import Atomic, Buffer, Kernel, Load, Statement, Store
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

LONGEST_IN_ORDER = 8  # So few writes are simply done one after another.


def scatter(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    (store,), (scattered,) = nest.stores, nest.inner
    combiner = _combiner(store)
    widths = (32, 64) if threads_of(target).has_wide_atomics else (32,)
    lacks_atomic = combiner is not None and store.buffer.dtype.bitsize not in widths
    if points([scattered]) <= LONGEST_IN_ORDER or lacks_atomic:
        b = Builder(nest.name, target)
        with each_thread(b, nest.axes) as place, loops(b, nest.inner, place) as place:
            b.add(substitute(store, place))
        yield [b.finish()]
        return

    axes = (*nest.axes, scattered)
    if nest.axes and is_contiguous(store, nest.axes[-1]):
        axes = (*nest.axes[:-1], scattered, nest.axes[-1])

    def kernel(prefix: str, axes: Axes, statement: Statement) -> Kernel:
        b = Builder(prefix + nest.name, target)
        with each_thread(b, axes) as place, b.if_(substitute(store.mask, place)):
            b.add(substitute(statement, place))
        return b.finish()

    if combiner:
        yield [kernel("", axes, Atomic(combiner.op, store.buffer, store.offset, combiner.b))]
        return
    clear, vote, voters, is_last = _election(store, scattered, axes)
    last_only = store.replace(mask=is_last)
    yield [
        kernel("clear_", voters, clear),
        kernel("elect_", voters, vote),
        kernel("", axes, last_only),
    ]


def _combiner(store: Store) -> Binary | None:
    """The operation, if the value is what is there already combined with something."""
    value = store.value
    is_update = isinstance(value, Binary) and value.a is Load(store.buffer, store.offset)
    return value if isinstance(value, Binary) and is_update else None


def _election(store: Store, scattered: Axis, axes: Axes) -> tuple[Store, Atomic, Axes, Binary]:
    """Only the places that are written to are cleared, so the work follows the writes.

    Whole rows that go to one place, as in `table[ids] = rows`, vote once.
    """
    factors = (x for term, _ in terms_of(store.offset)[0] for x in factors_of(term))
    place = next((x for x in factors if find(Lookup, x)), 0)
    deciding = symbols_of(place) | store.mask.symbols
    others = tuple(axis for axis in axes if axis in deciding and axis is not scattered)
    dtype, places = int32 if points([scattered]) < 2**31 else int64, _count_of(place)
    last = Load(Buffer("last", dtype, volume(others) * places), position(others) * places + place)
    mine = IndexValue.make(scattered, dtype)
    voters = tuple(axis for axis in axes if axis in (*others, scattered))
    clear = Store(last.buffer, last.offset, const(0, dtype))
    return clear, Atomic(Op.MAX, last.buffer, last.offset, mine), voters, Binary(Op.EQ, last, mine)


def _count_of(place: Size) -> Size:
    """The size of the axis that `clamped` made it for."""
    return (place.b if isinstance(place, Min) else high(place)) + 1
