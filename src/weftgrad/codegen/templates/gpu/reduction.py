"""Row and column reductions, of which a map is the case with nothing to fold.

    # before
    y[i] = sum(x[i, k] for k)
    # after: `width` threads share row i
    total = 0
    for k in range(4 * thread, K, 4 * width):
        total += x[i, k:k+4]
    total = the sum over the lanes, then the warp by shuffles, then the warps by shared memory
    if thread == 0:
        y[i] = total

A column belongs to one thread. Where that would leave most of the device idle, a first kernel folds
chunks and a second one folds their results.
"""

from __future__ import annotations

from collections.abc import Iterator

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import combine, hoist, horizontal_reduce, store_all
from weftgrad.codegen.nest import Anchor, Fold, Nest, merged, points, rebind, typical
from weftgrad.codegen.templates.forms import LONGEST_ROW, one_pass_folds, row_stores, split_folds
from weftgrad.codegen.templates.gpu.map import elementwise
from weftgrad.codegen.templates.gpu.threads import (
    BLOCK,
    THREADS_PER_CORE,
    across_threads,
    lanes_along,
    masked_at,
    masked_store_at,
    power_of_two,
    run_of,
    threads_of,
)
from weftgrad.ir.coordinates import unflatten
from weftgrad.ir.expr import Expr, all_of, identity_of, less
from weftgrad.ir.index import Axis, Size, ceil_div, high, minimum, prod
from weftgrad.ir.kernel.statements import Kernel, Load
from weftgrad.ir.node import Node, find, substitute
from weftgrad.ir.target import Target

WIDEST_ROW = 512  # Threads. With more, each would have few registers.
UNROLLED_TRIPS = 4


def reduction(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    yield reduction_stages(nest, target)


def reduction_stages(nest: Nest, target: Target, stage: int = 0) -> list[Kernel]:
    if folds := one_pass_folds(nest):
        length = typical(folds[0].axes)
        chunk = _chunk_length(nest, length, target)
        # A symbolic length gets a second stage if it may need one, and a third if that is typical.
        if (length if stage else points(folds[0].axes)) > 2 * chunk:
            stages = split_folds(nest, folds, chunk, f"partial{stage}")
            return [
                kernel for part in stages for kernel in reduction_stages(part, target, stage + 1)
            ]
    return [_rows(nest, target) if nest.anchor is Anchor.ROW else elementwise(nest, target)]


def _chunk_length(nest: Nest, length: int, target: Target) -> int:
    """Short enough to give every thread work, and to keep rounding errors from piling up."""
    per_thread = typical(nest.axes) * length // (target.cores * THREADS_PER_CORE)
    if nest.anchor is Anchor.ROW:
        return min(max(per_thread * BLOCK, 16 * BLOCK), LONGEST_ROW // 2)
    return min(max(per_thread // 4, 32), 512)  # A thread takes several columns at once.


def _rows(nest: Nest, target: Target) -> Kernel:
    """Makes a pass for each level of folds. Unrolled ones find their values in registers."""
    b, limits = Builder(nest.name, target), threads_of(target)
    inner, mapping = merged(nest.inner)
    stores = substitute(rebind(nest.stores, nest.inner, (inner,), mapping), mapping)
    lanes = lanes_along(nest.replace(stores=stores), inner, target)
    runs = high(ceil_div(points([inner]), lanes))
    width = power_of_two(max(min(runs, limits.warp), runs // UNROLLED_TRIPS))
    width = min(width, WIDEST_ROW, limits.most_per_task, limits.warp**2)

    # A task's spare threads must still reach the warp shuffles. They clamp to the last row, and do
    # not read it, since its own threads may be writing it in place.
    together = max(1, limits.warp // width, min(BLOCK // width, power_of_two(points(nest.axes))))
    count = prod(extents := [axis.extent for axis in nest.axes])
    task, thread = b.task(ceil_div(count, together)), b.thread(together * width)
    row = task * together + thread // width
    place = dict(zip(nest.axes, unflatten(minimum(row, count - 1), extents), strict=True))
    stores, inner = substitute((stores, inner), place)
    has_row = less(row, count)

    while ready := [fold for fold in find(Fold, *stores) if not find(Fold, fold.body)]:
        shape = (lanes,) if lanes > 1 else ()
        totals = [b.local(identity_of(f.combiner, f.dtype), shape, "total") for f in ready]
        for at, inside in _sweep(b, inner, thread % width, width, lanes):
            for fold, total in zip(ready, totals, strict=True):
                term = masked_at(fold.body, inner, at, all_of(has_row, inside))
                b.assign(total, inside.where(combine(fold.combiner, total, term), total))
        results: dict[Node, Expr] = {
            fold: across_threads(
                b, fold.combiner, horizontal_reduce(fold.combiner, total), thread, width
            )
            for fold, total in zip(ready, totals, strict=True)
        }
        stores = substitute(stores, results)

    whole_rows = [store for store in stores if inner in store.symbols]
    single = [store for store in stores if store not in whole_rows]
    if _may_be_in_place(nest):
        # One thread's result may replace an input that the others read, so all read it first.
        stores = hoist(b, (*whole_rows, *single))
        whole_rows, single = stores[: len(whole_rows)], stores[len(whole_rows) :]
        b.barrier(*(store.buffer for store in single))
    with b.if_(has_row):
        for at, inside in _sweep(b, inner, thread % width, width, lanes) if whole_rows else ():
            mask = all_of(has_row, inside)  # As in the passes above, whose loads it then reuses.
            store_all(b, [masked_store_at(store, inner, at, mask) for store in whole_rows])
        if single:
            with b.if_(less(thread % width, 1)):
                store_all(b, single)
    return b.finish()


def _may_be_in_place(nest: Nest) -> bool:
    """Whether a row's single result may share memory with an input, which takes equal offsets."""
    offsets = {load.offset for load in find(Load, nest)}
    return any(store.offset in offsets for store in nest.stores if store not in row_stores(nest))


def _sweep(
    b: Builder, axis: Axis, thread: Size, width: int, lanes: int
) -> Iterator[tuple[Size, Expr]]:
    """Covers an axis with `width` threads. The caller's `for` body writes the trips."""
    trips = ceil_div(axis.extent, width * lanes)
    if high(trips) <= UNROLLED_TRIPS:
        for trip in range(high(trips)):
            yield run_of(axis, (trip * width + thread) * lanes, lanes)
    else:
        with b.loop(0, trips, "trip") as counter:
            yield run_of(axis, (counter * width + thread) * lanes, lanes)
