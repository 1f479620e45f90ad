"""The microkernel: the innermost loop of every matrix product, convolution and attention on a CPU.

It takes `a` as an expression of a row and the depth, and `b` of the depth and a column, and gives
a tile of their product in registers. Packing, blocking and the epilogue are its callers' work.

    # before: for a tile of 2 rows by 2 vectors of 8 lanes
    sum(a[row, k] * b[k, column] for k in depth)
    # after
    s00 = s01 = s10 = s11 = 0
    for k in depth:
        s00 = fma(a[0, k], b[k, 0:8], s00); s01 = fma(a[0, k], b[k, 8:16], s01)
        s10 = fma(a[1, k], b[k, 0:8], s10); s11 = fma(a[1, k], b[k, 8:16], s11)

Each step loads `vectors` of `b` and broadcasts `height` elements of `a`, and multiplies every pair.
So the larger and squarer the tile, the fewer loads there are for each multiply-add.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import Place, combine, loops
from weftgrad.codegen.nest import Axes
from weftgrad.ir.dtype import DType
from weftgrad.ir.expr import Expr, Op, const
from weftgrad.ir.index import Axis, Lane, Size
from weftgrad.ir.kernel.matrix import MatrixInstruction
from weftgrad.ir.kernel.statements import MatrixMultiply, Shuffle
from weftgrad.ir.node import substitute
from weftgrad.ir.target import Target

MOST_ROWS, MOST_VECTORS = 12, 4

Accumulators = dict[tuple[int, Size], Expr]  # A vector of sums, by its row and its lanes' columns.
_Loops = AbstractContextManager[Place]  # Entering it opens the loops over the depth.


@dataclass(frozen=True)
class Microkernel:
    """A register tile of `height` rows by `vectors` registers, each of `lanes` columns."""

    height: int
    vectors: int
    lanes: int
    instruction: MatrixInstruction | None = None  # It updates the whole tile, in place of FMAs.

    @classmethod
    def of_instruction(cls, instruction: MatrixInstruction) -> Microkernel:
        return cls(instruction.m, 1, instruction.n, instruction)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def row(self) -> Axis:
        return Axis("row", self.height)

    @property
    def column(self) -> Axis:
        return Axis("column", self.width)

    def multiply(
        self,
        builder: Builder,
        a: Expr,
        b: Expr,
        depth: Axes,
        steps: tuple[Size, Size],
        place: Place,
        initial: Expr | None = None,
    ) -> Accumulators:
        """Emits the loop for initial + a @ b, over the range `steps` of the first `depth` axis.

        The operands use `self.row`, `self.column`, `depth` and the axes that `place` fixes.
        """
        initial = const(0, a.dtype) if initial is None else substitute(initial, place)
        emit = self._outer_products if self.instruction else self._multiply_adds
        return emit(builder, a, b, initial, _depth_loops(builder, depth, steps, place))

    def _columns(self) -> list[Size]:
        return [vector * self.lanes + Lane(self.lanes) for vector in range(self.vectors)]

    def _multiply_adds(
        self, builder: Builder, a: Expr, b: Expr, initial: Expr, depth: _Loops
    ) -> Accumulators:
        sums = {
            (i, j): builder.local(
                substitute(initial, {self.row: i, self.column: j}), (self.lanes,), "sum"
            )
            for i in range(self.height)
            for j in self._columns()
        }
        with depth as place:
            a, b = substitute((a, b), place)
            of_a = [substitute(a, {self.row: i}) for i in range(self.height)]
            of_b = {j: substitute(b, {self.column: j}) for j in self._columns()}
            for (i, j), total in sums.items():
                builder.assign(total, combine(Op.ADD, total, of_a[i] * of_b[j]))
        return dict(sums)

    def _outer_products(
        self, builder: Builder, a: Expr, b: Expr, initial: Expr, depth: _Loops
    ) -> Accumulators:
        """For a matrix unit that adds a column times a row to a row-major tile, as Apple's does.

        Only the emulator's `amx` target has one.
        """
        m, n = self.height, self.width
        cells = {self.row: Lane(m * n) // n, self.column: Lane(m * n) % n}
        tile = builder.local(substitute(initial, cells), (m * n,), "sums")
        with depth as place:
            a, b = substitute((a, b), place | {self.row: Lane(m), self.column: Lane(n)})
            column, row = builder.local(a, (m,)), builder.local(b, (n,))
            builder.assign(tile, MatrixMultiply(column, row, tile, m, n, 1, 1))
        return {(i, Lane(n)): Shuffle(tile, tile, tuple(range(i * n, i * n + n))) for i in range(m)}


def register_tiles(target: Target, dtype: DType) -> list[Microkernel]:
    """Those whose sums fit in the registers, beside one row of `b` and one element of `a`."""
    return [
        Microkernel(height, vectors, target.lanes(dtype))
        for vectors in range(1, MOST_VECTORS + 1)
        for height in range(1, MOST_ROWS + 1)
        if (height + 1) * vectors + 1 <= target.vector_registers
    ]


@contextmanager
def _depth_loops(
    builder: Builder, depth: Axes, steps: tuple[Size, Size], place: Place
) -> Iterator[Place]:
    with builder.loop(*steps, "k") as k, loops(builder, depth[1:], place | {depth[0]: k}) as inner:
        yield inner
