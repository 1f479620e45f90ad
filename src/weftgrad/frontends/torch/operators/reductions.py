"""Operators that run along axes: reductions, softmax, scans, sorting and Fourier transforms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from weftgrad import fft
from weftgrad.frontends.torch.operators.elementwise import common_type
from weftgrad.frontends.torch.operators.table import Type, lowers, tensor, to, wide
from weftgrad.ir.dtype import real_of
from weftgrad.ir.index import Size
from weftgrad.lazy.attention import softmax as softmax_or_zeros
from weftgrad.tensor import Tensor

Axes = Sequence[int] | None


def _in_result_type(
    method: Callable[..., Tensor], out: Type, x: Tensor, axes: Any = None, _: Any = None
) -> Tensor:
    return method(to(out.dtype, x), None if axes == [] else axes)


for _name in ("sum", "prod", "mean", "cumsum", "cumprod", "logcumsumexp", "logsumexp"):
    lowers(_name)(functools.partial(_in_result_type, getattr(Tensor, _name)))
lowers("amax", "max.default", "_foreach_max")(functools.partial(_in_result_type, Tensor.max))
lowers("amin", "min.default")(functools.partial(_in_result_type, Tensor.min))


def _in_own_type(
    method: Callable[..., Any], out: Any, x: Tensor, axes: Any = None, _: Any = None
) -> Any:
    return method(x, axes)


for _name in ("any", "all", "argmax", "argmin", "cummax", "cummin"):
    lowers(_name)(functools.partial(_in_own_type, getattr(Tensor, _name)))


@lowers("prims.sum")
def sum_over(out: Type, x: Tensor, axes: Axes) -> Tensor:
    return x.sum(axes, dtype=out.dtype)


@lowers("max.dim")
def max_along(outs: list[Type], x: Tensor, axis: int, _: bool) -> Any:
    return x.max(axis), x.argmax(axis)


@lowers("min.dim")
def min_along(outs: list[Type], x: Tensor, axis: int, _: bool) -> Any:
    return x.min(axis), x.argmin(axis)


def _spread(
    method: Callable[..., Any], out: Any, x: Tensor, axes: Axes, correction: Any, keepdim: bool
) -> Any:
    return method(x, axes or None, correction=1 if correction is None else correction)


for _name in ("var", "std", "var_mean", "std_mean"):
    lowers(f"{_name}.correction")(functools.partial(_spread, getattr(Tensor, _name)))


@lowers("linalg_vector_norm", "_foreach_norm")
def vector_norm(out: Type, x: Tensor, p: float, axes: Axes = None, _: Any = None) -> Tensor:
    is_narrower = real_of(x.dtype).bitsize < out.dtype.bitsize and not x.dtype.is_complex
    return (to(out.dtype, x) if is_narrower else x).norm(p, axes or None)


# ---- Softmax ----


@lowers("_softmax")
def softmax(out: Type, x: Tensor, axis: int, _: bool) -> Tensor:
    return x.softmax(axis, out.dtype)


@lowers("_log_softmax")
def log_softmax(out: Type, x: Tensor, axis: int, _: bool) -> Tensor:
    return x.log_softmax(axis, out.dtype)


@lowers("_safe_softmax")
def safe_softmax(out: Type, x: Tensor, axis: int) -> Tensor:
    """A row of nothing but -inf gives zeros. This is the form that attention fusion knows."""
    x = wide(to(out.dtype, x))
    if x.ndim and axis % x.ndim == x.ndim - 1:
        return tensor(softmax_or_zeros(x._value)[0])
    return x.eq(-math.inf).all(axis, keepdim=True).where(0, x.softmax(axis))


@lowers("_softmax_backward_data")
def softmax_backward(out: Type, g: Tensor, y: Tensor, axis: int, _: Any) -> Tensor:
    g, y = wide(g), wide(y)
    return y * (g - (g * y).sum(axis, keepdim=True))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(out: Type, g: Tensor, y: Tensor, axis: int, _: Any) -> Tensor:
    g, y = wide(g), wide(y)
    return g - y.exp() * g.sum(axis, keepdim=True)


# ---- Order ----


@lowers("sort")
def sort(outs: list[Type], x: Tensor, dim: int, descending: bool, stable: Any = None) -> Any:
    return x.sort(dim, descending)


@lowers("topk")
def topk(outs: list[Type], x: Tensor, k: Any, axis: int, largest: bool, _: bool) -> Any:
    return x.topk(k, axis, largest)


@lowers("kthvalue")
def kthvalue(outs: list[Type], x: Tensor, k: Size, axis: int, _: bool) -> Any:
    found = x.topk(k, axis, largest=False)  # type: ignore[arg-type]
    return [y._slice(axis % y.ndim, k - 1, 1) if y.ndim else y for y in found]


@lowers("median.default", "median.dim")
def median(out: Any, x: Tensor, axis: int | None = None, _: Any = None) -> Any:
    return x.median(axis)


@lowers("nanmedian.default", "nanmedian.dim")
def nanmedian(out: Any, x: Tensor, axis: int | None = None, _: Any = None) -> Any:
    """NaNs sort last, so the middle of the others is found by their count."""
    rows, along = (x.flatten(), 0) if axis is None or not x.ndim else (x, axis)
    middle = ((~rows.isnan()).sum(along, keepdim=True) - 1).maximum(0) // 2
    found = [each._taken(along, middle) for each in rows.sort(along)]
    return found[0] if axis is None else found


@lowers("searchsorted")
def searchsorted(
    out: Type, rows: Tensor, x: Any, right: bool, side: Any = None, sorter: Any = None
) -> Tensor:
    dtype = common_type(rows, x)
    rows = rows if sorter is None else rows.gather(-1, sorter)
    return to(dtype, rows).searchsorted(to(dtype, x), right, side)


@lowers("bucketize")
def bucketize(out: Type, x: Any, boundaries: Tensor, right: bool) -> Tensor:
    return searchsorted(out, boundaries, x, right)


# ---- Fourier transforms. `scaling` is the power of 1 / sqrt(n). ----

_NORMS = "backward", "ortho", "forward"


@lowers("_fft_c2c")
def complex_fft(out: Type, x: Tensor, axes: Axes, scaling: int, forward: bool) -> Tensor:
    if not axes:
        return x
    transform, norms = (fft.fftn, _NORMS) if forward else (fft.ifftn, _NORMS[::-1])
    return transform(x, None, axes, norms[scaling])


@lowers("_fft_r2c")
def real_fft(out: Type, x: Tensor, axes: Axes, scaling: int, is_half: bool) -> Tensor:
    return (fft.rfftn if is_half else fft.fftn)(x, None, axes, _NORMS[scaling])


@lowers("_fft_c2r")
def inverse_real_fft(out: Type, x: Tensor, axes: Sequence[int], scaling: int, _: Any) -> Tensor:
    lengths: list[Any] = [out.shape[axis] for axis in axes]
    return fft.irfftn(x, lengths, axes, _NORMS[::-1][scaling])
