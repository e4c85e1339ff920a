"""A layer's experts, and the router's matmul. They are linear layers with other kinds of product."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.ops import grouped
from plait.ops.dispatch import Exchange, Move, Sorting, moved
from plait.ops.linear import GatherTokens, Gradients, Pass
from plait.ops.lora import Linear
from plait.ops.matmuls import Kept, Matmuls, add_matmul
from plait.ops.pointwise import pointwise
from plait.parallel.group import Group
from plait.state.reducer import Weight


def fp32_logits(x: Tensor, linear: Linear, run: Pass) -> Tensor:
    """A linear layer that every tp rank holds whole. Rounding its result to 16 bits would make experts tie."""
    return linear.column(x, _on_this_rank(run, _WideMatmuls(x.dtype)))


class HeldExperts(NamedTuple):
    """Each weight has a first dimension of experts. Under tp, the result is this rank's term of a sum."""

    gate_up: Linear
    down: Linear
    gate_up_bias: Weight | None
    down_bias: Weight | None
    glu: grouped.Glu
    is_first_term: bool  # The output's bias must be added once.

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, run: Pass, *, skip: bool) -> Tensor:
        """For each token, the weighted sum over its `chosen` experts. If `skip`, nothing will read the result.

        The weights are applied before the last matmul, so that their gradient does not need its wide output saved.
        """
        sorting = Sorting.of(chosen, self.down.blocks[0].shape[0])
        gate_up = self.gate_up.column(x, _on_this_rank(run, _ToRows(sorting, self.gate_up_bias)))
        inner = _WeightedGlu.apply(gate_up, sorting.sorted(weights), self.glu)
        output = self.down.row(inner, _on_this_rank(run, _ToTokens(sorting, skip)))
        if self.down_bias:
            output = output + pointwise(self._weighted_biases, weights, chosen, self.down_bias, dtype=x.dtype)
        return output

    def _weighted_biases(self, weights: Tensor, chosen: Tensor, biases: Tensor) -> Tensor:
        return weights.new_zeros(len(weights), len(biases)).scatter(1, chosen, weights * self.is_first_term) @ biases


class RoutedExperts:
    """All of a layer's `count` experts, over the ep and tp ranks. If it `ends_layer`, recomputation needs no output."""

    def __init__(self, held: HeldExperts, count: int, tp: Group, ep: Group, ends_layer: bool) -> None:
        self._held, self._count, self._tp, self._ep, self._ends_layer = held, count, tp, ep, ends_layer

    def start(self, x: Tensor, chosen: Tensor, weights: Tensor, run: Pass) -> Callable[[], Tensor]:
        """Send this rank's tokens on their way. Call the result for each one's weighted sum over its experts."""
        tp, shape, skip = self._tp, x.shape, self._ends_layer and run.recomputing
        if tp.size > 1:  # Every tp rank has a part of each expert, and so needs the tokens of all.
            x, weights = GatherTokens.apply(x, tp), GatherTokens.apply(weights, tp)

        def returned(output: Tensor, to_tokens: Move, to_experts: Move) -> Tensor:
            return moved(output, (lambda it: it.new_zeros(()).expand(shape)) if skip else to_tokens, to_experts)

        if self._ep.size == 1:
            output = self._held(x, tp.concatenate(chosen), weights, run, skip=skip)
            return lambda: returned(output, tp.reduce_scatter, tp.concatenate)
        exchange = run.once(self, lambda: Exchange(self._ep, run.comm_stream, tp.concatenate(chosen), self._count))
        arrival = exchange.start(x, weights)

        def finish() -> Tensor:
            rows, their_weights = arrival()
            return returned(
                self._held(rows, exchange.chosen, their_weights, run, skip=skip),
                lambda output: tp.reduce_scatter(exchange.collect(output)),
                lambda gradient: exchange.spread(tp.concatenate(gradient)),
            )

        return finish


def _on_this_rank(run: Pass, matmuls: Matmuls) -> Pass:
    return replace(run, tp=Group(), matmuls=matmuls)


class _WideMatmuls(Matmuls):
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Kept]:
        product = x.new_zeros((len(x), len(weight)), dtype=torch.float32)
        add_matmul(product, x, weight.T)
        return product, Kept(x)

    def prepare(self, gradient: Tensor) -> Tensor:
        return gradient.to(self._dtype)

    def for_adapters(self) -> tuple[Matmuls, Matmuls]:
        return Matmuls(), self


class _OfRows(Matmuls):
    """Each row is multiplied by its own expert's matrix."""

    def __init__(self, sorting: Sorting) -> None:
        self._sorting = sorting

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Kept]:
        return grouped.grouped_matmul(x, weight.mT, self._sorting.offsets, None), Kept(x)

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        return grouped.grouped_matmul(gradient, weight, self._sorting.offsets, None)

    def add_weight_gradient(self, total: Tensor, gradient: Tensor, x: Kept) -> None:
        grouped.add_grouped_products(gradient, x.values, self._sorting.offsets, total)

    def add_product(self, total: Tensor, x: Tensor, weight: Tensor) -> None:
        total += self.forward(x, weight)[0]


class _ToRows(_OfRows):
    """From tokens to their rows. It keeps the tokens, and copies them to the rows again for the weight's gradient."""

    def __init__(self, sorting: Sorting, bias: Weight | None) -> None:
        self._sorting, self._bias = sorting, bias

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Kept]:
        sorting, bias = self._sorting, self._bias.value if self._bias else None
        return grouped.grouped_matmul(sorting.spread(x), weight.mT, sorting.offsets, bias), Kept(x)

    def prepare(self, gradient: Tensor) -> Tensor:
        """The bias gets its gradient here, since it may train while the matrix does not."""
        if (bias := self._bias) and bias.trains:  # It is the weight of an input that is always one.
            ones = gradient.new_ones(len(gradient), 1)
            grouped.add_grouped_products(gradient, ones, self._sorting.offsets, bias.gradient[..., None])
            bias.gradient_ready()
        return gradient

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        return self._sorting.collect(super().input_gradient(gradient, weight))

    def add_weight_gradient(self, total: Tensor, gradient: Tensor, x: Kept) -> None:
        super().add_weight_gradient(total, gradient, Kept(self._sorting.spread(x.values)))

    def for_adapters(self) -> tuple[Matmuls, Matmuls]:
        return _ToRows(self._sorting, None), _OfRows(self._sorting)


class _ToTokens(_OfRows):
    """From rows to each token's sum of them."""

    def __init__(self, sorting: Sorting, skip: bool) -> None:
        self._sorting, self._skip = sorting, skip

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Kept]:
        sorting = self._sorting
        if self._skip:
            return x.new_zeros(()).expand(len(sorting.places), weight.shape[1]), Kept(x)
        return sorting.collect(super().forward(x, weight)[0]), Kept(x)

    def prepare(self, gradient: Tensor) -> Tensor:
        return self._sorting.spread(gradient)

    def for_adapters(self) -> tuple[Matmuls, Matmuls]:
        return _OfRows(self._sorting), self

    def add_product(self, total: Tensor, x: Tensor, weight: Tensor) -> None:
        if not self._skip:
            super().add_product(total, x, weight)


class _WeightedGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, weights: Tensor, glu: grouped.Glu) -> Tensor:
        ctx.glu = glu
        ctx.save_for_backward(gate_up, weights)
        return grouped.weighted_glu(gate_up, weights, glu)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return *grouped.weighted_glu_backward(gradient, *ctx.saved_tensors, ctx.glu), None
