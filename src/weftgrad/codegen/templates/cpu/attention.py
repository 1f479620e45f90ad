"""The attention templates, forward and backward, after FlashAttention (Dao and others, 2022).

They go through the scores one block of queries by one block of keys at a time, so that memory is
linear in the sequence's length. A block is held turned, with a key to a row and a query to a lane.
The softmax then needs no work across lanes, and keys and values are never transposed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import Place, Strip, finite_max, parallel, task_count
from weftgrad.codegen.nest import Attend, Nest, points
from weftgrad.codegen.templates.cpu.tiles import Tile
from weftgrad.ir.attention import OPERANDS, Part
from weftgrad.ir.expr import Expr, Op, less
from weftgrad.ir.index import Axis, Lane, Size, ceil_div, high, minimum
from weftgrad.ir.kernel.statements import Kernel, Store
from weftgrad.ir.node import N, find, substitute
from weftgrad.ir.target import Target

BLOCK_SIZES = (48, 64, 32, 16)  # Best first: 48 divides into the tallest register tiles.


def attention(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    kernel = _Attention(nest, target)
    if len(kernel.attend.operands) == len(OPERANDS):
        kernel.backward()
    else:
        kernel.forward()
    yield [kernel.b.finish()]


def _padded(axis: Axis, multiple: int) -> int:
    return high(ceil_div(axis.extent, multiple)) * multiple


def _block_size(axis: Axis) -> int:
    """The best size that pads the axis by less than a tenth."""
    fitting = (n for n in BLOCK_SIZES if _padded(axis, n) < 1.1 * high(axis.extent))
    return next(fitting, BLOCK_SIZES[-1])


class _Attention:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.b = nest, Builder(nest.name, target)
        self.attend = find(Attend, nest)[0]
        self.stores = {find(Attend, store)[0].part: store for store in nest.stores}
        self.g, self.i, self.j, self.d, self.e = nest.inner
        self.queries, self.keys = _block_size(self.i), _block_size(self.j)
        self.lanes = target.lanes(self.attend.dtype)
        self.depth, self.width = (_padded(axis, max(self.lanes, 4)) for axis in (self.d, self.e))
        pairs = points((*nest.axes, self.g, self.i, self.j))
        self.tasks = task_count(target, pairs * (self.depth + self.width))

        self.q, self.q_turned = (
            self.tile(self.queries, self.depth),
            self.tile(self.depth, self.queries),
        )
        self.k, self.v = self.tile(self.keys, self.depth), self.tile(self.keys, self.width)
        self.scores = self.tile(self.keys, self.queries)

    def tile(self, rows: int, columns: int) -> Tile:
        return Tile.new(self.b, self.attend.dtype, rows, columns, "tile")

    def operand(self, name: str, place: Place) -> Expr:
        return substitute(self.attend.operands[list(OPERANDS).index(name)], place)

    def store(self, part: Part, place: Place) -> tuple[Store, Attend]:
        store = substitute(self.stores[part], place)
        return store, find(Attend, store)[0]

    def per_query(self, root: N, first: Size, lanes: Size) -> N:
        """A value or a store, for one vector of the block's queries."""
        return Strip.ragged(self.i, first + lanes - Lane(self.lanes), self.lanes).vectorize(root)

    def read_queries(self, place: Place, first: Size) -> None:
        self.q.read(self.operand("q", place) * self.attend.scale, self.i, first, self.d)
        self.q_turned.transpose(self.q.at)

    @contextmanager
    def key_blocks(self, place: Place, first: Size) -> Iterator[tuple[Size, Size]]:
        """A loop that reads keys and finds their scores. Gives the first, and how many count."""
        seen = minimum(self.j.extent, first + self.queries) if self.attend.causal else self.j.extent
        with self.b.loop(0, ceil_div(seen, self.keys), "keys") as block:
            start = block * self.keys
            self.k.read(self.operand("k", place), self.j, start, self.d)
            self.scores.multiply(self.k.at, self.q_turned, self.d.extent)
            yield start, minimum(self.keys, seen - start)

    def score(self, place: Place, first: Size, start: Size, key: Size, lanes: Size) -> Expr:
        """One key's scores, biased and masked."""
        bias = self.operand("bias", place | {self.j: start + key})
        score = self.attend.biased(self.scores.at(key, lanes), self.per_query(bias, first, lanes))
        return (
            less(first + lanes, start + key).where(-math.inf, score)
            if self.attend.causal
            else score
        )

    # ---- Forward ----

    def forward(self) -> None:
        """Keeps each query's row_max score so far, and rescales its sums when the row_max rises."""
        b, scores = self.b, self.scores
        row_maxes, row_sums, rescale = (self.tile(1, self.queries) for _ in range(3))
        sums, output = self.tile(self.width, self.queries), self.tile(self.queries, self.width)
        blocks = Axis("queries", ceil_div(self.i.extent, self.queries))
        with parallel(b, [*self.nest.axes, self.g, blocks], self.tasks) as place:
            # The last queries see the most keys. Starting with them evens out the cores' work.
            first = (blocks.extent - 1 - place[blocks]) * self.queries
            self.read_queries(place, first)
            row_maxes.fill(-math.inf)
            row_sums.fill(0)
            sums.fill(0)
            with self.key_blocks(place, first) as (start, count):
                with scores.vectors() as lanes:
                    row_max = b.local(row_maxes.at(0, lanes), hint="row_max")
                    with b.loop(0, count, "key") as key:
                        score = b.local(self.score(place, first, start, key, lanes), hint="score")
                        scores.put(key, lanes, score)
                        # A NaN is passed over here, and reaches the row_sum by its own weight.
                        b.assign(row_max, (row_max < score).where(score, row_max))
                    shift = b.local(finite_max(row_max), hint="shift")
                    rescale.put(0, lanes, (row_maxes.at(0, lanes) - shift).apply(Op.EXP))
                    row_maxes.put(0, lanes, row_max)
                    row_sum = b.local(row_max.like(0), row_max.shape, "row_sum")
                    with b.loop(0, count, "key") as key:
                        weight = b.local((scores.at(key, lanes) - shift).apply(Op.EXP))
                        scores.put(key, lanes, weight)
                        b.assign(row_sum, row_sum + weight)
                    row_sums.put(0, lanes, row_sums.at(0, lanes).fma(rescale.at(0, lanes), row_sum))
                if Part.OUTPUT in self.stores:
                    self.v.read(self.operand("v", place), self.j, start, self.e)
                    sums.multiply(
                        self.v.turned, scores, count, lambda e, i: sums.at(e, i) * rescale.at(0, i)
                    )

            with row_sums.vectors() as lanes:  # A query that sees no key gives zeros.
                row_sums.put(0, lanes, self.attend.divisor(row_sums.at(0, lanes)))
                found = {
                    Part.ROW_MAX: finite_max(row_maxes.at(0, lanes)),
                    Part.ROW_SUM: row_sums.at(0, lanes),
                }
                for part in (part for part in found if part in self.stores):
                    store, result = self.store(part, place)
                    b.add(self.per_query(substitute(store, {result: found[part]}), first, lanes))
            if Part.OUTPUT in self.stores:
                output.transpose(lambda e, i: sums.at(e, i) / row_sums.at(0, i))
                output.write(*self.store(Part.OUTPUT, place), self.i, first, self.e)

    # ---- Backward ----

    def backward(self) -> None:
        """A task has all the queries of one key head, so it alone adds to that head's gradients."""
        b, all_keys = self.b, _padded(self.j, self.keys)
        dk, dv = self.tile(all_keys, self.depth), self.tile(all_keys, self.width)
        blocks = ceil_div(self.i.extent, self.queries)
        with parallel(b, self.nest.axes, self.tasks) as place:
            dk.fill(0)
            dv.fill(0)
            with b.loop(0, self.g.extent, "head") as head, b.loop(0, blocks, "queries") as block:
                self.backward_block(place | {self.g: head}, block * self.queries, dk, dv)
            for part, tile, columns in (Part.K_GRADIENT, dk, self.d), (Part.V_GRADIENT, dv, self.e):
                if part in self.stores:
                    tile.write(*self.store(part, place), self.j, 0, columns)

    def backward_block(self, place: Place, first: Size, dk: Tile, dv: Tile) -> None:
        """With weights p, a score's gradient is p * (upstream . v - delta)."""
        b, weights = self.b, self.scores
        upstream, turned = self.tile(self.queries, self.width), self.tile(self.width, self.queries)
        slopes, dq = self.tile(self.keys, self.queries), self.tile(self.depth, self.queries)
        queries = minimum(self.queries, self.i.extent - first)

        self.read_queries(place, first)
        upstream.read(self.operand("upstream", place), self.i, first, self.e)
        turned.transpose(upstream.at)
        dq.fill(0)
        with self.key_blocks(place, first) as (start, count):
            self.v.read(self.operand("v", place), self.j, start, self.e)
            slopes.multiply(self.v.at, turned, self.e.extent)
            with weights.vectors() as lanes:
                row_max, row_sum, delta = (
                    b.local(self.per_query(self.operand(name, place), first, lanes), hint=name)
                    for name in ("row_max", "row_sum", "delta")
                )
                share = b.local(1 / row_sum, hint="share")
                with b.loop(0, count, "key") as key:
                    score = self.score(place, first, start, key, lanes)
                    weight = b.local((score - row_max).apply(Op.EXP) * share, hint="weight")
                    weights.put(key, lanes, weight)
                    slopes.put(key, lanes, weight * (slopes.at(key, lanes) - delta))
                with b.loop(count, self.keys, "key") as key:
                    weights.put(key, lanes, row_max.like(0))
                    slopes.put(key, lanes, row_max.like(0))
            if Part.Q_GRADIENT in self.stores:
                dq.multiply(self.k.turned, slopes, count, dq.at)
            if Part.K_GRADIENT in self.stores:
                band = dk.band(start, self.keys)
                band.multiply(slopes.at, self.q, queries, band.at)
            if Part.V_GRADIENT in self.stores:
                band = dv.band(start, self.keys)
                band.multiply(weights.at, upstream, queries, band.at)
        if Part.Q_GRADIENT in self.stores:
            self.q.transpose(lambda d, i: dq.at(d, i) * self.attend.scale)
            self.q.write(*self.store(Part.Q_GRADIENT, place), self.i, first, self.d)
