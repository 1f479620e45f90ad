"""Winograd's 3 x 3 convolution, F(2x2, 3x3) or F(4x4, 3x3), after Lavin and Gray (2016).

    # before
    out[y, x, o] = epilogue(sum(image[y + i, x + j, c] * w[o, c, i, j] for i, j, c))
    # after: an earlier kernel has made U[:, c, o] = G @ w[o, c] @ G.T
    for each of this task's tiles:
        V[:, tile, c] = B.T @ image[the tile's 4 x 4 pixels, c] @ B
    for each panel of output channels:
        for point in range(16):
            M[point] = V[point] @ U[point, :, panel]  # By the microkernel.
        for each tile:
            out[the tile's 2 x 2 pixels, panel] = epilogue(A.T @ M[:, tile] @ A)

A row of m results is a product of two polynomials, so it follows from their values at m + 2 points.
In two dimensions, a tile of 2 x 2 results then takes 16 multiplications for each pair of channels,
and not 36. The image and the weights are transformed to those values. The sum over channels is one
matrix product for each of the 16, and what comes out is transformed back.

A task does all three for its own tiles, so that the transformed image never leaves the cache.

The transforms subtract, so an infinity would come out as NaN, and they can overflow where the plain
sum does not. A result that is not finite is therefore computed again, directly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import (
    Place,
    hoist,
    horizontal_reduce,
    loops,
    parallel,
    store_all,
    strips,
    task_count,
    task_for_each,
)
from weftgrad.codegen.nest import Axes, Fold, Nest, is_contiguous, points, typical, volume
from weftgrad.codegen.templates.cpu.map import packed_copy
from weftgrad.codegen.templates.cpu.tiles import Tile
from weftgrad.codegen.templates.forms import Product, as_product
from weftgrad.ir.coordinates import flatten, unflatten
from weftgrad.ir.dtype import float32
from weftgrad.ir.expr import FALSE, TRUE, Expr, Op, const
from weftgrad.ir.index import Axis, Lane, Size, ceil_div, high, hint, low, minimum, prod, stride_of
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Local
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

TAPS = 3
WORTHWHILE = 0.85  # Of the direct method's cost, which is better known.
# By the side of a tile. One more point is at infinity. These keep the powers of the points near 1.
POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
Matrix = list[list[float]]


def winograd(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    """Accepts a 3 x 3 convolution of float32, if this should beat the direct method."""
    (fold,) = find(Fold, nest)
    if target.winograd and (p := as_product(nest, fold)) and (w := as_windows(p)):
        for schedule in ranked_schedules(p, w, target, nest.is_constant(p.b)):
            yield _Winograd(nest, fold, p, w, schedule, target).build()


@cache
def transforms(side: int) -> tuple[Matrix, Matrix, Matrix]:
    """Those of the image, of the weights and of the results, by Toom and Cook's construction."""
    at = [Fraction(point) for point in POINTS[side]]

    def with_roots(roots: Sequence[Fraction]) -> list[float]:
        terms = [Fraction(1)]
        for root in roots:
            pairs = zip([Fraction(0), *terms], [*terms, Fraction(0)], strict=True)
            terms = [up - root * same for up, same in pairs]
        return [*map(float, terms), 0.0][: len(at) + 1]

    others = [[q for q in at if q != p] for p in at]
    scales = [math.prod(p - q for q in rest) for p, rest in zip(at, others, strict=True)]
    image = [*map(with_roots, others), with_roots(at)]
    weights = [[float(p**k / s) for k in range(TAPS)] for p, s in zip(at, scales, strict=True)]
    results = [[*(float(p**k) for p in at), float(k == side - 1)] for k in range(side)]
    return image, [*weights, [0.0, 0.0, 1.0]], results


def _transformed(matrix: Matrix, square: Sequence[Sequence[Expr]]) -> list[Expr]:
    """matrix @ square @ matrix.T, row by row."""

    def dot(factors: Sequence[float], values: Sequence[Expr]) -> Expr:
        terms = sorted(
            ((f, x) for f, x in zip(factors, values, strict=True) if f), key=lambda t: t[0] != 1
        )
        total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
        for f, x in terms[1:]:
            total = total + x if f == 1 else total - x if f == -1 else x.fma(f, total)
        return total

    half = [[dot(row, column) for column in zip(*square, strict=True)] for row in matrix]
    return [dot(row, line) for line in half for row in matrix]


