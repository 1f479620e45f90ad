"""FlashAttention (Dao and others, 2022), forward and backward: memory is linear in the length.

    # before
    out = softmax(q @ k.T * scale + bias) @ v
    # after, for each of this task's blocks of queries: an online softmax
    row_max, row_sum, sums = -inf, 0, 0
    for each block of keys:
        scores = k[block] @ (q * scale).T + bias
        new_max = max(row_max, scores); rescale = exp(row_max - new_max); row_max = new_max
        weights = exp(scores - row_max)
        row_sum = row_sum * rescale + sum(weights)
        sums = sums * rescale + v[block].T @ weights
    out[queries] = (sums / row_sum).T

Scores are stored transposed, keys by queries, so each query has a lane. The softmax then needs no
work across lanes, and keys and values are never transposed in memory. The backward pass recomputes
the weights from the saved `row_max` and `row_sum`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import Place, Strip, finite_max, parallel, task_count
from weftgrad.codegen.math import softmax_weight
from weftgrad.codegen.nest import Attend, Nest, is_contiguous, position, typical, volume
from weftgrad.codegen.templates.cpu.grouping import unwidened
from weftgrad.codegen.templates.cpu.tiles import Element, Tile
from weftgrad.ir.attention import OPERANDS, Part
from weftgrad.ir.dtype import bfloat16, bool_, widened
from weftgrad.ir.expr import TRUE, Expr, Op, less
from weftgrad.ir.index import Axis, Size, ceil_div, high, minimum, stride_of
from weftgrad.ir.kernel.statements import Kernel, Load, Space, Store
from weftgrad.ir.node import N, find, postorder, substitute
from weftgrad.ir.target import Target

BLOCK_SIZES = 16, 32, 48, 64


def attention(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    kernel = _Attention(nest, target)
    if kernel.is_backward:
        kernel.backward()
    else:
        kernel.forward()
    yield [kernel.b.finish()]


def _padded(axis: Axis, multiple: int) -> int:
    return high(ceil_div(axis.extent, multiple)) * multiple


def _block_sizes(queries: Axis, keys: Axis, target: Target) -> tuple[int, int]:
    """A last block of queries takes as long as a full one. That of keys stops at the last key."""
    best = 64 if target.vector_registers > 16 else 48  # It divides into the best register tiles.

    def cost(size: int) -> float:
        length = typical([queries])
        padding = -length % size if isinstance(queries.extent, int) else size / 8
        return (length + padding) * (1 + 3 / size) * (1 if best % size == 0 else 1.05)

    return min(BLOCK_SIZES, key=cost), min(best, _padded(keys, BLOCK_SIZES[0]))


class _Attention:
    """Writes one kernel. `ir/attention.py` names the axes g, i, j, d and e.

    A block has `queries` by `keys` scores. `depth` and `width` are d and e, padded to vectors.
    """

    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.b = nest, Builder(nest.name, target)
        self.attend = find(Attend, nest)[0]
        self.is_backward = len(self.attend.operands) == len(OPERANDS)
        self.stores = {find(Attend, store)[0].part: store for store in nest.stores}
        self.g, self.i, self.j, self.d, self.e = nest.inner
        self.queries, self.keys = _block_sizes(self.i, self.j, target)
        self.lanes = target.lanes(self.attend.dtype)
        self.depth, self.width = (_padded(axis, max(self.lanes, 4)) for axis in (self.d, self.e))
        # With operands of bfloat16, the weights are rounded to that too, as they are in torch.
        narrow = [unwidened(x) for x in self.attend.operands[:3]]
        is_narrow = all(x.dtype is bfloat16 for x in narrow)
        self.dot = next(iter(target.dots_for(*narrow[:2])), None) if is_narrow else None
        # It is applied to the queries, unless they would then be rounded.
        self.early_scale = 1 if self.dot else self.attend.scale
        self.late_scale = self.attend.scale if self.dot else 1
        pairs = volume((*nest.axes, self.g, self.i, self.j))
        self.tasks = task_count(target, pairs * (self.depth + self.width))

        self.q, self.q_transposed = (
            self.tile(self.queries, self.depth),
            self.tile(self.depth, self.queries),
        )
        self.k, self.v = self.tile(self.keys, self.depth), self.tile(self.keys, self.width)
        self.scores = self.tile(self.keys, self.queries)
        self.masks = {load: self.tile(self.keys, self.queries) for load in self.row_major_masks()}

    def row_major_masks(self) -> list[Load]:
        """The bias's loads that run along the keys. With a query to a lane, each would gather."""
        nodes = postorder(self.attend.operands[3:4], lambda x: () if type(x) is Load else x.inputs)
        return [
            x
            for x in nodes
            if isinstance(x, Load)
            and (x.dtype is bool_ or widened(x.dtype) is self.attend.dtype)
            and stride_of(x.offset, self.j) == 1
            and stride_of(x.offset, self.i) not in (0, 1)
        ]

    def transpose_mask(self, load: Load, place: Place, first: Size, start: Size) -> None:
        def row(query: Size, keys: Size) -> Expr:
            at = place | {self.i: minimum(first + query, self.i.extent - 1)}
            strip = Strip.at_lanes(self.j, start + keys)
            return strip.vectorize(substitute(load, at)).cast(self.attend.dtype)

        self.masks[load].transpose(row)

    def tile(self, rows: int, columns: int) -> Tile:
        return Tile.new(self.b, self.attend.dtype, rows, columns, "tile")

    def operand(self, name: str, place: Place) -> Expr:
        return substitute(self.attend.operands[list(OPERANDS).index(name)], place)

    def store(self, part: Part, place: Place) -> tuple[Store, Attend]:
        store = substitute(self.stores[part], place)
        return store, find(Attend, store)[0]

    def per_query(self, root: N, first: Size, lanes: Size) -> N:
        """A value or a store, for one vector of the block's queries."""
        return Strip.at_lanes(self.i, first + lanes).vectorize(root)

    def read_queries(self, place: Place, first: Size) -> None:
        self.q.read(self.operand("q", place) * self.early_scale, self.i, first, self.d)
        self.q_transposed.transpose(self.q.at)

    def block_of(self, name: str, tile: Tile, along: Axis, place: Place, start: Size) -> Element:
        """Keys or values from `start` on. Going forward, plain floats are read where they are."""
        x = self.operand(name, place)
        is_plain = isinstance(x, Load) and x.mask is TRUE and is_contiguous(x, along)
        if not is_plain or self.is_backward:
            tile.read(x, self.j, start, along)
            return tile.at

        def element(key: Size, feature: Size) -> Expr:
            """A product's sum stays in range. Its extra rows repeat the last, and are not used."""
            at = {self.j: start + key, along: feature}
            rows = self.j if name == "k" else along
            return substitute(x, at | {rows: minimum(at[rows], rows.extent - 1)})

        return element

    @contextmanager
    def key_blocks(self, place: Place, first: Size) -> Iterator[tuple[Size, Size]]:
        """A loop that packs keys and computes scores. Gives the first key, and how many count."""
        seen = minimum(self.j.extent, first + self.queries) if self.attend.causal else self.j.extent
        with self.b.loop(0, ceil_div(seen, self.keys), "keys") as block:
            start = block * self.keys
            count = minimum(self.keys, seen - start)
            k = self.block_of("k", self.k, self.d, place, start)
            self.scores.multiply(k, self.q_transposed, self.d.extent, dot=self.dot, rows=count)
            for load in self.masks:
                self.transpose_mask(load, place, first, start)
            yield start, count

    def score(self, place: Place, first: Size, start: Size, key: Size, lanes: Size) -> Expr:
        """One key's scores, biased and masked."""
        masks = {load: tile.at(key, lanes).cast(load.dtype) for load, tile in self.masks.items()}
        bias = substitute(substitute(self.attend.operands[3], masks), place | {self.j: start + key})
        product = self.scores.at(key, lanes) * self.late_scale
        score = self.attend.biased(product, self.per_query(bias, first, lanes))
        return (
            less(first + lanes, start + key).where(-math.inf, score)
            if self.attend.causal
            else score
        )

    # ---- Forward ----

    def forward(self) -> None:
        """Online softmax: each query's sums are rescaled whenever its running maximum rises."""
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
                        # The maximum skips a NaN, which still reaches the sum as a NaN weight.
                        b.assign(row_max, (row_max < score).where(score, row_max))
                    shift = b.local(finite_max(row_max), hint="shift")
                    rescale.put(0, lanes, (row_maxes.at(0, lanes) - shift).apply(Op.EXP))
                    row_maxes.put(0, lanes, row_max)
                    row_sum = b.local(row_max.like(0), row_max.shape, "row_sum")
                    with b.loop(0, count, "key") as key:
                        weight = b.local(softmax_weight(scores.at(key, lanes) - shift))
                        scores.put(key, lanes, weight)
                        b.assign(row_sum, row_sum + weight)
                    row_sums.put(0, lanes, row_sums.at(0, lanes).fma(rescale.at(0, lanes), row_sum))
                if Part.OUTPUT in self.stores:
                    v = self.block_of("v", self.v, self.e, place, start)
                    sums.multiply(
                        lambda e, key: v(key, e),
                        scores,
                        count,
                        lambda e, i: sums.at(e, i) * rescale.at(0, i),
                        self.dot,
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
        b, blocks = self.b, ceil_div(self.i.extent, self.queries)
        with parallel(b, self.nest.axes, self.tasks) as place:
            dk, dv = (self.for_all_keys(place, columns) for columns in (self.depth, self.width))
            dk.fill(0)
            dv.fill(0)
            with b.loop(0, self.g.extent, "head") as head, b.loop(0, blocks, "queries") as block:
                self.backward_block(place | {self.g: head}, block * self.queries, dk, dv)
            for part, tile, columns in (Part.K_GRADIENT, dk, self.d), (Part.V_GRADIENT, dv, self.e):
                if part in self.stores:
                    tile.write(*self.store(part, place), self.j, 0, columns)

    def for_all_keys(self, place: Place, columns: int) -> Tile:
        """A task's scratch has a fixed size, so a symbolic length takes part of a temporary."""
        if isinstance(rows := ceil_div(self.j.extent, self.keys) * self.keys, int):
            return self.tile(rows, columns)
        size, head = volume(self.nest.axes) * rows * columns, position(self.nest.axes)
        buffer = self.b.scratch(self.attend.dtype, size, "gradient", Space.GLOBAL)
        return Tile(self.b, buffer, rows, columns, substitute(head, place) * rows)

    def backward_block(self, place: Place, first: Size, dk: Tile, dv: Tile) -> None:
        """The scores' gradient is ds = weights * (upstream . v - delta)."""
        b, weights = self.b, self.scores
        upstream, upstream_transposed = (
            self.tile(self.queries, self.width),
            self.tile(self.width, self.queries),
        )
        ds, dq = self.tile(self.keys, self.queries), self.tile(self.depth, self.queries)
        queries = minimum(self.queries, self.i.extent - first)

        self.read_queries(place, first)
        upstream.read(self.operand("upstream", place), self.i, first, self.e)
        upstream_transposed.transpose(upstream.at)
        dq.fill(0)
        with self.key_blocks(place, first) as (start, count):
            self.v.read(self.operand("v", place), self.j, start, self.e)
            ds.multiply(self.v.at, upstream_transposed, self.e.extent, dot=self.dot)
            with weights.vectors() as lanes:
                row_max, row_sum, delta = (
                    b.local(self.per_query(self.operand(name, place), first, lanes), hint=name)
                    for name in ("row_max", "row_sum", "delta")
                )
                inverse_sum = b.local(1 / row_sum, hint="inverse_sum")
                with b.loop(0, count, "key") as key:
                    score = self.score(place, first, start, key, lanes)
                    weight = b.local(softmax_weight(score - row_max) * inverse_sum, hint="weight")
                    weights.put(key, lanes, weight)
                    ds.put(key, lanes, weight * (ds.at(key, lanes) - delta) * self.late_scale)
                with b.loop(count, self.keys, "key") as key:
                    weights.put(key, lanes, row_max.like(0))
                    ds.put(key, lanes, row_max.like(0))
            if Part.Q_GRADIENT in self.stores:
                dq.multiply(self.k.transposed, ds, count, dq.at, self.dot)
            if Part.K_GRADIENT in self.stores:
                band = dk.band(start, self.keys)
                band.multiply(ds.at, self.q, queries, band.at, self.dot)
            if Part.V_GRADIENT in self.stores:
                band = dv.band(start, self.keys)
                band.multiply(weights.at, upstream, queries, band.at, self.dot)
        if Part.Q_GRADIENT in self.stores:
            self.q.transpose(lambda d, i: dq.at(d, i) * self.early_scale)
            self.q.write(*self.store(Part.Q_GRADIENT, place), self.i, first, self.d)
