"""Row and column reductions, of which a map is the case with nothing to fold.

    # before: a row reduction, along the axis that is contiguous in memory
    y[i] = sum(x[i, k] for k)
    # after: lanes hold partial sums
    for i in this task's rows:
        total = 0
        for k in range(0, K, lanes):
            total += x[i, k:k+lanes]
        y[i] = horizontal_reduce(total)

A column reduction, `y[j] = sum(x[k, j] for k)`, folds across the contiguous axis, so each lane has
its own result. A long fold of either kind takes two kernels: one for chunks, one for their results.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import (
    Strip,
    combine,
    hoist,
    horizontal_reduce,
    lanes_for,
    loops,
    parallel,
    store_all,
    strips,
    task_count,
)
from weftgrad.codegen.nest import (
    Anchor,
    Axes,
    Fold,
    Nest,
    points,
    position,
    typical,
    volume,
    work_of,
)
from weftgrad.codegen.templates.cpu.map import elementwise
from weftgrad.codegen.templates.forms import (
    LONGEST_ROW,
    in_chunks,
    one_pass_folds,
    row_stores,
    split_folds,
)
from weftgrad.ir.expr import TRUE, Binary, Expr, IndexValue, effort, identity_of
from weftgrad.ir.index import Axis, Size, ceil_div, high
from weftgrad.ir.kernel.statements import Kernel, Load, Store
from weftgrad.ir.node import Node, find, postorder, substitute, walk
from weftgrad.ir.target import Target

# Longer folds are done in two stages. That gives every core work when there are few results, and
# keeps rounding errors from piling up. It does not depend on the cores, so neither does a result.
LONGEST_COLUMN = 1 << 10
ROW_CHUNK, COLUMN_CHUNK = 1 << 12, 1 << 9
SUBTOTAL = 32  # Terms of a column that are added to each other before they meet a larger total.
LARGEST_BLOCK = 256
WORTH_KEEPING = 8  # The effort above which a later pass loads a value rather than recomputes it.


def reduction(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    yield _stages(nest, target)


def _stages(nest: Nest, target: Target, stage: int = 0) -> list[Kernel]:
    folds, is_row = one_pass_folds(nest), nest.anchor is Anchor.ROW
    length = points(folds[0].axes) if folds else 0
    # A symbolic length gets a second stage if it may need one, and a third only if that is typical.
    if (typical(folds[0].axes) if folds and stage else length) > (
        LONGEST_ROW if is_row else LONGEST_COLUMN
    ):
        stages = split_folds(nest, folds, ROW_CHUNK if is_row else COLUMN_CHUNK, f"partial{stage}")
        return [kernel for part in stages for kernel in _stages(part, target, stage + 1)]
    if is_row:
        return [_rows(nest, target)]
    if folds and nest.axes and all(_is_wide(nest.axes[-1], fold, target) for fold in folds):
        return [_wide_columns(nest, folds, target)]
    return [elementwise(_with_subtotals(nest, folds) if length > 2 * SUBTOTAL else nest, target)]


# ---- Rows ----


def _rows(nest: Nest, target: Target) -> Kernel:
    """Makes a pass over the row for each level of folds, while the row stays in cache.

    Softmax takes three: the maximum, the exponentials and their sum, and the division.
    """
    b = Builder(nest.name, target)
    work = work_of(*nest.stores) + typical(nest.inner) * 3 * len(row_stores(nest))
    lanes = lanes_for(target, nest, nest.inner[-1].extent, 4)
    with parallel(b, nest.axes, task_count(target, volume(nest.axes) * work)) as place:
        stores, inner = substitute((nest.stores, nest.inner), place)
        while True:
            stores = hoist(b, stores)
            ready = [fold for fold in find(Fold, *stores) if not find(Fold, fold.body)]
            if not ready:
                break
            stores = substitute(stores, _fold_pass(b, ready, stores, inner, lanes))
        if whole_rows := tuple(s for s in stores if not s.symbols.isdisjoint(inner)):
            for strip, placed in _sweep(b, inner, lanes, whole_rows):
                store_all(b, strip.vectorize(placed))
        store_all(b, [store for store in stores if store not in whole_rows])
    return b.finish()


def _sweep(
    b: Builder, inner: Axes, lanes: int, roots: tuple[Node, ...]
) -> Iterator[tuple[Strip, tuple[Any, ...]]]:
    with loops(b, inner[:-1]) as place:
        for strip in strips(b, inner[-1], lanes):
            yield strip, substitute(roots, place)


def _fold_pass(
    b: Builder, folds: Sequence[Fold], stores: Sequence[Store], inner: Axes, lanes: int
) -> dict[Node, Expr]:
    """Writes one pass over the row. Gives what later passes use for each fold and cached value."""
    keep = {
        value: Store(b.scratch(value.dtype, points(inner), "row"), position(inner), value)
        for value in _needed_again(folds, stores, inner)
    }
    roots = (*(fold.body for fold in folds), *keep.values())
    fields = _fields(roots, inner, lanes)
    # Each sum in flight needs a register of its own, or it would wait for the one before.
    count = max(1, min(points(fields), 4 * b.target.lanes(folds[0].dtype) // lanes))
    totals = [
        [b.local(identity_of(f.combiner, f.dtype), (lanes,), "total") for f in folds]
        for _ in range(count)
    ]
    for strip, placed in _sweep(b, tuple(x for x in inner if x not in fields), lanes, roots):
        for number, point in enumerate(itertools.product(*(range(points([x])) for x in fields))):
            vectors = strip.vectorize(substitute(placed, dict(zip(fields, point, strict=True))))
            for fold, total, body in zip(folds, totals[number % count], vectors, strict=False):
                more = combine(fold.combiner, total, body)
                b.assign(total, more if strip.mask is TRUE else strip.mask.where(more, total))
            for store in vectors[len(folds) :]:
                b.add(store)
    results: dict[Node, Expr] = {v: Load(store.buffer, store.offset) for v, store in keep.items()}
    for fold, parts in zip(folds, zip(*totals, strict=True), strict=True):
        whole: Expr = reduce(partial(Binary, fold.combiner), parts)
        results[fold] = b.local(horizontal_reduce(fold.combiner, whole))
    return results


def _fields(roots: Sequence[Node], inner: Axes, lanes: int) -> Axes:
    """The axes within a quantised block. Unrolling them makes the unpacking shifts constant."""
    counted = {s for value in find(IndexValue, *roots) for s in value.symbols}
    fields = inner[1:-1]
    is_block = points(inner[-1:]) <= lanes and points(inner[1:]) <= LARGEST_BLOCK
    is_fixed = all(isinstance(axis.extent, int) for axis in fields)
    return fields if is_block and is_fixed and not counted.isdisjoint(fields) else ()


def _needed_again(folds: Sequence[Fold], stores: Sequence[Store], inner: Axes) -> list[Expr]:
    """The largest expensive expressions that this pass computes and a later one uses."""
    if not 0 < points(inner) <= LONGEST_ROW:
        return []
    now = set(walk(*folds))
    later = postorder(list[Node](stores), lambda node: () if node in now else node.children)
    return [
        node
        for node in later
        if node in now
        and isinstance(node, Expr)
        and not node.symbols.isdisjoint(inner)
        and sum(effort(n) + 2 * isinstance(n, Load) for n in walk(node)) >= WORTH_KEEPING
    ]


# ---- Columns ----


def _with_subtotals(nest: Nest, folds: Sequence[Fold]) -> Nest:
    """Blocked summation. An addition rounds at the total's magnitude, so the total takes few."""
    nested = {fold: Fold(fold.combiner, *in_chunks(fold, SUBTOTAL, "subtotal")) for fold in folds}
    return substitute(nest, nested)


