"""Turns each Fourier transform into ones that a single kernel can do, in O(n log n) all told.

    fourier(x: [4096])   ->   y = fourier(x: [64, 64], axis=0) * twiddles
                              fourier(y.T, axis=0): [4096]

That is Cooley and Tukey's step. A length with a large prime factor first becomes a convolution of
a length that has none, by Bluestein's algorithm.
"""

from __future__ import annotations

import itertools

from weftgrad.codegen.butterflies import (
    LARGEST_PRIME,
    LONGEST_IN_REGISTERS,
    longest_transform,
    prime_factors,
    radices,
    unit_root,
)
from weftgrad.compiler.module import Module
from weftgrad.ir.dtype import DType, int32, int64, real_of
from weftgrad.ir.expr import Expr, Op
from weftgrad.ir.graph.analysis import elements
from weftgrad.ir.graph.complex import Complex, Fourier
from weftgrad.ir.graph.primitives import Contiguous, Iota
from weftgrad.ir.graph.views import Expand, Pad, Permute, Reshape, sliced, with_axis
from weftgrad.ir.index import Shape
from weftgrad.ir.rewrite import RuleSet, rule

# A CPU's lanes hold different transforms. With fewer, a long one is cut up to make more.
FEWEST_TRANSFORMS, LONGEST_OF_FEW = 4, 512


def split_transforms(module: Module) -> Module:
    if not module.graph.kinds & Fourier.bit:
        return module
    longest = max(LONGEST_IN_REGISTERS, min(map(longest_transform, module.targets.values())))

    @rule(Fourier)
    def split_transform(node: Fourier) -> Expr | None:
        if prime_factors(node.length)[-1] > LARGEST_PRIME:
            return _bluestein(node)
        is_few = elements(node.source) < FEWEST_TRANSFORMS * node.length
        first, *rest = radices(node.length, min(longest, LONGEST_OF_FEW) if is_few else longest)
        return _cooley_tukey(node, first) if rest else None

    return module.rewritten(RuleSet(split_transform))


def _counting(shape: Shape, axis: int, limit: int) -> Expr:
    """Coordinates along an axis, in a type that holds four times `limit`."""
    line = with_axis((1,) * len(shape), axis, shape[axis])
    return Expand(Reshape(Iota(shape[axis], int32 if limit < 1 << 28 else int64), line), shape)


def _roots(k: Expr, n: int, dtype: DType) -> Expr:
    return Complex(*unit_root(k, n, real_of(dtype)))


def _times_along(x: Expr, axis: int, factors: Expr) -> Expr:
    """`factors` has the axes of `x` from `axis` on, or some of them."""
    shape = (1,) * axis + factors.shape + (1,) * (len(x.shape) - axis - len(factors.shape))
    is_shared = elements(x) > elements(factors)
    return x * Expand(Reshape(Contiguous(factors) if is_shared else factors, shape), x.shape)


def _cooley_tukey(node: Fourier, rows: int) -> Expr:
    """With the input as a matrix: transforms of its columns, twiddles, and of its rows."""
    (x, axis, count, sign, scale), n = node.fields, node.length
    matrix = rows, n // rows
    y: Expr = Reshape(x, (*x.shape[:axis], *matrix, *x.shape[axis + 1 :]))
    turns = _counting(matrix, 0, n) * _counting(matrix, 1, n) * sign
    y = _times_along(Fourier(y, axis, rows, sign, 1.0), axis, _roots(turns, n, x.dtype))
    y = Permute(y, (*range(axis), axis + 1, axis, *range(axis + 2, len(y.shape))))
    kept = -(-count // rows)
    y = Fourier(y, axis, kept, sign, scale)
    return sliced(Reshape(y, with_axis(x.shape, axis, kept * rows)), axis, 0, count)


def _bluestein(node: Fourier) -> Expr:
    """2jk = j*j + k*k - (k - j)**2, so the transform is a convolution with a chirp."""
    (x, axis, count, sign, scale), n = node.fields, node.length
    size = next(m for m in itertools.count(n + count - 1) if _is_smooth(m))

    def chirp(j: Expr, sign: int) -> Expr:
        return _roots((j * j).apply(Op.REM, 2 * n) * sign, 2 * n, x.dtype)

    def chirped(y: Expr) -> Expr:
        return _times_along(y, axis, chirp(_counting((y.shape[axis],), 0, n * n), sign))

    widths = tuple((0, size - n if i == axis else 0) for i in range(len(x.shape)))
    signal = Fourier(Pad(chirped(x), x.like(0), widths), axis, size, -1, 1.0)
    j = _counting((size,), 0, size * size)
    kernel = Fourier(chirp((j < count).where(j, size - j), -sign), 0, size, -1, 1.0)
    return chirped(Fourier(_times_along(signal, axis, kernel), axis, count, 1, scale / size))


def _is_smooth(n: int) -> bool:
    """Whether it has only the factors 2, 3 and 5, and enough 2s to fill vectors."""
    return n % (16 if n > 256 else 2) == 0 and pow(30, n.bit_length(), n) == 0
