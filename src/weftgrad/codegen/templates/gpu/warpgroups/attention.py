"""FlashAttention's forward pass for Hopper: one sweep over the keys, with an online softmax.

    # before
    out = softmax(q @ k.T * scale + bias) @ v
    # after, in the consumers, for each block of queries. The producer loads q, k and v.
    weights = softmax_step(q @ k[0].T)
    for block in range(1, blocks):
        start scores = q @ k[block].T; start output += weights @ v[block - 1]
        wait for scores; new = softmax_step(scores)  # Updates row_max, row_sum and rescale.
        wait for output; output *= rescale; weights = new
    out[queries] = (output + weights @ v[blocks - 1]) / row_sum

So the tensor cores multiply one block's values while the threads take the next block's softmax.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from weftgrad.codegen.loops import Place, finite_max
from weftgrad.codegen.nest import Attend
from weftgrad.codegen.templates.gpu.threads import masked_store_at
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
    """The maximum skips a NaN, which still reaches the sum and the output as a NaN weight."""
    return Intrinsic(Special.LARGER, (x, y))


def _of_rows(combine: Combiner, x: Expr) -> Expr:
    """Over a thread's own sums, for each of its two rows."""
    while (half := high(x.shape[0]) // 2) > 2:
        x = combine(picked(x, range(half)), picked(x, range(half, 2 * half)))
    return combine(picked(x, (0, 2)), picked(x, (1, 3)))


class _Forward(Blocks):
    def kernel(self) -> Kernel:
        b, p, cta = self.b, self.p, self.cta
        rings = self.ring(1, OWN, "q"), self.ring(2, KEYS, "k"), self.ring(2, KEYS, "v")
        with cta.roles(*rings):
            with cta.consumers():
                cursors, epilogue = [Cursor(ring) for ring in rings], Epilogue(cta)
                with self.each_block() as place:
                    self.finish(*self.sweep(place, *cursors), place, epilogue)
                epilogue.finish()
            with cta.producer():
                queries, keys, values = map(Cursor, rings)
                with self.each_block() as place:
                    queries.fill(place)
                    with b.loop(*self.others(place), "block") as block:
                        keys.fill(place | {p.j: block * KEYS})
                        values.fill(place | {p.j: block * KEYS})
        return b.finish()

    def across_quad(self, combine: Combiner, pair: Expr) -> Expr:
        """Four threads share each row."""
        b, lane = self.b, IndexValue.make(self.cta.lane, int32)
        pair, rows = b.local(pair), []
        for row in (b.local(picked(pair, [i])) for i in range(2)):
            for distance in (1, 2):
                b.assign(row, combine(row, WarpShuffle(row, lane ^ distance)))
            rows.append(b.local(row, (2,)))
        return Shuffle(rows[0], rows[1], (0, 2))

    def sweep(
        self, place: Place, queries: Cursor, keys: Cursor, values: Cursor
    ) -> tuple[Local, Local, Local]:
        """Gives the unnormalised output, the row maxima, and partial row sums."""
        b, p, (_, blocks) = self.b, self.p, self.others(place)
        scores, output = self.sums(KEYS, "scores"), self.sums(padded(p.e), "output")
        row_max = b.local(const(-math.inf, float32), (2,), "row_max")
        row_sum, rescale = self.sums(4, "row_sum"), self.sums(4, "rescale")

        def softmax_step(block: Size) -> None:
            keys.pop()
            if p.has_bias:
                self.add_bias(scores, place, block)
            self.mask(scores, place, block)
            top = b.local(self.across_quad(_larger, _larger(row_max, _of_rows(_larger, scores))))
            base, rate = finite_max(top), self.pending_scale * LOG2_E
            b.assign(rescale, exp2((row_max - base) * rate))
            b.assign(row_max, top)
            # Not one multiply-add: with huge scores, the largest would then not come to exactly 0.
            b.assign(scores, exp2((scores - by_row(base, scores)) * rate))
            b.assign(row_sum, row_sum.fma(rescale, _of_rows(Expr.__add__, scores)))
            # This ends a basic block. Otherwise ptxas would move the next wait above the softmax.
            with b.if_(less(block + 1, blocks)):
                keys.wait()

        queries.wait()
        keys.wait()
        self.start_dots(scores, queries, keys, 0)
        b.add(AwaitProducts(0, (scores,)))
        softmax_step(0)
        weights = b.local(scores.cast(p.dtype), hint="weights")
        with b.loop(1, blocks, "block") as block:
            self.start_dots(scores, queries, keys, 0)
            values.wait()
            self.start_weighted_sum(output, weights, values, 0)
            b.add(AwaitProducts(1, (scores,)))
            softmax_step(block)
            b.add(AwaitProducts(0, (output,)))
            values.pop()
            b.assign(output, output * by_row(rescale, output))
            b.assign(weights, scores.cast(p.dtype))
        queries.pop()
        values.wait()
        self.start_weighted_sum(output, weights, values, 0)
        b.add(AwaitProducts(0, (output,)))
        values.pop()
        return output, row_max, row_sum

    def finish(
        self, output: Local, row_max: Local, row_sum: Local, place: Place, epilogue: Epilogue
    ) -> None:
        b, p, lane = self.b, self.p, self.cta.lane
        whole = self.across_quad(Expr.__add__, row_sum)
        b.assign(row_sum, p.attend.divisor(whole))
        b.assign(output, output * by_row(1 / row_sum, output))
        store = p.stores[Part.OUTPUT]
        epilogue.store([store], find(Attend, store)[0], output, p.i, p.e, place)

        rows = place[p.i] + self.cta.rows()
        heads = {axis: place[axis] for axis in self.heads}
        for part, value in (
            (Part.ROW_MAX, finite_max(row_max) * self.pending_scale),
            (Part.ROW_SUM, row_sum),
        ):
            if wanted := p.stores.get(part):
                wanted = substitute(substitute(wanted, {find(Attend, wanted)[0]: value}), heads)
                with b.if_(less(lane % 4, 1)):
                    b.add(masked_store_at(wanted, p.i, rows, less(rows, p.i.extent)))
