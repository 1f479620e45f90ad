"""The contraction template: a task computes one tile of the result.

All row axes act as one, and so do all summed axes, which makes a convolution or its gradient an
implicit matrix product: the windows are index arithmetic on the way to shared memory. Where the
tiles are too few to fill the device, the sum is split among tasks and finished by a reduction.
"""

from __future__ import annotations

from weftgrad.ir.expr import less, within
from weftgrad.ir.index import Axis, ceil_div, high
from weftgrad.ir.kernel import Kernel, Load
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target
from weftgrad.kernel.builder import Builder
from weftgrad.kernel.loops import store_all
from weftgrad.kernel.nest import Anchor, Fold, Nest, merged, points, rebind
from weftgrad.kernel.templates.forms import as_product, as_reduction, split_fold
from weftgrad.kernel.templates.gpu.reduction import reduction
from weftgrad.kernel.templates.gpu.threads import (
    each_task,
    first_that_fits,
    lanes_along,
    placed_store,
    run_of,
)
from weftgrad.kernel.templates.gpu.tiles import Operand, Sums, Team, narrowed

SIDES = (128, 64, 32)
MOST_SUM_BYTES = 64 << 10  # A quarter of a core's registers.
SHORTEST_SPLIT = 256
MOST_UNTILED = 1 << 14  # So few products are done before a tile would be through its barriers.


def contraction(nest: Nest, target: Target) -> list[Kernel]:
    (fold,) = find(Fold, nest)
    product = as_product(nest, fold)
    if product is None:
        return reduction(as_reduction(nest, fold), target)
    has_instruction = target.instruction_for(narrowed(fold.body.inputs, target)[0].dtype)
    if not has_instruction and points(nest.axes + fold.axes) <= MOST_UNTILED:
        return reduction(nest.replace(anchor=Anchor.MAP), target)
    (row, rows), (depth, depths) = merged(product.rows), merged(product.depth)
    stores = substitute(rebind(nest.stores, fold.axes, (depth,), depths), rows)
    nest = Nest(Anchor.CONTRACT, (*product.batch, row, product.column), (), stores)

    parts = min(2 * target.cores // _tile_count(nest, 128, 128), points([depth]) // SHORTEST_SPLIT)
    if parts < 4:
        return [_best(nest, target)]
    first, second = split_fold(nest, find(Fold, nest)[0], points([depth]) // parts, "sums")
    return [_best(first, target), *reduction(second.replace(anchor=Anchor.MAP), target)]


def _tile_count(nest: Nest, rows: int, columns: int) -> int:
    *batch, row, column = nest.axes
    return max(
        1, points(batch) * high(ceil_div(row.extent, rows)) * high(ceil_div(column.extent, columns))
    )


def _best(nest: Nest, target: Target) -> Kernel:
    def time(tile: tuple[int, int]) -> float:
        """Rounds of tasks, times one's products and loads."""
        rounds = -(-_tile_count(nest, *tile) // target.cores)
        return rounds * (tile[0] * tile[1] + 48 * sum(tile))

    itemsize = find(Fold, nest)[0].dtype.itemsize
    tiles = [(m, n) for m in SIDES for n in SIDES if m * n * itemsize <= MOST_SUM_BYTES]
    options = [(*tile, stages) for tile in sorted(tiles, key=time) for stages in (2, 1)]
    return first_that_fits((_tiled(nest, target, *option) for option in options), target)


def _tiled(nest: Nest, target: Target, rows: int, columns: int, stages: int) -> Kernel:
    b, (*batch, row, column) = Builder(nest.name, target), nest.axes
    bands = Axis("band", ceil_div(row.extent, rows))
    panels = Axis("panel", ceil_div(column.extent, columns))
    place = each_task(b, (*batch, bands, panels))
    top, left = place[bands] * rows, place[panels] * columns
    nest = nest.replace(stores=substitute(nest.stores, place))
    (fold,) = find(Fold, nest)
    (depth,) = fold.axes
    x, y = sorted(fold.body.inputs, key=lambda v: (column in v.symbols, row not in v.symbols))
    x, y = narrowed((x, y), target)

    team = Team(b, x.dtype, rows, columns, columns, stages)
    sums, steps = Sums(team, rows, columns), ceil_div(depth.extent, team.deep)
    sums.add_product(Operand(x, row, top), Operand(y, column, left), depth, 0, steps)

    # The sums go back through shared memory, a band of rows at a time. The epilogue is then written
    # once and not for every cell, and its threads run along memory.
    line = columns + 4
    staged = b.scratch(fold.dtype, sums.band * line, "band")
    lanes = min(4, lanes_along(nest.stores[0].replace(value=fold.like(0)), column, target))
    with b.loop(0, len(sums.bands), "band") as band:
        for number, cells in enumerate(sums.bands):
            with b.if_(within(band, number, number + 1)):
                for cell in cells:
                    b.store(staged, (cell.row - number * sums.band) * line + cell.column, cell.sums)
        b.barrier(staged)
        with b.loop(0, ceil_div(sums.band * columns, team.size * lanes), "turn") as turn:
            first = (turn * team.size + team.thread) * lanes
            here = top + band * sums.band + first // columns
            with b.if_(less(first // columns, sums.band) & less(here, row.extent)):
                total = Load(staged, first // columns * line + column - left)
                stores = substitute(substitute(nest.stores, {fold: total}), {row: here})
                run = run_of(column, left + first % columns, lanes)
                store_all(b, [placed_store(store, column, *run) for store in stores])
        b.barrier(staged)
    return b.finish()
