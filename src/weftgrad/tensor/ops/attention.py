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
from weftgrad.lazy.sizes import same_shape
from weftgrad.support.settings import TRAINING
from weftgrad.tensor.arguments import broadcast, to_int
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
        leading, batch, group = _heads(self._shape, key._shape, value._shape, enable_gqa)
        dtype = product_type(concrete(as_float(promote(self.dtype, key.dtype, value.dtype))))

        def grouped(x: Record, last: Shape) -> Record:
            return x.expand((*leading, *last)).reshape((*batch, group, *last))

        depth, width, keys = to_int(self._shape[-1]), to_int(value._shape[-1]), key._shape[-2]
        q = grouped(self._value.cast(dtype), (self._shape[-2], depth))
        k, v = (
            x._value.cast(dtype).expand((*batch, keys, n))
            for x, n in ((key, depth), (value, width))
        )
        pairs, bias = (q.shape[-2], keys), scalar(-0.0, widened(dtype))
        if attn_mask is not None:
            bias = grouped(_bias(attn_mask._value, bias, (*leading, *pairs)), pairs)
        if scale is None:
            scale = 1 / math.sqrt(max(depth, 1))

        is_empty, drops = 0 in (*q.shape, *v.shape), bool(TRAINING and dropout_p)
        if not is_empty and high(pairs[0]) >= FEWEST_FUSED_QUERIES and not drops:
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
    if min(map(len, (q, k, v))) < 2 + shared or not same_shape((q[-1], k[-2]), (k[-1], v[-2])):
        raise ShapeError(f"{shapes} do not fit (..., L, D), (..., S, D) and (..., S, E)")
    batch = broadcast(k[:-2], v[:-2])
    if not shared:
        return (batch := broadcast(q[:-2], batch)), batch, 1
    heads, key_heads = to_int(q[-3]), to_int(batch[-1])
    if key_heads == 0 or heads % key_heads != 0:
        raise ShapeError(f"{shapes}: the query heads do not divide among the key heads")
    outer = broadcast(q[:-3], batch[:-1])
    return (*outer, heads), (*outer, key_heads), heads // key_heads


def _bias(mask: Record, zero: Record, scores: Shape) -> Record:
    if not same_shape(broadcast(mask.shape, scores), scores):
        raise ShapeError(f"a mask of shape {mask.shape} does not fit scores of shape {scores}")
    if mask.dtype.is_int:
        raise DTypeError(f"a mask is bool, to select keys, or float, to add; not {mask.dtype}")
    return mask.where(zero, -math.inf) if mask.dtype is bool_ else mask.cast(zero.dtype)
