"""Tensor methods that rearrange elements. Most give views, which share the Storage."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Self

from weftgrad.errors import ShapeError
from weftgrad.graph.primitives import Concat
from weftgrad.graph.views import Expand, Unfold
from weftgrad.ir.dtype import Number
from weftgrad.ir.index import Size, ceil_div, divide_exactly, prod
from weftgrad.tensor.arguments import (
    at_least,
    to_axes,
    to_axis,
    to_int,
    to_shape,
    to_size,
    unpacked,
)
from weftgrad.tensor.core import Core
from weftgrad.tensor.promotion import concrete, promote, weakfloat
from weftgrad.tensor.record import Record, apply

Pairs = Sequence[tuple[Size, Size] | None]


class Movement(Core):
    def reshape(self, *shape: Any) -> Self:
        """One size may be -1, to be inferred. None keeps the size of that axis."""
        given = unpacked(shape)
        sizes = [self.shape[i] if n is None else to_size(n) for i, n in enumerate(given)]
        if sizes.count(-1) == 1:
            known = prod(n for n in sizes if n != -1)
            inferred = None if known == 0 else divide_exactly(self.numel(), known)
            if inferred is None:
                raise ShapeError(f"cannot reshape {self.shape} to {given}: no size fits for -1")
            sizes[sizes.index(-1)] = inferred
        if not all(at_least(n, 0) for n in sizes):
            raise ShapeError(
                f"cannot reshape {self.shape} to {given}: only one size may be -1, and none less"
            )
        return self._view(self._value.reshape(tuple(sizes)))

    def view(self, *shape: Any) -> Self:
        return self.reshape(*shape)

    def expand(self, *shape: Any) -> Self:
        """Repeats axes of size 1, and adds leading axes. -1 or None keeps a size."""
        given = unpacked(shape)
        if len(given) < self.ndim:
            raise ShapeError(f"cannot expand {self.shape} to {given}, which has fewer axes")
        x = (
            self
            if len(given) == self.ndim
            else self.reshape((1,) * (len(given) - self.ndim) + self.shape)
        )
        sizes = to_shape(
            [[old if n is None or n == -1 else n for old, n in zip(x.shape, given, strict=True)]]
        )
        if any(old not in (1, new) for old, new in zip(x.shape, sizes, strict=True)):
            raise ShapeError(
                f"cannot expand {self.shape} to {given}: only an axis of size 1 can grow"
            )
        return x._view(apply(Expand, [x._value], sizes))

    def permute(self, *order: Any) -> Self:
        return self._view(
            self._value.permute(tuple(to_axis(i, self.shape) for i in unpacked(order)))
        )

    def transpose(self, dim0: int = 1, dim1: int = 0) -> Self:
        a, b = to_axis(dim0, self.shape), to_axis(dim1, self.shape)
        return self.permute([b if i == a else a if i == b else i for i in range(self.ndim)])

    @property
    def T(self) -> Self:
        """The first two axes swapped. A vector or a scalar stays as it is."""
        return self.transpose() if self.ndim > 1 else self.reshape(self.shape)

    def _slice(self, axis: int, start: Size, count: Size, step: int = 1) -> Self:
        if (start, count, step) == (0, self.shape[axis], 1):
            return self
        return self._view(self._value.slice(axis, start, count, step))

    def _move_axis(self, axis: int, to: int) -> Self:
        order = [i for i in range(self.ndim) if i != axis % self.ndim]
        order.insert(to % self.ndim, axis)
        return self.permute(order)

    def flip(self, *axes: Any) -> Self:
        for axis in to_axes(unpacked(axes), self.shape):
            self = self._slice(axis, self.shape[axis] - 1, self.shape[axis], -1)
        return self

    def squeeze(self, dim: int | None = None) -> Self:
        axes = to_axes(dim, self.shape)
        return self.reshape([n for i, n in enumerate(self.shape) if n != 1 or i not in axes])

    def unsqueeze(self, dim: int) -> Self:
        axis = to_axis(dim, self.shape, extra=1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        first, stop = to_axis(start_dim, self.shape), to_axis(end_dim, self.shape) + 1
        if first >= stop:
            raise ShapeError(f"cannot flatten {self.shape} from axis {start_dim} back to {end_dim}")
        return self.reshape(*self.shape[:first], prod(self.shape[first:stop]), *self.shape[stop:])

    def unflatten(self, dim: int, sizes: Sequence[Size]) -> Self:
        axis = to_axis(dim, self.shape)
        return self.reshape(*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def _pairs(self, pairs: Pairs, absent: Sequence[tuple[Size, Size]]) -> list[tuple[Size, Size]]:
        if len(pairs) != self.ndim or any(pair is not None and len(pair) != 2 for pair in pairs):
            raise ShapeError(f"shape {self.shape} needs a pair or None for each axis, not {pairs}")
        given = (pair or default for pair, default in zip(pairs, absent, strict=True))
        return [(to_size(a), to_size(b)) for a, b in given]

    def shrink(self, pairs: Pairs) -> Self:
        """Keeps [start, stop) of each axis. None keeps all of it."""
        shape = self.shape
        for axis, (start, stop) in enumerate(self._pairs(pairs, [(0, n) for n in shape])):
            if not (at_least(start, 0) and at_least(stop, start) and at_least(shape[axis], stop)):
                raise ShapeError(f"cannot shrink {shape} to {pairs}: out of bounds on axis {axis}")
            self = self._slice(axis, start, stop - start)
        return self

    def shrink_to(self, *shape: Any) -> Self:
        return self.shrink([None if n is None else (0, n) for n in unpacked(shape)])

    def pad_to(self, *shape: Any) -> Self:
        sizes = unpacked(shape)
        if len(sizes) != self.ndim or not all(
            n is None or at_least(n, old) for n, old in zip(sizes, self.shape, strict=True)
        ):
            raise ShapeError(f"cannot pad {self.shape} to {sizes}")
        return self.pad(
            [None if n is None else (0, n - old) for n, old in zip(sizes, self.shape, strict=True)]
        )

    def pad(self, padding: Sequence[Any], mode: str = "constant", value: Number = 0.0) -> Self:
        """Takes (before, after) or None for each axis, or a flat list that starts at the last axis.

        A negative amount cuts. `mode` is constant, reflect, replicate or circular.
        """
        if mode not in ("constant", "reflect", "replicate", "circular"):
            raise ValueError(
                f"padding mode {mode!r} is not constant, reflect, replicate or circular"
            )
        if not any(item is None or isinstance(item, Sequence) for item in padding):
            if len(padding) % 2 or len(padding) > 2 * self.ndim:
                raise ShapeError(
                    f"flat padding for {self.shape} needs two numbers an axis, not {padding}"
                )
            pairs = list(zip(padding[::2], padding[1::2], strict=True))[::-1]
            padding = [None] * (self.ndim - len(pairs)) + pairs
        asked = self._pairs(padding, [(0, 0)] * self.ndim)
        widths = tuple((a if at_least(a, 0) else 0, b if at_least(b, 0) else 0) for a, b in asked)
        if mode == "constant":
            dtype = self._value.dtype
            if not dtype.is_float and not float(value).is_integer():
                dtype = concrete(weakfloat)
            padded = self._result(self._value.cast(dtype).pad(widths, value))
        else:
            padded = self.clone()
            for axis, (before, after) in enumerate(widths):
                padded = padded._extend(axis, before, after, mode)
        cuts = zip(widths, asked, padded.shape, strict=True)
        return padded.shrink([(grown[0] - a, n - grown[1] + b) for grown, (a, b), n in cuts])

    def _extend(self, axis: int, before: Size, after: Size, mode: str) -> Self:
        if before == after == 0:
            return self
        n = self.shape[axis]
        limit = {"reflect": n - 1, "circular": n, "replicate": (before + after) * min(n, 1)}[mode]
        if not (at_least(limit, before) and at_least(limit, after)):
            raise ShapeError(f"cannot {mode}-pad an axis of size {n} by ({before}, {after})")
        if mode == "reflect":
            head, tail = self._slice(axis, before, before, -1), self._slice(axis, n - 2, after, -1)
        elif mode == "circular":
            head, tail = self._slice(axis, n - before, before), self._slice(axis, 0, after)
        else:
            head = self._slice(axis, 0, 1).repeat_interleave(before, axis)
            tail = self._slice(axis, n - 1, 1).repeat_interleave(after, axis)
        return head.cat(self, tail, dim=axis)

    def repeat(self, *repeats: Any) -> Self:
        counts = to_shape(repeats)
        if len(counts) < self.ndim:
            raise ShapeError(f"shape {self.shape} needs a count for every axis, not {counts}")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self.shape, strict=True))
        spread = self._value.reshape(tuple(size for _, n in pairs for size in (1, n)))
        tiled = spread.expand(tuple(itertools.chain(*pairs)))
        return self._result(tiled.reshape(tuple(count * n for count, n in pairs)))

    def repeat_interleave(self, repeats: Size, dim: int | None = None) -> Self:
        x = self.flatten() if dim is None or not self.ndim else self
        axis = to_axis(dim or 0, x.shape)
        spread = x.unsqueeze(axis + 1).expand(
            *x.shape[: axis + 1], *to_shape([repeats]), *x.shape[axis + 1 :]
        )
        return spread.flatten(axis, axis + 1).clone()

    def unfold(self, dim: int, size: int, step: int) -> Self:
        """Windows of `size` along `dim`, `step` apart, each along a new last axis."""
        x = self if self.ndim else self.reshape(1)
        axis, size, step = to_axis(dim, x.shape), to_int(size), to_int(step)
        if step < 1 or size < 0 or not at_least(x.shape[axis], size):
            raise ShapeError(
                f"cannot take windows of {size}, {step} apart, on axis {dim} of {self.shape}"
            )
        windows = x._view(apply(Unfold, [x._value], axis, size, step, 1))
        return windows if self.ndim else windows._slice(0, 0, 1).reshape(size)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        axis = to_axis(dim, self.shape)
        length = to_int(self.shape[axis])
        if not isinstance(sizes, Sequence):
            if sizes < 0 or (sizes == 0 and length):
                raise ShapeError(f"cannot split an axis of size {length} into parts of {sizes}")
            sizes = [
                min(sizes, length - start) for start in range(0, max(length, 1), max(sizes, 1))
            ]
        if sum(sizes) != length or min(sizes, default=0) < 0:
            raise ShapeError(f"cannot split an axis of size {length} into parts of {sizes}")
        starts = itertools.accumulate(sizes, initial=0)
        return tuple(
            self._slice(axis, to_int(i), to_int(n)) for i, n in zip(starts, sizes, strict=False)
        )

    def chunk(self, chunks: int, dim: int = 0) -> list[Self]:
        """At most `chunks` parts of equal size, but for a smaller last one."""
        if chunks < 1:
            raise ShapeError(f"cannot cut {self.shape} into {chunks} chunks")
        size = to_int(ceil_div(self.size(dim), chunks))
        return list(self.split(size or [0] * chunks, dim))

    def cat(self, *others: Self, dim: int = 0) -> Self:
        tensors = _listed(self, others)
        if not tensors[0].ndim:
            raise ShapeError("cannot join scalars: use stack")
        dtype = concrete(promote(*(t.dtype for t in tensors)))
        parts = tuple(t._value.cast(dtype) for t in tensors)
        joined = Concat(tuple(part.hole for part in parts), to_axis(dim, tensors[0].shape))
        result: Self = tensors[0]._result(Record(joined, parts), *tensors)
        return result

    def stack(self, *others: Self, dim: int = 0) -> Self:
        first, *rest = _listed(self, others)
        for other in rest:
            if other.shape != first.shape:
                raise ShapeError(f"cannot stack shapes {first.shape} and {other.shape}")
        result: Self = first.unsqueeze(dim).cat(*(t.unsqueeze(dim) for t in rest), dim=dim)
        return result


def _listed(first: Any, others: Sequence[Any]) -> tuple[Any, ...]:
    """Accepts `a.cat(b)`, `Tensor.cat(a, b)` and `Tensor.cat([a, b])`."""
    tensors = unpacked((first, *others))
    if not tensors or not all(isinstance(t, Core) for t in tensors):
        raise TypeError("expected one or more tensors to join; give the axis as `dim=`")
    return tensors
