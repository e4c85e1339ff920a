"""CUDA IPC. An exported storage moves into shared memory, which the other process maps.

Streams of two processes know nothing of each other. So the owner publishes the range of bytes that its queued kernels
may still write, and it is a fault for another process to use them.
"""

import mmap
import os
import struct
import weakref

import torch

from tests.simulated_gpu import runtime
from tests.simulated_gpu.findings import note, require
from tests.simulated_gpu.memory import Access, DeviceMemory, unobserved
from tests.simulated_gpu.streams import after_host_waits, current_stream, host_clock, lock, resolve

_RANGE = struct.Struct("qq")
_exported = weakref.WeakSet()


class _Owner:
    def __init__(self, storage):
        with unobserved():
            data, _ = storage._share_fd_cpu_()
        board = os.memfd_create("simulated-ipc")
        weakref.finalize(self, os.close, board)
        os.ftruncate(board, _RANGE.size)
        self._board = mmap.mmap(board, _RANGE.size)
        self.paths = [f"/proc/{os.getpid()}/fd/{file}".encode() for file in (data, board)]

    def observe(self, access):
        if access.writes:
            start, stop = _RANGE.unpack(self._board)
            self.publish([access, Access(start, stop, True)] if stop else [access])

    def publish(self, writes):
        start, stop = min((it.start for it in writes), default=0), max((it.stop for it in writes), default=0)
        self._board[:] = _RANGE.pack(start, stop)


class _Borrower:
    def __init__(self, board):
        with open(board, "r+b") as file:
            self._board = mmap.mmap(file.fileno(), _RANGE.size)

    def observe(self, access):
        pending = Access(*_RANGE.unpack(self._board), True)
        require(not access.conflicts_with(pending), "missing wait: the owner of this IPC memory may still write it")


def _publish_unfinished_writes(memory, clock=host_clock):
    memory.sharing.publish([access for _, _, access, _ in memory.unfinished(clock) if access.writes])


after_host_waits.append(lambda: [_publish_unfinished_writes(memory) for memory in _exported])


def _share(storage):
    memory = storage.simulated_memory
    with lock:
        memory.sharing = memory.sharing or _Owner(storage)
        _exported.add(memory)
        # Torch sends an event with the handle, which the other process waits for.
        _publish_unfinished_writes(memory, current_stream(memory.device).clock)
    data, board = memory.sharing.paths
    return memory.device.index, data, storage.nbytes(), 0, board, 0, b"", True


def _open(index, data, size, offset, board, counter_offset, event, must_wait):
    device = resolve(index)
    require(device in runtime.contexts, "an IPC handle is opened before its device has a context in this process")
    if data.startswith(f"/proc/{os.getpid()}/".encode()):
        raise RuntimeError("CUDA error: invalid device context")  # A process cannot open its own handle.
    note("kernel", "ipc")
    borrower = _Borrower(board)
    storage = torch.UntypedStorage.from_file(data.decode(), shared=True, nbytes=size)
    storage.simulated_memory = DeviceMemory(device, 0)
    storage.simulated_memory.home, storage.simulated_memory.sharing = None, borrower
    return storage


def replacements():
    yield torch.UntypedStorage, {"_share_cuda_": _share, "_new_shared_cuda": staticmethod(_open)}
