"""Tensor methods that copy elements to new places: padding, repeating and joining.

Unlike a view, the result has a Storage of its own, also where nothing moves.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from weftgrad.errors import ShapeError
from weftgrad.ir.dtype import Number, int32, int64
from weftgrad.ir.graph.primitives import Concat
from weftgrad.ir.graph.views import with_axis
from weftgrad.ir.index import Shape, Size, high
from weftgrad.lazy.record import Record, positions
from weftgrad.lazy.sizes import at_least, equal, same_shape
from weftgrad.tensor.arguments import (
    Axes,
    Ints,
    check_choice,
    to_axis,
    to_int,
    to_shape,
    to_size,
    unpacked,
)
from weftgrad.tensor.base import TensorBase
from weftgrad.tensor.promotion import concrete, promote, weakfloat

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

Widths = Sequence[tuple[Size, Size]]


class MovementMixin:
    # ---- Padding ----

    def pad(
        self: Tensor, padding: Sequence[Any], mode: str = "constant", value: Number = 0.0
    ) -> Tensor:
        """Takes (before, after) or None for each axis, or a flat list that starts at the last axis.

        A negative amount crops. `mode` is constant, reflect, replicate or circular.
        """
        check_choice("pad's mode", mode, ("constant", "reflect", "replicate", "circular"))
        if not any(item is None or isinstance(item, Sequence) for item in padding):
            if len(padding) % 2 or len(padding) > 2 * self.ndim:
                raise ShapeError(f"shape {self._shape} needs two numbers an axis, not {padding}")
            pairs = list(zip(padding[::2], padding[1::2], strict=True))[::-1]
            padding = [None] * (self.ndim - len(pairs)) + pairs
        asked = self._pairs(padding, [(0, 0)] * self.ndim)
        grown = tuple((_positive_part(a), _positive_part(b)) for a, b in asked)
        crops = [(_positive_part(-a), _positive_part(-b)) for a, b in asked]
        if not all(at_least(n + a + b, 0) for n, (a, b) in zip(self._shape, asked, strict=True)):
            raise ShapeError(f"padding {tuple(asked)} cuts more than there is of {self._shape}")

        if mode == "constant":
            dtype = self._value.dtype
            if not dtype.is_inexact and not float(value).is_integer():
                dtype = concrete(weakfloat)
            return self._result(self._value.cast(dtype).pad(grown, value))._crop(crops)
        # As in torch, circular padding crops first, and the other modes crop last.
        x = self.clone()._crop(crops) if mode == "circular" else self.clone()
        for axis, (before, after) in enumerate(grown):
            x = x._extend(axis, before, after, mode)
        return x if mode == "circular" else x._crop(crops)

    def pad_to(self: Tensor, shape: Any = (), *more: Any, value: Number = 0.0) -> Tensor:
        """Pads the end of each axis up to this size. None leaves an axis as it is."""
        given = unpacked((shape, *more))
        added = [
            0 if n is None else to_size(n) - old for n, old in zip(given, self._shape, strict=False)
        ]
        if len(given) != self.ndim or not all(at_least(to_size(n), 0) for n in added):
            raise ShapeError(f"cannot pad {self._shape} to {given}")
        return self.pad([(0, n) for n in added], value=value)

    def _crop(self: Tensor, widths: Widths) -> Tensor:
        if all(width == (0, 0) for width in widths):
            return self
        kept = [(a, n - b) for n, (a, b) in zip(self._shape, widths, strict=True)]
        return self.shrink(kept).clone()

    def _extend(self: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
        if before == after == 0:
            return self
        n = self._shape[axis]
        limit = {"reflect": n - 1, "circular": n, "replicate": before + after}[mode]
        if not (at_least(n, 1) and at_least(limit, before) and at_least(limit, after)):
            raise ShapeError(f"cannot {mode}-pad an axis of size {n} by ({before}, {after})")
        if mode == "reflect":
            head, tail = self._slice(axis, before, before, -1), self._slice(axis, n - 2, after, -1)
        elif mode == "circular":
            head, tail = self._slice(axis, n - before, before), self._slice(axis, 0, after)
        else:
            head = self._slice(axis, 0, 1).repeat_interleave(before, axis)
            tail = self._slice(axis, n - 1, 1).repeat_interleave(after, axis)
        return head.cat(self, tail, dim=axis)

    # ---- Repeating ----

    def repeat(self: Tensor, repeats: Any = (), *more: Any) -> Tensor:
        """Tiles the whole tensor this many times along each axis."""
        counts = to_shape((repeats, *more))
        if len(counts) < self.ndim:
            raise ShapeError(f"shape {self._shape} needs a count for every axis, not {counts}")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self._shape, strict=True))
        spread = self._value.reshape(tuple(size for _, n in pairs for size in (1, n)))
        tiled = spread.expand(tuple(itertools.chain(*pairs)))
        return self._result(tiled.reshape(tuple(count * n for count, n in pairs)))

    def repeat_interleave(self: Tensor, repeats: Size, dim: int | None = None) -> Tensor:
        """Repeats each element where it stands. With no `dim`, the result is flat."""
        x = self.flatten() if dim is None or not self.ndim else self
        after = to_axis(dim or 0, x._shape) + 1
        shape = (*x._shape[:after], *to_shape([repeats]), *x._shape[after:])
        return x.unsqueeze(after).expand(shape).flatten(after - 1, after).clone()

    def meshgrid(self: Tensor, *others: Tensor, indexing: str = "ij") -> tuple[Tensor, ...]:
        """Each vector repeated along the others' axes. "xy" swaps the first two axes."""
        check_choice("meshgrid's indexing", indexing, ("ij", "xy"))
        vectors = _listed(self, others)
        for vector in vectors:
            if vector.ndim > 1:
                raise ShapeError(f"meshgrid takes vectors and scalars, not shape {vector.shape}")
        axes = list(range(len(vectors)))
        if indexing == "xy":
            axes[:2] = axes[:2][::-1]
        shape = [vectors[i]._numel() for i in axes]
        trailing = [(1,) * (len(axes) - axis - 1) for axis in axes]
        lines = [v.reshape(v._numel(), *ones) for v, ones in zip(vectors, trailing, strict=True)]
        return tuple(line.expand(shape).clone() for line in lines)

    # ---- Joining ----

    def cat(self: Tensor, *others: Tensor, dim: int = 0) -> Tensor:
        """Joins tensors along an axis that they have."""
        tensors = _listed(self, others)
        if not tensors[0].ndim:
            raise ShapeError("cannot join tensors of shape (): use stack")
        dtype = concrete(promote(*(t.dtype for t in tensors)))
        axis = to_axis(dim, first := tensors[0]._shape)
        parts = tuple(_fitted_around(t._value.cast(dtype), first, axis) for t in tensors)
        joined = Concat(tuple(part.placeholder for part in parts), axis)
        result: Tensor = tensors[0]._result(Record(joined, parts), *tensors)
        return result

    def stack(self: Tensor, *others: Tensor, dim: int = 0) -> Tensor:
        """Joins tensors of one shape along a new axis."""
        first, *rest = _listed(self, others)
        for other in rest:
            if not same_shape(other._shape, first._shape):
                raise ShapeError(f"cannot stack shapes {first.shape} and {other.shape}")
        result: Tensor = first.unsqueeze(dim).cat(*(t.unsqueeze(dim) for t in rest), dim=dim)
        return result

    def roll(self: Tensor, shifts: Ints, dims: Axes = None) -> Tensor:
        """Shifts elements towards the end, and around. With no `dims`, as if it were flat."""
        amounts, axes = unpacked([shifts]), unpacked([0 if dims is None else dims])
        if len(amounts) != len(axes):
            raise ShapeError(f"roll needs as many shifts as dims, not {shifts} and {dims}")
        x = self.flatten() if dims is None or not self.ndim else self
        for amount, dim in zip(map(to_size, amounts), axes, strict=True):
            axis, length = x._axis_to_cut(dim)
            if at_least(length, 1) and not equal(moved := _wrapped(amount, length), 0):
                head, tail = x.split([length - moved, moved], axis)
                x = tail.cat(head, dim=axis)
        return x.reshape(self._shape).clone()

    # ---- Diagonals and triangles ----

    def diag(self: Tensor, diagonal: int = 0) -> Tensor:
        """A matrix with this vector on a diagonal, or a copy of this matrix's diagonal."""
        if self.ndim == 2:
            return self.diagonal(diagonal).clone()
        if self.ndim != 1:
            raise ShapeError(f"diag takes a vector or a matrix, not shape {self._shape}")
        diagonal = to_int(diagonal)
        rows = self.pad((max(-diagonal, 0), max(diagonal, 0)))
        square = rows.unsqueeze(1).expand(-1, rows._shape[0])
        return self._result(square._diagonal_numbers().eq(diagonal).where(square._value, 0))

    def triu(self: Tensor, diagonal: Size = 0) -> Tensor:
        """Zeroes what is below this diagonal of the last two axes."""
        return self._triangle(diagonal, upper=True)

    def tril(self: Tensor, diagonal: Size = 0) -> Tensor:
        """Zeroes what is above this diagonal of the last two axes."""
        return self._triangle(diagonal, upper=False)

    def _triangle(self: Tensor, diagonal: Size, upper: bool) -> Tensor:
        if self.ndim < 2:
            raise ShapeError(f"a triangle needs at least two axes, but the shape is {self._shape}")
        limit = to_size(diagonal)
        numbers = self._diagonal_numbers(limit)
        return self._result((numbers >= limit if upper else numbers <= limit).where(self._value, 0))

    def _diagonal_numbers(self: Tensor, compared_with: Size = 0) -> Record:
        """Each element's column minus its row, in a dtype that also holds `compared_with`."""
        sizes = (*self._shape[-2:], compared_with)
        fits = all(at_least(n, -int(int32.max)) and at_least(int(int32.max), n) for n in sizes)
        dtype = int32 if fits else int64
        row, column = (positions(self._shape, self.ndim - i, dtype) for i in (2, 1))
        return column - row


def _fitted_around(x: Record, shape: Shape, axis: int) -> Record:
    """With the sizes of `shape` outside `axis`, if it has their values."""
    if len(x.shape) != len(shape):
        return x
    wanted = with_axis(shape, axis, x.shape[axis])
    return x.fitted(wanted) if same_shape(x.shape, wanted) else x


def _wrapped(amount: Size, length: Size) -> Size:
    """amount % length, with no division where it is within one turn."""
    if at_least(amount, -length) and not at_least(amount, length):
        return amount if at_least(amount, 0) else amount + length
    return amount % length


def _positive_part(size: Size) -> Size:
    return 0 if high(size) <= 0 or not at_least(size, 0) else size


def _listed(first: Any, others: Sequence[Any]) -> tuple[Any, ...]:
    """Accepts `a.cat(b)`, `Tensor.cat(a, b)` and `Tensor.cat([a, b])`."""
    tensors = unpacked((first, *others))
    if not tensors or not all(isinstance(t, TensorBase) for t in tensors):
        raise TypeError("expected one or more tensors; give any options as keywords, as in `dim=0`")
    return tensors
