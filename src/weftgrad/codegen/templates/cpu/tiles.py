"""Small matrices in a task's scratch memory, and loops to fill, transpose and multiply them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import Strip, strips, transposed
from weftgrad.codegen.templates.cpu.microkernel import Microkernel, register_tiles
from weftgrad.ir.dtype import DType
from weftgrad.ir.expr import Expr, const
from weftgrad.ir.index import Axis, Lane, Size, minimum
from weftgrad.ir.kernel.statements import Buffer, Load, Store
from weftgrad.ir.node import substitute

Element = Callable[[Size, Size], Expr]


@dataclass(frozen=True)
class Tile:
    """A row-major matrix, a whole number of vectors wide. Its methods emit loops through `b`."""

    b: Builder
    buffer: Buffer
    rows: Size
    columns: int
    first_row: Size = 0

    @classmethod
    def new(cls, b: Builder, dtype: DType, rows: int, columns: int, hint: str) -> Tile:
        return cls(b, b.scratch(dtype, rows * columns, hint), rows, columns)

    @property
    def lanes(self) -> int:
        return self.b.target.lanes(self.buffer.dtype)

    def band(self, first_row: Size, rows: int) -> Tile:
        """A view of some of its rows."""
        return Tile(self.b, self.buffer, rows, self.columns, self.first_row + first_row)

    def at(self, row: Size, column: Size) -> Load:
        return Load(self.buffer, (self.first_row + row) * self.columns + column)

    def transposed(self, row: Size, column: Size) -> Load:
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
        """Packs `value` from row `start` on. Extra rows repeat its last; extra columns are 0."""
        with self.b.loop(0, self.rows, "row") as row:
            line = substitute(value, {rows: minimum(start + row, rows.extent - 1)})
            with self.b.loop(0, self.columns // self.lanes, "vector") as vector:
                strip = Strip.ragged(columns, vector * self.lanes, self.lanes)
                self.put(row, strip.at, strip.mask.where(strip.vectorize(line), 0))

    def write(self, store: Store, result: Expr, rows: Axis, start: Size, columns: Axis) -> None:
        """Does `store` for the rows from `start`, with this tile in place of `result`."""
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
        """Becomes start + a @ by. `a` is broadcast an element at a time, so any layout will do."""
        b, micro, k = self.b, self._microkernel(), Axis("k", depth)
        with (
            b.loop(0, self.columns // micro.width, "panel") as panel,
            b.loop(0, self.rows // micro.height, "strip") as strip,
        ):
            top, left = strip * micro.height, panel * micro.width
            row, column = top + micro.row, left + micro.column
            initial = start(row, column) if start else None
            sums = micro.multiply(b, a(row, k), by.at(k, column), (k,), (0, depth), {}, initial)
            for (i, j), total in sums.items():
                self.put(top + i, left + j, total)

    def _microkernel(self) -> Microkernel:
        """Of those that divide this tile evenly, the one with the fewest loads per multiply-add."""
        options = [
            micro
            for micro in register_tiles(self.b.target, self.buffer.dtype)
            if self.rows % micro.height == 0 and self.columns % micro.width == 0
        ]
        return min(options, key=lambda micro: (1 / micro.height + 1 / micro.vectors, micro.height))
