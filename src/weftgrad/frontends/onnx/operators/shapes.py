"""Operators that read shapes, make tensors from them, or only move elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from weftgrad.errors import ShapeError
from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.table import (
    Dense,
    Evaluation,
    axis_of,
    choose,
    counting,
    one_of,
    operator,
    take,
)
from weftgrad.frontends.onnx.values import Array, Value, dense, dtype_of, from_code, host_array
from weftgrad.ir.dtype import widened
from weftgrad.tensor import Tensor
from weftgrad.tensor.arguments import broadcast, to_shape

HUGE_STEP = 1 << 24


@operator("Identity")
def identity(x: Value = None) -> Value:
    return x


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Array:
    return host_array(dense(x).shape[start:end])


@operator("Size")
def size_of(x: Value) -> Array:
    return host_array([math.prod(dense(x).shape)]).reshape(())


@operator("ConstantOfShape")
def constant_of_shape(shape: Sequence[int], *, run: Evaluation, value: Value = None) -> Tensor:
    fill = run.tensor(np.zeros((), np.float32) if value is None else value)
    return fill.reshape([1] * len(shape)).expand(_sizes(shape))


@operator("Range")
def range_(
    start: Value, limit: float, delta: float, *, run: Evaluation, stash_type: int = 1
) -> Tensor:
    dtype, first = dtype_of(start), run.read(start).item()
    if delta == 0:
        raise ShapeError("its step is 0")
    if all(x == math.floor(x) for x in (first, limit, delta)):  # So that it can stay symbolic.
        count = -((math.floor(first) - math.floor(limit)) // math.floor(delta))
    else:
        count = math.ceil((limit - first) / delta)
    numbers: Tensor = counting(max(count, 0)).cast(widened(dtype)) * delta + first
    return numbers.cast(dtype)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = x.shape
    ones = counting(columns).eq(counting(rows, 0, 2) + k)
    return ones.cast(from_code(dtype) if dtype else x.dtype)


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    """To Tensor's methods, a negative size would mean something."""
    if any(n < 0 for n in shape):
        raise ShapeError(f"the shape {list(shape)} has a negative size")
    return tuple(shape)


@operator("Reshape")
def reshape(x: Dense, shape: Sequence[int], *, allowzero: int = 0) -> Dense:
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(shape)])


@operator("Flatten")
def flatten(x: Dense, *, axis: int = 1) -> Dense:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Dense, axes: Sequence[int] | None = None) -> Dense:
    dropped = {axis_of(axis, x.ndim) for axis in axes or ()}
    dropped = dropped or {i for i, n in enumerate(x.shape) if n == 1}
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ShapeError(f"cannot squeeze the axes {axes} of shape {x.shape}")
    return x.reshape([n for i, n in enumerate(x.shape) if i not in dropped])


