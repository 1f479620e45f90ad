"""Moves values between Python or NumPy objects and device buffers. NumPy only holds the bytes."""

from __future__ import annotations

import importlib
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import (
    FP8S,
    OF_TENSORS,
    UNSIGNED,
    DType,
    bool_,
    float32,
    float64,
    int64,
    uint64,
    weakcomplex,
    widened,
)
from weftgrad.ir.graph.primitives import Placeholder
from weftgrad.lazy.record import Record, stored
from weftgrad.lazy.sizes import value_of
from weftgrad.runtime.backend import Backend
from weftgrad.runtime.buffer import DeviceBuffer, Mapped
from weftgrad.support.reading import CHUNK_BYTES, Reader
from weftgrad.tensor.promotion import concrete, dtypes, promote, weak_type_of

# The names that NumPy, ml_dtypes and torch use. Knowing them spares us importing ml_dtypes.
_FP8_NAMES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
BY_ARRAY_NAME = {name: dtype for name, dtype in OF_TENSORS.items() if dtype not in FP8S}
BY_ARRAY_NAME |= dict(zip(_FP8_NAMES, FP8S, strict=True))


def carrier_of(dtype: DType) -> DType:
    """A dtype that NumPy has, to hold the bits of this one."""
    return dtype if dtype.fmt else UNSIGNED[dtype.bitsize]


def from_library_dtype(dtype: Any) -> DType:
    """From one of NumPy's or torch's."""
    name = str(dtype)[6:] if str(dtype).startswith("torch.") else np.dtype(dtype).name
    if name not in BY_ARRAY_NAME:
        raise DTypeError(f"weftgrad has no dtype for {dtype}. It has {', '.join(BY_ARRAY_NAME)}")
    return BY_ARRAY_NAME[name]


def to_numpy_dtype(dtype: DType) -> Any:
    """That of `numpy()`: float32 for the floats that NumPy lacks."""
    dtype = concrete(dtype)
    return np.dtype(dtype.name if dtype.fmt else float32.name).type


def to_torch_dtype(dtype: DType) -> Any:
    name = next(name for name, x in BY_ARRAY_NAME.items() if x is concrete(dtype))
    return getattr(importlib.import_module("torch"), name)


def from_array(array: np.ndarray[Any, Any], backend: Backend) -> Record:
    """Copies at once, so later writes to the array are not seen."""
    if (dtype := BY_ARRAY_NAME.get(array.dtype.name)) is None:
        known = ", ".join(BY_ARRAY_NAME)
        raise DTypeError(f"cannot make a tensor from {array.dtype}. It takes {known}")
    # `np.ma` would be imported here, and a fork by another thread would inherit the import's lock.
    if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise DTypeError("a tensor has no mask: call .filled(value) on the masked array first")
    dense = np.ascontiguousarray(array, None if array.dtype.isnative else array.dtype.name)
    buffer = backend.allocator.from_host(_canonical(dense.reshape(-1).view(np.uint8).data, dtype))
    return stored(buffer, Placeholder(dtype, array.shape))


def from_bytes(data: bytes | bytearray, dtype: DType, backend: Backend) -> Record:
    placeholder = _vector(len(data), dtype)
    return stored(backend.allocator.from_host(_canonical(memoryview(data), dtype)), placeholder)


def from_file(path: Path, dtype: DType, backend: Backend) -> Record:
    if not path.is_file() or path.stat().st_size <= 4096:  # Pipes, /proc and /sys hide their sizes.
        return from_bytes(path.read_bytes(), dtype, backend)
    with Reader(path) as file:
        placeholder = _vector(file.size, dtype)
        return stored(read_buffer(file, 0, file.size, dtype, backend), placeholder)


def read_buffer(
    file: Reader, offset: int, nbytes: int, dtype: DType, backend: Backend
) -> DeviceBuffer:
    """The bytes are never in memory twice: they go straight to the buffer, or in small chunks."""
    buffer, memory = backend.allocator.allocate(nbytes), backend.allocator.raw
    if isinstance(memory, Mapped) and dtype is not bool_:
        file.read_into(offset, memory.view(buffer.address, nbytes))
    else:
        for i, chunk in enumerate(file.chunks(offset, nbytes)):
            place = buffer.address + i * CHUNK_BYTES
            memory.upload(source=_canonical(memoryview(chunk), dtype), to=place)
    return buffer


