"""The update: global norm, clipping and AdamW, on this rank's cut of the flat buffers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.optim.buffers import FlatBuffers, part

# The CPU's norm adds up in fp32 from left to right, which loses digits over longer runs.
_LONGEST_CPU_RUN = 1 << 16


class Hyperparameters(NamedTuple):
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


class AdamW:
    """Nothing here makes the host wait for the device: the device itself decides whether to clip or to skip."""

    def __init__(self, buffers: FlatBuffers) -> None:
        self._device = buffers.gradients.device
        self.names = [spec.name for spec in buffers.plan.parameters if not spec.frozen]
        # As in torch, each parameter counts its own updates, since one that goes unused is left alone.
        self._updates = torch.zeros(len(self.names), device=self._device)
        counters = dict(zip(self.names, self._updates, strict=True))
        self._operands: dict[str, list[tuple[Tensor, ...]]] = {name: [] for name in self.names}
        for span in buffers.map.spans:
            master, exp_avg, exp_avg_sq = part(buffers.state, span.state)
            gradient = part(buffers.gradients, span.flat)
            self._operands[span.parameter].append((master, gradient, exp_avg, exp_avg_sq, counters[span.parameter]))
        self._owned = [part(buffers.gradients, span.flat) for span in buffers.map.owned_spans]
        if self._device.type == "cpu":
            self._owned = [run for gradient in self._owned for run in gradient.split(_LONGEST_CPU_RUN)]

    def owned_square_sum(self) -> Tensor:
        """This rank's term of the squared gradient norm, in which every element counts once."""
        if not self._owned:
            return torch.zeros((), dtype=torch.float64, device=self._device)
        return torch.stack(torch._foreach_norm(self._owned)).double().square().sum()

    def step(
        self,
        groups: Sequence[tuple[Hyperparameters, Collection[str]]],
        divisor: Tensor,
        skip: Tensor,
        unused: Collection[str] = (),
    ) -> None:
        """Update each group's parameters with their gradients over `divisor`, unless `skip` is true."""
        counted: Tensor = ~skip
        if unused:
            counted = counted & torch.tensor([name not in unused for name in self.names], device=self._device)
        self._updates += counted
        for settings, names in groups:
            operands = [found for name in names if name not in unused for found in self._operands[name]]
            if not operands:
                continue
            masters, gradients, exp_avgs, exp_avg_sqs, updates = map(list, zip(*operands, strict=True))
            torch._fused_adamw_(
                *(masters, gradients, exp_avgs, exp_avg_sqs, [], updates),
                lr=settings.lr,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                weight_decay=settings.weight_decay,
                eps=settings.eps,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor.float(),
                found_inf=skip.float(),
            )

    def counts(self) -> dict[str, Any]:
        """The update counts as JSON: the usual one, and those of parameters that differ from it."""
        counts = [int(count) for count in self._updates.tolist()]
        usual = max(counts, default=0)
        return {"usual": usual, "others": {n: c for n, c in zip(self.names, counts, strict=True) if c != usual}}

    def load_counts(self, counts: Mapping[str, Any]) -> None:
        self._updates.copy_(torch.tensor([counts["others"].get(name, counts["usual"]) for name in self.names]))
