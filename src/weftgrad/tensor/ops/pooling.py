"""Tensor methods that pool the windows of an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from weftgrad.errors import ShapeError
from weftgrad.ir.dtype import Number, bool_, int64
from weftgrad.ir.expr import Op
from weftgrad.ir.graph.primitives import Iota
from weftgrad.ir.graph.views import Unfold, with_axis
from weftgrad.ir.index import Shape, Size, ceil_div, prod
from weftgrad.lazy.record import Record, apply, full
from weftgrad.lazy.sizes import at_least, position_type, same_shape
from weftgrad.tensor.arguments import Ints, padding_pairs, per_axis, to_shape

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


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
        windows = Windows(self._shape, kernel_size, stride, dilation, padding, ceil_mode)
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
        windows = Windows(self._shape, kernel_size, stride, dilation, padding, ceil_mode)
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

    def _adaptive_windows(self: Tensor, axis: int, count: Size) -> tuple[Tensor, Tensor]:
        """Splits a negative axis into `count` windows and their taps. Also marks the real taps.

        Window i spans i / count to (i + 1) / count of the axis, rounded outwards.
        """
        n = self._shape[axis]
        if (isinstance(n, int) and isinstance(count, int) and n % count == 0) or count == 1:
            windows = self.unflatten(axis, (count, n // count))
            return windows, self.ones(n // count, *[1] * (-1 - axis), dtype=bool_)
        taps, i = n // count + 2, self.arange(count, dtype=int64).unsqueeze(1)
        places = (i * n // count + self.arange(taps)).reshape(count, taps, *[1] * (-1 - axis))
        index = places.minimum(n - 1).flatten(0, 1)
        windows = self._taken(
            axis, index.expand(with_axis(self._shape, axis % self.ndim, count * taps))
        )
        is_real = places * count < ((i + 1) * n).reshape(count, *[1] * -axis)
        return windows.unflatten(axis, (count, taps)), is_real

    def _adaptive_sizes(self: Tensor, output_size: Any, rank: int) -> Shape:
        given = output_size if isinstance(output_size, Sequence) else [output_size] * rank
        image = self._shape[-rank:]
        sizes = to_shape([[old if n is None else n for n, old in zip(given, image, strict=False)]])
        if {len(given), len(image)} != {rank} or not all(at_least(n, 1) for n in sizes + image):
            raise ShapeError(f"cannot pool {rank} axes of {self._shape} to {output_size}")
        return sizes

    def _adaptive_average(self: Tensor, sizes: Shape) -> Tensor:
        wide, dtype = self._widened()
        x = self._result(wide)
        for axis in range(-len(sizes), 0):
            windows, is_real = x._adaptive_windows(axis, sizes[axis])
            x = is_real.where(windows, 0).sum(axis) / is_real.sum(axis)
        return x.cast(dtype)

    def _adaptive_maximum(self: Tensor, sizes: Shape, return_indices: bool) -> Any:
        """From the last axis back, which finds the first maximum in row-major order."""
        image = self._shape[-len(sizes) :]
        places = self.arange(prod(image), dtype=position_type(prod(image))).reshape(image)
        found = [self, places.expand(self._shape)]
        for axis in reversed(range(-len(sizes), 0)):
            (values, is_real), (places, _) = (x._adaptive_windows(axis, sizes[axis]) for x in found)
            best = is_real.where(values, self._value.dtype.min).argmax(axis, keepdim=True)
            found = [x._taken(axis, best).flatten(axis - 1, axis) for x in (values, places)]
        return tuple(found) if return_indices else found[0]

    def adaptive_avg_pool1d(self: Tensor, output_size: Any) -> Tensor:
        """Means over windows that are chosen to give this size. None keeps the size of an axis."""
        return self._adaptive_average(self._adaptive_sizes(output_size, 1))

    def adaptive_avg_pool2d(self: Tensor, output_size: Any) -> Tensor:
        return self._adaptive_average(self._adaptive_sizes(output_size, 2))

    def adaptive_avg_pool3d(self: Tensor, output_size: Any) -> Tensor:
        return self._adaptive_average(self._adaptive_sizes(output_size, 3))

    def adaptive_max_pool1d(self: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        """Maxima over the windows of `adaptive_avg_pool1d`. The first one gets the gradient."""
        return self._adaptive_maximum(self._adaptive_sizes(output_size, 1), return_indices)

    def adaptive_max_pool2d(self: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        return self._adaptive_maximum(self._adaptive_sizes(output_size, 2), return_indices)

    def adaptive_max_pool3d(self: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        return self._adaptive_maximum(self._adaptive_sizes(output_size, 3), return_indices)

    def _pool(self: Tensor, k_: Sequence[int], stride: Ints = 1, dilation: Ints = 1) -> Tensor:
        """Each window of the last axes along new last axes. tinygrad programs call this."""
        return self._result(
            Windows(self._shape, k_, stride, dilation, 0, False).unfold(self._value, 0)
        )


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


class Windows:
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
