"""Takes an elementwise expression of integers, and gives bounds on its values.

    (byte >> 4) | (other & 1) << 4     ->     0 to 31

They prove that an instruction cannot saturate, or that a sum is exact in float32.
"""

from __future__ import annotations

from typing import NamedTuple

from weftgrad.ir.dtype import DType
from weftgrad.ir.expr import Binary, Bitcast, Cast, Const, Expr, Op, Where

DEEPEST = 12  # Operations that are looked through.


class Range(NamedTuple):
    low: int
    high: int

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


def range_of(x: Expr, depth: int = DEEPEST) -> Range:
    whole = Range(int(x.dtype.min), int(x.dtype.max))
    if not depth or not all(y.dtype.is_int or isinstance(x, Where) for y in x.inputs):
        return whole
    found = _inferred(x, [range_of(y, depth - 1) for y in x.inputs if y.dtype.is_int])
    return found if found and whole.low <= found.low and found.high <= whole.high else whole


def reads_as(x: Expr, dtype: DType) -> bool:
    """Whether its bits mean the same in `dtype`, as those of a byte up to 127 do in either sign."""
    if not (x.dtype.is_int and dtype.is_int) or x.dtype.bitsize != dtype.bitsize:
        return x.dtype is dtype
    low, high = range_of(x)
    return dtype.min <= low and high <= dtype.max


def _inferred(x: Expr, operands: list[Range]) -> Range | None:
    """As if nothing wrapped."""
    match x, operands:
        case Const(value), []:
            return Range(int(value), int(value))
        case Where(), [a, b]:
            return Range(min(a.low, b.low), max(a.high, b.high))
        case Cast() | Bitcast(), [a]:
            return a
        case Binary(Op.ADD), [a, b]:
            return Range(a.low + b.low, a.high + b.high)
        case Binary(Op.SUB), [a, b]:
            return Range(a.low - b.high, a.high - b.low)
        case Binary(Op.MAX), [a, b]:
            return Range(max(a.low, b.low), max(a.high, b.high))
        case Binary(Op.MIN), [a, b]:
            return Range(min(a.low, b.low), min(a.high, b.high))
        case Binary(Op.AND), [a, b] if max(a.low, b.low) >= 0:
            return Range(0, min(r.high for r in (a, b) if r.low >= 0))
        case Binary(Op.OR | Op.XOR), [a, b] if min(a.low, b.low) >= 0:
            return Range(0, (1 << max(a.high, b.high).bit_length()) - 1)
        case Binary(Op.SHR), [a, _] if a.low >= 0:
            return Range(0, a.high)
        case Binary(Op.SHL), [a, b] if min(a.low, b.low) >= 0 and b.high < x.dtype.bitsize:
            return Range(0, a.high << b.high)
    return None
