from tests.model.family_cases import Case

ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 13}

CASES = [
    Case(
        "qwen3_moe",
        ROUTED
        | {"num_experts": 5, "mlp_only_layers": [1], "attention_bias": True}
        | {"use_sliding_window": True, "sliding_window": 5},
    ),
    Case("qwen3_moe", ROUTED | {"num_experts": 7, "norm_topk_prob": True, "decoder_sparse_step": 2}, "normalised"),
]
