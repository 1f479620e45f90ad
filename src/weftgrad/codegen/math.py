"""Transcendental functions as straight-line vector code: reduce the range, then a polynomial.

    # before
    y = exp(x)
    # after
    x = clamp(x, -104, 89)
    n = round(x / ln2)
    r = fma(n, -ln2_tail, fma(n, -ln2_head, x))  # Cody and Waite's range reduction.
    p = fma(fma(..., r, 1), r, 1)  # A polynomial for exp(r), by Horner's rule.
    y = p * 2**(n >> 1) * 2**(n - (n >> 1))  # Each power is made from its bits.

Each is within 4 ulp. `tools/fit_polynomials.py` made the float32 coefficients. In float64, exp and
log use their series, and only sin, cos, tanh, erf, atan2 and pow stay for the device's maths
library, or for `math64.py`. Every branch is computed in every lane, and `where` picks one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from weftgrad.ir.dtype import SIGNED, UNSIGNED, DType, float32, float64, int32
from weftgrad.ir.expr import Binary, Expr, Op, Unary, Where
from weftgrad.ir.rewrite import RuleSet, rule

_EXP = (0.49999994, 0.1666652, 0.041668408, 0.008368914, 0.0013814191)
_LOG = (
    0.3333333, -0.2500082, 0.20001227, -0.16623357, 0.14201757,
    -0.13160186, 0.12761587, -0.076345034,
)  # fmt: skip
_SIN = (-0.16666655, 0.008332155, -0.00019514453)
_COS = (0.041666646, -0.0013887308, 2.443221e-05)
_TANH = (-0.3333328, 0.13331442, -0.053739715, 0.020639084, -0.0057049827)
_ATAN = (
    -0.333333, 0.19998549, -0.14264242, 0.10952185, -0.08403449,
    0.057957567, -0.031177815, 0.010914587, -0.0017936173,
)  # fmt: skip
_ERF_NEAR = (
    0.12837917, -0.37612626, 0.112835854, -0.026853813, 0.0051883277,
    -0.0008010194, 7.853862e-05,
)  # fmt: skip
_ERF_FAR = (
    -1.8496056, -2.6389668, -0.8431176, -0.0415035, 0.009895462,
    -0.0018293841, 0.00018637943,
)  # fmt: skip
_NORMAL_TAIL = (
    -0.99999964, -1.1511228, -0.4590605, -0.05294727, 0.0077078147,
    -0.0006146523, 1.818762e-06, 2.408322e-06,
)  # fmt: skip
_EXP2 = (1.0000001, 0.69314694, 0.2402212, 0.05550713, 0.009675542, 0.0013276472)

LN2 = Fraction("0.6931471805599453094172321214581765680755")
_LN10 = Fraction("2.3025850929940456840179914546843642076011")
HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529")
LARGEST_REDUCED_ANGLE = 1e6
_TINY = 2.0**-56  # Too small to change 1, even in float64.


def split(value: Fraction, dtype: DType) -> tuple[float, float]:
    """A head so short that multiplying it by a whole number is exact, and what is left."""
    scale = 2 ** (9 if dtype is float32 else 31)
    head = Fraction(round(value * scale), scale)
    return float(head), float(value - head)


def horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _bits(x: Expr) -> Expr:
    return x.bitcast(SIGNED[x.dtype.bitsize])


def clamp(x: Expr, low: float, high: float) -> Expr:
    """Keeps NaN, for which both comparisons are false."""
    x = (x < low).where(low, x)
    return (x > high).where(high, x)


def nearest_whole(x: Expr, scale: float) -> tuple[Expr, Expr]:
    """round(x * scale), as a float and as an integer.

    Adding a number so large that it has no fraction bits rounds, and leaves the result in the
    low bits of the sum.
    """
    large = x.like(1.5 * 2.0**x.dtype.mantissa)
    shifted = x.fma(scale, large)
    return shifted - large, _bits(shifted) - _bits(large)


def with_sign_of(magnitude: Expr, x: Expr) -> Expr:
    bits = _bits(x)
    return (_bits(magnitude) ^ (bits & bits.dtype.min)).bitcast(x.dtype)


# ---- Exponentials ----


def _power_of_two(exponent: Expr, dtype: DType) -> Expr:
    return ((exponent + dtype.bias) << dtype.mantissa).bitcast(dtype)


def scaled(x: Expr, exponent: Expr) -> Expr:
    """x * 2**exponent. Scaling in two halves gets subnormal results, zero and infinity right."""
    half = exponent >> 1
    return x * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)


def _exp_series(dtype: DType) -> Sequence[float]:
    """P in exp(r) = 1 + r + r**2 * P(r), for |r| <= ln(2) / 2."""
    return _EXP if dtype is float32 else [1 / math.factorial(k) for k in range(2, 14)]


def split_off_ln2(x: Expr) -> tuple[Expr, Expr]:
    """r and the integer n in x = r + n ln 2."""
    n, exponent = nearest_whole(x, float(1 / LN2))
    head, tail = split(LN2, x.dtype)
    return n.fma(-tail, n.fma(-head, x)), exponent


def _exp_reduced(r: Expr, exponent: Expr) -> Expr:
    """exp(r) * 2**exponent."""
    return scaled(horner(r, (1, 1, *_exp_series(r.dtype))), exponent)


def exp(x: Expr) -> Expr:
    x = clamp(x, -104, 89) if x.dtype is float32 else clamp(x, -746, 710)
    return _exp_reduced(*split_off_ln2(x))


def sigmoid(x: Expr) -> Expr:
    """0.5 / (exp(-x) / 2 + 0.5). Beside the 0.5 nothing small matters, so one power of two does."""
    if x.dtype is not float32:
        return 1 / (exp(-x) + 1)
    r, exponent = split_off_ln2(clamp(-x, -30, 89.5))
    return 0.5 / horner(r, (1, 1, *_EXP)).fma(_power_of_two(exponent - 1, float32), 0.5)


def softmax_weight(x: Expr) -> Expr:
    """exp(x) for x <= 0, in half the operations. Its error is small beside 1, which is the largest.

    What would be subnormal is 0: the power of two then has no bits at all.
    """
    if x.dtype is not float32:
        return x.apply(Op.EXP)
    x, large = (x < -88).where(-88, x), x.like(1.5 * 2.0**float32.mantissa + float32.bias)
    shifted = x.fma(float(1 / LN2), large)
    power = (_bits(shifted) << float32.mantissa).bitcast(float32)
    return horner(x.fma(float(1 / LN2), large - shifted), _EXP2) * power


def exp2(x: Expr) -> Expr:
    x = clamp(x, -151, 129) if x.dtype is float32 else clamp(x, -1076, 1025)
    n, exponent = nearest_whole(x, 1)
    return _exp_reduced((x - n) * float(LN2), exponent)


def expm1(x: Expr) -> Expr:
    """2**n * expm1(r) + (2**n - 1), at half scale, since 2**n overflows before the result."""
    r, exponent = split_off_ln2(clamp(x, -40, 89 if x.dtype is float32 else 710))
    small = (r * r).fma(horner(r, _exp_series(x.dtype)), r)
    scale = _power_of_two(exponent - 1, x.dtype)
    return (abs(x) < _TINY).where(x, scale.fma(small, scale - 0.5) * 2)


def _half_exp(a: Expr) -> Expr:
    """exp(a) / 2 for a >= 0, which is finite a little further than exp(a)."""
    limit = 90 if a.dtype is float32 else 711
    r, exponent = split_off_ln2((a > limit).where(limit, a))
    return _exp_reduced(r, exponent - 1)


def sinh(x: Expr) -> Expr:
    a, square = abs(x), x * x
    series = [1 / math.factorial(k) for k in range(3, 13 if x.dtype is float32 else 21, 2)]
    near = (a * square).fma(horner(square, series), a)
    half = _half_exp(a)
    return with_sign_of((a < 1).where(near, half - 0.25 / half), x)


def cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: Expr) -> Expr:
    a, square = abs(x), x * x
    near = (a * square).fma(horner(square, _TANH), a)
    return with_sign_of((a < 0.625).where(near, sigmoid(-2 * a).fma(-2, 1)), x)


def erf(
    x: Expr, inner: Sequence[float] = _ERF_NEAR, outer: Sequence[float] = _ERF_FAR, end: int = 4
) -> Expr:
    """`outer` is a fit of log(1 - erf) from 1 to `end`, where the result has become 1."""
    a = abs(x)
    near = a.fma(horner(x * x, inner), a)
    far = 1 - exp(horner((a > end).where(end, a) - 1, outer))
    return with_sign_of((a < 1).where(near, far), x)


def normal_cdf(x: Expr) -> Expr:
    """The tail is 2**P(|x|), in half of erf's operations. Beyond `end` it is taken for 0.

    NaN gives 1, which GELU then multiplies by that NaN.
    """
    if x.dtype is not float32:
        return ((x * math.sqrt(0.5)).apply(Op.ERF) + 1) * 0.5
    a, end = abs(x), 6
    power = horner(a, _NORMAL_TAIL)
    n, exponent = nearest_whole(power, 1)
    tail = (_bits(horner(power - n, _EXP2)) + (exponent << float32.mantissa)).bitcast(float32)
    tail = (a < end).where(tail, 0)
    return (x < 0).where(tail, 1 - tail)


# ---- Logarithms ----


def split_off_twos(x: Expr) -> tuple[Expr, Expr]:
    """n and f in x = 2**n * (1 + f), where 1 + f is within sqrt(2) of 1."""
    dtype = x.dtype
    subnormal = x < 2.0 ** (1 - dtype.bias)
    bits = _bits(subnormal.where(x * 2.0**dtype.mantissa, x))
    exponent = (bits - _bits(x.like(math.sqrt(0.5)))) >> dtype.mantissa
    f = (bits - (exponent << dtype.mantissa)).bitcast(dtype) - 1
    n = exponent.cast(int32).cast(dtype)
    return subnormal.where(n - dtype.mantissa, n), f


def _log_parts(x: Expr) -> tuple[Expr, Expr, Expr]:
    """n, f and c, where x = 2**n * (1 + f) and log(1 + f) = f + c."""
    n, f = split_off_twos(x)
    if x.dtype is float32:
        return n, f, f * f * horner(f, (-0.5, *_LOG))
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s), and 2s = f - s*f.
    return n, f, s * (s * s).fma(horner(s * s, [2 / k for k in range(3, 25, 2)]), -f)


def with_log_limits(result: Expr, x: Expr) -> Expr:
    """`result` for a positive, finite x, and elsewhere what any logarithm gives."""
    special = x.eq(0).where(-math.inf, (x < 0).where(math.nan, x))
    return ((x > 0) & (x < math.inf)).where(result, special)


def log(x: Expr) -> Expr:
    n, f, c = _log_parts(x)
    head, tail = split(LN2, x.dtype)
    return with_log_limits(n.fma(head, n.fma(tail, c) + f), x)


def _log_to_base(x: Expr, ln_base: Fraction) -> Expr:
    """Exact at whole powers of 2 or 10, which `floor(log10(x))` relies on."""
    n, f, c = _log_parts(x)
    head, tail = split(LN2 / ln_base, x.dtype)
    scale = float(1 / ln_base)
    return with_log_limits(n.fma(head, f.fma(scale, n.fma(tail, c * scale))), x)


def log1p(x: Expr) -> Expr:
    """log(1 + x), plus what rounding the sum lost, times the logarithm's slope."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return x.eq(0).where(x, with_log_limits(log(rounded) + lost, rounded))


