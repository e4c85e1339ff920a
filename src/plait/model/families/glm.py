"""GLM-4: Llama with partial rotary of neighbouring features, and biases on queries, keys and values.

Its first release has the model type glm. The later one, glm4, adds a norm after attention and one after the MLP.
"""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Layer, Mlp, Norm, Rotary
from plait.model.stored import Stored


def build(config: Config) -> Architecture:
    def after(name: str) -> list[Norm]:
        return [Norm.of(config, name)] if config.model_type == "glm4" else []

    def layer(number: int) -> Layer:
        rotary = Rotary.of(config, partial=True, interleaved=True)
        attention = Attention.of(config, rotary, qkv_bias=config.attention_bias)
        return Layer.of(
            [Norm.of(config, "input_layernorm"), attention, *after("post_self_attn_layernorm")],
            [Norm.of(config, "post_attention_layernorm"), Mlp.of(config), *after("post_mlp_layernorm")],
        )

    stored = [Stored("mlp.gate_up_proj", "mlp.gate_proj", "mlp.up_proj")]
    return Architecture.of(config, layer, Norm.of(config, "model.norm"), stored=stored)
