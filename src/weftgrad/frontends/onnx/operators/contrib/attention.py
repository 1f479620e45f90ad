"""Multi-head attention as onnxruntime's optimiser writes it for BERT, GPT-2 and their like."""

from __future__ import annotations

import math
from collections.abc import Sequence

from weftgrad.errors import ShapeError
from weftgrad.frontends.onnx.operators.contrib.qlinear import matmul_integer_to_float
from weftgrad.frontends.onnx.operators.layers import matmul
from weftgrad.frontends.onnx.operators.table import along, contrib, counting, wide
from weftgrad.tensor import Tensor

_PLAIN_PAST_AND_NO_ROTARY = {"past_present_share_buffer": 0, "do_rotary": 0}
_FILTER = -10000.0  # What a padding mask adds to a score.


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, sequence, hidden) -> (batch, heads, sequence, head size)."""
    if x.ndim != 3 or heads <= 0 or x.shape[2] % heads:
        raise ShapeError(f"{x.shape} is not (batch, sequence, hidden) with {heads} heads")
    return x.unflatten(2, (heads, x.shape[2] // heads)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _unpadded(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Which keys count, shaped to broadcast with the scores."""
    if mask.ndim == 2:
        return (mask > 0)[:, None, None]
    if mask.ndim == 3:
        return (mask > 0)[:, None]
    if mask.ndim == 1 and mask.shape[0] == batch:
        return counting(keys) < along(mask, 0, 4)
    if mask.ndim == 1 and mask.shape[0] == 2 * batch:
        ends, starts = (along(part, 0, 4) for part in mask.reshape(2, batch))
        return (counting(keys) < ends) & (counting(keys) >= starts)
    forms = "(batch,), (2 * batch,), (batch, keys) or (batch, queries, keys)"
    raise ShapeError(f"a mask of shape {mask.shape} is not supported: it must be {forms}")


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Sequence[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    is_causal: bool,
    scale: float,
    filter_value: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes heads, and past keys and values or nothing. Also gives the present ones."""
    if is_causal and q.shape[2] != k.shape[2] and q.shape[2] == 1:
        is_causal = False  # In onnxruntime, a lone query sees all of another sequence.
    if past:
        k, v = past[0].cat(k, dim=2), past[1].cat(v, dim=2)
    if mask is not None:
        penalty = _unpadded(mask, q.shape[0], k.shape[2]).where(0.0, filter_value)
        bias = penalty if bias is None else wide(bias) + penalty
    if is_causal and (past or bias is not None):
        places = counting(q.shape[2], 0, 2) + (past[0].shape[2] if past else 0)
        visible, is_causal = counting(k.shape[2]) <= places, False
        bias = visible if bias is None else visible.where(bias, -math.inf)
    y = q.scaled_dot_product_attention(k, v, bias, is_causal=is_causal, scale=scale or None)
    return merge_heads(y.cast(q.dtype)), k, v


def _self_attention(
    parts: Sequence[Tensor],
    heads: int,
    past: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    is_causal: int,
    scale: float,
    filter_value: float,
) -> tuple[Tensor, ...]:
    """Here the past and the present are one tensor each, with the keys before the values."""
    q, k, v = (split_heads(x, heads) for x in parts)
    if past is not None and (past.ndim != 5 or past.shape[0] != 2):
        raise ShapeError(f"the past is (2, batch, heads, sequence, head size), not {past.shape}")
    both = () if past is None else (past[0], past[1])
    y, k, v = _attend(
        q, k, v, both, mask, bias, is_causal=bool(is_causal), scale=scale, filter_value=filter_value
    )
    return (y, k.stack(v)) if k.shape[3] == v.shape[3] else (y,)


def _thirds(x: Tensor, sizes: Sequence[int] = ()) -> Sequence[Tensor]:
    sizes = sizes or [x.shape[-1] // 3] * 3
    if len(sizes) != 3 or sum(sizes) != x.shape[-1]:
        raise ShapeError(f"{x.shape[-1]} columns are not queries, keys and values of {sizes}")
    return x.split(list(sizes), -1)


@contrib(
    "Attention",
    factors=2,
    only={**_PLAIN_PAST_AND_NO_ROTARY, "rotary_embedding_dim": 0},
    refused_inputs={6: "past_sequence_length"},
)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
    qkv_hidden_sizes: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    projected = matmul(x, weights) if bias is None else matmul(x, weights) + bias
    parts = _thirds(projected, qkv_hidden_sizes)
    return _self_attention(
        parts, num_heads, past, mask, attention_bias, unidirectional, scale, mask_filter_value
    )


@contrib("QAttention", only=_PLAIN_PAST_AND_NO_ROTARY)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
) -> tuple[Tensor, ...]:
    y = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(
        _thirds(y), num_heads, past, mask, None, unidirectional, scale, mask_filter_value
    )


@contrib(
    "MultiHeadAttention",
    factors=3,
    refused_inputs={8: "past_sequence_length", 9: "cache_indirection"},
    refused_outputs={3: "qk"},
)
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
) -> tuple[Tensor, Tensor, Tensor]:
    if k is None and v is None and q.ndim == 5 and q.shape[3] == 3:
        q, k, v = (q[:, :, :, i].flatten(2) for i in range(3))
    elif k is not None and v is None and k.ndim == 5 and k.shape[3] == 2:
        k, v = (k[:, :, :, i].flatten(2) for i in range(2))
    if k is None or v is None or (past_key is None) != (past_value is None):
        raise ShapeError("it needs both keys and values, and both or neither of their pasts")
    # Keys and values that come as heads are an earlier call's present, and have their bias.
    are_heads = k.ndim == 4
    if bias is not None:
        width = q.shape[-1]
        q_bias, k_bias, v_bias = _thirds(bias, (width, width, bias.shape[-1] - 2 * width))
        q, k, v = (q + q_bias, k, v) if are_heads else (q + q_bias, k + k_bias, v + v_bias)
    if not are_heads:
        k, v = split_heads(k, num_heads), split_heads(v, num_heads)
    return _attend(
        split_heads(q, num_heads),
        k,
        v,
        [x for x in (past_key, past_value) if x is not None],
        mask,
        attention_bias,
        is_causal=bool(unidirectional),
        scale=scale,
        filter_value=mask_filter_value,
    )
