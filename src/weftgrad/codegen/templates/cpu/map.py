"""Elementwise maps, strip-mined and vectorised along the last axis.

    # before
    y[i, j] = relu(x[i, j] + bias[i])
    # after, with vectors of 16
    for i in this task's rows:
        v = bias[i]  # Hoisted.
        for j in range(0, N - N % 16, 16):
            y[i, j:j+16] = relu(x[i, j:j+16] + v)
        the same once more for the tail, with masked loads and stores

A gather is a map whose offsets hold looked-up indices. A short fold, such as a pooling window,
runs in each lane on its own. A transpose goes through square tiles.
"""

from __future__ import annotations

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import (
    WORK_PER_TASK,
    Strip,
    hoist,
    lanes_for,
    parallel,
    run_folds,
    store_all,
    strips,
    task_count,
    transposed,
)
from weftgrad.codegen.nest import (
    Anchor,
    Axes,
    Fold,
    Nest,
    coalesce,
    points,
    position,
    typical,
    volume,
    work_of,
)
from weftgrad.codegen.pairs import interleaved
from weftgrad.codegen.templates.forms import as_transposing, crosses
from weftgrad.ir.expr import Expr
from weftgrad.ir.index import Axis, Lane, Size, ceil_div, high, minimum
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Store
from weftgrad.ir.node import Node, find, substitute
from weftgrad.ir.target import Target

LARGEST_SERIAL_COPY = 1 << 18


def elementwise(nest: Nest, target: Target) -> Kernel:
    b = Builder(nest.name, target)
    if not nest.axes:
        store_all(b, run_folds(b, nest.stores))
        return b.finish()
    work = work_of(*nest.stores)
    tasks = task_count(target, volume(nest.axes) * work)
    *outer, last = nest.axes
    # A last axis of 2 would leave most lanes empty, so it is unrolled.
    pair = last if last.extent == 2 and outer and not find(Fold, nest) else None
    if pair is not None:
        last = outer.pop()
    elif transposing := as_transposing(nest, target):
        _transposing_map(b, transposing, tasks)
        return b.finish()
    # Several registers at a time hide latency, until a long body does that by itself.
    lanes = lanes_for(target, nest, last.extent, 4 if find(Fold, nest) else 2 if work < 100 else 1)
    vectors = ceil_div(last.extent, lanes)
    if isinstance(tasks, int) and isinstance(vectors, int):
        share = max(1, ceil_div(vectors, ceil_div(tasks, typical(outer))))
    else:  # Short enough to be shared out evenly, whatever the sizes.
        share = max(1, WORK_PER_TASK // (4 * work * lanes))
    part = Axis("part", ceil_div(vectors, share))  # Few rows are cut into parts, to fill the cores.
    with parallel(b, [*outer, part], tasks) as place:
        stores = hoist(b, substitute(nest.stores, place))
        first = place[part] * share
        for strip in strips(b, last, lanes, first, first + share):
            if pair is None:
                store_all(b, run_folds(b, strip.vectorize(stores)))
            else:
                halves = ([substitute(store, {pair: i}) for i in (0, 1)] for store in stores)
                store_all(b, [store for two in halves for store in interleaved(two, strip)])
    return b.finish()


def packed_copy(
    name: str, axes: Axes, value: Expr, target: Target, runs_once: bool = False
) -> tuple[Kernel, Load]:
    """A kernel that lays `value` out densely over `axes`, and a load of what it wrote.

    One that `runs_once` transposes element by element. That is quick to compile, and easy to undo.
    """
    axes = tuple(axis for axis in axes if axis in value.symbols)
    store = Store(Buffer(name, value.dtype, volume(axes)), position(axes), value)
    nest = coalesce(Nest(Anchor.MAP, axes, (), (store,)))
    if runs_once and (points(axes) <= LARGEST_SERIAL_COPY or as_transposing(nest, target)):
        b, tasks = Builder(name, target), task_count(target, points(axes) // 4)
        with parallel(b, axes, tasks if points(axes) > LARGEST_SERIAL_COPY else 1) as place:
            b.add(substitute(store, place))
        kernel = b.finish()
    else:
        kernel = elementwise(nest, target)
    return kernel, Load(store.buffer, store.offset)


def _transposing_map(b: Builder, nest: Nest, tasks: Size) -> None:
    """Works in square tiles, and transposes those of the crossing loads in registers.

    Gathering them instead would fetch a cache line for every element.
    """
    *outer, row, column = nest.axes
    size = lanes_for(b.target, nest, min(high(row.extent), high(column.extent)))
    crossing = [load for load in find(Load, nest) if crosses(load, (row, column))]
    band, tile = (
        Axis("band", ceil_div(row.extent, size)),
        Axis("tile", ceil_div(column.extent, size)),
    )
    with parallel(b, [*outer, band, tile], tasks) as place:
        down = Strip.ragged(row, place[band] * size, size)
        along = Strip.ragged(column, place[tile] * size, size)
        staged: dict[Node, Load] = {}
        for load in crossing:
            source = down.vectorize(substitute(load, place))
            columns = [minimum(along.start + i, column.extent - 1) for i in range(size)]
            vectors = [b.local(substitute(source, {column: c}), (size,)) for c in columns]
            buffer = b.scratch(load.dtype, size * size, "tile")
            for i, vector in enumerate(transposed(vectors)):
                b.store(buffer, i * size + Lane(size), vector)
            staged[load] = Load(buffer, (row - down.start) * size + Lane(size))
        with b.loop(0, minimum(size, row.extent - down.start), "row") as within:
            stores = substitute(substitute(nest.stores, staged), place | {row: down.start + within})
            store_all(b, along.vectorize(stores))
