"""The self-checks of the experts' Triton kernels, with sample arguments that are laid out as a step's are."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait.device.comparison import normal
from plait.device.kernel import Kernel
from plait.device.self_check import Check
from plait.ops import grouped
from plait.ops.checks import kernel_trial
from plait.ops.dispatch import Sorting
from plait.ops.kernel_calls import Calls
from plait.ops.widths import ExpertShape

MATMULS = grouped.grouped_matmul, grouped.add_grouped_products
KERNELS = *MATMULS, grouped.sum_rows, grouped.weighted_glu, grouped.weighted_glu_backward
_MOST_ROWS = 4099


def expert_checks(shapes: tuple[ExpertShape, ...], dtype: torch.dtype, device: torch.device) -> Iterator[Check]:
    """Run these after the matmuls' checks, since the plain forms rely on those."""
    for kernel in KERNELS if shapes else ():
        slower = "the host waits for the GPU, and multiplies expert by expert" if kernel in MATMULS else None
        cost = f"{slower or 'plain PyTorch takes over'}, which is slower (compiling needs Triton and gcc)"
        calls = (call for shape in shapes for call in expert_calls(kernel, shape, dtype, device))
        yield Check(kernel.name, f"{shapes} {dtype}", cost, partial(kernel_trial, kernel, calls))


def expert_calls(kernel: Kernel, shape: ExpertShape, dtype: torch.dtype, device: torch.device) -> Calls:
    """One call for each variant of the kernel that a run with that shape uses."""
    yield from getattr(_Samples(shape, dtype, device), kernel.name)()


class _Samples:
    """Each public method gives the calls of the kernel of its name."""

    def __init__(self, shape: ExpertShape, dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._dtype, self._device = shape, dtype, device
        self._rows = max(3, min(shape.tokens * shape.choices, _MOST_ROWS)) | 1
        # A few experts get most of the rows, and the first gets none.
        drawn = normal(0, (self._rows, 1), torch.float32, device).abs().pow(3).mul(shape.experts / 8).long()
        self._offsets = Sorting.of(shape.experts - 1 - drawn % max(1, shape.experts - 1), shape.experts).offsets
        self._matrices = (2 * shape.inner, shape.hidden), (shape.hidden, shape.inner)

    def grouped_matmul(self) -> Calls:
        experts = self._shape.experts
        for (outputs, inputs), has_bias in zip(self._matrices, (self._shape.bias, False), strict=True):
            matrices = self._normal(1, experts, outputs, inputs).mul_(inputs**-0.5)
            biases = self._normal(2, experts, outputs) if has_bias else None
            yield self._normal(3, self._rows, inputs), matrices.mT, self._offsets, biases
            yield self._normal(3, self._rows, outputs), matrices, self._offsets, None

    def add_grouped_products(self) -> Calls:
        for outputs, inputs in (*self._matrices, *[(2 * self._shape.inner, 1)] * self._shape.bias):
            totals = normal(1, (self._shape.experts, outputs, inputs), torch.float32, self._device)
            yield self._normal(2, self._rows, outputs), self._normal(3, self._rows, inputs), self._offsets, totals

    def sum_rows(self) -> Calls:
        for choices in dict.fromkeys((self._shape.choices, self._shape.top_k)):
            tokens = self._rows // choices | 1
            places = self._normal(1, tokens * choices).argsort().view(tokens, choices)
            yield self._normal(2, tokens * choices, self._shape.hidden), places

    def weighted_glu(self) -> Calls:
        yield self._glu_arguments()

    def weighted_glu_backward(self) -> Calls:
        yield self._normal(3, self._rows, self._shape.inner), *self._glu_arguments()

    def _glu_arguments(self) -> tuple[Any, ...]:
        glu = self._shape.glu
        gate_up = self._normal(1, self._rows, 2 * self._shape.inner).mul_(glu.limit or 1)  # So that some are clamped.
        return gate_up, self._normal(2, self._rows).float(), glu

    def _normal(self, seed: int, *shape: int) -> Tensor:
        return normal(seed, shape, self._dtype, self._device)
