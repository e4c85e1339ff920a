"""Gemma 4, text only: Gemma 3's layer with wider global heads, shared KV, per-layer embeddings and experts."""

from dataclasses import replace

from plait.model.architecture import Architecture
from plait.model.config import Config, Unsupported
from plait.model.parts import Attention, Experts, Layer, Mlp, Norm, QkNorm, Rotary, Router
from plait.model.parts.chain import Chain
from plait.model.parts.layer_scalar import LayerScalar
from plait.model.parts.part import Forward, Part, Scope
from plait.model.parts.per_layer_inputs import PerLayerEmbedding, PerLayerInput
from plait.model.stored import Stored, stacked_experts
from plait.ops.grouped import GEGLU
from plait.ops.kernels import geglu

# Published files hold these even for the layers that share another's keys and values.
_UNUSED = [Stored(f"self_attn.{name}") for name in ("k_proj", "v_proj", "k_norm", "v_norm")]


def build(config: Config) -> Architecture:
    # With "vision", only an image's tokens see later ones.
    config.require(hidden_activation=("gelu_pytorch_tanh",), use_bidirectional_attention=("vision",))
    layers, width = config.num_hidden_layers, config.hidden_size_per_layer_input

    def norm(name: str) -> Norm:
        return Norm.of(config, name)

    def layer(number: int) -> Layer:
        attention, mlp = _attention(config, number), Mlp.of(config, geglu)
        if config.use_double_wide_mlp and not attention.kv_projections:
            mlp = replace(mlp, inner=2 * mlp.inner)
        feed_forward: list[Part] = [norm("pre_feedforward_layernorm"), mlp]
        if config.enable_moe_block:
            feed_forward = [_experts(config, Chain((*feed_forward, norm("post_feedforward_layernorm_1"))))]
        branches = [
            [norm("input_layernorm"), attention, norm("post_attention_layernorm")],
            [*feed_forward, norm("post_feedforward_layernorm")],
        ]
        if width:
            branches.append([PerLayerInput(config.hidden_size, width), norm("post_per_layer_input_norm")])
        return Layer.of(*branches, ending=LayerScalar())

    model = Architecture.of(
        config,
        layer,
        norm("model.norm"),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
        stored=[*stacked_experts("experts"), *(_UNUSED if config.num_kv_shared_layers else ())],
    )
    if not width:
        return model
    if (rows := config.vocab_size_per_layer_input) < config.vocab_size:
        raise Unsupported(f"vocab_size_per_layer_input = {rows}, which leaves some tokens without a row")
    options = {"layers": layers, "width": width, "rows": rows, "eps": config.rms_norm_eps}
    return replace(model, embedding=PerLayerEmbedding(**vars(model.embedding), **options))


def _attention(config: Config, number: int) -> Attention:
    """The last `num_kv_shared_layers` use the keys and values of the last layer of their type before them."""
    kind, window = config.layer_types[number], config.window(number)
    of_kind = [layer for layer, its in enumerate(config.layer_types) if its == kind]
    makers = [layer for layer in of_kind if layer < config.num_hidden_layers - config.num_kv_shared_layers]
    if not makers:
        raise Unsupported(f"num_kv_shared_layers = {config.num_kv_shared_layers}, which leaves {kind} without keys")
    own, first = (config.of_layer(it, "head_dim", "num_key_value_heads") for it in (number, of_kind[0]))
    if own != first:
        raise Unsupported(f"per_layer_config that differs between layers of {kind}")
    return Attention.of(
        own,
        Rotary.of(own, kind),
        window=window,
        scale=1,
        qk_norm=QkNorm(config.rms_norm_eps, values=True),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        kv_projections=0 if number not in makers else 1 if config.attention_k_eq_v and not window else 2,
        shared_kv=kind if makers != of_kind and number >= makers[-1] else None,
    )


def _experts(config: Config, dense: Part) -> Experts:
    """The router, the experts and the dense MLP each have their own norm of the residual stream."""
    norm = _RouterNorm("router", config.hidden_size, config.rms_norm_eps, suffix="scale")
    names = {"name": "router.proj", "expert_scales": "router.per_expert_scale"}
    return Experts.of(
        config,
        Router.of(config, config.num_experts, config.top_k_experts, norm=norm, **names),
        config.moe_intermediate_size,
        GEGLU,
        name="experts",
        shared=dense,
        input_norm=Norm.of(config, "pre_feedforward_layernorm_2"),
        output_norm=Norm.of(config, "post_feedforward_layernorm_2"),
    )


class _RouterNorm(Norm):
    def build(self, scope: Scope) -> Forward:
        norm = super().build(scope)
        return lambda x, run: norm(x, run) * self.width**-0.5
