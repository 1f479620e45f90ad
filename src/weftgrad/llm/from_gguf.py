"""Reads a model as llama.cpp's converter saves it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from weftgrad.files.reading import fault
from weftgrad.formats.gguf import read_gguf
from weftgrad.formats.input import InputFile
from weftgrad.llm.checkpoint import Architecture, Checkpoint, Fields, Rope, Weight
from weftgrad.llm.rope import rope_of
from weftgrad.llm.vocabulary import Vocabulary

FAMILIES = ("gpt2", "llama", "qwen2", "qwen3")
_ROPE_KEYS = {
    "rope_theta": "freq_base",
    "rope_type": "scaling.type",
    "factor": "scaling.factor",
    "original_max_position_embeddings": "scaling.original_context_length",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
}


def read_gguf_model(path: Path, mmap: bool) -> Checkpoint:
    with InputFile.open(path, mmap) as file:
        metadata, weights = read_gguf(file)
    general = Fields(metadata, path)
    if (family := general.get("general.architecture", str)) not in FAMILIES:
        raise fault(path, f"its architecture is {family!r}; weftgrad runs {', '.join(FAMILIES)}")
    if metadata.get("split.count") not in (None, 0, 1):
        raise fault(path, "it is one part of several: join them with `llama-gguf-split --merge`")
    own = Fields(metadata, path, f"{family}.")
    width, heads = own.get("embedding_length", int), own.get("attention.head_count", int)
    head_size, context = (
        own.get("attention.key_length", int, width // heads),
        own.get("context_length", int),
    )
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
    )


def _rope(own: Fields, weights: dict[str, Weight], head_size: int, context: int) -> Rope:
    own.require("rope.dimension_count", head_size)
    own.require("rope.scaling.attn_factor", 1)
    settings = {key: own.values.get(f"{own.prefix}rope.{name}") for key, name in _ROPE_KEYS.items()}
    if settings["factor"] is None:  # Older files have only this key.
        settings["factor"] = own.values.get(f"{own.prefix}rope.scale_linear")
    if settings["rope_type"] in (None, "none"):
        settings["rope_type"] = (
            "linear" if settings["factor"] and not settings["rope_type"] else None
        )
    rope = rope_of(Fields(settings, own.name), head_size, context)
    if (stored := weights.pop("rope_freqs.weight", None)) is not None:  # Llama 3's scaling.
        if stored.shape != (head_size // 2,) or not min(by := stored.float().tolist()) > 0:
            raise fault(own.name, "rope_freqs.weight does not have a factor for each frequency")
        rope = Rope(tuple(f / x for f, x in zip(rope.frequencies, by, strict=True)), rope.gain)
    # The converter puts the rows of Llama's queries and keys in that order.
    return replace(rope, is_interleaved=own.prefix == "llama.")
