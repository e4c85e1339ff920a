"""The node topology (which ranks share a machine) and the capacity check (whether their slots fit in its RAM)."""

import itertools
import os
import shutil
import socket
import time
from pathlib import Path

import torch

from plait.errors import Notify, PlaitError
from plait.host.limits import available_memory, usable_cores
from plait.layout.shard_plan import ShardPlan
from plait.parallel.group import Group
from plait.snapshot import emergency
from plait.snapshot.shm_directory import RAM, ShmDirectory, free_unneeded
from plait.state.buffers import STATE_ROWS

_MARGIN = 1 << 20  # For a rank's small files.
_WORTH_REPORTING = 1 << 30  # Unclaimed snapshots of this size are reported to every job that needs slots.


class NodeTopology:
    """Building one, and each method, is a collective."""

    def __init__(self, shm: ShmDirectory, peers: Group) -> None:
        self._shm, self._peers = shm, peers
        places = peers.gather_json([machine_name(), shm.path.name])
        self._names = [machine for machine, _ in places]
        self.count = len(set(self._names))
        self.local_ranks = self._names.count(self._names[peers.index])
        self.is_leader = places.index(places[peers.index]) == peers.index  # One rank for each directory.

    def wait_for_old_savers(self, run_folder: Path, seconds: float, notify: Notify) -> None:
        """The savers of a job that has just died, here or elsewhere, are still reading its slots and writing."""
        deadline, idle = time.monotonic() + seconds, not self.is_leader
        for attempt in itertools.count():
            idle = idle or (self._shm.wait_until_idle(1.0) and not emergency.has_savers(run_folder))
            answers = self._peers.gather_json([idle, time.monotonic() > deadline])
            if all(idle for idle, _ in answers):
                break
            if any(late for _, late in answers):
                raise PlaitError(
                    f"after {seconds:g} s, an earlier job of this run still uses its snapshots; end its processes on "
                    "all its machines (the savers are named plait-saver), then try again. If a machine was lost with "
                    f"its lock on {run_folder / emergency.LOCK_FILE}, remove that file"
                )
            if attempt == 0:
                notify("waiting for the savers of this run's last job, which are putting its snapshot on disk")
            time.sleep(0.2)
        if failures := [it for it in self._peers.gather_json(self.is_leader and emergency.failure(self._shm)) if it]:
            notify(f"warning: when this run last failed, {failures[0]}")

    def free_unneeded(self, notify: Notify) -> None:
        unclaimed = free_unneeded() if self.is_leader else []
        mine = [f"{shm.path} ({_size(size)})" for shm in unclaimed if (size := shm.nbytes()) >= _WORTH_REPORTING]
        if found := [text for texts in self._peers.gather_json(mine) for text in texts]:
            notify(
                f"RAM still holds snapshots of runs that were moved, restored or deleted: {', '.join(found[:3])}. "
                "`plait checkpoint list` shows them, and `plait checkpoint free` discards them"
            )

    def shortage(self, needed: int, buffer_bytes: int) -> str | None:
        """Describe a machine that is short of RAM, given this rank's bytes of slots and of buffers still to come."""
        promised = zip(self._peers.gather_json(buffer_bytes), self._names, strict=True)
        buffer_bytes = sum(count for count, name in promised if name == self._names[self._peers.index])
        reusable = self._shm.nbytes() if self.is_leader else 0
        answers = self._peers.gather_json([needed + _MARGIN, reusable, free_bytes(buffer_bytes)])
        for name in dict.fromkeys(self._names):
            needs, reusables, frees = zip(
                *(a for a, n in zip(answers, self._names, strict=True) if n == name), strict=True
            )
            if sum(needs) > (free := min(frees) + sum(reusables)):
                return f"{RAM} on {name.partition(' ')[0]} has {_size(free)} free, and {_size(sum(needs))} are needed"
        return None


def free_bytes(promised: int) -> int:
    """A tmpfs may be larger than the memory behind it, so the machine's and the container's limits count too."""
    if not os.access(RAM, os.W_OK):
        return 0
    return max(0, min(shutil.disk_usage(RAM).free, available_memory() - promised))


def host_bytes(plan: ShardPlan, rank: int, dtype: torch.dtype, device: torch.device, *, offload: bool) -> int:
    """What a rank's flat buffers take of the host's memory."""
    shard_map = plan.map(rank)
    state = 4 * len(STATE_ROWS) * shard_map.state_size
    if device.type == "cpu":
        return shard_map.parameter_size * dtype.itemsize + 4 * shard_map.gradient_size + state
    return state if offload else 0


def saver_threads(device: torch.device, local_ranks: int) -> int:
    """For the EMA. A GPU run has idle cores. On the CPU the trainers use them, and a fork has no thread pool."""
    return 1 if device.type == "cpu" else max(1, min(8, usable_cores() // local_ranks - 2))


def machine_name() -> str:
    """Host names need not differ between machines, and containers on one machine need not share /dev/shm."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {RAM.stat().st_dev}"
    except OSError:
        return socket.gethostname()


def _size(count: int) -> str:
    return f"{count:,} bytes ({count / 2**30:.2f} GiB)"
