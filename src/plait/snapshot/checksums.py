"""Checksums of a snapshot, which a GPU and the host can each work out from their own copy."""

from collections.abc import Iterable

import torch
from torch import Tensor

from plait.snapshot.slots import Slots
from plait.state.buffers import STATE_ROWS

_PIECE = 1 << 22  # Elements to a checksum.


def of_buffers(slots: Slots, state: Tensor, parameters: Tensor) -> Tensor:
    """Queued on the device of the buffers."""
    stretches = [stretch for row in state for stretch in slots.trained.stretches(row)]
    return _sums([*stretches, *slots.frozen.stretches(parameters)], state.device)


def of_slot(slots: Slots, rows: Tensor) -> Tensor:
    stretches = [stretch for row in rows[: len(STATE_ROWS)] for stretch in slots.trained.parts(row)]
    return _sums([*stretches, *slots.frozen.parts(slots.frozen_weights())], rows.device)


def _sums(stretches: Iterable[Tensor], device: torch.device) -> Tensor:
    """Sums of integers wrap around, and so are the same in whatever order a device adds them."""
    sums = [torch.zeros((), dtype=torch.int32, device=device)]  # A rank may own nothing.
    for stretch in stretches:
        bits = stretch.view(torch.int32 if stretch.itemsize == 4 else torch.int16)
        sums += [piece.sum(dtype=bits.dtype).int() for piece in bits.split(_PIECE)]
    return torch.stack(sums)
