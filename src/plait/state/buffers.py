"""A rank's three flat buffers. They are allocated once, before any weight is loaded, and never rebuilt."""

import torch
from torch import Tensor

from plait.layout.shard_plan import ShardPlan
from plait.state.ipc import allocate_shareable

STATE_ROWS = ("master", "exp_avg", "exp_avg_sq")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class FlatBuffers:
    """`parameters` in the run's precision, `gradients` in fp32, and `state`: this rank's shard of each of STATE_ROWS.

    The trained weights are always the masters, rounded. So the state and the frozen weights are all there is to save,
    and with `shareable` another process can map those two buffers.
    """

    def __init__(
        self, plan: ShardPlan, rank: int, dtype: torch.dtype, device: torch.device, *, shareable: bool = False
    ) -> None:
        self.plan = plan
        self.map = plan.map(rank)
        allocate = allocate_shareable if shareable else torch.zeros
        self.parameters = allocate(self.map.parameter_size, dtype=dtype, device=device)
        self.gradients = torch.zeros(self.map.gradient_size, dtype=torch.float32, device=device)
        rows, size = len(STATE_ROWS), self.map.state_size
        self.state = allocate(rows * size, dtype=torch.float32, device=device).view(rows, size)

    @property
    def master(self) -> Tensor:
        return self.state[0]

    def round_masters(self) -> None:
        """Set this rank's shard of the weights from its masters."""
        for it in self.map.param_ranges:
            part(self.parameters, it.flat).copy_(part(self.master, it.state))


def part(buffer: Tensor, indices: range) -> Tensor:
    return buffer[..., indices.start : indices.stop]
