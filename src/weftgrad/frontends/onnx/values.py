"""What flows along a graph's edges, and ONNX's numbers for element types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from weftgrad.errors import DTypeError
from weftgrad.frontends.onnx.subbyte import Packed, ReducedRange
from weftgrad.ir.dtype import BY_NAME, DType, int64
from weftgrad.lazy.sizes import SymInt
from weftgrad.tensor import Tensor

Array: TypeAlias = np.ndarray[Any, Any]
# An array is a shape or a small constant, known without running anything: see `host_array`. A list
# is ONNX's sequence, and None is an input that was left out or an empty optional. `dense` unpacks
# a `Packed` or `ReducedRange` weight anew for each reader.
Value: TypeAlias = Tensor | Array | Packed | ReducedRange | list["Value"] | None

MOST_ON_HOST = 256  # Elements. Any more are data, and belong to the compiler.

# In the order of TensorProto.DataType.
_TYPE_NAMES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"),
    *("bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("fp8e4m3", "fp8e4m3fnuz", "fp8e5m2", "fp8e5m2fnuz", "uint4", "int4", "float4e2m1"),
    *("float8e8m0", "uint2", "int2", "float6e2m3", "float6e3m2"),
)
DTYPES = {code: BY_NAME[name] for code, name in enumerate(_TYPE_NAMES) if name in BY_NAME}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def type_name(code: int) -> str:
    return _TYPE_NAMES[code] if 0 <= code < len(_TYPE_NAMES) else f"number {code}"


def from_code(code: int) -> DType:
    if code not in DTYPES:
        raise DTypeError(f"the element type {type_name(code)} is not supported")
    return DTYPES[code]


def dense(value: Value) -> Tensor | Array:
    if value is None or isinstance(value, list):
        raise DTypeError(f"it needs a tensor, not {'nothing' if value is None else 'a sequence'}")
    return value.unpacked() if isinstance(value, Packed | ReducedRange) else value


def dtype_of(value: Value) -> DType:
    value = dense(value)
    if isinstance(value, Tensor):
        return value.dtype
    return (value.dtype.metadata or {}).get("dtype") or BY_NAME[value.dtype.name]


def host_array(numbers: Sequence[Any], dtype: DType = int64) -> Array:
    """A vector. With a symbolic size in it, it holds Python objects, and is tagged with `dtype`."""
    if not any(type(x) is SymInt for x in numbers):
        return np.array(numbers, dtype.name)
    return np.fromiter(numbers, object).view(np.dtype(object, metadata={"dtype": dtype}))


def is_symbolic(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "O"


def tensors_in(value: Value) -> list[Tensor]:
    if isinstance(value, list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def describe(value: Value) -> str:
    if value is None or isinstance(value, list):
        return "nothing" if value is None else f"a sequence of {len(value)}"
    return f"{dtype_of(value).name}{list(dense(value).shape)}"
