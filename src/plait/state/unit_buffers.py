"""The full-size buffers that ZeRO stages 2 and 3 reuse for one unit after another."""

from collections.abc import Iterator

import torch
from torch import Tensor

from plait.layout.degrees import shifted
from plait.layout.shard_map import Bucket, Unit
from plait.parallel.comm_stream import Wait
from plait.state.buffers import part


class UnitBuffer:
    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.memory = torch.zeros(size, dtype=dtype, device=device)
        self.unit: Unit | None = None  # Which lies in it, from its start on.
        self.pending: list[Wait] = []  # The collectives that still use it.
        self._own_views = count_views(self.memory)

    def wait(self) -> None:
        while self.pending:
            self.pending.pop()()

    def is_viewed(self) -> bool:
        """Whether a tensor that was made from it is still alive."""
        return not self.pending and count_views(self.memory) > self._own_views

    def backs(self, tensor: Tensor) -> bool:
        return not tensor.is_sparse and tensor.untyped_storage()._cdata == self.memory.untyped_storage()._cdata

    def take_back(self) -> None:
        """Make it ready to be overwritten. Whoever has kept a view keeps the old memory, and so the right values."""
        self.wait()
        if self.is_viewed():
            self.memory = torch.empty_like(self.memory)


class BufferPair:
    """The computation uses the `current` one, while a collective uses the `other`."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.current, self.other = UnitBuffer(size, dtype, device), UnitBuffer(size, dtype, device)

    def __iter__(self) -> Iterator[UnitBuffer]:
        return iter((self.current, self.other))

    def swap(self) -> None:
        self.current, self.other = self.other, self.current

    def await_all(self) -> None:
        for buffer in self:
            buffer.wait()


def bucket_in(memory: Tensor, unit: Unit, bucket: Bucket) -> Tensor:
    return part(memory, shifted(bucket.flat, -unit.flat.start))


def count_views(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
