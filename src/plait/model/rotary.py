"""Rotary position tables."""

import math

import torch
from torch import Tensor

from plait.model.families import Rope


def rotary_table(rope: Rope, head_dim: int, length: int) -> Tensor:
    """Cosines and sines as [length, 2, head_dim / 2]. They stay in fp32: bf16 cannot tell position 256 from 257."""
    angles = torch.outer(torch.arange(length, dtype=torch.float32), _frequencies(rope, head_dim))
    return torch.stack((angles.cos(), angles.sin()), 1) * _magnitude(rope)


def _frequencies(rope: Rope, head_dim: int) -> Tensor:
    plain = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    # Each kind of scaling slows some share of each frequency by `factor`.
    if rope.rope_type == "linear":
        slowed = torch.ones_like(plain)
    elif rope.rope_type == "llama3":
        turns = plain * rope.original_max_position_embeddings / (2 * math.pi)
        slowed = (rope.high_freq_factor - turns) / max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)
    elif rope.rope_type == "yarn":
        fast, slow = (_pair_that_turns(turns, rope, head_dim) for turns in (rope.beta_fast, rope.beta_slow))
        if rope.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, head_dim - 1)
        slowed = (torch.arange(head_dim // 2) - fast) / (slow - fast or 0.001)
    else:  # Dynamic scaling starts only past max_position_embeddings, and such lengths are refused.
        return plain
    return torch.lerp(plain, plain / rope.factor, slowed.clamp(0, 1))


def _pair_that_turns(turns: float, rope: Rope, head_dim: int) -> float:
    """The index of the frequency that makes so many turns over the original context."""
    return head_dim / 2 * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)


def _magnitude(rope: Rope) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
