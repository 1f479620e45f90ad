"""Gathers and scatters, and the operators that find indices."""

from __future__ import annotations

import math

import numpy as np

from weftgrad.errors import ShapeError
from weftgrad.frontends.onnx.operators.table import (
    Evaluation,
    along,
    axis_of,
    choose,
    counting,
    one_of,
    operator,
    take,
    true_positions,
)
from weftgrad.frontends.onnx.values import Value
from weftgrad.ir.dtype import int64
from weftgrad.support.settings import Context
from weftgrad.tensor import Tensor

_BAD_LENGTH = "the length {index} is out of bounds: it must be below {size}"
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_start(index: Tensor, length: int) -> Tensor:
    return (index < 0).where(index + length, index)


def _position(index: Tensor, length: int) -> Tensor:
    """Checked first, so that an error names the index as the model has it."""
    return _from_start(index._checked(length, wraps=True), length)


def _scatter(x: Tensor, axis: int, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    with Context(CHECK=0):  # `_position` has checked them.
        if reduction == "none":
            return x.scatter(axis, places, updates)
        return x.scatter_reduce(axis, places, updates, choose("reduction", reduction, _REDUCTIONS))


@operator("Gather")
def gather(x: Tensor, indices: Value, *, run: Evaluation, axis: int = 0) -> Tensor:
    length = x.shape[axis_of(axis, x.ndim)]
    if isinstance(indices, np.ndarray):
        for index in indices.ravel().tolist():
            if not -length <= index < length:
                raise ShapeError(f"index {index} is out of bounds for an axis of size {length}")
        if indices.ndim == 0:
            return take(x, axis, indices.item())
    return take(x, axis, run.tensor(indices))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    places = _position(indices, x.shape[axis])
    with Context(CHECK=0):
        return x.gather(axis, places)


def _flat_positions(indices: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """The last axis has coordinates. Any that is out of range gives -1, which is no element."""
    if not 0 < indices.shape[-1] == len(sizes):
        raise ShapeError(f"indices of shape {indices.shape} do not fit axes of {sizes}")
    flat = Tensor.zeros(indices.shape[:-1], dtype=int64)
    for i, length in enumerate(sizes):
        index = _position(indices[..., i], length)
        flat = ((flat >= 0) & (index >= 0) & (index < length)).where(flat * length + index, -1)
    return flat


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    split = batch_dims + indices.shape[-1]
    batch, sizes, item = x.shape[:batch_dims], x.shape[batch_dims:split], x.shape[split:]
    rows = x.reshape(math.prod(batch), math.prod(sizes), math.prod(item))
    count = math.prod(indices.shape[batch_dims:-1])
    places = _flat_positions(indices, sizes).reshape(rows.shape[0], count, 1)
    picked = rows._taken(1, places.expand(rows.shape[0], count, rows.shape[2]))
    return picked.reshape((*indices.shape[:-1], *item))


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scatter(x, axis, _position(indices, x.shape[axis]), updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    sizes, item = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    if updates.shape != (*indices.shape[:-1], *item):
        raise ShapeError(f"updates {updates.shape} do not fit {x.shape} at {indices.shape}")
    shape = math.prod(indices.shape[:-1]), math.prod(item)
    places = _flat_positions(indices, sizes).reshape(shape[0], 1).expand(shape)
    rows = x.reshape(math.prod(sizes), shape[1])
    return _scatter(rows, 0, places, updates.reshape(shape), reduction).reshape(x.shape)


@operator("TensorScatter")
def update_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    one_of("mode", mode, "linear", "circular")
    places = counting(update.shape[axis], axis, cache.ndim)
    places = places if starts is None else places + along(starts, 0, cache.ndim)
    places = places % cache.shape[axis] if mode == "circular" else places
    return cache.scatter(axis, places.expand(update.shape), update)


@operator("OneHot")
def one_hot(indices: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    classes = _from_start(indices.cast(int64), math.trunc(depth)).unsqueeze(axis)
    return classes.eq(counting(math.trunc(depth), axis, classes.ndim)).where(values[1], values[0])


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    time, ends = (
        counting(x.shape[time_axis], time_axis, x.ndim),
        along(lengths._checked(x.shape[time_axis] + 1, message=_BAD_LENGTH), batch_axis, x.ndim),
    )
    return x._taken(time_axis, (time < ends).where(ends - 1 - time, time).expand(x.shape))


@operator("TopK")
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    values, places = x.topk(k, axis, bool(largest))
    return values, places.cast(int64)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, run: Evaluation, axis: int | None = None) -> Tensor:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    return take(x, axis, true_positions(condition, run))


@operator("NonZero")
def non_zero(x: Tensor, *, run: Evaluation) -> Tensor:
    flat = true_positions(x.ne(0).flatten(), run)
    if not x.ndim or not flat.numel():
        return Tensor.zeros(x.ndim, flat.numel(), dtype=int64)
    rows: list[Tensor] = [flat // math.prod(x.shape[i + 1 :]) % n for i, n in enumerate(x.shape)]
    return Tensor.stack(*rows)


@operator("Unique")
def unique(
    x: Tensor, *, run: Evaluation, axis: int | None = None, sorted: int = 1
) -> tuple[Tensor, ...]:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    if not (count := x.shape[axis]):
        return x, *[counting(0)] * 3
    order, is_new = x._runs(axis_of(axis, x.ndim))
    order = order.cast(int64)
    starts = true_positions(is_new, run)
    firsts, counts = order[starts], starts[1:].pad((0, 1), value=count) - starts
    groups = order.scatter(0, order, is_new.cast(int64).cumsum(0) - 1)
    if not sorted:
        by_place = firsts.argsort()
        firsts, counts, groups = firsts[by_place], counts[by_place], by_place.argsort()[groups]
    return take(x, axis, firsts), firsts, groups.cast(int64), counts
