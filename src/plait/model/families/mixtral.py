"""Mixtral: Mistral with experts in place of the MLP."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Experts, Layer, Norm, Rotary, Router
from plait.model.stored import Stored

_STORED = (
    Stored("block_sparse_moe.gate", "mlp.gate"),
    Stored("block_sparse_moe.experts.*.w1", "mlp.experts.*.gate_proj"),
    Stored("block_sparse_moe.experts.*.w3", "mlp.experts.*.up_proj"),
    Stored("block_sparse_moe.experts.*.w2", "mlp.experts.*.down_proj"),
)


def build(config: Config) -> Architecture:
    config.require(router_jitter_noise=(0,))
    attention = Attention.of(config, Rotary.of(config), window=config.sliding_window)
    router = Router.of(config, config.num_local_experts, config.num_experts_per_tok)
    experts = Experts.of(config, router, config.intermediate_size, width_key="intermediate_size")
    layer = Layer.of(
        [Norm.of(config, "input_layernorm"), attention],
        [Norm.of(config, "post_attention_layernorm"), experts],
    )
    return Architecture.of(config, lambda number: layer, Norm.of(config, "model.norm"), stored=_STORED)
