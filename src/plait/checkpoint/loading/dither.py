"""Making up master weights for a checkpoint that was saved without them.

If each were set to its 16-bit weight, all would be half a unit from the next 16-bit value, and small updates would
change no weight for many steps. So each is drawn from among the values that round to its weight, as the true one was.
The draw depends on the step, the tensor and the element's index, and so not on the layout.
"""

import torch
import xxhash
from torch import Tensor

from plait.layout.shard_map import Extent
from plait.state.owned import held

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_AT_ONCE = 1 << 18
_LOW_WORD = (1 << 32) - 1


def dither(masters: Tensor, extent: Extent, dtype: torch.dtype, step: int) -> None:
    """Move an extent's masters, which are values of `dtype`, without changing what they round to."""
    key, reach = xxhash.xxh32_intdigest(f"{step} {extent.name}".encode()), (1 << _DROPPED_BITS[dtype] - 1) - 1
    for start in range(extent.start, extent.stop, _AT_ONCE):
        for piece in extent.clip(start, start + _AT_ONCE):
            values = held(masters, piece)
            rows, columns = (torch.arange(count, device=masters.device) for count in (piece.rows, piece.width))
            places = (piece.start + rows[:, None] * piece.stride + columns).view(-1)
            offsets = (_scramble(places + key) * (2 * reach + 1) >> 32) - reach
            values.view(torch.int32).add_(offsets.masked_fill_((values == 0) | ~values.isfinite(), 0).int())


def _scramble(numbers: Tensor) -> Tensor:
    """Evenly spread 32-bit numbers. The factor is small enough that no product overflows."""
    for _ in range(3):
        numbers = (numbers & _LOW_WORD) * 0x5BD1E995 & _LOW_WORD
        numbers ^= numbers >> 15
    return numbers
