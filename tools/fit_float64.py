"""Prints the coefficients in `codegen/math64.py` and `special.py`, lowest power first."""

from mpmath import mp

mp.dps = 60


def fit(name, terms, low, high, sample):
    """Least squares at Chebyshev nodes. `sample(x)` gives the variable, a target and a weight."""
    nodes = [low + (high - low) * (1 + mp.cospi((i + 0.5) / 128)) / 2 for i in range(128)]
    samples = list(map(sample, nodes))
    powers = mp.matrix([[weight * v**k for k in range(terms)] for v, _, weight in samples])
    wanted = mp.matrix([weight * target for _, target, weight in samples])
    coefficients = mp.lu_solve(powers, wanted)
    error = mp.norm(powers * coefficients - wanted, mp.inf)
    print(f"_{name} = {tuple(map(float, coefficients))}  # relative error {float(error):.1e}")


fit("ATAN", 20, 0, 1, lambda x: (x * x, (mp.atan(x) - x) / x**3, x**3 / mp.atan(x)))
fit("ERF_NEAR", 12, 0, 1, lambda x: (x * x, mp.erf(x) / x - 1, x / mp.erf(x)))
fit("ERF_FAR", 17, 1, 6, lambda x: (x - 1, mp.log(mp.erfc(x)), mp.erfc(x) / mp.erf(x)))


def erfinv_over_x(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


for name, counts in (("ERFINV_32", (10, 8)), ("ERFINV_64", (25, 20, 18))):
    fit(f"{name}_0", counts[0], 0, 6.25, lambda w: (w - 3.125, erfinv_over_x(w), 1))
    for i, (low, high) in enumerate([(2.5, 4), (4, 6.01)][: len(counts) - 1], 1):
        middle = (3.25, 5)[i - 1]
        fit(
            f"{name}_{i}",
            counts[i],
            low,
            high,
            lambda s, m=middle: (s - m, erfinv_over_x(s * s), 1),
        )
