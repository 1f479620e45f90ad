"""What Llama and its like use: rotary embeddings, and grouped-query attention over a KV cache."""

from __future__ import annotations

import math

import numpy as np

from weftgrad.errors import ShapeError
from weftgrad.frontends.onnx.operators.contrib.attention import merge_heads, split_heads
from weftgrad.frontends.onnx.operators.table import along, contrib, counting, wide
from weftgrad.ir.dtype import int64
from weftgrad.tensor import Tensor

_BAD_POSITION = "the position {index} is out of bounds: the rotary caches have {size}"
_BAD_LENGTH = "seqlens_k has {index}, and must be below total_sequence_length, {size}"
_BAD_PAST = "seqlens_k implies a past of {index} tokens, but the cache needs fewer than {size}"


def _rotated(x: Tensor, places: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Rotates pairs of each head's first elements, by the angles at (batch, sequence) `places`."""
    half = cos.shape[-1]
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * half > x.shape[-1]:
        raise ShapeError(f"caches of {cos.shape} and {sin.shape} do not fit heads of {x.shape}")
    places = places._checked(cos.shape[0], message=_BAD_POSITION)
    axis, pair = (-1, (half, 2)) if interleaved else (-2, (2, half))
    cos, sin = (table[places].unsqueeze(1).unsqueeze(axis) for table in (cos, sin))
    pairs = wide(x[..., : 2 * half]).unflatten(-1, pair)
    is_first = counting(2, axis, 2).eq(0)
    y = (pairs * cos + pairs.flip(axis) * is_first.where(-sin, sin)).flatten(-2).cast(x.dtype)
    return y if 2 * half == x.shape[-1] else y.cat(x[..., 2 * half :], dim=-1)


@contrib("RotaryEmbedding", only={"scale": 1.0, "is_packed_batching": 0})
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if is_flat := x.ndim != 4:
        if rotary_embedding_dim and not num_heads:
            raise ShapeError("with rotary_embedding_dim, it needs num_heads")
        x = split_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    if positions.ndim < 2:  # Then it is only the first.
        positions = positions.reshape(1, 1) + counting(x.shape[2])
    if 2 * cos.shape[-1] < (width := rotary_embedding_dim or x.shape[-1]):
        raise ShapeError(f"caches of {cos.shape} are too narrow to rotate {width} elements")
    y = _rotated(x, positions, cos[:, : width // 2], sin[:, : width // 2], interleaved)
    return merge_heads(y) if is_flat else y


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, length: int) -> Tensor:
    """A cache of `length`: each example's past up to its start, then `new`, and then zeros."""
    offsets = counting(length, 2, 4) - starts
    shape = (*new.shape[:2], length, new.shape[3])
    moved = new._taken(2, offsets.clip(0, new.shape[2] - 1).expand(shape))
    present: Tensor = (offsets < new.shape[2]).where(moved, 0)
    if past is None or past.shape[2] == 0:
        return present
    if past.ndim != 4 or (*past.shape[:2], length, past.shape[3]) != shape:
        raise ShapeError(f"a past of {past.shape} does not fit new heads of {new.shape}")
    padded = past.pad([(0, 0), (0, 0), (0, length - past.shape[2]), (0, 0)])
    present = (offsets < 0).where(padded, present)
    return present


def _capped_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, cap: float
) -> Tensor:
    """In simple operations, which the compiler's `fuse_attention` turns into one kernel."""
    k, v = (wide(x).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores: Tensor = (wide(q) @ k.transpose(-1, -2) * (scale / cap)).tanh() * cap
    return (scores + bias).softmax(-1).matmul(v)


@contrib(
    "GroupQueryAttention",
    only={
        "qk_output": 0,
        "sliding_window_cache": 0,
        "k_quant_type": "NONE",
        "v_quant_type": "NONE",
        "kv_cache_bit_width": 0,
        "qk_norm_epsilon": float(np.float32(1e-6)),
    },
    refused_inputs={
        12: "k_scale",
        13: "v_scale",
        14: "q_norm_weight",
        15: "k_norm_weight",
        16: "query_seqlens",
    },
    refused_outputs={3: "output_qk"},
)
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total_length: int,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Examples are padded on the right, and `last_places` has each one's length less 1.

    The cache grows to `total_length`, unless the past is a buffer that is longer already.
    """
    if (k is None) != (v is None) or (past_key is None) != (past_value is None):
        raise ShapeError("it needs both or neither of the keys and values, and of their pasts")
    if k is None or v is None:
        sizes = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = split_heads(q, sum(sizes)).split(sizes, 1)
    else:
        q, k, v = split_heads(q, num_heads), *(split_heads(x, kv_num_heads) for x in (k, v))
    count, capacity = q.shape[2], 0 if past_key is None else past_key.shape[2]
    if k.shape[2] != count or total_length < count or num_heads % kv_num_heads:
        given = f"queries {q.shape} and keys {k.shape}"
        raise ShapeError(f"{given} do not fit each other, or a total length of {total_length}")
    if not causal and local_window_size != -1:
        raise ShapeError("local_window_size needs causal attention")

    last = along(last_places._checked(total_length, message=_BAD_LENGTH).cast(int64), 0, 4)
    starts = (last + 1 - count).maximum(0)._checked(capacity + 1, message=_BAD_PAST)
    places = starts + counting(count, 2, 4)
    if do_rotary:
        if cos is None or sin is None:
            raise ShapeError("with do_rotary, it needs cos_cache and sin_cache")
        if positions is None:
            positions = places.reshape(-1, count)
        elif total_length == count:  # Of a first prompt's positions, only the first counts.
            positions = positions[:1, :1] + counting(count)
        q, k = (_rotated(x, positions, cos, sin, rotary_interleaved) for x in (q, k))
    length = max(total_length, capacity)
    present = _appended(past_key, k, starts, length), _appended(past_value, v, starts, length)
    k, v = (x[:, :, :total_length] for x in present)

    keys, newest = counting(total_length), places.minimum(last) if causal else last
    visible = keys <= newest
    if local_window_size >= 0:
        visible = visible & (keys > newest - local_window_size)
    added = 0.0 if attention_bias is None else wide(attention_bias)[..., :total_length]
    bias = visible.where(added, -math.inf)
    if sinks is not None or smooth_softmax == 1:
        # A sink is one more key, whose value is 0 and whose score is only its bias.
        k, v = (x.pad([(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (k, v))
        sink = 0.0 if sinks is None else along(wide(sinks), 1, 4)
        bias = (counting(total_length + 1) < total_length).where(bias.pad((0, 1)), sink)
    scale = scale or 1 / math.sqrt(q.shape[3])
    if softcap > 0:
        y = _capped_attention(q, k, v, bias, scale, softcap)
    else:
        y = q.scaled_dot_product_attention(k, v, bias, enable_gqa=True, scale=scale)
    return merge_heads(y.cast(q.dtype)), *present
