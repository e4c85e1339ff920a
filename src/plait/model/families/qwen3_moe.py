"""Qwen3-MoE: Qwen3 with experts in place of the MLP, and one window for all layers."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Experts, Layer, Mlp, Norm, QkNorm, Rotary, Router


def has_experts(config: Config, layer: int) -> bool:
    is_sparse = layer not in config.mlp_only_layers and config.num_experts > 0
    return is_sparse and (layer + 1) % config.decoder_sparse_step == 0


def build(config: Config) -> Architecture:
    def experts() -> Experts:
        router = Router.of(config, config.num_experts, config.num_experts_per_tok, normalise=config.norm_topk_prob)
        return Experts.of(config, router, config.moe_intermediate_size)

    def layer(number: int) -> Layer:
        attention = Attention.of(
            config,
            Rotary.of(config),
            window=config.sliding_window,
            qk_norm=QkNorm(config.rms_norm_eps),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        return Layer.of(
            [Norm.of(config, "input_layernorm"), attention],
            [Norm.of(config, "post_attention_layernorm"), experts() if has_experts(config, number) else Mlp.of(config)],
        )

    return Architecture.of(config, layer, Norm.of(config, "model.norm"))
