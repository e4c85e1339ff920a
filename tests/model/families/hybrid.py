from tests.model.family_cases import CALM, Case

# Over 4 ranks, the 6 value heads are cut unevenly and within a key head's group.
DELTA = CALM | {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 21,
    "shared_expert_intermediate_size": 19,
}

CASES = [
    Case("qwen3_5_text", DELTA | {"attention_bias": True, "linear_conv_kernel_dim": 3}),
    Case("qwen3_5_moe_text", DELTA | EXPERTS | {"layer_types": ["full_attention", "linear_attention"] * 2}),
    Case("qwen3_next", DELTA | EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False}, covering=True),
]
