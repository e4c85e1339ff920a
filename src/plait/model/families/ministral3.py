"""Ministral 3: Mistral whose queries grow with their position, once that is past the original context."""

from pydantic import PositiveInt, TypeAdapter

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Layer, Mlp, Norm, Rotary


def build(config: Config) -> Architecture:
    rope = dict(config.rope_parameters)
    rate = float(rope.pop("llama_4_scaling_beta", 0))
    growth = (
        (rate, TypeAdapter(PositiveInt).validate_python(rope["original_max_position_embeddings"])) if rate else None
    )
    rotary = Rotary.of(config.model_copy(update={"rope_parameters": rope}))

    def layer(number: int) -> Layer:
        attention = Attention.of(config, rotary, window=config.sliding_window, query_growth=growth)
        return Layer.of(
            [Norm.of(config, "input_layernorm"), attention],
            [Norm.of(config, "post_attention_layernorm"), Mlp.of(config)],
        )

    return Architecture.of(config, layer, Norm.of(config, "model.norm"))
