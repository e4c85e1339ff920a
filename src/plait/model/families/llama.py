"""Llama: a norm before attention, and one before a SwiGLU MLP."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Layer, Mlp, Norm, Rotary


def build(config: Config) -> Architecture:
    def layer(number: int) -> Layer:
        bias = config.attention_bias
        attention = Attention.of(config, Rotary.of(config), qkv_bias=bias, output_bias=bias)
        return Layer.of(
            [Norm.of(config, "input_layernorm"), attention],
            [Norm.of(config, "post_attention_layernorm"), Mlp.of(config, bias=config.mlp_bias)],
        )

    return Architecture.of(config, layer, Norm.of(config, "model.norm"))
