"""Reading a running job's buffers from another process."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import TypeAdapter
from torch import Tensor

from plait.errors import PlaitError
from plait.layout.shard_map import OwnedExtents
from plait.layout.shard_plan import ShardPlan
from plait.snapshot import format1
from plait.snapshot.channel import Channel, Message
from plait.snapshot.live_server import PROTOCOL_VERSION, TableEntry, is_same_user
from plait.snapshot.shm_directory import name_of
from plait.state.ipc import open_handle
from plait.state.owned import held, within


class LiveBuffers:
    """The weights and optimizer state of a job that you run on this machine, mapped with no copy.

    They are the job's own memory: never write to them, and read them inside `paused()` to see one whole step.
    `timeout` bounds each wait for the job, in seconds.
    """

    def __init__(self, run_folder: str | os.PathLike[str], timeout: float = 600.0) -> None:
        self._folder, self._timeout = Path(run_folder), timeout
        self._channels: dict[int, Channel] = {}
        self._buffers: dict[int, dict[str, Tensor]] = {}
        self._tables: dict[int, list[TableEntry]] = {}
        self._owned: dict[int, OwnedExtents] = {}
        self._paused = False
        try:
            for rank in _listening_ranks(name_of(self._folder)):
                self._open(rank)
            if not self._channels:
                raise PlaitError(f"no job of yours is training in {run_folder} on this machine; start it first")
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def ranks(self) -> list[int]:
        """The job's ranks on this machine."""
        return list(self._channels)

    def table(self, rank: int) -> list[TableEntry]:
        """The name, buffer, shape, dtype and range (`start`, `stop`) of each view of a rank's buffers."""
        return list(self._tables[rank])

    def views(self, rank: int) -> dict[str, Tensor]:
        """A rank's share of each weight by its Hugging Face name, and of its state as `name/master` and so on."""
        buffers = self._buffers[rank]
        return {e.name: buffers[e.buffer][e.start : e.stop].view(e.shape) for e in self._tables[rank]}

    def to_host(
        self, rank: int, buffer: Literal["parameters", "state"], start: int = 0, stop: int | None = None
    ) -> Tensor:
        """Copy a buffer, or a range of it, to host memory, which is pinned if the buffer is on a GPU."""
        source = self._buffers[rank][buffer][start:stop]
        return torch.empty(len(source), dtype=source.dtype, pin_memory=source.is_cuda).copy_(source)

    def weights(self) -> dict[str, Tensor]:
        """Copy the whole model to the host, in fp32, from the master weights of all ranks. Pauses the job to do so."""
        if len(self.ranks) < self._plan.layout.world_size:
            raise PlaitError(f"only ranks {self.ranks} of this job are training on this machine; use views()")
        whole = {name: torch.empty(spec.shape, dtype=torch.float32) for name, spec in self._plan.tensors.items()}
        with contextlib.nullcontext() if self._paused else self.paused():
            for rank, owned in self._owned.items():
                for buffer, extents in (("state", owned.trained), ("parameters", owned.frozen)):
                    for extent in extents:
                        source = held(self._buffers[rank][buffer], extent).view(extent.rows, extent.width)
                        within(whole[extent.name].view(-1), 0, extent).copy_(source)
        return whole

    @contextlib.contextmanager
    def paused(self) -> Iterator[int]:
        """Hold back the job's next update, and yield the step that all buffers hold meanwhile.

        The job waits half its timeout at most. If it has gone on, leaving the block raises: discard what you read.
        """
        if self._paused or not self._channels:
            raise PlaitError("paused() needs an open LiveBuffers that has not paused the job already")
        first, *others = self.ranks
        step = self._ask(first, "hold")
        self._paused = True
        try:
            if step is None or any(self._ask(rank, "await", step=step) != step for rank in others):
                raise PlaitError(f"the job in {self._folder} ended or went on before all its ranks had paused")
            yield step
            for device in {b.device for buffers in self._buffers.values() for b in buffers.values() if b.is_cuda}:
                torch.cuda.synchronize(device)  # Reads that are only queued must end within the pause.
        finally:
            self._paused = False
            held_throughout = first in self._channels and self._ask(first, "release") is not None
        if not held_throughout:
            raise PlaitError(
                "the job went on before the pause ended, so what was read may mix steps; read less at once"
            )

    def close(self) -> None:
        """Drop your own views too: the job's memory stays mapped as long as one of them lives."""
        self._buffers.clear()
        while self._channels:
            self._channels.popitem()[1].close()

    def _open(self, rank: int) -> None:
        connection = socket.socket(socket.AF_UNIX)
        self._channels[rank] = Channel(connection)
        try:
            connection.connect(f"\0{name_of(self._folder)}-{rank}")
            if not is_same_user(connection):
                raise RuntimeError("another user holds its socket")
            offer = self._receive(rank)
            if offer.get("version") not in (1, PROTOCOL_VERSION):
                raise RuntimeError(offer.get("text", "it runs another version of Plait"))
            self._buffers[rank] = {name: open_handle(handle).view(-1) for name, handle in offer["handles"].items()}
        except (OSError, RuntimeError) as error:
            raise PlaitError(f"cannot map the buffers of rank {rank} of the job in {self._folder}: {error}") from None
        self._tables[rank] = TypeAdapter(list[TableEntry]).validate_python(offer["table"])
        self._plan = TypeAdapter(ShardPlan).validate_python(offer["plan"])
        extents = format1.owned_extents(offer["plan"], rank) if offer["version"] == 1 else offer["extents"]
        self._owned[rank] = TypeAdapter(OwnedExtents).validate_python(extents)

    def _ask(self, rank: int, request: str, **fields: Any) -> int | None:
        self._channels[rank].send(request, **fields)
        return self._receive(rank).get("step")

    def _receive(self, rank: int) -> Message:
        problem = "has ended"
        with contextlib.suppress(EOFError):
            if message := self._channels[rank].receive(self._timeout):
                return message
            problem = f"did not reach a step boundary in {self._timeout:g} s"
        self.close()  # A late answer would be taken for the answer to the next request.
        raise PlaitError(f"the job in {self._folder} {problem}")


def _listening_ranks(name: str) -> list[int]:
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    return sorted({int(rank) for rank in re.findall(rf"@{name}-(\d+)$", sockets, re.MULTILINE)})
