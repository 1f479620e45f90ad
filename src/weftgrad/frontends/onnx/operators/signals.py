"""Fourier transforms. A last axis of 2 holds a complex number, and one of 1 a real number."""

from __future__ import annotations

import math

from weftgrad.errors import ShapeError
from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.table import axis_of, counting, moved, operator, wide
from weftgrad.ir.dtype import float64
from weftgrad.tensor import Tensor

_LEAST_NORMAL = 2.0**-126  # Of float32.


def _transform(x: Tensor, length: int, count: int, sign: int) -> Tensor:
    """The first `count` terms along the axis before the last, as products with a matrix."""
    if x.shape[-1] not in (1, 2):
        raise ShapeError(f"the last axis of a signal has 1 or 2 elements, not {x.shape[-1]}")
    x = wide(x[..., :length, :])
    # Whole turns are taken off in integers, so that a large angle loses no precision.
    angles = (counting(x.shape[-2], 0, 2) * counting(count) % length).cast(float64)
    angles = angles * (sign * 2 * math.pi / length)
    cos, sin = angles.cos().cast(x.dtype), angles.sin().cast(x.dtype)
    real, imaginary = x[..., 0] @ cos, x[..., 0] @ sin
    if x.shape[-1] == 2:
        real, imaginary = real - x[..., 1] @ sin, imaginary + x[..., 1] @ cos
    return real.stack(imaginary, dim=-1)


@operator("DFT")
def dft(
    x: Tensor,
    length: int | None = None,
    axis: int | None = None,
    *,
    node: OnnxNode,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    axis = axis_of((-2 if node.version >= 20 else 1) if axis is None else axis, x.ndim)
    y = moved(x, axis, -2)
    given = y.shape[-2]
    if inverse and onesided:  # Each term but the first and the middle one stands for two.
        length = 2 * (given - 1) if length is None else length
        terms = counting(min(given, length // 2 + 1), 0, 2)
        y = y[..., : len(terms), :] * ((terms > 0) & (2 * terms < length)).where(2, 1)
        y = _transform(y, length, length, 1)[..., :1]
    else:
        length = given if length is None else length
        y = _transform(y, length, length // 2 + 1 if onesided else length, 1 if inverse else -1)
    return moved(y / length if inverse else y, -2, axis).cast(x.dtype)


@operator("STFT")
def stft(
    x: Tensor,
    step: int,
    window: Tensor | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = x.unsqueeze(2) if x.ndim == 2 else x  # A real signal, as torch exports it.
    if x.ndim != 3:
        raise ShapeError(f"a signal has 2 or 3 axes, not {x.ndim}")
    if length is None:
        length = x.shape[1] if window is None else window.shape[0]
    frames = wide(x).unfold(1, length, step)
    frames = (frames if window is None else frames * window).transpose(2, 3)
    spectra = _transform(frames, length, length // 2 + 1 if onesided else length, -1)
    if x.shape[-1] == 1:
        # The first and middle terms are real. torch exports `angle` with the test `imaginary > 0`,
        # so an exact 0 would make a phase of pi into -pi, which a vocoder was not trained on.
        is_real = (2 * counting(spectra.shape[-2], 0, 2) % length).eq(0)
        spectra = (is_real & counting(2).eq(1)).where(_LEAST_NORMAL, spectra)
    return spectra.cast(x.dtype)
