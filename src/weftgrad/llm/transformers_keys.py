"""Every key that weftgrad knows in the files that transformers writes. Any other is refused."""

from weftgrad.llm.fields import Keys

# ---- config.json ----

CONFIG = Keys(
    followed="model_type tie_word_embeddings transformers_weights tokenizer_class eos_token_id",
    fixed={
        "quantization_config": (),
        "is_causal": (True,),
        "is_encoder_decoder": (False,),
        "add_cross_attention": (False,),
        "pruned_heads": ({},),
        "per_layer_config": ({},),
    },
    harmless={
        "the weights' shapes and dtypes say it": "vocab_size dtype torch_dtype architectures",
        "only training reads it": """
            *dropout *_pdrop initializer_range gradient_checkpointing pretraining_tp loss_type""",
        "only other heads read it": """
            id2label label2id num_labels problem_type finetuning_task summary_*""",
        "it changes how a result is reached or returned": """
            use_cache attn_implementation chunk_size_feed_forward output_* return_dict torchscript
            use_bfloat16 tf_legacy_loss use_flash_attn flash_attn base_model_*_plan
            keys_to_ignore_at_inference""",
        "only pipelines and encoder-decoders read it": """
            task_specific_params prefix is_decoder tie_encoder_decoder cross_attention_hidden_size
            sep_token_id""",
        "transformers reads it only when told to run the model's own code": "auto_map",
        "a note by the tool that saved it, which transformers does not read": """
            _* name_or_path model_name *_version unsloth_* transformers.js_config
            is_llama_config""",
    },
)
GPT2 = Keys(
    followed="""
        n_layer n_embd n_head n_positions layer_norm_epsilon
        num_hidden_layers hidden_size num_attention_heads max_position_embeddings
        activation_function""",
    fixed={
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    harmless={
        "the weights' shapes say it": "n_inner",
        "it changes only the rounding": "reorder_and_upcast_attn",
        "transformers no longer reads it": "n_ctx n_special predict_special_tokens",
    },
)
BERT = Keys(
    followed="""
        num_hidden_layers hidden_size num_attention_heads max_position_embeddings layer_norm_eps
        hidden_act""",
    fixed={"position_embedding_type": ("absolute",), "is_decoder": (False,)},
    harmless={
        "the weights' shapes say it": "intermediate_size type_vocab_size",
        "only training reads it": "*dropout_prob",
        "transformers does not read it": "directionality pooler_*",
    },
)
LLAMA = Keys(  # And all the other decoders.
    followed="""
        num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim rms_norm_eps
        max_position_embeddings hidden_act sliding_window partial_rotary_factor
        rope_parameters rope_scaling rope_theta original_max_position_embeddings""",
    fixed={"rope_interleaved": (False,), "use_mrope": (False,)},
    harmless={
        "the weights' shapes say it": "intermediate_size",
        "transformers does not read it": "max_sequence_length seq_length",
    },
)
BIASES = Keys(followed="attention_bias mlp_bias")
WINDOWS = Keys(followed="use_sliding_window max_window_layers layer_types")
SMOLLM3 = Keys(followed="no_rope_layers no_rope_layer_interval")
PHI3 = Keys(
    fixed={
        **dict.fromkeys(["attention_bias", "mlp_bias", "lm_head_bias"], (False,)),
        **dict.fromkeys(["full_attn_mod", "interpolate_factor"], (1,)),
    },
)
EXPERTS = Keys(
    followed="num_experts_per_tok",
    harmless={
        "the weights' shapes say it": "num_experts num_local_experts",
        "only training reads it": "router_aux_loss_coef router_jitter_noise",
    },
)
QWEN3_MOE = Keys(
    followed="norm_topk_prob use_sliding_window",
    fixed={"qkv_bias": (False,), "use_qk_norm": (True,), "shared_expert_intermediate_size": (0,)},
    harmless={
        "the weights say it": "moe_intermediate_size decoder_sparse_step mlp_only_layers",
        "transformers does not read it": "max_window_layers",
    },
)
GEMMA = Keys(
    followed="hidden_activation query_pre_attn_scalar final_logit_softcapping layer_types",
    fixed={"use_bidirectional_attention": (False,)},
    harmless={"transformers does not read it": "sliding_window_size"},
)
GEMMA2 = Keys(followed="attn_logit_softcapping")
GEMMA3 = Keys(
    followed="sliding_window_pattern rope_local_base_freq", fixed={"attn_logit_softcapping": ()}
)
MULTIMODAL = Keys(  # Around a nested text_config.
    followed="text_config",
    harmless={"only images need it": "vision_config mm_tokens_per_image *_token_index"},
)
ROPE_BY_LAYER = Keys(followed="sliding_attention full_attention")
ROPE = Keys(  # Within rope_parameters or rope_scaling.
    followed="""
        rope_type type rope_theta factor original_max_position_embeddings
        low_freq_factor high_freq_factor short_factor long_factor partial_rotary_factor
        beta_fast beta_slow truncate attention_factor mscale mscale_all_dim""",
    harmless={"transformers does not read it": "finetuned attn_factor extrapolation_factor"},
)

# ---- generation_config.json, or config.json in a folder without one ----

GENERATION = Keys(
    followed="""
        eos_token_id do_sample temperature top_k top_p min_p repetition_penalty no_repeat_ngram_size
        bad_words_ids suppress_tokens begin_suppress_tokens
        min_length min_new_tokens max_length max_new_tokens""",
    fixed={
        **dict.fromkeys(["num_beams", "num_beam_groups", "typical_p", "guidance_scale"], (1,)),
        **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha"], (0,)),
        **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "top_h", "max_time"], ()),
        **dict.fromkeys(["stop_strings", "sequence_bias", "force_words_ids"], ([],)),
        **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"], ()),
        "token_healing": (False,),
        "encoder_repetition_penalty": (1,),
        "encoder_no_repeat_ngram_size": (0,),
    },
    harmless={
        "there is one sequence, with a prompt": """
            bos_token_id pad_token_id decoder_start_token_id num_return_sequences""",
        "only beam search reads it": """
            early_stopping length_penalty diversity_penalty renormalize_logits low_memory""",
        "logits that are not finite raise": "remove_invalid_values",
        "it changes how a result is reached or returned": """
            use_cache cache_implementation cache_config max_cache_len compile_config disable_compile
            prefill_chunk_size output_* return_dict_in_generate *assistant* target_lookbehind
            prompt_lookup_num_tokens max_matching_ngram_size""",
        "a note by the tool that saved it, which transformers does not read": """
            _* *_version attn_implementation chat_format trust_remote_code""",
    },
)

