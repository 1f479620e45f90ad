"""Nest-to-nest transformations that CPU and GPU templates share.

They recognise a transpose or a matrix product, split a long reduction into two stages, and turn a
matrix-vector product into a reduction.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from weftgrad.codegen.nest import (
    Anchor,
    Axes,
    Fold,
    Nest,
    is_contiguous,
    main_load,
    merged,
    points,
    position,
    rebind,
    typical,
    volume,
)
from weftgrad.ir.expr import Binary, Expr
from weftgrad.ir.index import Axis, FloorDiv, Mod, Size, ceil_div, high, hint, minimum, stride_of
from weftgrad.ir.kernel.dots import DotInstruction
from weftgrad.ir.kernel.statements import Buffer, Load, Store
from weftgrad.ir.node import find, substitute, walk
from weftgrad.ir.target import Target

# Up to this length a row fits in the nearest caches. Fusion seldom passes over a longer one twice.
LONGEST_ROW = 1 << 15
MOST_GROWTH, SMALL_COPY = 16, 1 << 20  # A packed operand's limit: a factor, plus elements.

# ---- Maps ----


def _dense_run(access: Load | Store, axes: Sequence[Axis]) -> list[Axis]:
    """The axes over which the access walks through memory without a gap, outermost first."""
    by_stride = {stride_of(access.offset, axis): axis for axis in axes}
    run: list[Axis] = []
    stride: Size = 1
    while (axis := by_stride.pop(stride, None)) is not None:
        run.insert(0, axis)
        stride = stride * axis.extent
    return run


def as_transposing(nest: Nest, target: Target) -> Nest | None:
    """If a load is contiguous along other axes than the stores: a nest that ends in those two."""
    last = nest.axes[-1]
    load = next((x for x in find(Load, nest) if crosses(x, nest.axes)), None)
    if load is None or find(Fold, nest) or not is_contiguous(nest.stores[0], last):
        return None
    down = _dense_run(load, nest.axes[:-1])
    along = _dense_run(nest.stores[0], [axis for axis in nest.axes if axis is not down[-1]])
    while len(along) > 1 and typical(along[1:]) >= 4 * target.lanes(load.dtype):
        del along[0]
    down = _dense_run(load, [axis for axis in nest.axes if axis not in along])
    if min(points(down), points(along)) < 4:
        return None
    (row, row_parts), (column, column_parts) = merged(down), merged(along)
    stores = substitute(nest.stores, row_parts | column_parts)
    outer = [axis for axis in nest.axes if axis not in (*down, *along)]
    return Nest(nest.anchor, (*outer, row, column), (), stores)


def crosses(load: Load, axes: Sequence[Axis]) -> bool:
    """Whether the load is strided along the last axis and contiguous along another: transposed."""
    strided = axes[-1] in load.symbols and stride_of(load.offset, axes[-1]) not in (1, -1)
    return strided and any(is_contiguous(load, axis) for axis in axes[:-1])


# ---- Reductions ----


def row_stores(nest: Nest) -> list[Store]:
    """The stores of a whole row, not of one value per row."""
    return [store for store in nest.stores if not store.symbols.isdisjoint(nest.inner)]


def one_pass_folds(nest: Nest) -> list[Fold]:
    """The nest's folds, if one pass over its elements does them all and nothing else."""
    folds = find(Fold, nest)
    are_alike = all(fold.axes == folds[0].axes and not find(Fold, fold.body) for fold in folds)
    return folds if are_alike and not row_stores(nest) else []


def _fits(axes: Axes, most: int) -> bool:
    """Whether they typically have at most so many points, and never very many more."""
    return typical(axes) <= most and points(axes) <= 64 * most


