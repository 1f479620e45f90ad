"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.attention import FEWEST_FUSED_QUERIES
from weftgrad.ir.dtype import bool_, widened
from weftgrad.ir.index import Shape, high
from weftgrad.lazy.attention import attend, einsum, scores_of, softmax
from weftgrad.lazy.record import Record, scalar
from weftgrad.support.settings import TRAINING
from weftgrad.tensor.arguments import broadcast
from weftgrad.tensor.modes import product_type
from weftgrad.tensor.promotion import as_float, concrete, promote

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class AttentionMixin:
    def scaled_dot_product_attention(
        self: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        enable_gqa: bool = False,
        scale: float | None = None,
    ) -> Tensor:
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
            result = attend((q, k, v, bias), float(scale), bool(is_causal))[0]
        else:
            weights, _, _ = softmax(scores_of((q, k, v, bias), scale, is_causal))
            if drops:
                weights = self._result(weights).dropout(dropout_p)._value
            result = einsum("gij,je->gie", weights, v).cast(dtype)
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