# ---- tokenizer_config.json and special_tokens_map.json ----

TOKENIZER = Keys(
    followed="""
        tokenizer_class chat_template added_tokens_decoder *_token additional_special_tokens
        extra_special_tokens model_specific_special_tokens split_special_tokens add_prefix_space
        legacy clean_up_tokenization_spaces""",
    fixed={
        "sanitize_control_tokens": (False,),
        "fix_mistral_regex": (False,),
        "fast_tokenizer_files": (["tokenizer.json"],),
        "init_inputs": ([],),
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": (False,),
    },
    harmless={
        "tokenizer.json has the last word, in transformers too": """
            add_bos_token add_eos_token do_lower_case trim_offsets vocab_size errors sp_model_kwargs
            spaces_between_special_tokens use_default_system_prompt""",
        "a prompt is never padded or cut": """
            model_max_length max_len max_length stride padding padding_side pad_to_multiple_of
            pad_token_type_id truncation truncation_side truncation_strategy model_input_names
            return_token_type_ids""",
        "it is for parsing replies, or for a feature that is off": """
            response_schema response_template chat_control_tokens""",
        "transformers reads it only when told to run the model's own code": "auto_map",
        "a note on how it was loaded before it was saved": """
            _* *_file name_or_path backend is_local local_files_only files_loaded from_slow use_fast
            fast fast_tokenizer processor_class trust_remote_code device_map verbose unsloth_*""",
    },
)
WORD_PIECE = Keys(  # An encoder's may have these too.
    followed="do_lower_case strip_accents tokenize_chinese_chars",
    harmless={"only the tokenizers written in Python read it": "do_basic_tokenize never_split"},
)
