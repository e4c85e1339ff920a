"""The decoder's layers. They add weight gradients straight into the fp32 buffer; autograd carries only activations.

Under tensor parallelism the residual stream is cut along the tokens. A column linear gathers them and gives this
rank's features of all; a row linear sums the ranks' partial results and leaves each its own tokens again.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from plait.ops import kernels
from plait.ops.matmuls import Kept, Matmuls
from plait.parallel.comm_stream import CommStream, Wait
from plait.parallel.group import Group
from plait.state.reducer import Weight

Gradients = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Pass:
    """What a block's layers share while one micro-batch goes through it and back."""

    tp: Group
    comm_stream: CommStream
    matmuls: Matmuls
    deferred: list[Callable[[], None]] | None  # Collects the weight-gradient matmuls if the schedule runs them later.
    training: bool
    replaying: bool = False  # The forward pass runs again only for what the backward pass needs.

    def weight_gradient(self, weight: Weight, output_gradient: Any, inputs: Kept) -> None:
        def accumulate() -> None:
            self.matmuls.add_weight_gradient(weight.gradient, output_gradient, inputs)
            weight.gradient_ready()

        if self.deferred is None:
            accumulate()
        else:
            self.deferred.append(accumulate)

    def beside(self, collective: Callable[[Tensor], object], tensor: Tensor) -> Wait:
        """Start an in-place tensor-parallel collective, to run beside the next matmul."""
        return self.comm_stream.submit(lambda: collective(tensor)) if self.tp.size > 1 else lambda: None


class ColumnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, this: Pass) -> Tensor:
        ctx.weight, ctx.this = weight, this
        product, kept = this.matmuls.forward(this.tp.concatenate(x), weight.value)
        ctx.save_for_backward(*(kept if this.tp.size == 1 else Kept(x)))  # The other ranks' tokens are gathered again.
        return product

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        weight, this, tp = ctx.weight, ctx.this, ctx.this.tp
        kept = _kept(ctx)
        inputs = tp.widen(kept.values)
        gathered = this.beside(tp.all_gather, inputs)
        prepared = this.matmuls.prepare(gradient)
        partial = this.matmuls.input_gradient(prepared, weight.value)
        gathered()
        summed = this.beside(tp.reduce_scatter, partial)
        this.weight_gradient(weight, prepared, Kept(inputs, kept.unit))
        summed()
        return tp.cut(partial), None, None


class RowLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, this: Pass) -> Tensor:
        ctx.weight, ctx.this = weight, this
        product, kept = this.matmuls.forward(x, weight.value)
        ctx.save_for_backward(*kept)
        return this.tp.reduce_scatter(product)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        weight, this = ctx.weight, ctx.this
        prepared = this.matmuls.prepare(this.tp.concatenate(gradient))
        this.weight_gradient(weight, prepared, _kept(ctx))
        return this.matmuls.input_gradient(prepared, weight.value), None, None


class UnreadRowLinear(RowLinear):
    """Ends a replayed block. Nobody reads its result, so it skips the matmul and the collective."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, this: Pass) -> Tensor:
        ctx.weight, ctx.this = weight, this
        ctx.save_for_backward(*Kept(x))
        return x.new_zeros(()).expand(len(x) // this.tp.size, len(weight.value))


def _kept(ctx: Any) -> Kept:
    values, unit = ctx.saved_tensors
    return Kept(values.detach(), unit)


class Recomputed(torch.autograd.Function):
    """Keeps only a block's input, and replays the block in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, block: Callable[[Tensor, Pass], Tensor], this: Pass) -> Tensor:
        ctx.block, ctx.this = block, this
        ctx.save_for_backward(x)
        return block(x, this)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.block(x, replace(ctx.this, replaying=True))
        return *torch.autograd.grad(output, x, gradient), None, None


class AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Weight) -> Tensor:
        ctx.bias = bias
        return x + bias.value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        ctx.bias.add_gradient(gradient.sum(0, dtype=torch.float32))
        return gradient, None


class AddAndNorm(torch.autograd.Function):
    """Gives the residual stream with an update added, and its norm. Each direction is one pass over memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor | None, weight: Weight, eps: float) -> tuple[Tensor, Tensor]:
        total, normed, scale = kernels.add_and_norm(x, update, weight.value, eps)
        total = total.detach()  # With no update it may be `x` itself.
        ctx.weight, ctx.updated = weight, update is not None
        ctx.save_for_backward(total, scale)
        ctx.set_materialize_grads(False)
        return total, normed

    @staticmethod
    def backward(ctx: Any, residual: Tensor | None, gradient: Tensor) -> Gradients:
        total, scale = ctx.saved_tensors
        gradient = kernels.norm_backward(gradient, residual, total, ctx.weight.value, scale, ctx.weight.gradient)
        ctx.weight.gradient_ready()
        return gradient, gradient if ctx.updated else None, None, None


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return kernels.swiglu(gate_up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return kernels.swiglu_backward(gradient, *ctx.saved_tensors)


class SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, table: Tensor, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
        ctx.table = table
        return kernels.split_and_rotate(qkv, table, queries, keys)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        return kernels.split_and_rotate_backward(*gradients, ctx.table), None, None, None
