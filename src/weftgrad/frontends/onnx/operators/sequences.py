"""Sequences, which are lists here, and optionals, which are a value or None."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.frontends.onnx.operators.shapes import pieces
from weftgrad.frontends.onnx.operators.table import Evaluation, axis_of, moved, operator
from weftgrad.frontends.onnx.values import Array, Value, describe
from weftgrad.tensor import Tensor


class Unstacked(list[Value]):
    """The slices of a tensor along its first axis. Stacking them again takes no work."""

    def __init__(self, whole: Tensor | Iterable[Value]) -> None:
        super().__init__(whole)
        self.whole = whole if isinstance(whole, Tensor) else None


def _items(sequence: Value) -> list[Value]:
    if not isinstance(sequence, list):
        raise DTypeError(f"it needs a sequence, not {describe(sequence)}")
    return list(sequence)


@operator("SequenceConstruct", "SequenceEmpty")
def construct(*items: Value, dtype: int = 1) -> list[Value]:
    return list(items)


@operator("SequenceLength")
def length(sequence: Value) -> Array:
    return np.array(len(_items(sequence)), np.int64)


@operator("SequenceAt")
def item_at(sequence: Value, position: int) -> Value:
    return _items(sequence)[position]


@operator("SequenceInsert")
def insert(sequence: Value, item: Value, position: int | None = None) -> list[Value]:
    items = _items(sequence)
    if position is not None and abs(position) > len(items):
        raise ShapeError(f"there is no position {position} in {describe(items)}")
    items.insert(len(items) if position is None else position, item)
    return items


@operator("SequenceErase")
def erase(sequence: Value, position: int = -1) -> list[Value]:
    items = _items(sequence)
    del items[position]
    return items


@operator("ConcatFromSequence")
def join(sequence: Value, *, run: Evaluation, axis: int, new_axis: int = 0) -> Tensor:
    if isinstance(sequence, Unstacked) and sequence.whole is not None:
        whole = moved(sequence.whole, 0, at := axis_of(axis, sequence.whole.ndim - (not new_axis)))
        return whole if new_axis else whole.flatten(at, at + 1)
    first, *rest = map(run.tensor, _items(sequence))
    return first.stack(*rest, dim=axis) if new_axis else first.cat(*rest, dim=axis)


@operator("SplitToSequence")
def split(
    x: Tensor, sizes: Value = None, *, run: Evaluation, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    given, total = 1 if sizes is None else run.read(sizes).tolist(), x.shape[axis]
    if isinstance(given, int):
        given = [min(given, total - start) for start in range(0, total, given)]
    parts = pieces(x, given, axis)
    return [part.squeeze(axis) for part in parts] if sizes is None and not keepdims else parts


@operator("Optional")
def optional(x: Value = None, *, type: Any = None) -> Value:
    return x


@operator("OptionalHasElement")
def has_element(x: Value = None) -> Array:
    return np.array(x is not None)


@operator("OptionalGetElement")
def get_element(x: Value = None) -> Value:
    if x is None:
        raise ShapeError("the optional is empty")
    return x
