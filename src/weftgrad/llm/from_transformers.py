"""Reads a model's settings as transformers saves them, and gathers the rest of its files."""

from __future__ import annotations

from typing import Any

from weftgrad.llm import transformers_keys as keys
from weftgrad.llm.checkpoint import MOST_LAYERS, Architecture, Checkpoint, Decoding, Layer, Rope
from weftgrad.llm.families import FAMILIES, Family
from weftgrad.llm.fields import Fields
from weftgrad.llm.hub import Files
from weftgrad.llm.pooling_files import read_pooling
from weftgrad.llm.rope import rope_of
from weftgrad.llm.tokenizer_files import read_tokenizer
from weftgrad.llm.weight_files import read_weights
from weftgrad.support.reading import fault

ACTIVATIONS = {
    **{"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu"},
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], "gelu_tanh"),
}
_DEFAULT_TOP_K, _UNSET_LENGTH = 50, 20  # transformers' defaults, which old versions wrote out.
_SLIDING, _FULL = "sliding_attention", "full_attention"


def read_transformers(files: Files, mmap: bool) -> Checkpoint:
    config = _text_part(files.fields("config.json", is_needed=True))
    if (family := FAMILIES.get(kind := config.get("model_type", str))) is None:
        raise fault(config.name, f"its model_type is {kind!r}; weftgrad runs {', '.join(FAMILIES)}")
    tables = keys.CONFIG, *family.keys
    if files.find("generation_config.json"):  # It replaces what config.json has of the kind.
        (generation := files.fields("generation_config.json")).check(keys.GENERATION)
        config.check(*tables, keys.GENERATION.overridden())
    else:
        (generation := config).check(*tables, keys.GENERATION)
    settings = Fields({**family.defaults, **config.values}, config.name)
    architecture = _architecture(settings, family)
    tokenizer, specials, template = read_tokenizer(files, config, family)
    stops = set(generation.tokens("eos_token_id") or config.tokens("eos_token_id"))
    decoding = _decoding(generation, stops)
    if "eos_token" in specials:  # Many tuned models name the end of their turn only there.
        stops.add(tokenizer.token_to_id(specials["eos_token"]))
    weights = read_weights(files, settings, family, architecture, mmap)
    checkpoint = Checkpoint(
        files.name, architecture, weights, tokenizer, frozenset(stops), template, specials, decoding
    )
    if family.style.is_encoder:
        checkpoint.pooling = read_pooling(files)
    return checkpoint


def _text_part(config: Fields) -> Fields:
    """The larger Gemma 3 models also read images, and nest the language model's settings."""
    if config.raw("model_type") != "gemma3":
        return config
    outer = {key: x for key, x in config.values.items() if not keys.MULTIMODAL.has(key)}
    given = {key: x for key, x in outer.items() if x is not None}
    return Fields(
        config.get("text_config", dict) | given | {"model_type": "gemma3_text"}, config.name
    )


