"""Operators that only move elements: views, copies, padding and joining."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from weftgrad.frontends.torch.operators.table import (
    Type,
    UnsupportedError,
    lowers,
    tensor,
    to,
    vjp,
    zeros,
)
from weftgrad.frontends.torch.tensors import dense_order, span, viewed
from weftgrad.ir.dtype import int64
from weftgrad.ir.graph.primitives import Iota
from weftgrad.ir.index import Shape, Size, maximum, minimum, prod
from weftgrad.lazy.record import Record
from weftgrad.lazy.sizes import at_least
from weftgrad.tensor import Tensor
from weftgrad.tensor.arguments import to_axis

Stored = tuple[Tensor, Shape, Shape, Size]  # A storage, and a tensor's shape, strides and offset.


@lowers(
    *("alias", "clone", "detach", "lift_fresh", "lift_fresh_copy", "_to_copy", "expand"),
    *("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"),
    *("prims.convert_element_type", "prims.view_of", "prims.clone", "prims.squeeze"),
    *("prims.collapse_view", "prims.split_dim"),
)
def same_elements(out: Type, x: Tensor, *_: Any, **__: Any) -> Tensor:
    """The result's Type says all that these do."""
    return x


@lowers("copy", "copy_.default", "fill.Tensor", "fill.Scalar")
def copy(out: Type, old: Tensor, new: Any) -> Tensor:
    return to(out.dtype, new).expand(out.shape)


@lowers("view.dtype")
def bitcast(out: Type, x: Tensor) -> Tensor:
    return x.bitcast(out.dtype)


@lowers("prims.broadcast_in_dim")
def broadcast_in_dim(out: Type, x: Tensor, _: Any, axes: Sequence[int]) -> Tensor:
    sizes = dict(zip(axes, x._shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(out.shape))])


