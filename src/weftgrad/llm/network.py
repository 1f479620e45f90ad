"""A GPT-2 or Llama decoder, with a KV cache.

Positions and token counts are symbolic, so there are two plans in all: one for prefill, which takes
the prompt in chunks, and one for decoding a single token.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence

import numpy as np

from weftgrad.formats.quantized import Quantized
from weftgrad.ir.dtype import DType
from weftgrad.ir.graph.primitives import Placeholder
from weftgrad.ir.index import Size
from weftgrad.lazy.record import stored
from weftgrad.llm.checkpoint import Checkpoint, Weight, check_weights
from weftgrad.llm.interleaved import Interleaved, has_byte_dots
from weftgrad.runtime.buffer import Mapped
from weftgrad.runtime.device import Device
from weftgrad.support import settings
from weftgrad.tensor import Tensor, dtypes
from weftgrad.tensor.arguments import Variable
from weftgrad.transforms.jit import TinyJit
from weftgrad.transforms.outlining import Outliner
from weftgrad.transforms.trees import leaves_of

PREFILL_CHUNK = 256  # Tokens. More would take memory, and be no faster.


class Network:
    """The weights, the KV cache and the jitted forward pass of one model."""

    def __init__(self, checkpoint: Checkpoint, context: int, dtype: DType, exact: bool) -> None:
        check_weights(checkpoint)
        self.shape, self.context, self.dtype = checkpoint.architecture, context, dtype
        given = checkpoint.weights  # It is emptied, to free each weight once it is narrowed.
        self.weights = {name: _prepared(given.pop(name), dtype, exact) for name in list(given)}
        for leaf in leaves_of(self.weights):
            if isinstance(leaf, Tensor):
                leaf._keep_private()
        self.vocabulary = int(self.weights["token_embd.weight"].shape[0])
        cache = self.shape.key_heads, context, self.shape.head_size
        self.caches = [
            [_uninitialized(cache, dtype) for _ in "kv"] for _ in range(self.shape.layers)
        ]
        self.rope_tables: list[Tensor] = []
        if rope := self.shape.rope:
            angles = Tensor.arange(context).float()[:, None, None] * Tensor(
                list(rope.frequencies), dtype=dtypes.float32
            )
            self.rope_tables = [
                (x * rope.gain).contiguous().realize() for x in (angles.cos(), angles.sin())
            ]
        # Prepacked weights would double the memory, and a quantised model's many times over.
        self._jitted = TinyJit(self._forward, pack_weights=False)

    def __call__(self, tokens: Sequence[int], start: int) -> Tensor:
        """The float32 logits after the last of `tokens`. The cache has `start` earlier ones."""
        position, most = Variable("position", 0, self.context - 1), min(PREFILL_CHUNK, self.context)
        with settings.Context(NO_GRAD=1, AUTOCAST="off"):
            for first in range(0, len(tokens), most):
                chunk = list(tokens[first : first + most])
                count = Variable("count", 1, most).bind(len(chunk)) if len(chunk) > 1 else 1
                padded = Tensor(
                    chunk + [0] * (most - len(chunk)) * (len(chunk) > 1), dtype=dtypes.int32
                )
                logits = self._jitted(padded, position.bind(start + first), count)
        return logits

    def _forward(self, tokens: Tensor, start: Size, count: Size) -> Tensor:
        return _Pass(self).logits(tokens, start, count)


class _Pass:
    """The layers, for one trace of the forward pass."""

    def __init__(self, network: Network) -> None:
        self.shape, self.dtype, self.weights = network.shape, network.dtype, network.weights
        self.caches, self.rope_tables = network.caches, network.rope_tables
        self._outlined = Outliner()

    def logits(self, tokens: Tensor, start: Size, count: Size) -> Tensor:
        x = self.weight("token_embd.weight")[tokens[:count]]
        if not self.shape.rope:
            x = x + self.weight("position_embd.weight")[start : start + count]
        for layer, (keys, values) in enumerate(self.caches):
            name = f"blk.{layer}."
            x = x + self.attention(name, self.norm(name + "attn_norm", x), keys, values, start)
            x = x + self.feed_forward(name, self.norm(name + "ffn_norm", x))
        head = "output" if "output.weight" in self.weights else "token_embd"
        return self.linear(head, self.norm("output_norm", x[count - 1 : count])).float().flatten()

    def weight(self, name: str) -> Tensor:
        return _values(self.weights[name], self.dtype)

    def biased(self, name: str, x: Tensor) -> Tensor:
        return x + self.weight(f"{name}.bias") if f"{name}.bias" in self.weights else x

    def linear(self, name: str, x: Tensor) -> Tensor:
        return self.biased(name, self._outlined(_product, x, self.weights[f"{name}.weight"]))

    def norm(self, name: str, x: Tensor) -> Tensor:
        x = x.float()
        if not self.shape.rope:
            x = x - x.mean(-1, keepdim=True)
        x = x * (x.square().mean(-1, keepdim=True) + self.shape.epsilon).rsqrt()
        return self.biased(name, x.cast(self.dtype) * self.weight(f"{name}.weight"))

    def feed_forward(self, name: str, x: Tensor) -> Tensor:
        up = self.linear(name + "ffn_up", x)
        hidden = self.linear(name + "ffn_gate", x).silu() * up if self.shape.rope else up.gelu()
        return self.linear(name + "ffn_down", hidden)

    def attention(self, name: str, x: Tensor, keys: Tensor, values: Tensor, start: Size) -> Tensor:
        count, shape = x.shape[0], self.shape
        if shape.rope:
            parts = [self.linear(f"{name}attn_{letter}", x) for letter in "qkv"]
        else:
            parts = list(self.linear(name + "attn_qkv", x).chunk(3, 1))
        q, k, v = (
            y.reshape(count, int(y.shape[1]) // shape.head_size, shape.head_size) for y in parts
        )
        if f"{name}attn_q_norm.weight" in self.weights:
            q, k = self.norm(name + "attn_q_norm", q), self.norm(name + "attn_k_norm", k)
        q, k, v = (
            y.transpose(0, 1) for y in (self.apply_rope(q, start), self.apply_rope(k, start), v)
        )
        end = start + count
        keys[:, start:end], values[:, start:end] = k, v
        mask = None if count == 1 else Tensor.arange(end) <= Tensor.arange(start, end)[:, None]
        mixed = q.scaled_dot_product_attention(
            keys[:, :end], values[:, :end], mask, enable_gqa=True
        )
        return self.linear(name + "attn_output", mixed.transpose(0, 1).flatten(1))

    def apply_rope(self, x: Tensor, start: Size) -> Tensor:
        if (rope := self.shape.rope) is None:
            return x
        axis, half = (3, 2)[not rope.is_interleaved], self.shape.head_size // 2
        pairs = x.float().reshape(*x.shape[:2], *((half, 2) if rope.is_interleaved else (2, half)))
        cos, sin = (table[start : start + x.shape[0]].unsqueeze(axis) for table in self.rope_tables)
        signs = (Tensor.arange(2) * 2 - 1).float().reshape(2, *[1] * (3 - axis))
        return (pairs * cos + pairs.flip(axis) * signs * sin).reshape(x.shape).cast(self.dtype)


def _values(weight: Weight | Interleaved, dtype: DType) -> Tensor:
    """In the compute dtype. The cast or dequantisation fuses into its consumer."""
    return (weight if isinstance(weight, Tensor) else weight.float()).cast(dtype)


def _product(x: Tensor, weight: Weight | Interleaved) -> Tensor:
    if isinstance(weight, Interleaved):
        return weight.linear(x).cast(x.dtype)
    return x @ _values(weight, x.dtype).T


def _uninitialized(shape: tuple[int, ...], dtype: DType) -> Tensor:
    """On a CPU its pages are committed only as they are written, and are never huge pages."""
    allocator, nbytes = Device[Device.DEFAULT].allocator, math.prod(shape) * dtype.itemsize
    if isinstance(allocator.raw, Mapped):
        pages = np.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), np.uint8)
        buffer = allocator.adopt(pages.ctypes.data, nbytes, pages)
    else:
        buffer = allocator.allocate(nbytes)
    return Tensor._of(stored(buffer, Placeholder(dtype, shape)), Device.DEFAULT)


def _prepared(weight: Weight, dtype: DType, exact: bool) -> Weight | Interleaved:
    """Casts a wider weight down. A narrower one stays, since decoding is memory-bound."""
    device = Device[Device.DEFAULT]
    if (
        isinstance(weight, Quantized)
        and len(weight.shape) == 2
        and not exact
        and has_byte_dots(device.target)
    ):
        device.allocator.free_cache()  # The weight before, in the file's layout.
        return Interleaved.of(weight, device.target)
    if isinstance(weight, Tensor) and weight.dtype.itemsize > dtype.itemsize:
        return weight.cast(dtype).realize()
    return weight
