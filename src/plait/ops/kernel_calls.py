"""Sample arguments for every Triton kernel of the decoder, laid out as a training step lays them out.

So a check that runs them compiles just the variants that the run then uses. To check a call, give each form its own
`copy_of` the arguments, and compare both the results and the arguments, since a kernel may work in place.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from plait.device.comparison import normal
from plait.device.kernel import Kernel
from plait.layout.alignment import FP8_ALIGNMENT
from plait.ops import fp8 as casts
from plait.ops import kernels
from plait.ops.widths import Widths

Calls = Iterator[tuple[Any, ...]]

_MOST_ELEMENTS = 1 << 26  # Of one argument. The plain forms hold several copies of it in fp32.
_TARGET_STEP = 1_000_003  # From one row's target to the next. It is prime, so they fall all over any vocabulary.


def kernel_calls(widths: Widths, dtype: torch.dtype, fp8: bool, device: torch.device) -> dict[Kernel, Calls]:
    """One call for each variant of each kernel that such a run uses. Tensors are made as the calls are read."""
    samples = _Samples(widths, dtype, device)
    calls = {
        kernels.add_and_norm: samples.add_and_norm(),
        kernels.norm_backward: samples.norm_backward(),
        kernels.swiglu: samples.swiglu(),
        kernels.swiglu_backward: samples.swiglu_backward(),
        kernels.split_and_rotate: samples.split_and_rotate(),
        kernels.split_and_rotate_backward: samples.split_and_rotate_backward(),
        kernels.logit_statistics: samples.logit_statistics(),
        kernels.logits_to_gradient: samples.logits_to_gradient(),
    }
    if fp8:
        calls[casts.cast] = samples.cast()
    return calls


def copy_of(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Unlike `clone`, it keeps the gaps between a slice's rows, and so the variant."""
    return tuple(
        arg.new_empty_strided(arg.shape, arg.stride()).copy_(arg) if isinstance(arg, Tensor) else arg for arg in args
    )


class _Samples:
    """Each public method gives the calls of the kernel of its name."""

    def __init__(self, widths: Widths, dtype: torch.dtype, device: torch.device) -> None:
        self._widths, self._dtype, self._device = widths, dtype, device
        queries, keys = widths.attended
        self._heads = [queries, keys, keys]

    def add_and_norm(self) -> Calls:
        for x, update in self._norm_inputs(seed=0):
            yield x, update, self._normal(2, x.shape[-1]), self._widths.eps

    def norm_backward(self) -> Calls:
        for (x, _), (gradient, residual) in zip(self._norm_inputs(seed=0), self._norm_inputs(seed=3), strict=True):
            weight = self._normal(2, x.shape[-1])
            scale = kernels.add_and_norm.plain(x, None, weight, self._widths.eps)[2]
            yield gradient, residual, x, weight, scale, weight.float() * len(x) ** 0.5  # As large as what is added.

    def swiglu(self) -> Calls:
        yield (self._rows(0, self._widths.segment, 2 * self._widths.inner),)

    def swiglu_backward(self) -> Calls:
        for (gate_up,) in self.swiglu():
            yield self._normal(1, len(gate_up), self._widths.inner), gate_up

    def split_and_rotate(self) -> Calls:
        qkv = self._qkv(seed=0)
        angles = self._normal(1, len(qkv), self._widths.head_dim // 2).float()
        yield qkv, torch.stack((angles.cos(), angles.sin()), 1), *self._widths.attended

    def split_and_rotate_backward(self) -> Calls:
        for qkv, table, *_ in self.split_and_rotate():
            yield *(gradient.contiguous() for gradient in qkv.split(self._heads, 1)), table

    def logit_statistics(self) -> Calls:
        # Widely spread, so that a few probabilities in each row are large enough for an error in them to show.
        logits = self._rows(0, self._widths.logit_rows, self._widths.vocabulary).mul_(4)
        yield logits, torch.arange(len(logits), device=self._device) * _TARGET_STEP % self._widths.vocabulary

    def logits_to_gradient(self) -> Calls:
        for logits, columns in self.logit_statistics():
            log_total = kernels.logit_statistics.plain(logits, columns)[0]
            columns[::3] -= self._widths.vocabulary  # These targets belong to another rank.
            yield logits, log_total, columns, self._normal(1, len(logits)).float()

    def cast(self) -> Calls:
        widths = self._widths
        for columns in (widths.hidden, widths.inner):  # A width that needs padding takes other code.
            rows = max(1, min(widths.segment, _MOST_ELEMENTS // columns) // FP8_ALIGNMENT) * FP8_ALIGNMENT
            for seed, dtype in enumerate((casts.PRECISE, casts.WIDE)):
                values = self._normal(seed, rows, columns)
                values[-seed, -seed] = -100  # The first element or the last alone settles the unit.
                yield values, dtype, FP8_ALIGNMENT

    def _norm_inputs(self, seed: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        first, second = (self._rows(seed + n, self._widths.residual, self._widths.hidden) for n in range(2))
        yield first, None
        yield first, second
        if self._widths.qk_norm:
            query, key, _ = self._qkv(seed).split(self._heads, 1)
            yield query, None
            if key.shape != query.shape:
                yield key, None

    def _qkv(self, seed: int) -> Tensor:
        return self._rows(seed, self._widths.tokens, sum(self._heads), self._widths.head_dim)

    def _rows(self, seed: int, rows: int, *shape: int) -> Tensor:
        """An odd number of them, so that a kernel's last block is only partly full."""
        most = min(rows, _MOST_ELEMENTS // math.prod(shape))
        return self._normal(seed, max(2, (most - 1) | 1), *shape)

    def _normal(self, seed: int, *shape: int) -> Tensor:
        return normal(seed, shape, self._dtype, self._device)
