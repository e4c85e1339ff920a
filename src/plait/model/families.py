"""What a Llama, Mistral, Qwen2 or Qwen3 config.json asks of the decoder. What it cannot honour is refused."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from plait.errors import PlaitError

# What transformers assumes for a key that the file leaves out.
_COMMON = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
FAMILIES = tuple(_DEFAULTS)
# Keys that change the computation, with the values for which they do not.
_HONOURED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "per_layer_config": ({},),
    "dual_chunk_attention_config": (),
}


class Rope(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn"]
    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveInt
    partial_rotary_factor: float = Field(1, ge=1, le=1)
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    attention_factor: float | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True


class Architecture(BaseModel):
    model_config = ConfigDict(frozen=True)

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: int = Field(gt=0, multiple_of=2)
    max_position_embeddings: PositiveInt
    rms_norm_eps: float = 1e-6
    initializer_range: float = 0.02
    attention_dropout: float = Field(0, ge=0, lt=1)
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[PositiveInt | None, ...]  # Per layer, how many tokens a token sees, itself included.
    rope: Rope


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    family = config["model_type"]
    for key, honoured in _HONOURED.items():
        if config.get(key) is not None and config[key] not in honoured:
            raise _refusal(family, f"{key} = {config[key]!r}")
    if "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        raise _refusal(family, "auto_map, which asks for the model's own code")
    given = _COMMON | _DEFAULTS[family] | dict(config)
    values = {key: value for key, value in given.items() if value is not None}
    attention_bias = family in ("llama", "qwen3") and values.get("attention_bias", False)
    try:
        values.setdefault("num_key_value_heads", values["num_attention_heads"])
        values.setdefault("head_dim", values["hidden_size"] // values["num_attention_heads"])
        values |= {
            "qkv_bias": attention_bias or family == "qwen2",
            "output_bias": attention_bias,
            "mlp_bias": family == "llama" and values.get("mlp_bias", False),
            "qk_norm": family == "qwen3",
            "windows": _windows(family, values),
            "rope": _rope(values),
        }
        architecture = Architecture.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        raise _refusal(family, f"{'.'.join(map(str, fault['loc']))} = {fault['input']!r} ({fault['msg']})") from None
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise PlaitError(f"the model's config.json holds a value that makes no sense: {error!r}") from None
    if architecture.num_attention_heads % architecture.num_key_value_heads:
        raise _refusal(family, "num_attention_heads that is not a multiple of num_key_value_heads")
    return architecture


def _windows(family: str, values: Mapping[str, Any]) -> list[int | None]:
    layers, window = values["num_hidden_layers"], values.get("sliding_window")
    if family == "llama":
        return [None] * layers
    if family == "mistral" and "layer_types" not in values:
        return [window] * layers
    if family != "mistral" and not values.get("use_sliding_window"):
        window = None
    if "layer_types" not in values:
        return [window if layer >= values["max_window_layers"] else None for layer in range(layers)]
    kinds = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    if len(values["layer_types"]) != layers or not set(values["layer_types"]) <= set(kinds):
        raise _refusal(family, f"layer_types = {values['layer_types']!r} with {layers} layers and window {window}")
    return [kinds[kind] for kind in values["layer_types"]]


def _rope(values: Mapping[str, Any]) -> dict[str, Any]:
    """Older files have rope_scaling, with `type`, beside rope_theta; newer ones have rope_parameters."""
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    rope = {key: value for key, value in given.items() if value is not None}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", values.get("rope_theta", 10000.0))
    longest, original = values["max_position_embeddings"], "original_max_position_embeddings"
    rope[original] = values.get(original, rope.get(original, longest))
    if rope["rope_type"] == "yarn":
        rope.setdefault("factor", longest / rope[original])
    return rope


def _refusal(family: str, setting: str) -> PlaitError:
    return PlaitError(f"Plait's {family} decoder cannot honour this in the model's config.json: {setting}")
