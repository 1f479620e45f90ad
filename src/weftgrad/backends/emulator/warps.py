"""What the threads of a warp do together: shuffles, ballots and matrix instructions.

A matrix instruction is carried out as the hardware sees it: the tiles are put together from what
each lane holds, by the layouts of `ir/kernel/matrix.py`, and the result is distributed again. Real
units differ in how they round a sum. Here it is taken in float64, and rounded at the end.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from weftgrad.backends.emulator.faults import Fault, first
from weftgrad.backends.emulator.fma import fma
from weftgrad.backends.emulator.values import EVERYONE, Array, Value, computed, spread
from weftgrad.ir.dtype import DType, bfloat16, float16
from weftgrad.ir.kernel.matrix import Fragment, MatrixInstruction


def require_whole_groups(active: Array, threads: Array, size: int, what: str) -> None:
    """Of each run of `size` threads, all must be active or none."""
    missing = -threads.shape[2] % size
    if active is EVERYONE and not missing:
        return
    present = np.pad(spread(active, threads.shape), ((0, 0), (0, 0), (0, missing)))
    whole = np.repeat(present.reshape(1, threads.shape[1], -1, size).all(3), size, axis=2)
    if (stranded := (present & ~whole)[:, :, : threads.shape[2]]).any():
        (thread,) = first(stranded, threads)
        raise Fault(f"only some of the {size} threads of its {what}", thread)


def warp_shuffle(value: Value, lane: Array, active: Array, threads: Array, warp: int) -> Value:
    require_whole_groups(active, threads, warp, "warp reach this shuffle")
    if (outside := ((lane < 0) | (lane >= warp)) & active).any():
        thread, wanted = first(outside, threads, lane)
        raise Fault(f"it asks for lane {wanted} of a warp of {warp}", thread)
    own = np.arange(threads.shape[2])
    sources: Array = threads - threads[0, 0, 0] - own % warp + lane

    def moved(array: Array) -> Array:
        return spread(array, threads.shape).take(sources, mode="clip")  # Inactive ones may stray.

    return Value(moved(value.data), None if value.marks is None else moved(value.marks))


def ballot(condition: Value, active: Array, threads: Array) -> Value:
    require_whole_groups(active, threads, 32, "warp reach this ballot")

    def joined(array: Array, op: np.ufunc) -> Array:
        starts = np.arange(0, threads.shape[2], 32)
        by_warp = op.reduceat(spread(array, threads.shape), starts, axis=2)
        return np.repeat(by_warp, 32, axis=2)[:, :, : threads.shape[2]]

    lanes = np.arange(threads.shape[2], dtype=np.uint32) % 32
    bits = joined(condition.data.astype(np.uint32) << lanes, np.bitwise_or)
    marks = None if condition.marks is None else joined(condition.marks, np.maximum)
    return computed(bits, Value(bits, marks))


def matrix_elements(rows: Array, is_transposed: bool, active: Array, threads: Array) -> Array:
    """From where each lane points, the offsets of the 8 elements that it loads or stores."""
    require_whole_groups(active, threads, 32, "warp move these matrices")
    if (misaligned := (rows % 8 != 0) & active).any():
        raise Fault("a matrix's row is not aligned to 16 bytes", *first(misaligned, threads))
    e, thread = np.indices((8, threads.shape[2]))
    row, column = thread % 32 // 4, 2 * (thread % 4) + e % 2
    if is_transposed:
        row, column = column, row
    pointing = np.minimum(thread // 32 * 32 + e // 2 * 8 + row, threads.shape[2] - 1)
    return (spread(rows, threads.shape)[0][:, pointing] + column).transpose(1, 0, 2)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Tile:
    """A fragment's layout as tables. A slot is one element of one lane, counted lane by lane."""

    rows: int
    columns: int
    lanes: int
    cell_of_slot: Array  # Cells are counted row by row.
    slot_of_cell: Array  # The first, if several hold it.

    def slots(self, array: Array, threads: Array) -> Array:
        """From (element, task, thread) to (warp, slot)."""
        elements = self.cell_of_slot.size // self.lanes
        by_thread = spread(array, (elements, *threads.shape[1:])).reshape(elements, -1).T
        return by_thread.reshape(-1, self.cell_of_slot.size)

    def assemble(self, slots: Array) -> Array:
        return slots.take(self.slot_of_cell, axis=1).reshape(-1, self.rows, self.columns)

    def distribute(self, tiles: Array, threads: Array) -> Array:
        slots = tiles.reshape(len(tiles), -1).take(self.cell_of_slot, axis=1)
        return slots.reshape(*threads.shape[1:], -1).transpose(2, 0, 1)


