"""Every key that weftgrad knows in a GGUF model. Any other is refused."""

from weftgrad.llm.fields import Keys

FILE = Keys(
    # The tables below have those under the family's name, general.sampling and tokenizer.ggml.
    followed="""
        general.architecture general.alignment split.* tokenizer.chat_template tokenizer.ggml.*""",
    fixed={"general.type": ("model",)},
    harmless={
        "it says who made the model, from what, and how it was quantised": """
            general.* quantize.* training.* mradermacher.* unsloth.*""",
        "only the default template is used": "tokenizer.chat_templates tokenizer.chat_template.*",
        "llama.cpp does not read it": "tokenizer.huggingface.json",
    },
)
NETWORK = Keys(  # Under the family's name.
    followed="""
        block_count context_length embedding_length attention.head_count attention.head_count_kv
        attention.key_length attention.value_length attention.sliding_window expert_used_count
        attention.layer_norm_epsilon attention.layer_norm_rms_epsilon
        rope.dimension_count rope.freq_base rope.scale_linear rope.scaling.type rope.scaling.factor
        rope.scaling.original_context_length rope.scaling.attn_factor rope.scaling.yarn_attn_factor
        rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow rope.scaling.yarn_truncate""",
    fixed={
        "attention.causal": (True,),
        "pooling_type": (0,),
        "rope.scaling.yarn_ext_factor": (1,),
        "rope.scaling.yarn_log_multiplier": (0,),
    },
    harmless={
        "the weights' shapes say it": "vocab_size expert_count *feed_forward_length",
        "llama.cpp computes nothing from it in these families": """
            rope.scaling.finetuned tensor_data_layout use_parallel_residual""",
    },
)
_GEMMA = "final_logit_softcapping attention.sliding_window_pattern rope.freq_base_swa"
BY_ARCHITECTURE = {"gemma2": Keys(f"{_GEMMA} attn_logit_softcapping"), "gemma3": Keys(_GEMMA)}
SAMPLING = Keys(  # Under general.sampling.
    followed="temp top_k top_p min_p penalty_repeat penalty_last_n",
    fixed={"mirostat": (0,), "xtc_probability": (0,), "sequence": ()},
    harmless={"its sampler is off": "mirostat_tau mirostat_eta xtc_threshold"},
)
TOKENIZER = Keys(  # Under tokenizer.ggml.
    followed="""
        model pre tokens token_type merges scores add_bos_token add_eos_token add_space_prefix
        normalizer.nfc metaspace.prepend_scheme suppress_tokens bos_token_id eos_token_id
        eot_token_id eom_token_id unknown_token_id padding_token_id seperator_token_id mask_token_id
        fim_pad_token_id fim_rep_token_id fim_sep_token_id""",
    fixed={"normalizer.lowercase": (False,), "normalizer.strip_accents": (False,)},
    harmless={
        "only infilling reads it": """
            fim_pre_token_id fim_suf_token_id fim_mid_token_id
            prefix_token_id suffix_token_id middle_token_id""",
        "llama.cpp reads it only for other kinds of vocabulary": """
            add_sep_token cls_token_id token_type_count remove_extra_whitespaces
            precompiled_charsmap""",
        "llama.cpp does not apply it to the text that it generates": "clean_spaces",
    },
)
