"""Tensor methods that resample an image: pooling, unpooling and interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from weftgrad.errors import ShapeError
from weftgrad.ir.dtype import Number, float32, float64, int64
from weftgrad.ir.expr import Op
from weftgrad.ir.graph.primitives import Gather, Iota
from weftgrad.ir.graph.views import Unfold, with_axis
from weftgrad.ir.index import Shape, Size, ceil_div, prod
from weftgrad.lazy.record import Record, apply, full
from weftgrad.lazy.sizes import at_least, equal, position_type, same_shape
from weftgrad.tensor.arguments import Ints, check_choice, padding_pairs, per_axis, to_shape

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

# Beyond this length, a float32 has too few bits for a place between two elements.
LONGEST_FOR_FLOAT32 = 2**16


class PoolingMixin:
    def max_pool2d(
        self: Tensor,
        kernel_size: Ints = (2, 2),
        stride: Ints | None = None,
        dilation: Ints = 1,
        padding: Ints = 0,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """Over as many last axes as `kernel_size` has. Equal maxima share the gradient.

        `return_indices` also gives the position of each first maximum in the flattened image.
        """
        windows = _Windows(self._shape, kernel_size, stride, dilation, padding, ceil_mode)
        x = windows.unfold(self._value, self._value.dtype.min)
        best = windows.fold(Op.MAX, x)
        if not return_indices:
            return self._result(best)
        area = prod(windows.image)
        dtype = position_type(area)
        places = windows.unfold(Record(Iota(area, dtype)).reshape(windows.image), dtype.max)
        spread = best.reshape(best.shape + (1,) * windows.rank).expand(x.shape)
        candidates = (x.eq(spread) | x.ne(x)).where(places.expand(x.shape), dtype.max)
        return self._result(best), self._result(windows.fold(Op.MIN, candidates))

    def avg_pool2d(
        self: Tensor,
        kernel_size: Ints = (2, 2),
        stride: Ints | None = None,
        dilation: Ints = 1,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Tensor:
        """Over as many last axes as `kernel_size` has."""
        windows = _Windows(self._shape, kernel_size, stride, dilation, padding, ceil_mode)
        x, dtype = self._widened()
        total = windows.fold(Op.ADD, windows.unfold(x, 0))
        counted = windows.unfold(full(windows.image, 1, x.dtype), int(count_include_pad), beyond=0)
        return self._result((total / windows.fold(Op.ADD, counted).expand(total.shape)).cast(dtype))

    def max_unpool2d(
        self: Tensor,
        indices: Tensor,
        kernel_size: Ints = (2, 2),
        stride: Ints | None = None,
        dilation: Ints = 1,
        padding: Ints = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        """Puts maxima back where `max_pool2d` found them, in an image of zeros."""
        if not same_shape(indices._shape, self._shape):
            raise ShapeError(
                f"indices of shape {indices._shape} do not fit maxima of {self._shape}"
            )
        axes = _window_axes(self._shape, kernel_size, stride, dilation, padding)
        rank = len(axes)
        if output_size is None:
            pairs = zip(self._shape[-rank:], axes, strict=True)
            output_size = [(n - 1) * s + (k - 1) * d + 1 - sum(p) for n, (k, s, d, p) in pairs]
        elif len(output_size) not in (rank, self.ndim):
            raise ShapeError(f"cannot unpool {rank} axes of {self._shape} to {tuple(output_size)}")
        image = to_shape(output_size[-rank:])
        zeros = self._result(full((*self._shape[:-rank], prod(image)), 0, self._value.dtype))
        return zeros.scatter(-1, indices.flatten(-rank), self.flatten(-rank)).unflatten(-1, image)

    def interpolate(
        self: Tensor, size: Ints, mode: str = "linear", align_corners: bool = False
    ) -> Tensor:
        """Resizes as many last axes as `size` has. `mode` is linear, nearest or nearest-exact."""
        check_choice("interpolate's mode", mode, ("linear", "nearest", "nearest-exact"))
        if align_corners and mode != "linear":
            raise ShapeError(f"align_corners goes with the mode 'linear', not {mode!r}")
        sizes = to_shape([size])
        is_empty = not all(at_least(n, 1) for n in sizes + self._shape[-len(sizes) :])
        if not 0 < len(sizes) <= self.ndim or is_empty:
            raise ShapeError(f"cannot interpolate shape {self._shape} to the size {sizes}")
        dtype = self._value.dtype
        x = self._widened()[0] if mode == "linear" else self._value
        for axis, length in reversed(list(enumerate(sizes, self.ndim - len(sizes)))):
            if not equal(length, x.shape[axis]):
                x = _resized(x, axis, length, mode, align_corners)
        rounds = x.dtype.is_float and not dtype.is_float
        return self._result((x.unary(Op.ROUND) if rounds else x).cast(dtype))


def _resized(x: Record, axis: int, length: Size, mode: str, align_corners: bool) -> Record:
    """Places are rounded as torch rounds them, so that both pick the same neighbours."""
    old, shape = x.shape[axis], with_axis(x.shape, axis, length)
    is_wide = x.dtype is float64 or any(at_least(n, LONGEST_FOR_FLOAT32 + 1) for n in (old, length))
    i = Record(Iota(length, float64 if is_wide else float32))
    i = i.reshape((length,) + (1,) * (len(shape) - axis - 1))

    def at(place: Record) -> Record:
        index = place.cast(int64).binary(Op.MIN, old - 1)
        return apply(Gather, [x, index.expand(shape)], axis)

    def ratio(a: Size, b: Size) -> Record:
        return i.like(a / b) if isinstance(a, int) and isinstance(b, int) else i.like(a) / b

    if mode != "linear":
        return at((i + 0.5 if mode == "nearest-exact" else i) * ratio(old, length))
    if align_corners:
        place = i * (ratio(old - 1, length - 1) if at_least(length, 2) else 0)
    else:
        place = ((i + 0.5) * ratio(old, length) - 0.5).binary(Op.MAX, 0)
    left = place.unary(Op.FLOOR)
    share = (place - left).cast(x.dtype).expand(shape)
    return at(left) * (1 - share) + at(left + 1) * share


def _window_axes(
    shape: Shape, kernel_size: Ints, stride: Ints | None, dilation: Ints, padding: Ints
) -> list[tuple[int, int, int, tuple[int, int]]]:
    """The window's size, stride, dilation and padding along each pooled axis."""
    rank = len(kernel_size) if isinstance(kernel_size, Sequence) else 2
    if not 0 < rank <= len(shape):
        raise ShapeError(f"cannot pool shape {shape} over {rank} axes")
    taps = per_axis(kernel_size, rank, "kernel_size")
    steps = taps if stride is None else per_axis(stride, rank, "stride")
    gaps = per_axis(dilation, rank, "dilation")
    return list(zip(taps, steps, gaps, padding_pairs(padding, rank), strict=True))