@cache
def _tile(fragment: Fragment, rows: int, columns: int, lanes: int) -> _Tile:
    row, column = fragment.layout(*np.indices((lanes, fragment.elements)))
    cell_of_slot = (row * columns + column).ravel()
    cells, slot_of_cell = np.unique(cell_of_slot, return_index=True)
    assert np.array_equal(cells, np.arange(rows * columns)), "a layout must cover its tile"
    return _Tile(rows, columns, lanes, cell_of_slot, slot_of_cell)


def multiply(
    unit: MatrixInstruction, a: Value, b: Value, c: Value, active: Array, threads: Array
) -> Value:
    require_whole_groups(active, threads, unit.lanes, "warp reach this matrix instruction")
    if (whole := threads.shape[2] // unit.lanes * unit.lanes) < threads.shape[2]:
        return _multiply_first(whole, unit, (a, b, c), active, threads)
    a_tile = _tile(unit.a, unit.m, unit.k, unit.lanes)
    b_tile = _tile(unit.b, unit.k, unit.n, unit.lanes)
    c_tile = _tile(unit.c, unit.m, unit.n, unit.lanes)

    left = numbers(_gather("A", a_tile, a.data, active, threads), unit.dtype, unit.ignored_bits)
    right = numbers(_gather("B", b_tile, b.data, active, threads), unit.dtype, unit.ignored_bits)
    addend = _gather("C", c_tile, c.data, active, threads)
    if unit.k == 1:
        result = fma(left, right, addend)
    else:
        result = (np.matmul(left, right, dtype=np.float64) + addend).astype(np.float32)
    data = c_tile.distribute(result, threads)
    if a.marks is None and b.marks is None:
        return computed(data, c)

    # An undefined element of A spoils its row of the result, and one of B its column.
    rows = a_tile.assemble(a_tile.slots(a.all_marks, threads)).max(axis=2, keepdims=True)
    columns = b_tile.assemble(b_tile.slots(b.all_marks, threads)).max(axis=1, keepdims=True)
    return computed(data, c, Value(data, c_tile.distribute(np.maximum(rows, columns), threads)))


def _multiply_first(
    count: int, unit: MatrixInstruction, operands: tuple[Value, ...], active: Array, threads: Array
) -> Value:
    """For a task whose last warp is incomplete, and so takes no part."""

    def cut(array: Array) -> Array:
        return array[:, :, :count]

    def padded(array: Array) -> Array:
        return np.pad(array, ((0, 0), (0, 0), (0, threads.shape[2] - count)))

    a, b, c = (Value(cut(x.data), cut(x.all_marks)) for x in operands)
    result = multiply(unit, a, b, c, cut(active), cut(threads))
    return Value(padded(result.data), padded(result.all_marks))


def _gather(name: str, tile: _Tile, data: Array, active: Array, threads: Array) -> Array:
    """One tile for each warp. Lanes that hold the same cell must agree on it."""
    slots = tile.slots(data, threads)
    if tile.cell_of_slot.size > tile.slot_of_cell.size:
        bits, twins = slots.view(f"u{slots.itemsize}"), tile.slot_of_cell[tile.cell_of_slot]
        differs = bits != bits.take(twins, axis=1)
        if differs.any() and (differs := differs & tile.slots(active, threads)).any():
            holders = tile.slots(threads, threads)
            thread, other, cell = first(differs, holders, holders[:, twins], tile.cell_of_slot)
            row, column = divmod(cell, tile.columns)
            raise Fault(f"its copy of {name}[{row}, {column}] is not that of", thread, other=other)
    return tile.assemble(slots)


def numbers(held: Array, dtype: DType, ignored_bits: int = 0) -> Array:
    """Operands as float32, without the bits that the unit ignores."""
    if dtype is float16:
        return held.view(np.float16).astype(np.float32)
    bits = held.astype(np.uint32) << 16 if dtype is bfloat16 else held.view(np.uint32)
    return (bits >> ignored_bits << ignored_bits).view(np.float32)
