"""The experts that every token goes through, which are one MLP."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from plait.layout.degrees import Layout
from plait.layout.specs import TensorSpec
from plait.model.config import Config
from plait.model.parts.mlp import Mlp
from plait.model.parts.part import Cost, Forward, Parameter, Part, Scope, Sizes
from plait.ops.experts import fp32_logits
from plait.ops.kernels import swiglu
from plait.ops.linear import Pass
from plait.ops.pointwise import pointwise
from plait.ops.widths import Widths


@dataclass(frozen=True)
class SharedExperts(Part):
    mlp: Mlp
    gate: str | None  # Names a linear layer with one output, whose sigmoid multiplies the MLP's.
    width_key: str | None  # The config's name for the width, unless that follows from the routed experts'.

    @classmethod
    def of(
        cls,
        config: Config,
        inner: int,
        name: str = "mlp.shared_experts",
        gate: str | None = None,
        width_key: str | None = None,
    ) -> "SharedExperts":
        config.require(hidden_act=("silu", "swish"))
        return cls(Mlp(config.hidden_size, inner, False, swiglu, name=name), gate, width_key)

    def parameters(self, tp: int) -> Iterator[Parameter]:
        yield from self.mlp.parameters(tp)
        if self.gate:
            yield Parameter(f"{self.gate}.weight", (TensorSpec(f"{self.gate}.weight", (1, self.mlp.hidden)),))

    def build(self, scope: Scope) -> Forward:
        if not self.gate:
            return self.mlp.build(scope)
        mlp, gate = self.mlp.build(replace(scope, ends_layer=False)), scope.linear(f"{self.gate}.weight")
        # Under tp the MLP's output is a view of all ranks' tokens, and saving it would keep them all alive.
        copies = scope.mesh.tp.size > 1

        def forward(x: Tensor, run: Pass) -> Tensor:
            output = mlp(x, run)
            return pointwise(_gated, output.clone() if copies else output, fp32_logits(x, gate, run))

        return forward

    def flops(self, seq_len: int) -> float:
        return self.mlp.flops(seq_len)

    def cost(self, sizes: Sizes) -> Cost:
        cost, tokens = self.mlp.cost(sizes), sizes.segment // sizes.tp
        if not self.gate:
            return cost
        return cost._replace(skipped_weights=0, skipped_tp=0).plus(Cost(saved=sizes.residual + 4 * tokens))

    def widths(self, sizes: Sizes) -> Widths:
        return self.mlp.widths(sizes)

    def objection(self, layout: Layout) -> str | None:
        return self.mlp.objection(layout)

    def shrunk(self, tp: int) -> dict[str, int]:
        return {self.width_key: self.mlp.shrunk(tp)["intermediate_size"]} if self.width_key else {}


def _gated(x: Tensor, logit: Tensor) -> Tensor:
    return x * logit.sigmoid()
