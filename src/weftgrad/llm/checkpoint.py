"""A model in one common form, which the GGUF and transformers readers both produce."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from weftgrad.formats.quantized import Quantized
from weftgrad.ir.index import Size
from weftgrad.support.reading import fault
from weftgrad.tensor import Tensor

Weight = Tensor | Quantized


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings: the angle per position for each pair of features."""

    frequencies: tuple[float, ...]
    gain: float = 1
    is_interleaved: bool = False  # Neighbours are a pair. Otherwise the two halves are.


@dataclass(frozen=True)
class Architecture:
    """GPT-2 has learned positions, layer norms and GELU. With `rope` it is Llama's kind."""

    layers: int
    width: int
    heads: int
    key_heads: int
    head_size: int
    context: int
    epsilon: float
    rope: Rope | None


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


@dataclass
class Checkpoint:
    """All that is read from a model's files: architecture, weights, tokenizer and defaults."""

    name: str
    architecture: Architecture
    weights: dict[str, Weight]  # By GGUF's names, and with a row for each output.
    tokenizer: Any  # Of the `tokenizers` package.
    stop_tokens: frozenset[int]
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # As the template names them.
    decoding: Decoding = field(default_factory=Decoding)
    chat_start: int | None = None  # A token that starts a chat even if its template lacks it.


def check_weights(checkpoint: Checkpoint) -> None:
    """Raises for a weight that is missing, misshapen, or that the network would ignore."""
    a, left = checkpoint.architecture, dict(checkpoint.weights)
    if a.heads % a.key_heads or not a.head_size:
        raise fault(checkpoint.name, f"{a.heads} heads do not fit its width and key heads")

    def take(name: str, *shape: Size | None) -> Size:
        """Gives the first size, which may have been left open."""
        if (weight := left.pop(name, None)) is None:
            raise fault(checkpoint.name, f"it lacks the weight {name}")
        wanted = tuple(weight.shape[0] if n is None and weight.shape else n for n in shape)
        if weight.shape != wanted or not wanted[0]:
            raise fault(checkpoint.name, f"{name} is {weight.shape}, but its settings say {wanted}")
        if isinstance(weight, Tensor) and not (weight.dtype.is_float and weight.dtype.itemsize > 1):
            raise fault(
                checkpoint.name, f"{name} is of {weight.dtype.name}, which is not supported"
            )
        return weight.shape[0]

    def layer(name: str, *shape: Size | None) -> Size:
        outputs = take(f"{name}.weight", *shape)
        if f"{name}.bias" in left:
            take(f"{name}.bias", outputs)
        return outputs

    words = take("token_embd.weight", None, a.width)
    layer("output_norm", a.width)
    if "output.weight" in left:
        layer("output", words, a.width)
    if not a.rope:
        take("position_embd.weight", a.context, a.width)
    queries, keys = a.heads * a.head_size, a.key_heads * a.head_size
    inputs = {"q": queries, "k": keys, "v": keys} if a.rope else {"qkv": 3 * a.width}
    for name in (f"blk.{number}." for number in range(a.layers)):
        for part, size in inputs.items():
            layer(f"{name}attn_{part}", size, a.width)
        for part in "qk" * (f"{name}attn_q_norm.weight" in left):
            layer(f"{name}attn_{part}_norm", a.head_size)
        hidden = layer(name + "ffn_up", None, a.width)
        if a.rope:
            layer(name + "ffn_gate", hidden, a.width)
        layer(name + "ffn_down", a.width, hidden)
        layer(name + "attn_output", a.width, queries)
        layer(name + "attn_norm", a.width)
        layer(name + "ffn_norm", a.width)
    if left:
        raise fault(
            checkpoint.name, f"it has weights that are not known, such as {next(iter(left))}"
        )
