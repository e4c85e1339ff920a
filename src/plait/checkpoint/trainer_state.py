"""The trainer state: all that is saved beside the weights and the optimizer's buffers."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class TrainerState:
    """Equal on every rank; rank 0's is the one that is stored."""

    step: int
    trainer: dict[str, Any]
    """Strict JSON, opaque to the checkpoint code but for the step's metrics under "record"."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """A module's persistent buffers, as small CPU copies of any dtype. They are stored with the model's weights."""
