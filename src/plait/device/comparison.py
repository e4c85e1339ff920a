"""Sample tensors for a self-check, and the measure of how far two results are apart."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_DISTINCT = 1_000_003  # Random numbers repeat after so many. It is prime, so they do not repeat from row to row.
_COMPARED_AT_ONCE = 1 << 24
_WIDE_LIMIT = 1e-4  # For fp32, whose sums differ with their order.


class Comparison(NamedTuple):
    got: Tensor
    expected: Tensor
    limit: float | None = None  # By default, what rounding to the dtype of `got` explains.

    def allowed(self) -> float:
        is_16_bit = self.got.dtype in (torch.bfloat16, torch.float16)
        return self.limit or (2 * torch.finfo(self.got.dtype).eps if is_16_bit else _WIDE_LIMIT)

    @torch.no_grad()
    def error(self) -> float:
        """Relative, and the worse of two: by the norm, which shows a drift, and by the largest element, a stray one."""
        if self.got.shape != self.expected.shape:
            return math.inf
        if not self.got.numel():
            return 0.0
        pieces = [tensor.flatten().split(_COMPARED_AT_ONCE) for tensor in (self.got, self.expected)]
        sizes = torch.stack([_sizes(got.float(), expected.float()) for got, expected in zip(*pieces, strict=True)])
        norms, largest = sizes[:, :2].square().sum(0).sqrt(), sizes[:, 2:].amax(0)
        errors = [difference / max(size, 1e-30) for difference, size in (norms.tolist(), largest.tolist())]
        return math.inf if any(map(math.isnan, errors)) else max(errors)


def normal(seed: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Drawn on the host by a generator of their own: the same on every device, and no seed of the run is disturbed."""
    count = math.prod(shape)
    drawn = torch.randn(min(count, _DISTINCT), generator=torch.Generator().manual_seed(seed), device="cpu")
    return drawn.to(device, dtype).repeat(-(-count // _DISTINCT))[:count].view(shape)


def spread(count: int, most: int, device: torch.device) -> Tensor:
    """Up to `most` indices from all over `range(count)`, with both of its ends."""
    picked = min(count, most)
    return torch.arange(picked, device=device) * (count - 1) // max(1, picked - 1)


def _sizes(got: Tensor, expected: Tensor) -> Tensor:
    both = (got - expected).abs(), expected.abs()
    return torch.stack([*(x.square().sum().sqrt() for x in both), *(x.max() for x in both)])
