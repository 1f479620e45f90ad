"""A task's matrix product: operands pass through shared memory, and the sums stay in registers.

Each thread holds some cells of the result, a short vector each. A matrix instruction's layout says
which; without one they are runs of four columns. Nothing else tells the two apart.
With more than two stages, operands that lie in memory as they are come by asynchronous copies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import combine
from weftgrad.codegen.templates.gpu.threads import (
    BLOCK,
    is_dense_along,
    lanes_along,
    masked_at,
    run_of,
)
from weftgrad.ir.dtype import DType, widened
from weftgrad.ir.expr import Cast, Expr, Op, Where, all_of, common_shape, const, is_const, less
from weftgrad.ir.index import Axis, Lane, Size, known_factor
from weftgrad.ir.kernel.asynchronous import AsyncCopy, AwaitCopies, LoadMatrices
from weftgrad.ir.kernel.matrix import Fragment
from weftgrad.ir.kernel.statements import Buffer, Load, Local, MatrixMultiply, Shuffle
from weftgrad.ir.target import Target

Element = Callable[[Size, Size], Expr]  # By row or column, and then depth.


def narrowed(values: Sequence[Expr], target: Target) -> list[Expr]:
    """Without the casts that widen them, if a matrix instruction takes them as they were."""
    narrow = [x.x if isinstance(x, Cast) else x for x in values]
    dtypes = {x.dtype for x in narrow}
    fits = len(dtypes) == 1 and widened(narrow[0].dtype) is values[0].dtype
    return narrow if fits and target.instruction_for(narrow[0].dtype) else list(values)


@dataclass(frozen=True)
class Operand:
    """A part of `value`: from `start` along `axis`, for as long as the result's side is."""

    value: Expr
    axis: Axis
    start: Size


@dataclass(frozen=True)
class Cell:
    """One thread's short vector of accumulators, and where they lie in the result."""

    sums: Local
    row: Size  # Within the result, for each of the sums.
    column: Size


