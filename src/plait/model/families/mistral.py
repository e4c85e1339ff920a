"""Mistral: Llama with a sliding window, in all layers unless the config lists their types."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Layer, Mlp, Norm, Rotary


def build(config: Config) -> Architecture:
    def layer(number: int) -> Layer:
        window = config.window(number) if getattr(config, "layer_types", None) else config.sliding_window
        attention = Attention.of(config, Rotary.of(config), window=window)
        return Layer.of(
            [Norm.of(config, "input_layernorm"), attention],
            [Norm.of(config, "post_attention_layernorm"), Mlp.of(config)],
        )

    return Architecture.of(config, layer, Norm.of(config, "model.norm"))