def _is_wide(columns: Axis, fold: Fold, target: Target) -> bool:
    """Whether totals in registers would cover so little of each row that prefetching fails."""
    tall = len(fold.axes) == 1 and points(fold.axes) >= 32 and columns in fold.symbols
    return tall and typical([columns]) > 8 * target.lanes(fold.dtype)


def _wide_columns(nest: Nest, folds: Sequence[Fold], target: Target) -> Kernel:
    """Keeps the totals in cache, and reads the input in memory order, a few rows at a time."""
    b = Builder(nest.name, target)
    *outer, columns = nest.axes
    lanes = lanes_for(target, nest, columns.extent)
    tasks = task_count(target, volume(nest.axes) * work_of(*folds))
    vectors = ceil_div(typical([columns]), lanes)
    fit = target.l1_bytes // 4 // target.vector_bytes // len(folds)
    parts = max(-(-vectors // fit), -(-min(high(tasks), target.cores) // typical(outer)))
    share = -(-vectors // parts)
    part = Axis("part", ceil_div(columns.extent, share * lanes))
    scratch = [b.scratch(fold.dtype, share * lanes, "totals") for fold in folds]

    with parallel(b, [*outer, part], tasks) as place:
        folds, stores = substitute((tuple(folds), nest.stores), place)
        first, (rows,) = place[part] * share, folds[0].axes
        totals = {
            fold: Load(buffer, columns - first * lanes)
            for fold, buffer in zip(folds, scratch, strict=True)
        }

        def for_each_strip(stores: tuple[Store, ...]) -> None:
            stores = hoist(b, stores)
            for strip in strips(b, columns, lanes, first, first + share):
                store_all(b, strip.vectorize(stores))

        def set_totals(values: Sequence[Expr]) -> None:
            pairs = zip(totals.values(), values, strict=True)
            for_each_strip(tuple(Store(x.buffer, x.offset, value) for x, value in pairs))

        def with_rows(fold: Fold, start: Size, count: int) -> Expr:
            terms = (substitute(fold.body, {rows: start + j}) for j in range(count))
            subtotal = reduce(partial(combine, fold.combiner), terms)
            return combine(fold.combiner, totals[fold], subtotal)

        set_totals([identity_of(fold.combiner, fold.dtype) for fold in totals])
        step = 8 if work_of(*(fold.body for fold in folds)) < 16 * len(folds) else 1
        whole = rows.extent // step
        with b.loop(0, whole, rows.name) as i:
            set_totals([with_rows(fold, i * step, step) for fold in totals])
        with b.loop(whole * step, rows.extent, rows.name) as i:
            set_totals([with_rows(fold, i, 1) for fold in totals])
        for_each_strip(substitute(stores, totals))
    return b.finish()
