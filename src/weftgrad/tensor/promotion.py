"""The `dtypes` namespace, and the promotion lattice.

bool < weakint < integers < weakfloat < fp8s < {float16, bfloat16} < float32 < float64

With a complex operand, the result is the complex type whose parts are what the parts promote to.

Python numbers are weak: they take the other operand's dtype if it is of their kind or above.
"""

from __future__ import annotations

import builtins
from functools import cache, reduce
from typing import Any

from weftgrad.errors import DTypeError, UnknownDTypeError
from weftgrad.ir import dtype as types
from weftgrad.ir.dtype import DType
from weftgrad.ir.index import Size
from weftgrad.lazy.sizes import at_least
from weftgrad.support import settings

weakint, weakfloat = types.weakint, types.weakfloat
DTypeLike = DType | str


class _DTypes:
    """Every dtype by name, groups of them, and the defaults."""

    bool = types.bool_
    int8 = char = types.int8
    int16 = short = types.int16
    int32 = int = types.int32
    int64 = long = types.int64
    uint8 = uchar = types.uint8
    uint16 = ushort = types.uint16
    uint32 = uint = types.uint32
    uint64 = ulong = types.uint64
    fp8e4m3 = types.fp8e4m3
    fp8e5m2 = types.fp8e5m2
    fp8e4m3fnuz = types.fp8e4m3fnuz
    fp8e5m2fnuz = types.fp8e5m2fnuz
    float16 = half = types.float16
    bfloat16 = types.bfloat16
    float32 = float = types.float32
    float64 = double = types.float64
    complex64 = cfloat = types.complex64
    complex128 = cdouble = types.complex128
    weakint = weakint
    weakfloat = weakfloat
    void = types.void

    fp8s = types.FP8S
    floats = types.FLOATS
    complexes = types.COMPLEXES
    sints = tuple(types.SIGNED.values())
    uints = tuple(types.UNSIGNED.values())
    ints = uints + sints
    all = (*floats, *ints, bool)

    @property
    def default_float(self) -> DType:
        return to_dtype(settings.DEFAULT_FLOAT.value)

    @default_float.setter
    def default_float(self, dtype: DTypeLike) -> None:
        settings.DEFAULT_FLOAT.value = to_dtype(dtype).name

    @property
    def default_int(self) -> DType:
        return to_dtype(settings.DEFAULT_INT.value)

    @default_int.setter
    def default_int(self, dtype: DTypeLike) -> None:
        settings.DEFAULT_INT.value = to_dtype(dtype).name

    def is_float(self, dtype: DType) -> builtins.bool:
        return dtype.is_float

    def is_int(self, dtype: DType) -> builtins.bool:
        return dtype.is_int

    def is_complex(self, dtype: DType) -> builtins.bool:
        return dtype.is_complex

    def is_unsigned(self, dtype: DType) -> builtins.bool:
        return dtype.kind == "uint"

    def is_bool(self, dtype: DType) -> builtins.bool:
        return dtype.kind == "bool"

    def min(self, dtype: DType) -> types.Number:
        return dtype.min

    def max(self, dtype: DType) -> types.Number:
        return dtype.max

    def finfo(self, dtype: DType) -> tuple[builtins.int, builtins.int]:
        """The bits of a float's exponent and of its mantissa."""
        if not dtype.is_float:
            raise DTypeError(f"finfo takes a float dtype, not {dtype}")
        return dtype.exponent, dtype.mantissa

    def from_py(self, value: Any) -> DType:
        """The default dtype for the kind of this number, or of nested lists of them."""
        if isinstance(value, list | tuple):
            return concrete(promote(*map(self.from_py, value))) if value else self.default_float
        return concrete(weak_type_of(value))


dtypes = _DTypes()


def to_dtype(given: DTypeLike) -> DType:
    """A dtype that values can be stored in, from a dtype or its name."""
    found = getattr(dtypes, given.lower(), None) if isinstance(given, str) else given
    if not isinstance(found, DType):
        raise UnknownDTypeError(
            f"{given!r} is not a dtype. They are: {', '.join(types.OF_TENSORS)}"
        )
    if found is types.void:
        raise DTypeError(f"a tensor cannot have {found}, which has no values")
    return concrete(found)


def concrete(dtype: DType) -> DType:
    """The dtype that a weak one is stored in. Any other stays as it is."""
    if dtype is weakfloat:
        return dtypes.default_float
    if dtype is types.weakcomplex:
        return types.complex_of(dtypes.default_float)
    return dtypes.default_int if dtype is weakint else dtype


def weak_type_of(value: Any) -> DType:
    if isinstance(value, bool):
        return types.bool_
    if isinstance(value, int | float):
        return weakfloat if isinstance(value, float) else weakint
    if isinstance(value, complex):
        return types.weakcomplex
    raise DTypeError(f"expected a Tensor or a number, not {type(value).__name__} {value!r:.60}")


def _level(dtype: DType) -> int:
    return 0 if dtype.kind == "bool" else 2 + 2 * dtype.is_float - (dtype in (weakint, weakfloat))


def _join(a: DType, b: DType) -> DType:
    if a is b or _level(a) != _level(b):
        return max(a, b, key=_level)
    if a.is_float and a.bitsize == b.bitsize:
        return types.float16 if a.bitsize == 8 else types.float32
    if a.kind == b.kind:
        return max(a, b, key=lambda t: t.bitsize)
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    return types.SIGNED.get(max(signed.bitsize, 2 * unsigned.bitsize), weakfloat)


@cache
def promote(*given: DType) -> DType:
    """The least upper bound of these dtypes in the lattice."""
    if any(dtype.is_complex for dtype in given):
        return types.complex_of(promote(*map(types.real_of, given)))
    # Widest first, since two fp8s alone give float16, which is not below bfloat16.
    return reduce(_join, sorted(given, key=lambda dtype: -dtype.bitsize))


def as_float(dtype: DType) -> DType:
    """The dtype of a mean, a quotient or an exponential."""
    return dtype if dtype.is_inexact else weakfloat if dtype is weakint else dtypes.default_float


def sum_type(dtype: DType, count: Size) -> DType:
    """The dtype of a sum of `count` values. Integers get 32 bits, or int64 if that could overflow.

    Any two 32-bit values could overflow, so those are assumed to hold 16-bit values.
    """
    if dtype.is_float or dtype.bitsize > 32:
        return dtype
    usual = types.uint32 if dtype.kind == "uint" else types.int32
    return types.int64 if at_least(count, 1 << 32 - min(dtype.bitsize, 16)) else usual
