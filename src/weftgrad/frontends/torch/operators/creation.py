"""Operators that make a tensor from numbers."""

from __future__ import annotations

from typing import Any

from weftgrad.frontends.torch.operators.table import Type, lowers, tensor, to, zeros
from weftgrad.ir.dtype import float64, int64
from weftgrad.ir.graph.primitives import Iota
from weftgrad.lazy.record import Record
from weftgrad.tensor import Tensor


@lowers(
    *("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"),
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
)
def nothing(out: Type, *_: Any, **__: Any) -> Tensor:
    return zeros(out)


@lowers("ones", "ones_like", "new_ones")
def ones(out: Type, *_: Any) -> Tensor:
    return to(out.dtype, 1)


@lowers("full", "full_like", "new_full", "scalar_tensor")
def filled(out: Type, *args: Any) -> Tensor:
    return to(out.dtype, args[-1])


@lowers("arange.start", "arange.start_step")
def arange(out: Type, start: Any, _: Any, step: Any = 1) -> Tensor:
    """As in torch, it is worked out in 64 bits. The Type has the length."""
    are_whole = not any(isinstance(x, float | Tensor) for x in (start, step))
    dtype = int64 if are_whole or out.dtype.is_int else float64
    return tensor(Record(Iota(out.shape[0], dtype))) * to(dtype, step) + to(dtype, start)


@lowers("arange.default", "prims.iota")
def iota(out: Type, _: Any, start: Any = 0, step: Any = 1) -> Tensor:
    return arange(out, start, None, step)
