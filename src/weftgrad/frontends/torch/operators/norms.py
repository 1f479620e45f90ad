"""Layer, group and batch normalisation, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from weftgrad.frontends.torch.operators.table import Type, lowers, tensor, to, wide
from weftgrad.ir.index import Shape, Size, prod
from weftgrad.lazy.moments import moments_of
from weftgrad.tensor import Tensor

Optional = Tensor | None


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The centred values, their mean and their variance."""
    shifted, pivot, rest, variance = moments_of(wide(x)._value, tuple(axes))
    return tensor(shifted - rest.expand(shifted.shape)), tensor(pivot + rest), tensor(variance)


def _affine(x: Tensor, weight: Optional, bias: Optional, shape: Shape) -> Tensor:
    x = x if weight is None else x * to(x.dtype, weight).reshape(shape)
    return x if bias is None else x + to(x.dtype, bias).reshape(shape)


def _input_gradient(g: Tensor, normal: Tensor, scale: Tensor, axes: Sequence[int]) -> Tensor:
    """Given that of the normalised values: without the parts that would move the statistics."""
    along = (g * normal).mean(axes, keepdim=True)
    return (g - g.mean(axes, keepdim=True) - normal * along) * scale


@lowers("native_layer_norm")
def layer_norm(
    outs: list[Type], x: Tensor, shape: Shape, weight: Optional, bias: Optional, eps: float
) -> Any:
    centered, mean, variance = _moments(x, range(x.ndim - len(shape), x.ndim))
    scale = (variance + eps).rsqrt()
    return _affine(centered * scale, weight, bias, shape), mean, scale


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    outs: Any,
    g: Tensor,
    x: Tensor,
    shape: Shape,
    mean: Tensor,
    scale: Tensor,
    weight: Optional,
    *_: Any,
) -> Any:
    g, scale, first = wide(g), wide(scale), x.ndim - len(shape)
    normal, rows = (wide(x) - wide(mean)) * scale, range(first)
    inner = _input_gradient(_affine(g, weight, None, shape), normal, scale, range(first, x.ndim))
    return inner, (g * normal).sum(rows), g.sum(rows)


def _in_groups(x: Tensor, groups: Size) -> Tensor:
    """Only the channels are split, so that the order of the axes in memory stays visible."""
    return wide(x).unflatten(1, (groups, x._shape[1] // groups))


@lowers("native_group_norm")
def group_norm(outs: list[Type], x: Tensor, weight: Optional, bias: Optional, *sizes: Any) -> Any:
    *_, groups, eps = sizes
    x = _in_groups(x, groups)
    centered, mean, variance = _moments(x, range(2, x.ndim))
    scale, channels = (variance + eps).rsqrt(), (*x._shape[1:3], *[1] * (x.ndim - 3))
    return _affine(centered * scale, weight, bias, channels), mean, scale


@lowers("native_group_norm_backward")
def group_norm_backward(
    outs: Any, g: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Optional, *sizes: Any
) -> Any:
    g, x = (_in_groups(each, sizes[3]) for each in (g, x))
    mean, scale = (wide(each).reshape(*x._shape[:2], *[1] * (x.ndim - 2)) for each in (mean, scale))
    normal, channels = (x - mean) * scale, (*x._shape[1:3], *[1] * (x.ndim - 3))
    inner = _input_gradient(_affine(g, weight, None, channels), normal, scale, range(2, x.ndim))
    others = [0, *range(3, x.ndim)]
    return inner, (g * normal).sum(others), g.sum(others)


def _channel_axes(x: Tensor) -> tuple[list[int], Shape]:
    """The axes that a batch norm folds, and the shape in which a statistic broadcasts."""
    return [0, *range(2, x.ndim)], (x._shape[1], *[1] * (x.ndim - 2))


@lowers("_native_batch_norm_legit_functional")
def batch_norm(
    outs: list[Type],
    x: Tensor,
    weight: Optional,
    bias: Optional,
    old_mean: Any,
    old_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Any]:
    """The result, the mean and 1 / deviation that the gradient takes, and the new statistics."""
    (axes, channels), running = _channel_axes(x), [old_mean, old_variance]
    if training:
        centered, mean, variance = _moments(x, axes)
    else:
        mean, variance = (to(wide(x).dtype, each).reshape(channels) for each in running)
        centered = wide(x) - mean
    scale = (variance + eps).rsqrt()
    y = _affine(centered * _affine(scale, weight, None, channels), None, bias, channels)
    if training and old_mean is not None:
        count = to(mean.dtype, prod(x._shape[axis] for axis in axes))
        pairs = zip(running, (mean, variance * (count / (count - 1))), strict=True)
        running = [wide(old) * (1 - momentum) + new.flatten() * momentum for old, new in pairs]
    is_saved = 0 not in outs[1].shape
    return [y, mean if is_saved else None, scale if is_saved else None, *running][: len(outs)]


@lowers("_native_batch_norm_legit_no_training")
def fixed_batch_norm(outs: list[Type], *args: Any) -> list[Any]:
    return batch_norm(outs, *args[:5], False, *args[5:])  # type: ignore[call-arg]


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(outs: list[Type], *args: Any) -> list[Any]:
    return batch_norm(outs, *args[:3], None, None, *args[3:])  # type: ignore[call-arg]


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    outs: Any,
    g: Tensor,
    x: Tensor,
    weight: Optional,
    old_mean: Tensor,
    old_variance: Tensor,
    mean: Tensor,
    scale: Tensor,
    training: bool,
    eps: float,
    _: Any,
) -> Any:
    (axes, channels), g, x = _channel_axes(x), wide(g), wide(x)
    if not training:
        mean, scale = old_mean, (to(x.dtype, old_variance) + eps).rsqrt()
    mean, scale = (to(x.dtype, each).reshape(channels) for each in (mean, scale))
    centered, count = x - mean, prod(x._shape[axis] for axis in axes)
    by_bias, by_weight = (each.sum(axes).reshape(channels) for each in (g, g * centered))
    by_weight = by_weight * scale
    if training:
        g = g - by_bias / count - centered * (by_weight * scale / count)
    return g * _affine(scale, weight, None, channels), by_weight, by_bias
