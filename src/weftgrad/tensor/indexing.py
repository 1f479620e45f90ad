"""Indexing, gather and scatter.

Ints, slices, None and Ellipsis give views. Lists and tensors of integers pick elements; one that
is out of range reads 0 and writes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.graph.primitives import Gather, Scatter
from weftgrad.graph.views import with_axis
from weftgrad.ir.dtype import bool_, int32, int64, uint64
from weftgrad.ir.expr import Op
from weftgrad.ir.index import Shape, Size, ceil_div, prod
from weftgrad.tensor.arguments import at_least, broadcast, to_axis, to_int, to_size
from weftgrad.tensor.core import Core
from weftgrad.tensor.record import Record, apply, positions, scalar
from weftgrad.tensor.scans import Scans


class Indexing(Scans):
    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Self:
        view, picks = self._basic_index(key)
        if not picks:
            return view
        flat, axis, index, shape = view._flat_index(picks)
        return self._result(
            apply(Gather, [flat._value, index], axis).reshape(shape), *picks.values()
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        """Of several writes to one element, the last stays."""
        view, picks = self._basic_index(key)
        dtype = self._value.dtype
        new = (
            value.cast(dtype)
            if isinstance(value, Core)
            else type(self)(value, self._cell.device, dtype)
        )
        if not picks:
            view.assign(_fitted(new, view.shape))
            return
        flat, axis, index, shape = view._flat_index(picks)
        values = _fitted(new, shape)._value.expand(shape).reshape(index.shape)
        flat.assign(self._result(apply(Scatter, [flat._value, index, values], axis, None), new))

    def _basic_index(self, key: Any) -> tuple[Self, dict[int, Self]]:
        """The view that ints and slices select, and the integer tensors for its axes."""
        items = list(key) if isinstance(key, tuple) else [key]
        ellipses = [i for i, item in enumerate(items) if item is Ellipsis]
        given = sum(item is not None for item in items) - len(ellipses)
        if len(ellipses) > 1:
            raise ShapeError("an index can only have a single ellipsis")
        if given > self.ndim:
            raise ShapeError(f"too many indices for shape {self.shape}: {given}")
        at = ellipses[0] if ellipses else len(items)
        items[at : at + 1] = [slice(None)] * (self.ndim - given)

        view, shape, picks, axis = self, list[Size](), {}, 0
        for item in items:
            if item is None:
                shape.append(1)
                continue
            size = self.shape[axis]
            if isinstance(item, slice):
                view = view._slice(axis, *_slice_of(item, size))
                shape.append(view.shape[axis])
            elif isinstance(item, Core | list | tuple | range | np.ndarray):
                picks[len(shape)] = self._integer_index(item)
                shape.append(size)
            else:
                view = view._slice(axis, _position_of(item, axis, self.shape), 1)
            axis += 1
        return view.reshape(shape) if view is self or tuple(shape) != view.shape else view, picks

    def _integer_index(self, item: Any) -> Self:
        index = self._tensor(item)
        if isinstance(item, list | tuple) and index.numel() == 0:
            return index.cast(int32)
        if not index.dtype.is_int:
            raise ShapeError(f"an index must hold integers, not {index.dtype}")
        return index

    def _flat_index(self, picks: dict[int, Self]) -> tuple[Self, int, Record, Shape]:
        """Merges the picked axes into one.

        Gives that view, the axis, the index along it for every element, and the result's shape.
        """
        axes = list(picks)
        picked = broadcast(*(index.shape for index in picks.values()))
        position, inside = scalar(0, int64), scalar(True, bool_)
        for axis, index in picks.items():
            i, size = _signed(index._value).expand(picked), self.shape[axis]
            i = (i < 0).where(i + size, i)
            position, inside = position * size + i, inside & (i >= 0) & (i < size)
        position = inside.where(position, -1) if len(axes) > 1 else i

        # As in NumPy, the new axes stay in place only if the picked ones are side by side.
        rest = [axis for axis in range(self.ndim) if axis not in picks]
        at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        before, after = (tuple(self.shape[i] for i in part) for part in (rest[:at], rest[at:]))
        flat = self.permute(*rest[:at], *axes, *rest[at:])
        flat = flat.reshape(*before, prod(self.shape[i] for i in axes), *after)
        line = position.reshape((prod(picked),) + (1,) * len(after))
        return flat, at, line.expand((*before, prod(picked), *after)), (*before, *picked, *after)

    def _lined_up(self, dim: int, index: Self) -> tuple[Self, int]:
        """The part of this tensor that `index` covers, and the axis."""
        axis = to_axis(dim, self.shape)
        if not index.dtype.is_int:
            raise DTypeError(f"an index must hold integers, not {index.dtype}")
        covered = with_axis(index.shape, axis, self.shape[axis]) if self.ndim else ()
        if index.ndim != self.ndim or not all(map(at_least, self.shape, covered)):
            raise ShapeError(
                f"indices of shape {index.shape} do not fit {self.shape} along axis {dim}"
            )
        return self.shrink_to(covered), axis

    def gather(self, dim: int, index: Self) -> Self:
        """out[i, j] = self[index[i, j], j] for dim 0, and so on."""
        if not self.ndim and not index.ndim:
            return self.reshape(1).gather(dim, index.reshape(1)).reshape(())
        source, axis = self._lined_up(dim, index)
        return self._result(apply(Gather, [source._value, index._value], axis), index)

    def scatter(self, dim: int, index: Self, src: Any, reduce: str | None = None) -> Self:
        """A copy with out[index[i, j], j] = src[i, j] for dim 0, or with `reduce="add"`, +=."""
        combiners = {None: None, "add": Op.ADD}
        if reduce not in combiners:
            raise DTypeError(f"scatter's reduce is None or 'add', not {reduce!r}")
        dtype = self._value.dtype
        if not isinstance(src, Core):
            src = self.full(index.shape, src, dtype)
        if src._value.dtype is not dtype:
            raise DTypeError(f"cannot scatter {src.dtype} into {dtype}")
        if src.ndim != index.ndim or not all(map(at_least, src.shape, index.shape)):
            raise ShapeError(f"cannot scatter values of shape {src.shape} by indices {index.shape}")
        if not self.ndim and not index.ndim:
            return (
                self.reshape(1).scatter(dim, index.reshape(1), src.reshape(1), reduce).reshape(())
            )
        result = self.clone()
        target, axis = result._lined_up(dim, index)
        operands = [target._value, index._value, src.shrink_to(index.shape)._value]
        target.assign(self._result(apply(Scatter, operands, axis, combiners[reduce]), index, src))
        return result

    def one_hot(self, num_classes: int) -> Self:
        if not self.dtype.is_int:
            raise DTypeError(f"one_hot takes integers, not {self.dtype}")
        if to_int(num_classes) < 0:
            raise ShapeError(f"one_hot needs the number of classes, not {num_classes}")
        return self._result(self._is_class(to_int(num_classes)).cast(int32))

    def _is_class(self, classes: Size) -> Record:
        """Along a new last axis: whether each element is that class."""
        shape, dtype = (
            (*self.shape, classes),
            int64 if self.element_size() >= 4 and self._value.dtype is not int32 else int32,
        )
        return (
            self._value.cast(dtype)
            .reshape((*self.shape, 1))
            .expand(shape)
            .eq(positions(shape, self.ndim, dtype))
        )

    def _triangle(self, diagonal: Size, upper: bool) -> Self:
        if self.ndim < 2:
            raise ShapeError(f"a triangle needs at least two axes, but the shape is {self.shape}")
        offset = positions(self.shape, self.ndim - 1, int32) - positions(
            self.shape, self.ndim - 2, int32
        )
        keep = offset >= to_size(diagonal) if upper else offset <= to_size(diagonal)
        return self._result(keep.where(self._value, 0))

    def triu(self, diagonal: Size = 0) -> Self:
        return self._triangle(diagonal, upper=True)

    def tril(self, diagonal: Size = 0) -> Self:
        return self._triangle(diagonal, upper=False)


def _signed(index: Record) -> Record:
    """As int64, without letting a huge unsigned index pass for a negative one."""
    return (index.binary(Op.MIN, int64.max) if index.dtype is uint64 else index).cast(int64)


def _fitted(value: Any, shape: Shape) -> Any:
    """Drops leading axes of size 1 that the destination lacks, and checks that the rest fit."""
    given = value.shape
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value.squeeze(0)
    if broadcast(shape, value.shape) != shape:
        raise ShapeError(f"cannot write values of shape {given} to elements of shape {shape}")
    return value


def _position_of(item: Any, axis: int, shape: Shape) -> Size:
    if isinstance(item, bool | np.bool_):
        raise ShapeError(f"cannot index with {item!r}: use an integer")
    i = to_size(item)
    position = i if at_least(i, 0) else i + shape[axis]
    if not at_least(position, 0) or at_least(position, shape[axis]):
        raise ShapeError(f"index {item} is out of bounds for axis {axis} of shape {shape}")
    return position


def _slice_of(item: slice, size: Size) -> tuple[Size, Size, int]:
    """Start, count and step, by Python's rules for negative and overlong ends."""
    step = 1 if item.step is None else to_int(item.step)
    if step == 0:
        raise ShapeError("a slice's step cannot be zero")
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def end(given: Any, default: Size) -> Size:
        if given is None:
            return default
        i = to_size(given)
        i = i if at_least(i, 0) else i + size
        return first if not at_least(i, first) else i if at_least(last, i) else last

    start = end(item.start, first if step > 0 else last)
    stop = end(item.stop, last if step > 0 else first)
    span = stop - start if step > 0 else start - stop
    return (start, ceil_div(span, abs(step)), step) if at_least(span, 0) else (0, 0, 1)
