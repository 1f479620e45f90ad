"""Reads a model as llama.cpp's converter saves it, in one file or split into several."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from weftgrad.formats.gguf import read_gguf
from weftgrad.formats.input import InputFile
from weftgrad.llm import gguf_keys as keys
from weftgrad.llm.checkpoint import (
    MOST_LAYERS,
    Architecture,
    Checkpoint,
    Decoding,
    Layer,
    Rope,
    Weight,
    split_joined_weights,
)
from weftgrad.llm.families import FAMILIES, Family
from weftgrad.llm.fields import Fields, Keys
from weftgrad.llm.from_transformers import ACTIVATIONS
from weftgrad.llm.rope import rope_of
from weftgrad.llm.vocabulary import Vocabulary
from weftgrad.support.reading import fault

_FAMILIES = {x.gguf: x for x in reversed(FAMILIES.values()) if x.gguf}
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
# Gemma's largest models scale their scores by the width of a head's share of the residual. No key
# says so, and llama.cpp knows them by their layers.
_SCALED_BY_WIDTH = {("gemma2", 46), ("gemma3", 62)}
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


def read_gguf_model(
    name: str, locate: Callable[[str], Path], mmap: bool, ignored: Collection[str]
) -> Checkpoint:
    """`locate` finds a file by its name, and may download it."""
    path, metadata, weights = _all_parts(name, locate, mmap)
    general = Fields({key: x for key, x in metadata.items() if key not in ignored}, path)
    if (family := _FAMILIES.get(kind := general.get("general.architecture", str))) is None:
        known = ", ".join(sorted(_FAMILIES))
        raise fault(path, f"its architecture is {kind!r}; weftgrad runs {known}")
    general.check(keys.FILE, Keys(followed=f"{kind}.*"))
    (own := general.within(f"{kind}.")).check(keys.NETWORK, keys.BY_ARCHITECTURE.get(kind, Keys()))
    architecture = _architecture(own, family, weights)
    split_joined_weights(weights, architecture, family.joins_mlp)
    words = Vocabulary(general)
    return Checkpoint(
        str(path),
        architecture,
        weights,
        words.tokenizer(),
        words.stops(),
        general.get("tokenizer.chat_template", str, "") or None,
        words.specials(),
        _decoding(general.within("general.sampling."), words.fields.tokens("suppress_tokens")),
        words.start(),
    )


def _all_parts(
    name: str, locate: Callable[[str], Path], mmap: bool
) -> tuple[Path, dict[str, Any], dict[str, Weight]]:
    """Any part may be named. The first has the settings, and each has some of the weights."""

    def read(name: str) -> tuple[Path, dict[str, Any], dict[str, Weight]]:
        with InputFile.open(path := locate(name), mmap) as file:
            return path, *read_gguf(file)

    path, metadata, weights = given = read(name)
    if (count := Fields(metadata, path).get("split.count", int, 0)) < 2:
        return given
    if not (match := _PART.fullmatch(name)) or int(match[3]) != count:
        raise fault(
            path, f"it is one of {count} parts, but is not named *-00001-of-{count:05}.gguf"
        )
    names = [f"{match[1]}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]
    parts = [given if own == name else read(own) for own in names]
    weights = {key: x for _, _, own in parts for key, x in own.items()}
    for number, (part, own, _) in enumerate(parts):
        said = [own.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if said != [number, count, len(weights)] or sum(len(x[2]) for x in parts) != len(weights):
            raise fault(part, f"it is not part {number + 1} of the same model as {path.name}")
    return parts[0][0], parts[0][1], weights


def _architecture(own: Fields, family: Family, weights: dict[str, Weight]) -> Architecture:
    width, heads = own.get("embedding_length", int), own.get("attention.head_count", int)
    count, context = own.get("block_count", int), own.get("context_length", int)
    if count > MOST_LAYERS:
        raise own.invalid("block_count")
    head_size = own.get("attention.key_length", int, width // heads)
    own.require("attention.value_length", head_size)
    defaults = Fields(family.defaults, own.name)
    scaled_by = width / heads if (family.gguf, count) in _SCALED_BY_WIDTH else head_size
    attention_softcap, logit_softcap = (
        own.get(key, float, defaults.get(key, float, 0.0))
        for key in ("attn_logit_softcapping", "final_logit_softcapping")
    )
    return Architecture(
        family.style,
        _layers(own, family, count, _rope(own, family, weights, head_size, context)),
        width,
        heads,
        own.get("attention.head_count_kv", int, heads),
        head_size,
        context,
        own.get(f"attention.layer_norm{'_rms' * family.style.is_rms}_epsilon", float),
        ACTIVATIONS[defaults.get(family.aliases.get("hidden_act", "hidden_act"), str, "silu")],
        (scaled_by or 1) ** -0.5,
        attention_softcap,
        logit_softcap,
        own.get("expert_used_count", int, 0),
    )


def _layers(own: Fields, family: Family, count: int, rope: Rope) -> tuple[Layer, ...]:
    """Which layers slide or rotate is mostly not in the file, and follows from the family."""
    window = own.get("attention.sliding_window", int, 4096 * (family.gguf == "gemma2"))
    defaults, key = {**family.defaults}, "attention.sliding_window_pattern"
    listed = own.get(key, list) if type(own.raw(key)) is list else []
    if not listed and own.raw(key) is not None:
        defaults["sliding_window_pattern"] = own.get(key, int)
    settings, local = Fields(defaults, own.name), rope
    if base := own.get("rope.freq_base_swa", float, defaults.get("rope_local_base_freq", 0.0)):
        local = rope_of(Fields({"rope_theta": base}, own.name), 2 * len(rope.frequencies), 0)
    layers = []
    for number in range(count):
        slides = own.of_layer(key, listed, number) if listed else family.slides(settings, number)
        turns = local if slides and window else rope
        layers.append(
            Layer(turns if family.rotates(settings, number) else None, window * bool(slides))
        )
    return tuple(layers)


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


def _rope(
    own: Fields, family: Family, weights: dict[str, Weight], head_size: int, context: int
) -> Rope:
    if family.style.has_position_table:
        return Rope(())
    if (turned := own.get("rope.dimension_count", int, head_size)) > head_size:
        raise own.invalid("rope.dimension_count")
    # Below 1 it is likely a multiplier of the usual gain, which the converter writes there too.
    if own.get("rope.scaling.yarn_attn_factor", float, 1.0) < 1:
        raise own.unsupported("rope.scaling.yarn_attn_factor")
    settings = {key: own.raw(f"rope.{name}") for key, name in _ROPE_KEYS.items()}
    if settings["factor"] is None:  # Older files have only this key.
        settings["factor"] = own.raw("rope.scale_linear")
    settings["factor"] = settings["factor"] or 1.0
    kind = own.get("rope.scaling.type", str, "linear")
    settings["rope_type"] = "default" if kind == "none" else kind
    rope = rope_of(Fields(settings, own.name), turned, context)
    rope = replace(rope, gain=rope.gain * own.get("rope.scaling.attn_factor", float, 1.0))

    def slowed(name: str) -> tuple[float, ...]:
        if (stored := weights.pop(f"{name}.weight", None)) is None:
            return ()
        if stored.shape != (turned // 2,) or not min(by := stored.float().tolist()) > 0:
            raise fault(own.name, f"{name}.weight does not have a factor for each frequency")
        return tuple(f / x for f, x in zip(rope.frequencies, by, strict=True))

    long = slowed("rope_factors_long")
    return Rope(
        slowed("rope_freqs") or slowed("rope_factors_short") or rope.frequencies,
        rope.gain,
        family.is_interleaved_in_gguf,
        long,
        own.get("rope.scaling.original_context_length", int) if long else 0,
    )
