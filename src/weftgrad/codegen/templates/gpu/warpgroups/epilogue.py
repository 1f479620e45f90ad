"""The epilogue: takes a warpgroup's sums through the fused consumers, and stores the results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from weftgrad.codegen.nest import work_of
from weftgrad.codegen.templates.gpu.threads import masked_store_at
from weftgrad.codegen.templates.gpu.warpgroups.matrices import Matrix, as_matrix
from weftgrad.codegen.templates.gpu.warpgroups.pipeline import (
    CONSUMER_REGISTERS,
    STAGING,
    PersistentBlock,
)
from weftgrad.ir.dtype import DType, float32, int32
from weftgrad.ir.expr import Expr, IndexValue, const, less, within
from weftgrad.ir.index import Axis, Lookup, Size, high
from weftgrad.ir.kernel.asynchronous import CHUNK, LINE, AwaitStores, BulkStore, StoreMatrices
from weftgrad.ir.kernel.statements import Buffer, Load, Local, Shuffle, Store
from weftgrad.ir.node import find, substitute

LONGEST_UNROLLED = 24  # A longer epilogue is written once, in a loop over panels of columns.
_TOTAL = Local("total", float32)


class _Panel(NamedTuple):
    stores: tuple[Store, ...]
    matrices: dict[int, Matrix]  # Of the one or two stores that go by bulk copies.
    row: Axis
    column: Axis
    width: int


def picked(vector: Expr, lanes: Sequence[int]) -> Expr:
    return Shuffle(vector, vector, tuple(lanes))


def _width(stores: Sequence[Store], sums: Local) -> int:
    """The most columns to do at once. More loads in flight hide latency, but take registers."""
    accesses: list[Load | Store] = [*find(Load, *stores), *stores]
    words = sum(access.buffer.dtype.itemsize for access in accesses) / 4
    free = CONSUMER_REGISTERS - high(sums.shape[0]) - LINE
    return next((width for width in (64, 32) if words * width <= free), 16)


class Epilogue:
    """Writes the stores. Results of 16 bits are staged in shared memory and leave by TMA."""

    def __init__(self, cta: PersistentBlock) -> None:
        self.cta, self.b = cta, cta.b
        self.staging: dict[DType, Buffer] = {}

    def store(
        self,
        stores: Sequence[Store],
        total: Expr,
        sums: Local,
        row: Axis,
        column: Axis,
        place: Mapping[Axis, Size],
    ) -> None:
        """Does `stores`, with `sums` in place of `total`. The task's corner is at `place`."""
        b, count = self.b, LINE // 2
        boxed = [(i, m) for i, x in enumerate(stores) if (m := self.as_boxes(x, row, column))][:2]
        self.finish()
        stores = substitute(tuple(stores), {total: _TOTAL})
        stores = substitute(stores, {a: x for a, x in place.items() if a not in (row, column)})
        panel = _Panel(stores, dict(boxed), row, column, _width(stores, sums))
        parts = [picked(sums, range(i, i + count)) for i in range(0, high(sums.shape[0]), count)]
        if work_of(*stores) <= LONGEST_UNROLLED:
            for number, part in enumerate(parts):
                self.store_panel(panel, part, place, number)
            return
        chosen = b.local(const(0, sums.dtype), (count,), "part")
        with b.loop(0, len(parts), "panel") as trip:
            for number, part in enumerate(parts):
                with b.if_(within(trip, number, number + 1)):
                    b.assign(chosen, part)
            self.store_panel(panel, chosen, place, trip)

    def store_panel(
        self, panel: _Panel, sums: Expr, place: Mapping[Axis, Size], number: Size
    ) -> None:
        """A warp fills one half of its staging buffer while the other is being copied out."""
        b, (stores, matrices, row, column, width) = self.b, panel
        corner = {**place, column: place[column] + number * LINE}
        boxes = {
            i: self.cta.warp * STAGING + (number * len(matrices) + n) % 2 * (STAGING // 2)
            for n, i in enumerate(matrices)
        }
        down, along = self.cta.held(width)
        for left in range(0, LINE, width):
            here = substitute(stores, {_TOTAL: picked(sums, range(left // 2, (left + width) // 2))})
            for axis, at in ((row, corner[row] + down), (column, corner[column] + left + along)):
                here = tuple(masked_store_at(x, axis, at, less(at, axis.extent)) for x in here)
            # All are read before any is written, since an output may take an input's place.
            values = [b.local(store.value, (width // 2,), "result") for store in here]
            if matrices and not left:
                b.add(AwaitStores(2 - len(matrices)))
            for i, (store, value) in enumerate(zip(here, values, strict=True)):
                if i in boxes:
                    self.stage(value, boxes[i], left)
                else:
                    b.add(store.replace(value=value))
        corner[row] += 16 * self.cta.warp
        for i, matrix in matrices.items():
            staged = self.staging[stores[i].buffer.dtype]
            b.add(BulkStore(staged, boxes[i], matrix.boxes(16), matrix.corner(corner)))

    def as_boxes(self, store: Store, row: Axis, column: Axis) -> Matrix | None:
        """Wider results are stored directly: four threads fill a sector of memory as it is."""
        dtype, matrix = store.buffer.dtype, as_matrix(store, row, column)
        if matrix and dtype.is_float and not self.staging:
            self.staging[dtype] = self.b.scratch(dtype, 4 * self.cta.groups * STAGING, "staged")
        return matrix if dtype in self.staging else None

    def stage(self, value: Local, box: Size, left: int) -> None:
        lane, staged = self.cta.lane, self.staging[value.dtype]
        for first in range(0, high(value.shape[0]), 8):
            chunk = IndexValue.make((left + 2 * first) // CHUNK + lane // 16, int32)
            swizzled = Lookup(chunk ^ IndexValue.make(lane % 8, int32), 7)
            offset = box + lane % 16 * LINE + swizzled * CHUNK
            self.b.add(StoreMatrices(staged, offset, picked(value, range(first, first + 8))))

    def finish(self) -> None:
        if self.staging:
            self.b.add(AwaitStores(0))
