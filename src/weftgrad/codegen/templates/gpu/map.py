"""Elementwise maps: each thread computes a few neighbouring elements, 16 bytes where it can.

    # before
    y[i] = relu(x[i] + 1)
    # after, for float32
    i = 4 * (256*task + thread)
    if i < N:
        y[i:i+4] = relu(x[i:i+4] + 1)

Neighbouring threads take neighbouring runs, so a warp's accesses coalesce. A transpose goes through
tiles of shared memory.
"""

from __future__ import annotations

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import run_folds, store_all
from weftgrad.codegen.nest import Fold, Nest, points, typical
from weftgrad.codegen.templates.forms import as_transposing, crosses
from weftgrad.codegen.templates.gpu.threads import (
    BLOCK,
    each_task,
    each_thread,
    lanes_along,
    masked_at,
    masked_store_at,
    run_of,
)
from weftgrad.ir.expr import TRUE, common_shape, less
from weftgrad.ir.index import Axis, ceil_div
from weftgrad.ir.kernel.statements import Kernel, Load
from weftgrad.ir.node import Node, find, substitute
from weftgrad.ir.target import Target

TILE = 32
MOST_TRANSPOSED = 3  # Tiles of 64-bit elements that fit the smallest shared memory.


def elementwise(nest: Nest, target: Target) -> Kernel:
    b = Builder(nest.name, target)
    if not nest.axes:
        store_all(b, run_folds(b, nest.stores))
        return b.finish()
    transposing = as_transposing(nest, target)
    if transposing and min(points([axis]) for axis in transposing.axes[-2:]) >= TILE // 2:
        _transposing_map(b, transposing)
        return b.finish()

    (*outer, last), folds = nest.axes, find(Fold, nest)
    lanes = lanes_along(nest, last, target)
    while folds and lanes > 1 and typical(nest.axes) < lanes * target.cores * BLOCK:
        lanes //= 2  # Each thread has a loop to do, so use more threads to fill the device.
    if any(last in axis.symbols for fold in folds for axis in fold.axes):
        lanes = 1  # Their loops differ.
    runs = Axis("run", ceil_div(last.extent, lanes))
    with each_thread(b, [*outer, runs]) as place:
        stores, start = substitute(nest.stores, place), place[runs] * lanes
        at, inside = run_of(last, start, lanes)
        with b.if_(less(start + lanes - 1, last.extent) if common_shape(inside) else TRUE):
            store_all(b, run_folds(b, substitute(stores, {last: at})))
        if common_shape(inside):
            with b.else_():
                store_all(
                    b, run_folds(b, tuple(masked_store_at(s, last, at, inside) for s in stores))
                )
    return b.finish()


def _transposing_map(b: Builder, nest: Nest) -> None:
    """A task reads a square along one side into shared memory, and writes it along the other."""
    *outer, row, column = nest.axes
    bands, tiles = (Axis(f"{a.name}_tile", ceil_div(a.extent, TILE)) for a in (row, column))
    place, thread = each_task(b, [*outer, bands, tiles]), b.thread(BLOCK)
    top, left, near = place[bands] * TILE, place[tiles] * TILE, thread % TILE
    stores = substitute(nest.stores, place)
    crossing = [x for x in find(Load, *stores) if crosses(x, (row, column))][:MOST_TRANSPOSED]
    # The extra element in each line avoids bank conflicts.
    squares = {load: b.scratch(load.dtype, TILE * (TILE + 1), "square") for load in crossing}

    with b.loop(0, TILE * TILE // BLOCK, "trip") as trip:
        far = trip * (BLOCK // TILE) + thread // TILE
        for load, square in squares.items():
            value = masked_at(load, row, *run_of(row, top + near, 1))
            value = masked_at(value, column, *run_of(column, left + far, 1))
            b.store(square, far * (TILE + 1) + near, value)
    b.barrier(*squares.values())
    with b.loop(0, TILE * TILE // BLOCK, "trip") as trip:
        far = trip * (BLOCK // TILE) + thread // TILE
        staged: dict[Node, Load] = {x: Load(s, near * (TILE + 1) + far) for x, s in squares.items()}
        with b.if_(less(top + far, row.extent) & less(left + near, column.extent)):
            here = {row: top + far, column: left + near}
            store_all(b, substitute(substitute(stores, staged), here))
