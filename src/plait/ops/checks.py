"""The self-checks of the decoder's kernels and matmuls."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from plait.device.comparison import Comparison, normal, spread
from plait.device.kernel import Kernel
from plait.device.self_check import Check
from plait.ops import fp8, matmuls
from plait.ops.kernel_calls import Calls, copy_of, kernel_calls
from plait.ops.widths import Widths

_ROWS_COMPARED = 256
_ADDMM_LIMIT = 5e-4  # Tensor cores cut off their sums' last bits. A product that is rounded to bf16 is well above it.
_FAST_SUM_LIMIT = 2**-5  # Hopper's fast fp8 sums keep about 14 bits.


def kernel_checks(widths: Widths, dtype: torch.dtype, in_fp8: bool, device: torch.device) -> Iterator[Check]:
    """Each Triton kernel against its PyTorch form. The run then uses the variants that these have compiled."""
    cost = (
        "plain PyTorch takes over, which is slower and takes more memory; lower --micro-batch-size if that runs out "
        "(compiling needs Triton and gcc)"
    )
    for kernel, calls in kernel_calls(widths, dtype, in_fp8, device).items():
        yield Check(kernel.name, f"{widths} {dtype}", cost, partial(kernel_trial, kernel, calls))


def matmul_checks(widths: Widths, dtype: torch.dtype, in_fp8: bool, device: torch.device) -> Iterator[Check]:
    """Run these after the kernels' checks, since they rely on the kernel that casts to fp8."""
    if dtype != torch.float32:
        cost = "weight gradients are multiplied in fp32, many times more slowly"
        yield Check(matmuls.ADDMM, f"{widths} {dtype}", cost, partial(_addmm_trial, widths, dtype, device))
    if in_fp8:
        cost = "fp8 operands are multiplied in bf16, which is slower than --precision bf16"
        yield Check(fp8.SCALED_MM, str(widths), cost, partial(_scaled_mm_trial, widths, dtype, device))


@torch.no_grad()
def kernel_trial(kernel: Kernel, calls: Calls) -> Iterator[Comparison]:
    for arguments in calls:
        ours, plain = copy_of(arguments), copy_of(arguments)
        results = tree_leaves((kernel.fast(*ours), ours)), tree_leaves((kernel.plain(*plain), plain))
        yield from (Comparison(got, expected) for got, expected in zip(*results, strict=True) if torch.is_tensor(got))


def _addmm_trial(widths: Widths, dtype: torch.dtype, device: torch.device) -> Iterator[Comparison]:
    for tokens, outputs, inputs in (*widths.linears, *(it.head for it in widths.logits)):
        gradient, x = _operands(tokens, outputs, inputs, dtype, device)
        total = normal(2, (outputs, inputs), torch.float32, device).mul_(tokens**0.5)  # As large as the product.
        rows = spread(outputs, _ROWS_COMPARED, device)
        expected = total[rows].double() + gradient.T[rows].double() @ x.double()
        matmuls.add_16_bit_matmul(total, gradient.T, x)
        yield Comparison(total[rows], expected, _ADDMM_LIMIT)


def _scaled_mm_trial(widths: Widths, dtype: torch.dtype, device: torch.device) -> Iterator[Comparison]:
    for tokens, outputs, inputs in widths.linears:
        wide, precise = _operands(tokens, outputs, inputs, dtype, device)
        gradient, x = fp8.Cast.of(wide, fp8.WIDE), fp8.Cast.of(precise, fp8.PRECISE)
        weight = fp8.Cast.of(normal(2, (outputs, inputs), dtype, device), fp8.PRECISE)
        for *operands, fast in (
            (x.codes, weight.codes, x.unit, weight.unit, True),
            (gradient.codes, weight.transposed, gradient.unit, weight.unit, False),
            (gradient.transposed, x.transposed, gradient.unit, x.unit, False),
        ):
            left, right, left_unit, right_unit = operands
            got = fp8.scaled_product(left, right, left_unit, right_unit, fast)
            yield Comparison(
                got, fp8.plain_product(left, right, left_unit, right_unit), _FAST_SUM_LIMIT if fast else None
            )


def _operands(
    tokens: int, outputs: int, inputs: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The gradient of a linear layer's output, and its input."""
    return normal(0, (tokens, outputs), dtype, device), normal(1, (tokens, inputs), dtype, device)
