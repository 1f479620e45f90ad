"""Operators that read or write where a tensor of indices says. An index out of range raises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from weftgrad.frontends.torch.operators.table import (
    Type,
    UnsupportedError,
    lowers,
    scaled,
    tensor,
    to,
    wide,
    zeros,
)
from weftgrad.ir.dtype import bool_, int64, uint8
from weftgrad.ir.expr import Op
from weftgrad.ir.graph.primitives import Scatter
from weftgrad.ir.index import Size
from weftgrad.lazy.record import apply, full, positions
from weftgrad.support.settings import Context
from weftgrad.tensor import Tensor

Indices = Sequence[Tensor | None]


def _key(indices: Indices) -> tuple[Any, ...]:
    """torch takes bytes as a mask."""
    return tuple(slice(None) if x is None else x.bool() if x.dtype is uint8 else x for x in indices)


@lowers("index.Tensor")
def index(out: Type, x: Tensor, indices: Indices) -> Tensor:
    return x[_key(indices)]


@lowers("index_put.default")
def index_put(out: Type, x: Tensor, indices: Indices, new: Tensor, accumulate: bool) -> Tensor:
    result, key = x.clone(), _key(indices)
    if not accumulate:
        result[key] = new
        return result
    view, picks = result._basic_index(result._items(key))
    if any(pick.dtype is bool_ for pick in picks.values()):
        raise UnsupportedError("adding under a mask")
    flat, axis, places, shape = view._flat_index(picks)
    terms = wide(to(x.dtype, new))._fitted(shape)._value.expand(shape).reshape(places.shape)
    combiner = Op.MAX if x.dtype is bool_ else Op.ADD
    flat.assign(
        to(x.dtype, tensor(apply(Scatter, [wide(flat)._value, places, terms], axis, combiner)))
    )
    return result


# torch's own decompositions use these, for indices that they have put in range.
lowers("_unsafe_index.Tensor")(Context(CHECK=0)(index))
lowers("_unsafe_index_put.default")(Context(CHECK=0)(index_put))


@lowers("gather")
def gather(out: Type, x: Tensor, axis: int, index: Tensor, sparse_grad: bool) -> Tensor:
    return x.gather(axis, index)


@lowers("index_select")
def index_select(out: Type, x: Tensor, axis: int, index: Tensor) -> Tensor:
    return (x if x.ndim else x.reshape(1)).index_select(axis, index)


def _is_empty(x: Tensor) -> bool:
    return 0 in x._shape


@lowers("scatter")
def scatter(out: Type, x: Tensor, axis: int, index: Tensor, new: Any, reduce: Any = None) -> Tensor:
    new = new if isinstance(new, Tensor) and new.ndim else to(x.dtype, new).expand(index._shape)
    return x if _is_empty(index) else x.scatter(axis, index, new, reduce)


@lowers("scatter_reduce", "scatter_add")
def scatter_reduce(
    out: Type,
    x: Tensor,
    axis: int,
    index: Tensor,
    new: Tensor,
    reduce: str = "sum",
    include_self: bool = True,
) -> Tensor:
    return x if _is_empty(index) else x.scatter_reduce(axis, index, new, reduce, include_self)


@lowers("index_reduce")
def index_reduce(
    out: Type, x: Tensor, axis: int, index: Tensor, new: Tensor, reduce: Any, include_self: bool
) -> Tensor:
    x = x if x.ndim else x.reshape(1)
    axis, places = x._spread_index(axis, index, "index_reduce")
    new = new.reshape(places._shape)
    return (
        x.scatter(axis, places, new)
        if reduce is None
        else scatter_reduce(out, x, axis, places, new, reduce, include_self)
    )


@lowers("index_add")
def index_add(out: Type, x: Tensor, axis: int, index: Tensor, new: Tensor, alpha: Any) -> Tensor:
    return index_reduce(out, x, axis, index, scaled(new, alpha), "sum", True)


@lowers("index_copy")
def index_copy(out: Type, x: Tensor, axis: int, index: Tensor, new: Tensor) -> Tensor:
    return index_reduce(out, x, axis, index, new, None, True)


@lowers("put")
def put(out: Type, x: Tensor, index: Tensor, new: Tensor, accumulate: bool) -> Tensor:
    return index_put(out, x.flatten(), [index.flatten()], new.flatten(), accumulate)


@lowers("masked_scatter")
def masked_scatter(out: Type, x: Tensor, mask: Tensor, new: Tensor) -> Tensor:
    if mask.dtype is not bool_:
        raise UnsupportedError(f"with a mask of {mask.dtype}")
    mask, new = mask.expand(out.shape).flatten(), new.flatten()
    places = mask.where(mask.cumsum(0) - 1, -1)
    places = places._refused_if(places >= new._numel(), "masked_scatter has too few elements")
    return mask.where(new._taken(0, places), x.expand(out.shape).flatten())


@lowers("masked_scatter_backward")
def masked_scatter_backward(out: Type, g: Tensor, mask: Tensor, _: Any) -> Tensor:
    mask, result = mask.expand(g._shape).flatten(), zeros(out).flatten()
    places = mask.where(mask.cumsum(0) - 1, -1)
    return tensor(apply(Scatter, [x._value for x in (result, places, g.flatten())], 0, None))


@lowers("repeat_interleave.Tensor")
def repeat_interleave(out: Type, counts: Tensor, output_size: Size | None) -> Tensor:
    """Each position, as often as its count says. torch finds the length, unless that is given."""
    if output_size is None:
        raise UnsupportedError("without output_size")
    is_bad = (counts < 0).any() | counts.sum().ne(output_size)
    places = counts.cumsum(0).searchsorted(tensor(positions(out.shape, 0)), right=True)
    return places._refused_if(is_bad, "repeats must be 0 or more, and add up to output_size")


@lowers("histc")
def histogram(out: Type, x: Tensor, bins: Size, low: float, high: float) -> Tensor:
    if not low < high:
        raise UnsupportedError("without a range")
    x = (wide(x) if x.dtype.is_float else to(int64, x)).flatten()
    places = ((x - low) * bins).div(high - low, rounding_mode="trunc").cast(int64).minimum(bins - 1)
    places = ((x >= low) & (x <= high)).where(places, -1)
    counts = full(out.shape, 0, int64), places._value, full(places._shape, 1, int64)
    return tensor(apply(Scatter, counts, 0, Op.ADD))


@lowers("embedding")
def embedding(out: Type, weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return weight.index_select(0, indices.flatten())


@lowers("embedding_dense_backward")
def embedding_backward(
    out: Type, g: Tensor, indices: Tensor, rows: Size, padding: Size, by_frequency: bool
) -> Tensor:
    indices = indices.flatten()
    g = wide(g).reshape(indices._numel(), out.shape[1])
    if by_frequency:
        counts = zeros(Type(g.dtype, (rows,))).index_add(0, indices, g[:, 0].ones_like())
        g = g / counts.index_select(0, indices).unsqueeze(1)
    if padding != -1:
        g = indices.eq(padding).unsqueeze(1).where(0, g)
    with Context(CHECK=0):  # The forward pass has checked them.
        return zeros(Type(g.dtype, out.shape)).index_add(0, indices, g)
