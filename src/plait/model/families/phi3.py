"""Phi-3 and Phi-4: Llama with partial or longrope rotary, residual dropout, and linears that are stored fused."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Dropout, Layer, Mlp, Norm, Rotary
from plait.model.stored import Stored

_STORED = (
    Stored("self_attn.qkv_proj", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    Stored("mlp.gate_up_proj", "mlp.gate_proj", "mlp.up_proj"),
)


def build(config: Config) -> Architecture:
    """The config also has `embd_pdrop`, but the model in transformers has no dropout on its embedding."""

    def dropout(branch: int) -> list[Dropout]:
        return Dropout.if_any("resid_pdrop", config.resid_pdrop, branch)

    def layer(number: int) -> Layer:
        attention = Attention.of(config, Rotary.of(config, partial=True), window=config.sliding_window)
        return Layer.of(
            [Norm.of(config, "input_layernorm"), attention, *dropout(0)],
            [Norm.of(config, "post_attention_layernorm"), Mlp.of(config), *dropout(1)],
        )

    return Architecture.of(config, layer, Norm.of(config, "model.norm"), stored=_STORED)
