"""A rank's three flat buffers. They are allocated once, before any weight is loaded, and never rebuilt."""

from collections.abc import Callable

import torch
from torch import Tensor

from plait.layout.shard_plan import ShardPlan

STATE_ROWS = ("master", "exp_avg", "exp_avg_sq")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Gives a flat, zeroed tensor of that many elements.
Allocate = Callable[[int, torch.dtype, torch.device], Tensor]


def allocate_private(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(size, dtype=dtype, device=device)


class FlatBuffers:
    """The trained weights are always the masters, rounded to `dtype`; so state and frozen weights are all there is to
    save. `allocate` provides the two buffers that another process may map.
    """

    def __init__(
        self,
        plan: ShardPlan,
        rank: int,
        dtype: torch.dtype,
        device: torch.device,
        allocate: Allocate = allocate_private,
    ) -> None:
        self.plan = plan
        self.map = plan.map(rank)
        self.parameters = allocate(self.map.parameter_size, dtype, device)
        self.gradients = allocate_private(self.map.gradient_size, torch.float32, device)
        rows, size = len(STATE_ROWS), self.map.state_size
        self.state = allocate(rows * size, torch.float32, device).view(rows, size)

    @property
    def master(self) -> Tensor:
        return self.state[0]

    def round_masters(self) -> None:
        """Into this rank's cut of the weights."""
        for span in self.map.param_ranges:
            part(self.parameters, span.flat).copy_(part(self.master, span.state))

    @property
    def nbytes(self) -> int:
        return self.parameters.nbytes + self.gradients.nbytes + self.state.nbytes


def part(buffer: Tensor, span: range) -> Tensor:
    return buffer[..., span.start : span.stop]