def logaddexp(a: Expr, b: Expr) -> Expr:
    gap = a.eq(b).where(0, abs(a - b))  # Equal infinities are 0 apart.
    return a.apply(Op.MAX, b) + log1p(exp(-gap))


def _log_of_sum(a: Expr, excess: Expr) -> Expr:
    """log(a + sqrt(a*a +- 1)), given that sum less 1. Before a*a overflows, the sum is 2a."""
    is_large = a > 1 / _TINY
    result = log1p(is_large.where(a, excess))
    return is_large.where(result + float(LN2), result)


def asinh(x: Expr) -> Expr:
    a, square = abs(x), x * x
    excess = a + square / ((square + 1).apply(Op.SQRT) + 1)
    return with_sign_of(_log_of_sum(a, excess), x)


def acosh(x: Expr) -> Expr:
    above = x - 1
    excess = above + above.fma(above, above + above).apply(Op.SQRT)
    return (x < 1).where(math.nan, _log_of_sum(x, excess))


def atanh(x: Expr) -> Expr:
    a = abs(x)
    return with_sign_of(log1p((a + a) / (1 - a)) * 0.5, x)


# ---- Angles ----


def _sine(x: Expr, op: Op) -> Expr:
    """x = n * pi/2 + r. The quadrant n picks the sine or cosine of r, and the sign."""
    wide = x.cast(float64)  # Near a multiple of pi/2, float32 would cancel to nothing.
    n, quadrant = nearest_whole(wide, float(1 / HALF_PI))
    head, tail = split(HALF_PI, float64)
    r = n.fma(-tail, n.fma(-head, wide)).cast(float32)
    quadrant = quadrant.cast(int32) + int(op is Op.COS)
    square = r * r
    sine = r * horner(square, (1, *_SIN))
    cosine = horner(square, (1, -0.5, *_COS))
    result = (quadrant & 1).eq(0).where(sine, cosine)
    result = (_bits(result) ^ ((quadrant & 2) << 30)).bitcast(float32)
    if op is Op.SIN:
        result = x.eq(0).where(x, result)  # Keeps the sign of zero.
    return Where(abs(x) > LARGEST_REDUCED_ANGLE, wide.apply(op).cast(float32), result, rare=True)