class ThreadBlock:
    """The threads of a task (a CTA), and the shared memory that stages their operands.

    It has `stages` copies of each operand's tile: two for double buffering, more for a pipeline.
    """

    def __init__(
        self, b: Builder, dtype: DType, rows: int, columns: int, widest: int, stages: int
    ) -> None:
        """Sized for results of `rows` by `columns`, and with room for some as wide as `widest`."""
        self.b, self.dtype, self.stages = b, dtype, stages
        self.instruction = b.target.instruction_for(dtype)
        self.size = min(BLOCK, rows * columns // 16)
        self.thread = b.thread(self.size)
        self.deep = 32 if dtype.itemsize == 2 else 16  # Of the sum, in one step.
        self.padding = 16 // dtype.itemsize  # Avoids bank conflicts, and keeps lines aligned.
        self.rooms = [n * self.deep + max(n, self.deep) * self.padding for n in (rows, widest)]
        self.buffers = [b.scratch(dtype, stages * room, "stage") for room in self.rooms]


class _Loader:
    """Moves an operand to shared memory, step by step, along whichever axis is dense in memory."""

    def __init__(
        self, cta: ThreadBlock, side: int, operand: Operand, size: int, depth: Axis
    ) -> None:
        self.cta, self.operand, self.depth = cta, operand, depth
        self.buffer: Buffer = cta.buffers[side]
        self.room = cta.rooms[side]
        value, axis = operand.value, operand.axis
        self.is_transposed = is_dense_along(value, axis) and not is_dense_along(value, depth)
        self.line = size if self.is_transposed else cta.deep
        share = size * cta.deep // cta.size
        self.lanes = min(
            share, lanes_along(value, axis if self.is_transposed else depth, cta.b.target)
        )
        firsts = [(i * cta.size + cta.thread) * self.lanes for i in range(share // self.lanes)]
        self.positions = [(first // self.line, first % self.line) for first in firsts]

    def fetch(self, k: Size) -> list[Expr]:
        """This thread's part of the step that starts at `k`, with zeros outside the operand."""
        sides = [(self.operand.axis, self.operand.start), (self.depth, k)]
        (slow, slow_start), (fast, fast_start) = sides[::-1] if self.is_transposed else sides
        values = []
        for line, within in self.positions:
            value, inside = self.operand.value, []
            for axis, start, lanes in (
                (slow, slow_start + line, 1),
                (fast, fast_start + within, self.lanes),
            ):
                at, fits = run_of(axis, start, lanes)
                value = masked_at(value, axis, at, fits)
                inside.append(fits)
            values.append(all_of(*inside).where(value, 0))
        return values

    def offset(self, stage: Size, line: Size, within: Size) -> Size:
        return stage * self.room + line * (self.line + self.cta.padding) + within

    def commit(self, stage: Size, values: Sequence[Expr]) -> None:
        lanes = Lane(self.lanes) if self.lanes > 1 else 0
        for (line, within), value in zip(self.positions, values, strict=True):
            self.cta.b.store(self.buffer, self.offset(stage, line, within + lanes), value)

    def copies(self, stage: Size, k: Size) -> list[AsyncCopy] | None:
        """None unless each of this thread's runs is one aligned load, or all zeros."""
        copies, lanes = [], Lane(self.lanes)
        for spot, value in zip(self.positions, self.fetch(k), strict=True):
            masks = []
            while isinstance(value, Where) and is_const(value.no, 0):
                masks.append(value.condition)
                value = value.yes
            if not isinstance(value, Load) or self.lanes * value.dtype.itemsize != 16:
                return None
            start, mask = value.offset - lanes, all_of(*masks, value.mask)
            if common_shape(start, mask) or known_factor(start) % self.lanes:
                return None
            copies.append(
                AsyncCopy(self.buffer, self.offset(stage, *spot), value.buffer, start, mask)
            )
        return copies

    def matrices(self, stage: Size, i: Size, k: Size, of_rows: bool) -> Expr:
        """For mma.sync: 16 rows and 16 of the sum, or else 8 columns and 32."""
        number, line = self.cta.thread % 32 // 8, self.cta.thread % 8
        i, k = (i + number % 2 * 8, k + number // 2 * 8) if of_rows else (i, k + number * 8)
        offset = self.offset(stage, *((k + line, i) if self.is_transposed else (i + line, k)))
        return LoadMatrices(self.buffer, offset, self.is_transposed)

    def element(self, stage: Size) -> Element:
        return lambda i, k: Load(
            self.buffer, self.offset(stage, *((k, i) if self.is_transposed else (i, k)))
        )


class Accumulators:
    """A result of `rows` by `columns`, spread over a block's registers. It starts at zero."""

    def __init__(self, cta: ThreadBlock, rows: int, columns: int) -> None:
        self.cta, self.rows, self.columns = cta, rows, columns
        instruction = cta.instruction
        # A unit is a warp with its instruction, or one thread. They lie in a grid, which repeats.
        m, n, lanes = (
            (instruction.m, instruction.n, instruction.lanes) if instruction else (1, 4, 1)
        )
        units, unit, self.lane = cta.size // lanes, cta.thread // lanes, cta.thread % lanes
        options = [1 << bit for bit in range(units.bit_length())]
        across = min(
            (x for x in options if columns % (x * n) == 0 and rows % (units // x * m) == 0),
            key=lambda x: rows * x // units + columns // x,  # What each unit loads for a step.
        )
        self.band = units // across * m
        self.tops = [top + unit // across * m for top in range(0, rows, self.band)]
        self.lefts = [left + unit % across * n for left in range(0, columns, across * n)]
        fragment = instruction.c if instruction else Fragment(4, lambda _, e: (0, e))
        down, along = self.held(fragment)
        zero = const(0, widened(cta.dtype))
        self.bands = [
            [
                Cell(cta.b.local(zero, (fragment.elements,), "sum"), top + down, left + along)
                for left in self.lefts
            ]
            for top in self.tops
        ]
        self.cells = [cell for band in self.bands for cell in band]

    def held(self, fragment: Fragment) -> tuple[Size, Size]:
        return fragment.layout(self.lane, Lane(fragment.elements) if fragment.elements > 1 else 0)

    def add_product(
        self, a: Operand | Element, b: Operand, depth: Axis, start: Size, steps: Size
    ) -> None:
        """Adds a @ b over `steps` steps of `depth`. `a` may be in shared memory already.

        The next step's operands are on their way to registers while this one is multiplied.
        """
        cta, builder = self.cta, self.cta.b
        loaders = [_Loader(cta, 1, b, self.columns, depth)]
        if isinstance(a, Operand):
            loaders.append(_Loader(cta, 0, a, self.rows, depth))
        if cta.stages > 2:
            self.add_pipelined(loaders[1], loaders[0], start, steps)
            return
        fetched = [
            [builder.local(x, (s.lanes,) if s.lanes > 1 else (), "fetched") for x in s.fetch(start)]
            for s in loaders
        ]
        buffers = [loader.buffer for loader in loaders]
        with builder.loop(0, steps, "step") as step:
            stage = step % cta.stages
            for loader, values in zip(loaders, fetched, strict=True):
                loader.commit(stage, values)
            builder.barrier(*buffers)
            with builder.if_(less(step + 1, steps)):
                for loader, values in zip(loaders, fetched, strict=True):
                    for local, x in zip(
                        values, loader.fetch(start + (step + 1) * cta.deep), strict=True
                    ):
                        builder.assign(local, x)
            if isinstance(a, Operand):
                self.multiply(loaders[1].element(stage), loaders[0].element(stage))
            else:
                self.multiply(lambda i, k: a(i, step * cta.deep + k), loaders[0].element(stage))
            if cta.stages == 1:  # With two, the next step's barrier comes soon enough.
                builder.barrier(*buffers)
        if cta.stages > 1:
            builder.barrier(*buffers)

    def add_pipelined(self, a: _Loader, b: _Loader, start: Size, steps: Size) -> None:
        """Software pipelining: fetches all but one stage ahead, so the first trips only fetch."""
        cta, builder, buffers = self.cta, self.cta.b, (a.buffer, b.buffer)
        ahead = cta.stages - 1
        with builder.loop(0, steps + ahead, "step") as step:
            builder.add(AwaitCopies(ahead - 1, buffers))
            builder.barrier(*buffers)
            stage, k, goes_on = step % cta.stages, start + step * cta.deep, less(step, steps)
            fetched = {}
            for loader in (a, b):
                if copies := loader.copies(stage, k):
                    with builder.if_(goes_on):
                        for copy in copies:
                            builder.add(copy)
                else:  # Past the end these are zeros, for a stage that nobody reads.
                    shape = (loader.lanes,) if loader.lanes > 1 else ()
                    fetched[loader] = [builder.local(x, shape, "fetched") for x in loader.fetch(k)]
            with builder.if_(less(ahead - 1, step)):
                self.multiply_matrices(a, b, (step + 1) % cta.stages)
            for loader, values in fetched.items():
                loader.commit(stage, values)

    def multiply_matrices(self, a: _Loader, b: _Loader, stage: Size) -> None:
        builder = self.cta.b
        of_b = [builder.local(b.matrices(stage, left, 0, False)) for left in self.lefts]
        for half in range(2):
            for top, band in zip(self.tops, self.bands, strict=True):
                x = a.matrices(stage, top, 16 * half, True)
                for both, cell in zip(of_b, band, strict=True):
                    y = Shuffle(both, both, tuple(range(4 * half, 4 * half + 4)))
                    builder.assign(cell.sums, MatrixMultiply(x, y, cell.sums, 16, 8, 16, 32))

    def multiply(self, a: Element, b: Element) -> None:
        builder, instruction = self.cta.b, self.cta.instruction
        stride = instruction.k if instruction else 1
        with builder.loop(0, self.cta.deep // stride, "k") as k:
            row, a_depth = self.held(instruction.a) if instruction else (0, 0)
            b_depth, column = self.held(instruction.b) if instruction else (0, Lane(4))
            of_b = [b(left + column, k * stride + b_depth) for left in self.lefts]
            for top, band in zip(self.tops, self.bands, strict=True):
                x = a(top + row, k * stride + a_depth)
                for y, cell in zip(of_b, band, strict=True):
                    if instruction:
                        shape = instruction.m, instruction.n, instruction.k, instruction.lanes
                        builder.assign(cell.sums, MatrixMultiply(x, y, cell.sums, *shape))
                    else:
                        builder.assign(cell.sums, combine(Op.ADD, cell.sums, x * y))
