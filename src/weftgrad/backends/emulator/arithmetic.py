"""The elementwise operations that lowering leaves. Every input has a result.

Only the sign and payload of a NaN that an operation produces are left open.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from weftgrad.backends.emulator.values import Array, held_as
from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import (
    DType,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    truncated_in,
    uint64,
    widened,
)
from weftgrad.ir.expr import Op, not_expanded
from weftgrad.ir.kernel.statements import Special

Operation = Callable[..., Array]
Table = dict[Op, Operation]


def _divide(x: Array, y: Array) -> Array:
    """Rounds towards zero. The smallest integer over -1 wraps, and anything over 0 is 0."""
    quotient: Array = (x - np.fmod(x, y)) // y
    return quotient


def _shift(shift: Operation) -> Operation:
    def shifted(x: Array, count: Array) -> Array:
        last = 8 * x.itemsize - 1
        if count.size == 1 and 0 <= count.item() <= last:
            return shift(x, count)
        everything_out = shift(shift(x, last), 1)
        return np.where((count >= 0) & (count <= last), shift(x, count & last), everything_out)

    return shifted


def _extreme(beats: Operation) -> Operation:
    """A NaN wins. Of two zeros, the second does."""

    def extreme(a: Array, b: Array) -> Array:
        return np.where(beats(a, b) | (a != a), a, b)

    return extreme


def _from_libm(function: Callable[..., float], special: Operation) -> Operation:
    """NumPy's own versions differ in the last bit from one processor to another."""

    def one(*numbers: float) -> float:
        try:
            return function(*numbers)
        except (ValueError, OverflowError):  # How Python reports a NaN or an infinity.
            return float(special(*numbers))

    return np.vectorize(one, otypes=[np.float64])


_ANY: Table = {
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.REM: np.fmod,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
}
_INTEGER: Table = _ANY | {
    Op.NOT: np.invert,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.MAX: np.maximum,
    Op.MIN: np.minimum,
    Op.DIV: _divide,
    Op.SHL: _shift(np.left_shift),
    Op.SHR: _shift(np.right_shift),
}
_FLOAT32: Table = _ANY | {
    Op.DIV: np.divide,
    Op.SQRT: np.sqrt,
    Op.FLOOR: np.floor,
    Op.TRUNC: np.trunc,
    Op.ROUND: np.rint,
    Op.MAX: _extreme(np.greater),
    Op.MIN: _extreme(np.less),
}
_FLOAT64: Table = _FLOAT32 | {
    Op.SIN: _from_libm(math.sin, np.sin),
    Op.COS: _from_libm(math.cos, np.cos),
    Op.TANH: _from_libm(math.tanh, np.tanh),
    Op.ATAN2: _from_libm(math.atan2, np.arctan2),
    Op.POW: _from_libm(math.pow, np.power),
    Op.ERF: np.vectorize(math.erf, otypes=[np.float64]),
}
_FLOATS: dict[DType, Table] = {float32: _FLOAT32, float64: _FLOAT64}

# What an atomic does to memory. NumPy's maximum and minimum also let a NaN win.
ATOMIC: dict[Op, np.ufunc] = {
    Op.ADD: np.add,
    Op.MUL: np.multiply,
    Op.MAX: np.maximum,
    Op.MIN: np.minimum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
}
SPECIAL: dict[Special, Operation] = {
    Special.POPCOUNT: lambda x: np.bitwise_count(x).astype(np.uint32),
    Special.ROUGH_EXP2: lambda x: np.where(x < -126, 0, np.exp2(x)),
    Special.LARGER: np.fmax,
}


def operation(op: Op, dtype: DType) -> Operation:
    table = _FLOATS.get(dtype, {}) if dtype.is_float else _INTEGER
    if op not in table:
        raise not_expanded(op, dtype)
    return table[op]


def cast(x: Array, source: DType, target: DType) -> Array:
    if (source, target) == (float16, float32):
        return x.view(np.float16).astype(np.float32)
    if (source, target) == (float32, float16):
        return x.astype(np.float16).view(np.uint16)
    if (source, target) == (float32, bfloat16):
        bits = x.view(np.uint32)
        return np.where(x == x, bits + 0x7FFF + (bits >> 16 & 1) >> 16, 0x7FFF).astype(np.uint16)
    if widened(source) is not source or widened(target) is not target:
        raise CompilerError(f"a cast from {source} to {target} should have been expanded by a pass")
    if source.is_float and target.is_int:
        return _float_to_integer(x, target)
    return np.not_equal(x, 0) if target is bool_ else x.astype(held_as(target))


def _float_to_integer(x: Array, target: DType) -> Array:
    """Truncates and wraps. NaN and huge values act as the smallest integer, as torch's on x86."""
    via = truncated_in(target)
    fits = abs(x) < 2.0 ** (via.bitsize - 1)
    result = np.where(fits, x, via.min).astype(held_as(via)).astype(held_as(target))
    if target is uint64:
        return np.where((x >= 2.0**63) & (x < 2.0**64), x.astype(np.uint64), result)
    return result
