"""Layer and RMS normalisation, with the residual sum or the embeddings that come before it."""

from __future__ import annotations

from weftgrad.errors import ShapeError
from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.quantization import centred
from weftgrad.frontends.onnx.operators.table import axis_of, contrib, operator, wide
from weftgrad.frontends.onnx.values import from_code
from weftgrad.ir.dtype import int32
from weftgrad.tensor import Tensor


def _layer_norm(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Tensor:
    y = x.layernorm(-1, epsilon) * gamma
    return y if beta is None else y + beta


@operator("SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    inverse = (wide(x).square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return (wide(x) * inverse * scale).cast(scale.dtype), inverse.cast(from_code(stash_type))


@contrib("SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    node: OnnxNode,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    total = wide(x) + skip if bias is None else wide(x) + skip + bias
    mean = inverse = None
    if any(node.outputs[1:3]):
        variance, mean = total.var_mean(-1, keepdim=True, correction=0)
        inverse = (variance + epsilon).rsqrt()
    y = _layer_norm(total, gamma, beta, epsilon)
    return y.cast(x.dtype), mean, inverse, total.cast(x.dtype)


@contrib("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """The mean that it subtracts, and gives as its second output, is 0."""
    total = wide(x) + skip if bias is None else wide(x) + skip + bias
    y, inverse = rms_norm(total, gamma, epsilon=epsilon)
    return y.cast(x.dtype), inverse.zeros_like(), inverse, total.cast(x.dtype)


def _rows(table: Tensor, ids: Tensor) -> Tensor:
    return table[ids._checked(table.shape[0])]  # Unlike Gather's, these do not count from the end.


def _embeddings(
    ids: Tensor,
    segment_ids: Tensor | None,
    position_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
) -> list[Tensor]:
    """Each token's row of the words, of the positions, and of the segments if there are any."""
    if ids.ndim != 2:
        raise ShapeError(f"the tokens must be (batch, sequence), not {ids.shape}")
    if (segment_ids is None) != (segments is None):
        raise ShapeError("it needs both segment_ids and segment_embedding, or neither")
    if position_ids is None and (length := ids.shape[1]) > len(positions):
        raise ShapeError(f"there are {length} tokens, but only {len(positions)} positions")
    placed = positions[: ids.shape[1]] if position_ids is None else _rows(positions, position_ids)
    if segments is None or segment_ids is None:
        return [_rows(words, ids), placed]
    return [_rows(words, ids), placed, _rows(segments, segment_ids)]


def _lengths(ids: Tensor, mask: Tensor | None) -> Tensor:
    return (
        Tensor.zeros(ids.shape[0], dtype=int32) if mask is None else mask.eq(1).sum(1, dtype=int32)
    )


@contrib("EmbedLayerNormalization")
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    """`mask_index_type` only says whether the second output is wanted, as the node does too."""
    first, *others = _embeddings(ids, segment_ids, position_ids, words, positions, segments)
    total = sum(others, wide(first))
    y = _layer_norm(total, gamma, beta, epsilon)
    return y.cast(words.dtype), _lengths(ids, mask), total.cast(words.dtype)


@contrib("QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    position_scale: Tensor,
    segment_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_zero: Tensor,
    position_zero: Tensor,
    segment_zero: Tensor | None,
    gamma_zero: Tensor,
    beta_zero: Tensor,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor]:
    def real(codes: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
        if scale is None:
            raise ShapeError("it has segment_embedding, but no scale for it")
        return centred(codes, zero, -1) * scale

    rows = _embeddings(ids, segment_ids, None, words, positions, segments)
    scales = word_scale, position_scale, segment_scale
    first, *others = map(real, rows, scales, (word_zero, position_zero, segment_zero))
    gamma, beta = real(gamma, gamma_scale, gamma_zero), real(beta, beta_scale, beta_zero)
    return _layer_norm(sum(others, first), gamma, beta, epsilon), _lengths(ids, mask)
