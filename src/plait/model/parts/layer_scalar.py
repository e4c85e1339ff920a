"""Gemma 4's factor for a layer's whole output. It comes with the model, and is not trained."""

from collections.abc import Iterator
from dataclasses import dataclass

from plait.model.parts.part import Buffer, Cost, Forward, Parameter, Part, Scope, Sizes


@dataclass(frozen=True)
class LayerScalar(Part):
    name: str = "layer_scalar"

    def parameters(self, tp: int) -> Iterator[Parameter]:
        return iter(())

    def buffers(self) -> Iterator[Buffer]:
        yield Buffer(self.name, (1,), initial=1.0)

    def build(self, scope: Scope) -> Forward:
        factor = scope.buffer(self.name).view(())  # With no dimensions, it does not make the product fp32.
        return lambda x, run: x * factor

    def cost(self, sizes: Sizes) -> Cost:
        return Cost()
