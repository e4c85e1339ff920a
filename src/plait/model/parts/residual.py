"""What may end a branch, before its result is added to the residual stream: a constant factor, or dropout."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
import xxhash
from torch import Tensor

from plait.model.config import Unsupported
from plait.model.parts.part import Cost, Forward, Parameter, Part, Scope, Sizes
from plait.ops.linear import Pass


@dataclass(frozen=True)
class Multiplier(Part):
    factor: float

    def parameters(self, tp: int) -> Iterator[Parameter]:
        return iter(())

    def build(self, scope: Scope) -> Forward:
        return lambda x, run: x * self.factor

    def cost(self, sizes: Sizes) -> Cost:
        return Cost()


@dataclass(frozen=True)
class Dropout(Part):
    """Each document's mask has a seed of its own and is drawn whole, so that no layout changes it."""

    rate: float
    branch: int  # Tells apart those of one layer.

    suits_cuda_graphs = False  # A graph would keep the seeds of its capture.

    @classmethod
    def if_any(cls, key: str, rate: float, branch: int) -> list["Dropout"]:
        """`key` is the config's name for the rate."""
        if not 0 <= rate < 1:
            raise Unsupported(f"{key} = {rate}")
        return [cls(rate, branch)] if rate else []

    def parameters(self, tp: int) -> Iterator[Parameter]:
        return iter(())

    def build(self, scope: Scope) -> Forward:
        device = scope.mesh.device
        generator = torch.Generator(device)

        def forward(x: Tensor, run: Pass) -> Tensor:
            if not run.training:
                return x
            batch, kept = run.batch, []
            first = batch.segment.start + run.tp.index * len(x)  # Of this rank's tokens.
            for origin, length, stop in zip(batch.origins, batch.lengths, accumulate(batch.lengths), strict=True):
                if rows := range(max(0, first - stop + length), min(length, first + len(x) - stop + length)):
                    seed = repr((scope.seed, origin, scope.layer, "residual", self.branch))
                    generator.manual_seed(xxhash.xxh3_64_intdigest(seed.encode()))
                    drawn = torch.rand(length, x.shape[1], generator=generator, device=device)
                    kept.append(drawn[rows.start : rows.stop] >= self.rate)
            return x * torch.cat(kept) / (1 - self.rate)

        return forward

    def cost(self, sizes: Sizes) -> Cost:
        return Cost(saved=sizes.residual // sizes.itemsize)
