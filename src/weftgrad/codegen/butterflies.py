"""The arithmetic of fast Fourier transforms: radices, roots of unity, and straight-line DFTs.

    dft([x0, x1, x2, x3], sign=-1)   ->   s, d = x0 + x2, x0 - x2
                                          t, e = x1 + x3, x1 - x3
                                          [s + t, d - i*e, s - t, d + i*e]

A complex number is a Pair of real expressions, which may be tensors, vectors or scalars.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

from weftgrad.codegen.math import horner
from weftgrad.ir.dtype import DType, float32
from weftgrad.ir.expr import Expr, Op
from weftgrad.ir.target import Target

Pair = tuple[Expr, Expr]

LARGEST_PRIME = 31  # A prime's DFT takes time, and code, by its square.
LONGEST_IN_REGISTERS = 16


def prime_factors(n: int) -> list[int]:
    """In ascending order."""
    factors, prime = [], 2
    while prime * prime <= n:
        if n % prime:
            prime += 1
        else:
            factors.append(prime)
            n //= prime
    return factors + [n] * (n > 1)


@cache
def radices(n: int, most: int) -> tuple[int, ...]:
    """Factors of n, as few and as even as it finds. Each is a prime, or else at most `most`."""
    primes = prime_factors(n)[::-1]
    for count in range(1, len(primes)):
        factors = [1] * count
        for prime in primes:
            factors[factors.index(min(factors))] *= prime
        if all(x <= most or x in primes for x in factors):
            return tuple(sorted(factors, reverse=True))
    return tuple(primes)


def longest_transform(target: Target) -> int:
    """Of one kernel. A GPU's thread has it in registers, and a CPU's core in half its L2 cache."""
    if target.threads:
        return LONGEST_IN_REGISTERS
    return target.l2_bytes // 2 // (4 * target.vector_bytes)  # Two parts, in two buffers.


def unit_root(k: Expr, n: int, dtype: DType) -> Pair:
    """The cosine and sine of 2 pi k / n, for integers with |k| <= n.

    Quarter turns are taken off in integers, which loses nothing and leaves a short series.
    """
    quarters = (k.cast(dtype) * (4 / n)).apply(Op.ROUND).cast(k.dtype)
    angle = (k * 4 - quarters * n).cast(dtype) * (math.pi / 2 / n)
    terms = range(0, 12 if dtype is float32 else 20, 2)
    cos, sin = (
        horner(angle * angle, [(-1) ** (i // 2) / math.factorial(i + odd) for i in terms])
        for odd in (0, 1)
    )
    is_odd, sin = (quarters & 1).ne(0), sin * angle
    cos, sin = is_odd.where(-sin, cos), is_odd.where(cos, sin)
    is_behind = (quarters & 2).ne(0)
    return is_behind.where(-cos, cos), is_behind.where(-sin, sin)


def times(x: Pair, w: tuple[Expr | float, Expr | float]) -> Pair:
    (a, b), (c, d) = x, w
    return a.fma(c, -(b * d)), a.fma(d, b * c)


def _turned(x: Pair, k: int, n: int) -> Pair:
    """x * exp(2 pi i k / n). Quarter turns need no multiplication."""
    (a, b), (quarters, rest) = x, divmod(4 * k, n)
    if rest:
        return times(x, (math.cos(2 * math.pi * k / n), math.sin(2 * math.pi * k / n)))
    return ((a, b), (-b, a), (-a, -b), (b, -a))[quarters % 4]


def dft(xs: Sequence[Pair], sign: int) -> list[Pair]:
    """By Cooley and Tukey's method: DFTs of interleaved subsequences, twiddles, and DFTs across."""
    n = len(xs)
    if n == 2:
        (a, b), (c, d) = xs
        return [(a + c, b + d), (a - c, b - d)]
    radix = 4 if n % 4 == 0 and n > 4 else prime_factors(n)[0]
    if radix == n:
        return _odd_dft(xs, sign)
    rows = [dft(xs[j::radix], sign) for j in range(radix)]
    columns = [
        dft([_turned(row[k], sign * j * k, n) for j, row in enumerate(rows)], sign)
        for k in range(n // radix)
    ]
    return [column[k] for k in range(radix) for column in columns]


def _odd_dft(xs: Sequence[Pair], sign: int) -> list[Pair]:
    """By the definition. Terms j and n - j share a cosine, and their sines are opposite."""
    n, half = len(xs), range(1, len(xs) // 2 + 1)
    sums = [[xs[j][part] + xs[n - j][part] for j in half] for part in (0, 1)]
    gaps = [[xs[j][part] - xs[n - j][part] for j in half] for part in (0, 1)]
    results = {0: (sum(sums[0], xs[0][0]), sum(sums[1], xs[0][1]))}
    for k in half:
        angles = [sign * 2 * math.pi * (j * k % n) / n for j in half]
        a, b = (
            _weighted(x, [*map(math.cos, angles)], x0) for x, x0 in zip(sums, xs[0], strict=True)
        )
        sines = [*map(math.sin, angles)]
        c, d = (_weighted(x[1:], sines[1:], x[0] * sines[0]) for x in gaps)
        results[k], results[n - k] = (a - d, b + c), (a + d, b - c)
    return [results[k] for k in range(n)]


def _weighted(terms: Sequence[Expr], weights: Sequence[float], total: Expr) -> Expr:
    for term, weight in zip(terms, weights, strict=True):
        total = term.fma(weight, total)
    return total
