"""The Tensor class. The modules in this folder are internal."""

from weftgrad.tensor.promotion import dtypes
from weftgrad.tensor.tensor import Tensor

__all__ = ["Tensor", "dtypes"]
