"""DeepSeek-V3 and Kimi K2: latent attention, a few dense layers, and then routed experts beside shared ones."""

from plait.model.architecture import Architecture
from plait.model.config import Config, Unsupported
from plait.model.parts import Experts, LatentAttention, Layer, Mlp, Norm, Router, SharedExperts


def feed_forward(config: Config, layer: int) -> Mlp | Experts:
    if layer < config.first_k_dense_replace:
        return Mlp.of(config)
    # DeepSeek's own code reads these. transformers' has no other kind.
    config.require(scoring_func=("sigmoid",), topk_method=("noaux_tc",), moe_layer_freq=(1,))
    if config.n_shared_experts < 1:
        raise Unsupported(f"n_shared_experts = {config.n_shared_experts}")
    router = Router.of(
        config,
        config.n_routed_experts,
        config.num_experts_per_tok,
        normalise=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        sigmoid=True,
        groups=(config.n_group, config.topk_group),
    )
    inner = config.moe_intermediate_size
    return Experts.of(config, router, inner, shared=SharedExperts.of(config, inner * config.n_shared_experts))


def build(config: Config) -> Architecture:
    def layer(number: int) -> Layer:
        return Layer.of(
            [Norm.of(config, "input_layernorm"), LatentAttention.of(config)],
            [Norm.of(config, "post_attention_layernorm"), feed_forward(config, number)],
        )

    return Architecture.of(config, layer, Norm.of(config, "model.norm"))
