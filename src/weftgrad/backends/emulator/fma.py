"""a * b + c with a single rounding, which NumPy lacks. Exact for float32 and for float64.

Rounding twice goes wrong only if the first rounding lands on a tie of the second. Rounding the
first time to the odd neighbour prevents that (Boldo and Melquiond, 2008).
"""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from weftgrad.backends.emulator.values import Array, some

_SAFE = 2.0**900  # Between its inverse and it, the steps below neither overflow nor underflow.


def fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == np.float32:
        return _fma32(a, b, c)
    return _fma64(*np.broadcast_arrays(a, b, c)) if a.dtype == np.float64 else a * b + c


def _fma32(a: Array, b: Array, c: Array) -> Array:
    product = np.multiply(a, b, dtype=np.float64)  # Exact: it has 48 bits.
    total: Array = product + c
    rounded = total.astype(np.float32)
    # A tie has only one bit more than a float32 has. Most batches hold none.
    is_short = total.view(np.int64) & (1 << 28) - 1 == 0
    if some(is_short) and some(is_short & (abs(total - rounded) > 0)):
        return _add_to_odd(product, c).astype(np.float32)
    return rounded


def _fma64(a: Array, b: Array, c: Array) -> Array:
    product, product_error = _multiply_exactly(a, b)
    total, total_error = _add_exactly(c, product)
    result = total + _add_to_odd(total_error, product_error)

    needs_no_rounding = ~np.isfinite(a) | ~np.isfinite(b) | (a == 0) | (b == 0)
    result = np.where(needs_no_rounding, product + c, np.where(np.isfinite(c), result, c))
    largest = np.maximum.reduce([abs(a), abs(b), abs(c), abs(product)])
    extreme = (largest > _SAFE) | (abs(product) < 1 / _SAFE)
    extreme &= ~needs_no_rounding & np.isfinite(c)
    result[extreme] = list(map(_fma_of_fractions, a[extreme], b[extreme], c[extreme]))
    return result


def _fma_of_fractions(a: float, b: float, c: float) -> float:
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _add_exactly(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what rounding took from it (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _multiply_exactly(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded product, and what rounding took from it (Dekker)."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _add_to_odd(a: Array, b: Array) -> Array:
    """The sum if it is exact, and else that of its two neighbours whose last bit is set."""
    total, error = _add_exactly(a, b)
    inexact = abs(error) > 0  # False for the NaN that an infinite sum leaves.
    towards_zero = total.view(np.int64) - (inexact & ((error < 0) != (total < 0)))
    odd: Array = towards_zero | inexact
    return odd.view(np.float64)
