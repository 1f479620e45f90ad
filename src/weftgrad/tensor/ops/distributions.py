"""Tensors of random numbers, each element a function of its own 64 bits from `lazy/random.py`.

Shapes and keywords are as in `creation.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, Any

from weftgrad.errors import DTypeError, JitError
from weftgrad.ir.dtype import SIGNED, DType, float64, real_of, uint32, uint64, widened
from weftgrad.ir.expr import Op, require_real
from weftgrad.lazy.random import generator, random_bits
from weftgrad.lazy.record import Record, scalar
from weftgrad.lazy.tracing import current, refuse_in_body
from weftgrad.lazy.transfers import to_placement
from weftgrad.tensor.arguments import to_int, to_shape
from weftgrad.tensor.promotion import DTypeLike, dtypes, to_dtype

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class DistributionMixin:
    @staticmethod
    def manual_seed(seed: int = 0) -> None:
        """Without it, each process gets a seed from the operating system."""
        refuse_in_body("call manual_seed")
        if current.trace:
            raise JitError("call manual_seed outside a jitted function: later calls do not run it")
        generator.seed(to_int(seed))

    @classmethod
    def _bits(cls: type[Tensor], shape: Any, options: dict[str, Any]) -> Record:
        options["device"] = placement = to_placement(options.get("device"))
        return random_bits(to_shape(shape), placement.devices[0])

    @classmethod
    def rand(
        cls: type[Tensor], *shape: Any, dtype: DTypeLike | None = None, **options: Any
    ) -> Tensor:
        """Uniform in [0, 1)."""
        if dtype and to_dtype(dtype).is_complex:
            return cls._complex_draw(cls.rand, shape, to_dtype(dtype), 1, options)
        wanted = _float_type(dtype)
        return cls._create(_fraction(cls._bits(shape, options), wanted).cast(wanted), **options)

    @classmethod
    def uniform(
        cls: type[Tensor],
        *shape: Any,
        low: float = 0.0,
        high: float = 1.0,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Tensor:
        """Uniform in [low, high)."""
        if not low <= high:
            raise ValueError(f"uniform needs low <= high, not {low} and {high}")
        wanted = to_dtype(dtype or dtypes.default_float)
        require_real(wanted, "uniform")
        working = widened(wanted) if wanted.is_float else float64
        values = _fraction(cls._bits(shape, options), working) * (high - low) + low
        if not wanted.is_float:
            return cls._create(values.unary(Op.FLOOR).cast(wanted), **options)
        values = values.cast(wanted)  # Rounding may reach `high`, which then wraps around.
        return cls._create((values < high).where(values, low), **options)

    @classmethod
    def normal(
        cls: type[Tensor],
        *shape: Any,
        mean: float = 0.0,
        std: float = 1.0,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Tensor:
        """By the Box-Muller transform, from the two halves of each element's bits."""
        if not std >= 0:
            raise ValueError(f"normal needs std >= 0, not {std}")
        wanted, bits = _float_type(dtype), cls._bits(shape, options)
        u, v = (half.cast(uint32).cast(widened(wanted)) for half in (bits, bits.binary(Op.SHR, 32)))
        radius = (((u + 0.5) * 2.0**-32).unary(Op.LOG) * -2).unary(Op.SQRT)
        values = radius * (v * (2 * math.pi * 2.0**-32)).unary(Op.COS)
        return cls._create((values * std + mean).cast(wanted), **options)

    @classmethod
    def randn(cls: type[Tensor], *shape: Any, **options: Any) -> Tensor:
        """Normal, with mean 0 and standard deviation 1."""
        if (dtype := options.get("dtype")) and to_dtype(dtype).is_complex:
            return cls._complex_draw(cls.normal, shape, to_dtype(dtype), math.sqrt(0.5), options)
        return cls.normal(*shape, **options)

    @classmethod
    def _complex_draw(
        cls: type[Tensor],
        draw: Callable[..., Tensor],
        shape: Any,
        dtype: DType,
        scale: float,
        options: dict[str, Any],
    ) -> Tensor:
        of_parts = options | {"dtype": real_of(dtype), "requires_grad": None}
        real, imag = (draw(*shape, **of_parts) * scale for _ in range(2))
        result = real.complex(imag)
        result.requires_grad = options.get("requires_grad")
        return result

    @classmethod
    def randint(
        cls: type[Tensor],
        *shape: Any,
        low: int = 0,
        high: int = 10,
        dtype: DTypeLike | None = None,
        **options: Any,
    ) -> Tensor:
        """Uniform over low, low + 1, ... high - 1."""
        wanted = to_dtype(dtype or dtypes.default_int)
        if not (wanted.is_int and isinstance(low, Integral) and isinstance(high, Integral)):
            raise DTypeError(f"randint takes integers, not low={low!r}, high={high!r}, {wanted}")
        low, high = to_int(low), to_int(high)
        if not wanted.min <= low < high <= wanted.max + 1:
            raise ValueError(f"randint needs low < high within {wanted}, not {low} and {high}")
        bits = cls._bits(shape, options)
        offset = bits if high - low == 2**64 else bits.binary(Op.REM, high - low)
        return cls._create((offset + scalar(low, uint64)).cast(wanted), **options)

    def rand_like(self: Tensor, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
        return self.rand(self._shape, **self._like_options(dtype, options))

    def randn_like(self: Tensor, dtype: DTypeLike | None = None, **options: Any) -> Tensor:
        return self.randn(self._shape, **self._like_options(dtype, options))

    @classmethod
    def _centered(cls: type[Tensor], shape: Any, bound: float, options: dict[str, Any]) -> Tensor:
        return cls.uniform(*shape, low=-bound, high=bound, **options)

    @classmethod
    def scaled_uniform(cls: type[Tensor], *shape: Any, **options: Any) -> Tensor:
        """Within 1 / sqrt(number of elements) of 0."""
        return cls._centered(shape, math.prod(_fans(shape)) ** -0.5, options)

    @classmethod
    def glorot_uniform(cls: type[Tensor], *shape: Any, **options: Any) -> Tensor:
        """With variance 2 / (inputs + outputs), for a weight of (outputs, *inputs)."""
        return cls._centered(shape, math.sqrt(6 / sum(_fans(shape))), options)

    @classmethod
    def kaiming_uniform(cls: type[Tensor], *shape: Any, a: float = 0.01, **options: Any) -> Tensor:
        """With variance 2 / ((1 + a * a) * inputs), for a leaky ReLU of slope `a`."""
        return cls._centered(shape, math.sqrt(6 / (1 + a * a) / _fans(shape)[1]), options)

    @classmethod
    def kaiming_normal(cls: type[Tensor], *shape: Any, a: float = 0.01, **options: Any) -> Tensor:
        """With the variance of `kaiming_uniform`."""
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
    """A weight's fan-out and fan-in."""
    first, *rest = map(to_int, to_shape(shape) or (1,))
    return max(first, 1), max(math.prod(rest), 1)
