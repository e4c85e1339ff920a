"""Rotary positions, and the ways of scaling them to a longer context."""

import math
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt
from torch import Tensor

from plait.model.config import Config


class Rotary(BaseModel):
    """The config's `rope_parameters`, with the values that transformers' rotary code takes for absent ones."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    dim: int
    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn"]
    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveInt = 1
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

    @classmethod
    def of(cls, config: Config, layer_type: str | None = None) -> "Rotary":
        """`layer_type` is for a config that has parameters for each type of layer."""
        given = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        rope = {key: value for key, value in given.items() if key != "type"}
        if rope["rope_type"] == "yarn":
            rope.setdefault("factor", config.max_position_embeddings / int(rope["original_max_position_embeddings"]))
        return cls(dim=config.head_dim, **rope)

    def table(self, length: int) -> Tensor:
        """Cosines and sines as [length, 2, dim / 2]. They stay in fp32: bf16 cannot tell position 256 from 257."""
        angles = torch.outer(torch.arange(length, dtype=torch.float32), _frequencies(self))
        return torch.stack((angles.cos(), angles.sin()), 1) * _magnitude(self)


def _frequencies(rope: Rotary) -> Tensor:
    plain = 1.0 / rope.rope_theta ** (torch.arange(0, rope.dim, 2, dtype=torch.float32) / rope.dim)
    # Each kind of scaling slows some share of each frequency by `factor`.
    if rope.rope_type == "linear":
        slowed = torch.ones_like(plain)
    elif rope.rope_type == "llama3":
        turns = plain * rope.original_max_position_embeddings / (2 * math.pi)
        slowed = (rope.high_freq_factor - turns) / max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)
    elif rope.rope_type == "yarn":
        fast, slow = (_pair_that_turns(turns, rope) for turns in (rope.beta_fast, rope.beta_slow))
        if rope.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, rope.dim - 1)
        slowed = (torch.arange(rope.dim // 2) - fast) / (slow - fast or 0.001)
    else:  # Dynamic scaling starts only past max_position_embeddings, and such lengths are refused.
        return plain
    return torch.lerp(plain, plain / rope.factor, slowed.clamp(0, 1))


def _pair_that_turns(turns: float, rope: Rotary) -> float:
    """The index of the frequency that makes so many turns over the original context."""
    return rope.dim / 2 * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)


def _magnitude(rope: Rotary) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
