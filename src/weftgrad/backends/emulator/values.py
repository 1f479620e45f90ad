"""What an expression is while a kernel runs: its data in many threads, and whether it is defined.

Every array has the axes (vector lane, task, thread). An axis along which nothing changes has size
1, so what all threads agree on is computed once. Arrays are never changed in place.

Reading memory that was never written is allowed, as in Valgrind. The value carries a mark, which
spreads to all that is computed from it, and is an error only once it has an effect.
"""

from __future__ import annotations

from functools import cache, reduce
from typing import Any

import numpy as np

from weftgrad.ir.dtype import DType, Number, widened

Array = np.ndarray[Any, Any]

# Sets of threads, or of their lanes, are boolean arrays. These two are recognised by identity.
EVERYONE = np.ones((1, 1, 1), bool)
NOBODY = np.zeros((1, 1, 1), bool)

# A mark is 0 on what is defined. Otherwise it is twice the number of the read that it came from,
# plus COMPUTED if the value has been more than moved since.
Mark = np.int32
COMPUTED = 1
DEFINED = np.zeros((1, 1, 1), Mark)


class Value:
    """An expression's data in all threads, and the marks on its undefined parts."""

    __slots__ = ("data", "marks")

    def __init__(self, data: Any, marks: Array | None = None) -> None:
        self.data = data  # An array. An index that is the same everywhere is a Python int.
        self.marks = marks  # None if all is defined, which is usual and costs nothing.

    @property
    def array(self) -> Array:
        data = self.data
        return np.array(data, np.int64, ndmin=3) if isinstance(data, int) else data

    @property
    def all_marks(self) -> Array:
        return DEFINED if self.marks is None else self.marks


@cache
def held_as(dtype: DType) -> np.dtype[Any]:
    """Narrow floats are only ever stored and moved, so they are held as their bits."""
    return np.dtype(dtype.name if widened(dtype) is dtype else f"u{dtype.itemsize}")


def constant(number: Number, dtype: DType) -> Value:
    held = number if widened(dtype) is dtype else dtype.bits_of(number)
    return Value(np.array(held, held_as(dtype), ndmin=3))


def computed(data: Any, *operands: Value) -> Value:
    """The result of arithmetic, which is undefined wherever an operand is."""
    marks = [x.marks for x in operands if x.marks is not None]
    if not marks:
        return Value(data)
    worst = reduce(np.maximum, marks)
    return Value(data, worst | (worst != 0))


def as_words(x: Value, lanes: int) -> Value:
    """A word is undefined if any of its members is."""
    if x.data.itemsize == 4:
        return Value(x.data.view(np.uint32), x.marks)

    def grouped(array: Array) -> Array:
        members = spread(array, (lanes, *array.shape[1:]))
        return np.moveaxis(members.reshape(-1, 4 // x.data.itemsize, *array.shape[1:]), 1, -1)

    data = np.ascontiguousarray(grouped(x.data)).view(np.uint32)[..., 0]
    return Value(data, None if x.marks is None else grouped(x.marks).max(-1))


def some(array: Array) -> bool:
    """`array.any()`, which takes several times as long on the small arrays that are usual here."""
    return bool(np.count_nonzero(array))


def unless_defined(marks: Array) -> Array | None:
    return marks if some(marks) else None


def choose(condition: Array, yes: Value, no: Value) -> Value:
    """Moves values. The mark of the one that is not chosen is dropped with it."""
    if condition.size == 1:
        return yes if condition.item() else no
    data = np.where(condition, yes.data, no.data)
    if yes.marks is None and no.marks is None:
        return Value(data)
    return Value(data, unless_defined(np.where(condition, yes.all_marks, no.all_marks)))


def narrowed(threads: Array, condition: Array) -> Array:
    """Those of `threads` that meet `condition`. It is the same object if they all do."""
    if threads is NOBODY or not some(~condition):
        return threads
    remaining: Array = threads & condition
    if not some(remaining):
        return NOBODY
    return remaining if threads is EVERYONE or some(remaining != threads) else threads


def spread(array: Array, shape: tuple[int, ...]) -> Array:
    """Repeats `array` along its axes of size 1."""
    if array.shape == shape:
        return array
    result = np.empty(shape, array.dtype)
    result[...] = array
    return result


def listed(where: Array, *arrays: Array) -> list[Array]:
    """The elements that `where` selects from each array, flat and in the order of the lanes."""
    shape = np.broadcast(where, *arrays).shape
    if where is EVERYONE:
        return [spread(array, shape).ravel() for array in arrays]
    where = spread(where, shape)
    return [spread(array, shape)[where] for array in arrays]
