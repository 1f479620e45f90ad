"""The vector-Jacobian product (VJP) of each primitive.

A rule takes an operation's record `y` and the gradient `g` of its result, and gives one gradient
for each input, or None where there is none. It builds ordinary records, so the result can be
differentiated again. Edge cases follow torch.

As in torch, the gradient of z = x + iy is that of x plus i times that of y. So complex arithmetic
multiplies by the conjugate of its derivative, and can use the real rules between two conjugations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from weftgrad.ir.dtype import bool_, int64, widened
from weftgrad.ir.expr import Binary, Cast, Op, Unary, Where
from weftgrad.ir.graph.attention import AttentionForward
from weftgrad.ir.graph.complex import Complex, Component, Fourier, Reinterpret
from weftgrad.ir.graph.exchanges import ProcessCollective
from weftgrad.ir.graph.primitives import (
    Concat,
    Contiguous,
    Contract,
    Gather,
    GroupedProduct,
    Identity,
    Overlap,
    Recurrence,
    Reduce,
    Scan,
    Scatter,
    Transfer,
    Update,
)
from weftgrad.ir.graph.views import After, Expand, Pad, Permute, Reshape, Slice, Unfold
from weftgrad.ir.index import Size
from weftgrad.lazy.attention import attend, weights_and_score_gradient
from weftgrad.lazy.autograd.elementwise import (
    binary_gradient,
    unary_gradient,
    where_gradient,
)
from weftgrad.lazy.collectives import across_processes
from weftgrad.lazy.record import Record, apply, full, positions
from weftgrad.lazy.transfers import known_axis

Gradients = Sequence[Record | None]
Rule = Callable[[Any, Record, Record], Gradients]
_RULES: dict[type, Rule] = {}
_ARITHMETIC = Unary, Binary, Contract, Reduce


def gradients_of(y: Record, g: Record) -> Gradients:
    rule = _RULES[type(y.op)]
    if y.dtype.is_complex and isinstance(y.op, _ARITHMETIC):
        return [part and part.conj() for part in rule(y.op, y, g.conj())]
    return rule(y.op, y, g)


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


@gradient(Complex)
def complex_gradient(op: Complex, y: Record, g: Record) -> Gradients:
    return g.real, g.imag


@gradient(Component)
def component_gradient(op: Component, y: Record, g: Record) -> Gradients:
    return [g.like(0).with_imag(g) if op.number else g.with_imag(0)]


@gradient(Reinterpret)
def reinterpret_gradient(op: Reinterpret, y: Record, g: Record) -> Gradients:
    return [apply(Reinterpret, [g])]


# ---- Views ----


@gradient(After)
def after_gradient(op: After, y: Record, g: Record) -> Gradients:
    return g, None


@gradient(Transfer)
def transfer_gradient(op: Transfer, y: Record, g: Record) -> Gradients:
    if op.origin == op.destination:
        return [g]
    return [apply(Transfer, [g], op.destination, op.origin, known_axis(y.inputs[0], op.origin))]


@gradient(ProcessCollective)
def process_collective_gradient(op: ProcessCollective, y: Record, g: Record) -> Gradients:
    """Of a sum: every process's value reaches every process's loss. A broadcast is detached."""
    return [across_processes(g, None, op.device), *(None for _ in op.earlier)]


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
    start = first.size
    if abs(op.step) > 1 or op.count == 0:
        region = Record(op, (Record(x.placeholder), first))
        return apply(Update, (_zeros_like(x), region, g)), None
    if op.step < 0:
        g, start = g.flip(op.axis), start - op.count + 1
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
        is_zero = x.eq(0)
        parts = (is_zero.where(1, x), is_zero.where(x, 0), is_zero.cast(int64))
        combiners = zip(parts, (Op.MUL, Op.ADD, Op.ADD), strict=True)
        totals = [part.reduce(combiner, op.axes).expand(x.shape) for part, combiner in combiners]
        return [g.expand(x.shape) * _without_own_factor(totals, x)]
    winners = x.eq(y.expand(x.shape)) | x.ne(x)
    count = winners.cast(widened(x.dtype)).reduce(Op.ADD, op.axes).cast(x.dtype)
    return [winners.where((g / count).expand(x.shape), 0)]


def _without_own_factor(totals: Sequence[Record], x: Record) -> Record:
    """A product without its factor x, from its nonzero factors' product, zeros' sum and count.

    The other zeros' product is their sum where there is one, with the right derivative, else flat.
    """
    product, zero_sum, zeros = totals
    is_zero = x.eq(0)
    rest, others = product / is_zero.where(1, x), zeros - is_zero.cast(int64)
    other_zero = zero_sum - is_zero.where(x, 0)
    return others.eq(0).where(rest, others.eq(1).where(rest * other_zero, 0))


@gradient(Scan)
def scan_gradient(op: Scan, y: Record, g: Record) -> Gradients:
    """Of sums and products. Running extremes are only used to find positions."""
    (x,), axis = y.inputs, op.axis
    if op.combiner is Op.ADD:
        return [apply(Scan, [g.flip(axis)], Op.ADD, axis).flip(axis)]
    assert op.combiner is Op.MUL
    return [_carried_back(g, x, axis) * y.shifted(axis, 1, 1)]  # No division, so zeros are fine.


@gradient(Recurrence)
def recurrence_gradient(op: Recurrence, y: Record, g: Record) -> Gradients:
    total = _carried_back(g, y.inputs[1], op.axis)
    return total, total * y.shifted(op.axis, 1, 0)


def _carried_back(g: Record, decay: Record, axis: int) -> Record:
    """r[i] = g[i] + decay[i + 1] * r[i + 1]: what element i's result is worth, all told."""
    following = decay.shifted(axis, -1, 0)
    return apply(Recurrence, [g.flip(axis), following.flip(axis)], axis).flip(axis)