def in_chunks(fold: Fold, most: int, name: str) -> tuple[Axes, Fold]:
    """Axes that count chunks of about `most` elements, and the fold over one such chunk."""
    cut = next(i for i in range(len(fold.axes)) if _fits(fold.axes[i + 1 :], most))
    outer, axis, inner = fold.axes[:cut], fold.axes[cut], fold.axes[cut + 1 :]
    size = min(1 << (most // typical(inner)).bit_length() - 1, high(axis.extent))
    chunk = Axis(f"{name}_chunk", ceil_div(axis.extent, size))
    within = Axis(axis.name, minimum(size, axis.extent - chunk * size))
    body = substitute(fold.body, {axis: chunk * size + within})
    return (*outer, chunk), Fold(fold.combiner, (within, *inner), body)


def split_folds(nest: Nest, folds: Sequence[Fold], most: int, name: str) -> tuple[Nest, Nest]:
    """A two-stage reduction: one nest folds chunks of up to `most` elements, and one those."""
    is_row, firsts, seconds = nest.anchor is Anchor.ROW, [], {}
    for i, fold in enumerate(folds):
        chunks, part = in_chunks(fold, most, name)  # The same axes for each.
        axes = (*nest.axes, *chunks) if is_row else (*chunks, *nest.axes)
        partial = Buffer(f"{name}_{i}", fold.dtype, volume(axes))
        firsts.append(Store(partial, position(axes), part))
        seconds[fold] = Fold(fold.combiner, chunks, Load(partial, position(axes)))
    return (
        Nest(nest.anchor, axes, part.axes if is_row else (), tuple(firsts)),
        Nest(nest.anchor, nest.axes, chunks if is_row else (), substitute(nest.stores, seconds)),
    )


# ---- Contractions ----


@dataclass(frozen=True)
class Product:
    """out[batch, rows, column] = sum over depth of a[batch, rows, depth] * b[batch, depth, column]

    In a convolution, rows are pixels, columns are output channels, and depth is a window: that
    is im2col, done by index arithmetic and with no copy.
    """

    a: Expr  # Broadcast one element at a time.
    b: Expr  # Read as vectors along `column`.
    batch: Axes
    rows: Axes
    column: Axis
    depth: Axes
    # Of a CPU's narrow product: the last depth axis counts words, and `member` runs within one.
    dot: DotInstruction | None = None
    member: Axis | None = None


def as_product(nest: Nest, fold: Fold) -> Product | None:
    """None if there is no reuse to exploit, as in a matrix times a vector."""
    assert isinstance(fold.body, Binary)
    if not nest.axes or not fold.axes:
        return None
    *others, column = nest.axes
    a, b = sorted(fold.body.inputs, key=lambda operand: column in operand.symbols)
    rows = tuple(axis for axis in others if axis not in b.symbols)
    if column in a.symbols or points(rows) < 2:
        return None
    depth = sorted(fold.axes, key=lambda axis: -stride_in(a, axis))  # Walks `a` in memory order.
    return Product(a, b, tuple(x for x in others if x not in rows), rows, column, tuple(depth))


@lru_cache(64)  # A schedule asks once for each tile that it considers.
def stride_in(operand: Expr, axis: Axis) -> int:
    """In elements. An irregular step counts as a huge one."""
    load = main_load(operand)
    stride: Size | None = stride_of(load.offset, axis) if load else 0
    return 1 << 40 if stride is None else abs(hint(stride))


def is_inflated(operand: Expr, axes: Axes) -> bool:
    """Windows overlap, so a copy of them all can be hundreds of times as large as the image."""
    load, size = main_load(operand), typical([x for x in axes if x in operand.symbols])
    return load is not None and size > MOST_GROWTH * hint(load.buffer.size) + SMALL_COPY


def _in_blocks(nest: Nest, fold: Fold) -> Nest:
    """Splits the sum into the digits that its indices take of it, so that they are linear again."""
    if len(fold.axes) != 1 or not isinstance(length := (k := fold.axes[0]).extent, int):
        return nest
    cuts = {1, length}
    for node in walk(fold.body):
        match node:
            case FloorDiv(x, int(by)) | Mod(x, int(by)) if x is k:
                cuts.add(by)
            case Mod(FloorDiv(x, int(by)), int(count)) if x is k:
                cuts.add(by * count)
    steps = list(itertools.pairwise(sorted(cuts, reverse=True)))
    if len(steps) < 2 or steps[0][0] != length or any(a % b for a, b in steps):
        return nest
    digits = tuple(Axis(f"{k.name}_{b}", a // b) for a, b in steps)
    return nest.replace(stores=rebind(nest.stores, fold.axes, digits, {k: position(digits)}))


def as_reduction(nest: Nest, fold: Fold) -> Nest:
    """The GEMV form. Each element is used once, so all that counts is to read in memory order."""
    nest = _in_blocks(nest, fold)
    fold = find(Fold, nest)[0]
    # The vector may be a row of a buffer that is larger than the matrix.
    is_matrix = [x for x in fold.body.inputs if x.symbols >= {*nest.axes[-1:]} and find(Load, x)]
    load = main_load(*is_matrix or [fold])
    along = [axis for axis in fold.axes if is_contiguous(load, axis) and points([axis]) >= 8]
    if not fold.axes or (nest.axes and not along):
        return nest.replace(anchor=Anchor.MAP)
    inner = tuple(sorted(fold.axes, key=lambda axis: axis in along[:1]))
    return Nest(Anchor.ROW, nest.axes, inner, rebind(nest.stores, fold.axes, inner, {}))
