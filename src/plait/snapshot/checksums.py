"""Checksums of a snapshot, which a GPU and the host can each work out from their own copy."""

from collections.abc import Iterable

import torch
from torch import Tensor

from plait.snapshot.slots import Slots
from plait.state.buffers import STATE_ROWS

_PIECE = 1 << 22  # Elements per checksum.


def of_buffers(slots: Slots, state: Tensor, parameters: Tensor) -> Tensor:
    """Queued on the device of the state."""
    runs = [run for row in state for run in slots.trained.in_buffer(row)]
    return _sums([*runs, *slots.frozen.in_buffer(parameters)], state.device)


def of_slot(slots: Slots, rows: Tensor) -> Tensor:
    runs = [run for row in rows[: len(STATE_ROWS)] for run in slots.trained.in_packed(row)]
    return _sums([*runs, *slots.frozen.in_packed(slots.frozen_weights())], rows.device)


def _sums(runs: Iterable[Tensor], device: torch.device) -> Tensor:
    """Sums of integers wrap around, and so are the same in whatever order a device adds them."""
    sums = [torch.zeros((), dtype=torch.int32, device=device)]  # A rank may own nothing.
    for run in runs:
        bits = run.view(torch.int32 if run.itemsize == 4 else torch.int16)
        sums += [piece.sum(dtype=bits.dtype).to(device, torch.int32) for piece in bits.split(_PIECE)]
    return torch.stack(sums)
