"""Buffers that another process of the same user can map: by CUDA IPC on a GPU, as shared memory on the CPU."""

import ctypes
import os
import weakref
from typing import Any

import torch
from torch import Tensor

Handle = dict[str, Any]  # Plain JSON.


def allocate_shareable(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat, zeroed buffer that `export_handle` accepts.

    On the CPU it is an anonymous file, which does not count against /dev/shm and vanishes with its last mapping.
    """
    if device.type != "cpu" or size == 0 or (file := _anonymous_file()) < 0:
        return torch.zeros(size, dtype=dtype, device=device)
    os.ftruncate(file, size * dtype.itemsize)
    buffer = map_file(f"/proc/self/fd/{file}", size, dtype)
    weakref.finalize(buffer.untyped_storage(), os.close, file)  # Other processes open the buffer through it.
    return buffer


def export_handle(buffer: Tensor) -> Handle:
    """A handle is good for one opening, because torch counts the users of a CUDA buffer by its handles."""
    handle: Handle = {"shape": list(buffer.shape), "dtype": str(buffer.dtype).removeprefix("torch.")}
    if buffer.numel() == 0:
        return handle
    storage = buffer.untyped_storage()
    if not buffer.is_cuda:
        if storage.filename is None:
            raise OSError("this system cannot share anonymous memory")
        return handle | {"file": storage.filename.replace("self", str(os.getpid()))}
    _, memory, size, offset, counter, counter_offset, event, must_wait = storage._share_cuda_()
    return handle | {
        "gpu": _uuid(buffer.device.index),  # The other process may number its GPUs differently.
        "cuda": [memory.hex(), size, offset, counter.hex(), counter_offset, event.hex(), must_wait],
    }


def open_handle(handle: Handle) -> Tensor:
    """The other process's own memory, with no copy. It is unmapped when the last view of it is dropped."""
    shape, dtype = torch.Size(handle["shape"]), getattr(torch, handle["dtype"])
    if shape.numel() == 0:
        return torch.empty(shape, dtype=dtype)
    if "file" in handle:
        return map_file(handle["file"], shape.numel(), dtype).view(shape)
    uuids = [_uuid(index) for index in range(torch.cuda.device_count())]
    if handle["gpu"] not in uuids:
        raise RuntimeError(f"GPU {handle['gpu']} is not visible to this process")
    device = torch.device("cuda", uuids.index(handle["gpu"]))
    torch.zeros(1, device=device)  # Opening a handle fails in a process that has no context on the device yet.
    memory, size, offset, counter, counter_offset, event, must_wait = handle["cuda"]
    memory, counter, event = map(bytes.fromhex, (memory, counter, event))
    storage = torch.UntypedStorage._new_shared_cuda(
        device.index, memory, size, offset, counter, counter_offset, event, must_wait
    )
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (shape.numel(),), (1,)).view(shape)


def map_file(path: str | os.PathLike[str], size: int, dtype: torch.dtype) -> Tensor:
    if os.stat(path).st_size < size * dtype.itemsize:  # Torch would lengthen it with zeros.
        raise OSError(f"{path} is cut short")
    return torch.from_file(str(path), shared=True, size=size, dtype=dtype) if size else torch.empty(0, dtype=dtype)


def sample(buffer: Tensor) -> list[int]:
    """Bits from all over an fp32 buffer, by which two processes can tell that they see the same memory."""
    flat = buffer.view(-1)
    return flat[:: max(1, len(flat) // 61)].cpu().view(torch.int32).tolist()


def _anonymous_file() -> int:
    """Its descriptor, or -1. Pythons built for old systems, such as conda's, lack `os.memfd_create`."""
    create, close_on_exec = getattr(ctypes.CDLL(None), "memfd_create", None), 1
    return int(create(b"plait-buffer", close_on_exec)) if create else -1


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
