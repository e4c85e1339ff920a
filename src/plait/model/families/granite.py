"""Granite: Llama with constant factors on the embedding, the scores, each branch's result and the logits."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Layer, Mlp, Multiplier, Norm, Rotary


def build(config: Config) -> Architecture:
    def layer(number: int) -> Layer:
        bias, scale = config.attention_bias, config.attention_multiplier
        attention = Attention.of(config, Rotary.of(config), scale=scale, qkv_bias=bias, output_bias=bias)
        multiplier = Multiplier(config.residual_multiplier)
        return Layer.of(
            [Norm.of(config, "input_layernorm"), attention, multiplier],
            [Norm.of(config, "post_attention_layernorm"), Mlp.of(config, bias=config.mlp_bias), multiplier],
        )

    return Architecture.of(
        config,
        layer,
        Norm.of(config, "model.norm"),
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
