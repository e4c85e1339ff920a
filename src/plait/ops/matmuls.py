"""Matrix products, each by the fastest route on its device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.device import fast_paths

ADDMM = "addmm"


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

    def for_adapters(self) -> tuple["Matmuls", "Matmuls"]:
        """The products of A and of B beside a linear with these. They are never in fp8, being too narrow to gain."""
        return Matmuls(), Matmuls()

    def add_product(self, total: Tensor, x: Tensor, weight: Tensor) -> None:
        """B's forward product, which is added to the linear's output as it is made."""
        if total.dtype == torch.float32:
            add_matmul(total, x, weight.T)
        elif total.is_cuda:
            total.addmm_(x, weight.T)
        else:
            total += torch.mm(x.float(), weight.T.float())


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda:
        return left @ right
    # Most CPUs multiply 16-bit floats many times more slowly than fp32.
    return torch.mm(left.float(), right.float()).to(left.dtype)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a product into an fp32 tensor, with no rounding to 16 bits."""
    if left.is_cuda and left.dtype != torch.float32 and fast_paths.is_on(ADDMM):
        add_16_bit_matmul(total, left, right)
    else:
        total.addmm_(left.float(), right.float())


def add_16_bit_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """On a GPU's tensor cores, which add up in fp32 anyway."""
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
