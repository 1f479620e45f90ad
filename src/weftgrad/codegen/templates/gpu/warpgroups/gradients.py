"""FlashAttention's backward pass for Hopper: one kernel for dq, and one for dk and dv.

    # before: the gradients of softmax(q @ k.T * scale + bias) @ v, given `upstream`
    # after, for each block of queries. The kernel for dk and dv swaps the two sides.
    for each block of keys:
        weights = exp(q @ k[block].T * scale + bias - row_max) / row_sum
        ds = weights * (upstream @ v[block].T - delta)
        sums += ds @ k[block]
    dq[queries] = sums * scale

Both recompute the weights. In return no two tasks add to one place, so results are deterministic.
"""

from __future__ import annotations

import math

from weftgrad.codegen.loops import Place, loops
from weftgrad.codegen.nest import Anchor, Attend, Nest, position, volume
from weftgrad.codegen.templates.gpu.map import elementwise
from weftgrad.codegen.templates.gpu.warpgroups.blocks import (
    GROUPS,
    LOG2_E,
    OWN,
    Blocks,
    Problem,
    by_row,
    exp2,
    padded,
)
from weftgrad.codegen.templates.gpu.warpgroups.epilogue import Epilogue
from weftgrad.codegen.templates.gpu.warpgroups.pipeline import Cursor, room_for_tiles
from weftgrad.ir.attention import Part
from weftgrad.ir.dtype import float32
from weftgrad.ir.expr import Expr, Op, less
from weftgrad.ir.index import Axis, Size, ceil_div, minimum
from weftgrad.ir.kernel.asynchronous import AwaitProducts
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Local, Store
from weftgrad.ir.node import find, substitute

MOST_SLOTS = 4
MOST_SUMS = 192  # In a thread's registers, which must also hold the rounded factors.
BIAS_REGISTERS = 32  # For a mask's values and addresses.


def backward(p: Problem) -> list[Kernel]:
    table = _Statistics(p)
    kernels = [table.kernel]
    for parts in ([Part.Q_GRADIENT], [Part.K_GRADIENT, Part.V_GRADIENT]):
        if wanted := [part for part in parts if part in p.stores]:
            kernels.append(_Backward(p, wanted, table).kernel())
    return kernels


class _Statistics:
    """Each query's maximum, log2 of its sum, and delta. A query past the end gets no weight."""

    def __init__(self, p: Problem) -> None:
        self.query = Axis("query", ceil_div(p.i.extent, OWN) * OWN)
        axes, is_real = (*p.nest.axes, p.g, self.query), less(self.query, p.i.extent)
        row_max, row_sum, delta = (
            substitute(p.operands[name], {p.i: minimum(self.query, p.i.extent - 1)})
            for name in ("row_max", "row_sum", "delta")
        )
        values = {
            "row_maxes": is_real.where(row_max, math.inf),
            "logs": is_real.where(row_sum.apply(Op.LOG2), 0),
            "deltas": is_real.where(delta, 0),
        }
        self.columns = [Load(Buffer(n, float32, volume(axes)), position(axes)) for n in values]
        pairs = zip(self.columns, values.values(), strict=True)
        stores = tuple(Store(column.buffer, column.offset, value) for column, value in pairs)
        self.kernel = elementwise(Nest(Anchor.MAP, axes, (), stores), p.target)

    def at(self, place: Place, queries: Size) -> list[Expr]:
        return [substitute(column, place | {self.query: queries}) for column in self.columns]


class _Backward(Blocks):
    """Each ring has two tiles: one for the scores, and one for the gradient of the weights."""

    def __init__(self, p: Problem, parts: list[Part], table: _Statistics) -> None:
        self.features = {part: p.e if part is Part.V_GRADIENT else p.d for part in parts}
        self.kept, self.table = sum(map(padded, self.features.values())) // 2, table
        self.kept += BIAS_REGISTERS * p.has_bias
        size = 128 if self.kept + 128 < MOST_SUMS else 64
        super().__init__(p, parts[0], parts != [Part.Q_GRADIENT], size)

    def kernel(self) -> Kernel:
        b, p, cta, width = self.b, self.p, self.cta, padded(self.p.d) + padded(self.p.e)
        sides = [("q", "upstream"), ("k", "v")][:: -1 if self.owns_keys else 1]
        slots = (room_for_tiles(p.target, GROUPS) - OWN * width) // (self.size * width)
        rings = (
            self.ring(1, OWN, *sides[0]),
            self.ring(min(slots, MOST_SLOTS), self.size, *sides[1]),
        )
        shared = [p.g] * self.owns_keys  # A key's gradient sums over the heads that share it.
        with cta.roles(*rings):
            with cta.consumers():
                (own, other), epilogue = map(Cursor, rings), Epilogue(cta)
                with self.each_block() as place:
                    results = {k: self.sums(padded(axis), k) for k, axis in self.features.items()}
                    statistics = [] if self.owns_keys else self.statistics_of_rows(place)
                    own.wait()
                    with loops(b, shared, place) as here, b.loop(*self.others(place), "block") as n:
                        self.accumulate(results, own, other, here, n, statistics)
                    own.pop()
                    for part, sums in results.items():
                        if part is not Part.V_GRADIENT:
                            b.assign(sums, sums * p.attend.scale)
                        store, axes = p.stores[part], (self.own, self.features[part])
                        epilogue.store([store], find(Attend, store)[0], sums, *axes, place)
                epilogue.finish()
            with cta.producer():
                own, other = map(Cursor, rings)
                with self.each_block() as place:
                    own.fill(place)
                    with loops(b, shared, place) as here, b.loop(*self.others(place), "block") as n:
                        other.fill(here | {self.other: n * self.size})
        return b.finish()

    def statistics_of_rows(self, place: Place) -> list[Local]:
        rows = place[self.own] + self.cta.rows()
        return [self.b.local(x) for x in self.table.at(place, rows)]

    def accumulate(
        self,
        results: dict[Part, Local],
        own: Cursor,
        other: Cursor,
        place: Place,
        block: Size,
        statistics: list[Local],
    ) -> None:
        b, p = self.b, self.p
        scores, weight_gradients = (
            self.sums(self.size, "scores"),
            self.sums(self.size, "weight_gradients"),
        )
        other.wait()
        self.start_dots(scores, own, other, 0)
        self.start_dots(weight_gradients, own, other, 1)
        queries = block * self.size + self.cta.held(self.size)[1]
        known = [by_row(x, scores) for x in statistics] or self.table.at(place, queries)
        # With registers to spare, they are on their way during the products.
        row_max, log, delta = (
            map(b.local, known) if self.kept + 2 * self.size <= MOST_SUMS else known
        )
        b.add(AwaitProducts(1, (scores,)))
        if p.has_bias:
            self.add_bias(scores, place, block)
        self.mask(scores, place, block)
        b.assign(scores, exp2((scores * self.pending_scale - row_max).fma(LOG2_E, -log)))
        b.add(AwaitProducts(0, (weight_gradients,)))
        factors = {
            part: b.local(
                (scores if part is Part.V_GRADIENT else scores * (weight_gradients - delta)).cast(
                    p.dtype
                )
            )
            for part in results
        }
        for part, sums in results.items():
            self.start_weighted_sum(sums, factors[part], other, int(part is Part.V_GRADIENT))
        b.add(AwaitProducts(0, tuple(results.values())))
        other.pop()