def _is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


@dataclass(frozen=True)
class Windows:
    """A Product whose `a` is an image, read at (y + down, x + across)."""

    images: Axes
    y: Axis
    x: Axis
    down: Axis
    across: Axis
    channel: Axis


def as_windows(p: Product) -> Windows | None:
    a = p.a
    if not isinstance(a, Load) or a.mask is not TRUE or a.dtype is not float32 or len(p.depth) != 3:
        return None
    if not isinstance(volume((*p.batch, *p.depth, p.column)), int):
        return None
    if any(stride_of(a.offset, axis) is None for axis in (*p.batch, *p.rows, *p.depth, p.column)):
        return None
    pairs = [
        (row, tap)
        for row, tap in itertools.product(p.rows, p.depth)
        if tap.extent == TAPS and stride_of(a.offset, row) == stride_of(a.offset, tap)
    ]
    if len(pairs) != 2 or len({*pairs[0], *pairs[1]}) != 4:
        return None
    (y, down), (x, across) = pairs
    (channel,) = (axis for axis in p.depth if axis not in (down, across))
    return Windows(
        tuple(axis for axis in p.rows if axis not in (y, x)), y, x, down, across, channel
    )


@dataclass(frozen=True)
class Schedule:
    """The size of the transform, and how tiles and output channels are cut into tasks."""

    side: int  # Of a tile of results: 2 or 4.
    tiles: int  # In one task.
    panels: int  # In one task.
    width: int  # The output channels in a panel.


def _tile_counts(w: Windows, side: int) -> list[Size]:
    return [*(axis.extent for axis in w.images), *(ceil_div(a.extent, side) for a in (w.y, w.x))]


def ranked_schedules(p: Product, w: Windows, target: Target, prepacked: bool) -> list[Schedule]:
    """The best first, or none if the direct method should beat them."""
    lanes, channels, batch = target.lanes(float32), points([w.channel]), points(p.batch)
    fills_four = target.vector_registers > 16 and points([p.column]) % (4 * lanes) == 0
    width = lanes * (4 if fills_four else 2)
    all_panels, vectors = ceil_div(points([p.column]), width), width // lanes
    direct = batch * typical(p.rows) * points(p.depth) * ceil_div(points([p.column]), lanes)

    def cost(s: Schedule, cores: int) -> float:
        """In multiply-adds of one vector, until the last core is done."""
        values, count = (s.side + 2) ** 2, math.prod(map(hint, _tile_counts(w, s.side)))
        tasks = batch * ceil_div(count, s.tiles) * ceil_div(all_panels, s.panels)
        is_cached = values * s.tiles * channels * 4 <= target.l2_bytes // 2
        image = s.tiles * ceil_div(channels, lanes) * values * (6 + s.side)
        products = vectors * values * ((s.tiles * (1 if is_cached else 1.1) + 4) * channels)
        results = vectors * s.tiles * values * (8 + s.side)
        task = image + s.panels * (products + results) + 1000
        weights = 0 if prepacked else batch * all_panels * width * channels * (TAPS**2 * 2 + values)
        return task * (ceil_div(tasks, cores) + 0.25 * (cores > 1)) + weights / cores

    def ranked(sides: Sequence[int], cores: int) -> list[Schedule]:
        shares = dict.fromkeys(ceil_div(all_panels, parts) for parts in range(1, 2 * cores + 1))
        options = itertools.product(sides, (6, 10, 12, 16, 18, 24, 25, 30, 36, 48, 60), shares)
        return sorted((Schedule(*x, width) for x in options), key=lambda s: cost(s, cores))

    # Each method rounds in its own way, so the choice goes by the work, and not by the cores.
    best = ranked([side for side in POINTS if side <= target.winograd], 1)[0]
    return ranked([best.side], target.cores) if cost(best, 1) < WORTHWHILE * direct else []


