"""GLM-4.5: DeepSeek-V3's experts, and ordinary attention in which half of each head turns."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.families.deepseek_v3 import feed_forward
from plait.model.parts import Attention, Layer, Norm, QkNorm, Rotary


def build(config: Config) -> Architecture:
    qk_norm = QkNorm(config.rms_norm_eps) if config.use_qk_norm else None
    attention = Attention.of(config, Rotary.of(config, partial=True), qk_norm=qk_norm, qkv_bias=config.attention_bias)

    def layer(number: int) -> Layer:
        return Layer.of(
            [Norm.of(config, "input_layernorm"), attention],
            [Norm.of(config, "post_attention_layernorm"), feed_forward(config, number)],
        )

    return Architecture.of(config, layer, Norm.of(config, "model.norm"))
