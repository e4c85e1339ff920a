"""Gemma 3, text only: norms before and after attention and a GeGLU MLP, and local and global layers in turn."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Layer, Mlp, Norm, QkNorm, Rotary
from plait.ops.kernels import geglu


def build(config: Config) -> Architecture:
    config.require(
        hidden_activation=("gelu_pytorch_tanh",),
        use_bidirectional_attention=(False,),
        attn_logit_softcapping=(),  # transformers reads it, and applies no such cap.
    )

    def norm(name: str) -> Norm:
        return Norm.of(config, name, offset=1)

    def layer(number: int) -> Layer:
        window = config.window(number)
        attention = Attention.of(
            config,
            Rotary.of(config, config.layer_types[number]),
            window=window,
            qk_norm=QkNorm(config.rms_norm_eps, offset=1),
            scale=config.query_pre_attn_scalar**-0.5,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        return Layer.of(
            [norm("input_layernorm"), attention, norm("post_attention_layernorm")],
            [norm("pre_feedforward_layernorm"), Mlp.of(config, geglu), norm("post_feedforward_layernorm")],
        )

    scale, softcap = config.hidden_size**0.5, config.final_logit_softcapping
    return Architecture.of(config, layer, norm("model.norm"), embedding_scale=scale, logit_softcap=softcap)