@lowers("permute", "prims.transpose")
def permute(out: Type, x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute(order)


@lowers("t", "transpose.int")
def transpose(out: Type, x: Tensor, a: int = 0, b: int = -1) -> Tensor:
    return x.transpose(a, b)


@lowers("flip", "prims.rev")
def flip(out: Type, x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.flip(axes) if axes and x.ndim else x


@lowers("diagonal")
def diagonal(out: Type, x: Tensor, offset: int, a: int, b: int) -> Tensor:
    return x.diagonal(offset, a, b)


@lowers("unfold")
def unfold(out: Type, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    return x.unfold(axis, size, step)


@lowers("unfold_backward")
def unfold_backward(out: Type, g: Tensor, _: Any, axis: int, size: int, step: int) -> Any:
    return vjp(lambda x: x.unfold(axis, size, step), [zeros(out)], g)[0]


@lowers("repeat")
def repeat(out: Type, x: Tensor, counts: Shape) -> Tensor:
    return x.repeat(counts)


@lowers("roll")
def roll(out: Type, x: Tensor, shifts: Any, axes: Any) -> Tensor:
    return x.roll(shifts, axes) if axes else x.roll(shifts[0])


# ---- Slices ----


def _first(start: Size | None, length: Size) -> Size:
    """Where a slice starts, by Python's rules."""
    if start is None:
        return 0
    return minimum(start, length) if at_least(start, 0) else maximum(start + length, 0)


def _sliced(x: Tensor, axis: int, start: Size | None, step: Size, like: Shape) -> Tensor:
    axis = to_axis(axis, x._shape)
    if not isinstance(step, int):
        raise UnsupportedError("with a symbolic step")
    return x._slice(axis, _first(start, x._shape[axis]), like[axis], step)


@lowers("slice.Tensor")
def slice_(out: Type, x: Tensor, axis: int, start: Size | None, _: Any, step: Size) -> Tensor:
    return _sliced(x, axis, start, step, out.shape)


@lowers("select.int")
def select(out: Type, x: Tensor, axis: int, index: Size) -> Tensor:
    return x[(*[slice(None)] * to_axis(axis, x._shape), index)]


@lowers("split.Tensor", "unsafe_split.Tensor", "split_with_sizes", "unsafe_split_with_sizes")
def split(outs: list[Type], x: Tensor, _: Any, axis: int) -> list[Tensor]:
    axis = to_axis(axis, x._shape)
    counts = [out.shape[axis] for out in outs]
    starts = itertools.accumulate(counts, initial=0)
    return [x._slice(axis, start, count) for start, count in zip(starts, counts, strict=False)]


@lowers("unbind.int")
def unbind(outs: list[Type], x: Tensor, axis: int) -> list[Tensor]:
    return [select(out, x, axis, i) for i, out in enumerate(outs)]


@lowers("slice_scatter")
def slice_scatter(
    out: Type, x: Tensor, new: Tensor, axis: int, start: Size | None, _: Any, step: Size
) -> Tensor:
    _sliced(result := x.clone(), axis, start, step, new._shape).assign(to(out.dtype, new))
    return result


@lowers("select_scatter")
def select_scatter(out: Type, x: Tensor, new: Tensor, axis: int, index: Size) -> Tensor:
    select(out, result := x.clone(), axis, index).assign(to(out.dtype, new))
    return result


@lowers("diagonal_scatter")
def diagonal_scatter(out: Type, x: Tensor, new: Tensor, *where: int) -> Tensor:
    (result := x.clone()).diagonal(*where).assign(to(out.dtype, new))
    return result


@lowers("diagonal_backward")
def diagonal_backward(out: Type, g: Tensor, _: Any, *where: int) -> Tensor:
    return diagonal_scatter(out, zeros(out), g, *where)


@lowers("slice_backward")
def slice_backward(
    out: Type, g: Tensor, _: Any, axis: int, start: Size, __: Any, step: Size
) -> Any:
    return vjp(lambda x: _sliced(x, axis, start, step, g._shape), [zeros(out)], g)[0]


@lowers("select_backward")
def select_backward(out: Type, g: Tensor, _: Any, axis: int, index: Size) -> Any:
    return vjp(lambda x: select(out, x, axis, index), [zeros(out)], g)[0]


# ---- Strides ----


def _strided(storage: Tensor, shape: Shape, strides: Shape, offset: Size) -> Tensor:
    count = span(shape := tuple(shape), strides := tuple(strides))
    if not at_least(storage._numel(), offset + count):
        raise UnsupportedError("beyond the elements that the graph has computed")
    return tensor(viewed(storage._slice(0, offset, count)._value, shape, strides))


@lowers("as_strided")
def as_strided(out: Type, x: Stored, shape: Shape, strides: Shape, offset: Size | None) -> Tensor:
    return _strided(x[0], shape, strides, x[3] if offset is None else offset)


@lowers("as_strided_scatter")
def as_strided_scatter(
    out: Type, x: Stored, new: Tensor, shape: Shape, strides: Shape, offset: Size | None
) -> Tensor:
    storage, offset, new = x[0].clone(), x[3] if offset is None else offset, to(out.dtype, new)
    if (order := dense_order(tuple(shape), tuple(strides))) is not None:
        storage[offset : offset + prod(shape)] = new.permute(order).flatten()
    else:
        numbers = tensor(Record(Iota(storage._numel(), int64)))
        storage[_strided(numbers, shape, strides, offset)] = new
    return _strided(storage, *x[1:])


# ---- Joining and padding ----


@lowers("cat", "prims.cat")
def cat(out: Type, parts: Sequence[Tensor], axis: int) -> Tensor:
    first, *rest = (to(out.dtype, x) for x in parts if 0 not in x._shape)
    return first.cat(*rest, dim=axis)


@lowers("stack")
def stack(out: Type, parts: Sequence[Tensor], axis: int) -> Tensor:
    first, *rest = (to(out.dtype, x) for x in parts)
    return first.stack(*rest, dim=axis)


@lowers("constant_pad_nd")
def constant_pad(out: Type, x: Tensor, widths: Shape, value: Any) -> Tensor:
    return x.pad(widths, value=out.dtype.convert(value)) if widths else x


def _register_padding(name: str, mode: str) -> None:
    @lowers(*(f"{name}_pad{rank}d" for rank in (1, 2, 3)))
    def forward(out: Type, x: Tensor, widths: Shape) -> Tensor:
        return x.pad(widths, mode)

    @lowers(*(f"{name}_pad{rank}d_backward" for rank in (1, 2, 3)))
    def backward(out: Type, g: Tensor, _: Tensor, widths: Shape) -> Any:
        return vjp(lambda x: x.pad(widths, mode), [zeros(out)], g)[0]


_register_padding("reflection", "reflect")
_register_padding("replication", "replicate")


@lowers("tril")
def tril(out: Type, x: Tensor, diagonal: Size) -> Tensor:
    return x.tril(diagonal)


@lowers("triu")
def triu(out: Type, x: Tensor, diagonal: Size) -> Tensor:
    return x.triu(diagonal)
