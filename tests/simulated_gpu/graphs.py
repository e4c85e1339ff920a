"""CUDA graphs: a list of kernels and the addresses that they were given. A replay runs no Python of the caller's."""

import weakref
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu import streams
from tests.simulated_gpu.dispatch import tensors_in
from tests.simulated_gpu.findings import call_site, describe, fail, note, require
from tests.simulated_gpu.memory import accesses_of, launch, memory_of, storage_of, unobserved
from tests.simulated_gpu.streams import thread

_empty = torch.empty


class _Address:
    """Unlike a tensor, it does not keep its memory alive."""

    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(storage_of(tensor)), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        return _empty(0, dtype=self._dtype).set_(self._storage(), *self._layout)


class _Kernel(NamedTuple):
    run: object
    args: tuple
    kwargs: dict
    outputs: list


def _bake(value):
    """A scalar on the host goes into the graph by value."""
    return tree_map_only(Tensor, lambda tensor: _Address(tensor) if memory_of(tensor) else tensor.clone(), value)


def _restore(value):
    if isinstance(value, list | tuple):
        return [_restore(item) for item in value]
    return value.tensor() if isinstance(value, _Address) else value


class CUDAGraph:
    def __init__(self):
        self.reset()

    def reset(self):
        self._kernels = []
        self._pool = {}  # The storages that were allocated in the capture, by their Memory.
        self._accesses = {}  # The call site of each (weak reference to a Memory, Access).
        self._overwritten = []
        self._stream = None

    def pool(self):
        return object()

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._stream = streams.current_stream()
        require(self._stream is not streams.default_stream(), "a graph cannot be captured on the default stream")
        thread.capture = self

    def before_kernel(self, stream, writes):
        require(stream is self._stream, f"a kernel goes to {stream.name} during a capture, and so escapes the graph")
        self._overwritten += [(tensor, tensor.clone()) for tensor in writes if memory_of(tensor) not in self._pool]

    def after_kernel(self, run, args, kwargs, reads, writes, fresh):
        for tensor in fresh:
            memory_of(tensor).home, memory_of(tensor).accesses = None, {}  # No stream is given its block.
            self._pool[memory_of(tensor)] = storage_of(tensor)
        if run is not None:
            self._kernels.append(_Kernel(run, _bake(args), _bake(kwargs), _bake(fresh)))
            for memory, access in accesses_of(reads, writes + fresh):
                self._accesses.setdefault((weakref.ref(memory), access), call_site())

    def capture_end(self):
        """On a card nothing has run yet. Here all has, for the sake of the results' shapes, and is now undone."""
        thread.capture = None
        with unobserved():
            while self._overwritten:
                tensor, before = self._overwritten.pop()
                tensor.copy_(before)
            for kernel in self._kernels:
                for output in _restore(kernel.outputs):
                    if output.is_floating_point():
                        output.fill_(torch.nan)

    def replay(self):
        note("kernel", "graph replay")
        accesses = [(memory(), access) for memory, access in self._accesses]
        for (memory, _), site in zip(accesses, self._accesses.values(), strict=True):
            if memory is None:
                fail(f"memory freed too early: a graph still uses it ({describe(site)})")
        with streams.lock, unobserved():
            launch(streams.current_stream(self._stream.device), accesses)
            for run, args, kwargs, outputs in self._kernels:
                result = run(*_restore(args), **{name: _restore(value) for name, value in kwargs.items()})
                for output, value in zip(_restore(outputs), tensors_in([result]), strict=False):
                    output.copy_(value)


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    streams.synchronize()
    with streams.using_stream(stream or streams.Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


def replacements():
    yield (
        torch.cuda,
        {
            "CUDAGraph": CUDAGraph,
            "graph": capture,
            "graph_pool_handle": object,
            "is_current_stream_capturing": lambda: thread.capture is not None,
        },
    )
