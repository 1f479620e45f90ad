"""Paged attention (Kwon and others, 2023): each token reads its own keys through a block table.

    # before
    out[t] = softmax(q[t] @ keys[table[t]][: lengths[t]].T * scale) @ values[table[t]]
    # after: a task has one key head, a few tokens, and one split of the keys
    for each chunk of this split:  # It stays in cache for the tokens that share it.
        for each token that sees any of the chunk:
            scores = q[t] @ keys[its pages].T
            parts[t, split] = online softmax of parts[t, split], scores and values[its pages]
    # and a second kernel rescales each token's parts to one maximum, and adds them up

A token's arithmetic depends only on its length: chunks and splits are cut at fixed positions, and
a register tile holds the heads of one token. So it gives the same bits in any batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import (
    Place,
    finite_max,
    guarded,
    horizontal_reduce,
    parallel,
    strips,
    task_count,
    task_for_each,
)
from weftgrad.codegen.math import softmax_weight
from weftgrad.codegen.nest import AttendPaged, Nest, points, position, volume
from weftgrad.codegen.templates.cpu.microkernel import Microkernel
from weftgrad.codegen.templates.cpu.tiles import Tile
from weftgrad.ir.attention import PAGE_SIZE
from weftgrad.ir.dtype import int32
from weftgrad.ir.expr import Expr, Op, const, less
from weftgrad.ir.index import Axis, Lookup, Size, Var, ceil_div, maximum, minimum
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Space
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

CHUNK = 64  # Keys whose scores are held at once.
# Stretches of keys are dealt out to the splits in turn, so one long sequence fills many cores.
STRETCH, MOST_SPLITS = 256, 8
MOST_TOKENS = 32  # In a task.


def paged(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    kernels = _Paged(nest, target)
    yield [kernels.splits(), kernels.total()]


def _microkernel(rows: int, columns: int, lanes: int, target: Target) -> Microkernel:
    """The largest that divides the matrix. Only its shorter side need wait in registers."""
    options = [
        Microkernel(height, vectors, lanes)
        for height in range(1, rows + 1)
        for vectors in range(1, columns // lanes + 1)
        if rows % height == 0 and columns % (vectors * lanes) == 0
        if height * vectors + min(height, vectors) < target.vector_registers
    ]
    return max(options, key=lambda micro: (micro.height * micro.vectors, -micro.vectors))


class _Paged:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target, self.attend = nest, target, find(AttendPaged, nest)[0]
        (self.token, self.head), (self.g, self.d, _, _, entry) = nest.axes, nest.inner
        self.lanes = min(target.lanes(self.attend.dtype), PAGE_SIZE)
        self.rows, self.width = points([self.g]), points([self.d]) + -points([self.d]) % self.lanes
        self.split = Axis(
            "split", minimum(ceil_div(entry.extent * PAGE_SIZE, STRETCH), MOST_SPLITS)
        )
        # A row has a query's weighted values, and then its maximum and its sum.
        self.pitch = self.width + target.lanes(self.attend.dtype)
        size = volume((self.head, self.split, self.token, self.g)) * self.pitch
        self.parts = Buffer("parts", self.attend.dtype, size, Space.GLOBAL)

    def parts_at(self, b: Builder, place: Place) -> Tile:
        first = substitute(position((self.head, self.split, self.token)), place) * self.rows
        return Tile(b, self.parts, self.rows, self.pitch, first)

    def splits(self) -> Kernel:
        b, attend, tokens = Builder(self.nest.name, self.target), self.attend, self.token.extent
        share = minimum(ceil_div(tokens, 8), MOST_TOKENS)
        group = Axis("group", ceil_div(tokens, share))
        task = task_for_each(b, (self.split, self.head, group))
        first = task[group] * share
        queries = Tile.new(b, attend.dtype, MOST_TOKENS * self.rows, self.width, "queries")

        @contextmanager
        def each_token() -> Iterator[tuple[Place, Tile]]:
            with b.loop(0, minimum(share, tokens - first), "token") as n:
                place = task | {self.token: minimum(first + n, tokens - 1)}
                yield place, queries.band(n * self.rows, self.rows)

        longest = b.local(const(0, int32), hint="longest")
        with each_token() as (place, own):
            own.read(substitute(attend.q, place) * attend.scale, self.g, 0, self.d)
            (parts := self.parts_at(b, place)).fill(0)
            for row in range(self.rows):
                parts.put(row, self.width, const(-math.inf, attend.dtype))
            b.assign(longest, longest.apply(Op.MAX, substitute(attend.length, place)))
        rounds = ceil_div(Lookup(longest, attend.most_keys), STRETCH * MOST_SPLITS)
        stop = Var("stop", 0, attend.most_keys)
        with (
            b.loop(0, rounds, "round") as turn,
            b.loop(0, STRETCH // CHUNK, "chunk") as chunk,
            each_token() as (place, own),
            b.let(stop, attend.stop(place)),
        ):
            start = (turn * MOST_SPLITS + task[self.split]) * STRETCH + chunk * CHUNK
            seen = maximum(attend.start(stop) - start, 0), minimum(stop - start, CHUNK)
            with b.if_(less(*seen)):
                self.add_chunk(b, place, own, start, seen)
        return b.finish()

    def add_chunk(
        self, b: Builder, place: Place, queries: Tile, start: Size, seen: tuple[Size, Size]
    ) -> None:
        """Takes the keys from `start` on into a token's parts. `seen` is the range that counts."""
        attend, parts = self.attend, self.parts_at(b, place)
        pages = b.scratch(int32, CHUNK // PAGE_SIZE, "pages")
        for i in range(CHUNK // PAGE_SIZE):
            b.store(pages, i, attend.page_of(place, start + i * PAGE_SIZE))

        def cached(x: Expr, key: Size) -> Expr:
            return attend.on_page(x, place, Load(pages, key // PAGE_SIZE), key % PAGE_SIZE)

        scores = Tile.new(b, attend.dtype, self.rows, CHUNK, "scores")
        micro = _microkernel(self.rows, CHUNK, self.lanes, self.target)
        with b.loop(0, ceil_div(seen[1], micro.width), "panel") as panel:
            for top in range(0, self.rows, micro.height):
                left = panel * micro.width
                q, k = queries.at(top + micro.row, self.d), cached(attend.k, left + micro.column)
                sums = micro.multiply(b, q, k, (self.d,), (0, self.d.extent), {})
                for (i, j), total in sums.items():
                    scores.put(top + i, left + j, total)

        rescale = Tile.new(b, attend.dtype, self.rows, 1, "rescale")
        with b.loop(0, self.rows, "row") as row:
            rescale.put(row, 0, self.softmax(b, scores.band(row, 1), parts.band(row, 1), seen))

        micro, key = (
            _microkernel(self.rows, self.width, self.lanes, self.target),
            Axis("key", CHUNK),
        )
        with b.loop(0, self.width // micro.width, "panel") as panel:
            for top in range(0, self.rows, micro.height):
                left = panel * micro.width
                row, column = top + micro.row, left + micro.column
                v = guarded(cached(attend.v, key), {self.d: column}, less(column, self.d.extent))
                earlier = parts.at(row, column) * rescale.at(row, 0)
                sums = micro.multiply(b, scores.at(row, key), v, (key,), seen, {}, earlier)
                for (i, j), total in sums.items():
                    parts.put(top + i, left + j, total)

    def softmax(self, b: Builder, scores: Tile, part: Tile, seen: tuple[Size, Size]) -> Expr:
        """Turns a row of scores into weights. Gives the factor for what was summed before."""
        shape = (math.gcd(CHUNK, 4 * scores.lanes),)
        old_max, old_sum = part.at(0, self.width), part.at(0, self.width + 1)
        peaks = b.local(old_max, shape, "peaks")
        with scores.vectors() as keys:
            counts = less(seen[0] - 1, keys) & less(keys, seen[1])
            score = b.local(counts.where(self.attend.capped(scores.at(0, keys)), -math.inf), shape)
            scores.put(0, keys, score)
            # The maximum skips a NaN, which still reaches the sum as a NaN weight.
            b.assign(peaks, (peaks < score).where(score, peaks))
        new_max = b.local(horizontal_reduce(Op.MAX, peaks), hint="row_max")
        shift, total = b.local(finite_max(new_max)), b.local(old_max.like(0), shape, "row_sum")
        with scores.vectors() as keys:
            scores.put(0, keys, weight := b.local(softmax_weight(scores.at(0, keys) - shift)))
            b.assign(total, total + weight)
        rescale = b.local(softmax_weight(old_max - shift), hint="rescale")
        part.put(0, self.width + 1, old_sum.fma(rescale, horizontal_reduce(Op.ADD, total)))
        part.put(0, self.width, new_max)
        return rescale

    def total(self) -> Kernel:
        """A split that saw no key adds exact zeros, so it makes no difference how many there are."""
        b, axes = Builder(f"join_{self.nest.name}", self.target), (*self.nest.axes, self.g)
        zero, (store,) = const(0, self.attend.dtype), self.nest.stores
        weights = b.scratch(zero.dtype, MOST_SPLITS, "weights")
        work = volume((*axes, self.split)) * self.width
        with parallel(b, axes, task_count(self.target, work)) as place:

            @contextmanager
            def splits(column: Size) -> Iterator[tuple[Size, Load]]:
                with b.loop(0, self.split.extent, "split") as split:
                    parts = self.parts_at(b, place | {self.split: split})
                    yield split, parts.at(place[self.g], column)

            row_max, row_sum = b.local(zero.like(-math.inf)), b.local(zero)
            with splits(self.width) as (_, own_max):
                b.assign(row_max, row_max.apply(Op.MAX, own_max))
            with splits(self.width) as (split, own_max):
                b.store(weights, split, softmax_weight(own_max - finite_max(row_max)))
            with splits(self.width + 1) as (split, own_sum):
                b.assign(row_sum, own_sum.fma(Load(weights, split), row_sum))
            b.assign(row_sum, row_sum.eq(0).where(1, row_sum))
            for strip in strips(b, self.d, self.lanes):
                sums = b.local(zero, (self.lanes,), "sums")
                with splits(strip.at) as (split, own):
                    b.assign(sums, own.fma(Load(weights, split), sums))
                done = substitute(store, {self.attend: sums / row_sum})
                b.add(strip.vectorize(substitute(done, place)))
        return b.finish()
