"""The shapes of well-known models, as their config.json files give them."""

import json

_LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "meta-llama/Llama-3.2-1B-Instruct": _LLAMA_3
    | dict(zip(_SIZES, (2048, 8192, 16, 32), strict=True), tie_word_embeddings=True),
    "meta-llama/Llama-3.1-8B-Instruct": _LLAMA_3 | dict(zip(_SIZES, (4096, 14336, 32, 32), strict=True)),
    "meta-llama/Llama-3.1-70B-Instruct": _LLAMA_3 | dict(zip(_SIZES, (8192, 28672, 80, 64), strict=True)),
}
LLAMA_1B, LLAMA_8B, LLAMA_70B = SHAPES.values()
SMOLLM2 = {"model_type": "llama", "vocab_size": 49152, "num_key_value_heads": 3, "tie_word_embeddings": True}
SMOLLM2 |= zip(_SIZES, (576, 1536, 30, 9), strict=True)
QWEN3_30B = {"model_type": "qwen3_moe", "vocab_size": 151936, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_30B |= zip(_SIZES, (2048, 6144, 48, 32), strict=True)
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
DEEPSEEK_V3 = {"model_type": "deepseek_v3"}  # transformers' defaults are its sizes.


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
