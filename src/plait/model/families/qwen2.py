"""Qwen2: Llama with biases on queries, keys and values, and perhaps a sliding window in some layers."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Layer, Mlp, Norm, Rotary


def build(config: Config) -> Architecture:
    def layer(number: int) -> Layer:
        attention = Attention.of(config, Rotary.of(config), window=config.window(number), qkv_bias=True)
        return Layer.of(
            [Norm.of(config, "input_layernorm"), attention],
            [Norm.of(config, "post_attention_layernorm"), Mlp.of(config)],
        )

    return Architecture.of(config, layer, Norm.of(config, "model.norm"))
