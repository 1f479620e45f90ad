"""Tensor methods that give views: they share the Storage, so a write to one is seen by all.

Each gives a new Tensor, even where it has nothing to change.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from weftgrad.errors import ShapeError
from weftgrad.ir.graph.views import Expand, Unfold
from weftgrad.ir.index import Shape, Size, add, ceil_div, divide_exactly, prod
from weftgrad.lazy.record import apply
from weftgrad.lazy.sizes import at_least, equal
from weftgrad.tensor.arguments import (
    Axes,
    Ints,
    axis_or_dim,
    broadcasts_to,
    is_repeated,
    to_axes,
    to_axis,
    to_int,
    to_shape,
    to_size,
    unpacked,
)
from weftgrad.tensor.formulas import parse_rearrange

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

Pairs = Sequence[tuple[Size, Size] | None]


class ViewMixin:
    # ---- Another shape ----

    def reshape(self: Tensor, shape: Any = (), *more: Any) -> Tensor:
        """One size may be -1, to be inferred. None keeps the size of that axis."""
        given = unpacked((shape, *more))
        kept = [self._shape[i] if n is None and i < self.ndim else n for i, n in enumerate(given)]
        result = self._value.reshape(_inferred(self._shape, kept))
        if result.op.free:  # It was checked by the sizes' values, so this only records the guard.
            equal(prod(result.shape), self._numel())
        return self._view(result)

    def view(self: Tensor, shape: Any = (), *more: Any) -> Tensor:
        """The same as `reshape`."""
        return self.reshape(shape, *more)

    def squeeze(self: Tensor, dim: Axes = None) -> Tensor:
        """Drops the axes of size 1 among `dim`, by default among all."""
        axes = [axis for axis in to_axes(dim, self._shape) if equal(self._shape[axis], 1)]
        return self.reshape([n for i, n in enumerate(self._shape) if i not in axes])

    def unsqueeze(self: Tensor, dim: int) -> Tensor:
        axis = to_axis(dim, self._shape, extra=1)
        return self.reshape(*self._shape[:axis], 1, *self._shape[axis:])

    def flatten(self: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """Merges the axes from `start_dim` to `end_dim`, both included."""
        first, stop = to_axis(start_dim, self._shape), to_axis(end_dim, self._shape) + 1
        if first >= stop:
            raise ShapeError(
                f"cannot flatten {self._shape} from axis {start_dim} back to {end_dim}"
            )
        return self.reshape(
            *self._shape[:first], prod(self._shape[first:stop]), *self._shape[stop:]
        )

    def unflatten(self: Tensor, dim: int, sizes: Sequence[Size]) -> Tensor:
        """Splits an axis. One of `sizes` may be -1."""
        axis = to_axis(dim, self._shape)
        parts = _inferred(self._shape[axis : axis + 1], sizes)
        if not self.ndim or not equal(prod(parts), self._shape[axis]):
            raise ShapeError(f"cannot unflatten axis {dim} of {self._shape} into {sizes}")
        return self.reshape(*self._shape[:axis], *parts, *self._shape[axis + 1 :])

    def expand(self: Tensor, shape: Any = (), *more: Any) -> Tensor:
        """Repeats axes of size 1, and adds leading axes. -1 or None keeps a size."""
        given = unpacked((shape, *more))
        if len(given) < self.ndim:
            raise ShapeError(f"cannot expand {self._shape} to {given}, which has fewer axes")
        old = (1,) * (len(given) - self.ndim) + self._shape
        sizes = to_shape([old[i] if n is None or n == -1 else n for i, n in enumerate(given)])
        if not broadcasts_to(old, sizes):
            raise ShapeError(f"cannot expand {self._shape} to {given}: only a size of 1 can grow")
        fitting = tuple([1 if is_repeated(n, to) else to for n, to in zip(old, sizes, strict=True)])
        x = self if fitting == self._shape else self.reshape(fitting)
        return x._view(apply(Expand, [x._value], sizes))

    # ---- Another order ----

    def permute(self: Tensor, order: Any = (), *more: Any) -> Tensor:
        axes = tuple(to_axis(i, self._shape) for i in unpacked((order, *more)))
        return self._view(self._value.permute(axes))

    def transpose(self: Tensor, dim0: int = 1, dim1: int = 0) -> Tensor:
        a, b = to_axis(dim0, self._shape), to_axis(dim1, self._shape)
        return self.permute([b if i == a else a if i == b else i for i in range(self.ndim)])

    @property
    def T(self: Tensor) -> Tensor:
        """The first two axes swapped. A vector or a scalar stays as it is."""
        return self.transpose() if self.ndim > 1 else self.reshape(self._shape)

    def _move_axis(self: Tensor, axis: int, to: int) -> Tensor:
        return self._view(self._value.move_axis(axis % self.ndim, to % self.ndim))

    @axis_or_dim
    def flip(self: Tensor, axis: Ints, *more: int) -> Tensor:
        x = self
        for i in to_axes(unpacked((axis, *more)), self._shape):
            x = x._slice(i, x._shape[i] - 1, x._shape[i], -1)
        return self._own_view(x)

    def rearrange(self: Tensor, formula: str, **sizes: Size) -> Tensor:
        """Splits, reorders and merges axes by name: `rearrange("b (h w) -> h b w", h=2)`."""
        before, after = parse_rearrange(formula, self._shape)
        names = list(itertools.chain(*before))
        for name in sizes.keys() - set(names):
            raise ShapeError(f"a size is given for {name!r}, which is not in {formula!r}")
        known = dict(zip(sizes, to_shape(list(sizes.values())), strict=True))
        for group, size in zip(before, self._shape, strict=True):
            unknown = [name for name in group if name not in known]
            given = prod(known[name] for name in group if name in known)
            if len(unknown) == 1:
                rest = _quotient(size, given)
            else:
                rest = 1 if not unknown and equal(given, size) else None
            if rest is None:
                problem = f"an axis of {size} does not split into {group} given the sizes {sizes}"
                raise ShapeError(f"cannot rearrange {self._shape} by {formula!r}: {problem}")
            known |= dict.fromkeys(unknown, rest)
        split = self.reshape([known[name] for name in names])
        moved = split.permute([names.index(name) for name in itertools.chain(*after)])
        return moved.reshape([prod(known[name] for name in group) for group in after])

    # ---- Some of the elements ----

    def _slice(self: Tensor, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
        """A strided slice of one axis. It gives `self` if that selects everything."""
        if (start, count, step) == (0, self._shape[axis], 1):
            return self
        return self._view(self._value.slice(axis, start, count, step))

    def _own_view(self: Tensor, view: Tensor) -> Tensor:
        """`view`, or a new one if it is `self`, so as not to share `grad` and `requires_grad`."""
        return self._view(self._value) if view is self else view

    def _pairs(
        self: Tensor, pairs: Pairs, absent: Sequence[tuple[Size, Size]]
    ) -> list[tuple[Size, Size]]:
        well_formed = all(p is None or (isinstance(p, Sequence) and len(p) == 2) for p in pairs)
        if len(pairs) != self.ndim or not well_formed:
            raise ShapeError(f"shape {self._shape} needs a pair or None for each axis, not {pairs}")
        given = (pair or default for pair, default in zip(pairs, absent, strict=True))
        return [(to_size(a), to_size(b)) for a, b in given]

    def shrink(self: Tensor, pairs: Pairs) -> Tensor:
        """Keeps [start, stop) of each axis. None keeps all of it."""
        x, shape = self, self._shape
        for axis, (start, stop) in enumerate(self._pairs(pairs, [(0, n) for n in shape])):
            if not (at_least(start, 0) and at_least(stop, start) and at_least(shape[axis], stop)):
                raise ShapeError(f"cannot shrink {shape} to {pairs}: out of bounds on axis {axis}")
            x = x._slice(axis, start, stop - start)
        return self._own_view(x)

    def shrink_to(self: Tensor, shape: Any = (), *more: Any) -> Tensor:
        """Keeps the start of each axis. None keeps all of it."""
        return self.shrink([None if n is None else (0, n) for n in unpacked((shape, *more))])

    def split(self: Tensor, sizes: Size | Sequence[Size], dim: int = 0) -> tuple[Tensor, ...]:
        """Into parts of these sizes, or of this size but for a smaller last one."""
        axis, length = self._axis_to_cut(dim)
        if isinstance(sizes, Sequence):
            counts = list(map(to_size, sizes))
        else:
            size, counts, rest = to_size(sizes), [], length
            while at_least(size, 1) and at_least(rest, size + 1):
                counts, rest = [*counts, size], rest - size
            counts.append(rest if at_least(size, rest) else size)
        if not (equal(add(*counts), length) and all(at_least(n, 0) for n in counts)):
            raise ShapeError(f"cannot split axis {dim} of {self._shape} into parts of {sizes}")
        parts = zip(itertools.accumulate([0, *counts]), counts, strict=False)
        return tuple(self._own_view(self._slice(axis, start, count)) for start, count in parts)

    def chunk(self: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
        """At most `chunks` parts of equal size, but for a smaller last one."""
        if to_int(chunks) < 1:
            raise ShapeError(f"cannot cut {self._shape} into {chunks} chunks")
        _, length = self._axis_to_cut(dim)
        size = ceil_div(length, chunks := to_int(chunks))
        return list(self.split(size if at_least(size, 1) else [0] * chunks, dim))

    def _axis_to_cut(self: Tensor, dim: int) -> tuple[int, Size]:
        """The normalised axis and its length."""
        if not self.ndim:
            raise ShapeError(f"cannot cut shape () along axis {dim}: it has no axes")
        axis = to_axis(dim, self._shape)
        return axis, self._shape[axis]

    def unfold(self: Tensor, dim: int, size: int, step: int) -> Tensor:
        """Windows of `size` along `dim`, `step` apart, each along a new last axis."""
        x = self if self.ndim else self.reshape(1)
        axis, size, step = to_axis(dim, x._shape), to_int(size), to_int(step)
        if step < 1 or size < 0 or not at_least(x._shape[axis], size):
            asked = f"windows of {size}, {step} apart"
            raise ShapeError(f"cannot take {asked}, on axis {dim} of {self._shape}")
        windows = x._view(apply(Unfold, [x._value], axis, size, step, 1))
        return windows if self.ndim else windows._slice(0, 0, 1).reshape(size)

    def diagonal(self: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
        """The elements at i along `dim1` and i + offset along `dim2`, as a new last axis."""
        a, b = to_axis(dim1, self._shape), to_axis(dim2, self._shape)
        if a == b:
            raise ShapeError(f"a diagonal of {self._shape} needs two axes, not {dim1} and {dim2}")
        others = [i for i in range(self.ndim) if i not in (a, b)]
        rows, columns, offset = to_int(self._shape[a]), to_int(self._shape[b]), to_int(offset)
        row, column = max(-offset, 0), max(offset, 0)
        count = max(0, min(rows - row, columns - column))
        flat = self.permute(*others, a, b).flatten(-2)
        return flat._slice(len(others), row * columns + column if count else 0, count, columns + 1)


def _inferred(shape: Shape, given: Sequence[Any]) -> Shape:
    """`given`, with its -1 replaced by the size that keeps the element count of `shape`."""
    sizes = list(map(to_size, given))
    if sizes.count(-1) == 1:
        known = prod(n for n in sizes if n != -1)
        missing = _quotient(prod(shape), known)
        if missing is None:
            raise ShapeError(f"cannot reshape {shape} to {tuple(given)}: no size fits for -1")
        sizes[sizes.index(-1)] = missing
    if not all(at_least(n, 0) for n in sizes):
        problem = "only one size may be -1, and none less"
        raise ShapeError(f"cannot reshape {shape} to {tuple(given)}: {problem}")
    return tuple(sizes)


def _quotient(size: Size, by: Size) -> Size | None:
    """None unless it is a whole number."""
    if not at_least(by, 1):
        return None
    exact = divide_exactly(size, by)
    return size // by if exact is None and equal(size % by, 0) else exact
