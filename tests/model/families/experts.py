from tests.model.family_cases import Case

ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 13}
GROUPED = ROUTED | {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
LATENT = {"q_lora_rank": 20, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 10}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 8}

CASES = [
    Case(
        "qwen3_moe",
        ROUTED
        | {"num_experts": 5, "mlp_only_layers": [1], "attention_bias": True}
        | {"use_sliding_window": True, "sliding_window": 5},
    ),
    Case("qwen3_moe", ROUTED | {"num_experts": 7, "norm_topk_prob": True, "decoder_sparse_step": 2}, "normalised"),
    Case("mixtral", {"num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 5}),
    Case(
        "gpt_oss",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 5, "swiglu_limit": 0.7}
        | {"rope_parameters": YARN | {"truncate": False}},
        covering=True,
    ),
    Case("glm4_moe", GROUPED | {"use_qk_norm": True, "attention_bias": True, "norm_topk_prob": False}),
    Case(
        "deepseek_v3",
        GROUPED
        | LATENT
        | {"num_key_value_heads": 6, "n_shared_experts": 2}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
        covering=True,
    ),
    Case(
        "deepseek_v3",
        GROUPED | LATENT | {"num_key_value_heads": 6, "n_group": 1, "topk_group": 1, "q_lora_rank": None},
        "one-group",  # As Kimi K2 has.
    ),
]
