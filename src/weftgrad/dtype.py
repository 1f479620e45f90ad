"""Dtypes, under the module path that tinygrad programs import."""

from weftgrad.ir.dtype import DType
from weftgrad.tensor.host import from_library_dtype, to_numpy_dtype, to_torch_dtype
from weftgrad.tensor.promotion import DTypeLike, dtypes, to_dtype
from weftgrad.tensor.promotion import promote as least_upper_dtype

__all__ = [
    "DType", "DTypeLike", "_from_np_dtype", "_from_torch_dtype", "_to_np_dtype", "_to_torch_dtype",
    "dtypes", "least_upper_dtype", "to_dtype",
]  # fmt: skip

_from_np_dtype = _from_torch_dtype = from_library_dtype
_to_np_dtype, _to_torch_dtype = to_numpy_dtype, to_torch_dtype
