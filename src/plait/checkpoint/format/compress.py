"""Adam's moments in 8 or 4 bits. Each group of a flattened tensor becomes a row of bytes: bf16 scales, then codes.

Groups are counted from the start of the whole tensor, so the result does not depend on the layout.

The update is `exp_avg / sqrt(exp_avg_sq)`, so what matters is the *relative* error of the second moment: on a linear
grid its small values round to zero and their updates explode. It gets a logarithmic grid between its group's extremes.
The first moment may safely round to zero, and gets a square-root grid, which is finer near zero than a linear one.
"""

import torch
from torch import Tensor

from plait.checkpoint.format.manifest import GROUP, Encoding, row_bytes

_TINY = torch.finfo(torch.float32).tiny
# Second moments further below their group's largest are rounded up to this, which only shortens their steps.
_OCTAVES = {8: 48, 4: 24}


def encode(values: Tensor, encoding: Encoding) -> Tensor:
    """Flat fp32 values, from the start of a group on, as flat bytes."""
    bits = int(encoding[-1])
    if len(values) % GROUP:  # Repeating the last value leaves the group's extremes as they are.
        values = torch.cat([values, values[-1:].expand(-len(values) % GROUP)])
    scales, codes = (_log_codes if encoding.startswith("log") else _sqrt_codes)(values.view(-1, GROUP), bits)
    codes = codes.to(torch.uint8)
    if bits == 4:
        codes = codes[:, : GROUP // 2] | codes[:, GROUP // 2 :] << 4
    return torch.cat([scales.view(torch.uint8), codes], dim=1).view(-1)


def decode(data: Tensor, encoding: Encoding) -> Tensor:
    """Whole rows of bytes as flat fp32 values, the padding of a last group included."""
    bits, rows = int(encoding[-1]), data.view(-1, row_bytes(encoding))
    first_code = rows.shape[1] - GROUP * bits // 8
    scales, codes = rows[:, :first_code].contiguous().view(torch.bfloat16).float(), rows[:, first_code:]
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], dim=1)
    if encoding.startswith("log"):
        floor, step = _log_grid(scales, bits)
        return codes.float().sub_(1).mul_(step).add_(floor).exp2_().masked_fill_(codes == 0, 0).view(-1)
    middle = 2 ** (bits - 1) - 1
    roots = codes.float().sub_(middle).div_(middle)
    return roots.abs().mul_(roots).mul_(scales).view(-1)


def _sqrt_codes(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    middle, sizes = 2 ** (bits - 1) - 1, groups.abs()
    scales = _to_bf16(sizes.amax(1, keepdim=True))
    roots = sizes.div_(scales.float().clamp_min(_TINY)).clamp_max_(1).sqrt_()
    return scales, roots.mul_(middle).round_().copysign_(groups).add_(middle)


def _log_codes(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Code 0 is an exact zero, as in the rows of an embedding that no token has touched."""
    zero, largest = groups == 0, groups.amax(1, keepdim=True)
    smallest = torch.where(zero, largest, groups).amin(1, keepdim=True).maximum(largest * 2.0 ** -_OCTAVES[bits])
    scales = _to_bf16(torch.cat([smallest, largest], dim=1).clamp_min(_TINY))
    floor, step = _log_grid(scales.float(), bits)
    levels = groups.clamp_min(_TINY).log2_().sub_(floor).div_(step.clamp_min(1e-6)).round_().clamp_(0, 2**bits - 2)
    return scales, levels.add_(1).masked_fill_(zero, 0)


def _log_grid(scales: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    floor, top = scales.log2().split(1, dim=1)
    return floor, (top - floor) / (2**bits - 2)


def _to_bf16(scales: Tensor) -> Tensor:
    return scales.clamp_max(torch.finfo(torch.bfloat16).max).bfloat16()
