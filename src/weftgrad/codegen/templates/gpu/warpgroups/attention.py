"""Attention's forward pass, in one sweep over the keys, with a running row_max and row_sum.

While the tensor cores weigh the values of one block, the threads take the softmax of the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from weftgrad.codegen.loops import Place, finite_max
from weftgrad.codegen.nest import Attend
from weftgrad.codegen.templates.gpu.threads import placed_store
from weftgrad.codegen.templates.gpu.warpgroups.blocks import (
    LOG2_E,
    OWN,
    Blocks,
    Problem,
    by_row,
    exp2,
    padded,
)
from weftgrad.codegen.templates.gpu.warpgroups.epilogue import Epilogue, picked
from weftgrad.codegen.templates.gpu.warpgroups.pipeline import Cursor
from weftgrad.ir.attention import Part
from weftgrad.ir.dtype import float32, int32
from weftgrad.ir.expr import Expr, IndexValue, const, less
from weftgrad.ir.index import Size, high
from weftgrad.ir.kernel.asynchronous import AwaitProducts
from weftgrad.ir.kernel.statements import Intrinsic, Kernel, Local, Shuffle, Special, WarpShuffle
from weftgrad.ir.node import find, substitute

KEYS = 128
Combiner = Callable[[Expr, Expr], Expr]


def forward(p: Problem) -> Kernel:
    return _Forward(p, "output", owns_keys=False, size=KEYS).kernel()


def _larger(x: Expr, y: Expr) -> Expr:
    """A NaN is passed over here. It reaches the row_sum and the output by its own weight."""
    return Intrinsic(Special.LARGER, (x, y))


def _of_rows(combine: Combiner, x: Expr) -> Expr:
    """Over a thread's own sums, for each of its two rows."""
    while (half := high(x.shape[0]) // 2) > 2:
        x = combine(picked(x, range(half)), picked(x, range(half, 2 * half)))
    return combine(picked(x, (0, 2)), picked(x, (1, 3)))


class _Forward(Blocks):
    def kernel(self) -> Kernel:
        b, p, crew = self.b, self.p, self.crew
        rings = self.ring(1, OWN, "q"), self.ring(2, KEYS, "k"), self.ring(2, KEYS, "v")
        with crew.roles(*rings):
            with crew.consumers():
                cursors, epilogue = [Cursor(ring) for ring in rings], Epilogue(crew)
                with self.each_block() as place:
                    self.finish(*self.sweep(place, *cursors), place, epilogue)
                epilogue.finish()
            with crew.producer():
                queries, keys, values = map(Cursor, rings)
                with self.each_block() as place:
                    queries.fill(place)
                    with b.loop(*self.others(place), "block") as block:
                        keys.fill(place | {p.j: block * KEYS})
                        values.fill(place | {p.j: block * KEYS})
        return b.finish()

    def across_quad(self, combine: Combiner, pair: Expr) -> Expr:
        """Four threads share each row."""
        b, lane = self.b, IndexValue.make(self.crew.lane, int32)
        pair, rows = b.local(pair), []
        for row in (b.local(picked(pair, [i])) for i in range(2)):
            for distance in (1, 2):
                b.assign(row, combine(row, WarpShuffle(row, lane ^ distance)))
            rows.append(b.local(row, (2,)))
        return Shuffle(rows[0], rows[1], (0, 2))

    def sweep(
        self, place: Place, queries: Cursor, keys: Cursor, values: Cursor
    ) -> tuple[Local, Local, Local]:
        """Gives the unnormalised output, the unscaled row maxima, and partial row sums."""
        b, p, (_, blocks) = self.b, self.p, self.others(place)
        scores, output = self.sums(KEYS, "scores"), self.sums(padded(p.e), "output")
        row_max = b.local(const(-math.inf, float32), (2,), "row_max")
        row_sum, fading = self.sums(4, "row_sum"), self.sums(4, "fading")

        def weigh(block: Size) -> None:
            keys.pop()
            self.mask(scores, place, block)
            top = b.local(self.across_quad(_larger, _larger(row_max, _of_rows(_larger, scores))))
            base, rate = finite_max(top), p.attend.scale * LOG2_E
            b.assign(fading, exp2((row_max - base) * rate))
            b.assign(row_max, top)
            # Not one multiply-add: with huge scores, its rounding would not leave the row_max at 0.
            b.assign(scores, exp2((scores - by_row(base, scores)) * rate))
            b.assign(row_sum, row_sum.fma(fading, _of_rows(Expr.__add__, scores)))
            # This ends a basic block. Otherwise ptxas would move the next wait above the softmax.
            with b.if_(less(block + 1, blocks)):
                keys.wait()

        queries.wait()
        keys.wait()
        self.start_pairs(scores, queries, keys, 0)
        b.add(AwaitProducts(0, (scores,)))
        weigh(0)
        weights = b.local(scores.cast(p.dtype), hint="weights")
        with b.loop(1, blocks, "block") as block:
            self.start_pairs(scores, queries, keys, 0)
            values.wait()
            self.start_mixing(output, weights, values, 0)
            b.add(AwaitProducts(1, (scores,)))
            weigh(block)
            b.add(AwaitProducts(0, (output,)))
            values.pop()
            b.assign(output, output * by_row(fading, output))
            b.assign(weights, scores.cast(p.dtype))
        queries.pop()
        values.wait()
        self.start_mixing(output, weights, values, 0)
        b.add(AwaitProducts(0, (output,)))
        values.pop()
        return output, row_max, row_sum

    def finish(
        self, output: Local, row_max: Local, row_sum: Local, place: Place, epilogue: Epilogue
    ) -> None:
        b, p, lane = self.b, self.p, self.crew.lane
        whole = self.across_quad(Expr.__add__, row_sum)
        b.assign(row_sum, p.attend.divisor(whole))
        b.assign(output, output * by_row(1 / row_sum, output))
        store = p.stores[Part.OUTPUT]
        epilogue.store([store], find(Attend, store)[0], output, p.i, p.e, place)

        rows = place[p.i] + self.crew.rows()
        heads = {axis: place[axis] for axis in self.heads}
        for part, value in (
            (Part.ROW_MAX, finite_max(row_max) * p.attend.scale),
            (Part.ROW_SUM, row_sum),
        ):
            if wanted := p.stores.get(part):
                wanted = substitute(substitute(wanted, {find(Attend, wanted)[0]: value}), heads)
                with b.if_(less(lane % 4, 1)):
                    b.add(placed_store(wanted, p.i, rows, less(rows, p.i.extent)))
