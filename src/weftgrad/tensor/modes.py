"""Modes that change what operations record: `no_grad` and `autocast`. Each is a Context."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from weftgrad.errors import DTypeError
from weftgrad.ir.dtype import BY_NAME, DType, bfloat16, float16, float64, widened
from weftgrad.support.settings import AUTOCAST, Context
from weftgrad.tensor.promotion import DTypeLike, to_dtype


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """A `with` block or a decorator in which every result is detached."""
    mode = Context(NO_GRAD=1)
    return mode if function is None else mode(function)


def autocast(dtype: DTypeLike = bfloat16, enabled: bool = True) -> Context:
    """A `with` block or a decorator in which products round their operands to a 16-bit float.

    Those are matrix products, convolutions and attention. Weights and their gradients keep their
    dtype, and so does float64. Softmax, means and losses give float32.
    """
    if (narrow := to_dtype(dtype)) not in (bfloat16, float16):
        raise DTypeError(f"autocast takes bfloat16 or float16, not {narrow}")
    return Context(AUTOCAST=narrow.name if enabled else "off")


def product_type(dtype: DType) -> DType:
    """The dtype to which `autocast` rounds a product's operand of this dtype."""
    return BY_NAME.get(AUTOCAST.value, dtype) if dtype.is_float and dtype is not float64 else dtype


def statistic_type(dtype: DType) -> DType:
    """The dtype of a softmax, a mean or a loss of floats of this one."""
    return dtype if AUTOCAST == "off" else widened(dtype)
