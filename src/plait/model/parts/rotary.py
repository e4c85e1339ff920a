"""Rotary positions, and the ways of scaling them to a longer context."""

import math
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt
from torch import Tensor

from plait.data.batch import MicroBatch
from plait.model.config import Config, Unsupported

# An old name of rope_type; a copy that nothing reads; and how images' axes share the pairs, where text has only one.
_UNREAD = "type", "max_position_embeddings", "mrope_section", "mrope_interleaved"


class Rotary(BaseModel):
    """The config's `rope_parameters`, with the values that transformers' rotary code takes for absent ones."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    dim: int  # So many of a head's features turn: the first.
    interleaved: bool = False  # A pair is two neighbours, and not one feature from each half.
    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"]
    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveInt = 1
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    attention_factor: float | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()

    @classmethod
    def of(
        cls, config: Config, layer_type: str | None = None, *, partial: bool = False, interleaved: bool = False
    ) -> "Rotary":
        """`layer_type` is for a config that has parameters for each type of layer.

        `partial` is for a family whose code in transformers heeds `partial_rotary_factor`.
        """
        given = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        values = {key: value for key, value in given.items() if key not in _UNREAD}
        if values["rope_type"] in ("yarn", "longrope"):
            original = int(values["original_max_position_embeddings"])
            values.setdefault("factor", config.max_position_embeddings / original)
        rope = cls(dim=config.head_dim, interleaved=interleaved, **values)
        rope = rope.model_copy(update={"dim": rope._turned(config.head_dim)})
        if not rope.suits(config.head_dim) or (rope.dim < config.head_dim and not partial):
            raise Unsupported(f"partial_rotary_factor = {rope.partial_rotary_factor}")
        if rope.rope_type == "longrope" and {len(rope.short_factor), len(rope.long_factor)} != {rope.dim // 2}:
            raise Unsupported(f"longrope without {rope.dim // 2} numbers in each of short_factor and long_factor")
        return rope

    def suits(self, head_dim: int) -> bool:
        """Whether whole pairs would turn in a head of that size."""
        return self._turned(head_dim) > 0 and self._turned(head_dim) % 2 == 0

    def table(self, length: int) -> Tensor:
        """Cosines and sines as [length, 2, dim / 2]. They stay in fp32: bf16 cannot tell position 256 from 257.

        With longrope, the rows for documents longer than the original context follow those for the others.
        """
        positions = torch.arange(length, dtype=torch.float32)
        if self.rope_type == "longrope":
            original, powers = self.original_max_position_embeddings, _powers(self)
            short, long = (1.0 / (torch.tensor(it) * powers) for it in (self.short_factor, self.long_factor))
            angles = torch.outer(positions[:original], short)
            angles = torch.cat((angles, torch.outer(positions, long))) if length > original else angles
        else:
            angles = torch.outer(positions, _frequencies(self))
        return torch.stack((angles.cos(), angles.sin()), 1) * _magnitude(self)

    def rows(self, batch: MicroBatch) -> Tensor:
        """Each token's row of the table.

        transformers picks longrope's factors by the longest sequence of a batch. Here each document's own length picks
        them, so that neither packing nor the layout changes anything.
        """
        original = self.original_max_position_embeddings
        if self.rope_type != "longrope" or batch.longest <= original:
            return batch.positions
        places = torch.arange(len(batch.positions), device=batch.positions.device, dtype=batch.boundaries.dtype)
        lengths = batch.boundaries.diff()[torch.searchsorted(batch.boundaries, places, right=True) - 1]
        return batch.positions + original * (lengths > original)

    def yarn_magnitude(self, weight: float = 1) -> float:
        return 1.0 if self.rope_type == "default" else 1 + 0.1 * math.log(max(self.factor, 1)) * weight

    def _turned(self, head_dim: int) -> int:
        """Proportional rotary pairs up the whole head, and gives some pairs no frequency."""
        return head_dim if self.rope_type == "proportional" else int(head_dim * self.partial_rotary_factor)


def _powers(rope: Rotary) -> Tensor:
    return rope.rope_theta ** (torch.arange(0, rope.dim, 2, dtype=torch.float32) / rope.dim)


def _frequencies(rope: Rotary) -> Tensor:
    plain = 1.0 / _powers(rope)
    if rope.rope_type == "proportional":
        return plain * (torch.arange(rope.dim // 2) < rope.partial_rotary_factor * rope.dim // 2) / rope.factor
    # Each other kind of scaling slows some share of each frequency by `factor`.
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
    if rope.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.rope_type == "longrope":
        return math.sqrt(1 + math.log(max(rope.factor, 1), rope.original_max_position_embeddings))
    if rope.mscale and rope.mscale_all_dim:
        return rope.yarn_magnitude(rope.mscale) / rope.yarn_magnitude(rope.mscale_all_dim)
    return rope.yarn_magnitude()
