from tests.model.family_cases import Case

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
CAPS = {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 1.5}
# transformers wants longrope's lists to fit hidden_size / heads, whatever the head_dim.
LONGROPE = {
    "hidden_size": 48,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 12,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1, 1.3, 1.7], "long_factor": [2, 3, 5]},
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.7,
}

CASES = [
    Case("gemma2", CAPS | {"sliding_window": 5, "query_pre_attn_scalar": 11, "attention_bias": True}, covering=True),
    Case("gemma3_text", {"final_logit_softcapping": 1.5}, "capped"),
    Case("phi3", LONGROPE | {"sliding_window": 14}, covering=True),
    Case("olmo3", {"sliding_window": 5, "attention_bias": True, "rope_scaling": YARN}),
    Case("granite", MULTIPLIERS | {"attention_bias": True, "mlp_bias": True}),
    Case("glm", {"attention_bias": False, "partial_rotary_factor": 0.75, "rope_scaling": YARN}),
    Case("glm4"),
    Case(
        "ministral3",
        {
            "sliding_window": 14,
            "rope_parameters": YARN | {"original_max_position_embeddings": 6, "llama_4_scaling_beta": 0.3},
        },
    ),
]
