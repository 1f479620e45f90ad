"""Scaled dot-product attention, and the definition of the fused primitive in simple operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.graph.attention import Attention
from weftgrad.graph.primitives import Contract, Detach
from weftgrad.ir.attention import LETTERS, OPERANDS, Part
from weftgrad.ir.dtype import bool_, int32, widened
from weftgrad.ir.expr import Op
from weftgrad.ir.index import Shape, high
from weftgrad.settings import TRAINING
from weftgrad.tensor.arguments import broadcast
from weftgrad.tensor.layers import Layers
from weftgrad.tensor.modes import product_type
from weftgrad.tensor.promotion import as_float, concrete, promote
from weftgrad.tensor.record import Record, apply, positions, scalar

# Fewer would leave most lanes of the fused kernel idle, and their scores take little memory.
FEWEST_FUSED_QUERIES = 8


class Attending(Layers):
    def scaled_dot_product_attention(
        self,
        key: Self,
        value: Self,
        attn_mask: Self | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        enable_gqa: bool = False,
        scale: float | None = None,
    ) -> Self:
        """softmax(scale * self @ key.T + mask) @ value, in memory linear in the lengths.

        A bool mask is true where a key counts. A query that sees no key gives zeros. With
        `enable_gqa`, several heads (axis -3) share each key head. Dropout stores the scores.
        """
        if not 0 <= dropout_p <= 1:
            raise ValueError(f"dropout_p must be between 0 and 1, not {dropout_p}")
        if is_causal and attn_mask is not None:
            raise ShapeError("give attn_mask or is_causal, not both")
        leading, batch, group = _heads(self.shape, key.shape, value.shape, enable_gqa)
        dtype = product_type(concrete(as_float(promote(self.dtype, key.dtype, value.dtype))))

        def grouped(x: Record, last: Shape) -> Record:
            return x.expand((*leading, *last)).reshape((*batch, group, *last))

        q = grouped(self._value.cast(dtype), self.shape[-2:])
        k, v = (x._value.cast(dtype).expand((*batch, *x.shape[-2:])) for x in (key, value))
        pairs, bias = (q.shape[-2], k.shape[-2]), scalar(-0.0, widened(dtype))
        if attn_mask is not None:
            bias = grouped(_bias(attn_mask._value, bias, (*leading, *pairs)), pairs)
        if scale is None:
            scale = 1 / math.sqrt(max(high(q.shape[-1]), 1))

        features, drops = (q.shape[-1], v.shape[-1]), bool(TRAINING and dropout_p)
        is_regular = all(isinstance(n, int) for n in features) and 0 not in (*q.shape, *v.shape)
        if not isinstance(features[0], int):
            raise ShapeError(f"attention needs a fixed number of features, not {features[0]}")
        if is_regular and high(pairs[0]) >= FEWEST_FUSED_QUERIES and not drops:
            result = attend((q, k, v, bias), Part.OUTPUT, float(scale), bool(is_causal))
        else:
            weights, _, _ = _softmax(_scores((q, k, v, bias), scale, is_causal))
            if drops:
                weights = self._result(weights).dropout(dropout_p)._value
            result = _product("gij,je->gie", weights, v).cast(dtype)
        return self._result(result.reshape((*leading, *result.shape[-2:])), key, value, attn_mask)


def _heads(q: Shape, k: Shape, v: Shape, shared: bool) -> tuple[Shape, Shape, int]:
    """The result's leading axes, the same for key heads, and the query heads to each of those."""
    shapes = f"queries {q}, keys {k} and values {v}"
    if min(map(len, (q, k, v))) < 2 + shared or q[-1] != k[-1] or k[-2] != v[-2]:
        raise ShapeError(f"{shapes} do not fit (..., L, D), (..., S, D) and (..., S, E)")
    batch = broadcast(k[:-2], v[:-2])
    if not shared:
        return (batch := broadcast(q[:-2], batch)), batch, 1
    if batch[-1] == 0 or q[-3] % batch[-1] != 0:
        raise ShapeError(f"{shapes}: the query heads do not divide among the key heads")
    outer = broadcast(q[:-3], batch[:-1])
    return (*outer, q[-3]), (*outer, batch[-1]), high(q[-3] // batch[-1])


def _bias(mask: Record, zero: Record, scores: Shape) -> Record:
    if broadcast(mask.shape, scores) != scores:
        raise ShapeError(f"a mask of shape {mask.shape} does not fit scores of shape {scores}")
    if mask.dtype.is_int:
        raise DTypeError(f"a mask is bool, to select keys, or float, to add; not {mask.dtype}")
    return mask.where(zero, -math.inf) if mask.dtype is bool_ else mask.cast(zero.dtype)


def attend(operands: Sequence[Record], part: Part, scale: float, causal: bool) -> Record:
    return Record(Attention(tuple(x.hole for x in operands), part, scale, causal), tuple(operands))


# ---- The definition ----


def _product(formula: str, a: Record, b: Record) -> Record:
    """An einsum in attention's letters, after any batch axes, in at least float32."""
    words = formula.replace("->", ",").split(",")
    batch = a.shape[: -len(words[0])]
    sizes = dict(
        zip(words[0] + words[1], a.shape[len(batch) :] + b.shape[len(batch) :], strict=True)
    )
    labels = [(*range(len(batch)), *(len(batch) + LETTERS.index(x) for x in w)) for w in words]
    wide = [x.cast(widened(x.dtype)) for x in (a, b)]
    return apply(Contract, wide, *labels, (*batch, *(sizes.get(x, 1) for x in LETTERS)))


def _scores(operands: Sequence[Record], scale: float, causal: bool) -> Record:
    q, k, _, bias = operands[:4]
    scores = _product("gid,jd->gij", q, k) * scale + bias
    if not causal:
        return scores
    query, key = (positions(scores.shape, len(scores.shape) - n, int32) for n in (2, 1))
    return (query < key).where(-math.inf, scores)


def _softmax(scores: Record) -> tuple[Record, Record, Record]:
    """The weights, and each query's peak and total."""
    last = (len(scores.shape) - 1,)
    peak = apply(Detach, [scores.reduce(Op.MAX, last)])
    peak = peak.eq(-math.inf).where(0, peak)
    weights = (scores - peak.expand(scores.shape)).unary(Op.EXP)
    total = weights.reduce(Op.ADD, last)
    total = total.eq(0).where(1, total)
    return weights / total.expand(scores.shape), peak, total


def weights_and_slopes(op: Attention, operands: Sequence[Record]) -> tuple[Record, Record]:
    """From the backward pass's operands: the weights, and the gradient of the scores."""
    _, _, v, _, upstream, *per_query = operands
    scores = _scores(operands, op.scale, op.causal)
    peak, total, overlap = (x.reshape((*x.shape, 1)).expand(scores.shape) for x in per_query)
    weights = (scores - peak).unary(Op.EXP) / total
    return weights, weights * (_product("gie,je->gij", upstream, v) - overlap)


def define(op: Attention, operands: Sequence[Record]) -> Record:
    """What the fused kernels compute, with the scores stored. Higher derivatives go through it."""
    q, k, v = operands[:3]
    if len(operands) < len(OPERANDS):
        weights, peak, total = _softmax(_scores(operands, op.scale, op.causal))
        if op.part is not Part.OUTPUT:
            return (peak if op.part is Part.PEAK else total).reshape(op.shape)
        result = _product("gij,je->gie", weights, v)
    else:
        weights, slopes = weights_and_slopes(op, operands)
        if op.part is Part.V_GRADIENT:
            result = _product("gij,gie->je", weights, operands[4])
        elif op.part is Part.K_GRADIENT:
            result = _product("gij,gid->jd", slopes, q) * op.scale
        else:
            result = _product("gij,jd->gid", slopes, k) * op.scale
    return result.cast(op.dtype)
