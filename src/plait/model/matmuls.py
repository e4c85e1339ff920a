"""Matrix products, each by the fastest route on its device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Kept(NamedTuple):
    """A linear layer's input, as it waits for the weight's gradient. With a `unit`, it is cast and transposed."""

    values: Tensor
    unit: Tensor | None = None


class Matmuls:
    """A linear layer's three products, in the precision of their operands. `weight` is [outputs, inputs]."""

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Kept]:
        return matmul(x, weight.T), Kept(x)

    def prepare(self, gradient: Tensor) -> Any:
        """The output's gradient as the two products below take it."""
        return gradient

    def input_gradient(self, gradient: Any, weight: Tensor) -> Tensor:
        return matmul(gradient, weight)

    def add_weight_gradient(self, total: Tensor, gradient: Any, x: Kept) -> None:
        add_matmul(total, gradient.T, x.values)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Most CPUs multiply 16-bit floats many times more slowly than fp32."""
    return left @ right if left.is_cuda else (left.float() @ right.float()).to(left.dtype)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a product into an fp32 tensor, with no rounding to 16 bits."""
    if left.is_cuda and left.dtype != torch.float32:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(left.float(), right.float())
