"""Checkpoints in the safetensors format: the header's length, a JSON header, and raw bytes.

The `safetensors` package writes them. They are read here, since its reader maps the file and copies
every tensor out of that, and lacks the narrow floats for NumPy.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors

from weftgrad.errors import DTypeError
from weftgrad.formats.input import InputFile, Source
from weftgrad.ir.dtype import DType
from weftgrad.runtime.device import LOCK
from weftgrad.runtime.interrupts import deferred_if_needed
from weftgrad.support.atomic import replacing
from weftgrad.tensor import Tensor, dtypes
from weftgrad.tensor.host import carrier_of

LONGEST_HEADER = 100_000_000  # The format's own limit.
METADATA = "__metadata__"
# For each dtype: its code in a header, and its name in the `safetensors` package.
_FORMATS: dict[DType, tuple[str, str]] = {
    dtypes.bool: ("BOOL", "bool"),
    **{t: (f"I{t.bitsize}", t.name) for t in dtypes.sints},
    **{t: (f"U{t.bitsize}", t.name) for t in dtypes.uints},
    dtypes.float16: ("F16", "float16"),
    dtypes.bfloat16: ("BF16", "bfloat16"),
    dtypes.float32: ("F32", "float32"),
    dtypes.float64: ("F64", "float64"),
    dtypes.complex64: ("C64", "complex64"),
    dtypes.fp8e4m3: ("F8_E4M3", "float8_e4m3fn"),
    dtypes.fp8e5m2: ("F8_E5M2", "float8_e5m2"),
    dtypes.fp8e4m3fnuz: ("F8_E4M3FNUZ", "float8_e4m3fnuz"),
    dtypes.fp8e5m2fnuz: ("F8_E5M2FNUZ", "float8_e5m2fnuz"),
}
_BY_CODE = {code: dtype for dtype, (code, _) in _FORMATS.items()}


def safe_save(
    tensors: Mapping[str, Tensor],
    fn: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes the tensors to the file `fn`, which is replaced atomically."""
    _check_contents(tensors, metadata or {})
    with deferred_if_needed(), LOCK:  # A consistent snapshot, even if another thread trains.
        arrays = {name: _bits_of(tensor) for name, tensor in tensors.items()}
    specs = {  # A spec has only an address, so its array must be kept.
        name: safetensors.TensorSpec(
            dtype=_FORMATS[tensors[name]._value.dtype][1],
            shape=array.shape,
            data_ptr=array.ctypes.data,
            data_len=array.nbytes,
        )
        for name, array in arrays.items()
    }
    with replacing(fn) as partial:
        try:  # Given no tensors and an empty dict, the package would write invalid JSON.
            safetensors.serialize_file(specs, partial, dict(metadata) if metadata else None)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {fn}: {error}") from None


def _bits_of(tensor: Tensor) -> np.ndarray[Any, Any]:
    value = tensor.detach().cast(tensor._value.dtype)  # A weak dtype becomes a real one.
    carrier = carrier_of(value.dtype)
    return (value if carrier is value.dtype else value.bitcast(carrier)).numpy()


def _check_contents(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    if not isinstance(tensors, Mapping):
        kind = type(tensors).__name__
        raise TypeError(f"safe_save takes a dict, as get_state_dict(model) gives, not a {kind}")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(f"safe_save takes names and tensors, not {name!r}: {tensor!r:.60}")
        if tensor._value.dtype not in _FORMATS:
            raise DTypeError(
                f"safetensors has no {tensor.dtype}, which {name} is: save its view_as_real()"
            )
    if METADATA in tensors:
        raise ValueError(f"a tensor cannot be named {METADATA}: the format reserves that")
    for key, text in metadata.items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise TypeError(f"metadata holds only strings, not {key!r}: {text!r:.60}")


def safe_load(fn: Source, *, mmap: bool = False) -> dict[str, Tensor]:
    """The tensors in a file, or in a uint8 tensor that holds a file's bytes.

    Once it returns, they do not depend on the file. With `mmap=True` they lie in a mapping of it,
    and are read when they are used: nothing may then rewrite the file in place.
    """
    with InputFile.open(fn, mmap) as file:
        return read_tensors(file, *read_header(file))


def safe_load_metadata(fn: Source, *, mmap: bool = False) -> tuple[Tensor, int, dict[str, Any]]:
    """The file's bytes, where its data starts, and its header, with any "__metadata__".

    With `mmap=True` it reads only the header, and maps the bytes as `safe_load` does.
    """
    with InputFile.open(fn, mmap) as file:
        start, header = read_header(file)
        whole = fn if isinstance(fn, Tensor) else file.tensor(0, dtypes.uint8, [file.size])
        return whole, start, header


def read_tensors(file: InputFile, start: int, header: dict[str, Any]) -> dict[str, Tensor]:
    return {
        name: file.tensor(
            start + entry["data_offsets"][0], _BY_CODE[entry["dtype"]], entry["shape"]
        )
        for name, entry in header.items()
        if name != METADATA
    }


def read_header(file: InputFile) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and a header whose tensors cover that data exactly."""
    length = int.from_bytes(file.read(0, 8), "little")
    if not file.has(b"{", at=8) or length > LONGEST_HEADER:
        raise file.mislabelled("a safetensors file")
    with file.blamed_for(ValueError, RecursionError):
        header = json.loads(str(file.read_exactly(8, length, "the header"), "utf-8"))
    metadata = header.get(METADATA) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise file.fault("its metadata is not a table of strings")

    start, covered = 8 + length, 0
    spans = [_span(file, name, entry) for name, entry in header.items() if name != METADATA]
    for first, end, name in sorted(spans):
        if first != covered:
            raise file.fault(f"it is inconsistent: {name!r} starts at {first:,}, not {covered:,}")
        covered = end
    file.check_size(start + covered)
    return start, header


def _span(file: InputFile, name: str, entry: Any) -> tuple[int, int, str]:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [first, end]} if all(
            type(number) is int for number in (*shape, first, end)
        ):
            if code not in _BY_CODE:
                raise file.fault(f"{name!r} has the dtype {code}, which weftgrad lacks")
            file.check_shape(_BY_CODE[code], shape)
            if math.prod(shape) * _BY_CODE[code].itemsize != end - first:
                sizes = f"{code} of shape {tuple(shape)}, but takes {end - first:,} bytes"
                raise file.fault(f"it is inconsistent: {name!r} is {sizes}")
            return first, end, name
    raise file.fault(f"its header gives no valid dtype, shape and offsets for {name!r}")
