"""Matrix products, convolutions and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from weftgrad.errors import ShapeError
from weftgrad.graph.primitives import Contract, Window
from weftgrad.graph.views import Unfold, window_count
from weftgrad.ir.dtype import DType, bool_, int32, widened
from weftgrad.ir.expr import Op
from weftgrad.ir.index import Shape, Size, ceil_div
from weftgrad.tensor.arguments import at_least, broadcast, per_axis, to_int
from weftgrad.tensor.indexing import Indexing
from weftgrad.tensor.promotion import DTypeLike, concrete, promote, to_dtype
from weftgrad.tensor.record import Record, apply, full

Ints = int | Sequence[int]
Labels = Sequence[int]


class Products(Indexing):
    def _contract(
        self,
        other: Self,
        labels: tuple[Labels, Labels, Labels],
        sizes: Shape,
        dtype: DTypeLike | None,
        windows: Sequence[Window] = (),
    ) -> Self:
        """`labels` has those of the two operands, which are reshaped to them, and the result's."""
        final = to_dtype(dtype) if dtype else concrete(promote(self.dtype, other.dtype))
        working: DType = (
            int32 if final is bool_ else concrete(promote(self.dtype, other.dtype, final))
        )
        operands = [
            x._value.cast(working).reshape(tuple([sizes[i] for i in own]))
            for x, own in zip((self, other), labels, strict=False)
        ]
        product = apply(Contract, operands, *map(tuple, labels), sizes, tuple(windows))
        return self._result(product.cast(final), other)

    def dot(self, w: Self, dtype: DTypeLike | None = None) -> Self:
        """The matrix product, broadcast over leading axes. A vector acts as a row or a column."""
        w = self._tensor(w)
        left, right = self.shape, w.shape
        if not left or not right:
            raise ShapeError(f"cannot multiply {left} @ {right}: use * for a scalar")
        if left[-1] != (depth := right[-min(2, len(right))]):
            hint = " Did you mean to transpose the right operand?" if left[-1] == right[-1] else ""
            raise ShapeError(
                f"cannot multiply {left} @ {right}: the left operand has {left[-1]} columns "
                f"but the right has {depth} rows.{hint}"
            )
        try:
            batch = broadcast(left[:-2], right[:-2])
        except ShapeError:
            raise ShapeError(
                f"cannot multiply {left} @ {right}: their leading axes differ"
            ) from None
        count = len(batch)
        rows, columns = [count] * (len(left) > 1), [count + 2] * (len(right) > 1)

        def batch_labels(shape: Shape) -> list[int]:
            return [i for i, n in enumerate(shape[:-2], count - len(shape[:-2])) if n == batch[i]]

        labels = (
            [*batch_labels(left), *rows, count + 1],
            [*batch_labels(right), count + 1, *columns],
            [*range(count), *rows, *columns],
        )
        return self._contract(w, labels, (*batch, left[-2] if rows else 1, depth, right[-1]), dtype)

    def matmul(self, x: Self, reverse: bool = False, dtype: DTypeLike | None = None) -> Self:
        return self._tensor(x).dot(self, dtype) if reverse else self.dot(x, dtype)

    def __matmul__(self, x: Self) -> Self:
        return self.dot(x)

    def __rmatmul__(self, x: Any) -> Self:
        return self.matmul(x, reverse=True)

    def __imatmul__(self, x: Self) -> Self:
        return self._update(self.dot(x))

    def linear(self, weight: Self, bias: Self | None = None) -> Self:
        """`weight` is (inputs, outputs), or a vector to scale by."""
        x = self * weight if weight.ndim == 1 else self.dot(weight)
        return x if bias is None else x + bias

    # ---- Convolution ----

    def conv2d(
        self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: Ints = 1,
        dilation: Ints = 1,
        padding: Ints = 0,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """(batch, channels, *image) with a weight of (outputs, channels / groups, *taps).

        The image may have any number of axes. `padding` is one number, one for each axis, or
        before and after for each axis starting from the last.
        """
        self._check_convolution(weight, groups, weight.shape[1:2] and weight.shape[1] * groups)
        taps, image = weight.shape[2:], self.shape[2:]
        steps, gaps = (
            per_axis(stride, len(taps), "stride"),
            per_axis(dilation, len(taps), "dilation"),
        )
        pads = _padding_pairs(padding, len(taps))
        counts = [
            window_count(n + sum(p), k, s, d)
            for n, p, k, s, d in zip(image, pads, taps, steps, gaps, strict=True)
        ]
        if not all(at_least(count, 1) for count in counts):
            raise ShapeError(
                f"cannot convolve {self.shape} with {weight.shape}: the filter is larger than the "
                "padded image"
            )
        return self._convolve(
            weight, bias, groups, (image, counts, steps, gaps, pads), dtype, transposed=False
        )

    def conv_transpose2d(
        self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: Ints = 1,
        dilation: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
    ) -> Self:
        """`conv2d`'s gradient for its input. The weight is (channels, outputs / groups, *taps)."""
        self._check_convolution(weight, groups, weight.shape[:1] and weight.shape[0])
        taps, counts = weight.shape[2:], self.shape[2:]
        steps, gaps = (
            per_axis(stride, len(taps), "stride"),
            per_axis(dilation, len(taps), "dilation"),
        )
        pads, extra = _padding_pairs(padding, len(taps)), _padding_pairs(output_padding, len(taps))
        axes = zip(counts, pads, taps, steps, gaps, extra, strict=True)
        image = [(n - 1) * s + (k - 1) * d + 1 - sum(p) + e[1] for n, p, k, s, d, e in axes]
        if not all(at_least(size, 1) for size in image):
            raise ShapeError(
                f"padding {padding} leaves nothing of {self.shape} convolved with {weight.shape}"
            )
        return self._convolve(
            weight, bias, groups, (image, counts, steps, gaps, pads), None, transposed=True
        )

    def _check_convolution(self, weight: Self, groups: int, channels: Any) -> None:
        problem = None
        if self.ndim != weight.ndim or self.ndim < 3:
            problem = "they need the same number of axes, at least three"
        elif to_int(groups) < 1 or weight.shape[0] % groups != 0:
            problem = f"the weight's first axis does not divide into {groups} groups"
        elif self.shape[1] != channels:
            problem = f"the input has {self.shape[1]} channels but the weight expects {channels}"
        if problem:
            raise ShapeError(f"cannot convolve {self.shape} with {weight.shape}: {problem}")

    def _convolve(
        self,
        weight: Self,
        bias: Self | None,
        groups: int,
        geometry: tuple[Any, ...],
        dtype: DTypeLike | None,
        transposed: bool,
    ) -> Self:
        sizes: list[Size] = [self.shape[0], groups, weight.shape[0] // groups, weight.shape[1]]
        batch, group, outputs, inputs = range(4)
        windows = []
        for taps, length, count, step, gap, (before, _) in zip(
            weight.shape[2:], *geometry, strict=True
        ):
            windows.append(Window(len(sizes), len(sizes) + 1, len(sizes) + 2, step, gap, before))
            sizes += [length, count, taps]
        image = [batch, group, inputs, *(w.image for w in windows)]
        filters = [group, outputs, inputs, *(w.tap for w in windows)]
        features = [batch, group, outputs, *(w.position for w in windows)]
        labels = (features, filters, image) if transposed else (image, filters, features)
        result = self._contract(weight, labels, tuple(sizes), dtype, windows).flatten(1, 2)
        if bias is None:
            return result
        if bias.shape != result.shape[1:2]:
            raise ShapeError(
                f"a bias of shape {bias.shape} does not fit {result.shape[1]} output channels"
            )
        return result + bias.reshape(-1, *[1] * len(windows))

    # ---- Pooling ----

    def _pooling(
        self, kernel_size: Ints, stride: Ints | None, dilation: Ints, padding: Ints, ceil_mode: bool
    ) -> _Pooling:
        rank = len(kernel_size) if isinstance(kernel_size, Sequence) else 2
        if self.ndim < rank:
            raise ShapeError(f"cannot pool shape {self.shape} over {rank} axes")
        taps, gaps = (
            per_axis(kernel_size, rank, "kernel_size"),
            per_axis(dilation, rank, "dilation"),
        )
        steps = taps if stride is None else per_axis(stride, rank, "stride")
        return _Pooling(
            self.shape[-rank:], taps, steps, gaps, _padding_pairs(padding, rank), ceil_mode
        )

    def max_pool2d(
        self,
        kernel_size: Ints = (2, 2),
        stride: Ints | None = None,
        dilation: Ints = 1,
        padding: Ints = 0,
        ceil_mode: bool = False,
    ) -> Self:
        """Over as many last axes as `kernel_size` has. Equal maxima share the gradient."""
        pooling = self._pooling(kernel_size, stride, dilation, padding, ceil_mode)
        return self._result(pooling.fold(Op.MAX, self._value, self._value.dtype.min))

    def avg_pool2d(
        self,
        kernel_size: Ints = (2, 2),
        stride: Ints | None = None,
        dilation: Ints = 1,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Self:
        pooling = self._pooling(kernel_size, stride, dilation, padding, ceil_mode)
        x, dtype = self._widened()
        total = pooling.fold(Op.ADD, x, 0)
        count = pooling.fold(
            Op.ADD, full(pooling.image, 1, widened(dtype)), int(count_include_pad), 0
        )
        return self._result((total / count.expand(total.shape)).cast(dtype))


class _Pooling:
    """The windows of a pooling layer."""

    def __init__(
        self,
        image: Shape,
        taps: Sequence[int],
        steps: Sequence[int],
        gaps: Sequence[int],
        pads: Sequence[tuple[int, int]],
        ceil_mode: bool,
    ) -> None:
        self.image, self.pads = image, pads
        self.windows = list(zip(taps, steps, gaps, strict=True))
        self.overhangs: list[
            tuple[Size, Size]
        ] = []  # How far a last window reaches past the padding.
        for n, (k, s, d), (before, after) in zip(image, self.windows, pads, strict=True):
            span, length = (k - 1) * d + 1, before + n + after
            count = (ceil_div(length - span, s) if ceil_mode else (length - span) // s) + 1
            if ceil_mode and at_least((count - 1) * s, before + n):
                count -= 1  # A window may not start in the padding.
            if min(before, after) < 0 or max(before, after) >= span or not at_least(count, 1):
                raise ShapeError(
                    f"cannot pool an image of {image} with windows of {tuple(taps)} and "
                    f"padding {tuple(pads)}"
                )
            reach = (count - 1) * s + span - length
            self.overhangs.append((0, reach if at_least(reach, 0) else 0))

    def fold(self, combiner: Op, x: Record, padding: float, beyond: float | None = None) -> Record:
        """Folds each window, with `padding` in the padding and `beyond` past it."""
        leading = len(x.shape) - len(self.image)
        for widths, value in (
            (self.pads, padding),
            (self.overhangs, padding if beyond is None else beyond),
        ):
            x = x.pad(((0, 0),) * leading + tuple(widths), value)
        rank = len(x.shape)
        for axis, window in enumerate(self.windows, leading):
            x = apply(Unfold, [x], axis, *window)
        return x.reduce(combiner, tuple(range(rank, len(x.shape)))).reshape(x.shape[:rank])


def _padding_pairs(padding: Ints, rank: int) -> list[tuple[int, int]]:
    if isinstance(padding, str):
        raise ShapeError(f"padding is given in numbers here, not as {padding!r}")
    amounts = (
        list(map(to_int, padding)) if isinstance(padding, Sequence) else [to_int(padding)] * rank
    )
    if len(amounts) == rank:
        return [(n, n) for n in amounts]
    if len(amounts) != 2 * rank:
        raise ShapeError(
            f"padding for {rank} axes has 1, {rank} or {2 * rank} numbers, not {padding}"
        )
    return list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
