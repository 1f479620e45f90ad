"""Each family of models, as what sets it apart from Llama. The network is the same for all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from weftgrad.llm import transformers_keys as keys
from weftgrad.llm.checkpoint import Style
from weftgrad.llm.fields import Fields, Keys

LayerRule = Callable[[Fields, int], bool]  # From the settings and a layer's number.

# From transformers' names for weights to GGUF's. * is an expert's number.
_LLAMA = {
    **{"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{"self_attn.o_proj": "attn_output", "mlp.gate_up_proj": "ffn_up"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{"mlp.gate": "ffn_gate_inp", "block_sparse_moe.gate": "ffn_gate_inp"},
    **{f"mlp.experts.*.{x}_proj": f"ffn_{x}_exps" for x in ("gate", "up", "down")},
    **{
        f"block_sparse_moe.experts.*.w{n}": f"ffn_{x}_exps"
        for n, x in enumerate(("gate", "down", "up"), 1)
    },
}
_GEMMA = _LLAMA | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GPT2 = {
    **{"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm", "lm_head": "output"},
    **{"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"},
    **{"ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"},
}
_BERT = {
    **{"word_embeddings": "token_embd", "position_embeddings": "position_embd"},
    **{"token_type_embeddings": "token_types", "LayerNorm": "token_embd_norm"},
    **{f"attention.self.{x}": f"attn_{x[0]}" for x in ("query", "key", "value")},
    **{"attention.output.dense": "attn_output", "attention.output.LayerNorm": "attn_norm"},
    **{"intermediate.dense": "ffn_up", "output.dense": "ffn_down", "output.LayerNorm": "ffn_norm"},
}


@dataclass(frozen=True)
class Family:
    """One of transformers' model types."""

    gguf: str | None  # Its architecture's name there, if weftgrad reads that.
    keys: tuple[Keys, ...]  # Of its config.json.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # For keys that the file lacks.
    aliases: Mapping[str, str] = field(default_factory=dict)  # From Llama's keys to its own.
    style: Style = field(default_factory=Style)
    names: Mapping[str, str] = field(default_factory=_LLAMA.copy)
    unused: str = ""  # A pattern for the weights that play no part here.
    biased: str = ""  # The layers that always have a bias. * is all.
    tokenizer: str = "TokenizersBackend"  # transformers' class, if the files name none.
    overrules_tokenizer: bool = False  # AutoTokenizer does, where many published files are wrong.
    # Which layers have a sliding window, unless `layer_types` says, and which have RoPE.
    slides: LayerRule = lambda settings, layer: True
    rotates: LayerRule = lambda settings, layer: True
    joins_mlp: bool = False  # `ffn_up` has the gate's rows first.
    is_transposed: bool = False  # transformers stores its matrices with a row for each input.
    norm_offset: int = 0  # transformers adds it to a norm's weight.
    is_interleaved_in_gguf: bool = False  # The converter reorders the rows of queries and keys.


def _is_late(settings: Fields, layer: int) -> bool:
    return layer >= settings.get("max_window_layers", int, 0)


def _is_local(settings: Fields, layer: int) -> bool:
    return (layer + 1) % settings.get("sliding_window_pattern", int) != 0


def _has_rope(settings: Fields, layer: int) -> bool:
    if listed := settings.tokens("no_rope_layers"):  # Despite its name, 1 means that it has.
        return bool(settings.of_layer("no_rope_layers", listed, layer))
    return (layer + 1) % settings.get("no_rope_layer_interval", int, 4) != 0


