"""Linear layers. They add weight gradients straight into the fp32 buffer; autograd carries only activations.

Under tensor parallelism the residual stream is cut along the tokens. A column linear gathers them and gives this
rank's features of all; a row linear sums the ranks' partial results and leaves each its own tokens again.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from plait.data.batch import MicroBatch
from plait.ops.matmuls import Kept, Matmuls
from plait.parallel.comm_stream import CommStream, Wait
from plait.parallel.group import Group
from plait.state.reducer import Weight

Gradients = tuple[Tensor | None, ...]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Pass:
    """What a layer's parts share while one micro-batch goes through it and back."""

    batch: MicroBatch
    angles: Sequence[Tensor]  # Its tokens' rows of each rotary table.
    tp: Group
    comm_stream: CommStream
    matmuls: Matmuls
    deferred: list[Callable[[], None]] | None  # Collects the weight-gradient matmuls if the schedule runs them later.
    training: bool
    recomputing: bool = False  # The forward pass runs again only for what the backward pass needs.
    # What parts leave for later layers to read: see `Part.writes`.
    carried: dict[str, Tensor] = field(default_factory=dict)
    results: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Recomputation is given the result of the first forward pass."""
        if key not in self.results:
            self.results[key] = compute()
        return self.results[key]

    def weight_gradient(self, weight: Weight, output_gradient: Any, inputs: Kept) -> None:
        def accumulate() -> None:
            self.matmuls.add_weight_gradient(weight.gradient, output_gradient, inputs)
            weight.gradient_ready()

        if self.deferred is None:
            accumulate()
        else:
            self.deferred.append(accumulate)

    def overlapped(self, collective: Callable[[Tensor], object], tensor: Tensor) -> Wait:
        """Start an in-place tensor-parallel collective, which overlaps the next matmul."""
        return self.comm_stream.submit(lambda: collective(tensor)) if self.tp.size > 1 else lambda: None


class ColumnLinear(torch.autograd.Function):
    """From [this rank's tokens, inputs] to [all tp ranks' tokens, this rank's outputs]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, run: Pass) -> Tensor:
        ctx.weight, ctx.run = weight, run
        product, kept = run.matmuls.forward(run.tp.concatenate(x), weight.value)
        _keep(ctx, kept if run.tp.size == 1 else Kept(x))  # The other ranks' tokens are gathered again.
        return product

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        weight, run, tp = ctx.weight, ctx.run, ctx.run.tp
        if not weight.trains:
            partial = run.matmuls.input_gradient(run.matmuls.prepare(gradient), weight.value)
            return tp.reduce_scatter(partial), None, None
        kept = _kept(ctx)
        inputs = tp.widen(kept.values)
        gathered = run.overlapped(tp.all_gather, inputs)
        prepared = run.matmuls.prepare(gradient)
        partial = run.matmuls.input_gradient(prepared, weight.value)
        gathered()
        summed = run.overlapped(tp.reduce_scatter, partial)
        run.weight_gradient(weight, prepared, Kept(inputs, kept.unit))
        summed()
        return tp.cut(partial), None, None


class RowLinear(torch.autograd.Function):
    """From [all tp ranks' tokens, this rank's inputs] to [this rank's tokens, outputs]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, run: Pass) -> Tensor:
        ctx.weight, ctx.run = weight, run
        product, kept = run.matmuls.forward(x, weight.value)
        _keep(ctx, kept)
        return run.tp.reduce_scatter(product)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        weight, run = ctx.weight, ctx.run
        prepared = run.matmuls.prepare(run.tp.concatenate(gradient))
        if weight.trains:
            run.weight_gradient(weight, prepared, _kept(ctx))
        return run.matmuls.input_gradient(prepared, weight.value), None, None


class SkippedRowLinear(RowLinear):
    """Ends a recomputed layer. Nobody reads its result, so it skips the matmul and the collective."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, run: Pass) -> Tensor:
        ctx.weight, ctx.run = weight, run
        _keep(ctx, Kept(x))
        return x.new_zeros(()).expand(len(x) // run.tp.size, len(weight.value))


class GatherTokens(torch.autograd.Function):
    """From this rank's tokens to all tp ranks', for what no column linear gathers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tp: Group) -> Tensor:
        ctx.tp = tp
        return tp.concatenate(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return ctx.tp.reduce_scatter(gradient.clone(memory_format=torch.contiguous_format)), None


def _keep(ctx: Any, kept: Kept) -> None:
    """Only the weight's gradient needs the input."""
    if ctx.weight.trains:
        ctx.save_for_backward(*kept)


def _kept(ctx: Any) -> Kept:
    values, unit = ctx.saved_tensors
    return Kept(values.detach(), unit)


class Recomputed(torch.autograd.Function):
    """Keeps only a layer's inputs, and runs the layer again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, layer: Callable[..., tuple[Tensor, ...]], run: Pass, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.layer, ctx.run = layer, run
        ctx.save_for_backward(*inputs)
        return layer(run, *inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            outputs = ctx.layer(replace(ctx.run, recomputing=True), *inputs)
        return None, None, *torch.autograd.grad(outputs, inputs, gradients)


class AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Weight) -> Tensor:
        ctx.bias = bias
        return x + bias.value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        if ctx.bias.trains:
            ctx.bias.add_gradient(gradient.sum(0, dtype=torch.float32))
        return gradient, None
