"""The router, which chooses each token's experts and weighs them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait.layout.specs import TensorSpec
from plait.model.config import Config, Unsupported
from plait.model.parts.part import Buffer, Cost, Parameter, Part, Scope, Sizes
from plait.ops.experts import fp32_logits
from plait.ops.linear import AddBias, Pass
from plait.ops.pointwise import pointwise

# From this rank's tokens to their experts and their fp32 weights, both [tokens, experts of each].
Route = Callable[[Tensor, Pass], tuple[Tensor, Tensor]]
_TINY = 1e-20  # Sigmoids can all be zero.


@dataclass(frozen=True)
class Router:
    """Every tp rank holds it whole, and routes its own tokens."""

    hidden: int
    experts: int
    chosen: int  # By each token.
    name: str = "mlp.gate"
    normalise: bool = True  # A token's weights then add up to `scale`.
    scale: float = 1
    bias: bool = False  # Of the logits, and trained.
    sigmoid: bool = False  # DeepSeek's scores, in place of a softmax. A balancing bias changes their choice alone.
    groups: tuple[int, int] = (1, 1)  # The experts form so many groups, of which a token may use so many.
    norm: Part | None = None  # Of its input.
    expert_scales: str | None = None  # The name of a trained factor for each expert's weight.
    initializer_range: float = 0  # From scratch, the trained bias is drawn as the matrices are.

    @classmethod
    def of(cls, config: Config, experts: int, chosen: int, **options: Any) -> "Router":
        """`options` are the fields from `name` on."""
        router = cls(config.hidden_size, experts, chosen, initializer_range=config.initializer_range, **options)
        groups, used = router.groups
        if not 1 <= used <= groups or experts % groups or (used < groups and experts < 2 * groups):
            raise Unsupported(f"n_group = {groups} and topk_group = {used}, with {experts} experts")
        if not 1 <= chosen <= experts // groups * used:
            raise Unsupported(f"{chosen} experts for each token, which can choose among {experts // groups * used}")
        return router

    @property
    def balancing_bias(self) -> str | None:
        return f"{self.name}.e_score_correction_bias" if self.sigmoid else None

    def parameters(self, tp: int) -> Iterator[Parameter]:
        if self.norm:
            yield from self.norm.parameters(tp)
        yield Parameter(f"{self.name}.weight", (TensorSpec(f"{self.name}.weight", (self.experts, self.hidden)),))
        if self.bias:
            tensors = (TensorSpec(f"{self.name}.bias", (self.experts,)),)
            yield Parameter(f"{self.name}.bias", tensors, draw=self._draw_bias)
        if self.expert_scales:
            yield Parameter.vector(self.expert_scales, self.experts, 1.0)

    def _draw_bias(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return generator.standard_normal(count, np.float32) * np.float32(self.initializer_range)

    def buffers(self) -> Iterator[Buffer]:
        if self.balancing_bias:
            yield Buffer(self.balancing_bias, (self.experts,))

    def build(self, scope: Scope) -> Route:
        norm, matrix = self.norm.build(scope) if self.norm else None, scope.linear(f"{self.name}.weight")
        bias = scope.weight(f"{self.name}.bias") if self.bias else None
        scales = [scope.weight(self.expert_scales)] if self.expert_scales else []
        balancing_bias = scope.buffer(self.balancing_bias) if self.balancing_bias else None
        balance, layer = scope.balance, scope.layer or 0

        def decide(logits: Tensor, run: Pass) -> tuple[Tensor, Tensor | None]:
            chosen = self._choose(logits.detach(), balancing_bias)
            return chosen, balance.count(layer, chosen, run.batch) if balance and run.training else None

        def route(x: Tensor, run: Pass) -> tuple[Tensor, Tensor]:
            logits = fp32_logits(norm(x, run) if norm else x, matrix, run)
            if bias:
                logits = AddBias.apply(logits, bias)
            chosen, factors = run.once((layer, "choice"), lambda: decide(logits, run))
            weights = pointwise(self._weigh, logits, chosen, *scales)
            if balance and factors is not None:
                term = pointwise(self._aux_term, logits, factors, balance.own_samples(run.batch))
                weights = balance.with_term(weights, term, is_counted=run.recomputing)
            return chosen, weights

        return route

    def _choose(self, logits: Tensor, balancing_bias: Tensor | None) -> Tensor:
        scores, (groups, used) = logits if balancing_bias is None else logits.sigmoid() + balancing_bias, self.groups
        if used < groups:  # Groups are ranked by their best two experts.
            grouped = scores.unflatten(1, (groups, -1))
            unused = grouped.topk(2).values.sum(2).topk(groups - used, largest=False, sorted=False).indices
            scores = grouped.scatter(1, unused[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
        return scores.topk(self.chosen, sorted=False).indices

    def _weigh(self, logits: Tensor, chosen: Tensor, expert_scales: Tensor | None = None) -> Tensor:
        if self.normalise:
            weights = self._probabilities(logits.gather(1, chosen))
        else:
            weights = (logits.sigmoid() if self.sigmoid else logits.softmax(1)).gather(1, chosen)
        if expert_scales is not None:
            weights = weights * expert_scales.expand_as(logits).gather(1, chosen)
        return weights if self.scale == 1 else weights * self.scale

    def _aux_term(self, logits: Tensor, factors: Tensor, samples: Tensor) -> Tensor:
        return (self._probabilities(logits) * factors.index_select(0, samples)).sum()

    def _probabilities(self, logits: Tensor) -> Tensor:
        if not self.sigmoid:
            return logits.softmax(1)
        scores = logits.sigmoid()
        return scores / (scores.sum(1, keepdim=True) + _TINY)

    def cost(self, sizes: Sizes) -> Cost:
        """Its input, the fp32 logits, and the choices."""
        tokens = sizes.segment // sizes.tp
        own = Cost(
            saved=sizes.residual + tokens * (4 * self.experts + 8 * self.chosen),
            deferred=sizes.residual + tokens * self.experts * sizes.itemsize,
        )
        return own.plus(self.norm.cost(sizes)) if self.norm else own
