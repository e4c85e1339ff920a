"""gpt-oss: attention with sinks, local and global in turn, and experts with biases and a clamped activation."""

from plait.model.architecture import Architecture
from plait.model.config import Config
from plait.model.parts import Attention, Experts, Layer, Norm, Rotary, Router
from plait.model.stored import Stored
from plait.ops.grouped import Glu

_GATE, _UP, _DOWN = (f"mlp.experts.*.{name}_proj" for name in ("gate", "up", "down"))
_STORED = (
    Stored("mlp.experts.gate_up_proj", f"{_GATE}.weight", f"{_UP}.weight", interleaved=True, transposed=True),
    Stored("mlp.experts.gate_up_proj_bias", f"{_GATE}.bias", f"{_UP}.bias", interleaved=True),
    Stored("mlp.experts.down_proj", f"{_DOWN}.weight", transposed=True),
    Stored("mlp.experts.down_proj_bias", f"{_DOWN}.bias"),
)


def build(config: Config) -> Architecture:
    # Older versions of transformers have these two numbers in their code, and not in the config.
    glu = Glu(slope=getattr(config, "swiglu_alpha", 1.702), offset=1.0, limit=getattr(config, "swiglu_limit", 7.0))
    router = Router.of(config, config.num_local_experts, config.num_experts_per_tok, name="mlp.router", bias=True)
    experts = Experts.of(config, router, config.intermediate_size, glu, bias=True, width_key="intermediate_size")

    def layer(number: int) -> Layer:
        attention = Attention.of(
            config,
            Rotary.of(config),
            window=config.window(number),
            sinks=True,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        return Layer.of(
            [Norm.of(config, "input_layernorm"), attention],
            [Norm.of(config, "post_attention_layernorm"), experts],
        )

    return Architecture.of(config, layer, Norm.of(config, "model.norm"), stored=_STORED)
