"""The saver client: the trainer's end of the connection to its saver.

Two threads keep the trainer from waiting. The sender waits for the GPU's update, then asks the saver for the copy. The
listener takes the saver's answers and notices its death. Every wait has a deadline, and ends early if the saver dies.
"""

import contextlib
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from plait.device.transfers import download
from plait.errors import Fallback, Notify, PlaitError, ProcessFailed, first_line
from plait.host.waiting import waiting_for
from plait.parallel.mesh import Mesh
from plait.snapshot import checksums
from plait.snapshot.channel import Channel, Message
from plait.snapshot.metadata import SlotMetadata
from plait.snapshot.saver.copier import Copier
from plait.snapshot.saver.process import start_saver
from plait.snapshot.saver.server import HEARTBEAT_SECONDS, SaverConfig
from plait.snapshot.slots import Slots
from plait.state.buffers import FlatBuffers
from plait.state.ipc import export_handle, sample

SILENCE_SECONDS = 30.0


class SaverFailed(ProcessFailed):
    def __init__(self, rank: int, what: str) -> None:
        super().__init__(f"the saver of rank {rank} {what}; the same command resumes from the newest whole step")


class SaverClient:
    def __init__(
        self,
        mesh: Mesh,
        lock: int,
        write_timeout: float,
        notify: Notify,
        on_saved: Callable[[int], None],
    ) -> None:
        self._rank, self._device, self._notify, self._on_saved = mesh.rank, mesh.device, notify, on_saved
        # Half, so that this rank names the cause before the others time out waiting for it.
        self.copy_timeout, self._write_timeout = mesh.timeout / 2, write_timeout
        self._longest_silence = min(SILENCE_SECONDS, self.copy_timeout / 2)
        self.last_write_seconds = 0.0
        self._changed = threading.Condition()
        self._ready: Message | None = None
        self._connected = self._copying = self._ended = False
        self._write_began: float | None = None
        self._failure: Callable[[], PlaitError] | None = None
        self._copier: Copier | None = None  # Only if the saver cannot map the buffers, or copies them wrongly.
        self._peers, self._is_first_snapshot = mesh.control, True
        self._checked_request: Message | None = None  # A GPU's first snapshot, until all ranks know if it was right.
        self._copied_wrongly, self._pins = False, True
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  The listener closes it.
        ours, theirs = socket.socketpair()
        with theirs:
            self.pid = start_saver(theirs.fileno(), lock, self._log.fileno(), fork=can_fork(mesh.device))
        self._channel = Channel(ours)
        self._sender = ThreadPoolExecutor(1, "plait-sender")
        self._listener = threading.Thread(target=self._listen, name="plait-listener", daemon=True)
        self._listener.start()

    def begin(self, config: SaverConfig, buffers: FlatBuffers, slots: Slots) -> str | None:
        """Have the saver try to map the buffers. If it cannot, copy in this process from now on, and return why.

        Call again, between two copies, if the slots are made anew.
        """
        # Of the parameters only the frozen ones are saved. Without any, an offloaded run's saver needs no GPU.
        state = buffers.state
        parameters = buffers.parameters.detach() if buffers.saved_extents.frozen else state.new_empty(0)
        self._make_copier = partial(config.copier, slots, state, parameters, self._warn)
        self._checksums = partial(checksums.of_buffers, slots, state, parameters)
        handles, problem, self._ready = None, None, None
        if self._connected and self._sender.submit(self._close_copier).result():  # Its slots were removed.
            problem = "this process made the copies before"
        try:
            handles = None if problem else [export_handle(state), export_handle(parameters)]
        except Exception as error:  # Whatever it is: torch's IPC calls are private, and may change.
            problem = first_line(error)
        self._channel.send("begin", config=config.model_dump(mode="json"), handles=handles, expected=sample(state))
        self._await(lambda: self._ready is not None, 2 * self.copy_timeout, "start")
        assert self._ready is not None
        if problem := problem or self._ready["problem"]:
            self._copier = self._make_copier(pin=self._pins)
        return problem

    def await_rendezvous(self) -> None:
        """Call once every saver has begun. Savers that cannot reach each other could never write a checkpoint."""
        self._await(
            lambda: self._connected, self.copy_timeout, "connect to the other savers (check GLOO_SOCKET_IFNAME)"
        )

    def snapshot(self, slot: int, slot_metadata: SlotMetadata, ema_weight: float, write: bool) -> None:
        """Returns at once. On a GPU the copy begins when the work now queued on the current stream has ended."""
        with self._changed:
            self._copying = True
            if write:
                self._write_began = time.monotonic()
        request = {
            "slot": slot,
            "slot_metadata": slot_metadata.model_dump(mode="json"),
            "ema_weight": ema_weight,
            "write": write,
        }
        updated = expected = None
        if self._device.type == "cuda":
            if self._is_first_snapshot:  # Its copy is checked against the device's own checksums.
                self._is_first_snapshot, self._checked_request, expected = False, request, download(self._checksums())
            updated = torch.cuda.Event(blocking=True)
            updated.record(torch.cuda.current_stream(self._device))
        self._sender.submit(self._send_snapshot, request, updated, expected)

    def write(self, slot: int, slot_metadata: SlotMetadata) -> None:
        """Write a snapshot whose copy has ended."""
        with self._changed:
            self._write_began = time.monotonic()
        self._channel.send("write", slot=slot, slot_metadata=slot_metadata.model_dump(mode="json"))

    def write_age(self) -> float | None:
        """How long the write in flight has taken so far."""
        began = self._write_began
        return None if began is None else time.monotonic() - began

    def await_copy(self) -> None:
        """Wait until the buffers may change. After a GPU's first snapshot, this is a collective."""
        self._await(lambda: not self._copying, self.copy_timeout, "copy a snapshot")
        if self._checked_request is not None:
            self._checked_request = None
            self._agree_on_copying()
        if (self.write_age() or 0) > self._write_timeout:
            self.await_write()

    def await_write(self) -> None:
        left = self._write_timeout - (self.write_age() or 0)
        with waiting_for("the last checkpoint to be written", left, self._notify):
            self._await(lambda: self._write_began is None, left, "write a checkpoint (see --save-timeout)")

    def write_ends_within(self, seconds: float) -> bool:
        return self._wait(lambda: self._write_began is None, seconds)

    def hurry(self) -> None:
        """The job is asked to stop, so the saver must not wait long for a store that does not answer."""
        self._channel.send("hurry")

    def shut_down(self) -> None:
        """End a saver that has nothing left to do."""
        self._channel.send("shut_down")
        self._listener.join(self.copy_timeout)
        self._kill()
        self._listener.join(self.copy_timeout)
        self._stop_copying()

    def leave(self) -> None:
        """Let the copy in flight end, and leave the saver to put the newest snapshot on disk."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._copying or self._ended, self._longest_silence):
                self._kill()
        self._channel.hang_up()
        self._stop_copying()

    def _agree_on_copying(self) -> None:
        if ranks := [rank for rank, was_wrong in enumerate(self._peers.gather_json(self._copied_wrongly)) if was_wrong]:
            self._notify(
                Fallback(
                    "snapshot_check",
                    f"warning: self-check: a snapshot's fast copy gave wrong bytes on ranks {ranks}, so every rank "
                    "makes its own copies, to memory that is not pinned; steps may wait for those",
                )
            )
            if not self._copied_wrongly:
                self._sender.submit(self._copy_plainly)

    def _copy_plainly(self) -> None:
        """Copy in this process, to memory that is not pinned, from now on. Runs on the sender thread."""
        self._close_copier()
        self._pins = False
        self._copier = self._make_copier(pin=False)

    def _retry_copy(self) -> None:
        """The copy did not match the GPU's checksums. Try once more, the plain way."""
        if self._copied_wrongly or self._checked_request is None:
            text = "got other bytes than the GPU holds, by the plain copy too; the card or the machine may be faulty"
            self._handle({"kind": "failed", "text": text, "in_copy": True})
            return
        self._copied_wrongly = True
        with contextlib.suppress(RuntimeError):  # The trainer has left, and the slot stays uncommitted.
            self._sender.submit(self._copy_plainly)
            self._sender.submit(self._send_snapshot, self._checked_request, None, None)

    def _send_snapshot(self, request: Message, updated: torch.cuda.Event | None, expected: Tensor | None) -> None:
        try:
            if updated is not None:
                torch.cuda.set_device(updated.device)  # A new thread would make itself a context on GPU 0.
                updated.synchronize()
            if expected is not None:
                request["expected"] = expected.tolist()
            if self._copier:
                self._copier.copy(request["slot"])
            self._channel.send("snapshot", **request, copied=self._copier is not None)
        except Exception as error:
            self._handle({"kind": "failed", "text": f"got no copy ({first_line(error)})", "in_copy": True})

    def _stop_copying(self) -> None:
        with contextlib.suppress(RuntimeError):  # Threads take no more work once Python has begun to exit.
            self._sender.submit(self._close_copier)
        self._sender.shutdown(wait=not self._copying)
        with contextlib.suppress(AttributeError):
            del self._make_copier, self._checksums  # They hold the slots' files open, which would keep their RAM.

    def _close_copier(self) -> bool:
        """Returns whether there was one."""
        copier, self._copier = self._copier, None
        if copier:
            copier.close()
        return copier is not None

    def _wait(self, done: Callable[[], bool], seconds: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: done() or self._failure is not None, max(0.0, seconds))
            if self._failure is not None:
                raise self._failure()
            return done()

    def _await(self, done: Callable[[], bool], seconds: float, task: str) -> None:
        if not self._wait(done, seconds):
            self._kill()  # Or it might commit a slot that it copied while the next update changed the buffers.
            raise SaverFailed(self._rank, f"took too long to {task}")

    def _listen(self) -> None:
        try:
            cause = self._receive_until_silent()
        except EOFError:
            cause = None
        self._kill()
        with self._changed:
            self._ended = True  # Once it is reaped, its process id may be reused and must not be killed.
        status = 0
        with contextlib.suppress(ChildProcessError):
            status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self._handle({"kind": "failed", "text": cause or self._describe_end(status)})
        self._channel.close()
        self._log.close()

    def _receive_until_silent(self) -> str:
        """Silence is counted in missed heartbeats, not by the clock, so that a suspended job can go on."""
        limit, silence = 2 * self.copy_timeout, 0.0  # Until it is ready: importing torch and starting CUDA can be slow.
        while silence < limit:
            if message := self._channel.receive(HEARTBEAT_SECONDS):
                self._handle(message)
                limit, silence = self._longest_silence if self._ready else limit, 0.0
            else:
                silence += HEARTBEAT_SECONDS
        return f"has not answered for {limit:g} s"

    def _handle(self, message: Message) -> None:
        kind = message["kind"]
        if kind == "bad_copy":
            self._retry_copy()
        with contextlib.suppress(OSError, ValueError):  # A closed terminal or file must not end the listener.
            if kind == "notice":
                self._notify(message["text"])
            elif kind == "warning":
                self._warn(message["text"])
            elif kind == "written":
                self._on_saved(message["step"])
        with self._changed:
            if kind == "ready":
                self._ready = message
            elif kind == "connected":
                self._connected = True
            elif kind == "copied":
                self._copying = False
            elif kind == "written":
                self.last_write_seconds, self._write_began = self.write_age() or 0.0, None
            elif kind == "refused":
                self._failure = self._failure or partial(PlaitError, message["text"])
            elif kind == "failed":
                self._failure = self._failure or partial(SaverFailed, self._rank, message["text"])
                self._copying = self._copying and not message.get("in_copy")
            self._changed.notify_all()

    def _warn(self, text: str) -> None:
        """Printed by every rank, whereas only rank 0 shows notices."""
        with contextlib.suppress(OSError, ValueError):
            print(f"warning: rank {self._rank} {text}", file=sys.stderr, flush=True)

    def _describe_end(self, status: int) -> str:
        if status < 0:
            return f"was killed by {signal.Signals(-status).name}"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"ended with status {status}" + (f" ({last_words})" if last_words else "")

    def _kill(self) -> None:
        with self._changed, contextlib.suppress(ProcessLookupError):
            if not self._ended:
                os.kill(self.pid, signal.SIGKILL)


def can_fork(device: torch.device) -> bool:
    return device.type == "cpu" and not torch.cuda.is_initialized()
