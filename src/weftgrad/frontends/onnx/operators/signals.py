"""Fourier transforms. A last axis of 2 holds a complex number, and one of 1 a real number."""

from __future__ import annotations

from weftgrad import fft
from weftgrad.errors import ShapeError
from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.table import axis_of, operator, take, wide
from weftgrad.tensor import Tensor

_LEAST_NORMAL = 2.0**-126  # Of float32.


def _signal(x: Tensor) -> Tensor:
    if x.shape[-1] not in (1, 2):
        raise ShapeError(f"the last axis of a signal has 1 or 2 elements, not {x.shape[-1]}")
    return wide(x).view_as_complex() if x.shape[-1] == 2 else wide(x).squeeze(-1)


def _spectrum(x: Tensor, length: int | None, axis: int, onesided: int) -> Tensor:
    if not onesided:
        return fft.fft(x, length, axis)
    if not x.is_complex():
        return fft.rfft(x, length, axis)
    return take(y := fft.fft(x, length, axis), axis, slice(y.shape[axis] // 2 + 1))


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
    if not inverse:
        y = _spectrum(_signal(x), length, axis, onesided)
    else:
        y = (fft.irfft if onesided else fft.ifft)(_signal(x), length, axis)
    return (y.view_as_real() if y.is_complex() else y.unsqueeze(-1)).cast(x.dtype)


def _with_defined_phases(spectra: Tensor) -> Tensor:
    """Moves exact zeros aside, where onnxruntime has rounding noise.

    torch exports `angle` as atan(imaginary / real), with the test `imaginary > 0`. That would make
    the phase of 0 NaN, and that of a negative number -pi, which a vocoder was not trained on.
    """
    real, imaginary = spectra[..., 0], spectra[..., 1]
    is_moved = real.eq(0).stack(real < 0, dim=-1) & imaginary.eq(0).unsqueeze(-1)
    return is_moved.where(spectra + _LEAST_NORMAL, spectra)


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
    frames = _signal(x).unfold(1, length, step)
    frames = frames if window is None else frames * window
    spectra = _spectrum(frames, length, -1, onesided).view_as_real()
    return _with_defined_phases(spectra).cast(x.dtype)
