"""Views: tensors whose elements are those of another, found by index arithmetic.

Each view says where its element at some coordinates comes from. Following that down a chain of
views gives one index expression and one validity mask.
"""

from __future__ import annotations

from weftgrad.errors import ShapeError
from weftgrad.ir.coordinates import reshape_coordinates
from weftgrad.ir.dtype import int64
from weftgrad.ir.expr import Expr, IndexValue, all_of, common_dtype, within
from weftgrad.ir.index import Bound, Shape, Size, add, hint, prod, symbols_of
from weftgrad.ir.node import ir_node


def with_axis(values: Shape, axis: int, value: Size) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


class View(Expr):
    """Computes nothing and has no buffer: lowering folds it into its reader's addresses."""

    source: Expr

    def typed(self, shape: Shape) -> None:
        self.derive(dtype=self.source.dtype, shape=shape)

    def locate(self, at: Shape) -> Shape:
        """The coordinates in `source` of the element at `at`."""
        raise NotImplementedError


@ir_node
class Reshape(View):
    """As recorded, its two volumes may be equal only by value. See `lazy/unification.py`."""

    source: Expr
    shape: Shape

    def infer(self) -> None:
        gap = (old := prod(self.source.shape)) - (new := prod(self.shape))
        if hint(gap) and all(type(symbol) is Bound for symbol in symbols_of(gap)):
            raise ShapeError(
                f"cannot reshape {self.source.shape} to {self.shape}: {old} elements, not {new}"
            )
        self.typed(self.shape)

    @property
    def is_exact(self) -> bool:
        return prod(self.source.shape) == prod(self.shape)

    def locate(self, at: Shape) -> Shape:
        return reshape_coordinates(at, self.shape, self.source.shape)


@ir_node
class Permute(View):
    source: Expr
    order: tuple[int, ...]

    def infer(self) -> None:
        if sorted(self.order) != list(range(len(self.source.shape))):
            raise ShapeError(f"{self.order} is not an order of the axes of {self.source.shape}")
        self.typed(tuple(self.source.shape[axis] for axis in self.order))

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(self.order.index(axis) for axis in range(len(self.order)))

    def locate(self, at: Shape) -> Shape:
        return tuple(at[axis] for axis in self.inverse)


@ir_node
class Expand(View):
    """Repeats the axes of size one."""

    source: Expr
    shape: Shape

    def infer(self) -> None:
        old, new = self.source.shape, self.shape
        if len(old) != len(new) or any(a not in (1, b) for a, b in zip(old, new, strict=True)):
            raise ShapeError(f"cannot expand {old} to {new}: only an axis of size 1 can grow")
        self.typed(new)

    def locate(self, at: Shape) -> Shape:
        return tuple(0 if n == 1 else i for i, n in zip(at, self.source.shape, strict=True))


@ir_node
class Slice(View):
    """`count` elements along `axis`, `step` apart. A negative step flips.

    `start` is a scalar input and not an attribute, so that it can become a launch argument.
    """

    source: Expr
    start: Expr
    axis: int
    count: Size
    step: int

    def infer(self) -> None:
        self.typed(with_axis(self.source.shape, self.axis, self.count))

    def locate(self, at: Shape, start: Size = 0) -> Shape:
        return with_axis(at, self.axis, start + at[self.axis] * self.step)


@ir_node
class Pad(View):
    source: Expr
    fill: Expr
    widths: tuple[tuple[Size, Size], ...]  # Before and after each axis; never negative.

    def infer(self) -> None:
        common_dtype(self.source, self.fill)
        pairs = zip(self.source.shape, self.widths, strict=True)
        self.typed(tuple(before + n + after for n, (before, after) in pairs))

    def locate(self, at: Shape) -> Shape:
        return tuple(i - before for i, (before, _) in zip(at, self.widths, strict=True))

    def is_inside(self, at: Shape) -> Expr:
        axes = zip(self.locate(at), self.source.shape, self.widths, strict=True)
        return all_of(*(within(i, 0, n) for i, n, width in axes if width != (0, 0)))


def window_count(length: Size, size: Size, step: int, dilation: int) -> Size:
    """How many whole windows fit in `length`."""
    count = (length - dilation * (size - 1) - 1) // step + 1
    return max(count, 0) if isinstance(count, int) else count


@ir_node
class Unfold(View):
    """Sliding windows: `axis` counts the windows, and a new last axis runs within each."""

    source: Expr
    axis: int
    size: Size
    step: int
    dilation: int

    def infer(self) -> None:
        count = window_count(self.source.shape[self.axis], self.size, self.step, self.dilation)
        self.typed((*with_axis(self.source.shape, self.axis, count), self.size))

    def locate(self, at: Shape) -> Shape:
        return with_axis(at[:-1], self.axis, at[self.axis] * self.step + at[-1] * self.dilation)


@ir_node
class Strided(View):
    """A vector's elements at any strides, which is how other libraries describe their memory."""

    source: Expr
    shape: Shape
    strides: Shape

    def infer(self) -> None:
        self.typed(self.shape)

    def locate(self, at: Shape) -> Shape:
        return (add(*(i * stride for i, stride in zip(at, self.strides, strict=True))),)


@ir_node
class After(View):
    """The same elements, to be read only once `trigger` has been computed.

    Work on it is not shared with equal work on `source`, which is how a checkpoint recomputes.
    """

    source: Expr
    trigger: Expr

    def infer(self) -> None:
        self.typed(self.source.shape)

    def locate(self, at: Shape) -> Shape:
        return at


def sliced(x: Expr, axis: int, start: Size, count: Size, step: int = 1) -> Expr:
    return Slice(x, IndexValue.make(start, int64), axis, count, step)
