from tests.model.family_cases import Case

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}

CASES = [
    Case("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}),
    Case("mistral", {"sliding_window": 5}),
    Case("qwen2", WINDOW | {"max_window_layers": 2}),
    Case("qwen3", WINDOW | {"max_window_layers": 2, "attention_bias": True}),
    # No bias in attention: without rotary positions, a key's bias has only rounding for a gradient.
    Case("smollm3", WINDOW | {"no_rope_layer_interval": 2, "mlp_bias": True, "rope_parameters": YARN}),
    Case(
        "gemma3_text",
        {
            "sliding_window_pattern": 2,
            "sliding_window": 5,
            "query_pre_attn_scalar": 11,
            "attention_bias": True,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    Case("olmo2", {"attention_bias": True}, covering=True),
]
