"""The Tensor class. The modules in this folder are internal."""

from typing import cast

from weftgrad.tensor.host import to_numpy_dtype as _to_np_dtype
from weftgrad.tensor.promotion import dtypes
from weftgrad.tensor.tensor import Tensor

__all__ = ["Tensor", "_to_np_dtype", "cast", "dtypes"]  # tinygrad's models import all four.
