"""Reductions, running sums and products, and the softmax family."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.table import axis_of, choose, counting, operator, take, wide
from weftgrad.ir.dtype import float64, int64
from weftgrad.tensor import Tensor

Axes = tuple[int, ...]


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else x.cast(float64)


# Each keeps the axes that it folds.
_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceL1": lambda x, axes: x.abs().sum(axes, True),
    "ReduceL2": lambda x, axes: _real(x).square().sum(axes, True).sqrt(),
    "ReduceLogSum": lambda x, axes: _real(x).sum(axes, True).log(),
    "ReduceLogSumExp": lambda x, axes: _real(x).logsumexp(axes, True),
    "ReduceMax": lambda x, axes: x.max(axes, True),
    "ReduceMean": lambda x, axes: _real(x).mean(axes, True),
    "ReduceMin": lambda x, axes: x.min(axes, True),
    "ReduceProd": lambda x, axes: x.prod(axes, True),
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceSumSquare": lambda x, axes: x.square().sum(axes, True),
}


@operator(*_REDUCTIONS)
def reduce(
    x: Tensor,
    axes: Sequence[int] = (),
    *,
    node: OnnxNode,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    every = () if noop_with_empty_axes else range(x.ndim)
    folded = tuple({axis_of(axis, x.ndim) for axis in axes or every})
    shape = [1 if i in folded else n for i, n in enumerate(x.shape) if keepdims or i not in folded]
    least, most = x.dtype.min, x.dtype.max
    of_nothing = {"ReduceMax": least, "ReduceMin": most, "ReduceLogSumExp": least}
    if not x.numel() and node.operator in of_nothing:
        return Tensor.full(shape, of_nothing[node.operator], x.dtype)
    if not folded:  # Each element is still squared, say, as if it were alone on an axis.
        x, folded = x.unsqueeze(0), (0,)
    return _REDUCTIONS[node.operator](wide(x), folded).cast(x.dtype).reshape(shape)


@operator("ArgMax", "ArgMin")
def position_of_extreme(
    x: Tensor, *, node: OnnxNode, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    find = Tensor.argmax if node.operator == "ArgMax" else Tensor.argmin
    place = find(x.flip(axis) if select_last_index else x, axis, bool(keepdims)).cast(int64)
    return x.shape[axis] - 1 - place if select_last_index else place


@operator("CumSum", "CumProd")
def running(
    x: Tensor, axis: int, *, node: OnnxNode, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    scan, neutral = (Tensor.cumsum, 0) if node.operator == "CumSum" else (Tensor.cumprod, 1)
    axis = axis_of(axis, x.ndim)
    y = x.flip(axis) if reverse else x
    if exclusive:
        widths = [(int(i == axis), 0) for i in range(x.ndim)]
        y = take(y.pad(widths, value=neutral), axis, slice(-1))
    y = scan(y, axis).cast(x.dtype)
    return y.flip(axis) if reverse else y


@operator("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return x.logcumsumexp(axis)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The maximum's own 1 stays out of the sum, so that a result near 0 keeps all its digits."""
    shifted = wide(x) - x.max(axis, True).detach()
    is_max = shifted.eq(0)
    others = is_max.where(shifted, shifted.exp()).sum(axis, True) + (is_max.sum(axis, True) - 1)
    return (shifted - others.log1p()).cast(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return x.argmax(axis, True).eq(counting(x.shape[axis], axis, x.ndim)).cast(x.dtype)


_SOFTMAXES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Softmax": Tensor.softmax,
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}


@operator(*_SOFTMAXES)
def softmax(x: Tensor, *, node: OnnxNode, axis: int | None = None) -> Tensor:
    function = _SOFTMAXES[node.operator]
    if not x.numel():
        return x
    if node.version >= 13:
        return function(x, -1 if axis is None else axis)
    # Until then, all axes from `axis` on counted as one.
    axis = axis_of(1 if axis is None else axis, x.ndim)
    return function(x.flatten(axis), axis).reshape(x.shape)


@operator("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(x: Tensor, *, node: OnnxNode, p: float = 2) -> Tensor:
    image = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    if node.operator == "GlobalLpPool":
        pooled = image.norm(p, 2)
    else:
        pooled = image.max(2) if node.operator == "GlobalMaxPool" else image.mean(2)
    return pooled.reshape(*x.shape[:2], *[1] * (x.ndim - 2))


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    length = wide(x).norm(choose("p", p, {1: 1, 2: 2}), axis, True)
    return length.eq(0).where(0, x / length).cast(x.dtype)
