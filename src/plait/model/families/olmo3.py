"""OLMo 3: OLMo 2 with a sliding window in most layers, and rotary parameters for each type of layer."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Layer, Mlp, Norm, QkNorm, Rotary


def build(config: Config) -> Architecture:
    def layer(number: int) -> Layer:
        window = config.window(number)
        attention = Attention.of(
            config,
            Rotary.of(config, config.layer_types[number]),
            window=window,
            qk_norm=QkNorm(config.rms_norm_eps, all_heads=True),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        return Layer.of(
            [attention, Norm.of(config, "post_attention_layernorm")],
            [Mlp.of(config), Norm.of(config, "post_feedforward_layernorm")],
        )

    return Architecture.of(config, layer, Norm.of(config, "model.norm"))