class _Winograd:
    """Writes the kernels for one Schedule: the weights' transform, a copy, and the convolution."""

    def __init__(
        self, nest: Nest, fold: Fold, p: Product, w: Windows, s: Schedule, target: Target
    ) -> None:
        self.nest, self.fold, self.p, self.w, self.s, self.target = nest, fold, p, w, s, target
        self.lanes, self.span = target.lanes(float32), s.side + 2
        self.values, self.channels = self.span**2, points([w.channel])
        self.counts = _tile_counts(w, s.side)
        self.panel = Axis("panel", ceil_div(points([p.column]), s.width))
        self.kernels: list[Kernel] = []

    def weights_row(self, place: Place, panel: Size, value: Size) -> Size:
        """Where the transformed weights start for one of the matrix products."""
        at = [*(place[axis] for axis in self.p.batch), panel, value]
        return (
            flatten(at, [*(a.extent for a in self.p.batch), self.panel.extent, self.values])
            * self.channels
        )

    def weight(self, place: Place, panel: Size, lanes: Size) -> Expr:
        """Columns past the end repeat the last, and are never stored."""
        column = minimum(panel * self.s.width + lanes, self.p.column.extent - 1)
        return substitute(self.p.b, place | {self.p.column: column})

    def transform_weights(self) -> Buffer:
        p, w, s, b = self.p, self.w, self.s, Builder(f"weights_{self.nest.name}", self.target)
        size = points((*p.batch, self.panel, w.channel)) * self.values * s.width
        packed, vector = Buffer("weights", float32, size), Axis("vector", s.width // self.lanes)
        with parallel(
            b, [*p.batch, self.panel, w.channel, vector], task_count(self.target, 4 * size)
        ) as at:
            within = at[vector] * self.lanes
            weight = self.weight(at, at[self.panel], within + Lane(self.lanes))
            taps = [
                [
                    b.local(substitute(weight, {w.down: i, w.across: j}), (self.lanes,))
                    for j in range(TAPS)
                ]
                for i in range(TAPS)
            ]
            for i, value in enumerate(_transformed(transforms(s.side)[1], taps)):
                row = self.weights_row(at, at[self.panel], i) + at[w.channel]
                b.store(packed, row * s.width + within + Lane(self.lanes), value)
        self.kernels.append(b.finish())
        return packed

    def image(self) -> tuple[Expr, Axis, Axis]:
        """The image with its channels last, copied if need be, and its row and column axes."""
        w = self.w
        rows, columns = (
            Axis(name, a.extent + TAPS - 1) for name, a in (("rows", w.y), ("columns", w.x))
        )
        image = substitute(self.p.a, {w.y: rows, w.x: columns, w.down: 0, w.across: 0})
        assert isinstance(image, Load)
        if not is_contiguous(image, w.channel):
            axes = (*self.p.batch, *w.images, rows, columns, w.channel)
            kernel, image = packed_copy("image", axes, image, self.target)
            self.kernels.append(kernel.replace(name=f"image_{self.nest.name}"))
        return image, rows, columns

    def build(self) -> list[Kernel]:
        p, s, count = self.p, self.s, prod(self.counts)
        weights, image = self.transform_weights(), self.image()
        self.b = b = Builder(self.nest.name.replace("contract", "winograd"), self.target)
        # A little wider than needed, so that rows do not compete for a few sets of the cache.
        pitch = ceil_div(self.channels, 16) * 16 + 16
        inputs = Tile.new(b, float32, self.values * s.tiles, pitch, "inputs")
        sums = Tile.new(b, float32, self.values * s.tiles, s.width, "sums")
        results = Tile.new(b, float32, s.side**2, s.width, "results")
        bands = Axis("band", ceil_div(count, s.tiles))
        groups = Axis("group", ceil_div(high(self.panel.extent), s.panels))
        task_axes = (*p.batch, groups, bands)
        task = task_for_each(b, task_axes)
        first = task[bands] * s.tiles
        with b.loop(0, s.tiles, "tile") as tile:  # Past the end, the last one is repeated.
            self.transform_image(*image, task, minimum(first + tile, count - 1), inputs, tile)
        start = task[groups] * s.panels
        with b.loop(start, minimum(start + s.panels, self.panel.extent), "panel") as panel:
            with b.loop(0, self.values, "value") as value:
                by = Tile(b, weights, self.channels, s.width, self.weights_row(task, panel, value))
                own = inputs.band(value * s.tiles, s.tiles)
                sums.band(value * s.tiles, s.tiles).multiply(own.at, by, self.channels)
            has_taps = b.local(FALSE, hint="has_taps")
            with b.loop(0, minimum(s.tiles, count - first), "tile") as tile:
                total = self.transform_results(sums, tile, results)
                with b.if_(~_is_finite(total), rare=True):
                    self.redo_directly(*image, task, first + tile, panel, results, has_taps)
                self.finish_tile(task, first + tile, panel, results)
        return [*self.kernels, b.finish()]

    def locate(self, task: Place, number: Size) -> tuple[Place, Size, Size]:
        """Which image a tile is in, and its corner."""
        *images, y, x = unflatten(number, self.counts)
        return (
            task | dict(zip(self.w.images, images, strict=True)),
            y * self.s.side,
            x * self.s.side,
        )

    def transform_image(
        self,
        image: Expr,
        rows: Axis,
        columns: Axis,
        task: Place,
        number: Size,
        inputs: Tile,
        tile: Size,
    ) -> None:
        place, top, left = self.locate(task, number)
        image, side = substitute(image, place), self.s.side

        def clamped(axis: Axis, start: Size, i: int) -> Size:
            """What lies beyond the image only goes into results that are not stored."""
            is_safe = i < TAPS + low((axis.extent - TAPS) % side)
            return start + i if is_safe else minimum(start + i, axis.extent - 1)

        corners = [
            [
                {rows: clamped(rows, top, i), columns: clamped(columns, left, j)}
                for j in range(self.span)
            ]
            for i in range(self.span)
        ]
        for strip in strips(self.b, self.w.channel, self.lanes):
            square = [[strip.vectorize(substitute(image, at)) for at in line] for line in corners]
            for i, value in enumerate(_transformed(transforms(side)[0], square)):
                inputs.put(i * self.s.tiles + tile, strip.at, value)

    def transform_results(self, sums: Tile, tile: Size, results: Tile) -> Expr:
        """Gives the sum of all of them, which is finite only if each is."""
        b, s, span = self.b, self.s, self.span
        total = b.local(const(0, float32), (self.lanes,), "total")
        with results.vectors(1) as lanes:
            square = [
                [sums.at((i * span + j) * s.tiles + tile, lanes) for j in range(span)]
                for i in range(span)
            ]
            values = [b.local(x) for x in _transformed(transforms(s.side)[2], square)]
            for n, value in enumerate(values):
                results.put(n, lanes, value)
            b.assign(total, total + sum(values[1:], values[0]))
        return horizontal_reduce(Op.ADD, total)

    def redo_directly(
        self,
        image: Expr,
        rows: Axis,
        columns: Axis,
        task: Place,
        number: Size,
        panel: Size,
        results: Tile,
        has_taps: Local,
    ) -> None:
        """The first such tile packs the panel's plain weights, for itself and any others."""
        b, w, s = self.b, self.w, self.s
        taps = Tile.new(b, float32, TAPS**2 * self.channels, s.width, "taps")
        direct = Tile.new(b, float32, s.side**2, s.width, "direct")

        def weights_at(tap: Place) -> Tile:
            return taps.band((tap[w.down] * TAPS + tap[w.across]) * self.channels, self.channels)

        with b.if_(~has_taps):
            b.assign(has_taps, TRUE)
            with loops(b, (w.down, w.across, w.channel), task) as at, taps.vectors(1) as lanes:
                weights_at(at).put(at[w.channel], lanes, self.weight(at, panel, lanes))
        place, top, left = self.locate(task, number)
        direct.fill(0)
        with loops(b, (w.down, w.across)) as tap:

            def pixel(n: Size, channel: Size) -> Expr:
                y = minimum(top + n // s.side + tap[w.down], rows.extent - 1)
                x = minimum(left + n % s.side + tap[w.across], columns.extent - 1)
                return substitute(image, place | {rows: y, columns: x, w.channel: channel})

            direct.multiply(pixel, weights_at(tap), self.channels, start=direct.at)
        with b.loop(0, s.side**2, "result") as n, results.vectors(1) as lanes:
            first = results.at(n, lanes)
            results.put(n, lanes, _is_finite(first).where(first, direct.at(n, lanes)))

    def finish_tile(self, task: Place, number: Size, panel: Size, results: Tile) -> None:
        b, s, w = self.b, self.s, self.w
        place, top, left = self.locate(task, number)
        with (
            b.loop(0, minimum(s.side, w.y.extent - top), "y") as i,
            b.loop(0, minimum(s.side, w.x.extent - left), "x") as j,
        ):
            total = results.at(i * s.side + j, self.p.column - panel * s.width)
            stores = substitute(self.nest.stores, {self.fold: total})
            stores = hoist(b, substitute(stores, place | {w.y: top + i, w.x: left + j}))
            for strip in strips(b, self.p.column, s.width, panel, panel + 1):
                store_all(b, strip.vectorize(stores))
