"""What a CPU's dot-product and tile instructions compute, bit for bit. All operands are words.

Intel's processors were recorded, and the tests compare with that. Floats round to nearest even at
every step, and a subnormal operand or result counts as a zero of its sign.
"""

from __future__ import annotations

import numpy as np

from weftgrad.backends.emulator.values import Array
from weftgrad.ir.kernel.dots import PAIR_SUMS, PMADDUBSW, DotInstruction

_SIGN, _EXPONENT, _QUIET = np.uint32(1 << 31), np.uint32(0xFF << 23), np.uint32(1 << 22)
_NEW_NAN, _ONE = np.uint32(0xFFC00000), np.full(1, 1, np.float32).view(np.uint32)


def dot(instruction: DotInstruction, a: Array, b: Array, total: Array) -> Array:
    """In each lane of a vector."""
    if instruction.a.is_float:  # The upper members come first.
        for x, y in reversed([*zip(_halves(a), _halves(b), strict=True)]):
            total = _fused(x, y, total)
        return total
    products = _members(a, instruction.a.name) * _members(b, instruction.b.name)
    if instruction.negates:  # -128 stays as it is.
        x, y = _members(a, "int8"), _members(b, "int8")
        products = (x * np.sign(y)).astype(np.int8) * np.abs(y)
    if instruction in (PMADDUBSW, PAIR_SUMS):
        products = np.clip(products[..., ::2] + products[..., 1::2], -(2**15), 2**15 - 1)
    if instruction is PAIR_SUMS:
        halves: Array = (_members(total, "int16") + products).astype(np.int16)
        return halves.view(np.uint32)[..., 0]
    result: Array = (total + products.sum(-1)).astype(np.uint32)
    return result


def multiply_tiles(instruction: DotInstruction, a: Array, b: Array, total: Array) -> Array:
    """The first two axes are a tile's rows and words."""
    steps = [(a[:, k, None], b[None, k]) for k in range(len(b))]
    if not instruction.a.is_float:
        for x, y in steps:
            total = dot(instruction, x, y, total)
        return total
    # The lower and the upper members have sums of their own, which start from zero.
    lower = upper = np.zeros(1, np.uint32)
    for x, y in steps:
        lower, upper = map(_fused, _halves(x), _halves(y), (lower, upper))
    return _fused(total, _ONE, _fused(lower, _ONE, upper))


def _members(words: Array, dtype: str) -> Array:
    members: Array = np.ascontiguousarray(words)[..., None].view(dtype).astype(np.int64)
    return members


def _halves(words: Array) -> tuple[Array, Array]:
    """Both bfloat16, as the bits of a float32."""
    return words << 16, words >> 16 << 16


def _fused(a: Array, b: Array, c: Array) -> Array:
    """a * b + c, on bits. The product has at most 24 of them, so float64 rounds it safely."""
    x, y, z = (
        np.where(bits & _EXPONENT, bits, bits & _SIGN).view(np.float32).astype(np.float64)
        for bits in (a, b, c)
    )
    exact = x * y + z
    is_tiny = abs(exact) < 2.0**-126 - 2.0**-151  # It would not round up to a normal number.
    result = np.where(is_tiny, exact * 0, exact).astype(np.float32).view(np.uint32)
    result = np.where(np.isnan(exact), _NEW_NAN, result)
    for bits, value in (c, z), (b, y), (a, x):  # The first NaN among the operands wins.
        result = np.where(np.isnan(value), bits | _QUIET, result)
    return result