def _vector(nbytes: int, dtype: DType) -> Placeholder:
    if nbytes % dtype.itemsize:
        raise DTypeError(f"cannot read {nbytes} bytes as {dtype}")
    return Placeholder(dtype, (nbytes // dtype.itemsize,))


def _canonical(data: memoryview, dtype: DType) -> memoryview:
    """Kernels count on a bool's byte being 0 or 1. Pillow's one-bit pictures have 255 for true."""
    return (np.frombuffer(data, np.uint8) != 0).view(np.uint8).data if dtype is bool_ else data


def from_lists(data: Any, dtype: DType | None, backend: Backend) -> Record:
    try:
        array = np.array(data)
    except ValueError:
        raise ShapeError(f"nested lists must all have the same lengths: {data!r:.80}") from None
    if array.dtype.kind == "V" and array.dtype.name in BY_ARRAY_NAME:  # From ml_dtypes.
        array = array.astype(float32.name)
    # NumPy holds [1, 2**63] as floats and [2**64] as objects. Python's own integers stay exact.
    if array.dtype.kind == "O" or (array.dtype.kind == "f" and _has_huge_numbers(array)):
        return _from_numbers(np.array(data, object), dtype, backend)
    if array.dtype.kind not in "biufc":
        raise DTypeError(f"a tensor holds numbers, not {data!r:.80}")
    if array.dtype.kind == "c":
        dtype = dtype or concrete(weakcomplex)
        if not dtype.is_complex:
            raise DTypeError(f"{dtype} cannot hold the complex numbers {data!r:.80}")
    if dtype is None and array.dtype.kind in "iu":
        dtype = fitting_integer(int(array.min(initial=0)), int(array.max(initial=0)))
    dtype = dtype or (bool_ if array.dtype.kind == "b" else dtypes.default_float)
    if array.dtype.kind == "f" and dtype.is_int:
        return from_array(array, backend).cast(dtype)
    with np.errstate(over="ignore"):
        if widened(dtype) is not dtype:  # Through float32, as a cast goes.
            array = array.astype(float32.name)
        return from_array(array.astype(dtype.name) if dtype.fmt else array, backend).cast(dtype)


def _has_huge_numbers(array: np.ndarray[Any, Any]) -> bool:
    sizes = np.abs(array[np.isfinite(array)])
    return float(sizes.max(initial=0)) >= 2**53


def _from_numbers(objects: np.ndarray[Any, Any], dtype: DType | None, backend: Backend) -> Record:
    numbers = [x.item() if isinstance(x, np.generic) else x for x in objects.flat]
    if (kind := promote(*set(map(weak_type_of, numbers)))).is_inexact:
        dtype = dtype or concrete(kind)
    dtype = dtype or fitting_integer(min(numbers), max(numbers))
    if dtype.is_int:
        # Floats that are not finite cast as any that is too large does.
        numbers = [dtype.convert(x if abs(x) < math.inf else 2.0**64) for x in numbers]
    exact = np.array(numbers, dtype.name if dtype.is_int or dtype.is_complex else float64.name)
    return from_array(exact.reshape(objects.shape), backend).cast(dtype)


def fitting_integer(least: int, most: int) -> DType:
    """The default integer, or a wider type if these would wrap in it."""
    options = (dtypes.default_int, int64, uint64)
    return next((t for t in options if t.min <= least and most <= t.max), float64)


def to_array(record: Record) -> np.ndarray[Any, Any]:
    """A copy of a computed record whose dtype NumPy has."""
    assert record.buffer is not None
    shape, parts = tuple(map(value_of, record.shape)), record.buffer.parts
    if (axis := record.buffer.placement.axis) is None:
        return _download(parts[0], shape, record.dtype)
    shape = (*shape[:axis], shape[axis] // len(parts), *shape[axis + 1 :])
    return np.concatenate([_download(part, shape, record.dtype) for part in parts], axis)


def _download(buffer: DeviceBuffer, shape: tuple[int, ...], dtype: DType) -> np.ndarray[Any, Any]:
    array = np.empty(shape, dtype.name)
    buffer.read_into(array.reshape(-1).view(np.uint8).data)
    return array
