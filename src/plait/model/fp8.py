"""The blocks' matmuls in 8 bits. Weights and activations stay in bf16, and are cast for each product.

Every operand has one scale, found from its own largest element, so there is no state to save. Scales are powers of
two, so an element that does not underflow rounds alike whichever others share its micro-batch or its rank.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.model.kernels import Fused
from plait.model.matmuls import Matmuls, matmul
from plait.model.shapes import FP8_ALIGNMENT

PRECISE, WIDE = torch.float8_e4m3fn, torch.float8_e5m2  # Gradients need the range more than the digits.


class Scaled(NamedTuple):
    """A padded matrix, the type that it is to be cast to, and what 1 in that type will stand for."""

    values: Tensor
    dtype: torch.dtype
    unit: Tensor

    @classmethod
    def of(cls, values: Tensor, dtype: torch.dtype) -> "Scaled":
        rows, columns = (-size % FP8_ALIGNMENT for size in values.shape)
        values = F.pad(values, (0, columns, 0, rows)) if rows or columns else values.contiguous()
        return cls(values, dtype, find_unit(values, dtype))


class Gradient(NamedTuple):
    codes: Tensor
    transposed: Tensor
    unit: Tensor
    tokens: int  # Before padding.


class Fp8Matmuls(Matmuls):
    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        left, right = Scaled.of(x, PRECISE), Scaled.of(weight, PRECISE)
        product = _product(cast(*left), cast(*right), left.unit, right.unit, fast=True)
        return product[: len(x), : len(weight)].contiguous()

    def prepare(self, gradient: Tensor) -> Gradient:
        scaled = Scaled.of(gradient, WIDE)
        codes, transposed = cast_both_ways(*scaled)
        return Gradient(codes, transposed, scaled.unit, len(gradient))

    def input_gradient(self, gradient: Gradient, weight: Tensor) -> Tensor:
        right = Scaled.of(weight, PRECISE)
        product = _product(gradient.codes, cast_transposed(*right), gradient.unit, right.unit)
        return product[: gradient.tokens, : weight.shape[1]].contiguous()

    def add_weight_gradient(self, total: Tensor, gradient: Gradient, x: Tensor) -> None:
        right = Scaled.of(x, PRECISE)
        product = _product(gradient.transposed, cast_transposed(*right), gradient.unit, right.unit)
        total += product[: len(total), : total.shape[1]]


@Fused
def find_unit(values: Tensor, dtype: torch.dtype) -> Tensor:
    """It is not finite if any value is not, and then neither is the product: the step is skipped as in bf16."""
    return (values.abs().amax().float() / torch.finfo(dtype).max).log2().ceil().clamp_min(-60).exp2()


@Fused
def cast(values: Tensor, dtype: torch.dtype, unit: Tensor) -> Tensor:
    return (values.float() * unit.reciprocal()).to(dtype)


@Fused
def cast_transposed(values: Tensor, dtype: torch.dtype, unit: Tensor) -> Tensor:
    return (values.float() * unit.reciprocal()).to(dtype).T.contiguous()


@Fused
def cast_both_ways(values: Tensor, dtype: torch.dtype, unit: Tensor) -> tuple[Tensor, Tensor]:
    codes = (values.float() * unit.reciprocal()).to(dtype)
    return codes, codes.T.contiguous()


def _product(left: Tensor, right: Tensor, left_unit: Tensor, right_unit: Tensor, fast: bool = False) -> Tensor:
    """`left @ right.T`, the one order in memory that the tensor cores take. A `fast` sum keeps fewer digits."""
    if left.is_cpu:
        return matmul(left.float(), right.float().T).mul_(left_unit * right_unit).bfloat16()
    return torch._scaled_mm(left, right.T, left_unit, right_unit, out_dtype=torch.bfloat16, use_fast_accum=fast)
