"""OLMo 2: a norm after attention and after the MLP, none before, and norms of queries and keys across all heads."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Layer, Mlp, Norm, QkNorm, Rotary


def build(config: Config) -> Architecture:
    def layer(number: int) -> Layer:
        bias, qk_norm = config.attention_bias, QkNorm(config.rms_norm_eps, all_heads=True)
        attention = Attention.of(config, Rotary.of(config), qk_norm=qk_norm, qkv_bias=bias, output_bias=bias)
        return Layer.of(
            [attention, Norm.of(config, "post_attention_layernorm")],
            [Mlp.of(config), Norm.of(config, "post_feedforward_layernorm")],
        )

    return Architecture.of(config, layer, Norm.of(config, "model.norm"))
