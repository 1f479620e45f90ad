"""Small expressions on bits, for scalars and vectors alike."""

from __future__ import annotations

from weftgrad.ir.dtype import SIGNED, UNSIGNED, DType, Number, uint32, uint64
from weftgrad.ir.expr import Binary, Bitcast, Cast, Const, Expr, Op, const
from weftgrad.ir.kernel.statements import Intrinsic, Special


def word(value: int) -> Expr:
    return const(value, uint32)


def long(value: int) -> Expr:
    return const(value, uint64)


def viewed(x: Expr, dtype: DType) -> Expr:
    """The same bits in another type. Registers have none, so values often go there and back."""
    if isinstance(x, Const) and x.dtype.is_int and dtype.is_int:
        return const(x.value, dtype)
    return (x.x if isinstance(x, Bitcast) else x).bitcast(dtype)


def unsigned(x: Expr) -> Expr:
    return viewed(x, UNSIGNED[x.dtype.bitsize])


def signed(x: Expr) -> Expr:
    return viewed(x, SIGNED[x.dtype.bitsize])


def resized(x: Expr, dtype: DType) -> Expr:
    """An integer, cut or extended."""
    return const(x.value, dtype) if isinstance(x, Const) else x.cast(dtype)


def halves(x: Expr) -> tuple[Expr, Expr]:
    """The low and high half, unsigned."""
    x, size = unsigned(x), x.dtype.bitsize // 2
    high = x.like(int(x.value) >> size) if isinstance(x, Const) else x >> size
    return resized(x, UNSIGNED[size]), resized(high, UNSIGNED[size])


def joined(low: Expr, high: Expr) -> Expr:
    """Undoes `halves`."""
    size = low.dtype.bitsize
    low, high, dtype = unsigned(low), unsigned(high), UNSIGNED[2 * size]
    match low, high:
        case Const(a), Const(b):
            return const(int(a) | int(b) << size, dtype)
        case Cast(x), Cast(Binary(Op.SHR, y)) if x is y and x.dtype is dtype:
            if halves(x)[1] is high:
                return x
    return low.cast(dtype) | high.cast(dtype) << size


def field(x: Expr, start: int, width: int, extend: bool = False) -> Expr:
    """Some bits of an unsigned `x`, moved down. With `extend`, the top one fills the rest."""
    size = x.dtype.bitsize
    if extend:
        return unsigned(signed(x << size - start - width) >> size - width)
    x = x >> start if start else x
    return x if start + width == size else x & (1 << width) - 1


def bit(x: Expr, place: Expr | int) -> Expr:
    return (x >> (place if isinstance(place, int) else place.cast(x.dtype)) & 1).ne(0)


def ones(count: Expr) -> Expr:
    """So many low bits. A count of the whole width or more gives all."""
    return (count.like(1) << count) - 1


def smaller(a: Expr, b: Expr | Number) -> Expr:
    return a.apply(Op.MIN, b)


def larger(a: Expr, b: Expr | Number) -> Expr:
    return a.apply(Op.MAX, b)


def clipped(x: Expr, least: Number, most: Number) -> Expr:
    return smaller(larger(x, least), most)


def count_ones(x: Expr) -> Expr:
    """Of 32 or 64 bits, as a uint32. So are the results of the next two."""
    if x.dtype.bitsize == 64:
        low, high = halves(x)
        return count_ones(low) + count_ones(high)
    return Intrinsic(Special.POPCOUNT, (unsigned(x),))


def trailing_zeros(x: Expr) -> Expr:
    return count_ones((x - 1) & ~x)


def leading_zeros(x: Expr) -> Expr:
    for power in range(x.dtype.bitsize.bit_length() - 1):
        x = x | x >> (1 << power)
    return count_ones(~x)


def reversed_bits(x: Expr) -> Expr:
    """Swaps neighbouring bits, then pairs, and so on up to the halves."""
    size = x.dtype.bitsize
    for power in range(size.bit_length() - 1):
        lower = sum(1 << i for i in range(size) if not i >> power & 1)
        x = (x & lower) << (1 << power) | x >> (1 << power) & lower
    return x
