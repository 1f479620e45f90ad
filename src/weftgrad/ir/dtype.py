"""Element types, and what it means for a Python number to have one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

Number = bool | int | float


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """There is one object per type, so `is` compares them."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bitsize: int
    fmt: str | None = None  # The `struct` module's code, if it has one.
    mantissa: int = 0  # Stored fraction bits.

    @property
    def itemsize(self) -> int:
        return (self.bitsize + 7) // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_int(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def exponent(self) -> int:
        return self.bitsize - self.mantissa - 1

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    @property
    def min(self) -> Number:
        if self.is_int:
            return -(1 << self.bitsize - 1) if self.kind == "int" else 0
        return -math.inf if self.is_float else False

    @property
    def max(self) -> Number:
        if self.is_int:
            return self.min + (1 << self.bitsize) - 1
        return math.inf if self.is_float else True

    def convert(self, value: Number) -> Number:
        """The value of this type that stands for `value`: integers wrap and floats round."""
        if self.kind == "bool":
            return bool(value)
        if self.is_int:
            return (int(value) - self.min) % (1 << self.bitsize) + self.min
        value = float(value)
        if self.bitsize == 64 or value == 0 or not math.isfinite(value):
            return value
        if abs(value) < 2.0 ** (self.bias + 1):
            spacing = 2.0 ** (max(math.frexp(value)[1] - 1, 1 - self.bias) - self.mantissa)
            value = math.copysign(round(value / spacing) * spacing, value)
        return value if abs(value) < 2.0 ** (self.bias + 1) else math.copysign(math.inf, value)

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
float16 = DType("float16", "float", 16, "e", mantissa=10)
bfloat16 = DType("bfloat16", "float", 16, mantissa=7)
float32 = DType("float32", "float", 32, "f", mantissa=23)
float64 = DType("float64", "float", 64, "d", mantissa=52)

SIGNED = {t.bitsize: t for t in (int8, int16, int32, int64)}
UNSIGNED = {t.bitsize: t for t in (uint8, uint16, uint32, uint64)}
FLOATS = (float16, bfloat16, float32, float64)
BY_NAME = {t.name: t for t in (bool_, *SIGNED.values(), *UNSIGNED.values(), *FLOATS)}


def widened(dtype: DType) -> DType:
    """The type that arithmetic is carried out in: float32 for the narrower floats."""
    return float32 if dtype.is_float and dtype.bitsize < 32 else dtype
