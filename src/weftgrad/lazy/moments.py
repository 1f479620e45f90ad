"""Means, variances and p-norms of records, accurate far from zero and at extreme scales.

Near 20000 a float32 moves in steps of 0.002, and a computed mean is a few steps off. That is large
beside a spread of 0.05. So a first mean is only a pivot: distances from it are exact, and their own
mean corrects it. This is the corrected two-pass algorithm. A pivot cancels, and has no gradient.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from weftgrad.ir.dtype import UNSIGNED, DType
from weftgrad.ir.expr import Bitcast, Op
from weftgrad.ir.graph.primitives import Detach
from weftgrad.ir.index import prod
from weftgrad.lazy.record import Record, apply


def mean_of(x: Record, axes: tuple[int, ...]) -> Record:
    return x.reduce(Op.ADD, axes) / prod(x.shape[i] for i in axes)


class Moments(NamedTuple):
    """The mean is `pivot + rest`, which a float may be too short to hold."""

    shifted: Record  # x - pivot.
    pivot: Record
    rest: Record
    variance: Record


def moments_of(x: Record, axes: tuple[int, ...], pivot: Record | None = None) -> Moments:
    pivot = apply(Detach, [mean_of(x, axes) if pivot is None else pivot])
    shifted = x - pivot.expand(x.shape)
    rest = mean_of(shifted, axes)
    variance = mean_of(shifted * shifted, axes) - rest * rest
    # Of equal values only rounding error is left, which may be negative.
    is_noise = variance < rest * rest * 2.0 ** (5 - x.dtype.mantissa)
    return Moments(shifted, pivot, rest, is_noise.where(0, variance))


def spread_of(
    x: Record, axes: tuple[int, ...], correction: float, root: bool
) -> tuple[Record, Record]:
    """The variance, or with `root` the standard deviation, and the mean.

    The values are scaled to about 1, so that their squares stay in range. A variance's gradient
    contains the scale's square, so that scale is limited to what a finite variance needs.
    """
    if x.dtype.is_complex:
        (a, real), (b, imag) = (spread_of(y, axes, correction, root) for y in (x.real, x.imag))
        return a.binary(Op.HYPOT if root else Op.ADD, b), real.with_imag(imag)
    count = x.like(prod(x.shape[i] for i in axes))
    scale = _scale_of(x, axes, x.dtype.bias - 1 if root else x.dtype.bias // 4)
    shrink = x.like(1) / scale
    rough = (x * (x.like(1) / count)).reduce(Op.ADD, axes)  # A mean that cannot overflow.
    _, pivot, rest, variance = moments_of(x * shrink.expand(x.shape), axes, rough * shrink)
    variance = variance * (count / (count - correction).binary(Op.MAX, 0))
    mean = (pivot + pivot.unary(Op.ABS).eq(math.inf).where(0, rest)) * scale
    return (_root(variance) if root else variance * scale) * scale, mean


def above_least(x: Record, axes: tuple[int, ...], dtype: DType) -> Record:
    """Integers minus their minimum, as floats. Casting timestamps first would lose their spread."""
    gap = x - x.reduce(Op.MIN, axes).expand(x.shape)  # It may wrap, and is right without a sign.
    return gap.cast(UNSIGNED[x.dtype.bitsize]).cast(dtype)


def norm_of(x: Record, p: float, axes: tuple[int, ...]) -> Record:
    size = x.magnitude()
    x = size if x.dtype.is_complex else x
    if p == 0:
        return x.ne(0).cast(x.dtype).reduce(Op.ADD, axes)
    if p == 1:
        return size.reduce(Op.ADD, axes)
    if p == 2:
        scale = _scale_of(x, axes, x.dtype.bias - 1)
        scaled = x * (x.like(1) / scale).expand(x.shape)
        return _root((scaled * scaled).reduce(Op.ADD, axes)) * scale
    if p == -math.inf:
        return size.reduce(Op.MIN, axes)
    largest = size.reduce(Op.MAX, axes)
    largest = (largest < 0).where(0, largest)  # Of no elements.
    if p == math.inf:
        return largest
    # A high power overflows soon, unless the element that weighs most is first scaled to 1.
    scale = apply(Detach, [largest if p > 0 else size.reduce(Op.MIN, axes)])
    scale = ((scale > 0) & (scale < math.inf)).where(scale, 1)
    return _power(_power(size / scale.expand(x.shape), p).reduce(Op.ADD, axes), 1 / p) * scale


def _scale_of(x: Record, axes: tuple[int, ...], most: int) -> Record:
    """The largest magnitude, rounded down to 2**k with |k| <= `most`, so that dividing is exact."""
    # Floats of one sign are ordered as their bits are, and a maximum of integers is the quicker.
    dtype = x.dtype
    bits = apply(Bitcast, [apply(Detach, [x])], UNSIGNED[dtype.bitsize])
    exponent = (bits & dtype.bits_of(math.inf)).reduce(Op.MAX, axes)
    low, high = (dtype.bits_of(2.0**power) for power in (-most, most))
    return apply(Bitcast, [exponent.binary(Op.MAX, low).binary(Op.MIN, high)], dtype)


def _root(x: Record) -> Record:
    """At 0 its gradient is 0, and not 0 times an infinite slope."""
    return x.eq(0).where(0, x).unary(Op.SQRT)


def _power(x: Record, exponent: float) -> Record:
    """At 0 its gradient is 0, as for `_root`."""
    return x.eq(0).where(0, x).binary(Op.POW, exponent)
