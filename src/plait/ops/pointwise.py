"""Differentiating what lies between the matmuls: one op for any plain function, and fast forms of the common ones."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait.ops import kernels
from plait.ops.linear import Gradients
from plait.parallel.group import Group
from plait.state.reducer import Weight


def pointwise(function: Callable[..., Tensor], *inputs: Tensor | Weight, dtype: torch.dtype | None = None) -> Tensor:
    """Call a plain PyTorch function of activations and weights, the first of them an activation.

    It gets them as fp32 tensors, and its result is rounded once, to `dtype` or else to that of the first input. Only
    the inputs are saved: the backward pass calls it again, so it must draw no random numbers and change no input.
    """
    return _Pointwise.apply(function, dtype, *inputs)


def differentiable(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The function's fast form, if it has one."""
    return partial(_Glu.apply if function in kernels.GLU_BACKWARDS else pointwise, function)


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], dtype: torch.dtype | None, *inputs: Any) -> Tensor:
        ctx.function, ctx.weights = function, [None if isinstance(x, Tensor) else x for x in inputs]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        return function(*_in_fp32(x if isinstance(x, Tensor) else x.value for x in inputs)).to(dtype or inputs[0].dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        values = (weight.value if weight else x for x, weight in zip(ctx.saved_tensors, ctx.weights, strict=True))
        inputs = [x.detach() for x in _in_fp32(values)]
        wanted = [n for n, it in enumerate(ctx.weights) if (it.trains if it else ctx.needs_input_grad[2 + n])]
        leaves = [inputs[place].requires_grad_() for place in wanted]
        with torch.enable_grad():
            output = ctx.function(*inputs)
        gradients: list[Tensor | None] = [None] * len(inputs)
        found = torch.autograd.grad(output, leaves, gradient.to(output.dtype), materialize_grads=True)
        for place, its in zip(wanted, found, strict=True):
            if weight := ctx.weights[place]:
                weight.add_gradient(its)
            else:
                gradients[place] = its  # Autograd rounds it to its input's dtype.
        return None, None, *gradients


def _in_fp32(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [x.float() if x.is_floating_point() else x for x in tensors]


class InFp32(torch.autograd.Function):
    """A small weight as a tensor that autograd can differentiate.

    `x` is any activation of the layer, and is not read. Without it, autograd would have no reason to come this way.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight) -> Tensor:
        ctx.weight = weight
        return weight.value.to(torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        ctx.weight.add_gradient(gradient)
        return None, None


class SumOverRanks(torch.autograd.Function):
    """Each rank goes on to compute something different from the sum, so their gradients are summed too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_reduce(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return ctx.group.all_reduce(gradient.clone(memory_format=torch.contiguous_format)), None


class AddAndNorm(torch.autograd.Function):
    """Gives `x + update`, and its RMS norm scaled by `offset + weight`. Each direction is one pass over memory."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor | None, weight: Weight, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        total, normed, scale = kernels.add_and_norm(x, update, _gain(weight, offset), eps)
        total = total.detach()  # With no update it may be `x` itself.
        ctx.weight, ctx.offset, ctx.updated = weight, offset, update is not None
        ctx.save_for_backward(total, scale)
        ctx.set_materialize_grads(False)
        return total, normed

    @staticmethod
    def backward(ctx: Any, residual: Tensor | None, gradient: Tensor) -> Gradients:
        (total, scale), weight = ctx.saved_tensors, ctx.weight
        of_weight = weight.gradient if weight.trains else None
        gradient = kernels.norm_backward(gradient, residual, total, _gain(weight, ctx.offset), scale, of_weight)
        if weight.trains:
            weight.gradient_ready()
        return gradient, gradient if ctx.updated else None, None, None, None


def _gain(weight: Weight, offset: float) -> Tensor:
    return weight.value.float() + offset if offset else weight.value


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, glu: Callable[[Tensor], Tensor], gate_up: Tensor) -> Tensor:
        ctx.glu = glu
        ctx.save_for_backward(gate_up)
        return glu(gate_up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return None, kernels.GLU_BACKWARDS[ctx.glu](gradient, *ctx.saved_tensors)


class SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, table: Tensor, queries: int, keys: int, interleaved: bool) -> tuple[Tensor, ...]:
        ctx.table, ctx.interleaved = table, interleaved
        return kernels.split_and_rotate(qkv, table, queries, keys, interleaved)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        return kernels.split_and_rotate_backward(*gradients, ctx.table, ctx.interleaved), None, None, None, None
