"""Transcendental functions as straight-line vector code: reduce the range, then a polynomial.

In float32 each is within 4 ulp. `tools/fit_polynomials.py` made the coefficients. In float64,
exp and log use their series, and the rest stay for the device's maths library.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from weftgrad.ir.dtype import SIGNED, UNSIGNED, DType, float32, float64, int32
from weftgrad.ir.expr import Binary, Expr, Op, Unary, Where, const
from weftgrad.ir.rewrite import RuleSet, rule

_EXP = (0.49999994, 0.1666652, 0.041668408, 0.008368914, 0.0013814191)
_LOG = (
    0.3333333, -0.2500082, 0.20001227, -0.16623357, 0.14201757,
    -0.13160186, 0.12761587, -0.076345034,
)  # fmt: skip
_SIN = (-0.16666655, 0.008332155, -0.00019514453)
_COS = (0.041666646, -0.0013887308, 2.443221e-05)
_TANH = (-0.3333328, 0.13331442, -0.053739715, 0.020639084, -0.0057049827)
_ERF_NEAR = (
    0.12837917, -0.37612626, 0.112835854, -0.026853813, 0.0051883277,
    -0.0008010194, 7.853862e-05,
)  # fmt: skip
_ERF_FAR = (
    -1.8496056, -2.6389668, -0.8431176, -0.0415035, 0.009895462,
    -0.0018293841, 0.00018637943,
)  # fmt: skip

_LN2 = Fraction("0.6931471805599453094172321214581765680755")
_HALF_PI = Fraction("1.5707963267948966192313216916397514420986")
LARGEST_REDUCED_ANGLE = 1e6


def _split(value: Fraction, dtype: DType) -> tuple[float, float]:
    """A head so short that multiplying it by a whole number is exact, and what is left."""
    scale = 2 ** (9 if dtype is float32 else 31)
    head = Fraction(round(value * scale), scale)
    return float(head), float(value - head)


def _horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _bits(x: Expr) -> Expr:
    return x.bitcast(SIGNED[x.dtype.bitsize])


def _clamp(x: Expr, low: float, high: float) -> Expr:
    """Keeps NaN, for which both comparisons are false."""
    x = (x < low).where(low, x)
    return (x > high).where(high, x)


def _nearest_whole(x: Expr, scale: float) -> tuple[Expr, Expr]:
    """round(x * scale), as a float and as an integer.

    Adding a number so large that it has no fraction bits rounds, and leaves the result in the
    low bits of the sum.
    """
    large = x.like(1.5 * 2.0**x.dtype.mantissa)
    shifted = x.fma(scale, large)
    return shifted - large, _bits(shifted) - _bits(large)


def _with_sign_of(magnitude: Expr, x: Expr) -> Expr:
    bits = _bits(x)
    return (_bits(magnitude) ^ (bits & bits.dtype.min)).bitcast(x.dtype)


def _exp_reduced(r: Expr, exponent: Expr) -> Expr:
    """exp(r) * 2**exponent, for |r| <= ln(2) / 2."""
    dtype = r.dtype
    series = _EXP if dtype is float32 else [1 / math.factorial(k) for k in range(2, 14)]
    result = _horner(r, (1, 1, *series))
    # Scaling in two halves gets subnormal results, zero and infinity right.
    half = exponent >> 1
    for part in (half, exponent - half):
        result = result * ((part + dtype.bias) << dtype.mantissa).bitcast(dtype)
    return result


def exp(x: Expr) -> Expr:
    x = _clamp(x, -104, 89) if x.dtype is float32 else _clamp(x, -746, 710)
    n, exponent = _nearest_whole(x, float(1 / _LN2))
    head, tail = _split(_LN2, x.dtype)
    return _exp_reduced(n.fma(-tail, n.fma(-head, x)), exponent)


def exp2(x: Expr) -> Expr:
    x = _clamp(x, -151, 129) if x.dtype is float32 else _clamp(x, -1076, 1025)
    n, exponent = _nearest_whole(x, 1)
    return _exp_reduced((x - n) * float(_LN2), exponent)


def log(x: Expr) -> Expr:
    """x = 2**n * (1 + f) with 1 + f in [sqrt(1/2), sqrt(2)), so log x = n ln 2 + log(1 + f)."""
    dtype = x.dtype
    subnormal = x < 2.0 ** (1 - dtype.bias)
    bits = _bits(subnormal.where(x * 2.0**dtype.mantissa, x))
    exponent = (bits - _bits(x.like(math.sqrt(0.5)))) >> dtype.mantissa
    f = (bits - (exponent << dtype.mantissa)).bitcast(dtype) - 1
    n = exponent.cast(int32).cast(dtype)
    n = subnormal.where(n - dtype.mantissa, n)
    if dtype is float32:
        correction = f * f * _horner(f, (-0.5, *_LOG))
    else:  # log(1 + f) = 2 atanh(s), and 2s = f - s*f.
        s = f / (f + 2)
        correction = s * (s * s).fma(_horner(s * s, [2 / k for k in range(3, 25, 2)]), -f)
    head, tail = _split(_LN2, dtype)
    result = n.fma(head, n.fma(tail, correction) + f)
    special = x.eq(0).where(-math.inf, (x < 0).where(math.nan, x))
    return ((x > 0) & (x < math.inf)).where(result, special)


def _sine(x: Expr, op: Op) -> Expr:
    """x = n * pi/2 + r. The quadrant n picks the sine or cosine of r, and the sign."""
    wide = x.cast(float64)  # Near a multiple of pi/2, float32 would cancel to nothing.
    n, quadrant = _nearest_whole(wide, float(1 / _HALF_PI))
    head, tail = _split(_HALF_PI, float64)
    r = n.fma(-tail, n.fma(-head, wide)).cast(float32)
    quadrant = quadrant.cast(int32) + int(op is Op.COS)
    square = r * r
    sine = r * _horner(square, (1, *_SIN))
    cosine = _horner(square, (1, -0.5, *_COS))
    result = (quadrant & 1).eq(0).where(sine, cosine)
    result = (_bits(result) ^ ((quadrant & 2) << 30)).bitcast(float32)
    if op is Op.SIN:
        result = x.eq(0).where(x, result)  # Keeps the sign of zero.
    return Where(abs(x) > LARGEST_REDUCED_ANGLE, wide.apply(op).cast(float32), result, rare=True)


def tanh(x: Expr) -> Expr:
    a, square = abs(x), x * x
    near = (a * square).fma(_horner(square, _TANH), a)
    return _with_sign_of((a < 0.625).where(near, 1 - 2 / (exp(a + a) + 1)), x)


def erf(x: Expr) -> Expr:
    a = abs(x)
    near = a.fma(_horner(x * x, _ERF_NEAR), a)
    far = 1 - exp(_horner((a > 4).where(4, a) - 1, _ERF_FAR))  # The fit is of log(1 - erf).
    return _with_sign_of((a < 1).where(near, far), x)


def _float_power(x: Expr, y: Expr) -> Expr:
    """exp(y log x) in float64, whose spare bits absorb the error, with C's special cases."""
    result = exp(y.cast(float64) * log(abs(x).cast(float64))).cast(float32)
    whole = y.apply(Op.TRUNC).eq(y)
    odd = whole & (y * 0.5).apply(Op.TRUNC).ne(y * 0.5)
    result = odd.where(_with_sign_of(result, x), result)
    result = ((x < 0) & (x > -math.inf) & ~whole).where(math.nan, result)
    return (y.eq(0) | x.eq(1) | (x.eq(-1) & abs(y).eq(math.inf))).where(1, result)


