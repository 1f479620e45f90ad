"""Resize and GridSample: each output is a weighted sum of the elements near some place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weftgrad.errors import ShapeError
from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.table import (
    along,
    axis_of,
    choose,
    counting,
    operator,
    take,
    wide,
)
from weftgrad.frontends.onnx.values import Array
from weftgrad.ir.dtype import float64
from weftgrad.tensor import Tensor
from weftgrad.tensor.ops.resampling import cubic

_TIE = 1e-6  # So near to a half counts as one, since a float32 scale is seldom exact.
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5 - _TIE),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_RADII = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2, "bicubic": 2}


def _places(
    mode: str, old: int, new: int, scale: float, crop: tuple[float, float], precision: Any
) -> Array:
    """Where in the old axis each new element lies, with the scale applied in `precision`."""
    i, exact = np.arange(new, dtype=precision), precision(old * scale)
    middle, (start, end) = (i + 0.5) / scale, crop
    centred, share = middle - 0.5, np.arange(new) / max(new - 1, 1)
    # Rounded where onnxruntime rounds, since that decides which element is nearest at a near-tie.
    shift = old / 2 * (1 - new / exact)
    symmetric = (shift + (np.arange(new) + 0.5) / scale - 0.5).astype(precision)
    options = {
        "half_pixel": centred,
        "half_pixel_symmetric": symmetric,
        "pytorch_half_pixel": centred if new > 1 else i,
        "align_corners": share * (old - 1),
        "asymmetric": i / scale,
        "tf_half_pixel_for_nn": middle,
        "tf_crop_and_resize": (start + (share if new > 1 else i + 0.5) * (end - start)) * (old - 1),
    }
    return np.asarray(choose("coordinate_transformation_mode", mode, options), np.float64)


def _targets(
    old: Sequence[int], scales: Sequence[float], sizes: Sequence[int], policy: str
) -> list[tuple[int, float]]:
    """Each axis's new length and its scale."""
    if bool(scales) == bool(sizes):
        raise ShapeError("it needs either scales or sizes")
    if scales:  # In float32, as they are stored: 10 * 0.7 is then 7.
        return [(int(np.float32(n) * np.float32(s)), s) for n, s in zip(old, scales, strict=True)]
    ratios = [new / n for n, new in zip(old, sizes, strict=True)]
    if policy == "stretch":
        return list(zip(sizes, ratios, strict=True))
    scale = choose("the policy", policy, {"not_larger": min(ratios), "not_smaller": max(ratios)})
    return [(int(n * scale + 0.5), scale) for n in old]


def _whole_ratio(scale: float, length: int) -> tuple[int, int] | None:
    """(n, 1) or (1, n), if the scale is that, and float32 gives the same new length as integers."""
    if scale >= 1:
        return (int(scale), 1) if scale % 1 == 0 else None
    down = round(1 / scale) if scale > 2**-22 else 1
    is_reciprocal = scale == float(np.float32(1 / down)) and scale * down >= 1
    return (1, down) if is_reciprocal and length < 2**22 else None


def _linear_by_ratio(x: Tensor, axis: int, up: int, down: int) -> Tensor:
    """With half-pixel centres. Places are found in integers, so the length may stay symbolic."""
    old = x.shape[axis]
    places = ((2 * counting(old * up // down) + 1) * down - up).maximum(0)  # In 1 / (2 * up).
    before, share = places // (2 * up), (places % (2 * up)).cast(x.dtype) / (2 * up)
    first, second = (take(x, axis, i.minimum(old - 1)) for i in (before, before + 1))
    share = along(share, axis, x.ndim)
    return share.eq(0).where(first, first * (1 - share) + second * share)


@operator("Resize", "Upsample")
def resize(
    x: Tensor,
    roi: Sequence[float] = (),
    scales: Sequence[float] = (),
    sizes: Sequence[int] = (),
    *,
    node: OnnxNode,
    mode: str = "nearest",
    axes: Sequence[int] = (),
    antialias: int = 0,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    radius, transform = choose("mode", mode, _RADII), coordinate_transformation_mode
    if is_old := node.version < 11:  # Then the second input had the scales.
        roi, scales, transform = (), scales or roi, "asymmetric"
    axes = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    crops = transform == "tf_crop_and_resize"
    roi = roi if crops and roi else [0.0] * len(axes) + [1.0] * len(axes)
    is_aligned = transform == "asymmetric" and (is_old or nearest_mode == "floor")
    repeats = not radius and (is_aligned or (transform == "half_pixel" and "round" in nearest_mode))
    if (
        repeats
        and not sizes
        and len(scales) == len(axes)
        and all(s >= 1 and s % 1 == 0 for s in scales)
    ):
        for axis, scale in zip(axes, scales, strict=True):  # This needs no size as a number.
            x = x.repeat_interleave(int(scale), axis) if scale > 1 else x
        return x
    is_plain = radius == 1 and transform == "half_pixel" and not (antialias or sizes)
    if is_plain and x.dtype.is_float and len(scales) == len(axes):
        ratios = [_whole_ratio(s, x.shape[axis]) for axis, s in zip(axes, scales, strict=True)]
        if all(ratios):
            y = wide(x)
            for axis, ratio in zip(axes, filter(None, ratios), strict=True):
                y = y if ratio == (1, 1) else _linear_by_ratio(y, axis, *ratio)
            return y.cast(x.dtype)
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    y = x if not radius else wide(x) if x.dtype.is_float else x.cast(float64)
    # A stored scale of 0.6 is a little more than that, and 3 / 0.6 is 5 only in float32.
    precision = np.float32 if scales and not radius else np.float64
    outside: list[Tensor] = []
    for i, (axis, (new, scale)) in enumerate(zip(axes, targets, strict=True)):
        old = x.shape[axis]
        if scale == 1 and not crops:
            continue
        places = _places(transform, old, new, scale, (roi[i], roi[len(axes) + i]), precision)
        if crops:
            outside.append(along(Tensor((places < 0) | (places > old - 1), x.device), axis, x.ndim))
        if not radius:
            rounding = ("floor" if scale >= 1 else "ceil") if is_old else nearest_mode
            # Without the first rounding, an error in the last bit would decide a tie.
            nearest = choose("nearest_mode", rounding, _ROUNDINGS)(places.round(9))
            y = take(y, axis, nearest.clip(0, old - 1).astype(np.int64))
            continue
        stretch = min(scale, 1) if antialias else 1  # A wider kernel averages what is dropped.
        reach = math.ceil(radius / stretch)
        taps = np.floor(places).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
        distance = np.abs(taps - places) * stretch
        weights = (
            1 - distance
            if radius == 1
            else np.where(distance <= 1, *cubic(distance, cubic_coeff_a))
        )
        counts = (distance < radius) & ((taps >= 0) & (taps < old) | (not exclude_outside))
        weights = np.where(counts, weights, 0)
        weights /= np.where(counts.any(0), weights.sum(0), 1)
        terms = (
            take(y, axis, tap.clip(0, old - 1)) * along(Tensor(w, y.device, y.dtype), axis, x.ndim)
            for tap, w in zip(taps, weights.astype(y.dtype.name), strict=True)
        )
        y = functools.reduce(Tensor.add, terms)
    for mask in outside:
        y = mask.where(extrapolation_value, y)
    return (y.round().clip(x.dtype.min, x.dtype.max) if radius and x.dtype.is_int else y).cast(
        x.dtype
    )


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = ("nearest", "bilinear", "bicubic")[choose("mode", mode, _RADII)]
    return x.grid_sample(grid, mode, padding_mode, bool(align_corners)).cast(x.dtype)
