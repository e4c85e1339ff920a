from tests.model.family_cases import CALM, Case
from tests.train.runs import VOCAB

LOCAL, GLOBAL = "sliding_attention", "full_attention"
ALL_SIZES = CALM | {
    "layer_types": [LOCAL, GLOBAL] * 2,
    "sliding_window": 5,
    "global_head_dim": 16,
    "final_logit_softcapping": 2.0,
}
# As E2B and E4B. With four chunks, keys and values pass through a stage that does not use them.
SMALL = ALL_SIZES | {
    "num_hidden_layers": 6,
    "layer_types": [LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL, GLOBAL],
    "num_kv_shared_layers": 4,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": VOCAB + 2,
    "attention_bias": True,
}
# As 31B.
LARGE = ALL_SIZES | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "use_bidirectional_attention": "vision",
}
# As 26B-A4B.
EXPERTS = LARGE | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 12}

CASES = [
    Case("gemma4_text", SMALL, "small", covering=True),
    Case("gemma4_text", LARGE, "large"),
    Case("gemma4_text", EXPERTS),
]
