"""Reads a model as llama.cpp's converter saves it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from weftgrad.formats.gguf import read_gguf
from weftgrad.formats.input import InputFile
from weftgrad.llm import gguf_keys as keys
from weftgrad.llm.checkpoint import Architecture, Checkpoint, Decoding, Rope, Weight
from weftgrad.llm.fields import Fields, Keys
from weftgrad.llm.rope import rope_of
from weftgrad.llm.vocabulary import Vocabulary
from weftgrad.support.reading import fault

FAMILIES = ("gpt2", "llama", "qwen2", "qwen3")
_ROPE_KEYS = {
    "rope_theta": "freq_base",
    "rope_type": "scaling.type",
    "factor": "scaling.factor",
    "original_max_position_embeddings": "scaling.original_context_length",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
    "truncate": "scaling.yarn_truncate",
    "attention_factor": "scaling.yarn_attn_factor",
}
_PENALTY_WINDOW = 64  # llama.cpp's default.


def read_gguf_model(path: Path, mmap: bool, ignored: Collection[str]) -> Checkpoint:
    with InputFile.open(path, mmap) as file:
        metadata, weights = read_gguf(file)
    general = Fields({key: x for key, x in metadata.items() if key not in ignored}, path)
    if (family := general.get("general.architecture", str)) not in FAMILIES:
        raise fault(path, f"its architecture is {family!r}; weftgrad runs {', '.join(FAMILIES)}")
    if metadata.get("split.count") not in (None, 0, 1):
        raise fault(path, "it is one part of several: join them with `llama-gguf-split --merge`")
    general.check(keys.FILE, Keys(followed=f"{family}.*"))
    (own := general.within(f"{family}.")).check(keys.NETWORK)
    width, heads = own.get("embedding_length", int), own.get("attention.head_count", int)
    head_size, context = (
        own.get("attention.key_length", int, width // heads),
        own.get("context_length", int),
    )
    own.require("attention.value_length", head_size)
    architecture = Architecture(
        own.get("block_count", int),
        width,
        heads,
        own.get("attention.head_count_kv", int, heads),
        head_size,
        min(context, own.get("attention.sliding_window", int, context)),
        own.get(f"attention.layer_norm{'_rms' * (family != 'gpt2')}_epsilon", float),
        None if family == "gpt2" else _rope(own, weights, head_size, context),
    )
    words = Vocabulary(general)
    template = general.get("tokenizer.chat_template", str, "") or None
    return Checkpoint(
        str(path),
        architecture,
        weights,
        words.tokenizer(),
        words.stops(),
        template,
        words.specials(),
        _decoding(general.within("general.sampling."), words.fields.tokens("suppress_tokens")),
        words.start(),
    )


def _decoding(settings: Fields, suppressed: tuple[int, ...]) -> Decoding:
    """A file with sampling options samples by default, since llama.cpp always does."""
    settings.check(keys.SAMPLING)
    is_given = any(settings.raw(key) is not None for key in ("temp", "top_k", "top_p", "min_p"))
    window = settings.raw("penalty_last_n")  # 0 turns the penalty off, and -1 is the whole text.
    return Decoding(
        is_random=is_given and settings.raw("temp") != 0,
        temperature=settings.get("temp", float, 0.0) or 1.0,
        top_k=0 if settings.raw("top_k") == -1 else settings.get("top_k", int, 0),
        top_p=settings.get("top_p", float, 1.0),
        min_p=settings.get("min_p", float, 0.0),
        is_temperature_last=is_given,
        repetition_penalty=1.0 if window == 0 else settings.get("penalty_repeat", float, 1.0),
        penalty_window=0
        if window in (0, -1)
        else settings.get("penalty_last_n", int, _PENALTY_WINDOW),
        banned_phrases=tuple((token,) for token in suppressed),
    )


def _rope(own: Fields, weights: dict[str, Weight], head_size: int, context: int) -> Rope:
    own.require("rope.dimension_count", head_size)
    # Below 1 it is likely a multiplier of the usual gain, which the converter writes there too.
    if own.get("rope.scaling.yarn_attn_factor", float, 1.0) < 1:
        raise own.unsupported("rope.scaling.yarn_attn_factor")
    settings = {key: own.raw(f"rope.{name}") for key, name in _ROPE_KEYS.items()}
    if settings["factor"] is None:  # Older files have only this key.
        settings["factor"] = own.raw("rope.scale_linear")
    settings["factor"] = settings["factor"] or 1.0
    kind = own.get("rope.scaling.type", str, "linear")
    settings["rope_type"] = "default" if kind == "none" else kind
    rope = rope_of(Fields(settings, own.name), head_size, context)
    rope = replace(rope, gain=rope.gain * own.get("rope.scaling.attn_factor", float, 1.0))
    if (stored := weights.pop("rope_freqs.weight", None)) is not None:  # Llama 3's scaling.
        if stored.shape != (head_size // 2,) or not min(by := stored.float().tolist()) > 0:
            raise fault(own.name, "rope_freqs.weight does not have a factor for each frequency")
        rope = Rope(tuple(f / x for f, x in zip(rope.frequencies, by, strict=True)), rope.gain)
    # The converter puts the rows of Llama's queries and keys in that order.
    return replace(rope, is_interleaved=own.prefix == "llama.")
