"""A persistent, warp-specialised GEMM of 16-bit floats. Each warpgroup has 64 rows of the result.

# before
out[i, j] = epilogue(sum(a[i, k] * b[k, j] for k))
# after, for each of this task's tiles of the result
producer: for each step of 64 along k:
              wait(empty[slot]); bulk_load(tiles of a and b, to ring[slot], signals full[slot])
consumers: for each step:
               wait(full[slot]); sums += wgmma(ring[slot])
               wait for the previous wgmma; arrive(empty[its slot])
           out[tile] = epilogue(sums)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import Place
from weftgrad.codegen.nest import Anchor, Fold, Nest, coalesce, position, typical, volume
from weftgrad.codegen.templates.gpu.reduction import reduction_stages
from weftgrad.codegen.templates.gpu.warpgroups.epilogue import Epilogue
from weftgrad.codegen.templates.gpu.warpgroups.matrices import Matrix
from weftgrad.codegen.templates.gpu.warpgroups.pipeline import (
    ROWS,
    Cursor,
    PersistentBlock,
    Ring,
    Tile,
    room_for_tiles,
)
from weftgrad.ir.coordinates import unflatten
from weftgrad.ir.dtype import float32
from weftgrad.ir.expr import Op, const, less
from weftgrad.ir.index import Axis, Size, ceil_div, hint, known_factor, maximum, minimum, prod
from weftgrad.ir.kernel.asynchronous import LINE, AwaitProducts, GroupMultiply
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Store
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

BAND = 8  # Tiles go down so many rows before the next column, so that tasks share operands in L2.
FEWEST_SLOTS, MOST_SLOTS = 2, 8
SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


@dataclass(frozen=True)
class Schedule:
    """The tile of the result that is one unit of work, and how the sum is split (split-K)."""

    rows: int
    columns: int
    steps: Size  # Of the sum, in one unit of work. A longer sum is split.

    def counts(self, nest: Nest) -> list[Size]:
        """Of units: along the sum, the batch axes, the rows and the columns."""
        parts = 1 if self.steps == _steps(nest) else ceil_div(_steps(nest), self.steps)
        sides = (*[1] * (len(nest.axes) - 2), self.rows, self.columns)
        return [parts, *(ceil_div(x.extent, n) for x, n in zip(nest.axes, sides, strict=True))]

    def slots(self, target: Target) -> int:
        room = room_for_tiles(target, self.rows // ROWS)
        return min(room // ((self.rows + self.columns) * LINE), MOST_SLOTS)

    def cycles(self, nest: Nest, target: Target) -> float:
        """A step takes as long as its products, or as its tiles take to come from L2."""
        (parts, *others), area = map(hint, self.counts(nest)), self.rows * self.columns
        step = max(area / 32, 2.6 * (self.rows + self.columns))
        waves = -(-parts * math.prod(others) // target.cores)
        joining = 4000 + parts * typical(nest.axes) / (2 * target.cores) if parts > 1 else 0
        return waves * (hint(self.steps) * step + area / 16 + 500) + joining


def _steps(nest: Nest) -> Size:
    return ceil_div(volume(find(Fold, nest)[0].axes), LINE)


def warpgroup_candidates(
    nest: Nest, a: Matrix, b: Matrix, target: Target
) -> Iterator[list[Kernel]]:
    """The likeliest first. The nest's last axes are its rows and columns. No sum is empty."""
    steps = _steps(nest)
    lengths = dict.fromkeys([steps, *(ceil_div(max(hint(steps), 1), parts) for parts in SPLITS)])
    every = itertools.starmap(Schedule, itertools.product((128, 64), (256, 192, 128, 64), lengths))
    fitting = [schedule for schedule in every if schedule.slots(target) >= FEWEST_SLOTS]
    for schedule in sorted(fitting, key=lambda schedule: schedule.cycles(nest, target)):
        yield _kernels(nest, a, b, schedule, target)


def _kernels(nest: Nest, a: Matrix, b: Matrix, schedule: Schedule, target: Target) -> list[Kernel]:
    (fold,), part = find(Fold, nest), Axis("part", schedule.counts(nest)[0])
    if part.extent == 1:
        return [_product(nest, part, a, b, schedule, target)]
    axes = (part, *nest.axes)
    partial = Load(Buffer("sums", float32, volume(axes)), position(axes))
    first = nest.replace(stores=(Store(partial.buffer, partial.offset, fold),))
    joined = substitute(nest.stores, {fold: Fold(Op.ADD, (part,), partial)})
    second = coalesce(Nest(Anchor.MAP, nest.axes, (), joined))
    return [_product(first, part, a, b, schedule, target), *reduction_stages(second, target)]


def _in_bands(number: Size, down: Size, across: Size) -> tuple[Size, Size]:
    """Tile rasterisation: the row and column of a tile, going down a band and then across."""
    first, within = number // (BAND * across) * BAND, number % (BAND * across)
    height = BAND if known_factor(down) % BAND == 0 else minimum(BAND, down - first)
    return minimum(first + within % height, down - 1), minimum(within // height, across - 1)


def _product(
    nest: Nest, part: Axis, left: Matrix, right: Matrix, schedule: Schedule, target: Target
) -> Kernel:
    b, (*batch, row, column), (fold,) = Builder(nest.name, target), nest.axes, find(Fold, nest)
    (depth,), (*outer, down, across) = fold.axes, schedule.counts(nest)
    cta = PersistentBlock(b, schedule.rows // ROWS, prod(outer) * down * across)
    tiles = [
        Tile(matrix, LINE, side) if matrix.slow is depth else Tile(matrix, side, LINE)
        for matrix, side in ((left, schedule.rows), (right, schedule.columns))
    ]
    ring = Ring(b, left.map.buffer.dtype, schedule.slots(target), *tiles)

    def locate(unit: Size) -> tuple[Place, Size]:
        """The corner of a unit of work, and its steps."""
        chosen = unflatten(unit // (down * across) % prod(outer), outer)
        top, side = _in_bands(unit % (down * across), down, across)
        place = dict(zip((part, *batch), chosen, strict=True))
        place |= {row: top * schedule.rows, column: side * schedule.columns}
        steps = minimum(schedule.steps, _steps(nest) - place[part] * schedule.steps)
        # This changes no value. Past a loop that may be empty, NVRTC copies the sums in flight.
        return place, maximum(steps, 1)

    with cta.roles(ring):
        with cta.consumers():
            cursor, epilogue = Cursor(ring), Epilogue(cta)
            sums = b.local(const(0, float32), (schedule.columns // 2,), "sums")
            with cta.each_unit() as unit:
                place, steps = locate(unit)
                with b.loop(0, steps, "step") as step:
                    cursor.wait()
                    operands = cursor.operand(0, depth, cta.group), cursor.operand(1, depth)
                    b.add(GroupMultiply(sums, *operands, LINE, less(0, step)))
                    b.add(AwaitProducts(1, ()))  # One stays in flight, so the cores never idle.
                    with b.if_(less(0, step)):
                        cursor.release(back=1)
                    cursor.advance()
                b.add(AwaitProducts(0, (sums,)))
                cursor.release(back=1)
                epilogue.store(nest.stores, fold, sums, row, column, place)
            epilogue.finish()
        with cta.producer():
            cursor = Cursor(ring)
            with cta.each_unit() as unit:
                place, steps = locate(unit)
                with b.loop(0, steps, "step") as step:
                    cursor.fill(place | {depth: (place[part] * schedule.steps + step) * LINE})
    return b.finish()
