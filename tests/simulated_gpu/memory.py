"""Where each storage lies, which kernels may still be using it, and the races and early frees that follow."""

from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tests.simulated_gpu.findings import call_site, describe, fail
from tests.simulated_gpu.streams import current_stream, host_clock, lock

allocated, peak = Counter(), Counter()  # Bytes, by device.
# Torch's C++ makes temporaries "on the device of my input", which here is the CPU. They lie where they are first used.
UNDECIDED = "undecided"
_PLAIN_CLASSES = torch.Tensor, torch.nn.Parameter


class Access(NamedTuple):
    start: int  # In bytes. A strided view counts with its gaps.
    stop: int
    writes: bool

    def conflicts_with(self, other):
        return (self.writes or other.writes) and self.start < other.stop and other.start < self.stop


class Memory:
    """A storage that kernels can use."""

    def __init__(self):
        self.accesses = {}  # By stream and Access: the number and the call site of the last kernel that made it.

    def record(self, stream, number, access, site):
        self.accesses.setdefault(stream, {})[access] = number, site

    def unfinished(self, clock, but=None):
        """The accesses that may still be running for whoever has this clock."""
        for stream, accesses in list(self.accesses.items()):
            if stream is not but:
                ended, ended_for_all = clock.get(stream, 0), host_clock.get(stream, 0)
                for access, (number, site) in list(accesses.items()):
                    if number <= ended_for_all:
                        accesses.pop(access, None)
                    elif number > ended:
                        yield stream, number, access, site

    def check(self, access, clock, stream=None):
        for other, _, earlier, site in self.unfinished(clock, but=stream):
            if access.conflicts_with(earlier):
                fail(
                    f"missing wait: {stream.name if stream else 'the host'} {'writes' if access.writes else 'reads'} "
                    f"memory that {other.name} may still {'write' if earlier.writes else 'read'} ({describe(site)})"
                )


class PinnedMemory(Memory):
    """Freeing it is always safe, since torch holds it back until its copies have ended."""


class DeviceMemory(Memory):
    """Torch's allocator gives a freed block straight to the next tensor of the stream that allocated it."""

    def __init__(self, device, size):
        super().__init__()
        self.device, self.size, self.home = device, size, current_stream(device)
        self.protected = set()  # By record_stream.
        self.sharing = None  # See ipc.py.
        allocated[device] += size
        peak[device] = max(peak[device], allocated[device])

    def inherit_block(self):
        """A block comes with whatever its stream was still doing to its last tensor."""
        self.record(self.home, self.home.clock.get(self.home, 0), Access(0, self.size, True), call_site())

    def __del__(self):
        allocated[self.device] -= self.size
        if self.home is not None and any(stream is not self.home for stream in self.accesses):
            for stream, number, _, site in self.unfinished(self.home.clock, but=self.home):
                if stream not in self.protected:
                    self.home.early_frees.append((stream, number, site, call_site()))


@contextmanager
def unobserved():
    """For the simulator's own arithmetic, which neither it nor autograd should see."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def storage_of(tensor):
    if type(tensor) in _PLAIN_CLASSES:
        return tensor.untyped_storage()
    with torch._C.DisableTorchFunction():  # A subclass must not take this for a use of the tensor.
        return tensor.untyped_storage()


def memory_of(tensor):
    """None for ordinary host memory."""
    try:
        return getattr(storage_of(tensor), "simulated_memory", None)
    except NotImplementedError:  # Sparse and oneDNN tensors have no storage.
        return None


def device_of(tensor):
    """None on the host."""
    return getattr(memory_of(tensor), "device", None)


def place(tensor, memory):
    storage_of(tensor).simulated_memory = memory
    return tensor


def place_on_device(tensor, device):
    storage = storage_of(tensor)
    storage.simulated_memory = DeviceMemory(device, storage.nbytes())
    return storage.simulated_memory


def accesses_of(reads, writes):
    """A (Memory, Access) for each of the tensors that kernels can use."""
    found = []
    for tensors, is_write in ((reads, False), (writes, True)):
        for tensor in tensors:
            if isinstance(memory := memory_of(tensor), Memory) and (count := tensor.numel()):
                if not tensor.is_contiguous():
                    count = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
                start, itemsize = tensor.storage_offset(), tensor.element_size()
                found.append((memory, Access(start * itemsize, (start + count) * itemsize, is_write)))
    return found


def launch(stream, accesses):
    """Check a kernel against all that may run at the same time, and record it."""
    site = call_site()
    with lock:
        number = stream.enqueue()
        while stream.early_frees:
            user, last_use, used_at, freed_at = stream.early_frees.pop()
            if stream.clock.get(user, 0) < last_use:
                stream.early_frees.clear()
                fail(
                    f"memory freed too early ({describe(freed_at)}): {stream.name} can reuse it "
                    f"while {user.name} may still use it ({describe(used_at)})"
                )
        for memory, access in accesses:
            if len(memory.accesses) > (stream in memory.accesses):
                memory.check(access, stream.clock, stream)
            memory.record(stream, number, access, site)
            if sharing := getattr(memory, "sharing", None):
                sharing.observe(access)


def touch_from_host(reads, writes=()):
    """Pinned memory may be the source or the target of a copy that is only queued."""
    with lock:
        for memory, access in accesses_of(reads, writes):
            memory.check(access, host_clock)
