"""Records fused attention, and defines it in simple operations."""

from __future__ import annotations

import math
from collections.abc import Sequence

from weftgrad.ir.attention import LETTERS, OPERANDS
from weftgrad.ir.dtype import int32, widened
from weftgrad.ir.expr import Op
from weftgrad.ir.graph.attention import (
    Attention,
    AttentionBackward,
    AttentionForward,
    PagedAttention,
)
from weftgrad.ir.graph.primitives import Contract, Detach
from weftgrad.lazy.record import Record, apply, positions, results_of


def attend(operands: Sequence[Record], scale: float, causal: bool) -> list[Record]:
    """The results of the forward pass, or given all of OPERANDS, those of the backward pass."""
    kind = AttentionBackward if len(operands) == len(OPERANDS) else AttentionForward
    op = kind(tuple([x.placeholder for x in operands]), scale, causal)
    return results_of(Record(op, tuple(operands)))


def attend_paged(operands: Sequence[Record], scale: float, window: int, softcap: float) -> Record:
    """From q, keys, values, table and lengths, as `PagedAttention` describes them."""
    return results_of(apply(PagedAttention, operands, scale, window, softcap))[0]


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
    """The weights, and each query's maximum and sum."""
    last = (len(scores.shape) - 1,)
    row_max = apply(Detach, [scores.reduce(Op.MAX, last)])
    row_max = row_max.eq(-math.inf).where(0, row_max)
    weights = (scores - row_max.expand(scores.shape)).unary(Op.EXP)
    row_sum = weights.reduce(Op.ADD, last)
    row_sum = row_sum.eq(0).where(1, row_sum)
    return weights / row_sum.expand(scores.shape), row_max, row_sum


def weights_and_score_gradient(op: Attention, operands: Sequence[Record]) -> tuple[Record, Record]:
    """From the backward pass's operands: the weights, and the gradient of the scores."""
    _, _, v, _, upstream, *per_query = operands
    scores = scores_of(operands, op.scale, op.causal)
    row_max, row_sum, delta = (x.reshape((*x.shape, 1)).expand(scores.shape) for x in per_query)
    weights = (scores - row_max).unary(Op.EXP) / row_sum
    return weights, weights * (einsum("gie,je->gij", upstream, v) - delta)


def define(op: Attention, operands: Sequence[Record]) -> list[Record]:
    """What the fused kernels compute, with the scores stored. Higher derivatives go through it."""
    q, k, v = operands[:3]
    if isinstance(op, AttentionForward):
        weights, row_max, row_sum = softmax(scores_of(operands, op.scale, op.causal))
        results = [einsum("gij,je->gie", weights, v), row_max, row_sum]
    else:
        weights, d_scores = weights_and_score_gradient(op, operands)
        results = [
            einsum("gij,jd->gid", d_scores, k) * op.scale,
            einsum("gij,gid->jd", d_scores, q) * op.scale,
            einsum("gij,gie->je", weights, operands[4]),
        ]
    pairs = zip(results, op.types, strict=True)
    return [x.reshape(shape).cast(dtype) for x, (dtype, shape) in pairs]
