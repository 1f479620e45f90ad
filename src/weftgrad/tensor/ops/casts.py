"""Tensor methods that change the dtype."""

from __future__ import annotations

from typing import TYPE_CHECKING

from weftgrad.lazy.bitcast import reinterpret
from weftgrad.tensor.promotion import (
    DTypeLike,
    dtypes,
    to_dtype,
)

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class CastMixin:
    def cast(self: Tensor, dtype: DTypeLike) -> Tensor:
        """A float becomes an integer by dropping its fraction."""
        return self._result(self._value.cast(to_dtype(dtype)))

    def bitcast(self: Tensor, dtype: DTypeLike) -> Tensor:
        """The same bytes read as `dtype`. If its size differs, the last axis is rescaled."""
        return self._result(reinterpret(self._value, to_dtype(dtype)))

    def float(self: Tensor) -> Tensor:
        return self.cast(dtypes.float32)

    def double(self: Tensor) -> Tensor:
        return self.cast(dtypes.float64)

    def half(self: Tensor) -> Tensor:
        return self.cast(dtypes.float16)

    def bfloat16(self: Tensor) -> Tensor:
        return self.cast(dtypes.bfloat16)

    def short(self: Tensor) -> Tensor:
        return self.cast(dtypes.int16)

    def int(self: Tensor) -> Tensor:
        return self.cast(dtypes.int32)

    def long(self: Tensor) -> Tensor:
        return self.cast(dtypes.int64)

    def bool(self: Tensor) -> Tensor:
        return self.cast(dtypes.bool)
