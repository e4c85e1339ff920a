"""The self-check of fused AdamW."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from plait.device.comparison import Comparison, normal
from plait.device.self_check import Check
from plait.optim import adamw

_MOST_ELEMENTS = 1 << 22  # The kernel works in blocks of 65,536, so more would show nothing new.
# Large enough that the masters' own rounding does not hide an error in the update or in the decay.
_SETTINGS = adamw.Hyperparameters(lr=0.1, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1)


def adamw_check(largest_parameter: int, device: torch.device) -> Check:
    size = min(largest_parameter, _MOST_ELEMENTS)
    cost = "the update takes a dozen passes over memory in place of one"
    return Check(adamw.FUSED_ADAMW, f"{size} elements", cost, partial(_trial, size, device))


def _trial(size: int, device: torch.device) -> Iterator[Comparison]:
    sizes = [size, 1, 67, 4096]  # A rank's cuts start anywhere, and the kernel has other code for unaligned ones.
    before = normal(0, (4, sum(sizes)), torch.float32, device)
    before[3].square_().add_(0.1)
    divisor = torch.full((), 4.0, device=device)
    for skip in (False, True):
        ours, plain = before.clone(), before.clone()
        for update, rows in ((adamw.update_fused, ours), (adamw.update_plainly, plain)):
            update(_operands(rows, sizes), _SETTINGS, divisor, torch.full((), skip, device=device))
        for row in (0, 2, 3):  # The gradient is free to change.
            yield Comparison(ours[row] - before[row], plain[row] - before[row])


def _operands(rows: Tensor, sizes: list[int]) -> list[adamw.Operands]:
    counts = torch.arange(1, len(sizes) + 1, dtype=torch.float32, device=rows.device)
    parts = zip(rows.split(sizes, 1), counts, strict=True)
    return [adamw.Operands(master, gradient, mean, square, count) for (master, gradient, mean, square), count in parts]
