"""The families that Plait's own decoder trains on every axis. Each file builds an `Architecture` from a config."""

from collections.abc import Callable, Mapping
from typing import Any

from plait.checkpoint.hf.quantized import check_quantization, without_quantization
from plait.model.architecture import Architecture
from plait.model.config import Config, explaining_refusals, resolve
from plait.model.families import (
    deepseek_v3,
    gemma2,
    gemma3,
    gemma4,
    glm,
    glm4_moe,
    gpt_oss,
    granite,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from plait.model.wrappers import ALIASES, WRAPPERS

# By the `model_type` of config.json.
FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "llama": llama.build,
    "mistral": mistral.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_moe": qwen3_moe.build,
    "qwen3_next": qwen3_5.build_next,
    "qwen3_5_text": qwen3_5.build,
    "qwen3_5_moe_text": qwen3_5.build_moe,
    "mixtral": mixtral.build,
    "glm4_moe": glm4_moe.build,
    "gpt_oss": gpt_oss.build,
    "deepseek_v3": deepseek_v3.build,
    "smollm3": smollm3.build,
    "gemma3_text": gemma3.build,
    "gemma4_text": gemma4.build,
    "olmo2": olmo2.build,
    "olmo3": olmo3.build,
    "gemma2": gemma2.build,
    "phi3": phi3.build,
    "granite": granite.build,
    "glm": glm.build,
    "glm4": glm.build,
    "ministral3": ministral3.build,
}
# What the decoder cannot honour in these is refused. A model of any other family then trains through its own class.
NO_FALLBACK = ("llama", "mistral", "qwen2", "qwen3")


def has_family(stored: Mapping[str, Any]) -> bool:
    """Whether the model of this config.json, or the text model inside it, is of one of the families."""
    kind, text = stored["model_type"], stored.get("text_config")
    if kind in WRAPPERS:
        kind = text.get("model_type") if isinstance(text, dict) else None
    return kind is None or ALIASES.get(str(kind), str(kind)) in FAMILIES  # Each wrapper's default is one of them.


def resolve_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """This may import transformers. `build_architecture` never does."""
    check_quantization(stored)
    with explaining_refusals(stored["model_type"]):
        return resolve(without_quantization(stored))


def build_architecture(resolved: Mapping[str, Any]) -> Architecture:
    with explaining_refusals(resolved["model_type"]):
        return FAMILIES[resolved["model_type"]](Config.model_validate(resolved))


def read_architecture(stored: Mapping[str, Any]) -> Architecture:
    """From the contents of a config.json."""
    return build_architecture(resolve_config(stored))
