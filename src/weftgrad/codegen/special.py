"""The special functions lgamma, digamma and erfinv, as straight-line code like that of `math.py`.

    # before
    y = lgamma(x)
    # after, for 2 <= x < 10
    n, t = round(x), x - round(x)
    y = series(t) + log((2 + t) * (3 + t) * ... * (n - 1 + t))  # The series is of lgamma(2 + t).

Larger arguments take Stirling's series, and negative ones are reflected. So near the zeros on the
negative axis, and that of digamma, the error is small beside 1, and not beside the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from weftgrad.codegen.math import horner
from weftgrad.ir.dtype import DType, float32, float64
from weftgrad.ir.expr import Expr, Op, Unary
from weftgrad.ir.rewrite import RuleSet, rule

# Of erfinv(x) / x, in three ranges of w = -log(1 - x*x). `tools/fit_float64.py` made them.
_ERFINV = {
    float32: (
        (
            1.65365468, 0.240158184, -0.00603430368, -0.000740702152, 0.000187267662,
            -1.38857657e-05, -1.52568679e-06, 4.2549309e-07, -8.60176073e-09, -4.59997426e-09,
        ),
        (
            3.08388564, 1.00525868, 0.00536965398, -0.00374454318, 0.00250044025, -0.00173037577,
            0.000940527281, -0.000258197559,
        ),
    ),
    float64: (
        (
            1.6536545626831027, 0.24015818242558834, -0.006033670871426908, -0.0007407025341546572,
            0.00018673420802008554, -1.3882523393920442e-05, -1.3654691764001387e-06,
            4.2347881677716927e-07, -2.9070390761936884e-08, -4.1126604066482585e-09,
            1.0512230784674892e-09, -5.4143045472080583e-11, -1.2978695334656446e-11,
            2.6305301926231066e-12, -8.074595688729043e-14, -4.0020617748552674e-14,
            6.525655141401077e-15, -3.933508641199522e-17, -1.2261848463709764e-16,
            1.5506009496679205e-17, 6.38844750019161e-19, -3.4715307676023003e-19,
            1.877151678052992e-20, 3.1905586173417536e-21, -3.3850330157210103e-22,
        ),
        (
            3.0838856104922208, 1.0052589676941655, 0.005370914553571544, -0.003751208508224261,
            0.0024914420969882754, -0.0016882755354636595, 0.0009532893636238467,
            -0.0003550378135746499, 2.403125811582288e-05, 6.828711576985263e-05,
            -4.73189897999412e-05, 1.2465035568283125e-05, 2.925746394013068e-06,
            -3.985726034382243e-06, 1.498682725581901e-06, -2.7584506876359507e-08,
            -2.7131624527580294e-07, 1.3155760748321638e-07, 6.854906430026906e-10,
            -1.5294532436152358e-08,
        ),
        (
            4.849906401408584, 1.010300464864545, -0.00013871931835315014, -0.00021503011981252625,
            7.59952773830914e-05, -1.9681770932920865e-05, 4.526059789824179e-06,
            -9.930278227764548e-07, 2.2901578611437598e-07, -6.756169078914224e-08,
            2.9124698305799594e-08, -1.524419131290045e-08, 7.643031309630155e-09,
            -3.483532978249766e-09, 1.4909297133035316e-09, -4.30316028909428e-10,
            -2.2949955899950404e-11, 4.109985624844503e-11,
        ),
    ),
}  # fmt: skip
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6  # B2, B4, ...
_EULER = 0.5772156649015329
LEAST_ASYMPTOTIC = 10


def erfinv(x: Expr) -> Expr:
    """The choice of variables and ranges is that of Giles (2011)."""
    w = -((1 - x) * (x + 1)).apply(Op.LOG)
    root, (near, *far) = w.apply(Op.SQRT), _ERFINV[x.dtype]
    ratio = horner(w - 3.125, near)
    for (start, middle), series in zip(((2.5, 3.25), (4, 5)), far, strict=False):
        ratio = (root > start).where(horner(root - middle, series), ratio)
    return abs(x).eq(1).where(math.inf, ratio) * x


@cache
def _taylor(dtype: DType) -> list[float]:
    """Of lgamma(2 + t) / t. Term k has zeta(k) - 1, whose tail is summed by Euler and Maclaurin."""

    def zeta(k: int, n: int = 100) -> float:
        tail = n / (k - 1) + 1 / 2 + k / (12 * n) - k * (k + 1) * (k + 2) / (720 * n**3)
        return math.fsum([*(i**-k for i in range(2, n)), tail * n**-k])

    count = 14 if dtype is float32 else 30
    return [1 - _EULER, *((-1) ** k * zeta(k) / k for k in range(2, count))]


class _Reduced(NamedTuple):
    """gamma(a) is gamma(2 + t) times `product`, or for a < 1.5 divided by it."""

    a: Expr  # x, or -x if it is reflected.
    t: Expr
    product: Expr
    slope: Expr  # The derivative of the product.

    @classmethod
    def of(cls, x: Expr) -> _Reduced:
        a = (x < -0.5).where(-x, x)
        n = a.apply(Op.ROUND)
        t = a - n
        product = (n < 1).where(a.fma(a, a), (n < 2).where(a, 1))
        slope = (n < 1).where(a.fma(2, 1), (n < 2).cast(x.dtype))
        for k in range(2, LEAST_ASYMPTOTIC):
            slope = (n > k).where(slope.fma(t + k, product), slope)
            product = (n > k).where(product * (t + k), product)
        return cls(a, t, product, slope)


def _sine_of_half_turns(x: Expr) -> Expr:
    """sin(pi * x), for |x| <= 1/2."""
    orders = range(1, 15 if x.dtype is float32 else 25, 2)
    return x * horner(x * x, [(-1) ** (i // 2) * math.pi**i / math.factorial(i) for i in orders])


def lgamma(x: Expr) -> Expr:
    a, t, product, _ = _Reduced.of(x)
    is_far, inverse = a >= LEAST_ASYMPTOTIC, 1 / a
    log = is_far.where(a, abs(product)).apply(Op.LOG)
    near = t.fma(horner(t, _taylor(x.dtype)), (a < 1.5).where(-log, log))
    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    rest = inverse.fma(horner(inverse * inverse, series), (math.log(2 * math.pi) - 1) / 2)
    result = is_far.where((a - 0.5).fma(log - 1, rest), near)
    reflected = -(abs(_sine_of_half_turns(t)) * a * (1 / math.pi)).apply(Op.LOG) - result
    is_pole = abs(x).eq(math.inf) | ((x < 0) & t.eq(0))
    return is_pole.where(math.inf, (x < -0.5).where(reflected, result))


def digamma(x: Expr) -> Expr:
    """The derivative of each formula in `lgamma`."""
    a, t, product, slope = _Reduced.of(x)
    inverse, ratio = 1 / a, slope / product
    near = horner(t, [k * c for k, c in enumerate(_taylor(x.dtype), 1)])
    near = near + (a < 1.5).where(-ratio, ratio)
    series = [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
    far = a.apply(Op.LOG) - inverse.fma(0.5, horner(inverse * inverse, series))
    result = (a >= LEAST_ASYMPTOTIC).where(far, near)
    cotangent = _sine_of_half_turns(0.5 - abs(t)) / _sine_of_half_turns(t)
    reflected = t.eq(0).where(math.nan, cotangent.fma(math.pi, result + inverse))
    return x.eq(0).where(-inverse, (x < -0.5).where(reflected, result))


_FUNCTIONS: dict[Op, Callable[[Expr], Expr]] = {
    Op.ERFINV: erfinv,
    Op.LGAMMA: lgamma,
    Op.DIGAMMA: digamma,
}


@rule(Unary)
def expand_special_function(node: Unary) -> Expr | None:
    function = _FUNCTIONS.get(node.op) if node.dtype in (float32, float64) else None
    return function(node.x) if function else None


EXPAND_SPECIAL = RuleSet(expand_special_function)
