"""Matrix products, each by the fastest route on its device."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.device import fast_paths

ADDMM = "addmm"
_SUMMED_AT_ONCE = 1 << 22  # Elements. oneDNN cannot add into a tensor, so this bounds the temporary.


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
    if left.is_cuda:
        return left @ right
    # Most CPUs multiply 16-bit floats many times more slowly than fp32.
    multiply = _by_onednn if _suits_onednn(left, right, tokens=len(left)) else torch.mm
    return multiply(left.float(), right.float()).to(left.dtype)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a product into an fp32 tensor, with no rounding to 16 bits."""
    if left.is_cuda and left.dtype != torch.float32 and fast_paths.is_on(ADDMM):
        add_16_bit_matmul(total, left, right)
    elif _suits_onednn(left, right, tokens=len(right)):
        rows, right = 64 * max(1, _SUMMED_AT_ONCE // total.shape[1] // 64), right.float()
        for part, factor in zip(total.split(rows), left.split(rows), strict=True):
            part += _by_onednn(factor.float(), right)
    else:
        total.addmm_(left.float(), right.float())


def add_16_bit_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """On a GPU's tensor cores, which add up in fp32 anyway."""
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


def _suits_onednn(left: Tensor, right: Tensor, tokens: int) -> bool:
    if not (left.is_cpu and torch.backends.mkldnn.enabled and _onednn_is_faster()):
        return False
    if torch.is_grad_enabled() and (left.requires_grad or right.requires_grad):
        return False  # Its operator has no backward pass.
    # It keeps a kernel for each shape, so the size that varies may take few values. Admitting the first shapes seen
    # would make a resumed run round differently.
    is_round = tokens.bit_count() == 1 and all(size >= 128 and size % 64 == 0 for size in (len(left), *right.shape))
    return is_round and (right.is_contiguous() or right.T.is_contiguous())  # It is slow on gaps between rows.


@cache
def _onednn_is_faster() -> bool:
    """On AMD's processors with AVX-512 torch's default, MKL, reaches half its speed."""
    processors = Path("/proc/cpuinfo")
    is_amd = processors.exists() and "AuthenticAMD" in processors.read_text()
    return is_amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
