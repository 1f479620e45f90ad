"""Sharding rules: the ways to split each primitive so that no device needs another's data.

Gradients need no rules of their own: they are made of the same primitives.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from weftgrad.ir.dtype import bool_, int64
from weftgrad.ir.expr import Binary, Elementwise, Expr, IndexValue, Op
from weftgrad.ir.graph.attention import Attention
from weftgrad.ir.graph.complex import Fourier, Reinterpret
from weftgrad.ir.graph.primitives import (
    Argsort,
    Concat,
    Contiguous,
    Contract,
    Empty,
    Gather,
    Iota,
    Marker,
    Overlap,
    Placeholder,
    Recurrence,
    Reduce,
    Scan,
    Scatter,
    Update,
)
from weftgrad.ir.graph.results import MultiResult, Result
from weftgrad.ir.graph.views import (
    After,
    Expand,
    Pad,
    Permute,
    Reshape,
    Slice,
    Unfold,
    View,
    with_axis,
)
from weftgrad.ir.index import Shape, Size, Var, prod

# How a tensor lies on the devices. An int: split along that axis. None: whole on each. An Op:
# partial, so that the tensor is that combination of what the devices hold.
Sharding = int | Op | None


class Split(NamedTuple):
    """If the operands are sharded like this, the result is sharded like that."""

    inputs: tuple[Sharding, ...]  # For each of `operands`.
    result: Sharding


def _region(update: Update) -> list[View]:
    """The views that say where it writes, from the whole tensor inwards."""
    views, view = [], update.region
    while isinstance(view, View):
        views.append(view)
        view = view.source
    return views[::-1]


def operands(node: Expr) -> tuple[Expr, ...]:
    """The inputs that a device needs its part of."""
    match node:
        case Update(old, _, new):
            return old, new, *(scalar for view in _region(node) for scalar in view.inputs[1:])
        case Marker():
            return (node.source,)
    return node.inputs


def splits(node: Expr, count: int) -> Iterator[Split]:
    """Those over `count` devices. Any primitive can also be done whole on each."""
    inputs, axes = operands(node), range(len(node.shape))

    def along(*chosen: int | None, result: Sharding) -> Split:
        return Split(chosen + (None,) * (len(inputs) - len(chosen)), result)

    def alike(excluded: int | None = None) -> Iterator[Split]:
        for a in axes:
            if a != excluded:
                yield Split(tuple(a if x.shape else None for x in inputs), a)

    match node:
        case Elementwise() | Marker() | Iota() | Empty():
            yield from alike()
        case Slice() | Scan() | Recurrence() | Argsort() | Fourier() | Concat() | Overlap():
            yield from alike(node.axis)
        case Unfold(source, axis):
            yield from (along(a, result=a) for a in range(len(source.shape)) if a != axis)
        case Reinterpret(source):
            yield from (
                along(a, result=a) for a in axes if a < len(source.shape) - node.dtype.is_complex
            )
        case After():
            yield from (along(a, result=a) for a in axes)
        case Pad(_, _, widths):
            yield from (along(a, result=a) for a in axes if widths[a] == (0, 0))
        case Permute(_, order):
            yield from (along(order[a], result=a) for a in axes)
        case Expand(source, shape):
            yield from (along(a if source.shape[a] == shape[a] else None, result=a) for a in axes)
        case Reshape(source, shape) if 0 not in shape:
            # A part stays one run of elements if both axes have as many elements outside them.
            starts = _axes_by_outer_size(shape, count)
            for outer, a in _axes_by_outer_size(source.shape, count).items():
                if outer in starts:
                    yield along(a, result=starts[outer])
        case Reduce(_, combiner, folded):
            yield from (along(a, result=combiner if a in folded else a) for a in axes)
        case Contract():
            tied = {label for w in node.windows for label in (w.image, w.position, w.tap)}
            for label in sorted({*node.left_labels, *node.right_labels} - tied):
                left, right, kept = (
                    labels.index(label) if label in labels else None
                    for labels in (node.left_labels, node.right_labels, node.labels)
                )
                yield along(left, right, result=Op.ADD if kept is None else kept)
        case Attention():
            for a in range(len(node.extents[0])):  # A tuple's split is that of all its results.
                yield Split(tuple(a if x.shape else None for x in inputs), a)
        case Result(operation):
            yield from (Split((s.result,), s.result) for s in splits(operation, count))
        case Gather(_, _, axis):
            yield from alike(axis)
            yield along(None, axis, result=axis)
            if node.dtype is not bool_:  # Each looks in its own rows, and reads 0 for the rest.
                yield along(axis, None, result=Op.ADD)
        case Scatter(_, _, _, axis, combiner):
            yield from alike(axis)
            yield along(axis, None, None, result=axis)  # Each writes what falls in its own rows.
            if combiner is Op.ADD:
                yield along(None, axis, axis, result=Op.ADD)
        case Update():
            for a in axes:
                if (seen := _seen_axes(node, a, count)) is not None:
                    yield along(a, seen[-1], result=a)


def partial_split(node: Expr, given: Sequence[Sharding]) -> Split | None:
    """If it can wait: combining before it or after it gives the same, and nothing grows."""
    if isinstance(node, Reshape | Permute | Marker) and isinstance(given[0], Op):
        return Split(tuple(given), given[0])
    is_sum = isinstance(node, Binary) and node.op is Op.ADD and node.a.shape == node.b.shape
    return Split(tuple(given), Op.ADD) if is_sum and tuple(given) == (Op.ADD, Op.ADD) else None


def _axes_by_outer_size(shape: Shape, count: int) -> dict[Size, int]:
    return {prod(shape[:a]): a for a, size in enumerate(shape) if size % count == 0}


def _seen_axes(update: Update, axis: int, count: int) -> list[int] | None:
    """What an axis of the whole tensor becomes in each view of the region, if it stays whole."""
    seen = [axis]
    for view in _region(update):
        found = next((s.result for s in splits(view, count) if s.inputs[0] == seen[-1]), None)
        if not isinstance(found, int):
            return None
        seen.append(found)
    return seen


def part_shape(shape: Shape, sharding: Sharding, count: int) -> Shape:
    return (
        with_axis(shape, sharding, shape[sharding] // count) if isinstance(sharding, int) else shape
    )


def localize(node: Expr, split: Split, inputs: Sequence[Expr], count: int, shard: Var) -> Expr:
    """One device's share of `node`, given its share of each operand. It is number `shard`."""
    if isinstance(node, MultiResult):
        return node.with_inputs(inputs)
    shape = part_shape(node.shape, split.result, count)
    match node:
        case Reshape() | Expand():
            return type(node)(inputs[0], shape)
        case Empty(dtype):
            return Empty(dtype, shape)
        case Iota(_, dtype) if split.result == 0:
            return (Iota(shape[0]) + IndexValue.make(shard * shape[0], int64)).cast(dtype)
        case Contract():
            sizes = dict(enumerate(node.sizes))
            for x, labels in zip(inputs, (node.left_labels, node.right_labels), strict=True):
                sizes.update(zip(labels, x.shape, strict=True))
            return node.replace(left=inputs[0], right=inputs[1], sizes=tuple(sizes.values()))
        case Gather(_, _, axis) | Scatter(_, _, _, axis) if split.inputs[0] == axis:
            first = IndexValue.make(shard * inputs[0].shape[axis], int64)
            return node.with_inputs([inputs[0], inputs[1].cast(int64) - first, *inputs[2:]])
        case Scatter() if split.result is Op.ADD:  # The old values must count only once.
            is_first = IndexValue.make(shard, int64) < 1
            return node.with_inputs([is_first.where(inputs[0], 0), *inputs[1:]])
        case Update():
            return _localize_update(node, split, inputs, count)
        case Marker() if not isinstance(node, Contiguous):
            return inputs[0]
    return node.with_inputs(inputs)


def _localize_update(node: Update, split: Split, inputs: Sequence[Expr], count: int) -> Expr:
    (old, new, *rest), views = inputs, _region(node)
    seen = _seen_axes(node, split.result, count) if isinstance(split.result, int) else None
    scalars = iter(rest)
    region: Expr = Placeholder(old.dtype, old.shape)
    for i, view in enumerate(views, 1):
        if isinstance(view, Reshape | Expand):
            region = type(view)(region, part_shape(view.shape, seen[i] if seen else None, count))
        else:
            region = view.with_inputs([region, *(next(scalars) for _ in view.inputs[1:])])
    return Update(old, region, new)
