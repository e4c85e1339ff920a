"""A mixture of experts that drops no token. ep deals out the experts, and tp cuts each as it cuts an MLP."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from plait.layout.degrees import Layout, aligned_split, split
from plait.model.config import Config
from plait.model.parts import linear
from plait.model.parts.part import Buffer, Cost, Forward, Parameter, Part, Scope, Sizes, cuts_of, narrowed
from plait.model.parts.router import Router
from plait.ops.experts import HeldExperts, RoutedExperts
from plait.ops.grouped import SWIGLU, Glu
from plait.ops.linear import Pass
from plait.ops.widths import ExpertShape, Widths

_SHRUNK_WIDTH = 21
_GATE_UP = "experts.gate_up"


@dataclass(frozen=True)
class Experts(Part):
    router: Router
    inner: int
    glu: Glu
    name: str = "mlp.experts"
    bias: bool = False
    shared: Part | None = None  # Every token goes through it too, while the others are on their way to their experts.
    input_norm: Part | None = None  # These two are around the routed experts alone.
    output_norm: Part | None = None
    width_key: str = "moe_intermediate_size"  # The config's name for `inner`.

    @classmethod
    def of(cls, config: Config, router: Router, inner: int, glu: Glu | None = None, **options: Any) -> "Experts":
        """`options` are the fields from `name` on. With no `glu` it is SwiGLU, and `hidden_act` has to agree."""
        if glu is None:
            config.require(hidden_act=("silu", "swish"))
        return cls(router, inner, glu or SWIGLU, **options)

    def parameters(self, tp: int) -> Iterator[Parameter]:
        yield from self.router.parameters(tp)
        for part in filter(None, (self.input_norm, self.shared)):
            yield from part.parameters(tp)
        cuts, hidden = cuts_of(aligned_split(self.inner, tp)), self.router.hidden
        outputs = {self._tensor("gate_proj"): cuts, self._tensor("up_proj"): cuts}
        for parameter in (
            *linear.column_parameters(_GATE_UP, hidden, outputs, self.bias),
            *linear.row_parameters(self._tensor("down_proj"), cuts, hidden, self.bias),
        ):
            yield parameter._replace(experts=self.router.experts)
        if self.output_norm:
            yield from self.output_norm.parameters(tp)

    def buffers(self) -> Iterator[Buffer]:
        return self.router.buffers()

    def build(self, scope: Scope) -> Forward:
        inside = replace(scope, ends_layer=False)
        route, input_norm = self.router.build(inside), _build(self.input_norm, inside)
        routed = self._build_routed(inside if self.output_norm else scope)
        shared, output_norm = self.shared.build(scope) if self.shared else None, _build(self.output_norm, inside)

        def forward(x: Tensor, run: Pass) -> Tensor:
            chosen, weights = route(x, run)
            finish = routed.start(input_norm(x, run), chosen, weights, run)
            if shared is None:
                return output_norm(finish(), run)
            return shared(x, run) + output_norm(finish(), run)

        return forward

    def _build_routed(self, scope: Scope) -> RoutedExperts:
        mesh, names = scope.mesh, (_GATE_UP, self._tensor("down_proj"))
        gate_up, down = (scope.linear(f"{name}.weight") for name in names)
        gate_up_bias, down_bias = (scope.weight(f"{name}.bias") if self.bias else None for name in names)
        held = HeldExperts(gate_up, down, gate_up_bias, down_bias, self.glu, is_first_term=mesh.tp.index == 0)
        return RoutedExperts(held, self.router.experts, mesh.tp, mesh.ep, scope.ends_layer)

    def flops(self, seq_len: int) -> float:
        router = self.router
        own = 2 * router.hidden * (router.experts + 3 * router.chosen * self.inner)
        return own + sum(part.flops(seq_len) for part in self._parts)

    def cost(self, sizes: Sizes) -> Cost:
        """With an even load."""
        shape, choices = self._shape(sizes), sizes.segment * self.router.chosen
        rows, row = shape.tokens * shape.choices, self.router.hidden * sizes.itemsize
        inner, tokens = rows * shape.inner * sizes.itemsize, shape.tokens * row
        # The router saves the layer's input, and so may another part. It counts once.
        same_input = (sizes.tp * sizes.ep == 1 and not self.input_norm) + bool(self.shared and not self.router.norm)
        matrix = rows * shape.inner * shape.hidden // sizes.segment  # Weights that a token meets in one projection.
        own = Cost(
            routed_weights=3 * matrix,
            saved=tokens + 3 * inner + 4 * rows - same_input * sizes.residual * (not self.router.norm),
            deferred=tokens + 3 * inner + rows * row,
            temporary=self._temporary(sizes, rows, rows * shape.inner),
            tp_calls=4,
            tp_forward=2 * sizes.collective + 4 * (choices - choices // sizes.tp),
            # The choices, like their counts below, are not sent again in recomputation, so they count here.
            tp_backward=2 * sizes.collective + 12 * (choices - choices // sizes.tp),
        )
        if sizes.ep > 1:
            leaving, arriving = choices - rows // sizes.ep, rows - rows // sizes.ep
            own = own._replace(
                ep_calls=4,
                ep_forward=leaving * (row + 4) + arriving * row,
                ep_backward=leaving * row + arriving * (row + 4) + 4 * self.router.experts * (sizes.ep - 1),
                skipped_ep=arriving * row,
            )
        costs = [own, self.router.cost(sizes), *(part.cost(sizes) for part in self._parts)]
        total = Cost().plus(*costs)._replace(temporary=max(cost.temporary for cost in costs))
        if self.output_norm:
            return total._replace(skipped_weights=0, skipped_tp=0, skipped_ep=0)
        return total.plus(Cost(skipped_weights=matrix, skipped_tp=sizes.collective))

    def _temporary(self, sizes: Sizes, rows: int, elements: int) -> int:
        """`elements` are those of the activation's output."""
        wide = rows * self.router.hidden
        if sizes.device == "cuda":  # Rows of the hidden width, twice, and the gradient of gate and up.
            return 2 * (wide + elements) * sizes.itemsize
        # The CPU works in fp32. It peaks either in the activation's backward pass or in gate_up's.
        activation = elements * ((30 if sizes.copies_to_fp32 else 24) + 12 * (self.glu.limit is not None))
        return max(activation, 6 * wide + 12 * elements if sizes.copies_to_fp32 else 4 * wide + 8 * elements)

    def widths(self, sizes: Sizes) -> Widths:
        parts = filter(None, (self.router.norm, *self._parts))
        return Widths.union(Widths(experts=(self._shape(sizes),)), *(part.widths(sizes) for part in parts))

    def objection(self, layout: Layout) -> str | None:
        if layout.ep > self.router.experts:
            return f"ep is {layout.ep}, but the model has only {self.router.experts} experts"
        if layout.tp > self.inner:
            return f"tp is {layout.tp}, more than the width of the model's experts"
        return next(filter(None, (part.objection(layout) for part in self._parts)), None)

    def shrunk(self, tp: int) -> dict[str, int]:
        """The number of experts stays, since it decides how they are dealt."""
        keys = {key: size for part in self._parts for key, size in part.shrunk(tp).items()}
        return keys | {self.width_key: narrowed(self.inner, _SHRUNK_WIDTH, tp)}

    @property
    def _parts(self) -> list[Part]:
        return [part for part in (self.input_norm, self.shared, self.output_norm) if part]

    def _tensor(self, projection: str) -> str:
        return f"{self.name}.{{expert}}.{projection}"

    def _shape(self, sizes: Sizes) -> ExpertShape:
        """What this rank's experts are given, with an even load."""
        router, width = self.router, len(aligned_split(self.inner, sizes.tp)[sizes.tp_index])
        held = len(split(router.experts, sizes.ep)[sizes.ep_index])
        arriving = sizes.segment * router.chosen * sizes.ep * held // router.experts
        tokens = (sizes.segment, router.chosen) if sizes.ep == 1 else (arriving, 1)
        return ExpertShape(*tokens, router.chosen, held, router.hidden, width, self.bias, self.glu)


def _build(part: Part | None, scope: Scope) -> Forward:
    return part.build(scope) if part else lambda x, run: x
