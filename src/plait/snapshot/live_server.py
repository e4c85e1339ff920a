"""How a running rank offers its buffers to readers of the same user, and stands still for them between two updates.

A rank *arrives* at step N when it is about to enter the world-wide all-reduce that precedes update N + 1. No rank
can update until all have entered it. So while one rank is held back there, every rank that has arrived holds step N.
"""

import contextlib
import dataclasses
import os
import socket
import struct
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import TypeAdapter

from plait.checkpoint.format.tensor_file import torch_name
from plait.errors import Notify
from plait.layout.degrees import overlap, shifted
from plait.layout.shard_plan import ShardPlan
from plait.snapshot.channel import Channel
from plait.snapshot.shm_directory import name_of
from plait.state.buffers import STATE_ROWS, FlatBuffers
from plait.state.ipc import export_handle

PROTOCOL_VERSION = 2  # Version 1 sent no extents.


class TableEntry(NamedTuple):
    """A named range of a flat buffer, in elements."""

    name: str
    buffer: str  # "parameters" or "state"
    shape: tuple[int, ...]
    dtype: str
    start: int
    stop: int


class LiveServer:
    """Listens on an abstract Unix socket, which leaves no file behind. With no reader it costs a step one lock."""

    def __init__(self, run_folder: Path, buffers: FlatBuffers, patience: float, notify: Notify) -> None:
        self._buffers, self._patience, self._notify = buffers, patience, notify
        self._changed = threading.Condition()
        self._step = -1
        self._settled: torch.cuda.Event | None = None
        self._asking: set[Channel] = set()
        self._holding: set[Channel] = set()
        self._closed = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(True)
        self._accepter = threading.Thread(target=self._accept, name="plait-live-server", daemon=True)
        try:
            self._listener.bind(f"\0{name_of(run_folder)}-{buffers.map.rank}")
            self._listener.listen()
        except OSError:  # Training does not depend on it, and a reader says that it finds no job.
            self._listener.close()
        else:
            self._accepter.start()

    def arrive(self, step: int) -> None:
        """Stand still for the readers that have asked since the last arrival."""
        settled = None
        if self._buffers.parameters.is_cuda:
            settled = torch.cuda.Event()
            settled.record(torch.cuda.current_stream(self._buffers.parameters.device))
        with self._changed:
            self._step, self._settled = step, settled
            self._holding, self._asking = self._asking, set()
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: not self._holding, self._patience):
                self._holding = set()
                self._notify(f"a reader of the live weights paused the job for {self._patience:g} s; going on")

    def close(self) -> None:
        with self._changed:
            self._closed, self._holding = True, set()
            self._changed.notify_all()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Wakes the thread in accept().
        if self._accepter.is_alive():
            self._accepter.join(1.0)  # It keeps the buffers alive.
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                if is_same_user(connection):
                    threading.Thread(target=self._serve, args=(Channel(connection),), daemon=True).start()
                else:
                    connection.close()

    def _serve(self, reader: Channel) -> None:
        try:
            self._introduce(reader)
            while not self._closed:
                if request := reader.receive(0.25):
                    reader.send("answer", step=self._answer(reader, request["kind"], request.get("step")))
        except (OSError, RuntimeError) as error:
            reader.send("failed", text="it has ended" if self._closed else str(error))
        except (EOFError, ValueError, KeyError, TypeError):
            pass  # The reader has left, or makes no sense.
        finally:
            self._answer(reader, "release", None)
            reader.close()

    def _introduce(self, reader: Channel) -> None:
        if self._closed:
            raise RuntimeError("it has ended")
        buffers = self._buffers
        reader.send(
            "buffers",
            version=PROTOCOL_VERSION,
            plan=TypeAdapter(ShardPlan).dump_python(buffers.plan, mode="json"),
            extents=dataclasses.asdict(buffers.map.owned_extents),
            table=list(table(buffers)),
            handles={name: export_handle(getattr(buffers, name)) for name in ("parameters", "state")},
        )

    def _answer(self, reader: Channel, request: str, wanted: int | None) -> int | None:
        """The step at which this rank stands, or None if the request has failed."""
        with self._changed:
            if request == "release":
                held = reader in self._holding
                self._holding.discard(reader)
                self._changed.notify_all()
                return self._step if held else None
            if request == "hold":
                self._asking.add(reader)
            self._changed.wait_for(lambda: self._closed or (reader not in self._asking and self._step >= (wanted or 0)))
            step, settled = None if self._closed else self._step, self._settled
        if step is not None and settled is not None:
            torch.cuda.set_device(settled.device)  # A new thread would make itself a context on GPU 0.
            settled.synchronize()
        return step


def table(buffers: FlatBuffers) -> Iterator[TableEntry]:
    """Weights go by their Hugging Face names. A rank's share of a weight's state is flat, and named `name/row`."""
    ranges = defaultdict(list)
    for it in buffers.map.param_ranges:
        ranges[it.parameter].append(it)
    for placement in buffers.map.placements:
        for tensor, tp_index, flat in placement.pieces:
            shape, dtype = tensor.local_shape(tp_index), torch_name(buffers.parameters.dtype)
            if buffers.plan.sharding_stage < 3:  # Or else no rank keeps a whole weight.
                yield TableEntry(tensor.name, "parameters", shape, dtype, flat.start, flat.stop)
            parts = [shifted(overlap(s.flat, flat), s.state.start - s.flat.start) for s in ranges[placement.spec.name]]
            if parts := [part for part in parts if part]:  # They follow each other in the state.
                for number, row in enumerate(STATE_ROWS):
                    kept = shifted(range(parts[0].start, parts[-1].stop), number * buffers.map.state_size)
                    yield TableEntry(f"{tensor.name}/{row}", "state", (len(kept),), "float32", kept.start, kept.stop)


def is_same_user(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
