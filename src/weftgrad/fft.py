"""Discrete Fourier transforms, with the names and arguments of `torch.fft` and `torch.stft`.

Each takes O(n log n) time for any length. `n` or `s` first cuts the input, or pads it with zeros.
`norm` says which direction divides by the length: "backward", "forward", or "ortho" for both.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import complex_of, int32, real_of, widened
from weftgrad.ir.expr import require_real
from weftgrad.ir.graph.complex import Fourier
from weftgrad.ir.graph.primitives import Overlap
from weftgrad.ir.graph.views import with_axis
from weftgrad.lazy.record import apply
from weftgrad.lazy.sizes import at_least
from weftgrad.tensor import Tensor, dtypes
from weftgrad.tensor.arguments import Axes, check_choice, to_axis, to_int, unpacked
from weftgrad.tensor.promotion import DTypeLike, as_float, concrete, to_dtype

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hamming_window", "hann_window", "hfft", "ifft",
    "ifft2", "ifftn", "ifftshift", "ihfft", "irfft", "irfft2", "irfftn", "istft", "rfft", "rfft2",
    "rfftfreq", "rfftn", "stft",
]  # fmt: skip

Lengths = Sequence[int] | None
_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}  # Of 1 / n, going forwards.
FORWARD, BACKWARD = -1, 1  # The exponent's sign.


def _scale(n: int, norm: str | None, is_inverse: bool) -> float:
    check_choice("norm", norm, _POWERS)
    return float(n ** (_POWERS[norm] - 1 if is_inverse else -_POWERS[norm]))


def _axis_and_length(x: Tensor, n: int | None, dim: int) -> tuple[int, int]:
    if not x.ndim:
        raise ShapeError("a Fourier transform needs an axis, and the shape is ()")
    axis = to_axis(dim, x._shape)
    if (length := to_int(x._shape[axis] if n is None else n)) < 1:
        raise ShapeError(f"a Fourier transform needs at least 1 point, not {length}")
    return axis, length


def _resized(x: Tensor, axis: int, length: int) -> Tensor:
    """Cut, or padded with zeros. A symbolic size becomes that number."""
    if x._shape[axis] == length:
        return x
    return x.pad(with_axis((None,) * x.ndim, axis, (0, length - x._shape[axis])))  # type: ignore[arg-type]


def _transform(x: Tensor, axis: int, n: int, count: int, sign: int, scale: float) -> Tensor:
    value = _resized(x, axis, n)._value.cast(complex_of(concrete(as_float(x.dtype))))
    value = value.fitted(with_axis(value.shape, axis, n))
    return x._result(value if n == 1 else apply(Fourier, [value], axis, count, sign, scale))


def _from_half(x: Tensor, n: int | None, dim: int, sign: int, norm: str | None) -> Tensor:
    """Of a Hermitian signal. A term and its mirror image add up to twice the first's real part."""
    axis, given = _axis_and_length(x, None, dim)
    axis, n = _axis_and_length(x, 2 * (given - 1) if n is None else n, dim)
    half = _resized(x, axis, count := min(given, n // 2 + 1))
    k = Tensor.arange(count, dtype=int32).reshape(count, *[1] * (x.ndim - axis - 1))
    doubled = (2 * k % n).eq(0).where(half.real, half * 2)
    return _transform(doubled, axis, n, n, sign, _scale(n, norm, sign == BACKWARD)).real.clone()


def _to_half(x: Tensor, n: int | None, dim: int, sign: int, norm: str | None) -> Tensor:
    require_real(x.dtype, "a one-sided transform")
    axis, n = _axis_and_length(x, n, dim)
    return _transform(x, axis, n, n // 2 + 1, sign, _scale(n, norm, sign == BACKWARD))


# ---- Along one axis ----


def fft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The result is complex128 for float64 and complex128, and otherwise complex64."""
    axis, n = _axis_and_length(input, n, dim)
    return _transform(input, axis, n, n, FORWARD, _scale(n, norm, False))


def ifft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    axis, n = _axis_and_length(input, n, dim)
    return _transform(input, axis, n, n, BACKWARD, _scale(n, norm, True))


def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The first n // 2 + 1 terms of a real signal's `fft`. The rest are their conjugates."""
    return _to_half(input, n, dim, FORWARD, norm)


def irfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """`n` is the length of the real result. Without it, that is even."""
    return _from_half(input, n, dim, BACKWARD, norm)


def hfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The real `fft` of a Hermitian signal, given its first half."""
    return _from_half(input, n, dim, FORWARD, norm)


def ihfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    return _to_half(input, n, dim, BACKWARD, norm)


# ---- Along several ----


def _lengths(x: Tensor, s: Lengths, dim: Axes) -> list[tuple[int | None, int]]:
    """For each axis in the order given: its `n`, and the axis. A length of -1 keeps the input's."""
    given = range(-(x.ndim if s is None else len(s)), 0) if dim is None else unpacked([dim])
    axes = [to_axis(axis, x._shape) for axis in given]
    if not axes or len(set(axes)) < len(axes) or (s is not None and len(s) != len(axes)):
        raise ShapeError(f"s={s} and dim={dim} must name each of some axes of {x._shape} once")
    return [
        (None if n == -1 else n, axis) for n, axis in zip(s or [-1] * len(axes), axes, strict=True)
    ]


def fftn(input: Tensor, s: Lengths = None, dim: Axes = None, norm: str | None = None) -> Tensor:
    """Along `dim`, by default all axes, or as many last ones as `s` has lengths."""
    for n, axis in reversed(_lengths(input, s, dim)):
        input = fft(input, n, axis, norm)
    return input


def ifftn(input: Tensor, s: Lengths = None, dim: Axes = None, norm: str | None = None) -> Tensor:
    for n, axis in _lengths(input, s, dim):
        input = ifft(input, n, axis, norm)
    return input


def rfftn(input: Tensor, s: Lengths = None, dim: Axes = None, norm: str | None = None) -> Tensor:
    """The last of `dim` is the one-sided axis."""
    *others, last = _lengths(input, s, dim)
    input = rfft(input, *last, norm)
    for n, axis in others:
        input = fft(input, n, axis, norm)
    return input


def irfftn(input: Tensor, s: Lengths = None, dim: Axes = None, norm: str | None = None) -> Tensor:
    *others, last = _lengths(input, s, dim)
    for n, axis in others:
        input = ifft(input, n, axis, norm)
    return irfft(input, *last, norm)


def fft2(input: Tensor, s: Lengths = None, dim: Axes = (-2, -1), norm: str | None = None) -> Tensor:
    return fftn(input, s, dim, norm)


def ifft2(
    input: Tensor, s: Lengths = None, dim: Axes = (-2, -1), norm: str | None = None
) -> Tensor:
    return ifftn(input, s, dim, norm)


def rfft2(
    input: Tensor, s: Lengths = None, dim: Axes = (-2, -1), norm: str | None = None
) -> Tensor:
    return rfftn(input, s, dim, norm)


def irfft2(
    input: Tensor, s: Lengths = None, dim: Axes = (-2, -1), norm: str | None = None
) -> Tensor:
    return irfftn(input, s, dim, norm)


# ---- Frequencies ----


def fftshift(input: Tensor, dim: Axes = None) -> Tensor:
    """Rolls the term of frequency 0 to the middle."""
    axes = [axis for _, axis in _lengths(input, None, dim)]
    return input.roll([input.shape[axis] // 2 for axis in axes], axes)


def ifftshift(input: Tensor, dim: Axes = None) -> Tensor:
    axes = [axis for _, axis in _lengths(input, None, dim)]
    return input.roll([(input.shape[axis] + 1) // 2 for axis in axes], axes)


def fftfreq(n: int, d: float = 1.0, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
    """The frequency of each term of `fft`, for samples that are `d` apart."""
    k = (Tensor.arange(n, **options) + n // 2) % n - n // 2
    return k.cast(dtype or dtypes.default_float) / n / d


def rfftfreq(n: int, d: float = 1.0, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
    return Tensor.arange(n // 2 + 1, **options).cast(dtype or dtypes.default_float) / n / d


# ---- Short-time transforms ----


def hann_window(
    window_length: int, periodic: bool = True, dtype: DTypeLike | None = None, **options: Any
) -> Tensor:
    """A `periodic` window is a symmetric one that is longer by 1, without its last element."""
    wanted = to_dtype(dtype or dtypes.default_float)
    if window_length == 1:
        return Tensor.ones(1, dtype=wanted, **options)
    turns = Tensor.arange(window_length, **options).cast(widened(wanted))
    return (turns * math.pi / (window_length - (not periodic))).sin().square().cast(wanted)


def hamming_window(
    window_length: int, periodic: bool = True, dtype: DTypeLike | None = None, **options: Any
) -> Tensor:
    return hann_window(window_length, periodic, dtype, **options) * 0.92 + 0.08


def _framing(
    n_fft: int, hop_length: int | None, win_length: int | None, window: Tensor | None
) -> tuple[int, Tensor]:
    """The hop, and the window in the middle of `n_fft` elements."""
    hop = n_fft // 4 if hop_length is None else to_int(hop_length)
    width = n_fft if win_length is None else to_int(win_length)
    if hop < 1 or not 0 < width <= n_fft:
        given = f"n_fft={n_fft}, hop_length={hop} and win_length={width}"
        raise ShapeError(f"frames need a hop of 1 or more and a window within n_fft, not {given}")
    if window is not None and window.shape != (width,):
        raise ShapeError(f"the window has the shape {window.shape}, but win_length is {width}")
    window = Tensor(1.0).expand(width) if window is None else window
    return hop, window.pad(((n_fft - width) // 2, (n_fft - width + 1) // 2))


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool = True,
) -> Tensor:
    """From (..., samples) to (..., frequencies, frames). The samples may be symbolic."""
    hop, window = _framing(n_fft := to_int(n_fft), hop_length, win_length, window)
    if input.ndim and center:
        input = input.pad((n_fft // 2, n_fft // 2), pad_mode)
    if not input.ndim or not at_least(input._shape[-1], n_fft):
        raise ShapeError(f"a signal of shape {input._shape} has no frame of {n_fft} samples")
    frames = input.unfold(-1, n_fft, hop) * window
    transform = rfft if (not frames.dtype.is_complex if onesided is None else onesided) else fft
    spectra = transform(frames.mT, dim=-2, norm="ortho" if normalized else None)
    return spectra if return_complex else spectra.view_as_real()


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The inverse of `stft`. A sample that no window covers raises, when it is computed."""
    hop, window = _framing(n_fft := to_int(n_fft), hop_length, win_length, window)
    if not input.dtype.is_complex:
        raise DTypeError(f"istft takes complex spectra, not {input.dtype}")
    onesided = input.mT.shape[-1] != n_fft if onesided is None else onesided
    if input.shape[-2] != (n_fft // 2 + 1 if onesided else n_fft) or (onesided and return_complex):
        asked = f"n_fft={n_fft}, onesided={onesided} and return_complex={return_complex}"
        raise ShapeError(f"spectra of shape {input._shape} do not fit {asked}")
    frames = (ifft if return_complex else irfft)(
        input.mT, n_fft, norm="ortho" if normalized else None
    )
    covered, start = n_fft + hop * (input._shape[-1] - 1), n_fft // 2 * center

    def overlapped(x: Tensor) -> Tensor:
        total = x._result(apply(Overlap, [x._value], x.ndim - 2, covered, hop, 1))
        return total[..., start : covered - start if length is None else start + length]

    weights = overlapped(window.cast(real_of(frames.dtype)).square().expand(frames._shape[-2:]))
    message = "istft cannot invert these windows, since none of them covers sample {index}"
    signal = overlapped(frames * window) / weights._refused_if(weights < 1e-11, message)
    return signal if length is None else _resized(signal, signal.ndim - 1, length)