def atan2(y: Expr, x: Expr, series: Sequence[float] = _ATAN) -> Expr:
    """The angle within the first eighth of the circle, reflected to where (x, y) is."""
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = steep.where(run, rise) / steep.where(rise, run)
    slope = rise.eq(run).where(rise.ne(0).cast(x.dtype), slope)  # For 0 / 0 and inf / inf.
    square = slope * slope
    angle = (slope * square).fma(horner(square, series), slope)
    angle = steep.where(math.pi / 2 - angle, angle)
    return with_sign_of((_bits(x) < 0).where(math.pi - angle, angle), y)


def hypot(a: Expr, b: Expr) -> Expr:
    """Scaled by a power of two where the squares would overflow or vanish."""
    larger, reach = abs(a).apply(Op.MAX, abs(b)), a.dtype.bias * 2 // 5
    is_large, is_small, far = larger > 2.0**reach, larger < 2.0**-reach, 2.0 ** (reach * 7 // 4)
    scale = is_large.where(1 / far, is_small.where(far, a.like(1)))
    undone = is_large.where(far, is_small.where(1 / far, a.like(1)))
    x, y = a * scale, b * scale
    is_infinite = abs(a).eq(math.inf) | abs(b).eq(math.inf)  # Even beside NaN, as in C.
    return is_infinite.where(math.inf, x.fma(x, y * y).apply(Op.SQRT) * undone)


def _other_leg(x: Expr) -> Expr:
    """sqrt(1 - x*x), which factored does not cancel near 1."""
    return ((1 - x) * (x + 1)).apply(Op.SQRT)


# ---- Powers and random bits ----


def _float_power(x: Expr, y: Expr) -> Expr:
    """exp(y log x) in float64, whose spare bits absorb the error."""
    return with_power_cases(exp(y.cast(float64) * log(abs(x).cast(float64))).cast(float32), x, y)


def with_power_cases(result: Expr, x: Expr, y: Expr) -> Expr:
    """Turns |x|**y into x**y, with C's special cases."""
    whole = y.apply(Op.TRUNC).eq(y)
    odd = whole & (y * 0.5).apply(Op.TRUNC).ne(y * 0.5)
    result = odd.where(with_sign_of(result, x), result)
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
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = a + b
            b = ((b << rotation) | (b >> 32 - rotation)) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a.cast(double) | (b.cast(double) << 32)


_ANY_FLOAT: dict[Op, Callable[..., Expr]] = {
    Op.EXP: exp,
    Op.EXP2: exp2,
    Op.EXPM1: expm1,
    Op.LOG: log,
    Op.LOG2: lambda x: _log_to_base(x, LN2),
    Op.LOG10: lambda x: _log_to_base(x, _LN10),
    Op.LOG1P: log1p,
    Op.LOGADDEXP: logaddexp,
    Op.HYPOT: hypot,
    Op.SIGMOID: sigmoid,
    Op.NORMAL_CDF: normal_cdf,
    Op.SINH: sinh,
    Op.COSH: cosh,
    Op.ASINH: asinh,
    Op.ACOSH: acosh,
    Op.ATANH: atanh,
    Op.ASIN: lambda x: x.apply(Op.ATAN2, _other_leg(x)),
    Op.ACOS: lambda x: _other_leg(x).apply(Op.ATAN2, x),
    Op.ATAN: lambda x: x.apply(Op.ATAN2, 1),
}
_FLOAT32: dict[Op, Callable[..., Expr]] = _ANY_FLOAT | {
    Op.SIN: lambda x: _sine(x, Op.SIN),
    Op.COS: lambda x: _sine(x, Op.COS),
    Op.TANH: tanh,
    Op.ERF: erf,
    Op.ATAN2: atan2,
    Op.POW: _float_power,
}


@rule(Unary, Binary)
def expand_function(node: Unary | Binary) -> Expr | None:
    function = {float32: _FLOAT32, float64: _ANY_FLOAT}.get(node.dtype, {}).get(node.op)
    return function(*node.inputs) if function else None


@rule(Unary)
def expand_relu(node: Unary) -> Expr | None:
    return (node.x < 0).where(0, node.x) if node.op is Op.RELU else None


@rule(Binary)
def expand_integer_power(node: Binary) -> Expr | None:
    return _integer_power(node.a, node.b) if node.op is Op.POW and node.dtype.is_int else None


@rule(Binary)
def expand_threefry(node: Binary) -> Expr | None:
    return threefry(node.a, node.b) if node.op is Op.THREEFRY else None


EXPAND_MATH = RuleSet(expand_function, expand_relu, expand_integer_power, expand_threefry)
