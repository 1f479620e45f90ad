"""Moves values between Python or NumPy objects and device buffers. NumPy only holds the bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.graph.primitives import Hole
from weftgrad.ir.dtype import BY_NAME, DType, bool_, float64, int64, uint64
from weftgrad.runtime.buffer import Buffer
from weftgrad.runtime.device import Backend
from weftgrad.tensor.arguments import value_of
from weftgrad.tensor.promotion import dtypes
from weftgrad.tensor.record import Record, stored
from weftgrad.tensor.tracing import Feed, current


def from_array(array: np.ndarray[Any, Any], backend: Backend, watch: bool = False) -> Record:
    """Copies at once. With `watch`, a jitted function copies the array again on every call."""
    if (dtype := BY_NAME.get(array.dtype.name)) is None:
        raise DTypeError(f"cannot make a tensor from {array.dtype}. It takes {', '.join(BY_NAME)}")
    if isinstance(array, np.ma.MaskedArray):
        raise DTypeError("a tensor has no mask: call .filled(value) on the masked array first")

    def upload() -> Buffer:
        dense = np.ascontiguousarray(array, None if array.dtype.isnative else array.dtype.name)
        return backend.allocator.from_host(dense.reshape(-1).view(np.uint8).data)

    record = stored(upload(), Hole(dtype, array.shape))
    if current.trace and watch:
        current.trace.feeds[record] = Feed(upload, is_random=False)
    return record


def from_lists(data: Any, dtype: DType | None, backend: Backend) -> Record:
    try:
        array = np.array(data)
    except ValueError:
        raise ShapeError(f"nested lists must all have the same lengths: {data!r:.80}") from None
    if array.dtype.kind not in "biuf":
        raise DTypeError(f"a tensor holds numbers of up to 64 bits, not {data!r:.80}")
    if dtype is uint64 and array.dtype.kind == "f":  # NumPy takes [1, 2**63] for floats.
        array = np.array(data, np.uint64)
    dtype = dtype or _default_type(array)
    if dtype.fmt is None or (array.dtype.kind == "f" and dtype.is_int):
        return from_array(array, backend).cast(dtype)
    with np.errstate(over="ignore"):
        return from_array(array.astype(dtype.name), backend)


def _default_type(array: np.ndarray[Any, Any]) -> DType:
    if array.dtype.kind in "bf":
        return bool_ if array.dtype.kind == "b" else dtypes.default_float
    return fitting_integer(int(array.min(initial=0)), int(array.max(initial=0)))


def fitting_integer(least: int, most: int) -> DType:
    """The default integer, or a wider type if these would wrap in it."""
    options = (dtypes.default_int, int64, uint64)
    return next((t for t in options if t.min <= least and most <= t.max), float64)


def to_array(record: Record) -> np.ndarray[Any, Any]:
    """A copy of a computed record whose dtype NumPy has."""
    assert record.buffer is not None
    array = np.empty(tuple(map(value_of, record.shape)), record.dtype.name)
    record.buffer.read_into(array.reshape(-1).view(np.uint8).data)
    return array
