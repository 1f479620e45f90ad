"""Element types, and what it means for a Python number to have one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from weftgrad.errors import DTypeError

Number = bool | int | float
TAKE_A_PART = "take .real, .imag or .abs() first"


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """There is one object per type, so `is` compares them."""

    name: str
    kind: Literal["bool", "int", "uint", "float", "complex", "void"]
    bitsize: int
    fmt: str | None = None  # The `struct` module's code, if it has one.
    mantissa: int = 0  # Stored fraction bits.
    # An 8-bit float may spend fewer patterns on special values than IEEE 754 does. "fn" has no
    # infinities, and all ones is NaN. "fnuz" has no negative zero either, and that pattern is NaN.
    encoding: Literal["ieee", "fn", "fnuz"] = "ieee"

    @cached_property
    def itemsize(self) -> int:
        return (self.bitsize + 7) // 8

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_int(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @cached_property
    def is_inexact(self) -> bool:
        """Whether it is a float or complex, and so can have a gradient."""
        return self.is_float or self.is_complex

    @property
    def exponent(self) -> int:
        return self.bitsize - self.mantissa - 1

    @cached_property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - (self.encoding != "fnuz")

    @cached_property
    def largest_bits(self) -> int:
        """The pattern of the largest finite float. Any larger magnitude is infinite or NaN."""
        reserved = {"ieee": 1 << self.mantissa, "fn": 1, "fnuz": 0}[self.encoding]
        return (1 << self.bitsize - 1) - 1 - reserved

    @cached_property
    def largest(self) -> float:
        """The largest finite float."""
        exponent, fraction = divmod(self.largest_bits, 1 << self.mantissa)
        return math.ldexp(1 + fraction / (1 << self.mantissa), exponent - self.bias)

    @property
    def nan_bits(self) -> int:
        if self.bitsize == 8:
            return 0x80 if self.encoding == "fnuz" else 0x7F
        return self.largest_bits + 1 | 1 << self.mantissa - 1

    @cached_property
    def min(self) -> Number:
        self.require_order()
        if self.is_int:
            return -(1 << self.bitsize - 1) if self.kind == "int" else 0
        return -self.max if self.is_float else False

    @cached_property
    def max(self) -> Number:
        """For a float, infinity if it has one."""
        self.require_order()
        if self.is_float:
            return math.inf if self.encoding == "ieee" else self.largest
        return self.min + (1 << self.bitsize) - 1 if self.is_int else True

    def require_order(self) -> None:
        if self.is_complex:
            raise DTypeError(f"this needs ordered values, and {self} has no order: {TAKE_A_PART}")

    def convert(self, value: Number) -> Number:
        """What casting `value` to this type gives: integers wrap and floats round."""
        if self.is_complex:
            return real_of(self).convert(value)
        if self.is_float:
            return self._round(float(value))
        if self.kind == "bool":
            return bool(value)
        if isinstance(value, float):
            value = self._truncate(value)
        return (int(value) - self.min) % (1 << self.bitsize) + self.min

    def _truncate(self, value: float) -> int:
        if not math.isfinite(value):
            raise DTypeError(f"{self} cannot hold {value}")
        via = truncated_in(self)
        fits = via.min <= value <= max(via.max, self.max)
        return int(value if fits else via.min)

    def _round(self, value: float) -> float:
        if value != value or self.bitsize == 64:
            return value
        if self.bitsize < 32:
            value = float32._round(value)  # Twice, as a cast from float64 does.
        size = abs(value)
        if size < 2 * self.largest:
            spacing = 2.0 ** (max(math.frexp(size)[1] - 1, 1 - self.bias) - self.mantissa)
            size = round(size / spacing) * spacing
        if size > self.largest:
            size = math.nan if self.encoding == "fnuz" else self.max
        return math.copysign(size, value) if size or self.encoding != "fnuz" else 0.0

    def bits_of(self, value: float) -> int:
        """The pattern of a value of this float type."""
        if value != value:
            return self.nan_bits
        sign, size = (math.copysign(1, value) < 0) << self.bitsize - 1, abs(value)
        if size in (0, math.inf):
            return sign | (self.largest_bits + 1 if size else 0)
        exponent = max(math.frexp(size)[1] - 1, 1 - self.bias)
        # A normal number's leading 1 carries into the exponent's field.
        significand = int(math.ldexp(size, self.mantissa - exponent))
        return sign | (exponent + self.bias - 1 << self.mantissa) + significand

    def __repr__(self) -> str:
        return f"dtypes.{self.name}"

    def __reduce__(self) -> str:
        return "bool_" if self.name == "bool" else self.name  # Copies are the same object.


bool_ = DType("bool", "bool", 1, "?")
int8 = DType("int8", "int", 8, "b")
int16 = DType("int16", "int", 16, "h")
int32 = DType("int32", "int", 32, "i")
int64 = DType("int64", "int", 64, "q")
uint8 = DType("uint8", "uint", 8, "B")
uint16 = DType("uint16", "uint", 16, "H")
uint32 = DType("uint32", "uint", 32, "I")
uint64 = DType("uint64", "uint", 64, "Q")
fp8e4m3 = DType("fp8e4m3", "float", 8, mantissa=3, encoding="fn")
fp8e5m2 = DType("fp8e5m2", "float", 8, mantissa=2)
fp8e4m3fnuz = DType("fp8e4m3fnuz", "float", 8, mantissa=3, encoding="fnuz")
fp8e5m2fnuz = DType("fp8e5m2fnuz", "float", 8, mantissa=2, encoding="fnuz")
float16 = DType("float16", "float", 16, "e", mantissa=10)
bfloat16 = DType("bfloat16", "float", 16, mantissa=7)
float32 = DType("float32", "float", 32, "f", mantissa=23)
float64 = DType("float64", "float", 64, "d", mantissa=52)
complex64 = DType("complex64", "complex", 64, "F")
complex128 = DType("complex128", "complex", 128, "D")

# No buffer or IR node has these. The weak ones are the types of Python numbers.
weakint = DType("weakint", "int", 64)
weakfloat = DType("weakfloat", "float", 64, mantissa=52)
weakcomplex = DType("weakcomplex", "complex", 128)
void = DType("void", "void", 0)

SIGNED = {t.bitsize: t for t in (int8, int16, int32, int64)}
UNSIGNED = {t.bitsize: t for t in (uint8, uint16, uint32, uint64)}
FP8S = (fp8e4m3, fp8e5m2, fp8e4m3fnuz, fp8e5m2fnuz)
FLOATS = (*FP8S, float16, bfloat16, float32, float64)
COMPLEXES = (complex64, complex128)
BY_NAME = {t.name: t for t in (bool_, *SIGNED.values(), *UNSIGNED.values(), *FLOATS)}
OF_TENSORS = BY_NAME | {t.name: t for t in COMPLEXES}  # Kernels have only the others.


def real_of(dtype: DType) -> DType:
    """The type of a complex number's parts. Any other type stays as it is."""
    return {complex64: float32, complex128: float64, weakcomplex: weakfloat}.get(dtype, dtype)


def complex_of(dtype: DType) -> DType:
    """The narrowest complex type that holds this float or complex type."""
    return {float64: complex128, weakfloat: weakcomplex}.get(real_of(dtype), complex64)


def widened(dtype: DType) -> DType:
    """The type that arithmetic is carried out in: float32 for the narrower floats."""
    return float32 if dtype.is_float and dtype.bitsize < 32 else dtype


def truncated_in(dtype: DType) -> DType:
    """A float becomes this integer on its way to `dtype`, as torch's does on x86.

    One that does not fit becomes its smallest value. The rest of the way, it wraps.
    """
    return int64 if dtype.bitsize == 64 or dtype is uint32 else int32
