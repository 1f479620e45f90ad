"""Ways to make a Tensor from nothing: constants and ranges.

Shapes may be given as several arguments or as one tuple. Each takes `dtype`, `device` and
`requires_grad` as keywords.
"""

from __future__ import annotations

import math
from numbers import Integral
from typing import TYPE_CHECKING, Any

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import DType, Number, float64
from weftgrad.ir.graph.primitives import Iota
from weftgrad.ir.index import Index, Size
from weftgrad.ir.plan import Placement
from weftgrad.lazy.record import Record, positions
from weftgrad.lazy.sizes import at_least, range_within
from weftgrad.lazy.transfers import PlaceLike, known_axis, moved, place_of, to_placement
from weftgrad.tensor import host
from weftgrad.tensor.arguments import to_int, to_shape, to_size
from weftgrad.tensor.promotion import DTypeLike, dtypes, to_dtype

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class CreationMixin:
    @classmethod
    def _create(
        cls: type[Tensor],
        value: Record,
        device: PlaceLike = None,
        requires_grad: bool | None = None,
    ) -> Tensor:
        placement = None if device is None else to_placement(device)
        if placement and placement.axis is not None:
            value = moved(value, placement.devices, placement)
        tensor = cls._of(value, placement and place_of(placement))
        tensor.requires_grad = requires_grad
        return tensor

    @classmethod
    def from_url(cls: type[Tensor], url: str, gunzip: bool = False, **options: Any) -> Tensor:
        """The bytes of a file, which is downloaded once and then cached."""
        from weftgrad.support.download import fetch  # Its libraries are slow to import.

        return cls(fetch(url, gunzip=gunzip), **options)

    @classmethod
    def full(
        cls: type[Tensor],
        shape: Any,
        fill_value: Number,
        dtype: DTypeLike | None = None,
        buffer: bool = True,
        **options: Any,
    ) -> Tensor:
        """tinygrad's `buffer` is ignored: a constant gets memory only if it needs it."""
        return cls._create(cls(fill_value, dtype=dtype)._value.expand(to_shape([shape])), **options)

    @classmethod
    def zeros(cls: type[Tensor], *shape: Any, **options: Any) -> Tensor:
        return cls.full(to_shape(shape), 0.0, **options)

    @classmethod
    def ones(cls: type[Tensor], *shape: Any, **options: Any) -> Tensor:
        return cls.full(to_shape(shape), 1.0, **options)

    @classmethod
    def empty(cls: type[Tensor], *shape: Any, **options: Any) -> Tensor:
        """Its values are not specified."""
        tensor = cls.zeros(*shape, **options)
        tensor._empty_serial = tensor._value.serial
        return tensor

    @classmethod
    def const(
        cls: type[Tensor], value: Any, dtype: Any = None, device: str | None = None
    ) -> Tensor:
        """A scalar. The dtype may also come first, as it does in some versions of tinygrad."""
        if isinstance(value, DType | str):
            value, dtype = dtype, value
        return cls(value, device, dtype)

    def _like_options(
        self: Tensor, dtype: DTypeLike | None, options: dict[str, Any]
    ) -> dict[str, Any]:
        """`options`, defaulting to this tensor's dtype and placement, for the `*_like` methods."""
        device: Any = options.get("device") or self._cell.device
        if isinstance(device, tuple) and "device" not in options:
            device = Placement(device, known_axis(self._value, device))
        return options | {"dtype": dtype or self._value.dtype, "device": device}

    def full_like(
        self: Tensor, fill_value: Number, dtype: DTypeLike | None = None, **options: Any
    ) -> Tensor:
        return self.full(self._shape, fill_value, **self._like_options(dtype, options))

    def zeros_like(self: Tensor, **options: Any) -> Tensor:
        return self.full_like(0, **options)

    def ones_like(self: Tensor, **options: Any) -> Tensor:
        return self.full_like(1, **options)

    empty_like, const_like = zeros_like, full_like

    @classmethod
    def arange(
        cls: type[Tensor],
        start: Any,
        stop: Any = None,
        step: Any = 1,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Tensor:
        """From `start` up to but not including `stop`. One number alone is the `stop`."""
        start, stop = (0, start) if stop is None else (start, stop)
        if step == 0:
            raise ShapeError(f"arange from {start} to {stop} cannot have a step of 0")
        is_whole = all(isinstance(x, Integral | Index) for x in (start, stop, step))
        wanted = to_dtype(dtype or (dtypes.default_int if is_whole else dtypes.default_float))
        make = _whole_range if is_whole else _float_range
        values, least, most = make(start, stop, step, wanted)
        if wanted.is_int and not wanted.min <= least <= most <= wanted.max:
            raise OverflowError(f"arange from {start} to {stop} does not fit {wanted}")
        return cls._create(values.cast(wanted), **options)

    @classmethod
    def linspace(
        cls: type[Tensor],
        start: float,
        stop: float,
        steps: int,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Tensor:
        """`steps` evenly spaced values, from exactly `start` to exactly `stop`."""
        wanted = to_dtype(dtype or dtypes.default_float)
        if wanted is dtypes.bool:
            raise DTypeError(f"linspace cannot give {wanted}")
        i = Record(Iota(steps := to_int(to_shape([steps])[0]), float64))
        values = i * ((stop - start) / max(steps - 1, 1)) + start
        return cls._create(i.eq(max(steps - 1, 1)).where(stop, values).cast(wanted), **options)

    @classmethod
    def eye(
        cls: type[Tensor],
        n: int,
        m: int | None = None,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Tensor:
        """`n` by `m`, with ones on the diagonal."""
        shape = to_shape([n, n if m is None else m])
        diagonal = positions(shape, 0).eq(positions(shape, 1))
        return cls._create(diagonal.cast(to_dtype(dtype or dtypes.default_float)), **options)


def _whole_range(start: Any, stop: Any, step: Any, wanted: DType) -> tuple[Record, int, int]:
    """The values, and bounds on them."""
    start, stop, step = to_size(start), to_size(stop), to_int(step)
    length: Size = -((start - stop) // step)
    if not at_least(length, 0) or length == 0:
        return Record(Iota(0, wanted)), 0, 0
    ends = start, start + (length - 1) * step
    ranges = [range_within(end, wanted if wanted.is_int else dtypes.default_int) for end in ends]
    least, most = min(a for a, _ in ranges), max(b for _, b in ranges)
    exact = wanted if wanted.is_int else host.fitting_integer(least, most)
    return Record(Iota(length, exact)) * step + start, least, most


def _float_range(start: Any, stop: Any, step: Any, wanted: DType) -> tuple[Record, int, int]:
    """The values, and bounds on their whole parts."""
    start, stop, step = float(start), float(stop), float(step)
    if not all(map(math.isfinite, (start, stop, step))):
        raise ShapeError(f"arange from {start} to {stop} in steps of {step} has no length")
    length = max(0, math.ceil((stop - start) / step))
    ends = (int(start), int(start + (length - 1) * step)) if length else (0,)
    return Record(Iota(length, float64)) * step + start, min(ends), max(ends)
