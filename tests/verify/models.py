"""Configs with the shapes and the spellings of well-known models. Keys at their class's default are left out."""


def shape(model_type, layers, hidden, inner, heads, kv_heads, **others):
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    sizes = zip(names, (layers, hidden, inner, heads, kv_heads), strict=True)
    return {"model_type": model_type} | {name: size for name, size in sizes if size} | others


def in_vision_model(model_type, text, **others):
    return {"model_type": model_type, "text_config": text, "vision_config": {}, **others}


def pattern(kind, period, layers):
    return ([kind] * (period - 1) + ["full_attention"]) * (layers // period)


_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
_DEEPSEEK = {
    "rope_scaling": _YARN | {"beta_fast": 32, "beta_slow": 1},
    "max_position_embeddings": 163840,
    "num_nextn_predict_layers": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
}
_KIMI = {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "vocab_size": 163840}
_MROPE = {"mrope_section": [11, 11, 10], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
_QWEN_3_5 = {"rope_parameters": _MROPE | {"rope_type": "default", "rope_theta": 1e7}, "mtp_num_hidden_layers": 1}
_GEMMA_4 = {"final_logit_softcapping": 30.0, "global_head_dim": 512}
_LONGROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [1.08**n for n in range(48)]}

MODELS = {
    "Qwen3-30B-A3B": shape(
        "qwen3_moe", 48, 2048, 6144, 32, 4, head_dim=128, num_experts=128, norm_topk_prob=True, mlp_only_layers=[]
    ),
    "Mixtral-8x7B": shape("mixtral", 32, 4096, 14336, 32, 8),
    "GLM-4.5-Air": shape(
        "glm4_moe", 46, 4096, 10944, 96, 8, head_dim=128, attention_bias=True, partial_rotary_factor=0.5
    ),
    "gpt-oss-20b": shape("gpt_oss", 24, 2880, 2880, 64, 8, num_local_experts=32)
    | {"layer_types": pattern("sliding_attention", 2, 24), "quantization_config": {"quant_method": "mxfp4"}},
    "DeepSeek-V3": shape("deepseek_v3", 61, 7168, 18432, 128, 128, **_DEEPSEEK),
    "Kimi-K2": shape("kimi_k2", 61, 7168, 18432, 64, 64, **_DEEPSEEK | _KIMI),
    "Qwen3-Next-80B-A3B": shape(
        "qwen3_next", 48, 2048, 5120, 16, 2, full_attention_interval=4, partial_rotary_factor=0.25
    ),
    "Qwen3.5-27B": in_vision_model(
        "qwen3_5",
        shape("qwen3_5_text", 64, 5120, 17408, 24, 4, linear_num_value_heads=48, **_QWEN_3_5)
        | {"layer_types": pattern("linear_attention", 4, 64)},
    ),
    "Qwen3.5-35B-A3B": in_vision_model("qwen3_5_moe", shape("qwen3_5_moe_text", 40, 2048, None, 16, 2, **_QWEN_3_5)),
    "gemma-2-9b": shape("gemma2", 42, 3584, 14336, 16, 8),
    "gemma-3-27b": in_vision_model(
        "gemma3", shape("gemma3_text", 62, 5376, 21504, 32, 16, head_dim=128, sliding_window=1024)
    ),
    "gemma-4-E2B": in_vision_model(
        "gemma4",
        shape("gemma4_text", 35, 1536, 6144, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True, **_GEMMA_4)
        | {"layer_types": pattern("sliding_attention", 5, 35)},
    ),
    "gemma-4-26B-A4B": in_vision_model(
        "gemma4",
        shape("gemma4_text", 30, 2816, 2112, 16, 8, attention_k_eq_v=True, num_global_key_value_heads=2, **_GEMMA_4)
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
        | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
    ),
    "Phi-4-mini": shape("phi3", 32, 3072, 8192, 24, 8, partial_rotary_factor=0.75, rope_scaling=_LONGROPE)
    | {"original_max_position_embeddings": 4096, "max_position_embeddings": 131072, "sliding_window": 262144}
    | {"vocab_size": 200064, "tie_word_embeddings": True, "pad_token_id": 199999},
    "Olmo-3-7B": shape("olmo3", 32, 4096, 11008, 32, 32),
    "granite-3.3-8b": shape("granite", 40, 4096, 12800, 32, 8, attention_multiplier=2**-7, embedding_multiplier=12.0)
    | {"residual_multiplier": 0.22, "logits_scaling": 16.0, "tie_word_embeddings": True},
    "GLM-4-9B": shape("glm4", 40, 4096, 13696, 32, 2),
    "Ministral-3-8B": in_vision_model("mistral3", shape("ministral3", 34, 4096, 14336, 32, 8)),
}
