"""Tensor methods that read an image between its elements: each result is a weighted sum of taps."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import float32, float64, int64
from weftgrad.ir.graph.views import with_axis
from weftgrad.ir.index import Shape, Size, prod
from weftgrad.lazy.sizes import at_least, equal, pin, same_shape
from weftgrad.tensor.arguments import Ints, check_choice, to_shape
from weftgrad.tensor.promotion import as_float

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

Taps = Sequence[tuple["Tensor", Any]]  # Pairs of a position and its weight.

# Beyond this length, a float32 has too few bits for a place between two elements.
LONGEST_FOR_FLOAT32 = 2**16
# How far each mode reaches, in elements, and how many axes its name speaks of.
_RADII = {"nearest": 0, "nearest-exact": 0, "area": 0, "linear": 1}
_RADII |= {"bilinear": 1, "trilinear": 1, "bicubic": 2}
_RANKS = {"bilinear": 2, "trilinear": 3, "bicubic": 2}


class ResamplingMixin:
    def interpolate(
        self: Tensor,
        size: Ints | None = None,
        mode: str = "linear",
        align_corners: bool | None = False,
        *,
        scale_factor: float | Sequence[float] | None = None,
        recompute_scale_factor: bool | None = None,
        antialias: bool = False,
    ) -> Tensor:
        """Resizes as many last axes as `size` has. One `scale_factor` is for all but the first two.

        `mode` is linear (or bilinear, trilinear), bicubic, nearest, nearest-exact or area. With
        `antialias`, shrinking widens the filter, as Pillow does.
        """
        check_choice("interpolate's mode", mode, _RADII)
        if (align_corners or antialias) and not _RADII[mode]:
            raise ShapeError(
                f"align_corners and antialias go with linear and cubic modes, not {mode!r}"
            )
        sizes, factors = _new_sizes(self._shape, size, scale_factor, mode)
        if mode == "area":
            return self._adaptive_average(sizes)
        dtype = self._value.dtype
        x = self._result(self._widened()[0] if _RADII[mode] else self._value)
        for axis, (length, factor) in enumerate(zip(sizes[::-1], factors[::-1], strict=True), 1):
            if not equal(length, x._shape[-axis]):
                places = _Places(x, -axis, length, None if recompute_scale_factor else factor)
                x = places.resampled(mode, bool(align_corners), antialias)
        rounds = x.dtype.is_float and not dtype.is_float
        return (x.round().clamp(dtype.min, dtype.max) if rounds else x).cast(dtype)

    def grid_sample(
        self: Tensor,
        grid: Tensor,
        mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: bool | None = False,
    ) -> Tensor:
        """Reads images (batch, channels, *image) at the points of `grid`, (batch, *out, axes).

        A point's coordinates run from -1 to 1, with that of the last axis first. `mode` is
        bilinear, nearest or bicubic, and `padding_mode` is zeros, border or reflection.
        """
        check_choice("grid_sample's mode", mode, ("bilinear", "nearest", "bicubic"))
        check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
        grid, image = self._tensor(grid), self._shape[2:]
        fits = image and grid.ndim == self.ndim and equal(grid._shape[-1], len(image))
        if not (fits and equal(grid._shape[0], self._shape[0]) and at_least(prod(image), 1)):
            raise ShapeError(f"a grid of shape {grid._shape} does not fit images of {self._shape}")
        if not grid.dtype.is_float:
            raise DTypeError(f"a grid holds floats, not {grid.dtype}")
        margin = 0.0 if align_corners else 0.5  # How far past the outer elements -1 and 1 lie.

        def inside(place: Tensor, length: Size) -> Tensor:
            if padding_mode == "reflection" and at_least(length, 2):
                span = place.const(length - 1, place.dtype) + 2 * margin
                # Rounded as in torch, since the gradient jumps where a place meets an element.
                rest = (distance := (place + margin).abs()).fmod(span)
                place = ((distance / span).floor() % 2).eq(0).where(rest, span - rest) - margin
            if padding_mode == "zeros":
                return place
            return (place <= 0).where(0, (place >= length - 1).where(length - 1, place))

        taps: list[Taps] = []
        points = grid._result(grid._widened()[0]).flatten(1, -2)
        for axis, length in enumerate(image):
            place = (points[..., -1 - axis] + 1) / 2 * (length - bool(align_corners)) - margin
            if mode == "bicubic":
                taps.append([(inside(tap, length), w) for tap, w in _cubic_taps(place)])
            else:
                place = inside(place, length)
                taps.append(linear_taps(place) if mode == "bilinear" else [(place.round(), 1)])
        y = sampled(self._result(self._widened()[0]), taps)
        return y.cast(as_float(self.dtype)).reshape(*self._shape[:2], *grid._shape[1:-1])

    def affine_grid(
        self: Tensor, size: Sequence[int], align_corners: bool | None = False
    ) -> Tensor:
        """A grid for images of `size`, from these matrices of (batch, 2, 3) or (batch, 3, 4)."""
        shape = to_shape([size])
        image = shape[2:]
        if not image or not same_shape(self._shape, (shape[0], len(image), len(image) + 1)):
            raise ShapeError(f"matrices of shape {self._shape} do not fit images of {shape}")
        x = self._result(self._widened()[0]).reshape(shape[0], *[1] * len(image), *self._shape[1:])
        grid = x[..., -1]
        for i, n in enumerate(reversed(image)):
            line = (x.arange(n) * 2 + 1 - n).cast(x.dtype).reshape(n, *[1] * (i + 1))
            grid = grid + x[..., i] * (line / (n - 1 if align_corners and at_least(n, 2) else n))
        return grid.cast(as_float(self.dtype))


def cubic(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys' kernel: its piece for distances up to 1, and that for those from 1 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * a


def linear_taps(place: Tensor) -> Taps:
    left = place.floor()
    return [(left, left + 1 - place), (left + 1, place - left)]


def _cubic_taps(place: Tensor) -> Taps:
    share = place - (left := place.floor())
    distances = enumerate((share + 1, share, 1 - share, 2 - share))
    return [(left + (i - 1), cubic(distance, -0.75)[i in (0, 3)]) for i, distance in distances]


def sampled(x: Tensor, taps: Sequence[Taps]) -> Tensor:
    """Weighted sums of elements of images (batch, channels, *image). Those outside count as 0.

    For each axis of the image, `taps` has pairs of a position and a weight, each (batch, places).
    """
    image, flat, terms = x._shape[2:], x.flatten(2), []
    for corner in itertools.product(*taps):
        index, weight, inside = x.const(0, int64), x.const(1, x.dtype), x.const(True)
        for (position, share), length in zip(corner, image, strict=True):
            index = index * length + position.cast(int64).clip(0, length - 1)
            weight, inside = weight * share, inside & (position >= 0) & (position < length)
        picked = flat._taken(2, index.unsqueeze(1).expand(*x._shape[:2], index._shape[1]))
        weight = weight.expand(index._shape).unsqueeze(1)
        terms.append(inside.unsqueeze(1).where(picked * weight, 0))
    return functools.reduce(type(x).add, terms)


def _new_sizes(
    shape: Shape, size: Ints | None, scale_factor: Any, mode: str
) -> tuple[Shape, Sequence[float | None]]:
    """Of each axis that is resized, with its scale factor if that was given."""
    if (size is None) == (scale_factor is None):
        raise ShapeError("interpolate takes either a size or a scale_factor")
    given = scale_factor if size is None else size
    rank = _RANKS.get(mode, len(shape) - 2 if size is None or mode == "area" else 1)
    numbers = tuple(given) if isinstance(given, Sequence) else (given,) * rank
    if not 0 < len(numbers) <= len(shape) or len(numbers) != _RANKS.get(mode, len(numbers)):
        raise ShapeError(f"cannot interpolate shape {shape} by {given} in the mode {mode!r}")
    old = shape[-len(numbers) :]
    if size is None:
        pairs = zip(old, numbers, strict=True)
        sizes = tuple(n * int(by) if by % 1 == 0 else math.floor(pin(n) * by) for n, by in pairs)
    else:
        sizes = to_shape([numbers])
    if not all(at_least(n, 1) for n in sizes + old):
        raise ShapeError(f"cannot interpolate shape {shape} to the size {sizes}")
    return sizes, numbers if size is None else [None] * len(sizes)


class _Places:
    """Resizes one axis. Places are rounded as torch rounds them, so both pick the same taps."""

    def __init__(self, x: Tensor, axis: int, length: Size, factor: float | None) -> None:
        self.x, self.axis, self.length, self.factor = x, axis, length, factor
        self.old = x._shape[axis]
        is_long = any(at_least(n, LONGEST_FOR_FLOAT32 + 1) for n in (self.old, length))
        dtype = float64 if is_long or x.dtype is float64 else float32
        self.i = x.arange(length, dtype=dtype).reshape(length, *[1] * (-1 - axis))

    def ratio(self, align_corners: bool) -> Any:
        if align_corners and not at_least(self.length, 2):
            return 0.0
        if self.factor and not align_corners:
            return 1 / self.factor
        a, b = self.old - align_corners, self.length - align_corners
        return (
            a / b
            if isinstance(a, int) and isinstance(b, int)
            else self.i.const(a, self.i.dtype) / b
        )

    def at(self, place: Tensor) -> Tensor:
        """The element at each of these places, or the nearest one that there is."""
        index = place.cast(int64).clamp(0, self.old - 1)
        shape = with_axis(self.x._shape, self.axis % self.x.ndim, index._shape[0])
        return self.x._taken(self.axis, index.expand(shape))

    def resampled(self, mode: str, align_corners: bool, antialias: bool) -> Tensor:
        i, ratio = self.i, self.ratio(align_corners)
        if not (radius := _RADII[mode]):
            return self.at((i + 0.5 if mode == "nearest-exact" else i) * ratio)
        if antialias:
            return self.filtered(radius, align_corners)
        place = i * ratio if align_corners else (i + 0.5) * ratio - 0.5
        taps = linear_taps(place.maximum(0)) if radius == 1 else _cubic_taps(place)
        terms = [self.at(tap) * weight.cast(self.x.dtype) for tap, weight in taps]
        total: Tensor = sum(terms[1:], terms[0])
        return total

    def filtered(self, radius: int, align_corners: bool) -> Tensor:
        """The number of taps depends on the ratio, so the sizes are needed as numbers."""
        self.old, self.length = pin(self.old), pin(self.length)
        stretch = max(ratio := self.ratio(align_corners), 1)
        count, middle = 2 * math.ceil(radius * stretch) + 1, ((self.i + 0.5) * ratio).unsqueeze(1)
        offsets = self.i.arange(count).reshape(count, *self.i._shape[1:])
        taps = (middle - radius * stretch + 0.5).floor() + offsets
        distance = (taps + 0.5 - middle).abs() / stretch
        weights = 1 - distance if radius == 1 else (distance <= 1).where(*cubic(distance, -0.5))
        counts = (distance < radius) & (taps >= 0) & (taps < self.old)
        weights = counts.where(weights, 0)
        weights = (weights / weights.sum(1, keepdim=True)).cast(self.x.dtype)
        windows = self.at(taps.flatten(0, 1)).unflatten(self.axis, (self.length, count))
        return windows.mul(weights).masked_fill(~counts, 0).sum(self.axis)