def _integer_power(x: Expr, y: Expr) -> Expr:
    """By squaring. A negative exponent gives 0, unless the base is 1 or -1."""
    result, square = x.like(1), x
    for bit in range(x.dtype.bitsize):
        result = ((y >> bit) & 1).ne(0).where(result * square, result)
        square = square * square
    return result if x.dtype.kind == "uint" else ((y < 0) & abs(x).ne(1)).where(0, result)


def threefry(counter: Expr, key: Expr) -> Expr:
    """Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011)."""
    word, double = UNSIGNED[32], UNSIGNED[64]
    keys = [key.cast(word), (key >> 32).cast(word)]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = counter.cast(word) + keys[0], (counter >> 32).cast(word) + keys[1]
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = a + b
            b = ((b << turn) | (b >> 32 - turn)) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a.cast(double) | (b.cast(double) << 32)


_ANY_WIDTH: dict[Op, Callable[[Expr], Expr]] = {
    Op.EXP: exp,
    Op.EXP2: exp2,
    Op.LOG: log,
    Op.SIGMOID: lambda x: 1 / (exp(-x) + 1),
}
_FLOAT32: dict[Op, Callable[[Expr], Expr]] = _ANY_WIDTH | {
    Op.SIN: lambda x: _sine(x, Op.SIN),
    Op.COS: lambda x: _sine(x, Op.COS),
    Op.TANH: tanh,
    Op.ERF: erf,
}


@rule(Unary)
def expand_function(node: Unary) -> Expr | None:
    if node.op is Op.RELU:
        return (node.x < 0).where(const(0, node.dtype), node.x)
    function = {float32: _FLOAT32, float64: _ANY_WIDTH}.get(node.dtype, {}).get(node.op)
    return function(node.x) if function else None


@rule(Binary)
def expand_power(node: Binary) -> Expr | None:
    if node.op is Op.POW and node.dtype.is_int:
        return _integer_power(node.a, node.b)
    return _float_power(node.a, node.b) if node.op is Op.POW and node.dtype is float32 else None


@rule(Binary)
def expand_threefry(node: Binary) -> Expr | None:
    return threefry(node.a, node.b) if node.op is Op.THREEFRY else None


EXPAND_MATH = RuleSet(expand_function, expand_power, expand_threefry)
