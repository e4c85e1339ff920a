"""The self-check of the AdamW kernel."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from plait.device.comparison import Comparison, normal
from plait.device.self_check import Check
from plait.layout.stage_buffer import ALIGNMENT
from plait.optim.adamw import Hyperparameters, Operands, fused_adamw

_MOST_ELEMENTS = 1 << 22  # Thousands of the kernel's blocks, so more would show nothing new.
# Large enough that the masters' own rounding does not hide an error in the update or in the decay.
_SETTINGS = Hyperparameters(lr=0.1, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1)


def adamw_check(largest_parameter: int, dtype: torch.dtype, device: torch.device) -> Check:
    size = -(-min(largest_parameter, _MOST_ELEMENTS) // ALIGNMENT) * ALIGNMENT
    cost = "the update takes three passes over memory in place of one"
    return Check(fused_adamw.name, f"{size} elements {dtype}", cost, partial(_trial, size, dtype, device))


def _trial(size: int, dtype: torch.dtype, device: torch.device) -> Iterator[Comparison]:
    sizes = [size, ALIGNMENT, 67 * ALIGNMENT]
    before = normal(0, (4, sum(sizes)), torch.float32, device)
    before[3].square_().add_(0.1)
    divisor = torch.full((), 4.0, device=device)
    for skip in (0.0, 1.0):
        ours, plain, weights = before.clone(), before.clone(), torch.zeros_like(before[0], dtype=dtype)
        for update, rows in ((fused_adamw.plain, plain), (fused_adamw.fast, ours)):
            update(divisor, torch.full((), skip, device=device), _operands(rows, weights.zero_(), sizes), _SETTINGS)
        for row in range(len(before)):
            yield Comparison(ours[row] - before[row], plain[row] - before[row])
        yield Comparison(weights.float(), ours[0].to(dtype).float())


def _operands(rows: Tensor, weights: Tensor, sizes: list[int]) -> list[Operands]:
    counts = torch.arange(1, len(sizes) + 1, dtype=torch.float32, device=rows.device)
    parts = zip(rows.split(sizes, 1), weights.split(sizes), counts, strict=True)
    return [Operands._make((*state, weight, count)) for state, weight, count in parts]
