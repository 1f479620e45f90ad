"""The float64 functions that `math.py` leaves to a maths library, for a device that has none.

    # before
    y = sin(x)
    # after
    n, r = the quotient and remainder of abs(x) by pi/2  # Payne and Hanek's method if x is huge.
    y = where(n & 1, cosine_series(r), sine_series(r))
    y = where(n & 2, -y, y) * sign(x)

Each is within 4 ulp, provided that an `Fma` really rounds once. `tools/fit_float64.py` made the
coefficients. Where 53 bits are too few, a number is a Pair (double-double arithmetic): a float, and
its rounding error.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

from weftgrad.codegen.math import (
    EXPAND_MATH,
    HALF_PI,
    LN2,
    atan2,
    clamp,
    erf,
    expm1,
    horner,
    nearest_whole,
    scaled,
    split,
    split_off_twos,
    with_log_limits,
    with_power_cases,
    with_sign_of,
)
from weftgrad.ir.dtype import float32, float64, int32, uint32, uint64
from weftgrad.ir.expr import Binary, Cast, Expr, Op, Unary, Where, const
from weftgrad.ir.rewrite import RuleSet, rule

Pair = tuple[Expr, Expr]

_ATAN = (
    -0.33333333333333104, 0.19999999999956172, -0.14285714282791767, 0.11111111012235365,
    -0.09090907079558506, 0.0769228059061936, -0.06666409260953046, 0.05880554211108678,
    -0.05253619153545562, 0.04722615168005121, -0.04219837585574288, 0.03665339807314244,
    -0.029919390870184855, 0.022001030772823584, -0.013913363287355995, 0.00720402439970852,
    -0.0028880734670577364, 0.0008322064953711913, -0.00015230714749660642, 1.3235566813524638e-05,
)  # fmt: skip
_ERF_NEAR = (
    0.12837916709551256, -0.37612638903183593, 0.11283791670946516, -0.026866170643424187,
    0.005223977608359273, -0.0008548326025302988, 0.00012055296182552283, -1.4924758260307543e-05,
    1.6447656865154593e-06, -1.6210067169629653e-07, 1.3726218004447581e-08, -7.806297622140089e-10,
)  # fmt: skip
_ERF_FAR = (
    -1.8496055099332485, -2.6389675142347255, -0.8431072563621922, -0.0415610979661971,
    0.010033824542555294, -0.0019778971602107264, 0.00023729985861364338, 2.634221072256568e-05,
    -2.7288110121196362e-05, 9.795738628168762e-06, -2.258220753611034e-06, 2.98597705309357e-07,
    7.258612843799664e-09, -1.365871922672208e-08, 3.1640995782573208e-09, -3.585987639721392e-10,
    1.719656075850915e-11,
)  # fmt: skip

_PLACES = 1184  # Of 2/pi, in binary.
_TWO_OVER_PI = int(
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e006492eea"
    "09d1921cfe1deb1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f49c845f8bbdf9283b"
    "1ff897ffde05980fef2f118b5a0a6d1f6d367ecf27cb09b74f463f669e5fea2d7527bac7ebe5f17b3d0739f7"
    "8a5292ea6bfb5fb11f8d5d0856033046",
    16,
)
_HUGE_ANGLE = 2.0**30
# No float64 is within 2**-62 of a multiple of pi/2, and the last 53 bits of a product are noise.
# So of six words, more than 53 bits are left.
_WORDS = 6


# ---- Pairs ----


def _parts(value: Fraction, count: int) -> list[float]:
    """Floats that add up to `value`, each 53 bits below the last."""
    head = float(value)
    return [head, *_parts(value - Fraction(head), count - 1)] if count else []


def _sum(a: Expr, b: Expr) -> Pair:
    """Exact if `a` is the larger, or a multiple of the last place of `b` (Dekker, 1971)."""
    total = a + b
    return total, b - (total - a)


def _product(a: Pair, b: Pair) -> Pair:
    head = a[0] * b[0]
    return head, a[1].fma(b[0], a[0].fma(b[1], a[0].fma(b[0], -head)))


def _pair(value: Fraction) -> Pair:
    head, tail = _parts(value, 2)
    return const(head, float64), const(tail, float64)


# ---- Sine and cosine ----


def _reduced(a: Expr) -> tuple[Expr, Expr]:
    """r and the low bits of n in a = n * pi/2 + r. The first subtraction is exact."""
    n, quadrant = nearest_whole(a, float(1 / HALF_PI))
    for part in _parts(HALF_PI, 3):
        a = n.fma(-part, a)
    return a, quadrant.cast(uint32)


def _window(shift: Expr, least: int) -> list[Expr]:
    """The low words of `_TWO_OVER_PI >> shift`, for a shift from `least` to 1023.

    Kernel IR has no tables, so each bit of the shift in turn picks between two runs of words.
    """
    skipped = least // 32
    count, steps = (shift >> 5) - skipped, (31 - skipped).bit_length()
    places = range(skipped, skipped + 2**steps + _WORDS)
    words: list[Expr] = [const(_TWO_OVER_PI >> 32 * i, uint32) for i in places]
    for step in (1 << bit for bit in reversed(range(steps))):
        words = list(map((count & step).ne(0).where, words[step:], words))
    wide, within = [word.cast(uint64) for word in words], (shift & 31).cast(uint64)
    return [((wide[i + 1] << 32 | wide[i]) >> within).cast(uint32) for i in range(_WORDS)]


def _reduced_huge(a: Expr, largest_exponent: int) -> tuple[Expr, Expr]:
    """The same as a * 2/pi in integers (Payne and Hanek, 1983).

    The digits of 2/pi that would add only whole turns are left out, and those too small to show.
    Of the product's words, the top two bits are then the quadrant, and the rest a fraction.
    """
    bits, reach = a.bitcast(uint64), _PLACES - (32 * _WORDS - 2) + 52
    window = _window(reach + 1023 - (bits >> 52).cast(uint32), reach - largest_exponent)
    words: list[Expr] = [const(0, uint32)] * _WORDS
    for place, digit in enumerate((bits & 0xFFFFFFFF, bits >> 32 & 0xFFFFF | 0x100000)):
        carry: Expr = const(0, uint64)
        for i in range(place, _WORDS):
            total = digit * window[i - place].cast(uint64) + words[i].cast(uint64) + carry
            words[i], carry = total.cast(uint32), total >> 32
    # Read with a sign, the fraction counts from the nearest quadrant.
    head, tail = ((words[-1] << 2).bitcast(int32) >> 2).cast(float64), a.like(0)
    for depth, word in enumerate(words[-2:0:-1], 1):
        head, lost = _sum(head, word.cast(float64) * 2.0 ** (-32 * depth))
        tail += lost
    head, tail = _product((head, tail), _pair(HALF_PI / 2**30))
    return head + tail, words[-1] + 2**29 >> 30


def _in_quadrant(r: Expr, quadrant: Expr, op: Op) -> Expr:
    series = [(-1) ** (k // 2) / math.factorial(k) for k in range(18)]
    square, quadrant = r * r, quadrant + int(op is Op.COS)
    sine = (r * square).fma(horner(square, series[3::2]), r)
    result = (quadrant & 1).eq(0).where(sine, horner(square, series[::2]))
    return (quadrant & 2).eq(0).where(result, -result)


def _sine(x: Expr, op: Op) -> Expr:
    # The sine of a huge float32 comes here too, and needs far fewer digits of 2/pi.
    source = float32 if isinstance(x, Cast) and x.x.dtype is float32 else float64
    a = abs(x)
    usual, huge = _in_quadrant(*_reduced(a), op), _in_quadrant(*_reduced_huge(a, source.bias), op)
    result = Where((a > _HUGE_ANGLE) & (a < math.inf), huge, usual, rare=True)
    return with_sign_of(result, x) if op is Op.SIN else result


# ---- Powers ----


def _log_pair(x: Expr) -> Pair:
    """To 63 bits, since exp turns an error in y log x, which may be 745, into a relative one."""
    n, f = split_off_twos(x)
    below, below_lost = _sum(f.like(2), f)
    ratio = f / below
    s = ratio, (-ratio).fma(below_lost, (-ratio).fma(below, f)) / below
    # log(1 + f) = 2s + s**3 * (2/3 + 2/5 s**2 + ...)
    square, two_thirds = _product(s, s), _pair(Fraction(2, 3))
    rest = square[0] * horner(square[0], [2 / k for k in range(5, 27, 2)])
    factor, factor_lost = _sum(two_thirds[0], rest)
    cubic = _product(_product(square, s), (factor, factor_lost + two_thirds[1]))
    near, near_lost = _sum(ratio * 2, cubic[0])
    twos = _product((n, n.like(0)), _pair(LN2))
    total, lost = _sum(twos[0], near)
    return _sum(total, lost + twos[1] + s[1].fma(2, near_lost + cubic[1]))


def _exp_of_pair(x: Expr, x_lost: Expr) -> Expr:
    """Rounds only once in effect, so that 3**2 is 9."""
    limited = clamp(x, -746, 710)
    n, exponent = nearest_whole(limited, float(1 / LN2))
    head, tail = split(LN2, float64)
    r, r_lost = _sum(n.fma(-head, limited), n.fma(-tail, limited.eq(x).where(x_lost, 0)))
    series = horner(r, [1 / math.factorial(k) for k in range(2, 15)])
    linear, lost = _sum(r.like(1), r)
    return scaled(linear + (r * r).fma(series, r_lost.fma(linear, lost)), exponent)


def _power(x: Expr, y: Expr) -> Expr:
    log, lost = _log_pair(abs(x))
    exponent = _product((with_log_limits(log, abs(x)), lost), (y, y.like(0)))
    return with_power_cases(_exp_of_pair(*exponent), x, y)


def _tanh(x: Expr) -> Expr:
    grown = expm1(clamp(abs(x), 0, 20) * 2)
    return with_sign_of(grown / (grown + 2), x)


_FUNCTIONS: dict[Op, Callable[..., Expr]] = {
    Op.SIN: lambda x: _sine(x, Op.SIN),
    Op.COS: lambda x: _sine(x, Op.COS),
    Op.TANH: _tanh,
    Op.ERF: lambda x: erf(x, _ERF_NEAR, _ERF_FAR, 6),
    Op.ATAN2: lambda y, x: atan2(y, x, _ATAN),
    Op.POW: _power,
}


@rule(Unary, Binary)
def expand_library_function(node: Unary | Binary) -> Expr | None:
    function = _FUNCTIONS.get(node.op) if node.dtype is float64 else None
    return function(*node.inputs) if function else None


EXPAND_ALL_MATH = EXPAND_MATH + RuleSet(expand_library_function)
