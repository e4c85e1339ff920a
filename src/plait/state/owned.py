"""The elements that one rank owns, and so saves and loads, and how they map onto ranges of whole tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from plait.layout.shard_map import Extent
from plait.state.buffers import STATE_ROWS, FlatBuffers


@dataclass(frozen=True)
class Owned:
    """`extents` index each of the flat `rows` (the state's, and perhaps "ema"); `frozen_extents` index `frozen`."""

    extents: Sequence[Extent]
    rows: Mapping[str, Tensor]
    frozen_extents: Sequence[Extent] = ()
    frozen: Tensor = field(default_factory=lambda: torch.empty(0))

    @property
    def dtype(self) -> torch.dtype:
        """Of the run's weights."""
        return self.frozen.dtype

    @classmethod
    def of(cls, buffers: FlatBuffers, ema: Tensor | None = None) -> Self:
        rows = dict(zip(STATE_ROWS, buffers.state, strict=True)) | ({} if ema is None else {"ema": ema})
        return cls(buffers.map.owned, rows, buffers.saved_extents.frozen, buffers.parameters.detach())


def whole(name: str, numel: int) -> Extent:
    return Extent(name, 0, 1, numel, numel, 0)


def held(buffer: Tensor, extent: Extent) -> Tensor:
    """An extent's elements in the buffer that holds them."""
    return buffer[extent.offset : extent.offset + extent.size]


def within(flat: Tensor, start: int, extent: Extent) -> Tensor:
    """An extent's elements as a rows x width view of `flat`, which is the flattened tensor from `start` on."""
    return flat[extent.start - start :].as_strided((extent.rows, extent.width), (extent.stride, 1))
