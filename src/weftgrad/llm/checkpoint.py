"""A model in one common form, which the GGUF and transformers readers both produce."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from weftgrad.formats.quantized import Quantized
from weftgrad.ir.index import Size
from weftgrad.support.reading import fault
from weftgrad.tensor import Tensor

Weight = Tensor | Quantized
MOST_LAYERS = 4096


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings: the angle per position for each pair of the first features."""

    frequencies: tuple[float, ...]
    gain: float = 1
    is_interleaved: bool = False  # Neighbours are a pair. Otherwise the two halves are.
    # LongRoPE: a text of more than `longest_short` tokens uses these, at all of its positions.
    long_frequencies: tuple[float, ...] = ()
    longest_short: int = 0


@dataclass(frozen=True)
class Layer:
    """What may differ between a model's layers, besides their weights."""

    rope: Rope | None
    window: int = 0  # A token sees only so many, itself included. 0 is no limit.


@dataclass(frozen=True)
class Style:
    """How a family's blocks are put together. The defaults are Llama's."""

    is_rms: bool = True  # Otherwise its norms subtract the mean.
    is_gated: bool = True
    has_position_table: bool = False
    has_head_norms: bool = False  # On queries and keys.
    has_result_norms: bool = False  # On what attention and the MLP add to the residual.
    scales_embedding: bool = False  # By the root of the width.
    is_encoder: bool = False  # A token sees later ones too, and norms follow the residual sums.


@dataclass(frozen=True)
class Architecture:
    """A transformer's sizes and settings. A soft cap of 0 is none."""

    style: Style
    layers: tuple[Layer, ...]
    width: int
    heads: int
    key_heads: int
    head_size: int
    context: int
    epsilon: float
    activation: str
    attention_scale: float
    attention_softcap: float = 0
    logit_softcap: float = 0
    experts_used: int = 0  # For each token, in the layers that have a router.
    normalizes_experts: bool = True  # The weights of those add up to 1.
    padding: int | None = None  # RoBERTa's positions skip this token, and start after its number.


@dataclass(frozen=True)
class Decoding:
    """The sampling options in a model's files. A limit of 0 is none."""

    is_random: bool = False  # Otherwise it is greedy, unless the caller asks for sampling.
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    is_temperature_last: bool = False  # After those three, as in llama.cpp.
    repetition_penalty: float = 1.0
    penalty_window: int = 0  # How many of the last tokens count as repeated.
    no_repeat_ngram: int = 0
    banned_phrases: tuple[tuple[int, ...], ...] = ()
    banned_first: tuple[int, ...] = ()
    min_tokens: int = 0
    max_tokens: int = 0
    min_length: int = 0  # These two count the prompt too.
    max_length: int = 0


@dataclass(frozen=True)
class Pooling:
    """How an encoder's outputs become one vector. The results of several modes are joined."""

    modes: tuple[str, ...] = ("mean",)
    is_normalized: bool = False
    is_lowercased: bool = False  # The text, before it is tokenised.
    longest: int = 0  # The most tokens that it is meant for, or 0 if its files do not say.


@dataclass
class Checkpoint:
    """All that is read from a model's files: architecture, weights, tokenizer and defaults."""

    name: str
    architecture: Architecture
    weights: dict[str, Weight]  # By GGUF's names, and with a row for each output.
    tokenizer: Any  # Of the `tokenizers` package.
    stop_tokens: frozenset[int] = frozenset()
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # As the template names them.
    decoding: Decoding = field(default_factory=Decoding)
    chat_start: int | None = None  # A token that starts a chat even if its template lacks it.
    pooling: Pooling = field(default_factory=Pooling)


def split_joined_weights(weights: dict[str, Weight], a: Architecture, joins_mlp: bool) -> None:
    """Some families store q, k and v as one matrix, and some the MLP's gate and up."""
    queries, keys = a.heads * a.head_size, a.key_heads * a.head_size
    for name, weight in list(weights.items()):
        rows = weight.shape[0] if weight.shape else 0
        if ".attn_qkv." in str(name) and rows == queries + 2 * keys:
            joined, sizes = "attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        elif ".ffn_up." in str(name) and joins_mlp and rows and rows % 2 == 0:
            joined, sizes = "ffn_up", dict.fromkeys(["ffn_gate", "ffn_up"], int(rows) // 2)
        else:
            continue
        del weights[name]
        first = 0
        for part, size in sizes.items():
            weights[name.replace(joined, part)] = weight[first : first + size]
            first += size


def check_weights(checkpoint: Checkpoint) -> None:
    """Raises for a weight that is missing, misshapen, or that the network would ignore."""
    a, style, left = checkpoint.architecture, checkpoint.architecture.style, {**checkpoint.weights}
    if a.heads % a.key_heads or not a.head_size:
        raise fault(checkpoint.name, f"{a.heads} heads do not fit its width and key heads")

    def take(name: str, *shape: Size | None) -> Size:
        """Gives the number of rows, which may have been left open."""
        if (weight := left.pop(name, None)) is None:
            raise fault(checkpoint.name, f"it lacks the weight {name}")
        rows = weight.shape[max(len(weight.shape) - 2, 0)] if weight.shape else 0
        wanted = tuple(rows if n is None else n for n in shape)
        if weight.shape != wanted or not rows:
            raise fault(checkpoint.name, f"{name} is {weight.shape}, but its settings say {wanted}")
        if isinstance(weight, Tensor) and not (weight.dtype.is_float and weight.dtype.itemsize > 1):
            raise fault(
                checkpoint.name, f"{name} is of {weight.dtype.name}, which is not supported"
            )
        return rows

    def layer(name: str, *shape: Size | None) -> Size:
        outputs = take(f"{name}.weight", *shape)
        if f"{name}.bias" in left and len(shape) < 3:
            take(f"{name}.bias", outputs)
        return outputs

    def mlp(name: str, *experts: Size) -> None:
        hidden = layer(name.format("up"), *experts, None, a.width)
        if style.is_gated:
            layer(name.format("gate"), *experts, hidden, a.width)
        layer(name.format("down"), *experts, a.width, hidden)

    words = take("token_embd.weight", None, a.width)
    layer("token_embd_norm" if style.is_encoder else "output_norm", a.width)
    if style.is_encoder:
        take("token_types.weight", None, a.width)
    elif "output.weight" in left:
        layer("output", words, a.width)
    if style.has_position_table:
        unused = 0 if a.padding is None else a.padding + 1
        take("position_embd.weight", a.context + unused, a.width)
    queries, keys = a.heads * a.head_size, a.key_heads * a.head_size
    for name in (f"blk.{number}." for number in range(len(a.layers))):
        for part, size in ("q", queries), ("k", keys), ("v", keys):
            layer(f"{name}attn_{part}", size, a.width)
        for part in "qk" * style.has_head_norms:
            layer(f"{name}attn_{part}_norm", a.head_size)
        layer(name + "attn_output", a.width, queries)
        if a.experts_used and f"{name}ffn_up.weight" not in left:
            if (experts := layer(name + "ffn_gate_inp", None, a.width)) < a.experts_used:
                raise fault(checkpoint.name, f"it cannot use {a.experts_used} of {experts} experts")
            mlp(name + "ffn_{}_exps", experts)
        else:
            mlp(name + "ffn_{}")
        for part in "attn", "ffn", *["post_attention", "post_ffw"] * style.has_result_norms:
            layer(f"{name}{part}_norm", a.width)
    if left:
        raise fault(
            checkpoint.name, f"it has weights that are not known, such as {next(iter(left))}"
        )
