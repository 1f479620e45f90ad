"""Records fused attention, and defines it in simple operations."""

from __future__ import annotations

import math
from collections.abc import Sequence

from weftgrad.ir.attention import LETTERS, OPERANDS, Part
from weftgrad.ir.dtype import int32, widened
from weftgrad.ir.expr import Op
from weftgrad.ir.graph.attention import Attention
from weftgrad.ir.graph.primitives import Contract, Detach
from weftgrad.lazy.record import Record, apply, positions


def attend(operands: Sequence[Record], part: Part, scale: float, causal: bool) -> Record:
    return Record(
        Attention(tuple(x.placeholder for x in operands), part, scale, causal), tuple(operands)
    )


# ---- The definition ----


def einsum(formula: str, a: Record, b: Record) -> Record:
    """An einsum in attention's letters, after any batch axes, in at least float32."""
    words = formula.replace("->", ",").split(",")
    batch = a.shape[: -len(words[0])]
    sizes = dict(
        zip(words[0] + words[1], a.shape[len(batch) :] + b.shape[len(batch) :], strict=True)
    )
    labels = [(*range(len(batch)), *(len(batch) + LETTERS.index(x) for x in w)) for w in words]
    wide = [x.cast(widened(x.dtype)) for x in (a, b)]
    return apply(Contract, wide, *labels, (*batch, *(sizes.get(x, 1) for x in LETTERS)))


def scores_of(operands: Sequence[Record], scale: float, causal: bool) -> Record:
    q, k, _, bias = operands[:4]
    scores = einsum("gid,jd->gij", q, k) * scale + bias
    if not causal:
        return scores
    query, key = (positions(scores.shape, len(scores.shape) - n, int32) for n in (2, 1))
    return (query < key).where(-math.inf, scores)


def softmax(scores: Record) -> tuple[Record, Record, Record]:
    """The weights, and each query's row_max and row_sum."""
    last = (len(scores.shape) - 1,)
    row_max = apply(Detach, [scores.reduce(Op.MAX, last)])
    row_max = row_max.eq(-math.inf).where(0, row_max)
    weights = (scores - row_max.expand(scores.shape)).unary(Op.EXP)
    row_sum = weights.reduce(Op.ADD, last)
    row_sum = row_sum.eq(0).where(1, row_sum)
    return weights / row_sum.expand(scores.shape), row_max, row_sum


def weights_and_slopes(op: Attention, operands: Sequence[Record]) -> tuple[Record, Record]:
    """From the backward pass's operands: the weights, and the gradient of the scores."""
    _, _, v, _, upstream, *per_query = operands
    scores = scores_of(operands, op.scale, op.causal)
    row_max, row_sum, delta = (x.reshape((*x.shape, 1)).expand(scores.shape) for x in per_query)
    weights = (scores - row_max).unary(Op.EXP) / row_sum
    return weights, weights * (einsum("gie,je->gij", upstream, v) - delta)


def define(op: Attention, operands: Sequence[Record]) -> Record:
    """What the fused kernels compute, with the scores stored. Higher derivatives go through it."""
    q, k, v = operands[:3]
    if len(operands) < len(OPERANDS):
        weights, row_max, row_sum = softmax(scores_of(operands, op.scale, op.causal))
        if op.part is not Part.OUTPUT:
            return (row_max if op.part is Part.ROW_MAX else row_sum).reshape(op.shape)
        result = einsum("gij,je->gie", weights, v)
    else:
        weights, slopes = weights_and_slopes(op, operands)
        if op.part is Part.V_GRADIENT:
            result = einsum("gij,gie->je", weights, operands[4])
        elif op.part is Part.K_GRADIENT:
            result = einsum("gij,gid->jd", slopes, q) * op.scale
        else:
            result = einsum("gij,jd->gid", slopes, k) * op.scale
    return result.cast(op.dtype)
