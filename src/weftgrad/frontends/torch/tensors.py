"""torch's dtypes, devices and strides, in our terms."""

from __future__ import annotations

from typing import Any

import torch

from weftgrad.ir import dtype as types
from weftgrad.ir.graph.views import Strided
from weftgrad.ir.index import Shape, Size, add, prod
from weftgrad.lazy.record import Record, apply
from weftgrad.lazy.sizes import at_least, equal, value_of

_RENAMED = {"fp8e4m3": "float8_e4m3fn", "fp8e4m3fnuz": "float8_e4m3fnuz"}
_RENAMED |= {"fp8e5m2": "float8_e5m2", "fp8e5m2fnuz": "float8_e5m2fnuz"}
DTYPES = {getattr(torch, _RENAMED.get(name, name)): x for name, x in types.OF_TENSORS.items()}


def device_name(device: Any) -> str | None:
    if device.type == "cuda" and not torch.version.hip:
        return f"CUDA:{device.index}" if device.index else "CUDA"
    return "CPU" if device.type == "cpu" else None


def tensors_in(value: Any) -> list[Any]:
    """A node's value is a tensor, a sequence with some among it, or something else."""
    items = value if isinstance(value, list | tuple) else [value]
    return [x for x in items if isinstance(x, torch.Tensor)]


def dense_order(shape: Shape, strides: Shape) -> tuple[int, ...] | None:
    """The axes from the outermost in, unless the elements leave gaps or overlap."""
    long = [axis for axis, size in enumerate(shape) if size != 1]
    # An axis whose size is 1 in this call alone has the stride of the next one out.
    inward = sorted(long, key=lambda i: (-value_of(strides[i]), value_of(shape[i]) == 1))
    if 0 in shape:
        return tuple(range(len(shape)))
    stride: Size = 1
    for axis in reversed(inward):
        if not equal(strides[axis], stride):
            return None
        stride *= shape[axis]
    remaining = iter(inward)
    return tuple(next(remaining) if axis in long else axis for axis in range(len(shape)))


def span(shape: Shape, strides: Shape) -> Size:
    """How many elements there are from the first to the last, gaps included."""
    if not at_least(prod(shape), 1):
        return 0
    return 1 + add(*((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))


def without_repeats(shape: Shape, strides: Shape) -> Shape:
    return tuple(1 if by == 0 and n != 0 else n for n, by in zip(shape, strides, strict=True))


def memory_shape(shape: Shape, strides: Shape) -> Shape:
    """That of the row-major tensor which `viewed` takes."""
    own = without_repeats(shape, strides)
    order = dense_order(own, strides)
    return (span(own, strides),) if order is None else tuple(own[axis] for axis in order)


def viewed(memory: Record, shape: Shape, strides: Shape) -> Record:
    """Memory as torch sees it. A permutation and a broadcast stay visible to the compiler."""
    own = without_repeats(shape, strides)
    if (order := dense_order(own, strides)) is None:
        return apply(Strided, [memory], own, strides).expand(shape)
    dense = memory.reshape(tuple(own[axis] for axis in order))
    return permuted(dense, tuple(map(order.index, range(len(order))))).expand(shape)


def permuted(x: Record, order: tuple[int, ...]) -> Record:
    return x if order == tuple(sorted(order)) else x.permute(order)
