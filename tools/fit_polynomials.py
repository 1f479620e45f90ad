"""Prints the float32 coefficients in `weftgrad/kernel/math.py`, lowest power first."""

import math

import numpy as np

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def fit(name, low, high, terms, basis, target, weight):
    """Minimises the largest weighted error, by Lawson's reweighted least squares."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.linspace(0, np.pi, 2000))
    x = x[np.abs(x) > 1e-3]
    powers = np.vander(basis(x), terms, increasing=True) * weight(x)[:, None]
    wanted, emphasis = target(x) * weight(x), np.ones_like(x)
    for _ in range(300):
        root = np.sqrt(emphasis)
        coefficients = np.linalg.lstsq(powers * root[:, None], wanted * root)[0]
        error = np.abs(powers @ coefficients - wanted)
        emphasis = emphasis * error / (emphasis @ error) + 1e-30
    shown = ", ".join(str(np.float32(c)) for c in coefficients)
    print(f"_{name} = ({shown})  # relative error {error.max():.1e}")


def same(x):
    return x


def odd(name, function, high, terms):
    """function(x) = x + x**3 * P(x**2)"""
    fit(
        name,
        0,
        high,
        terms,
        np.square,
        lambda x: (function(x) - x) / x**3,
        lambda x: x**3 / function(x),
    )


half_ln2, quarter = math.log(2) / 2 + 1e-3, math.pi / 4 + 1e-3
fit(
    "EXP",
    -half_ln2,
    half_ln2,
    5,
    same,
    lambda r: (np.expm1(r) - r) / r**2,
    lambda r: r**2 / np.exp(r),
)
fit(
    "LOG",
    0.5**0.5 - 1,
    2**0.5 - 1,
    8,
    same,
    lambda f: (np.log1p(f) - f + f * f / 2) / f**3,
    lambda f: np.abs(f**3 / np.log1p(f)),
)
odd("SIN", np.sin, quarter, 3)
fit(
    "COS",
    0,
    quarter,
    3,
    np.square,
    lambda x: (np.cos(x) - 1 + x * x / 2) / x**4,
    lambda x: x**4 / np.cos(x),
)
odd("TANH", np.tanh, 0.625, 5)
fit("ERF_NEAR", 0, 1, 7, np.square, lambda x: erf(x) / x - 1, lambda x: x / erf(x))
fit("ERF_FAR", 1, 4, 7, lambda x: x - 1, lambda x: np.log(erfc(x)), lambda x: erfc(x) / erf(x))
