"""Matrix products, normalisation and attention."""

from __future__ import annotations

import math
from typing import Any

from weftgrad import linalg
from weftgrad.errors import FormatError
from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.table import (
    along,
    axis_of,
    counting,
    operator,
    wide,
)
from weftgrad.frontends.onnx.values import from_code
from weftgrad.tensor import Tensor


@operator("MatMul", factors=2)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b).cast(a.dtype)


@operator("Gemm", factors=2)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
    broadcast: int = 0,
) -> Tensor:
    y = wide((a.transpose(-1, -2) if transA and a.ndim > 1 else a) @ (b.T if transB else b))
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else wide(c) * beta).expand(y.shape)
    return y.cast(a.dtype)


@operator("Einsum", factors=2)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return Tensor.einsum(equation.replace(" ", ""), *operands).cast(operands[0].dtype)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    return linalg.det(x)


# ---- Normalisation ----


@operator("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    node: OnnxNode,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> tuple[Tensor, ...]:
    if node.version < 14 and any(node.outputs[1:]):
        raise FormatError("training mode is supported only from opset 14 on")
    running: list[Tensor] = []
    if training_mode:
        new_variance, new_mean = wide(x).var_mean((0, *range(2, x.ndim)), correction=0)
        pairs = (mean, new_mean), (variance, new_variance)
        running = [(old * momentum + new * (1 - momentum)).cast(old.dtype) for old, new in pairs]
        mean, variance = new_mean, new_variance
    factor = wide(scale) / (wide(variance) + epsilon).sqrt()
    if factor.ndim == 1 and x.ndim > 1:
        factor, bias, mean = (along(p, 1, x.ndim) for p in (factor, bias, mean))
    return ((wide(x) - mean) * factor + bias).cast(x.dtype), *running


@operator("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    y = wide(x).layernorm(tuple(range(2, x.ndim)), epsilon)
    return (y * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)).cast(x.dtype)


@operator("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    node: OnnxNode,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    y = wide(x).unflatten(1, (num_groups, -1)).layernorm(tuple(range(2, x.ndim + 1)), epsilon)
    y = y.reshape(x.shape) if node.version >= 21 else y  # Until then, a group had one scale.
    return (y * along(scale, 1, y.ndim) + along(bias, 1, y.ndim)).cast(x.dtype).reshape(x.shape)


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    node: OnnxNode,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    y = x.layernorm(axes, epsilon) * scale
    y = y if bias is None else y + bias
    if len(node.outputs) == 1:
        return (y,)
    variance, mean = wide(x).var_mean(axes, keepdim=True, correction=0)
    return y, *(z.cast(from_code(stash_type)) for z in (mean, (variance + epsilon).rsqrt()))


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ndim)]
    energy: Tensor = wide(x).square().pad(widths).unfold(1, size, 1).sum(-1)
    return (x / (energy * (alpha / size) + bias).pow(beta)).cast(x.dtype)


# ---- Attention. What the fused kernel cannot do is left to the node's definition. ----


@operator("Attention", factors=3)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    node: OnnxNode,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Any:
    has_window, wants_scores = max(left_window_size, right_window_size) >= 0, any(node.outputs[3:])
    if softcap or has_window or wants_scores or lengths is not None or softmax_precision != 1:
        return NotImplemented
    if is_flat := q.ndim == 3:
        q = q.unflatten(2, (q_num_heads, -1)).transpose(1, 2)
        k, v = (x.unflatten(2, (kv_num_heads, -1)).transpose(1, 2) for x in (k, v))
    past = 0
    if past_key is not None and past_value is not None:
        past, k, v = past_key.shape[2], past_key.cat(k, dim=2), past_value.cat(v, dim=2)
    if mask is not None and (mask.dtype.is_int or mask.shape[-1:] != k.shape[2:3]):
        return NotImplemented
    if is_causal and (past or mask is not None):
        visible, is_causal = counting(k.shape[2]) <= counting(q.shape[2], 0, 2) + past, 0
        hidden = -math.inf if mask is not None and mask.dtype.is_float else False
        mask = visible if mask is None else visible.where(mask, hidden)
    y = q.scaled_dot_product_attention(k, v, mask, 0.0, bool(is_causal), True, scale).cast(q.dtype)
    return y.transpose(1, 2).flatten(2) if is_flat else y, k, v
