"""Tiled matrix products (GEMM): a task computes one tile of the result.

    # before
    out[i, j] = epilogue(sum(a[i, k] * b[k, j] for k))
    # after, double-buffered
    fetched = this thread's part of the first tiles of a and b
    for each step of k:
        shared[step % 2] = fetched; barrier()
        fetched = its part of the next tiles
        sums += a's tile @ b's tile  # By matrix instructions, or by multiply-adds.
    for each band of rows:
        staged = sums[band]; barrier()
        out[band, ...] = epilogue(staged)

All row axes act as one, and so do all summed axes, which makes a convolution or its gradient an
implicit GEMM: im2col is index arithmetic on the way to shared memory. Where the tiles are too few
to fill the device, the sum is split among tasks (split-K) and finished by a reduction.

What Hopper's copy engine (TMA) can address goes to `warpgroups/`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import store_all
from weftgrad.codegen.nest import Anchor, Fold, Nest, merged, points, rebind, typical
from weftgrad.codegen.templates.forms import Product, as_product, as_reduction, split_folds
from weftgrad.codegen.templates.gpu.images import image_product
from weftgrad.codegen.templates.gpu.packing import is_worth_packing, packed
from weftgrad.codegen.templates.gpu.reduction import reduction, reduction_stages
from weftgrad.codegen.templates.gpu.threads import (
    each_task,
    is_dense_along,
    lanes_along,
    masked_store_at,
    run_of,
    those_that_fit,
    threads_of,
)
from weftgrad.codegen.templates.gpu.tiles import Accumulators, Operand, ThreadBlock, narrowed
from weftgrad.codegen.templates.gpu.warpgroups.contraction import warpgroup_candidates
from weftgrad.codegen.templates.gpu.warpgroups.matrices import Matrix, as_matrix
from weftgrad.ir.dtype import bfloat16, float16
from weftgrad.ir.expr import Expr, less, within
from weftgrad.ir.index import Axis, ceil_div, hint, low
from weftgrad.ir.kernel.statements import Kernel, Load
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

SIDES = (128, 64, 32)
MOST_SUM_BYTES = 64 << 10  # A quarter of a core's registers.
SHORTEST_SPLIT = 256
MOST_UNTILED = 1 << 14  # Multiply-adds. So few take less time than a tile's barriers.


def contraction(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    """Takes the first method that applies: GEMV, images, no tiling, warpgroups, or tiles."""
    (fold,) = find(Fold, nest)
    product = as_product(nest, fold)
    if product is None:
        return reduction(as_reduction(nest, fold), target)
    if target.images and (kernels := image_product(nest, fold, product, target)):
        return iter([kernels])
    dtype = narrowed(fold.body.inputs, target)[0].dtype
    has_instruction, is_small = (
        target.instruction_for(dtype),
        points(nest.axes + fold.axes) <= MOST_UNTILED,
    )
    if is_small and not has_instruction:
        return reduction(nest.replace(anchor=Anchor.MAP), target)
    if threads_of(target).has_warpgroups and dtype in (float16, bfloat16):
        product = _with_even_rows(product, target)
    (row, rows), (depth, depths) = merged(product.rows), merged(product.depth)
    stores = substitute(rebind(nest.stores, fold.axes, (depth,), depths), rows)
    nest = Nest(Anchor.CONTRACT, (*product.batch, row, product.column), (), stores)
    if is_small or dtype not in (float16, bfloat16) or not threads_of(target).has_async_copies:
        return _tiled_candidates(nest, target)

    copies, nest = _with_dense_operands(nest, target)
    a, b = (
        _as_matrix(*pair, depth)
        for pair in zip(_operands(nest, target), nest.axes[-2:], strict=True)
    )
    if a and b and threads_of(target).has_warpgroups and low(depth.extent) > 0:
        candidates = warpgroup_candidates(nest, a, b, target)
    else:
        candidates = _tiled_candidates(nest, target)
    return (copies + kernels for kernels in candidates)


def in_one_kernel(nest: Nest, target: Target) -> Kernel:
    """For a grouped product."""
    return next(_tilings(nest, target))


def _with_even_rows(product: Product, target: Target) -> Product:
    """Row axes that are still apart have no common stride. If tiles fit the last, it does alone."""
    *outer, row = product.rows
    fills_tiles = -typical([row]) % 64 < 0.7 * typical([row])
    if (
        fills_tiles
        and len(product.depth) == 1
        and _as_matrix(narrowed([product.a], target)[0], row, product.depth[0])
    ):
        return replace(product, batch=(*product.batch, *outer), rows=(row,))
    return product


def _operands(nest: Nest, target: Target) -> list[Expr]:
    """The left operand and the right one."""
    (*_, row, column), factors = nest.axes, find(Fold, nest)[0].body.inputs
    return narrowed(
        sorted(factors, key=lambda x: (column in x.symbols, row not in x.symbols)), target
    )


def _as_matrix(operand: Expr, side: Axis, depth: Axis) -> Matrix | None:
    return as_matrix(operand, side, depth) or as_matrix(operand, depth, side)


def _with_dense_operands(nest: Nest, target: Target) -> tuple[list[Kernel], Nest]:
    """Asynchronous copies take only what lies in memory as it is, and is aligned."""
    (*batch, row, column), (fold,) = nest.axes, find(Fold, nest)
    (depth,), operands, copies = fold.axes, _operands(nest, target), []
    for number, (side, other) in enumerate(((row, column), (column, row))):
        x = operands[number]
        is_used_enough = is_worth_packing(x, (*batch, side, depth), typical([other]))
        if is_used_enough and not _as_matrix(x, side, depth):
            is_transposed = is_dense_along(x, side) and not is_dense_along(x, depth)
            slow, fast = (depth, side) if is_transposed else (side, depth)
            kernel, operands[number] = packed(x, batch, slow, fast, f"packed{number}", target)
            copies.append(kernel)
    left, right = (x.cast(fold.dtype) for x in operands)
    stores = substitute(nest.stores, {fold: fold.replace(body=left * right)})
    return copies, nest.replace(stores=stores)


def _tiled_candidates(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    (fold,), rest = find(Fold, nest), []
    parts = min(
        2 * target.cores // _tile_count(nest, 128, 128), typical(fold.axes) // SHORTEST_SPLIT
    )
    if parts >= 4:
        nest, second = split_folds(nest, [fold], typical(fold.axes) // parts, "sums")
        rest = reduction_stages(second.replace(anchor=Anchor.MAP), target)
    return ([kernel, *rest] for kernel in _tilings(nest, target))


def _tile_count(nest: Nest, rows: int, columns: int) -> int:
    *batch, row, column = nest.axes
    return max(
        1,
        typical(batch) * hint(ceil_div(row.extent, rows)) * hint(ceil_div(column.extent, columns)),
    )


def _tilings(nest: Nest, target: Target) -> Iterator[Kernel]:
    def time(tile: tuple[int, int]) -> float:
        """Waves of tasks, times the multiply-adds and loads of one."""
        rounds = -(-_tile_count(nest, *tile) // target.cores)
        return rounds * (tile[0] * tile[1] + 48 * sum(tile))

    itemsize = find(Fold, nest)[0].dtype.itemsize
    tiles = [(m, n) for m in SIDES for n in SIDES if m * n * itemsize <= MOST_SUM_BYTES]
    is_narrow = _operands(nest, target)[0].dtype in (float16, bfloat16)
    depths = (4, 3) * (is_narrow and threads_of(target).has_async_copies) + (2, 1)
    options = (_tiled(nest, target, *tile, n) for tile in sorted(tiles, key=time) for n in depths)
    return those_that_fit(options, target)


def _tiled(nest: Nest, target: Target, rows: int, columns: int, stages: int) -> Kernel:
    b, (*batch, row, column) = Builder(nest.name, target), nest.axes
    bands = Axis("band", ceil_div(row.extent, rows))
    panels = Axis("panel", ceil_div(column.extent, columns))
    place = each_task(b, (*batch, bands, panels))
    top, left = place[bands] * rows, place[panels] * columns
    nest = nest.replace(stores=substitute(nest.stores, place))
    (fold,) = find(Fold, nest)
    (depth,) = fold.axes
    x, y = _operands(nest, target)

    cta = ThreadBlock(b, x.dtype, rows, columns, columns, stages)
    sums, steps = Accumulators(cta, rows, columns), ceil_div(depth.extent, cta.deep)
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
        with b.loop(0, ceil_div(sums.band * columns, cta.size * lanes), "trip") as trip:
            first = (trip * cta.size + cta.thread) * lanes
            here = top + band * sums.band + first // columns
            with b.if_(less(first // columns, sums.band) & less(here, row.extent)):
                total = Load(staged, first // columns * line + column - left)
                stores = substitute(substitute(nest.stores, {fold: total}), {row: here})
                run = run_of(column, left + first % columns, lanes)
                store_all(b, [masked_store_at(store, column, *run) for store in stores])
        b.barrier(staged)
    return b.finish()
