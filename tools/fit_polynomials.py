"""Prints the float32 coefficients in `weftgrad/codegen/math.py`, lowest power first."""

import math

import numpy as np

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def fit(name, terms, variable, target, weight):
    """Minimises the largest weighted error, by Lawson's reweighted least squares."""
    powers = np.vander(variable, terms, increasing=True) * weight[:, None]
    wanted, emphasis = target * weight, np.ones_like(variable)
    for _ in range(300):
        root = np.sqrt(emphasis)
        coefficients = np.linalg.lstsq(powers * root[:, None], wanted * root)[0]
        error = np.abs(powers @ coefficients - wanted)
        emphasis = emphasis * error / (emphasis @ error) + 1e-30
    shown = ", ".join(str(np.float32(c)) for c in coefficients)
    print(f"_{name} = ({shown})  # relative error {error.max():.1e}")


def points(low, high):
    """Chebyshev nodes, without those so near 0 that the targets below would cancel."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.linspace(0, np.pi, 2000))
    return x[np.abs(x) > 1e-3]


def fit_odd(name, terms, function, high):
    """function(x) = x + x**3 * P(x**2)"""
    x = points(0, high)
    fit(name, terms, x * x, (function(x) - x) / x**3, x**3 / function(x))


half_ln2, quarter_pi = math.log(2) / 2 + 1e-3, math.pi / 4 + 1e-3

x = points(-half_ln2, half_ln2)
fit("EXP", 5, x, (np.expm1(x) - x) / x**2, x**2 / np.exp(x))
x = points(0.5**0.5 - 1, 2**0.5 - 1)
fit("LOG", 8, x, (np.log1p(x) - x + x * x / 2) / x**3, np.abs(x**3 / np.log1p(x)))
fit_odd("SIN", 3, np.sin, quarter_pi)
x = points(0, quarter_pi)
fit("COS", 3, x * x, (np.cos(x) - 1 + x * x / 2) / x**4, x**4 / np.cos(x))
fit_odd("TANH", 5, np.tanh, 0.625)
fit_odd("ATAN", 9, np.arctan, 1)
x = points(0, 1)
fit("ERF_NEAR", 7, x * x, erf(x) / x - 1, x / erf(x))
x = points(1, 4)
fit("ERF_FAR", 7, x - 1, np.log(erfc(x)), erfc(x) / erf(x))
x = points(0, 6)
tail = erfc(x / math.sqrt(2)) / 2
fit("NORMAL_TAIL", 8, x, np.log2(tail), np.maximum(tail * np.maximum(x, 1), 1e-5))
x = points(-0.5, 0.5)
fit("EXP2", 6, x, 2**x, 2**-x)