_llama = Family("llama", (keys.LLAMA, keys.BIASES, keys.WINDOWS), is_interleaved_in_gguf=True)
_qwen = Family(
    "qwen2",
    (keys.LLAMA, keys.BIASES, keys.WINDOWS),
    {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
    tokenizer="Qwen2Tokenizer",
    slides=_is_late,
)
_gemma = Family(
    "gemma2",
    (keys.LLAMA, keys.BIASES, keys.GEMMA),
    {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
    | {"query_pre_attn_scalar": 256, "tie_word_embeddings": True}
    | {"hidden_activation": "gelu_pytorch_tanh"},
    {"hidden_act": "hidden_activation"},
    Style(has_result_norms=True, scales_embedding=True),
    _GEMMA,
    tokenizer="GemmaTokenizer",
    slides=_is_local,
    norm_offset=1,
)
_bert = Family(
    None,
    (keys.BERT,),
    {"hidden_act": "gelu", "layer_norm_eps": 1e-12},
    {"rms_norm_eps": "layer_norm_eps"},
    Style(is_rms=False, is_gated=False, has_position_table=True, is_encoder=True),
    _BERT,
    unused=r"(^|\.)(pooler|cls|lm_head)\.|_ids$",
    biased="*",
    tokenizer="BertTokenizer",
    rotates=lambda settings, layer: False,
)
_roberta = replace(_bert, defaults={**_bert.defaults, "pad_token_id": 1})

FAMILIES = {  # By model_type. A GGUF file gets the first that has its architecture.
    "gpt2": Family(
        "gpt2",
        (keys.GPT2,),
        {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
        | {"tie_word_embeddings": True},
        {"num_hidden_layers": "n_layer", "hidden_size": "n_embd", "num_attention_heads": "n_head"}
        | {"max_position_embeddings": "n_positions", "rms_norm_eps": "layer_norm_epsilon"}
        | {"hidden_act": "activation_function"},
        Style(is_rms=False, is_gated=False, has_position_table=True),
        _GPT2,
        unused=r"\.attn\.(masked_)?bias$",
        biased="*",
        tokenizer="GPT2Tokenizer",
        rotates=lambda settings, layer: False,
        is_transposed=True,
    ),
    "llama": _llama,
    "mistral": replace(_llama, defaults={"sliding_window": 4096}, overrules_tokenizer=True),
    "mixtral": replace(
        _llama,
        keys=(keys.LLAMA, keys.EXPERTS),
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
        overrules_tokenizer=True,
    ),
    "smollm3": replace(
        _llama,
        gguf="smollm3",
        keys=(*_llama.keys, keys.SMOLLM3),
        defaults={"use_sliding_window": False, "rope_theta": 2e6, "tie_word_embeddings": True},
        slides=lambda settings, layer: not _has_rope(settings, layer),
        rotates=_has_rope,
    ),
    "qwen2": replace(_qwen, biased="attn_q attn_k attn_v", overrules_tokenizer=True),
    "qwen3": replace(
        _qwen,
        gguf="qwen3",
        defaults={**_qwen.defaults, "head_dim": 128},
        style=Style(has_head_norms=True),
    ),
    "qwen3_moe": replace(
        _qwen,
        gguf="qwen3moe",
        keys=(keys.LLAMA, keys.BIASES, keys.EXPERTS, keys.QWEN3_MOE),
        defaults={**_qwen.defaults, "num_experts_per_tok": 8, "norm_topk_prob": False},
        style=Style(has_head_norms=True),
        slides=lambda settings, layer: True,
    ),
    "phi3": Family(
        "phi3",
        (keys.LLAMA, keys.PHI3),
        {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
        | {"partial_rotary_factor": 1.0},
        overrules_tokenizer=True,
        joins_mlp=True,
    ),
    "gemma2": replace(
        _gemma,
        keys=(*_gemma.keys, keys.GEMMA2),
        defaults={**_gemma.defaults, "sliding_window_pattern": 2}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
    "gemma3_text": replace(
        _gemma,
        gguf="gemma3",
        keys=(*_gemma.keys, keys.GEMMA3),
        defaults={**_gemma.defaults, "sliding_window_pattern": 6, "max_position_embeddings": 131072}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        style=replace(_gemma.style, has_head_norms=True),
        unused=r"(^|\.)(vision_tower|multi_modal_projector)\.",
    ),
    "bert": _bert,
    "roberta": replace(_roberta, tokenizer="RobertaTokenizer"),
    "xlm-roberta": replace(_roberta, tokenizer="XLMRobertaTokenizer"),
}
