"""Checkpoints in the safetensors format: the header's length, a JSON header, and raw bytes.

The `safetensors` package writes files and checks them. The bytes are then read here, one tensor at
a time, since its NumPy reader lacks the narrow floats. They are read at once and not mapped, so
nothing that later happens to the file can change a tensor.
"""

from __future__ import annotations

import io
import json
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import safetensors

from weftgrad.errors import DTypeError, WeftgradError
from weftgrad.files.atomic import replacing
from weftgrad.ir.dtype import UNSIGNED, DType
from weftgrad.tensor import Tensor, dtypes

Source = str | os.PathLike[str] | Tensor
_METADATA = "__metadata__"
# For each dtype: its code in a header, and its name in the `safetensors` package.
_FORMATS: dict[DType, tuple[str, str]] = {
    dtypes.bool: ("BOOL", "bool"),
    **{t: (f"I{t.bitsize}", t.name) for t in dtypes.sints},
    **{t: (f"U{t.bitsize}", t.name) for t in dtypes.uints},
    dtypes.float16: ("F16", "float16"),
    dtypes.bfloat16: ("BF16", "bfloat16"),
    dtypes.float32: ("F32", "float32"),
    dtypes.float64: ("F64", "float64"),
    dtypes.fp8e4m3: ("F8_E4M3", "float8_e4m3fn"),
    dtypes.fp8e5m2: ("F8_E5M2", "float8_e5m2"),
    dtypes.fp8e4m3fnuz: ("F8_E4M3FNUZ", "float8_e4m3fnuz"),
    dtypes.fp8e5m2fnuz: ("F8_E5M2FNUZ", "float8_e5m2fnuz"),
}
_BY_CODE = {code: dtype for dtype, (code, _) in _FORMATS.items()}


class CheckpointError(WeftgradError, ValueError, RuntimeError):
    """A file that is damaged, or is not in the format."""


def _carrier(dtype: DType) -> DType:
    """A dtype that NumPy has, to hold the bits of this one."""
    return dtype if dtype.fmt else UNSIGNED[dtype.bitsize]


def safe_save(
    tensors: Mapping[str, Tensor],
    fn: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes the tensors to the file `fn`, which is replaced whole or not at all."""
    _check_contents(tensors, metadata or {})
    arrays, specs = [], {}  # A spec has only an address, so its array must be kept.
    for name, tensor in tensors.items():
        value = tensor.detach().cast(tensor.dtype)  # A weak dtype becomes a real one.
        carrier = _carrier(value.dtype)
        array = (value if carrier is value.dtype else value.bitcast(carrier)).numpy()
        arrays.append(array)
        specs[name] = safetensors.TensorSpec(
            dtype=_FORMATS[value.dtype][1],
            shape=array.shape,
            data_ptr=array.ctypes.data,
            data_len=array.nbytes,
        )
    with replacing(fn) as partial:
        try:  # Given no tensors and an empty dict, the package would write invalid JSON.
            safetensors.serialize_file(specs, partial, dict(metadata) if metadata else None)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {fn}: {error}") from None


def _check_contents(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    if not isinstance(tensors, Mapping):
        kind = type(tensors).__name__
        raise TypeError(f"safe_save takes a dict, as get_state_dict(model) gives, not a {kind}")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(f"safe_save takes names and tensors, not {name!r}: {tensor!r:.60}")
    if _METADATA in tensors:
        raise ValueError(f"a tensor cannot be named {_METADATA}: the format reserves that")
    for key, text in metadata.items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise TypeError(f"metadata holds only strings, not {key!r}: {text!r:.60}")


def safe_load(fn: Source) -> dict[str, Tensor]:
    """The tensors in a file, or in a uint8 tensor that holds a file's bytes."""
    with _opened(fn) as (file, start, header):
        entries = {name: entry for name, entry in header.items() if name != _METADATA}
        for name, entry in entries.items():
            if entry["dtype"] not in _BY_CODE:
                raise ValueError(f"{name!r} has the dtype {entry['dtype']}, which weftgrad lacks")
        return {name: _read(file, start, entry) for name, entry in entries.items()}


def safe_load_metadata(fn: Source) -> tuple[Tensor, int, dict[str, Any]]:
    """The file's bytes, where its data starts, and its header, with any "__metadata__"."""
    with _opened(fn) as (file, start, header):
        file.seek(0)
        return fn if isinstance(fn, Tensor) else Tensor(file.read()), start, header


def _read(file: BinaryIO, start: int, entry: dict[str, Any]) -> Tensor:
    dtype, (first, end) = _BY_CODE[entry["dtype"]], entry["data_offsets"]
    file.seek(start + first)
    data, carrier = file.read(end - first), _carrier(dtype)
    if dtype is dtypes.bool and data.translate(None, b"\0\1"):
        raise ValueError("a bool tensor holds bytes other than 0 and 1")
    tensor = Tensor(np.frombuffer(data, carrier.name).reshape(entry["shape"]))
    return tensor if carrier is dtype else tensor.bitcast(dtype).realize()


@contextmanager
def _opened(source: Source) -> Iterator[tuple[BinaryIO, int, dict[str, Any]]]:
    """A checked file, where its data starts, and its header. Faults in the block name the file."""
    if isinstance(source, Tensor) and (source.dtype is not dtypes.uint8 or source.ndim != 1):
        raise DTypeError(f"a file's bytes are a vector of uint8, not {source}")
    contents = source.numpy().tobytes() if isinstance(source, Tensor) else os.fspath(source)
    try:
        with _checked(contents) as file:
            length = int.from_bytes(file.read(8), "little")
            yield file, 8 + length, json.loads(file.read(length))
    except (safetensors.SafetensorError, ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"cannot read {source} as safetensors: {error!s:.300}") from None


def _checked(contents: bytes | str) -> BinaryIO:
    """The package sees to it that the tensors' sizes add up, and that they tile the data."""
    if isinstance(contents, bytes):
        safetensors.deserialize(contents)  # type: ignore[no-untyped-call]
        return io.BytesIO(contents)
    if not stat.S_ISREG(os.stat(contents).st_mode):  # Opening a pipe could wait for ever.
        raise ValueError("it is not a regular file")
    with safetensors.safe_open(contents, "numpy"):
        return open(contents, "rb")
