"""Tells whether a replay could build what a function returned, from new tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import Any

import numpy as np

from weftgrad.ir.dtype import DType
from weftgrad.ir.index import Index
from weftgrad.tensor.tensor import Tensor
from weftgrad.transforms.jit.arguments import own_attributes

_CONSTANTS = int, float, complex, str, bytes, type(None), np.generic, Index, DType


def unrepeatable_part(result: Any, start: int, older: Container[int]) -> str | None:
    """Describes a part of the result that a replay could not build, if there is one.

    The call began at serial `start`. `older` has the ids of objects that it did not make.
    """
    if isinstance(result, _CONSTANTS):
        return None
    if isinstance(result, Tensor):
        is_marked = result.requires_grad or own_attributes(result) or type(result) is not Tensor
        is_new = result._cell.serial > start
        return (
            "a tensor with attributes, or that requires a gradient"
            if is_new and is_marked
            else None
        )
    kind, attributes = type(result).__name__, {*getattr(result, "__dict__", ())}
    if isinstance(result, tuple | list | dict):
        parts = list(result.values() if isinstance(result, dict) else result)
    elif dataclasses.is_dataclass(result) and not isinstance(result, type):
        names = [field.name for field in dataclasses.fields(result)]
        parts, attributes = [getattr(result, name) for name in names], attributes - {*names}
    else:
        return f"a {kind}"
    if attributes:
        return f"a {kind} with further attributes"
    if id(result) in older and not isinstance(result, tuple):
        return f"a {kind} that is older than the call"
    return next(filter(None, [unrepeatable_part(part, start, older) for part in parts]), None)
