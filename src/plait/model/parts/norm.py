"""The RMS norm of the residual stream."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from plait.model.config import Config
from plait.model.parts.part import Cost, Forward, Parameter, Part, Scope, Sizes
from plait.ops.pointwise import AddAndNorm
from plait.ops.widths import NormShape, Widths

# From the residual stream and an update that is yet to be added to it: their sum, and its norm.
AddThenNorm = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Norm(Part):
    name: str
    width: int
    eps: float
    offset: float = 0  # It scales by `offset + weight`.
    suffix: str = "weight"  # Of its tensor's name.

    @classmethod
    def of(cls, config: Config, name: str, *, offset: float = 0) -> "Norm":
        return cls(name, config.hidden_size, config.rms_norm_eps, offset)

    def parameters(self, tp: int) -> Iterator[Parameter]:
        yield Parameter.vector(f"{self.name}.{self.suffix}", self.width, 1.0 - self.offset)

    def build(self, scope: Scope) -> Forward:
        norm = self.build_with_add(scope)
        # Under tp a row linear's output is a view of all ranks' tokens, and saving it would keep them all alive.
        copies = scope.mesh.tp.size > 1
        return lambda x, run: norm(x.clone() if copies else x, None)[1]

    def build_with_add(self, scope: Scope) -> AddThenNorm:
        weight = scope.weight(f"{self.name}.{self.suffix}")
        return lambda x, update: AddAndNorm.apply(x, update, weight, self.eps, self.offset)

    def cost(self, sizes: Sizes) -> Cost:
        return Cost(saved=sizes.residual)

    def widths(self, sizes: Sizes) -> Widths:
        return Widths(norms=(NormShape(sizes.segment // sizes.tp, self.width, self.eps, self.offset),))
