"""Reads a tensor's bytes as another dtype, in little-endian order.

The IR's Bitcast keeps the size of an element. Other sizes are made with shifts, so that they fuse
like any other map and no buffer has two types.
"""

from __future__ import annotations

from functools import reduce

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import UNSIGNED, DType, bool_
from weftgrad.ir.expr import Bitcast, Op
from weftgrad.ir.graph.primitives import Detach
from weftgrad.lazy.record import Record, apply, positions
from weftgrad.lazy.sizes import equal


def reinterpret(x: Record, dtype: DType) -> Record:
    """No gradient passes. A bool is the byte 0 or 1, and any other byte reads as true."""
    if dtype is x.dtype:
        return x
    if x.dtype.is_complex or dtype.is_complex:
        raise DTypeError(
            f"cannot bitcast {x.dtype} to {dtype}: use view_as_real or view_as_complex"
        )
    have, want = UNSIGNED[8 * x.dtype.itemsize], UNSIGNED[8 * dtype.itemsize]
    if have is not want and (
        not x.shape or not equal(x.shape[-1] * have.itemsize % want.itemsize, 0)
    ):
        raise ShapeError(
            f"cannot bitcast {x.dtype} of shape {x.shape} to {dtype}: it needs a last axis whose "
            f"size in bytes is a multiple of {want.itemsize}"
        )
    bits = _same_size(apply(Detach, [x]), have)
    if have is not want:
        bits = _split(bits, want) if want.bitsize < have.bitsize else _join(bits, want)
    return _same_size(bits, dtype)


def _same_size(x: Record, dtype: DType) -> Record:
    return x.cast(dtype) if bool_ in (x.dtype, dtype) else apply(Bitcast, [x], dtype)


def _split(bits: Record, narrow: DType) -> Record:
    count = bits.dtype.bitsize // narrow.bitsize
    shape = (*bits.shape, count)
    shifts = positions(shape, len(shape) - 1, bits.dtype) * narrow.bitsize
    parts = bits.reshape((*bits.shape, 1)).expand(shape).binary(Op.SHR, shifts)
    return parts.cast(narrow).reshape((*bits.shape[:-1], bits.shape[-1] * count))


def _join(bits: Record, wide: DType) -> Record:
    count = wide.bitsize // bits.dtype.bitsize
    axis, length = len(bits.shape) - 1, bits.shape[-1] // count
    parts = (bits.slice(axis, i, length, count).cast(wide) for i in range(count))
    shifted = (part.binary(Op.SHL, i * bits.dtype.bitsize) for i, part in enumerate(parts))
    return reduce(Record.__or__, shifted)
