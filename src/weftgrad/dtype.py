"""Dtypes, under the module path that tinygrad programs import."""

from weftgrad.ir.dtype import DType
from weftgrad.tensor.promotion import dtypes

__all__ = ["DType", "dtypes"]
