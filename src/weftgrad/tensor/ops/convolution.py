"""Convolutions of any rank, recorded as contractions.

For each spatial axis, a Window ties three labels together:

    image = position * stride + tap * dilation - padding
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from weftgrad.errors import ConvolutionError, ShapeError
from weftgrad.ir.graph.primitives import Window
from weftgrad.ir.graph.views import window_count
from weftgrad.ir.index import Shape, Size
from weftgrad.lazy.sizes import at_least, equal, same_shape
from weftgrad.tensor.arguments import Ints, padding_pairs, per_axis, to_int
from weftgrad.tensor.promotion import DTypeLike

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class _SpatialAxis(NamedTuple):
    """How the filter moves along one axis of the image."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    def positions(self, length: Size) -> Size:
        padded = self.before + length + self.after
        return window_count(padded, self.taps, self.stride, self.dilation)

    def length(self, positions: Size) -> Size:
        """The length of the shortest image that has this many output positions."""
        padded = (positions - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return padded - self.before - self.after


class ConvolutionMixin:
    def conv2d(
        self: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        groups: int = 1,
        stride: Ints = 1,
        dilation: Ints = 1,
        padding: Ints = 0,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """(batch, channels, *image) with a weight of (outputs, channels / groups, *taps).

        The image may have any number of axes. `padding` is one number, one for each axis, or
        before and after for each axis starting from the last.
        """
        _check_shapes(self._shape, weight._shape, groups, transposed=False)
        slides = _slides(weight._shape[2:], stride, dilation, padding)
        counts = [slide.positions(n) for slide, n in zip(slides, self._shape[2:], strict=True)]
        if not all(at_least(count, 1) for count in counts):
            raise _shape_error(
                self._shape, weight._shape, "the filter is larger than the padded image"
            )
        result = self._convolve(weight, groups, slides, counts, dtype, transposed=False)
        return result._with_channel_bias(bias)

    def conv_transpose2d(
        self: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        groups: int = 1,
        stride: Ints = 1,
        dilation: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
    ) -> Tensor:
        """`conv2d`'s gradient for its input. The weight is (channels, outputs / groups, *taps)."""
        _check_shapes(self._shape, weight._shape, groups, transposed=True)
        slides = _slides(weight._shape[2:], stride, dilation, padding)
        axes = zip(slides, self._shape[2:], padding_pairs(output_padding, len(slides)), strict=True)
        image = [slide.length(count) + extra for slide, count, (_, extra) in axes]
        if not all(at_least(length, 1) for length in image):
            raise _shape_error(self._shape, weight._shape, f"padding {padding} leaves nothing")
        result = self._convolve(weight, groups, slides, image, None, transposed=True)
        return result._with_channel_bias(bias)

    def _convolve(
        self: Tensor,
        weight: Tensor,
        groups: int,
        slides: Sequence[_SpatialAxis],
        result_sizes: Sequence[Size],
        dtype: DTypeLike | None,
        transposed: bool,
    ) -> Tensor:
        batch, group, outputs, inputs = range(4)
        groups, (rows, columns) = to_int(groups), map(to_int, weight._shape[:2])
        sizes: list[Size] = [self._shape[0], groups, rows // groups, columns]
        windows = []
        for slide, old, new in zip(slides, self._shape[2:], result_sizes, strict=True):
            at = len(sizes)
            windows.append(Window(at, at + 1, at + 2, slide.stride, slide.dilation, slide.before))
            sizes += [new, old, slide.taps] if transposed else [old, new, slide.taps]
        image = [batch, group, inputs, *(w.image for w in windows)]
        filters = [group, outputs, inputs, *(w.tap for w in windows)]
        features = [batch, group, outputs, *(w.position for w in windows)]
        labels = (features, filters, image) if transposed else (image, filters, features)
        return self._contract(weight, labels, tuple(sizes), dtype, windows).flatten(1, 2)

    def _with_channel_bias(self: Tensor, bias: Tensor | None) -> Tensor:
        if bias is None:
            return self
        channels = self._shape[1]
        if not same_shape(bias._shape, (channels,)):
            raise ConvolutionError(
                f"a bias of shape {bias._shape} does not fit {channels} channels"
            )
        return self + bias._as_product_operand().reshape(channels, *[1] * (self.ndim - 2))


def _slides(taps: Shape, stride: Ints, dilation: Ints, padding: Ints) -> list[_SpatialAxis]:
    rank = len(taps)
    try:
        steps, gaps = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
        axes = zip(taps, steps, gaps, padding_pairs(padding, rank), strict=True)
    except ShapeError as error:
        raise ConvolutionError(*error.args) from None
    return [_SpatialAxis(to_int(size), step, gap, *widths) for size, step, gap, widths in axes]


def _check_shapes(x: Shape, weight: Shape, groups: int, transposed: bool) -> None:
    if len(x) != len(weight) or len(x) < 3:
        raise _shape_error(x, weight, "they need the same number of axes, at least three")
    if to_int(groups) < 1 or to_int(weight[0]) % groups != 0:
        raise _shape_error(
            x, weight, f"the weight's first axis does not divide into {groups} groups"
        )
    if not equal(x[1], expected := weight[0] if transposed else weight[1] * to_int(groups)):
        raise _shape_error(
            x, weight, f"the input has {x[1]} channels but the weight expects {expected}"
        )
    if 0 in weight[2:]:
        raise _shape_error(x, weight, "the filter is empty")


def _shape_error(x: Shape, weight: Shape, problem: str) -> ConvolutionError:
    return ConvolutionError(f"cannot convolve {x} with {weight}: {problem}")
