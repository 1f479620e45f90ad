"""A stable argsort, by a parallel merge sort in which each element computes its own new position.

    # before
    out[i, rank] = Ranked(k, key[i, k], rank)
    # after: a thread for each element
    for width in 1, 2, 4, ...:  # Up to 1024 in shared memory, and then a kernel for each.
        count = by binary search, how many of the neighbouring run come before this key
        move the key and its origin to (its place in its own run) + count
    out[i, rank] = order[i, rank]  # A last map, with whatever was fused after the sort.

Where that would take many kernels, `radix.py` sorts instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.nest import Anchor, Nest, Ranked, coalesce, points, position, volume
from weftgrad.codegen.templates.gpu.map import elementwise
from weftgrad.codegen.templates.gpu.radix import Pair, is_quicker, radix_sort
from weftgrad.codegen.templates.gpu.threads import BLOCK, each_thread, masked_at, power_of_two
from weftgrad.ir.coordinates import unflatten
from weftgrad.ir.dtype import int32, int64
from weftgrad.ir.expr import Expr, IndexValue, Op, const, less
from weftgrad.ir.index import Axis, Lookup, Size, ceil_div, minimum, prod
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

TILE = 4 * BLOCK


def sort(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    (ranked,), (rank,) = find(Ranked, nest), nest.inner
    length = points([ranked.axis])
    pairs = [
        (Buffer(f"keys{i}", ranked.key.dtype, size), Buffer(f"order{i}", ranked.dtype, size))
        for i, size in enumerate([volume(nest.axes) * length] * 2)
    ]
    if is_quicker(ranked, (power_of_two(length) // TILE).bit_length() - 1, target):
        kernels, order = radix_sort(nest, ranked, pairs, target)
    else:
        width = min(TILE, power_of_two(length))
        kernels = [_sort_tiles(nest, ranked, width, pairs[0], target)]
        while width < length:
            kernels.append(_merge(nest, ranked.axis, width, pairs[0], pairs[1], target))
            width, pairs = 2 * width, pairs[::-1]
        order = pairs[0][1]
    found = Load(order, position(nest.axes) * length + rank)
    last = Nest(Anchor.MAP, (*nest.axes, rank), (), substitute(nest.stores, {ranked: found}))
    yield [*kernels, elementwise(coalesce(last), target)]


def _merged_place(
    b: Builder,
    key_at: Callable[[Expr, Expr], Expr],
    key: Expr,
    place: Expr,
    width: Expr,
    length: Expr,
) -> Expr:
    """Where the element at `place` goes when its run of `width` merges with its neighbour."""
    other, is_second = b.local((place ^ width) & -width), (place & width).ne(0)
    count, step = b.local(place.like(0), hint="count"), b.local(width, hint="step")
    with b.while_(step > 0):
        trial = count + step
        exists = (trial <= width) & (other + trial <= length)
        theirs = key_at(other + trial - 1, exists)
        comes_before = (theirs < key) | (is_second & theirs.eq(key))  # Ties go to the first run.
        b.assign(count, exists.where(comes_before.where(trial, count), count))
        b.assign(step, step >> 1)
    return (place & ~width) + count


def _sort_tiles(nest: Nest, ranked: Ranked, width: int, out: Pair, target: Target) -> Kernel:
    """Sorts runs of `width`. A task takes several if they are short."""
    b, axis, length = Builder(f"tiles_{nest.name}", target), ranked.axis, points([ranked.axis])
    axes = (*nest.axes, Axis("run", ceil_div(axis.extent, width)))
    runs = prod(extents := [a.extent for a in axes])
    together = min(TILE // width, power_of_two(points(axes)))
    size = min(BLOCK, together * width)
    task, thread = b.task(ceil_div(runs, together)), b.thread(size)
    keys = b.scratch(ranked.key.dtype, together * width, "keys")

    def in_tile(i: Expr) -> Size:
        return Lookup(i, keys.max_size - 1)

    elements = []
    for slot in (trip * size + thread for trip in range(keys.max_size // size)):
        run = task * together + slot // width
        place = dict(zip(axes, unflatten(minimum(run, runs - 1), extents), strict=True))
        at = place[axes[-1]] * width + slot % width
        inside = less(at, axis.extent)
        # Padding has the largest key and comes last, so a stable sort leaves it there.
        key = inside.where(
            masked_at(substitute(ranked.key, place), axis, at, inside), keys.dtype.max
        )
        first = substitute(position(nest.axes), place) * length + place[axes[-1]] * width
        where = b.local(IndexValue.make(slot, int32), hint="place")
        elements.append((b.local(key, hint="key"), where, at, first, inside & less(run, runs)))

    with b.loop(0, width.bit_length() - 1, "round") as trip:
        merging = const(1, int32).apply(Op.SHL, IndexValue.make(trip, int32))
        for key, where, *_ in elements:
            b.store(keys, in_tile(where), key)
        b.barrier(keys)
        for key, where, *_ in elements:
            new = _merged_place(
                b,
                lambda i, _: Load(keys, in_tile(i)),
                key,
                where,
                merging,
                where.like(keys.max_size),
            )
            b.assign(where, new)
        b.barrier(keys)
    for key, where, at, first, is_real in elements:
        offset = first + Lookup(where & width - 1, width - 1)
        if width < length:
            b.store(out[0], offset, key, is_real)
        b.store(out[1], offset, IndexValue.make(at, ranked.dtype), is_real)
    return b.finish()


def _merge(nest: Nest, axis: Axis, width: int, old: Pair, new: Pair, target: Target) -> Kernel:
    b, length = Builder(f"merge{width}_{nest.name}", target), points([axis])
    with each_thread(b, (*nest.axes, axis)) as place:
        first = substitute(position(nest.axes), place) * length

        def key_at(i: Expr, exists: Expr) -> Expr:
            return Load(old[0], first + Lookup(i, length - 1), exists)

        key, origin = (b.local(Load(buffer, first + place[axis])) for buffer in old)
        numbers = (IndexValue.make(n, int64) for n in (place[axis], width, axis.extent))
        offset = first + Lookup(_merged_place(b, key_at, key, *numbers), length - 1)
        b.store(new[0], offset, key)
        b.store(new[1], offset, origin)
    return b.finish()
