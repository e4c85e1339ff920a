"""Qwen3.5, dense and with experts, and Qwen3-Next. Most layers have a gated delta rule in place of attention."""

from collections.abc import Callable

from plait.model.architecture import Architecture
from plait.model.config import Config, Unsupported
from plait.model.families.qwen3_moe import has_experts
from plait.model.parts import Attention, Experts, GatedDelta, Layer, Mlp, Norm, QkNorm, Rotary, Router, SharedExperts
from plait.model.parts.gated_delta import CONVOLUTIONS, PROJECTIONS
from plait.model.parts.part import Part
from plait.model.stored import Stored

_QKV = Stored("linear_attn.in_proj_qkv", *PROJECTIONS[:3])


def build(config: Config) -> Architecture:
    return _hybrid(config, lambda number: Mlp.of(config), _QKV)


def build_moe(config: Config) -> Architecture:
    return _hybrid(config, lambda number: _experts(config, normalise=True), _QKV)


def build_next(config: Config) -> Architecture:
    def mlp(number: int) -> Part:
        return _experts(config, normalise=config.norm_topk_prob) if has_experts(config, number) else Mlp.of(config)

    return _hybrid(
        config,
        mlp,
        Stored("linear_attn.in_proj_qkvz", *PROJECTIONS[:4], groups=config.linear_num_key_heads),
        Stored("linear_attn.in_proj_ba", *PROJECTIONS[4:], groups=config.linear_num_key_heads),
    )


def _hybrid(config: Config, mlp: Callable[[int], Part], *stored: Stored) -> Architecture:
    kinds, layers = config.layer_types, config.num_hidden_layers
    if len(kinds) != layers or not set(kinds) <= {"linear_attention", "full_attention"}:
        raise Unsupported(f"layer_types = {kinds!r} with {layers} layers")

    def norm(name: str) -> Norm:
        return Norm.of(config, name, offset=1)

    def attention() -> Attention:
        return Attention.of(
            config,
            Rotary.of(config, partial=True),
            qk_norm=QkNorm(config.rms_norm_eps, offset=1),
            output_gate=True,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )

    def layer(number: int) -> Layer:
        return Layer.of(
            [norm("input_layernorm"), GatedDelta.of(config) if kinds[number] == "linear_attention" else attention()],
            [norm("post_attention_layernorm"), mlp(number)],
        )

    convolution = Stored("linear_attn.conv1d", *CONVOLUTIONS)
    return Architecture.of(config, layer, norm("model.norm"), stored=[*stored, convolution])


def _experts(config: Config, *, normalise: bool) -> Experts:
    router = Router.of(config, config.num_experts, config.num_experts_per_tok, normalise=normalise)
    shared = SharedExperts.of(
        config,
        config.shared_expert_intermediate_size,
        "mlp.shared_expert",
        gate="mlp.shared_expert_gate",
        width_key="shared_expert_intermediate_size",
    )
    return Experts.of(config, router, config.moe_intermediate_size, shared=shared)