class _Windows:
    """The windows of a pooling layer."""

    def __init__(
        self,
        shape: Shape,
        kernel_size: Ints,
        stride: Ints | None,
        dilation: Ints,
        padding: Ints,
        ceil_mode: bool,
    ) -> None:
        self.axes = _window_axes(shape, kernel_size, stride, dilation, padding)
        self.rank = len(self.axes)
        self.image = shape[-self.rank :]
        self.overhangs: list[Size] = []  # How far a last window reaches past the padding.
        for n, (taps, step, gap, (before, after)) in zip(self.image, self.axes, strict=True):
            span, length = (taps - 1) * gap + 1, before + n + after
            count = (ceil_div(length - span, step) if ceil_mode else (length - span) // step) + 1
            if ceil_mode and at_least((count - 1) * step, before + n):
                count -= 1  # A window may not start in the padding.
            if min(before, after) < 0 or max(before, after) >= span or not at_least(count, 1):
                asked = f"windows of {kernel_size} and padding {padding}"
                raise ShapeError(f"cannot pool shape {shape} with {asked}")
            reach = (count - 1) * step + span - length
            self.overhangs.append(reach if ceil_mode and at_least(reach, 0) else 0)

    def unfold(self, x: Record, padding: Number, beyond: Number | None = None) -> Record:
        """Each window along new last axes, with `padding` in the padding and `beyond` past it."""
        leading = len(x.shape) - self.rank
        unpadded = ((0, 0),) * leading
        x = x.pad(unpadded + tuple(widths for *_, widths in self.axes), padding)
        overhangs = unpadded + tuple((0, n) for n in self.overhangs)
        x = x.pad(overhangs, padding if beyond is None else beyond)
        for axis, (taps, step, gap, _) in enumerate(self.axes, leading):
            x = apply(Unfold, [x], axis, taps, step, gap)
        return x

    def fold(self, combiner: Op, windows: Record) -> Record:
        kept = len(windows.shape) - self.rank
        folded = windows.reduce(combiner, tuple(range(kept, kept + self.rank)))
        return folded.reshape(windows.shape[:kept])
