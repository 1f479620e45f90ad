"""torch's fused attention operators, for CPUs and GPUs, as our own forward and backward kernels.

They pass each query's log-sum-exp to the backward pass, which serves as a maximum with a sum of 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from weftgrad.frontends.torch.operators.table import Type, UnsupportedError, lowers, tensor, wide
from weftgrad.ir.attention import FEWEST_FUSED_QUERIES, OPERANDS
from weftgrad.ir.dtype import bool_, widened
from weftgrad.ir.expr import Op
from weftgrad.ir.graph.attention import AttentionBackward, AttentionForward
from weftgrad.ir.index import high
from weftgrad.lazy.attention import attend, define, weights_and_score_gradient
from weftgrad.lazy.record import Record, full, scalar
from weftgrad.lazy.sizes import equal
from weftgrad.tensor import Tensor
from weftgrad.tensor.arguments import to_int

Mask = Tensor | None


class _Attention:
    """Of tensors (batch, heads, length, features). Several heads may share one of the keys'."""

    def __init__(
        self, qkv: Sequence[Tensor], mask: Mask, dropout: float, causal: bool, scale: float | None
    ) -> None:
        if dropout:
            raise UnsupportedError("with dropout")
        q, k, v = qkv
        depth, width = to_int(q._shape[-1]), to_int(v._shape[-1])
        self._batch, self._group = k._shape[:-2], to_int(q._shape[-3]) // to_int(k._shape[-3])
        self._options = (1 / math.sqrt(depth) if scale is None else scale), causal
        self._pairs = *q._shape[:-1], k._shape[-2]
        bias = scalar(-0.0, widened(q.dtype))
        if mask is not None:
            values = mask._value
            bias = values.where(bias, -math.inf) if mask.dtype is bool_ else values.cast(bias.dtype)
            bias = self._grouped(bias.expand(self._pairs), self._pairs[-2:])
        keys = self._pairs[-1]
        self._operands = (
            self._grouped(q._value, (q._shape[-2], depth)),
            k._value.fitted((*self._batch, keys, depth)),
            v._value.fitted((*self._batch, keys, width)),
            bias,
        )

    def _grouped(self, x: Record, last: Any) -> Record:
        return x.reshape((*self._batch, self._group, *last))

    def _results(self, operands: Sequence[Record]) -> list[Tensor]:
        if high(self._pairs[-2]) >= FEWEST_FUSED_QUERIES:
            return [*map(tensor, attend(operands, *self._options))]
        return [*map(tensor, define(self._op(operands), operands))]

    def _op(self, operands: Sequence[Record]) -> Any:
        kind = AttentionBackward if len(operands) == len(OPERANDS) else AttentionForward
        return kind(tuple(x.placeholder for x in operands), *self._options)

    def forward(self, outs: Sequence[Type | None]) -> list[Tensor | None]:
        y, row_max, row_sum = self._results(self._operands)
        sums, wanted = (row_max + row_sum.log()).reshape(self._pairs[:-1]), outs[1]
        assert wanted is not None
        if 0 in wanted.shape:
            return [y, *[None] * (len(outs) - 1)]
        # One of the GPU's operators pads the queries to a multiple of 32.
        return [y, sums.pad((0, wanted.shape[2] - self._pairs[-2])), *[None] * (len(outs) - 2)]

    def backward(self, g: Tensor, y: Tensor, sums: Tensor) -> list[Tensor]:
        """The gradients of the queries, keys, values and scores."""
        queries, width = self._pairs[-2], self._operands[2].shape[-1]
        delta = (wide(g)._value * wide(y)._value).reduce(Op.ADD, (g.ndim - 1,))
        sums = sums._slice(self._rank - 2, 0, queries)
        row_max, delta = (self._grouped(x, (queries,)) for x in (sums._value, delta))
        row_sum, upstream = (
            full(delta.shape, 1, delta.dtype),
            self._grouped(g._value, (queries, width)),
        )
        operands = *self._operands, upstream, row_max, row_sum, delta
        scores = weights_and_score_gradient(self._op(operands), operands)[1]
        return [*self._results(operands), tensor(scores).reshape(self._pairs)]

    @property
    def _rank(self) -> int:
        return len(self._pairs)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def on_cpu(outs: Any, *args: Any, attn_mask: Mask, scale: Any) -> Any:
    return _Attention(args[:3], attn_mask, args[3], args[4], scale).forward(outs)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def on_cpu_backward(outs: Any, g: Tensor, *args: Any, attn_mask: Mask, scale: Any) -> Any:
    *qkv, y, sums, dropout, causal = args
    return _Attention(qkv, attn_mask, dropout, causal, scale).backward(g, y, sums)[:3]


def _flash(qkv: Sequence[Tensor], dropout: float, causal: bool, scale: Any) -> _Attention:
    if causal and not equal(qkv[0]._shape[-2], qkv[1]._shape[-2]):
        raise UnsupportedError("with a causal mask that ends at the last key")
    return _Attention(qkv, None, dropout, causal, scale)


@lowers("_scaled_dot_product_flash_attention.default")
def flash(outs: Any, *args: Any, scale: Any) -> Any:
    return _flash(args[:3], args[3], args[4], scale).forward(outs)


@lowers("_scaled_dot_product_flash_attention_backward")
def flash_backward(outs: Any, g: Tensor, *args: Any, scale: Any) -> Any:
    q, k, v, y, sums, _, _, _, _, dropout, causal, _, _ = args
    return _flash((q, k, v), dropout, causal, scale).backward(g, y, sums)[:3]


@lowers("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def with_bias(outs: Any, *args: Any, scale: Any) -> Any:
    q, k, v, bias, _, dropout, causal = args[:7]
    return _Attention((q, k, v), bias, dropout, causal, scale).forward(outs)


@lowers("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(outs: Any, g: Tensor, *args: Any, scale: Any) -> Any:
    q, k, v, bias, y, sums, _, _, dropout, _, causal = args
    return _Attention((q, k, v), bias, dropout, causal, scale).backward(g, y, sums)


@lowers("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(outs: Any, g: Tensor, *args: Any, scale: Any) -> Any:
    q, k, v, y, sums, _, _, bias, _, _, _, _, dropout, causal = args
    return _Attention((q, k, v), bias, dropout, causal, scale).backward(g, y, sums)[:3]
