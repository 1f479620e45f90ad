"""Blockwise attention, forward and backward, for every GPU, dtype and mask. Memory is linear.

    # before
    out = softmax(q @ k.T * scale + bias) @ v
    # after: two kernels, in which a task owns a block of queries
    for each block of keys:
        update row_max and row_sum with q @ k[block].T * scale + bias  # Online softmax.

    for each block of keys:
        weights = exp(q @ k[block].T * scale + bias - row_max) / row_sum  # To shared memory.
        out += weights @ v[block]

Each gradient is a kernel like the second, with ds = weights * (upstream @ v.T - delta) * scale:

    dq = ds @ k        dk = ds.T @ q        dv = weights.T @ upstream

A task owns a block of its result's rows, so no two add to the same place. What Hopper's own kernels
can do goes to `warpgroups/`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import Place, finite_max, loops
from weftgrad.codegen.nest import Attend, Nest, points, position, volume
from weftgrad.codegen.templates.gpu.threads import each_task, first_that_fits, masked_store_at
from weftgrad.codegen.templates.gpu.tiles import Accumulators, Cell, Operand, ThreadBlock, narrowed
from weftgrad.codegen.templates.gpu.warpgroups.attention import forward
from weftgrad.codegen.templates.gpu.warpgroups.blocks import Problem
from weftgrad.codegen.templates.gpu.warpgroups.gradients import backward
from weftgrad.ir.attention import OPERANDS, Part
from weftgrad.ir.expr import Expr, Op, all_of, const, identity_of, less
from weftgrad.ir.index import Axis, Size, ceil_div, minimum
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Store
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

SIZES = (64, 32)  # Of a block's sides.
_STATISTICS = (Part.ROW_MAX, Part.ROW_SUM)
_MULTIPLIED_BY = {
    Part.OUTPUT: "v",
    Part.Q_GRADIENT: "k",
    Part.K_GRADIENT: "q",
    Part.V_GRADIENT: "upstream",
}


def attention(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    stores = {find(Attend, store)[0].part: store for store in nest.stores}
    operands = dict(zip(OPERANDS, find(Attend, nest)[0].operands, strict=False))
    matrices = [name for name in _MULTIPLIED_BY.values() if name in operands]
    operands.update(
        zip(matrices, narrowed([operands[name] for name in matrices], target), strict=True)
    )

    problem = Problem(nest, operands, target)
    if problem.is_suitable() and (copies := problem.find_matrices()) is not None:
        yield copies + (backward(problem) if "row_max" in operands else [forward(problem)])
        return

    kernels = []
    if "row_max" not in operands:
        axes, dtype = (*nest.axes, *nest.inner[:2]), operands["bias"].dtype
        operands |= {
            part: Load(Buffer(f"{part}s", dtype, volume(axes)), position(axes))
            for part in _STATISTICS
        }
        options = (
            _Blocks(nest, operands, Part.ROW_MAX, n, target).statistics(stores) for n in SIZES
        )
        kernels.append(first_that_fits(options, target))
    for part, store in stores.items():
        if part not in _STATISTICS:
            options = (_Blocks(nest, operands, part, n, target).product(store) for n in SIZES)
            kernels.append(first_that_fits(options, target))
    yield kernels


class _Blocks:
    """Writes one kernel. A task owns a block of queries and loops over keys, or the reverse."""

    def __init__(
        self, nest: Nest, operands: dict[str, Expr], part: Part, size: int, target: Target
    ) -> None:
        self.b, self.part, self.size = Builder(f"{part}_{nest.name}", target), part, size
        self.attend, self.operands = find(Attend, nest)[0], operands
        self.g, self.i, self.j, self.d, self.e = nest.inner
        self.owns_keys = part.letters.startswith("j")
        self.own, self.other = (self.j, self.i) if self.owns_keys else (self.i, self.j)
        self.features = {"d": self.d, "e": self.e}.get(part.letters[-1], Axis("none", 1))
        self.width = size if points([self.features]) <= size else 2 * size

        blocks = Axis("block", ceil_div(self.own.extent, size))
        panels = Axis("panel", ceil_div(self.features.extent, self.width))
        heads = () if self.owns_keys else (self.g,)
        self.place = each_task(self.b, (*nest.axes, *heads, blocks, panels))
        self.first, self.left = self.place[blocks] * size, self.place[panels] * self.width
        self.cta = ThreadBlock(self.b, operands["q"].dtype, size, size, self.width, stages=1)

    @contextmanager
    def other_blocks(self) -> Iterator[tuple[Place, Size]]:
        """A loop that skips the blocks which are masked whole. Gives where each one starts."""
        first: Size = 0
        stop = ceil_div(self.other.extent, self.size)
        if self.attend.causal and self.owns_keys:
            first = self.first // self.size
        elif self.attend.causal:
            stop = minimum(stop, self.first // self.size + 1)
        with (
            loops(self.b, [self.g] if self.owns_keys else [], self.place) as place,
            self.b.loop(first, stop, "other") as block,
        ):
            yield place, block * self.size

    def dots(
        self, by_query: str, by_key: str, depth: Axis, place: Place, start: Size
    ) -> list[Cell]:
        """The dot product of each query's row and each key's, with the owned side down the rows."""
        names = (by_key, by_query) if self.owns_keys else (by_query, by_key)
        own, other = (substitute(self.operands[name], place) for name in names)
        sums, steps = (
            Accumulators(self.cta, self.size, self.size),
            ceil_div(depth.extent, self.cta.deep),
        )
        operands = Operand(own, self.own, self.first), Operand(other, self.other, start)
        sums.add_product(*operands, depth, 0, steps)
        return sums.cells

    def score(self, cell: Cell, place: Place, start: Size) -> tuple[Expr, Expr, Place]:
        """A cell's scores, whether they count, and coordinates that are safe to read at."""
        at = {self.own: self.first + cell.row, self.other: start + cell.column}
        counts = [less(i, axis.extent) for axis, i in at.items()]
        if self.attend.causal:
            counts.append(less(at[self.j] - 1, at[self.i]))
        place = place | {axis: minimum(i, axis.extent - 1) for axis, i in at.items()}
        bias = substitute(self.operands["bias"], place)
        score = self.attend.biased(cell.sums * self.attend.scale, bias)
        return score, all_of(*counts), place

    def product(self, store: Store) -> Kernel:
        b, cta, line = self.b, self.cta, self.size + self.cta.padding
        result = Accumulators(cta, self.size, self.width)
        factors = b.scratch(cta.dtype, self.size * line, "weights")
        with self.other_blocks() as (place, start):
            scores = self.dots("q", "k", self.d, place, start)
            needs_ds = self.part in (Part.Q_GRADIENT, Part.K_GRADIENT)
            weight_gradients = (
                self.dots("upstream", "v", self.e, place, start) if needs_ds else scores
            )
            for cell, gradient in zip(scores, weight_gradients, strict=True):
                score, counts, here = self.score(cell, place, start)
                row_max, row_sum = (substitute(self.operands[name], here) for name in _STATISTICS)
                factor = (score - row_max).apply(Op.EXP) * (1 / row_sum)
                if needs_ds:
                    delta = substitute(self.operands["delta"], here)
                    factor = factor * (gradient.sums - delta) * self.attend.scale
                b.store(
                    factors, cell.row * line + cell.column, counts.where(factor, 0).cast(cta.dtype)
                )
            b.barrier(factors)
            by = Operand(
                substitute(self.operands[_MULTIPLIED_BY[self.part]], place),
                self.features,
                self.left,
            )
            steps = self.size // cta.deep
            result.add_product(
                lambda i, k: Load(factors, i * line + k), by, self.other, start, steps
            )
            b.barrier(factors)

        for cell in result.cells:
            done = substitute(substitute(store, {find(Attend, store)[0]: cell.sums}), self.place)
            for axis, at in (
                (self.own, self.first + cell.row),
                (self.features, self.left + cell.column),
            ):
                done = masked_store_at(done, axis, at, less(at, axis.extent))
            b.add(done)
        return b.finish()

    def statistics(self, stores: dict[Part, Store]) -> Kernel:
        """Online softmax. Each thread has its own running maximum and sum, merged at the end."""
        b, dtype, line = self.b, self.attend.dtype, self.size + 1
        layout = Accumulators(self.cta, self.size, self.size).cells
        row_maxes = [
            b.local(const(-math.inf, dtype), cell.sums.shape, "row_max") for cell in layout
        ]
        row_sums = [cell.sums for cell in layout]
        with self.other_blocks() as (place, start):
            scores = self.dots("q", "k", self.d, place, start)
            for cell, row_max, row_sum in zip(scores, row_maxes, row_sums, strict=True):
                score, counts, _ = self.score(cell, place, start)
                score = b.local(counts.where(score, -math.inf), row_max.shape, "score")
                # The smaller of the two is rescaled. A NaN reaches the sum as a NaN weight.
                rises = row_max < score
                ratio = rises.where(row_max - score, score - finite_max(row_max)).apply(Op.EXP)
                b.assign(row_sum, rises.where(row_sum.fma(ratio, 1), row_sum + ratio))
                b.assign(row_max, rises.where(score, row_max))

        # One table serves for both, which keeps it within the smallest shared memory.
        table, row = b.scratch(dtype, self.size * line, "table"), self.cta.thread
        merged_maxes = b.scratch(dtype, self.size, "row_maxes")

        def of_rows(combiner: Op, values: list[Expr]) -> Expr:
            for cell, value in zip(layout, values, strict=True):
                b.store(table, cell.row * line + cell.column, value)
            b.barrier(table)
            found = b.local(identity_of(combiner, dtype))
            with b.if_(less(row, self.size)), b.loop(0, self.size, "column") as column:
                b.assign(found, found.apply(combiner, Load(table, row * line + column)))
            return found

        top = finite_max(of_rows(Op.MAX, list(row_maxes)))
        b.store(merged_maxes, row, top, less(row, self.size))
        b.barrier(table, merged_maxes)
        parts = zip(layout, row_maxes, row_sums, strict=True)
        rescaled = [t * (p - Load(merged_maxes, c.row)).apply(Op.EXP) for c, p, t in parts]
        whole = of_rows(Op.ADD, rescaled)
        found = {Part.ROW_MAX: top, Part.ROW_SUM: self.attend.divisor(whole)}
        with b.if_(less(row, self.size) & less(self.first + row, self.i.extent)):
            for part, value in found.items():
                kept = self.operands[part]
                assert isinstance(kept, Load)
                copies = [Store(kept.buffer, kept.offset, value)]
                if part in stores:
                    copies.append(substitute(stores[part], {find(Attend, stores[part])[0]: value}))
                for copy in copies:
                    b.add(substitute(copy, self.place | {self.i: self.first + row}))
        return b.finish()