def _architecture(settings: Fields, family: Family) -> Architecture:
    def named(key: str) -> str:
        """A size's common name overrides the family's own. No other does."""
        is_size = key not in ("hidden_act", "rms_norm_eps")
        return key if is_size and settings.raw(key) is not None else family.aliases.get(key, key)

    width, heads, count, context = (
        settings.get(named(key), int)
        for key in (
            "hidden_size",
            "num_attention_heads",
            "num_hidden_layers",
            "max_position_embeddings",
        )
    )
    if count > MOST_LAYERS:
        raise settings.invalid(named("num_hidden_layers"))
    if (activation := settings.get(named("hidden_act"), str, "silu")) not in ACTIVATIONS:
        raise settings.unsupported(named("hidden_act"))
    head_size = settings.get("head_dim", int, width // heads)
    padding = settings.get("pad_token_id", int, 0) if "pad_token_id" in family.defaults else None
    return Architecture(
        family.style,
        _layers(settings, family, count, head_size, context),
        width,
        heads,
        settings.get("num_key_value_heads", int, heads),
        head_size,
        context if padding is None else context - padding - 1,
        settings.get(named("rms_norm_eps"), float, 1e-6),
        ACTIVATIONS[activation],
        settings.get("query_pre_attn_scalar", float, float(head_size or 1)) ** -0.5,
        settings.get("attn_logit_softcapping", float, 0.0),
        settings.get("final_logit_softcapping", float, 0.0),
        settings.get("num_experts_per_tok", int, 0),
        settings.get("norm_topk_prob", bool, True),
        padding,
    )


def _layers(
    settings: Fields, family: Family, count: int, head_size: int, context: int
) -> tuple[Layer, ...]:
    kinds = settings.get("layer_types", list, [])
    if not all(kind in (_FULL, _SLIDING) for kind in kinds):
        raise settings.unsupported("layer_types")
    has_switch = "use_sliding_window" in family.defaults
    is_off = has_switch and not settings.get("use_sliding_window", bool, False)
    window = 0 if is_off else settings.get("sliding_window", int, 0)
    ropes: dict[bool, Rope] = {}
    layers = []
    for number in range(count):
        slides = (
            settings.of_layer("layer_types", kinds, number) == _SLIDING
            if kinds
            else family.slides(settings, number)
        )
        if (rotates := family.rotates(settings, number)) and slides not in ropes:
            ropes[slides] = rope_of(_rope_settings(settings, family, slides), head_size, context)
        layers.append(Layer(ropes[slides] if rotates else None, window * slides))
    return tuple(layers)


def _rope_settings(settings: Fields, family: Family, slides: bool) -> Fields:
    """The older rope_scaling replaces rope_parameters whole. Model cards say to paste it in."""
    scaling, parameters = (settings.get(f"rope_{x}", dict, {}) for x in ("scaling", "parameters"))
    base = settings.get("rope_theta", float, 1e4)
    if "rope_local_base_freq" in family.defaults:  # Each kind of layer has its own.
        (by_kind := Fields(parameters, settings.name)).check(keys.ROPE_BY_LAYER)
        parameters = by_kind.get(_SLIDING, dict, {}) if slides else by_kind.get(_FULL, dict, {})
        base = settings.get("rope_local_base_freq", float) if slides else base
        parameters, scaling = parameters if slides else parameters | scaling, {}
    (given := Fields(scaling or parameters, settings.name)).check(keys.ROPE)
    rope: dict[str, Any] = {"rope_type": given.raw("type"), "rope_theta": base}
    rope |= {"partial_rotary_factor": settings.raw("partial_rotary_factor"), **given.values}
    if (lost := parameters.get("rope_theta")) not in (None, rope["rope_theta"]):
        why = f"rope_scaling replaces rope_parameters, and so loses its rope_theta of {lost!r:.20}"
        raise fault(settings.name, f"{why}: move the scaling into rope_parameters")
    if trained := settings.get(key := "original_max_position_embeddings", int, 0):
        rope[key] = trained
    if "partial_rotary_factor" not in family.defaults:
        Fields(rope, settings.name).require("partial_rotary_factor", 1)
    elif rope["rope_type"] in ("su", "yarn"):  # What Phi-3's first files called it.
        rope["rope_type"] = "longrope"
    return Fields(rope, settings.name)


def _decoding(settings: Fields, stops: set[int]) -> Decoding:
    """The decoding options. Stop tokens are never banned as bad words."""
    phrases = [
        Fields({"bad_words_ids": phrase}, settings.name).tokens("bad_words_ids")
        for phrase in settings.get("bad_words_ids", list, [])
    ]
    phrases = [x for x in phrases if x and not (len(x) == 1 and x[0] in stops)]
    is_random = settings.get("do_sample", bool, False)
    has_top_k = settings.raw("top_k") is not None
    min_tokens, max_tokens = (settings.get(f"{x}_new_tokens", int, 0) for x in ("min", "max"))
    max_length = settings.get("max_length", int, 0)
    return Decoding(
        is_random=is_random and settings.raw("temperature") != 0,
        temperature=settings.get("temperature", float, 0.0) or 1.0,
        top_k=settings.get("top_k", int, 0) if has_top_k else _DEFAULT_TOP_K * is_random,
        top_p=settings.get("top_p", float, 1.0),
        min_p=settings.get("min_p", float, 0.0),
        repetition_penalty=settings.get("repetition_penalty", float, 1.0),
        no_repeat_ngram=settings.get("no_repeat_ngram_size", int, 0),
        banned_phrases=(*phrases, *((token,) for token in settings.tokens("suppress_tokens"))),
        banned_first=settings.tokens("begin_suppress_tokens"),
        min_tokens=min_tokens,
        max_tokens=max_tokens,
        min_length=0 if min_tokens else settings.get("min_length", int, 0),
        max_length=0 if max_tokens or max_length == _UNSET_LENGTH else max_length,
    )
