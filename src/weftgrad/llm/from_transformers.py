"""Reads a model as transformers saves it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from weftgrad.files.extras import optional
from weftgrad.files.reading import fault
from weftgrad.llm.checkpoint import Architecture, Checkpoint, Fields, Weight
from weftgrad.llm.hub import Files, text_of
from weftgrad.llm.rope import rope_of
from weftgrad.nn import state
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
_NAME = re.compile(r"(?:model\.|transformer\.)?(?:(?:layers|h)\.(\d+)\.)?(.*)\.(weight|bias)")
_DERIVED = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")  # Old checkpoints have them.


def read_transformers(files: Files, mmap: bool) -> Checkpoint:
    config = files.fields("config.json", is_needed=True)
    if (family := config.get("model_type", str)) not in FAMILIES:
        raise fault(
            config.name, f"its model_type is {family!r}; weftgrad runs {', '.join(FAMILIES)}"
        )
    config.require("quantization_config")
    architecture = _gpt2(config) if family == "gpt2" else _llama(config, family)
    tokenizer, about = (
        _tokenizer(files.need("tokenizer.json")),
        files.fields("tokenizer_config.json"),
    )
    weights = _renamed(_tensors(files, mmap), family == "gpt2")
    if config.get("tie_word_embeddings", bool, family == "gpt2"):
        if "token_embd.weight" not in weights and "output.weight" in weights:
            weights["token_embd.weight"] = weights["output.weight"]
        weights.pop("output.weight", None)
    elif "output.weight" not in weights:
        raise fault(files.name, "its embeddings are not tied, but it lacks lm_head.weight")

    specials = {
        key: text
        for key, value in about.values.items()
        if key.endswith("_token")
        and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
    }
    stops = {tokenizer.token_to_id(specials["eos_token"])} if "eos_token" in specials else set()
    for source in (config, files.fields("generation_config.json")):
        given = source.values.get("eos_token_id")
        stops.update(x for x in (given if isinstance(given, list) else [given]) if type(x) is int)
    template = _chat_template(files, about)
    return Checkpoint(
        files.name, architecture, weights, tokenizer, frozenset(stops - {None}), template, specials
    )


def _gpt2(config: Fields) -> Architecture:
    config.require("activation_function", "gelu_new", "gelu_pytorch_tanh")
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    layers, width, heads, context = (
        config.get(f"n_{x}", int) for x in ("layer", "embd", "head", "positions")
    )
    epsilon = config.get("layer_norm_epsilon", float, 1e-5)
    return Architecture(layers, width, heads, heads, width // heads, context, epsilon, None)


def _llama(config: Fields, family: str) -> Architecture:
    config.require("hidden_act", "silu")
    width, heads = config.get("hidden_size", int), config.get("num_attention_heads", int)
    head_size = config.get("head_dim", int, 128 if family == "qwen3" else width // heads)
    context = config.get("max_position_embeddings", int)
    # Earlier versions of transformers wrote these at the top, and under other names.
    scaling, parameters = (config.get(f"rope_{x}", dict, {}) for x in ("scaling", "parameters"))
    rope = {**config.values, **scaling, **parameters}
    settings = Fields({"rope_type": rope.get("type"), **rope}, config.name)
    settings.require("partial_rotary_factor", 1)
    has_window = config.get("use_sliding_window", bool, family == "mistral")
    return Architecture(
        config.get("num_hidden_layers", int),
        width,
        heads,
        config.get("num_key_value_heads", int, heads),
        head_size,
        # Up to its length, a sliding window hides nothing.
        min(context, config.get("sliding_window", int, context)) if has_window else context,
        config.get("rms_norm_eps", float, 1e-6),
        rope_of(settings, head_size, context),
    )


def _tensors(files: Files, mmap: bool) -> dict[str, Tensor]:
    formats: dict[str, Any] = {
        "model.safetensors": state.safe_load,
        "pytorch_model.bin": state.torch_load,
    }
    for name, load in formats.items():
        if path := files.find(name):
            paths = [path]
        elif files.find(f"{name}.index.json"):
            index = files.fields(f"{name}.index.json")
            shards = dict.fromkeys(map(str, index.get("weight_map", dict).values()))
            for shard in (shard for shard in shards if not re.fullmatch(r"[^/\\\0]+", shard)):
                raise fault(index.name, f"the shard {shard!r} is not in the model's folder")
            paths = [files.need(shard) for shard in shards]
        else:
            continue
        found: dict[str, Tensor] = {}
        for path in paths:
            if not isinstance(part := load(path, mmap=mmap), dict) or not all(
                isinstance(x, Tensor) for x in part.values()
            ):
                raise fault(path, "it is not a dict of tensors")
            found |= part
        return found
    raise fault(files.name, f"it has no {' or '.join(formats)}")


def _renamed(tensors: dict[str, Tensor], is_gpt2: bool) -> dict[str, Weight]:
    """One that is not known keeps its name, for the network to complain of."""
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


def _tokenizer(path: Path) -> Any:
    text, tokenizers = text_of(path), optional("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # It raises nothing narrower.
        raise fault(path, error) from None
    tokenizer.no_truncation()  # Left over from training, these would change a prompt silently.
    tokenizer.no_padding()
    return tokenizer


def _chat_template(files: Files, about: Fields) -> str | None:
    if path := files.find("chat_template.jinja"):
        return text_of(path)
    if isinstance(given := about.values.get("chat_template"), list):
        named = (x for x in given if isinstance(x, dict) and x.get("name") == "default")
        given = next(named, {}).get("template")
    return given if isinstance(given, str) else None
