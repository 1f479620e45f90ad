"""Ways to make a Tensor from nothing: constants, ranges and random numbers.

Shapes may be given as several arguments or as one tuple. Each takes `dtype`, `device` and
`requires_grad` as keywords.
"""

from __future__ import annotations

import math
from typing import Any, Self

from weftgrad.errors import DTypeError, JitError, ShapeError
from weftgrad.graph.primitives import Iota
from weftgrad.ir.dtype import SIGNED, DType, Number, float64, uint32, uint64, widened
from weftgrad.ir.expr import Op
from weftgrad.ir.index import Index, Size, high, low
from weftgrad.runtime.device import Device
from weftgrad.tensor import host
from weftgrad.tensor.arguments import at_least, to_int, to_shape, to_size
from weftgrad.tensor.functions import Functions
from weftgrad.tensor.promotion import DTypeLike, dtypes, to_dtype
from weftgrad.tensor.random import generator, random_bits
from weftgrad.tensor.record import Record, positions, scalar
from weftgrad.tensor.tracing import current


class Creation(Functions):
    @classmethod
    def _create(
        cls, value: Record, device: str | None = None, requires_grad: bool | None = None
    ) -> Self:
        tensor = cls._of(value, None if device is None else Device.canonicalize(device))
        tensor.requires_grad = requires_grad
        return tensor

    @classmethod
    def full(
        cls,
        shape: Any,
        fill_value: Number,
        dtype: DTypeLike | None = None,
        buffer: bool = True,
        **options: Any,
    ) -> Self:
        """`buffer` is accepted for tinygrad's sake: no constant has memory until it needs it."""
        return cls._create(cls(fill_value, dtype=dtype)._value.expand(to_shape([shape])), **options)

    @classmethod
    def zeros(cls, *shape: Any, **options: Any) -> Self:
        return cls.full(to_shape(shape), 0.0, **options)

    @classmethod
    def ones(cls, *shape: Any, **options: Any) -> Self:
        return cls.full(to_shape(shape), 1.0, **options)

    @classmethod
    def empty(cls, *shape: Any, **options: Any) -> Self:
        """Its values are not specified."""
        return cls.zeros(*shape, **options)

    def _alike(self, options: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in options.items() if value is not None}
        return {"dtype": self._value.dtype, "device": self._cell.device} | given

    def full_like(self, fill_value: Number, **options: Any) -> Self:
        return self.full(self.shape, fill_value, **self._alike(options))

    def zeros_like(self, **options: Any) -> Self:
        return self.full_like(0, **options)

    def ones_like(self, **options: Any) -> Self:
        return self.full_like(1, **options)

    empty_like = zeros_like

    @classmethod
    def arange(
        cls,
        start: Any,
        stop: Any = None,
        step: Any = 1,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Self:
        start, stop = (0, start) if stop is None else (start, stop)
        if step == 0:
            raise ShapeError(f"arange from {start} to {stop} cannot have a step of 0")
        if any(
            not hasattr(x, "__index__") and not isinstance(x, Index) for x in (start, stop, step)
        ):
            count = max(0, math.ceil((stop - start) / step))
            values = Record(Iota(count, float64)) * float(step) + float(start)
            return cls._create(values.cast(to_dtype(dtype or dtypes.default_float)), **options)
        start, stop, step = to_size(start), to_size(stop), to_int(step)
        length: Size = -((start - stop) // step)
        length = length if at_least(length, 0) else 0
        ends = (
            [end(x) for x in (start, start + (length - 1) * step) for end in (low, high)]
            if length != 0
            else [0]
        )
        wanted = to_dtype(dtype or dtypes.default_int)
        if wanted.is_int and not wanted.min <= min(ends) <= max(ends) <= wanted.max:
            raise OverflowError(f"arange from {start} to {stop} does not fit {wanted}")
        exact = wanted if wanted.is_int else host.fitting_integer(min(ends), max(ends))
        return cls._create((Record(Iota(length, exact)) * step + start).cast(wanted), **options)

    @classmethod
    def linspace(
        cls, start: float, stop: float, steps: int, dtype: DTypeLike | None = None, **options: Any
    ) -> Self:
        wanted = to_dtype(dtype or dtypes.default_float)
        if wanted is dtypes.bool:
            raise DTypeError(f"linspace cannot give {wanted}")
        i = Record(Iota(to_shape([steps])[0], float64))
        values = i * ((stop - start) / max(steps - 1, 1)) + start
        return cls._create(i.eq(max(steps - 1, 1)).where(stop, values).cast(wanted), **options)

    @classmethod
    def eye(
        cls, n: int, m: int | None = None, dtype: DTypeLike | None = None, **options: Any
    ) -> Self:
        shape = to_shape([n, n if m is None else m])
        diagonal = positions(shape, 0).eq(positions(shape, 1))
        return cls._create(diagonal.cast(to_dtype(dtype or dtypes.default_float)), **options)

    # ---- Random numbers ----

    @staticmethod
    def manual_seed(seed: int = 0) -> None:
        """Without it, each process gets a seed from the operating system."""
        if current.trace:
            raise JitError("call manual_seed outside a jitted function: later calls do not run it")
        generator.seed(to_int(seed))

    @classmethod
    def _bits(cls, shape: Any, options: dict[str, Any]) -> Record:
        options["device"] = Device.canonicalize(options.get("device"))
        return random_bits(to_shape(shape), options["device"])

    @classmethod
    def rand(cls, *shape: Any, dtype: DTypeLike | None = None, **options: Any) -> Self:
        """Uniform in [0, 1)."""
        wanted = _float_type(dtype)
        return cls._create(_fraction(cls._bits(shape, options), wanted).cast(wanted), **options)

    @classmethod
    def uniform(
        cls,
        *shape: Any,
        low: float = 0.0,
        high: float = 1.0,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Self:
        if not low <= high:
            raise ValueError(f"uniform needs low <= high, not {low} and {high}")
        wanted = to_dtype(dtype or dtypes.default_float)
        fraction = _fraction(
            cls._bits(shape, options), widened(wanted) if wanted.is_float else float64
        )
        return cls._create((fraction * (high - low) + low).cast(wanted), **options)

    @classmethod
    def normal(
        cls,
        *shape: Any,
        mean: float = 0.0,
        std: float = 1.0,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Self:
        """By the Box-Muller transform, from the two halves of each element's bits."""
        if not std >= 0:
            raise ValueError(f"normal needs std >= 0, not {std}")
        wanted, bits = _float_type(dtype), cls._bits(shape, options)
        u, v = (half.cast(uint32).cast(widened(wanted)) for half in (bits, bits.binary(Op.SHR, 32)))
        radius = (((u + 0.5) * 2.0**-32).unary(Op.LOG) * -2).unary(Op.SQRT)
        values = radius * (v * (2 * math.pi * 2.0**-32)).unary(Op.COS)
        return cls._create((values * std + mean).cast(wanted), **options)

    @classmethod
    def randn(cls, *shape: Any, **options: Any) -> Self:
        return cls.normal(*shape, **options)

    @classmethod
    def randint(
        cls,
        *shape: Any,
        low: int = 0,
        high: int = 10,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Self:
        """Uniform over low, low + 1, ... high - 1."""
        wanted = to_dtype(dtype or dtypes.default_int)
        if not (wanted.is_int and isinstance(low, int) and isinstance(high, int)):
            raise DTypeError(f"randint takes integers, not low={low!r}, high={high!r}, {wanted}")
        if not wanted.min <= low < high <= wanted.max + 1:
            raise ValueError(f"randint needs low < high within {wanted}, not {low} and {high}")
        bits = cls._bits(shape, options)
        offset = bits if high - low == 2**64 else bits.binary(Op.REM, high - low)
        return cls._create((offset + scalar(low, uint64)).cast(wanted), **options)

    def rand_like(self, **options: Any) -> Self:
        return self.rand(self.shape, **self._alike(options))

    def randn_like(self, **options: Any) -> Self:
        return self.randn(self.shape, **self._alike(options))

    @classmethod
    def _centered(cls, shape: Any, bound: float, options: dict[str, Any]) -> Self:
        return cls.uniform(*shape, low=-bound, high=bound, **options)

    @classmethod
    def scaled_uniform(cls, *shape: Any, **options: Any) -> Self:
        return cls._centered(shape, math.prod(_fans(shape)) ** -0.5, options)

    @classmethod
    def glorot_uniform(cls, *shape: Any, **options: Any) -> Self:
        return cls._centered(shape, math.sqrt(6 / sum(_fans(shape))), options)

    @classmethod
    def kaiming_uniform(cls, *shape: Any, a: float = 0.01, **options: Any) -> Self:
        return cls._centered(shape, math.sqrt(6 / (1 + a * a) / _fans(shape)[1]), options)

    @classmethod
    def kaiming_normal(cls, *shape: Any, a: float = 0.01, **options: Any) -> Self:
        return cls.normal(*shape, std=math.sqrt(2 / (1 + a * a) / _fans(shape)[1]), **options)


def _float_type(dtype: DTypeLike | None) -> DType:
    if not (wanted := to_dtype(dtype or dtypes.default_float)).is_float:
        raise DTypeError(f"this distribution needs a float dtype, not {wanted}")
    return wanted


def _fraction(bits: Record, dtype: DType) -> Record:
    """In [0, 1), with only as many bits as `dtype` holds, so that rounding never reaches 1."""
    kept, wide = dtype.mantissa + 1, widened(dtype)
    return bits.binary(Op.SHR, 64 - kept).cast(SIGNED[wide.bitsize]).cast(wide) * 2.0**-kept


def _fans(shape: Any) -> tuple[int, int]:
    """A weight's outputs and inputs."""
    first, *rest = map(to_int, to_shape(shape) or (1,))
    return max(first, 1), max(math.prod(rest), 1)
