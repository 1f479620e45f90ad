"""The derivative of each primitive.

A rule takes an operation's record `y` and the gradient `g` of its result, and gives one gradient
for each input, or None where there is none. It builds ordinary records, so the result can be
differentiated again. Edge cases follow torch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from weftgrad.graph.primitives import (
    Concat,
    Contiguous,
    Contract,
    Gather,
    Identity,
    Overlap,
    Reduce,
    Scatter,
    Update,
)
from weftgrad.graph.views import Expand, Pad, Permute, Reshape, Slice, Unfold
from weftgrad.ir.dtype import int64, widened
from weftgrad.ir.expr import Binary, Cast, Const, IndexValue, Op, Unary, Where
from weftgrad.ir.index import Size
from weftgrad.tensor.record import Record, apply, full, positions
from weftgrad.transforms.elementwise_gradients import (
    binary_gradient,
    unary_gradient,
    where_gradient,
)

Gradients = Sequence[Record | None]
Rule = Callable[[Any, Record, Record], Gradients]
_RULES: dict[type, Rule] = {}


def gradients_of(y: Record, g: Record) -> Gradients:
    return _RULES[type(y.op)](y.op, y, g)


def gradient(*kinds: type) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def _zeros_like(x: Record) -> Record:
    return full(x.shape, 0, x.dtype)


# ---- Elementwise ----

gradient(Unary)(unary_gradient)
gradient(Binary)(binary_gradient)
gradient(Where)(where_gradient)


@gradient(Cast, Identity, Contiguous, Reshape)
def unchanged_gradient(op: Any, y: Record, g: Record) -> Gradients:
    (x,) = y.inputs
    return [g.cast(x.dtype).reshape(x.shape)]


# ---- Views ----


@gradient(Permute)
def permute_gradient(op: Permute, y: Record, g: Record) -> Gradients:
    return [g.permute(op.inverse)]


@gradient(Expand)
def expand_gradient(op: Expand, y: Record, g: Record) -> Gradients:
    repeated = tuple(i for i, n in enumerate(op.source.shape) if n != op.shape[i])
    return [g.reduce(Op.ADD, repeated)]


@gradient(Pad)
def pad_gradient(op: Pad, y: Record, g: Record) -> Gradients:
    for axis, (before, _) in enumerate(op.widths):
        if g.shape[axis] != op.source.shape[axis]:
            g = g.slice(axis, before, op.source.shape[axis])
    return g, None


@gradient(Slice)
def slice_gradient(op: Slice, y: Record, g: Record) -> Gradients:
    x, first = y.inputs
    assert isinstance(first.op, Const | IndexValue)
    start: Size = int(first.op.value) if isinstance(first.op, Const) else first.op.index
    if abs(op.step) > 1 or op.count == 0:
        region = Record(op, (Record(x.hole), first))
        return apply(Update, (_zeros_like(x), region, g)), None
    if op.step < 0:
        g, start = g.slice(op.axis, op.count - 1, op.count, -1), start - op.count + 1
    around = start, x.shape[op.axis] - start - op.count
    return g.pad(tuple(around if i == op.axis else (0, 0) for i in range(len(x.shape)))), None


@gradient(Unfold)
def unfold_gradient(op: Unfold, y: Record, g: Record) -> Gradients:
    return [apply(Overlap, [g], op.axis, op.source.shape[op.axis], op.step, op.dilation)]


@gradient(Overlap)
def overlap_gradient(op: Overlap, y: Record, g: Record) -> Gradients:
    return [apply(Unfold, [g], op.axis, op.source.shape[-1], op.step, op.dilation)]


@gradient(Concat)
def concat_gradient(op: Concat, y: Record, g: Record) -> Gradients:
    parts: list[Record] = []
    start: Size = 0
    for x in y.inputs:
        parts.append(g.slice(op.axis, start, x.shape[op.axis]))
        start += x.shape[op.axis]
    return parts


# ---- Anchors ----


@gradient(Reduce)
def reduce_gradient(op: Reduce, y: Record, g: Record) -> Gradients:
    (x,) = y.inputs
    if op.combiner is Op.ADD:
        return [g.expand(x.shape)]
    if op.combiner is Op.MUL:
        return [g.expand(x.shape) * _product_of_the_others(x, op.axes)]
    winners = x.eq(y.expand(x.shape)) | x.ne(x)
    count = winners.cast(widened(x.dtype)).reduce(Op.ADD, op.axes).cast(x.dtype)
    return [winners.where((g / count).expand(x.shape), 0)]


def _product_of_the_others(x: Record, axes: tuple[int, ...]) -> Record:
    """y / x, except that zeros are kept out of both and multiplied back in.

    Their product is their sum where there is one, with the right derivative, and else flat.
    """
    is_zero = x.eq(0)
    nonzero, zero = is_zero.where(1, x), is_zero.where(x, 0)
    rest = nonzero.reduce(Op.MUL, axes).expand(x.shape) / nonzero
    others = is_zero.cast(int64).reduce(Op.ADD, axes).expand(x.shape) - is_zero.cast(int64)
    other_zero = zero.reduce(Op.ADD, axes).expand(x.shape) - zero
    return others.eq(0).where(rest, others.eq(1).where(rest * other_zero, 0))


@gradient(Contract)
def contract_gradient(op: Contract, y: Record, g: Record) -> Gradients:
    """The same contraction, with the result and one operand changing places."""
    left, right = y.inputs
    rest = op.sizes, op.windows
    return (
        apply(Contract, (g, right), op.labels, op.right_labels, op.left_labels, *rest),
        apply(Contract, (left, g), op.left_labels, op.labels, op.right_labels, *rest),
    )


@gradient(Gather)
def gather_gradient(op: Gather, y: Record, g: Record) -> Gradients:
    x, index = y.inputs
    wide = widened(x.dtype)  # A popular row of an embedding adds up many terms.
    total = apply(Scatter, (full(x.shape, 0, wide), index, g.cast(wide)), op.axis, Op.ADD)
    return total.cast(x.dtype), None


@gradient(Scatter)
def scatter_gradient(op: Scatter, y: Record, g: Record) -> Gradients:
    old, index, new = y.inputs
    picked = apply(Gather, (g, index), op.axis)
    if op.combiner is Op.ADD:
        return g, None, picked
    # Of the values written to one place, only the last is in the result.
    turn = positions(new.shape, op.axis)
    last = apply(Scatter, (full(old.shape, -1, int64), index, turn), op.axis, None)
    stays = apply(Gather, (last, index), op.axis).eq(turn)
    return (last < 0).where(g, 0), None, stays.where(picked, 0)


@gradient(Update)
def update_gradient(op: Update, y: Record, g: Record) -> Gradients:
    _, region, new = y.inputs
    views = [region]
    while views[-1].inputs:
        views.append(views[-1].inputs[0])
    seen = g
    for view in reversed(views[:-1]):
        seen = Record(view.op, (seen, *view.inputs[1:]))
    return apply(Update, (g, region, _zeros_like(new))), None, seen
