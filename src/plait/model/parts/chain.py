"""Several parts in a row, for a place that takes one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from plait.layout.degrees import Layout
from plait.model.parts.part import Cost, Forward, Parameter, Part, Scope, Sizes
from plait.ops.linear import Pass
from plait.ops.widths import Widths


@dataclass(frozen=True)
class Chain(Part):
    """Attention, experts and parts with buffers cannot stand in one: the model looks for those in `Layer.parts`."""

    parts: tuple[Part, ...]

    def parameters(self, tp: int) -> Iterator[Parameter]:
        return (parameter for part in self.parts for parameter in part.parameters(tp))

    def build(self, scope: Scope) -> Forward:
        *inner, last = self.parts
        forwards = [*(part.build(replace(scope, ends_layer=False)) for part in inner), last.build(scope)]

        def forward(x: Tensor, run: Pass) -> Tensor:
            for part in forwards:
                x = part(x, run)
            return x

        return forward

    def flops(self, seq_len: int) -> float:
        return sum(part.flops(seq_len) for part in self.parts)

    def cost(self, sizes: Sizes) -> Cost:
        costs = [part.cost(sizes) for part in self.parts]
        total, last = Cost().plus(*costs)._replace(temporary=max(cost.temporary for cost in costs)), costs[-1]
        return total._replace(
            skipped_weights=last.skipped_weights, skipped_tp=last.skipped_tp, skipped_ep=last.skipped_ep
        )

    def widths(self, sizes: Sizes) -> Widths:
        return Widths.union(*(part.widths(sizes) for part in self.parts))

    def objection(self, layout: Layout) -> str | None:
        return next(filter(None, (part.objection(layout) for part in self.parts)), None)

    def shrunk(self, tp: int) -> dict[str, int]:
        return {key: size for part in self.parts for key, size in part.shrunk(tp).items()}
