"""One rank's place in a layout: its device and its groups."""

from datetime import timedelta

import torch
import torch.distributed as dist

from plait.layout.degrees import AXES, SHARD_AXES, Axis, Layout
from plait.parallel.group import Group


class Mesh:
    """Building one is a collective of all ranks. Groups that run at the same time have a communicator each."""

    def __init__(self, layout: Layout, device: torch.device, timeout: float = 600.0) -> None:
        self.layout = layout
        self.device = device
        self.timeout = timeout
        self.rank = dist.get_rank() if layout.world_size > 1 else 0
        self._groups: list[Group] = []
        self.tp = self._group("tp")
        self.sep = self._group("sep")
        self.pp = self._group("pp")
        self.dp = self._group("dp")
        self.shard = self._group(*SHARD_AXES)
        self.world = self._group(*AXES)
        # NCCL sets a group up in its first call, which must involve every member.
        self.world.all_reduce(torch.zeros(1, device=device))
        # All ranks again, on the CPU: for JSON and checkpoint data.
        self.control = self._group(*AXES, on_cpu=True) if device.type == "cuda" else self.world

    def close(self) -> None:
        while self._groups:
            dist.destroy_process_group(self._groups.pop().handle)

    def _group(self, *axes: Axis, on_cpu: bool = False) -> Group:
        layout = self.layout
        if layout.size(*axes) == 1:
            return Group((self.rank,), self.rank)
        firsts = (rank for rank in range(layout.world_size) if layout.index(rank, *axes) == 0)
        handle, _ = dist.new_subgroups_by_enumeration(
            [list(layout.group(first, *axes)) for first in firsts],
            timeout=timedelta(seconds=self.timeout),
            backend="gloo" if on_cpu or self.device.type == "cpu" else "nccl",
        )
        self._groups.append(Group(layout.group(self.rank, *axes), self.rank, handle))
        return self._groups[-1]
