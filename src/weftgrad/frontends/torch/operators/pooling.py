"""Pooling and resampling. Their gradients are those of Tensor's own methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from weftgrad.frontends.torch.operators.table import (
    Type,
    UnsupportedError,
    lowers,
    tensor,
    to,
    vjp,
    wide,
    zeros,
)
from weftgrad.ir.dtype import int32
from weftgrad.ir.expr import Op
from weftgrad.ir.graph.primitives import Iota
from weftgrad.ir.index import Shape, prod
from weftgrad.lazy.record import Record
from weftgrad.lazy.sizes import same_shape
from weftgrad.tensor import Tensor
from weftgrad.tensor.ops.pooling import Windows

Ints = Sequence[int]


def _per_axis(rank: int, *options: Ints) -> list[Any]:
    """An empty stride is the window's size."""
    return [list(each) * (rank if len(each) == 1 else 1) or None for each in options]


def _linear_gradient(out: Type, g: Tensor, function: Callable[[Tensor], Tensor]) -> Any:
    return vjp(function, [wide(zeros(out))], g)[0]


def _register_pooling(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices")
    def maximum(
        outs: Any, x: Tensor, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool
    ) -> Any:
        return x.max_pool2d(*_per_axis(rank, size, stride, dilation, padding), ceil, True)  # type: ignore[call-arg]

    @lowers(f"max_pool{rank}d_with_indices_backward")
    def maximum_backward(out: Type, g: Tensor, _: Tensor, *options: Any) -> Any:
        """Each element adds up the windows that chose it, which needs no scatter."""
        size, stride, padding, dilation, ceil, chosen = options
        windows = Windows(out.shape, *_per_axis(rank, size, stride, dilation, padding), ceil)  # type: ignore[call-arg]
        numbers = Record(Iota(prod(windows.image), int32)).reshape(windows.image)
        g, chosen = (x.reshape(*x._shape, *[1] * rank) for x in (wide(g), to(int32, chosen)))
        shares = tensor(windows.unfold(numbers, -1)).eq(chosen).where(g, 0)
        return _linear_gradient(out, shares, lambda x: tensor(windows.unfold(x._value, 0)))

    @lowers(f"avg_pool{rank}d")
    def average(out: Any, x: Tensor, *options: Any) -> Any:
        (size, stride, padding), (ceil, with_padding, divisor) = (
            _per_axis(rank, *options[:3]),
            options[3:],
        )
        if divisor is None:
            return x.avg_pool2d(size, stride, 1, padding, ceil, with_padding)
        windows = Windows(x._shape, size, stride, 1, padding, ceil)
        return tensor(windows.fold(Op.ADD, windows.unfold(wide(x)._value, 0))) / divisor

    @lowers(f"avg_pool{rank}d_backward")
    def average_backward(out: Type, g: Tensor, _: Tensor, *options: Any) -> Any:
        return _linear_gradient(out, g, lambda x: average(None, x, *options))

    @lowers(f"_adaptive_avg_pool{rank}d")
    def adaptive_average(out: Type, x: Tensor, _: Shape) -> Tensor:
        return x._adaptive_average(out.shape[-rank:])

    @lowers(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_average_backward(out: Type, g: Tensor, _: Tensor) -> Any:
        return _linear_gradient(out, g, lambda x: x._adaptive_average(g._shape[-rank:]))

    @lowers(f"adaptive_max_pool{rank}d")
    def adaptive_maximum(outs: list[Type], x: Tensor, _: Shape) -> Any:
        return x._adaptive_maximum(outs[0].shape[-rank:], True)

    @lowers(f"adaptive_max_pool{rank}d_backward")
    def adaptive_maximum_backward(out: Type, g: Tensor, _: Tensor, chosen: Tensor) -> Tensor:
        image = zeros(Type(g.dtype, out.shape)).flatten(-rank)
        return image.scatter_reduce(-1, chosen.flatten(-rank), g.flatten(-rank), "sum")


_register_pooling(2)
_register_pooling(3)


def _register_antialiased(mode: str) -> None:
    def resize(x: Tensor, size: Any, aligns: bool, *scales: float | None) -> Tensor:
        factors: Any = scales if all(scales) else None
        y = x.interpolate(
            None if factors else size, mode, aligns, scale_factor=factors, antialias=True
        )
        if any(scales) != all(scales) or not same_shape(y._shape[-2:], tuple(size)):
            raise UnsupportedError("with scale factors that do not give its size")
        return y

    @lowers(f"_upsample_{mode}2d_aa.default")
    def forward(out: Type, x: Tensor, *options: Any) -> Tensor:
        if not x.dtype.is_float:
            raise UnsupportedError("of bytes")  # torch resizes those in fixed point.
        return resize(x, *options)

    @lowers(f"_upsample_{mode}2d_aa_backward")
    def backward(out: Type, g: Tensor, size: Shape, _: Shape, *options: Any) -> Any:
        return _linear_gradient(out, g, lambda x: resize(x, size, *options))


_register_antialiased("bilinear")
_register_antialiased("bicubic")

_MODES, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


@lowers("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(out: Any, x: Tensor, grid: Tensor, mode: int, padding: int, aligns: bool) -> Tensor:
    return x.grid_sample(grid, _MODES[mode], _PADDINGS[padding], aligns)


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(outs: Any, g: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Any:
    return vjp(lambda x, grid: grid_sample(None, x, grid, *options[:3]), [x, grid], g)
