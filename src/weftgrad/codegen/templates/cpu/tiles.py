"""Small matrices in a task's scratch memory, and the loops that fill, turn and multiply them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import Strip, strips, transposed
from weftgrad.ir.dtype import DType
from weftgrad.ir.expr import Expr, const
from weftgrad.ir.index import Axis, Lane, Size, minimum
from weftgrad.ir.kernel.statements import Buffer, Load, Store
from weftgrad.ir.node import substitute

Element = Callable[[Size, Size], Expr]


@dataclass(frozen=True)
class Tile:
    """Row-major, and a whole number of vectors wide."""

    b: Builder
    buffer: Buffer
    rows: int
    columns: int
    first_row: Size = 0

    @classmethod
    def new(cls, b: Builder, dtype: DType, rows: int, columns: int, hint: str) -> Tile:
        return cls(b, b.scratch(dtype, rows * columns, hint), rows, columns)

    @property
    def lanes(self) -> int:
        return self.b.target.lanes(self.buffer.dtype)

    def band(self, first_row: Size, rows: int) -> Tile:
        return Tile(self.b, self.buffer, rows, self.columns, first_row)

    def at(self, row: Size, column: Size) -> Load:
        return Load(self.buffer, (self.first_row + row) * self.columns + column)

    def turned(self, row: Size, column: Size) -> Load:
        return self.at(column, row)

    def put(self, row: Size, column: Size, value: Expr) -> None:
        self.b.store(self.buffer, self.at(row, column).offset, value)

    @contextmanager
    def vectors(self) -> Iterator[Size]:
        """A loop along a row. Gives each vector's columns."""
        with self.b.loop(0, self.columns // self.lanes, "vector") as vector:
            yield vector * self.lanes + Lane(self.lanes)

    def fill(self, value: float) -> None:
        with self.b.loop(0, self.rows, "row") as row, self.vectors() as columns:
            self.put(row, columns, const(value, self.buffer.dtype))

    def read(self, value: Expr, rows: Axis, start: Size, columns: Axis) -> None:
        """Takes `value` from row `start` on. Rows past its end repeat the last; columns are 0."""
        with self.b.loop(0, self.rows, "row") as row:
            line = substitute(value, {rows: minimum(start + row, rows.extent - 1)})
            with self.b.loop(0, self.columns // self.lanes, "vector") as vector:
                strip = Strip.ragged(columns, vector * self.lanes, self.lanes)
                self.put(row, strip.at, strip.mask.where(strip.vectorize(line), 0))

    def write(self, store: Store, result: Expr, rows: Axis, start: Size, columns: Axis) -> None:
        """Does `store` for the rows from `start`, with this tile's elements put for `result`."""
        with self.b.loop(0, minimum(self.rows, rows.extent - start), "row") as row:
            filled = substitute(store, {result: self.at(row, columns)})
            for strip in strips(self.b, columns, self.lanes):
                self.b.add(strip.vectorize(substitute(filled, {rows: start + row})))

    def transpose(self, source: Element) -> None:
        """Element (i, j) becomes source(j, i)."""
        b, n = self.b, self.lanes
        with b.loop(0, self.rows // n, "band") as i, b.loop(0, self.columns // n, "tile") as j:
            vectors = [b.local(source(j * n + k, i * n + Lane(n))) for k in range(n)]
            for k, vector in enumerate(transposed(vectors)):
                self.put(i * n + k, j * n + Lane(n), vector)

    def multiply(self, a: Element, by: Tile, depth: Size, start: Element | None = None) -> None:
        """Becomes start + a @ by. `a` is broadcast an element at a time, so it may be turned."""
        b, lanes, (height, vectors) = self.b, self.lanes, self._register_tile()
        zero = const(0, self.buffer.dtype)
        with (
            b.loop(0, self.columns // (vectors * lanes), "panel") as panel,
            b.loop(0, self.rows // height, "strip") as strip,
        ):
            cells = [
                (strip * height + row, (panel * vectors + vector) * lanes + Lane(lanes))
                for row in range(height)
                for vector in range(vectors)
            ]
            sums = [b.local(start(*cell) if start else zero, (lanes,), "sum") for cell in cells]
            with b.loop(0, depth, "k") as k:
                for (row, columns), total in zip(cells, sums, strict=True):
                    b.assign(total, a(row, k).fma(by.at(k, columns), total))
            for cell, total in zip(cells, sums, strict=True):
                self.put(*cell, total)

    def _register_tile(self) -> tuple[int, int]:
        """The rows and vectors that divide this tile evenly and load least for each product."""
        options = [
            (height, vectors)
            for height in range(1, 13)
            for vectors in range(1, 5)
            if self.rows % height == 0 and self.columns // self.lanes % vectors == 0
            if (height + 1) * vectors + 1 <= self.b.target.vector_registers
        ]
        return min(options, key=lambda option: 1 / option[0] + 1 / option[1])
