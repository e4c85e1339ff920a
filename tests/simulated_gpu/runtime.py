"""The rest of `torch.cuda`: the cards, their contexts, their memory's figures, and registered host memory."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.cuda.nccl

from plait.device.kernel import Kernel
from plait.ops.grouped import add_grouped_products, grouped_matmul
from tests.simulated_gpu import memory
from tests.simulated_gpu.findings import note, require
from tests.simulated_gpu.streams import lock, resolve, thread

_TOTAL_MEMORY = 79 << 30
_ALREADY_REGISTERED, _NOT_REGISTERED = 712, 713  # CUDA's error codes.
contexts = set()  # The devices that this process has used.
_registered = {}  # Sizes, by address.
_is_bad_fork = False


def _after_fork():
    global _is_bad_fork
    _is_bad_fork = bool(contexts)
    lock._at_fork_reinit()  # Another thread may have held it.


def pass_for_a_new_process():
    """Lets a fork use the card, as CUDA never does. A test saves the seconds that importing torch again would take."""
    global _is_bad_fork
    _is_bad_fork = False
    contexts.clear()
    _registered.clear()


os.register_at_fork(after_in_child=_after_fork)


def device_count():
    return int(os.environ.get("SIMULATED_GPU_COUNT", 1))


def make_context(device):
    require(not _is_bad_fork, "CUDA cannot be used in the fork of a process that has used it")
    if device not in contexts:
        require(device.index < device_count(), f"there is no {device}")
        contexts.add(device)
        if len(contexts) > 1:
            note("second context", f"{sorted(map(str, contexts))} in one process")


def is_pinned(tensor):
    if memory.memory_of(tensor) is None:
        address = tensor.data_ptr()
        return any(start <= address <= start + size - tensor.nbytes for start, size in list(_registered.items()))
    return isinstance(memory.memory_of(tensor), memory.PinnedMemory)


def _register(address, size, flags):
    if any(start < address + size and address < start + length for start, length in list(_registered.items())):
        return _ALREADY_REGISTERED
    _registered[address] = size
    return 0


def _unregister(address):
    return 0 if _registered.pop(address, None) else _NOT_REGISTERED


def _properties(device=None):
    return SimpleNamespace(
        name="NVIDIA H100 80GB HBM3 (simulated)",
        uuid=f"00000000-0000-0000-0000-{resolve(device).index:012}",
        major=9,
        minor=0,
        multi_processor_count=132,
        total_memory=_TOTAL_MEMORY,
    )


def _set_device(device):
    thread.device_index = resolve(device).index


@contextmanager
def _using_device(device):
    before = thread.device_index
    _set_device(device)
    try:
        yield
    finally:
        thread.device_index = before


def _reset_peak(device=None):
    memory.peak[resolve(device)] = memory.allocated[resolve(device)]


def _run_plainly(kernel, *args):
    """Triton kernels run as their PyTorch form. `make test-kernels` checks the kernels themselves."""
    return _ONE_LAUNCH.get(kernel, kernel.plain)(*args)


def _as_one_launch(kernel, schema):
    """For a kernel whose PyTorch form reads its arguments on the host, which the kernel itself does not."""

    def run(*args):
        copies = [arg.clone() if torch.is_tensor(arg) else arg for arg in args]  # These lie on no device.
        result = kernel.plain(*copies)
        if result is None:
            args[-1].copy_(copies[-1])
        return result

    _library.define(kernel.name + schema)
    _library.impl(kernel.name, run, "CPU")
    return kernel, getattr(torch.ops.simulated, kernel.name)


_library = torch.library.Library("simulated", "DEF")
_ONE_LAUNCH = dict(
    [
        _as_one_launch(grouped_matmul, "(Tensor rows, Tensor matrices, Tensor offsets, Tensor? biases) -> Tensor"),
        _as_one_launch(add_grouped_products, "(Tensor left, Tensor right, Tensor offsets, Tensor(a!) totals) -> ()"),
    ]
)


def _nothing(*args, **options):
    return None


def replacements():
    yield Kernel, {"fast": _run_plainly}
    yield torch._C, {"_accelerator_getAccelerator": _nothing}  # In a CUDA build, this would lead to the real driver.
    yield torch.backends.cudnn, {"version": lambda: 92000, "is_available": lambda: True}
    yield torch.cuda.nccl, {"version": lambda: (2, 29, 7)}
    yield torch.cuda, dict.fromkeys(["init", "_lazy_init", "empty_cache", "ipc_collect", "_sleep"], _nothing)
    for kind in ("allocated", "reserved"):
        yield torch.cuda, {f"memory_{kind}": lambda device=None: memory.allocated[resolve(device)]}
        yield torch.cuda, {f"max_memory_{kind}": lambda device=None: memory.peak[resolve(device)]}
    yield (
        torch.cuda,
        {
            "is_available": lambda: device_count() > 0,
            "is_initialized": lambda: bool(contexts),
            "is_bf16_supported": lambda including_emulation=True: True,
            "_initialized": True,  # Only then does recomputation restore the card's random state.
            "device_count": device_count,
            "current_device": lambda: thread.device_index,
            "set_device": _set_device,
            "device": _using_device,
            "get_device_properties": _properties,
            "get_device_name": lambda device=None: _properties(device).name,
            "get_device_capability": lambda device=None: (9, 0),
            "reset_peak_memory_stats": _reset_peak,
            "mem_get_info": lambda device=None: (_TOTAL_MEMORY - memory.allocated[resolve(device)], _TOTAL_MEMORY),
            "cudart": lambda: SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister),
        },
    )