@gradient(Contract)
def contract_gradient(op: Contract, y: Record, g: Record) -> Gradients:
    """The same contraction, with the result and one operand changing places."""
    left, right = y.inputs
    rest = op.sizes, op.windows
    return (
        apply(Contract, (g, right), op.labels, op.right_labels, op.left_labels, *rest),
        apply(Contract, (left, g), op.left_labels, op.labels, op.right_labels, *rest),
    )


@gradient(GroupedProduct)
def grouped_product_gradient(op: GroupedProduct, y: Record, g: Record) -> Gradients:
    """As for a matrix product: g @ right.T, and left.T @ g."""
    left, right, bounds = y.inputs

    def product(a: Record, b: Record) -> Record:
        return apply(GroupedProduct, (a, b, bounds))

    def turned(x: Record) -> Record:
        return x.move_axis(len(x.shape) - 1, len(x.shape) - 2)

    by_left = product(g, turned(right)) if op.cuts_rows else turned(product(right, turned(g)))
    return by_left, product(turned(left), g), None


@gradient(Fourier)
def fourier_gradient(op: Fourier, y: Record, g: Record) -> Gradients:
    """Its matrix is symmetric, so the adjoint is the transform with the other sign."""
    g = g.pad(tuple((0, op.length - op.count if i == op.axis else 0) for i in range(len(g.shape))))
    return [apply(Fourier, [g], op.axis, op.length, -op.sign, op.scale)]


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

    def count(of_old: Record, of_new: Record) -> Record:
        return apply(Scatter, (of_old, index, of_new), op.axis, Op.ADD)

    def pick(x: Record) -> Record:
        return apply(Gather, (x, index), op.axis)

    if op.combiner is Op.MUL:  # As for a product: zeros are kept out, and multiplied back in.
        nonzero = [x.eq(0).where(1, x) for x in (old, new)]
        zero = [x.eq(0).where(x, 0) for x in (old, new)]
        is_zero = [x.eq(0).cast(int64) for x in (old, new)]
        product = apply(Scatter, (nonzero[0], index, nonzero[1]), op.axis, Op.MUL)
        totals = product, count(*zero), count(*is_zero)
        by_new = picked * _without_own_factor(tuple(map(pick, totals)), new)
        in_range = pick(full(old.shape, True, bool_))
        return g * _without_own_factor(totals, old), None, in_range.where(by_new, 0)
    if op.combiner is not None:  # Equal winners share.
        winners = old.eq(y) | old.ne(old), new.eq(pick(y)) | new.ne(new)
        share = g / count(*(x.cast(int64) for x in winners)).cast(g.dtype)
        return winners[0].where(share, 0), None, winners[1].where(pick(share), 0)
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


def attention_gradient(op: AttentionForward, y: Record, g: Record) -> Gradients:
    """Of its output `y` alone, by the fused backward pass."""
    inputs, wide, options = y.inputs[0].inputs, widened(y.dtype), (op.scale, op.causal)
    delta = (g.cast(wide) * y.cast(wide)).reduce(Op.ADD, (len(y.shape) - 1,))
    _, row_max, row_sum = attend(inputs, *options)  # In one graph, this is the same node as y's.
    operands = (*inputs, g, row_max, row_sum, delta.reshape(row_sum.shape))
    return *attend(operands, *options), weights_and_score_gradient(op, operands)[1]
