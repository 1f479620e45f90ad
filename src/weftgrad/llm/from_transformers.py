"""Reads a model as transformers saves it."""

from __future__ import annotations

import re
from pathlib import Path

from weftgrad.llm import transformers_keys as keys
from weftgrad.llm.checkpoint import Architecture, Checkpoint, Decoding, Rope, Weight
from weftgrad.llm.fields import Fields
from weftgrad.llm.hub import Files
from weftgrad.llm.rope import rope_of
from weftgrad.llm.tokenizer_files import read_tokenizer
from weftgrad.nn import state
from weftgrad.support.reading import fault
from weftgrad.tensor import Tensor

FAMILIES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_GPT2_NAMES = {
    **{"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm", "lm_head": "output"},
    **{"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"},
    **{"ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"},
}
_LLAMA_NAMES = {
    **{"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}
_GPT2_SIZES = {  # And the names that override them.
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
}
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
_DEFAULT_TOP_K, _UNSET_LENGTH = 50, 20  # transformers' defaults, which old versions wrote out.
_NAME = re.compile(r"(?:model\.|transformer\.)?(?:(?:layers|h)\.(\d+)\.)?(.*)\.(weight|bias)")
_DERIVED = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")  # Old checkpoints have them.


def read_transformers(files: Files, mmap: bool) -> Checkpoint:
    config = files.fields("config.json", is_needed=True)
    if (family := config.get("model_type", str)) not in FAMILIES:
        raise fault(
            config.name, f"its model_type is {family!r}; weftgrad runs {', '.join(FAMILIES)}"
        )
    tables = keys.CONFIG, keys.GPT2 if family == "gpt2" else keys.LLAMA
    if files.find("generation_config.json"):  # It replaces what config.json has of the kind.
        (generation := files.fields("generation_config.json")).check(keys.GENERATION)
        config.check(*tables, keys.GENERATION.overridden())
    else:
        (generation := config).check(*tables, keys.GENERATION)
    architecture = _gpt2(config) if family == "gpt2" else _llama(config, family)
    tokenizer, specials, template = read_tokenizer(files, config)
    stops = set(generation.tokens("eos_token_id") or config.tokens("eos_token_id"))
    decoding = _decoding(generation, stops)
    if "eos_token" in specials:  # Many tuned models name the end of their turn only there.
        stops.add(tokenizer.token_to_id(specials["eos_token"]))

    weights = _renamed(_tensors(files, config, mmap), family == "gpt2")
    _check_optional_weights(weights, config, family)
    if config.get("tie_word_embeddings", bool, family == "gpt2"):
        _tie(weights)
    elif "output.weight" not in weights:
        raise fault(files.name, "its embeddings are not tied, but it lacks lm_head.weight")
    return Checkpoint(
        files.name, architecture, weights, tokenizer, frozenset(stops), template, specials, decoding
    )


# ---- Settings ----


def _gpt2(config: Fields) -> Architecture:
    layers, width, heads, context = (
        config.get(common if config.raw(common) is not None else own, int)
        for own, common in _GPT2_SIZES.items()
    )
    epsilon = config.get("layer_norm_epsilon", float, 1e-5)
    return Architecture(layers, width, heads, heads, width // heads, context, epsilon, None)


def _llama(config: Fields, family: str) -> Architecture:
    width, heads = config.get("hidden_size", int), config.get("num_attention_heads", int)
    head_size = config.get("head_dim", int, 128 if family == "qwen3" else width // heads)
    layers, context = (config.get(x, int) for x in ("num_hidden_layers", "max_position_embeddings"))
    return Architecture(
        layers,
        width,
        heads,
        config.get("num_key_value_heads", int, heads),
        head_size,
        # Up to its length, a sliding window hides nothing.
        min(context, _sliding_window(config, family, layers) or context),
        config.get("rms_norm_eps", float, 1e-6),
        _rope(config, head_size, context),
    )


def _sliding_window(config: Fields, family: str, layers: int) -> int:
    kinds = config.get("layer_types", list, [])
    if not all(kind in ("full_attention", "sliding_attention") for kind in kinds):
        raise config.unsupported("layer_types")
    if family.startswith("qwen"):  # Only Qwen has a switch for it, and exempt layers.
        if not config.get("use_sliding_window", bool, False):
            return 0
        first = (
            config.get("max_window_layers", int, 0) if "max_window_layers" in config.values else 28
        )
        if not ("sliding_attention" in kinds if kinds else first < layers):
            return 0
    has_default = family != "llama" and "sliding_window" not in config.values
    return config.get("sliding_window", int, 4096 if has_default else 0)


def _rope(config: Fields, head_size: int, context: int) -> Rope:
    """The older rope_scaling replaces rope_parameters whole. Model cards say to paste it in."""
    scaling, parameters = (config.get(f"rope_{x}", dict, {}) for x in ("scaling", "parameters"))
    Fields(given := scaling or parameters, config.name).check(keys.ROPE)
    rope = {"rope_type": given.get("type"), "rope_theta": config.get("rope_theta", float, 1e4)}
    rope |= given
    if (base := parameters.get("rope_theta")) not in (None, rope["rope_theta"]):
        lost = f"rope_scaling replaces rope_parameters, and so loses its rope_theta of {base!r:.20}"
        raise fault(config.name, f"{lost}: move the scaling into rope_parameters")
    if trained := config.get(key := "original_max_position_embeddings", int, 0):
        rope[key] = trained
    return rope_of(Fields(rope, config.name), head_size, context)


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


# ---- Weights ----


def _tensors(files: Files, config: Fields, mmap: bool) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for path in _weight_files(files, config):
        load = state.torch_load if path.suffix == ".bin" else state.safe_load
        if not isinstance(part := load(path, mmap=mmap), dict) or not all(
            isinstance(x, Tensor) for x in part.values()
        ):
            raise fault(path, "it is not a dict of tensors")
        found |= part
    return found


def _weight_files(files: Files, config: Fields) -> list[Path]:
    def inside(name: str, source: Fields) -> str:
        if not re.fullmatch(r"[^\\\0]+", name) or {"", ".."} & {*name.split("/")}:
            raise fault(source.name, f"the file {name!r} is not in the model's folder")
        return name

    usual = (name + end for name in _WEIGHT_FILES for end in ("", ".index.json"))
    name = config.get("transformers_weights", str, "") or next(filter(files.find, usual), None)
    if name is None:
        raise fault(files.name, f"it has no {' or '.join(_WEIGHT_FILES)}")
    if not inside(name, config).endswith(".index.json"):
        return [files.need(name)]
    index = files.fields(name, is_needed=True)
    shards = dict.fromkeys(map(str, index.get("weight_map", dict).values()))
    return [files.need(inside(shard, index)) for shard in shards]


def _renamed(tensors: dict[str, Tensor], is_gpt2: bool) -> dict[str, Weight]:
    """Under GGUF's names. An unknown weight keeps its own, for `check_weights` to report."""
    names, weights = _GPT2_NAMES if is_gpt2 else _LLAMA_NAMES, dict[str, Weight]()
    for name, tensor in tensors.items():
        if (match := _NAME.fullmatch(str(name))) and match[2] in names:
            layer, part, kind = match.groups()
            is_turned = is_gpt2 and layer is not None and tensor.ndim == 2
            weights[f"blk.{layer}." * bool(layer) + f"{names[part]}.{kind}"] = (
                tensor.T if is_turned else tensor
            )
        elif not str(name).endswith(_DERIVED):
            weights[name] = tensor
    return weights


def _check_optional_weights(weights: dict[str, Weight], config: Fields, family: str) -> None:
    """The network uses every bias and norm that it finds, so those must match the config."""
    wanted = set()
    if family == "gpt2":
        unbiased = "token_embd", "position_embd", "output"
        wanted = {f"{part}.bias" for part in _GPT2_NAMES.values() if part not in unbiased}
    if family == "qwen2":
        wanted = {f"attn_{x}.bias" for x in "qkv"}
    if family == "qwen3":
        wanted = {f"attn_{x}_norm.weight" for x in "qk"}
    if family in ("llama", "qwen3") and config.get("attention_bias", bool, False):
        wanted |= {f"attn_{x}.bias" for x in ("q", "k", "v", "output")}
    if family == "llama" and config.get("mlp_bias", bool, False):
        wanted |= {f"ffn_{x}.bias" for x in ("gate", "up", "down")}
    parts = {re.sub(r"^blk\.\d+\.", "", str(name)) for name in weights}
    found = {x for x in parts if re.fullmatch(r"\w+\.bias|attn_[qk]_norm\.weight", x)}
    # Qwen's models that were rewritten as Llama's lack that bias, which transformers takes for 0.
    for part in sorted((found ^ wanted) - (wanted & {"attn_output.bias"})):
        settings = "its model_type, attention_bias and mlp_bias"
        raise fault(config.name, f"by {settings}, it should {'not ' * (part in found)}have {part}")


def _tie(weights: dict[str, Weight]) -> None:
    """As in transformers, a head that is stored and differs is used, whatever the settings say."""
    if (head := weights.get("output.weight")) is None:
        return
    embedding = weights.setdefault("token_embd.weight", head)
    assert isinstance(head, Tensor) and isinstance(embedding, Tensor)
    if head is embedding or (head.shape == embedding.shape and head.eq(embedding).all().item()):
        del weights["output.weight"]
