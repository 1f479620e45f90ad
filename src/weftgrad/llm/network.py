"""A transformer's forward pass, over a batch of tokens from any number of sequences.

Tokens meet only in attention, which reads each one's own sequence from the paged KV cache.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from weftgrad.ir.attention import PAGE_SIZE
from weftgrad.ir.dtype import DType
from weftgrad.ir.graph.primitives import Scatter
from weftgrad.lazy.attention import attend_paged
from weftgrad.lazy.record import apply
from weftgrad.llm.checkpoint import Architecture, Layer, Rope
from weftgrad.llm.weights import Prepared, product, values_of
from weftgrad.tensor import Tensor, dtypes
from weftgrad.transforms.outlining import Outliner

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": Tensor.silu,
    "relu": Tensor.relu,
    "gelu": lambda x: x.gelu(approximate="none"),
    "gelu_tanh": Tensor.gelu,
}


class Batch(NamedTuple):
    """The inputs of a step. Each has a row for each token, except the last."""

    tokens: Tensor
    positions: Tensor
    places: Tensor  # Where its key and value go: a page's number * PAGE_SIZE + a slot in that.
    lengths: Tensor  # How many of its sequence's tokens it sees.
    totals: Tensor  # How many its sequence has, which picks LongRoPE's frequencies.
    table: Tensor  # Its sequence's pages.
    wanted: Tensor  # The tokens whose outputs are wanted.


class Network:
    """One trace. `caches` has each layer's keys and its values, and gets their new contents."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Prepared],
        dtype: DType,
        batch: Batch,
        caches: list[Tensor],
    ) -> None:
        self.shape, self.style, self.dtype = architecture, architecture.style, dtype
        self.weights, self.batch, self.caches = weights, batch, caches
        self._outlined, self._rotations = Outliner(), dict[Rope, tuple[Tensor, Tensor]]()

    def outputs(self) -> Tensor:
        """In float32: a decoder's logits, or an encoder's last hidden states."""
        x = self.embedding()
        for number, layer in enumerate(self.shape.layers):
            name = f"blk.{number}."
            attention = partial(self.attention, name, number, layer)
            x = self.residual(x, attention, name + "attn_norm", name + "post_attention_norm")
            mlp = self.experts if f"{name}ffn_gate_inp.weight" in self.weights else self.dense
            x = self.residual(x, partial(mlp, name), name + "ffn_norm", name + "post_ffw_norm")
        x = _rows(x, self.batch.wanted)
        if self.style.is_encoder:
            return x.float()
        head = "output" if "output.weight" in self.weights else "token_embd"
        logits = self.linear(head, self.norm("output_norm", x)).float()
        return (logits / cap).tanh() * cap if (cap := self.shape.logit_softcap) else logits

    def embedding(self) -> Tensor:
        x = _rows(self.weight("token_embd.weight"), self.batch.tokens)
        if self.style.scales_embedding:
            x = x * self.shape.width**0.5
        if self.style.has_position_table:
            x = x + _rows(self.weight("position_embd.weight"), self.batch.positions)
        if self.style.is_encoder:
            x = self.norm("token_embd_norm", x + self.weight("token_types.weight")[0])
        return x.contiguous()

    def residual(
        self, x: Tensor, branch: Callable[[Tensor], Tensor], norm: str, result_norm: str
    ) -> Tensor:
        if self.style.is_encoder:
            return self.norm(norm, x + branch(x))
        y = branch(self.norm(norm, x))
        return x + (self.norm(result_norm, y) if self.style.has_result_norms else y)

    def weight(self, name: str) -> Tensor:
        return values_of(self.weights[name], self.dtype)

    def biased(self, name: str, x: Tensor) -> Tensor:
        return x + self.weight(f"{name}.bias") if f"{name}.bias" in self.weights else x

    def linear(self, name: str, x: Tensor) -> Tensor:
        return self.biased(name, self._outlined(product, x, self.weights[f"{name}.weight"]))

    def norm(self, name: str, x: Tensor) -> Tensor:
        gain = values_of(self.weights[f"{name}.weight"], dtypes.float32)
        return self.biased(
            name, self._outlined(_norm, x, gain, self.shape.epsilon, self.style.is_rms)
        )

    # ---- The MLP ----

    def mlp(self, linear: Callable[[str, Tensor], Tensor], x: Tensor) -> Tensor:
        activation, up = ACTIVATIONS[self.shape.activation], linear("up", x)
        hidden = activation(linear("gate", x)) * up if self.style.is_gated else activation(up)
        return linear("down", hidden)

    def dense(self, name: str, x: Tensor) -> Tensor:
        return self.mlp(lambda part, y: self.linear(f"{name}ffn_{part}", y), x)

    def experts(self, name: str, x: Tensor) -> Tensor:
        """Sorts the (token, expert) pairs by expert, so that each expert's rows are one group."""
        odds = self.linear(name + "ffn_gate_inp", x).float().softmax()
        shares, chosen = odds.topk(count := self.shape.experts_used)
        if self.shape.normalizes_experts:
            shares = shares / shares.sum(1, keepdim=True)
        order = chosen.flatten().argsort()
        ends = (chosen.flatten() <= Tensor.arange(odds.shape[1])[:, None]).sum(1)

        def linear(part: str, y: Tensor) -> Tensor:
            return y.grouped_mm(self.weight(f"{name}ffn_{part}_exps.weight").mT, offs=ends)

        results = _rows(self.mlp(linear, _rows(x, order // count)), order.argsort())
        results = results.reshape(*chosen.shape, self.shape.width)
        return (results * shares.cast(self.dtype).unsqueeze(2)).sum(1)

    # ---- Attention ----

    def attention(self, name: str, number: int, layer: Layer, x: Tensor) -> Tensor:
        shape, count, size = self.shape, x.shape[0], self.shape.head_size
        q, k, v = (
            self.linear(f"{name}attn_{letter}", x).reshape(count, heads, size)
            for letter, heads in zip("qkv", (shape.heads, *[shape.key_heads] * 2), strict=True)
        )
        if self.style.has_head_norms:
            q, k = self.norm(name + "attn_q_norm", q), self.norm(name + "attn_k_norm", k)
        if layer.rope:
            q, k = self.rotated(q, layer.rope), self.rotated(k, layer.rope)
        q = q.reshape(count, shape.key_heads, shape.heads // shape.key_heads, size)
        operands = q, *self.cached(number, k, v), self.batch.table, self.batch.lengths
        options = shape.attention_scale, layer.window, shape.attention_softcap
        mixed = q._result(attend_paged([y._value for y in operands], *options))
        return self.linear(name + "attn_output", mixed.flatten(1))

    def cached(self, number: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Writes the batch's keys and values, and gives the layer's pages."""
        (_, heads, size), places = k.shape, self.batch.places.unsqueeze(1)
        keys, values = self.caches[2 * number : 2 * number + 2]
        # A page's keys are transposed, so one key's features lie a page's slots apart.
        spread = (places // PAGE_SIZE * size + Tensor.arange(size)) * PAGE_SIZE + places % PAGE_SIZE
        k = k.transpose(0, 1).flatten(1)
        keys = _written(keys, spread.flatten(), k)
        values = _written(values, places, v.transpose(0, 1))
        self.caches[2 * number : 2 * number + 2] = keys, values
        return keys.reshape(heads, -1, size, PAGE_SIZE), values.reshape(heads, -1, PAGE_SIZE, size)

    def rotated(self, x: Tensor, rope: Rope) -> Tensor:
        if rope not in self._rotations:
            frequencies = Tensor(list(rope.frequencies), dtype=dtypes.float32)
            if rope.longest_short:
                is_long = self.batch.totals[:, None, None] > rope.longest_short
                long = Tensor(list(rope.long_frequencies), dtype=dtypes.float32)
                frequencies = is_long.where(long, frequencies)
            angles = self.batch.positions.float()[:, None, None] * frequencies
            cos, sin = ((y * rope.gain).contiguous() for y in (angles.cos(), angles.sin()))
            self._rotations[rope] = cos, sin
        return self._outlined(_rotated, x, *self._rotations[rope], rope.is_interleaved)


# The scheduler's indices are in range, so these two skip the checks, each of which takes a kernel.


def _rows(x: Tensor, numbers: Tensor) -> Tensor:
    return x._taken(0, numbers.unsqueeze(1).expand(-1, x.shape[1]))


def _written(cache: Tensor, places: Tensor, new: Tensor) -> Tensor:
    operands = cache, places.expand(new.shape), new
    return cache._result(apply(Scatter, [x._value for x in operands], 1, None))


def _norm(x: Tensor, gain: Tensor, epsilon: float, is_rms: bool) -> Tensor:
    y = x.float() if is_rms else x.float() - x.float().mean(-1, keepdim=True)
    return (y * (y.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gain).cast(x.dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> Tensor:
    """Turns each pair of the first features by its angle. Any others stay as they are."""
    axis, half = 2 + is_interleaved, int(cos.shape[2])
    pairs = x[..., : 2 * half].float().unflatten(2, (half, 2) if is_interleaved else (2, half))
    signs = (Tensor.arange(2) * 2 - 1).float().reshape(2, *[1] * (3 - axis))
    turned = pairs * cos.unsqueeze(axis) + pairs.flip(axis) * signs * sin.unsqueeze(axis)
    turned = turned.flatten(2).cast(x.dtype)
    return turned if 2 * half == x.shape[2] else turned.cat(x[..., 2 * half :], dim=2)
