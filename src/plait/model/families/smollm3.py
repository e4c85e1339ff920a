"""SmolLM3: Llama with no rotary positions in some layers, and perhaps a sliding window in some."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Layer, Mlp, Norm, Rotary


def build(config: Config) -> Architecture:
    def layer(number: int) -> Layer:
        if config.window(number):  # Without this flag, transformers heeds the window in only some of its kernels.
            config.require(use_sliding_window=(True,))
        attention = Attention.of(
            config,
            Rotary.of(config) if config.no_rope_layers[number] else None,  # Despite the name, 1 means rotary.
            window=config.window(number),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        return Layer.of(
            [Norm.of(config, "input_layernorm"), attention],
            [Norm.of(config, "post_attention_layernorm"), Mlp.of(config, bias=config.mlp_bias)],
        )

    return Architecture.of(config, layer, Norm.of(config, "model.norm"))
