"""Attention for a few queries, as in a decoder's step: flash-decoding (Dao and others, 2023).

    # before
    out = softmax(q @ k.T * scale + bias) @ v
    # after: a task has one key head, with all its queries, and one chunk of the keys
    scores = q @ k[chunk].T * scale + bias
    weights = exp(scores - max(scores))
    parts[chunk] = weights @ v[chunk], max(scores), sum(weights)
    # and a second kernel rescales the chunks' parts to one maximum, and adds them up

Each key has a lane, since there are too few queries to fill a vector. Chunks give every core work
however few the heads are. They have a fixed length, so the result does not depend on the cores.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import (
    Place,
    Strip,
    finite_max,
    horizontal_reduce,
    parallel,
    strips,
    task_count,
)
from weftgrad.codegen.math import softmax_weight
from weftgrad.codegen.nest import (
    Attend,
    Nest,
    is_contiguous,
    main_load,
    merged,
    points,
    position,
    volume,
)
from weftgrad.codegen.templates.cpu.tiles import Tile
from weftgrad.ir.attention import FEWEST_FUSED_QUERIES, OPERANDS, Part
from weftgrad.ir.expr import Expr, Op, const, less
from weftgrad.ir.index import Axis, Lane, Lookup, Size, ceil_div, minimum
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Prefetch, Space
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

BLOCK, CHUNK = 32, 256  # Keys that are transposed at once, and that a task has.
MOST_ROWS = 64  # The queries of all heads that share a key head.


def decoding(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    attend, rows = find(Attend, nest)[0], nest.inner[:2]
    is_few = points(rows[1:]) < FEWEST_FUSED_QUERIES and volume(rows) in range(1, MOST_ROWS + 1)
    if is_few and len(attend.operands) < len(OPERANDS) and not attend.causal:
        kernels = _Decoding(nest, target)
        yield [kernels.chunks(), kernels.total()]


class _Decoding:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target, (g, i, self.j, self.d, self.e) = nest, target, nest.inner
        self.row, by_row = merged((g, i))
        self.stores = substitute(nest.stores, by_row)
        self.attend = find(Attend, *self.stores)[0]
        self.lanes = target.lanes(self.attend.dtype)
        self.depth, self.width = (x + -x % self.lanes for x in (points([self.d]), points([self.e])))
        self.chunk = Axis("chunk", ceil_div(self.j.extent, CHUNK))
        # A row has a query's weighted values, and then its maximum and its sum.
        size = volume((*nest.axes, self.chunk, self.row)) * (self.width + self.lanes)
        self.parts = Buffer("parts", self.attend.dtype, size, Space.GLOBAL)

    def parts_at(self, b: Builder, place: Place) -> Tile:
        first = substitute(position((*self.nest.axes, self.chunk)), place) * self.row.extent
        return Tile(b, self.parts, self.row.extent, self.width + self.lanes, first)

    def key(self, b: Builder, k: Expr, v: Expr, start: Size, j: Size, lanes: Size) -> Expr:
        """A vector of one key. A transpose jumps about, so what comes next is prefetched."""
        first = lanes - Lane(self.lanes)
        for x, key, along in (k, start + j + BLOCK, self.d), (v, start + j, self.e):
            if (load := main_load(x)) and is_contiguous(load, along) and not find(Lookup, load):
                b.add(Prefetch(load.buffer, substitute(load.offset, {self.j: key, along: first})))
        one = substitute(k, {self.j: minimum(start + j, self.j.extent - 1)})
        return Strip.at_lanes(self.d, lanes).vectorize(one)

    def chunks(self) -> Kernel:
        b, rows = (
            Builder(self.nest.name.replace("attention", "decoding"), self.target),
            points([self.row]),
        )

        def tile(height: int, columns: int) -> Tile:
            return Tile.new(b, self.attend.dtype, height, columns, "tile")

        queries, keys, values = (
            tile(rows, self.depth),
            tile(self.depth, BLOCK),
            tile(BLOCK, self.width),
        )
        scores, sums = tile(CHUNK // BLOCK * rows, BLOCK), tile(rows, self.width)
        work = volume((*self.nest.axes, self.j)) * (rows + 4) * (self.depth + self.width)
        with parallel(b, [*self.nest.axes, self.chunk], task_count(self.target, work)) as place:
            q, k, v, bias = substitute(self.attend.operands, place)
            first, parts = place[self.chunk] * CHUNK, self.parts_at(b, place)
            count = minimum(CHUNK, self.j.extent - first)

            @contextmanager
            def blocks() -> Iterator[tuple[Size, Tile]]:
                """Gives the first key of each, and its scores."""
                with b.loop(0, ceil_div(count, BLOCK), "keys") as block:
                    yield first + block * BLOCK, scores.band(block * rows, rows)

            queries.read(q * self.attend.scale, self.row, 0, self.d)
            with blocks() as (start, own):
                keys.transpose(partial(self.key, b, k, v, start))
                own.multiply(queries.at, keys, self.d.extent)
            with b.loop(0, rows, "row") as row:
                shape = (math.gcd(BLOCK, 4 * self.lanes),)
                peaks = b.local(const(-math.inf, q.dtype), shape, "peaks")
                with blocks() as (start, own), own.vectors() as lanes:
                    strip = Strip.at_lanes(self.j, start + lanes)
                    extra = strip.vectorize(substitute(bias, {self.row: row}))
                    score = self.attend.biased(own.at(row, lanes), extra)
                    score = b.local(less(strip.at, self.j.extent).where(score, -math.inf), shape)
                    own.put(row, lanes, score)
                    b.assign(peaks, (peaks < score).where(score, peaks))
                row_max, total = (
                    b.local(horizontal_reduce(Op.MAX, peaks)),
                    b.local(q.like(0), shape),
                )
                with blocks() as (_, own), own.vectors() as lanes:
                    weight = b.local(softmax_weight(own.at(row, lanes) - finite_max(row_max)))
                    own.put(row, lanes, weight)
                    b.assign(total, total + weight)
                parts.put(row, self.width, row_max)
                parts.put(row, self.width + 1, horizontal_reduce(Op.ADD, total))
            sums.fill(0)
            with blocks() as (start, own):
                values.read(v, self.j, start, self.e)
                sums.multiply(own.at, values, minimum(BLOCK, self.j.extent - start), sums.at)
            with b.loop(0, rows, "row") as row, sums.vectors() as lanes:
                parts.put(row, lanes, sums.at(row, lanes))
        return b.finish()

    def total(self) -> Kernel:
        b, axes = Builder(f"join_{self.nest.name}", self.target), (*self.nest.axes, self.row)
        work = volume((*axes, self.chunk)) * self.width
        with parallel(b, axes, task_count(self.target, work)) as place:

            @contextmanager
            def chunks(column: Size = 0) -> Iterator[tuple[Load, Load, Load]]:
                with b.loop(0, self.chunk.extent, "chunk") as chunk:
                    parts, row = self.parts_at(b, place | {self.chunk: chunk}), place[self.row]
                    yield (
                        parts.at(row, column),
                        parts.at(row, self.width),
                        parts.at(row, self.width + 1),
                    )

            zero = const(0, self.attend.dtype)
            row_max, row_sum = b.local(zero.like(-math.inf)), b.local(zero)
            with chunks() as (_, own_max, _):
                b.assign(row_max, row_max.apply(Op.MAX, own_max))
            b.assign(row_max, finite_max(row_max))
            with chunks() as (_, own_max, own_sum):
                b.assign(row_sum, own_sum.fma(softmax_weight(own_max - row_max), row_sum))
            b.assign(row_sum, self.attend.divisor(row_sum))
            for store in substitute(self.stores, place):
                if (result := find(Attend, store)[0]).part is not Part.OUTPUT:
                    b.add(
                        substitute(
                            store, {result: row_max if result.part is Part.ROW_MAX else row_sum}
                        )
                    )
                    continue
                for strip in strips(b, self.e, self.lanes):
                    sums = b.local(zero, (self.lanes,), "sums")
                    with chunks(strip.at) as (own, own_max, _):
                        b.assign(sums, own.fma(softmax_weight(own_max - row_max), sums))
                    b.add(strip.vectorize(substitute(store, {result: sums / row_sum})))
        return b.finish()