@operator("Unsqueeze")
def unsqueeze(x: Dense, axes: Sequence[int]) -> Dense:
    shape = list(x.shape)
    for axis in sorted(axis_of(axis, x.ndim + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return x.reshape(shape)


@operator("Transpose")
def transpose(x: Dense, *, perm: Sequence[int] | None = None) -> Dense:
    order = list(reversed(range(x.ndim)) if perm is None else perm)
    return x.permute(order) if isinstance(x, Tensor) else x.transpose(order)


@operator("Expand")
def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.expand(broadcast(x._shape, to_shape([_sizes(shape)])))


@operator("Tile")
def tile(x: Tensor, repeats: Sequence[int], axis: int | None = None) -> Tensor:
    if axis is not None:  # Opset 1 repeats along one axis.
        repeats = [int(repeats[0]) if i == int(axis) % x.ndim else 1 for i in range(x.ndim)]
    if len(repeats) != x.ndim:
        raise ShapeError(f"cannot tile shape {x.shape} by {repeats}")
    return x.repeat(repeats)


@operator("Concat")
def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    return Tensor.cat(*parts, dim=axis)


@operator("Slice")
def slice_(
    x: Dense,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Dense:
    key = [slice(None)] * x.ndim
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.shape[axis_of(axis, x.ndim)]
        # Going backwards from before the first element, Python takes nothing and ONNX takes that.
        start = max(start, -length) if start < 0 else start
        if abs(step) > HUGE_STEP:  # It would overflow the kernel's index arithmetic.
            step = min(abs(step), max(length, 1)) * (1 if step > 0 else -1)
        key[axis] = slice(start, end, step)
    return x[tuple(key)] if key else x


def pieces(x: Dense, sizes: Sequence[int], axis: int) -> list[Dense]:
    if sum(_sizes(sizes)) != x.shape[axis_of(axis, x.ndim)]:
        raise ShapeError(f"cannot split axis {axis} of shape {x.shape} into {list(sizes)}")
    ends = itertools.accumulate(sizes)
    return [slice_(x, [end - n], [end], [axis]) for n, end in zip(sizes, ends, strict=True)]


@operator("Split")
def split(
    x: Dense, split: Sequence[int] = (), *, node: OnnxNode, axis: int = 0, num_outputs: int = 0
) -> tuple[Dense, ...]:
    if not split:
        length, count = x.shape[axis_of(axis, x.ndim)], len(node.outputs)
        size = -(-length // count)
        if num_outputs not in (0, count) or (length % count and not num_outputs):
            raise ShapeError(f"cannot split {length} elements among {count} outputs")
        split = [max(min(size, length - i * size), 0) for i in range(count)]
    return tuple(pieces(x, [math.floor(n) for n in split], axis))


@operator("Pad")
def pad(
    x: Tensor,
    pads: Sequence[int] = (),
    value: Value | float = 0,
    axes: Sequence[int] | None = None,
    *,
    mode: str = "constant",
    paddings: Sequence[int] = (),
) -> Tensor:
    one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    pads, axes = pads or paddings, range(x.ndim) if axes is None else axes
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis_of(axis, x.ndim)] = before, after
    if not x.ndim:
        return x
    if mode != "constant":
        for axis, (before, after) in enumerate(widths):
            x = take(x, axis, slice(max(-before, 0), x.shape[axis] + min(after, 0)))
            if before > 0 or after > 0:
                x = take(x, axis, _extended(x.shape[axis], max(before, 0), max(after, 0), mode))
        return x
    if isinstance(value, Tensor):
        inside = x.full_like(True, dtype="bool").pad(widths, value=False)
        return inside.where(x.pad(widths), value.reshape(()))
    return x.pad(widths, value=fill.item() if (fill := np.asarray(value)).size else 0)


def _extended(length: int, before: int, after: int, mode: str) -> Tensor:
    """Which element each place of a padded axis repeats."""
    if not length:
        raise ShapeError(f"cannot pad an empty axis in the mode {mode}")
    places = counting(before + length + after) - before
    if mode == "reflect" and length > 1:
        return -(places % (2 * length - 2) - (length - 1)).abs() + (length - 1)
    return places % length if mode == "wrap" else places.clip(0, length - 1)


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | int = 0, *, upper: int = 1) -> Tensor:
    diagonal = counting(x.shape[-1]) - counting(x.shape[-2], 0, 2)
    return (diagonal >= k if upper else diagonal <= k).where(x, x.zeros_like())


_DEPTH_ORDERS = {"DCR": "(y x c)", "CRD": "(c y x)"}


@operator("DepthToSpace", "SpaceToDepth")
def move_blocks(x: Tensor, *, node: OnnxNode, blocksize: int, mode: str = "DCR") -> Tensor:
    sides = [f"n {choose('mode', mode, _DEPTH_ORDERS)} h w", "n c (h y) (w x)"]
    formula = " -> ".join(sides if node.operator == "DepthToSpace" else sides[::-1])
    return x.rearrange(formula, y=blocksize, x=blocksize)
