"""Multi-head attention, with the arguments and the checkpoint keys of torch's layer."""

from __future__ import annotations

import math

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.nn.layers import Linear
from weftgrad.support.settings import TRAINING
from weftgrad.tensor import Tensor, dtypes


class MultiheadAttention:
    """Inputs are (length, batch, features), or with `batch_first` (batch, length, features)."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise ShapeError(f"{embed_dim} features do not divide into {num_heads} heads")
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, dropout
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        self.widths = embed_dim, kdim or embed_dim, vdim or embed_dim
        is_packed = len(set(self.widths)) == 1
        self.in_proj_weight = Tensor.glorot_uniform(3 * embed_dim, embed_dim) if is_packed else None
        if not is_packed:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
                Tensor.glorot_uniform(embed_dim, width) for width in self.widths
            )
        self.in_proj_bias = Tensor.zeros(3 * embed_dim) if bias else None
        self.bias_k, self.bias_v = (
            Tensor.normal(1, 1, embed_dim, std=embed_dim**-0.5) if add_bias_kv else None
            for _ in range(2)
        )
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        self.out_proj.bias = Tensor.zeros(embed_dim) if bias else None

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the weights, which cost nothing unless they are used.

        As in torch's layer, a bool mask is true where a key does NOT count. A float one is added.
        """
        inputs, shapes = (query, key, value), [x.shape for x in (query, key, value)]
        if any(
            x.ndim != query.ndim or x.shape[-1:] != (n,)
            for x, n in zip(inputs, self.widths, strict=True)
        ) or query.ndim not in (2, 3):
            raise ShapeError(
                f"this attention takes {self.widths} features, but the inputs are {shapes}"
            )
        q, k, v = self._projected(*map(self._batch_first, inputs))
        if q.shape[0] != k.shape[0] or k.shape != v.shape:
            raise ShapeError(
                f"the batches or the lengths of queries, keys and values differ: {shapes}"
            )
        (batch, queries, _), keys = q.shape, k.shape[1]
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        masks = self._masks(attn_mask, key_padding_mask, batch, queries, keys)
        q, k, v = (x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in (q, k, v))

        is_causal = is_causal and attn_mask is None  # With a mask, it only describes that.
        order = [_added(Tensor.ones(queries, keys, dtype=dtypes.bool).triu(1))] if is_causal else []
        mask = sum(masks + order, Tensor.zeros(queries, keys)).pad((0, k.shape[2] - keys))
        weights = (q @ k.mT / math.sqrt(q.shape[-1]) + mask).softmax().cast(v.dtype)
        if TRAINING and self.dropout:
            y = (weights := weights.dropout(self.dropout)) @ v
        elif masks or k.shape[2] != keys:
            y = q.scaled_dot_product_attention(k, v, mask)
        else:
            y = q.scaled_dot_product_attention(k, v, is_causal=is_causal)

        y = self.out_proj(y.transpose(1, 2).flatten(2))
        weights = weights.mean(1) if average_attn_weights else weights
        if query.ndim == 2:
            return y[0], weights[0] if need_weights else None
        return self._batch_first(y), weights if need_weights else None

    def _batch_first(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0) if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)

    def _projected(self, *inputs: Tensor) -> list[Tensor]:
        if self.in_proj_weight is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [x.linear(w.T, b) for x, w, b in zip(inputs, weights, biases, strict=True)]

    def _extended(self, x: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            x = x.cat(learned.cast(x.dtype).expand(x.shape[0], 1, -1), dim=1)
        return x.pad((0, 0, 0, 1)) if self.add_zero_attn else x

    def _masks(
        self, pairs: Tensor | None, padding: Tensor | None, batch: int, queries: int, keys: int
    ) -> list[Tensor]:
        """As floats that broadcast against the scores."""
        masks = []
        if pairs is not None:
            if pairs.shape not in (
                fitting := [(queries, keys), (batch * self.num_heads, queries, keys)]
            ):
                raise ShapeError(f"attn_mask has the shape {pairs.shape}, and not one of {fitting}")
            masks.append(pairs if pairs.ndim == 2 else pairs.unflatten(0, (batch, self.num_heads)))
        if padding is not None:
            if padding.shape != (batch, keys) and (1, *padding.shape) != (batch, keys):
                raise ShapeError(
                    f"key_padding_mask has the shape {padding.shape}, not {(batch, keys)}"
                )
            masks.append(padding.reshape(batch, 1, 1, keys))
        return [_added(mask) for mask in masks]


def _added(mask: Tensor) -> Tensor:
    if mask.dtype.is_int:
        raise DTypeError(f"a mask is bool, to hide keys, or float, to add; not {mask.dtype}")
    return mask.where(-math.inf, 0.0) if mask.dtype is dtypes.bool else mask
