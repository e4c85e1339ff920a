"""Qwen3: Llama with a norm of each query and key head, and perhaps a sliding window in some layers."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Layer, Mlp, Norm, QkNorm, Rotary


def build(config: Config) -> Architecture:
    def layer(number: int) -> Layer:
        attention = Attention.of(
            config,
            Rotary.of(config),
            window=config.window(number),
            qk_norm=QkNorm(config.rms_norm_eps),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        return Layer.of(
            [Norm.of(config, "input_layernorm"), attention],
            [Norm.of(config, "post_attention_layernorm"), Mlp.of(config)],
        )

    return Architecture.of(config, layer, Norm.of(config, "model.norm"))
