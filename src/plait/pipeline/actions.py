"""The vocabulary of a schedule."""

from enum import Enum
from typing import NamedTuple


class Op(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"  # Input gradients; weight gradients too, unless the schedule has WEIGHT_GRAD actions.
    WEIGHT_GRAD = "weight_grad"
    SEND_ACTIVATION = "send_activation"  # The output of `chunk`, to the stage of chunk + 1.
    RECV_ACTIVATION = "recv_activation"  # The input of `chunk`.
    SEND_GRADIENT = "send_gradient"  # The gradient of the input of `chunk`, to the stage of chunk - 1.
    RECV_GRADIENT = "recv_gradient"  # The gradient of the output of `chunk`.
    REDUCE = "reduce"  # Start those buckets of `chunk` that have not started yet.


class Action(NamedTuple):
    """One thing that a stage does. Chunks are numbered through the whole model: chunk c lives on stage c % pp."""

    op: Op
    chunk: int
    micro_batch: int = 0
