"""The update: global norm, clipping and AdamW, on this rank's cut of the flat buffers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.device import fast_paths
from plait.device.transfers import upload
from plait.state.buffers import FlatBuffers, part

FUSED_ADAMW = "fused_adamw"
# The CPU's norm adds up in fp32 from left to right, which loses digits over longer runs.
_LONGEST_CPU_RUN = 1 << 16


class Hyperparameters(NamedTuple):
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


class Operands(NamedTuple):
    """Of one stretch of a parameter."""

    master: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    updates: Tensor  # How many it has had, this one included.


class AdamW:
    """Nothing here makes the host wait for the device: the device itself decides whether to clip or to skip."""

    def __init__(self, buffers: FlatBuffers) -> None:
        self._device = buffers.gradients.device
        self.names = [spec.name for spec in buffers.plan.parameters if not spec.frozen]
        # As in torch, each parameter counts its own updates, since one that goes unused is left alone.
        self.updates = torch.zeros(len(self.names), device=self._device)
        counters = dict(zip(self.names, self.updates, strict=True))
        self._operands: dict[str, list[Operands]] = {name: [] for name in self.names}
        for span in buffers.map.spans:
            master, exp_avg, exp_avg_sq = part(buffers.state, span.state)
            gradient = part(buffers.gradients, span.flat)
            operands = Operands(master, gradient, exp_avg, exp_avg_sq, counters[span.parameter])
            self._operands[span.parameter].append(operands)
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
            counted = counted & upload(torch.tensor([name not in unused for name in self.names]), self._device)
        self.updates += counted
        update = update_fused if fast_paths.is_on(FUSED_ADAMW) else update_plainly
        for settings, names in groups:
            if operands := [found for name in names if name not in unused for found in self._operands[name]]:
                update(operands, settings, divisor.float(), skip)

    def counts(self, downloaded: Tensor | None = None) -> dict[str, Any]:
        """The update counts as JSON: the usual one, and those of parameters that differ from it.

        Reading them makes the host wait, unless it has `updates` already.
        """
        counts = [int(count) for count in (self.updates if downloaded is None else downloaded).tolist()]
        usual = max(counts, default=0)
        return {"usual": usual, "others": {n: c for n, c in zip(self.names, counts, strict=True) if c != usual}}

    def load_counts(self, counts: Mapping[str, Any]) -> None:
        self.updates.copy_(torch.tensor([counts["others"].get(name, counts["usual"]) for name in self.names]))


def update_fused(operands: Sequence[Operands], settings: Hyperparameters, divisor: Tensor, skip: Tensor) -> None:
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
        grad_scale=divisor,
        found_inf=skip.float(),
    )


def update_plainly(operands: Sequence[Operands], settings: Hyperparameters, divisor: Tensor, skip: Tensor) -> None:
    lr, (beta1, beta2), eps, weight_decay = settings
    for master, gradient, exp_avg, exp_avg_sq, updates in operands:
        gradient, count = gradient / divisor, updates.double()
        mean, square = exp_avg.lerp(gradient, 1 - beta1), exp_avg_sq.lerp(gradient.square_(), 1 - beta2)
        change = (square / (1 - beta2**count)).sqrt_().add_(eps).reciprocal_().mul_(mean).div_(1 - beta1**count)
        moved = change.mul_(-lr).add_(master, alpha=1 - lr * weight_decay)
        for old, new in ((master, moved), (exp_avg, mean), (exp_avg_sq, square)):
            torch.where(skip, old, new, out=old)
