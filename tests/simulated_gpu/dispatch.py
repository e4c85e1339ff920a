"""Sees each of torch's operators, runs it on the CPU, and holds it to the rules of the device that it is meant for."""

import threading
from functools import cache
from typing import NamedTuple

import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_gpu import kernels, randomness, runtime
from tests.simulated_gpu.findings import fail
from tests.simulated_gpu.memory import (
    UNDECIDED,
    DeviceMemory,
    PinnedMemory,
    accesses_of,
    launch,
    memory_of,
    place,
    place_on_device,
    touch_from_host,
)
from tests.simulated_gpu.streams import current_stream, host_wait, lock, resolve, thread

CPU = torch.device("cpu")
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_HOST_SCALARS = {"cat", "stack", "_scaled_mm", "_fused_adam_", "_fused_adamw_"}
_ONLY_METADATA = {"set_", "_unsafe_view", "is_same_size", "_has_compatible_shallow_copy_type"}


class _Request(threading.local):
    device = None  # Where the Python call in progress has asked for its new tensor. See tensors.py.
    last_device = None  # Of this thread's last operator.


request = _Request()


class _Traits(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    is_view: bool
    is_factory: bool  # Any tensor that it is given is only a pattern for the new one.
    is_random: bool
    reads_back: bool  # The host needs its result, or the size of its result.


@cache
def _traits(operator):
    name, schema, tags = operator._opname, operator._schema, operator.tags
    return _Traits(
        name,
        tuple(argument.name for argument in schema.arguments),
        tuple(argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write),
        operator.is_view or Tag.inplace_view in tags or name in _ONLY_METADATA or operator.namespace == "profiler",
        name != "_to_copy" and any(argument.name == "device" for argument in schema.arguments),
        Tag.nondeterministic_seeded in tags and "attention" not in name,
        Tag.data_dependent_output in tags or (Tag.dynamic_output_shape in tags and name not in _INDEXING),
    )


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class Dispatcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise the first operator imports the compiler, which takes seconds.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        traits, kwargs = _traits(operator), kwargs or {}
        if traits.is_view:
            return operator(*args, **kwargs)
        named = dict(zip(traits.arguments, args, strict=False), **kwargs)
        inputs = tensors_in(named.values())
        memories = [memory_of(tensor) for tensor in inputs]
        device = _choose_device(traits, memories, kwargs.get("device"))
        request.last_device = device
        reads = [] if traits.is_factory else inputs
        writes = tensors_in(named.get(name) for name in traits.written)
        if device is None:
            return _run_on_host(operator, args, kwargs, reads, writes, memories)
        if "device" in kwargs:
            kwargs = kwargs | {"device": CPU}
        with lock:
            return _run_on_device(device, operator, args, kwargs, named, reads, writes)


def _choose_device(traits, memories, given):
    """None for the host."""
    if given is not None and given.type != "cpu":
        return resolve(given) if given.type == "cuda" else None
    if traits.is_factory and request.device is not None:
        return request.device if request.device.type == "cuda" else None
    if traits.is_factory and thread.capture and not memories:
        return resolve()  # A temporary of torch's C++, which each replay has to make again.
    return next((memory.device for memory in memories if type(memory) is DeviceMemory), None)


def _run_on_host(operator, args, kwargs, reads, writes, memories):
    if any(type(memory) is PinnedMemory for memory in memories):
        touch_from_host(reads, writes)
    result = operator(*args, **kwargs)
    if request.device is None and not writes and all(memory is UNDECIDED for memory in memories):
        for tensor in tensors_in([result]):
            if tensor.layout == torch.strided:
                place(tensor, UNDECIDED)
    return result


def _run_on_device(device, operator, args, kwargs, named, reads, writes):
    traits, stream = _traits(operator), current_stream(device)
    runtime.make_context(device)
    strangers = _strangers(device, reads)
    if strangers:
        _check_mix(traits, device, strangers, named, writes)
    must_wait = _host_must_wait(traits, strangers, named)
    run = kernels.choose(operator, named)
    if traits.is_random:
        run = randomness.on_device(run, named.get("generator"))
    if thread.capture:
        if must_wait:
            host_wait(stream.clock)
        thread.capture.before_kernel(stream, writes)
    result = run(*args, **kwargs)
    fresh = [] if writes else [tensor for tensor in tensors_in([result]) if memory_of(tensor) is None]
    memories = [place_on_device(tensor, device) for tensor in fresh]
    if "empty" in traits.name:
        for tensor, memory in zip(fresh, memories, strict=True):
            memory.inherit_block()
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)  # So that reading it before writing it shows.
    if thread.capture:
        thread.capture.after_kernel(None if "empty" in traits.name else run, args, kwargs, reads, writes, fresh)
    elif "empty" not in traits.name:
        launch(stream, accesses_of(reads, writes + fresh))
    if must_wait:
        host_wait(stream.clock)
    return result


def _strangers(device, tensors):
    """Those that lie elsewhere."""
    found = []
    for tensor in tensors:
        memory = memory_of(tensor)
        if memory is UNDECIDED:
            place_on_device(tensor, device)
        elif getattr(memory, "device", None) != device:
            found.append(tensor)
    return found


def _check_mix(traits, device, strangers, named, writes):
    if traits.name in ("copy_", "_to_copy"):
        return
    indices = tensors_in([named["indices"]]) if traits.name in _INDEXING else []
    for tensor in strangers:
        other = getattr(memory_of(tensor), "device", CPU)
        is_scalar = tensor.dim() == 0 and traits.name not in _NO_HOST_SCALARS
        is_allowed = other == CPU and (is_scalar or any(tensor is index for index in indices))
        if not is_allowed or any(tensor is written for written in writes):
            fail(f"mixed devices: {traits.name} is given tensors on {device} and on {other}")


def _host_must_wait(traits, strangers, named):
    if traits.name in ("copy_", "_to_copy"):
        on_host = [tensor for tensor in strangers if type(memory_of(tensor)) is not DeviceMemory]
        return bool(on_host) and not (named.get("non_blocking") and runtime.is_pinned(on_host[0]))
    if traits.name in _INDEXING:
        indices = tensors_in([named["indices"]])
        if any(index is tensor for index in indices for tensor in strangers):
            return True
        is_masked_fill = len(indices) == 1 and any(named.get("values") is tensor for tensor in strangers)
        return any(index.dtype == torch.bool for index in indices) and not is_masked_fill
    return traits.reads_back and named.get("output_size") is None


def watch_this_thread():
    torch._C._push_on_torch_dispatch_stack(Dispatcher())


def stop_watching_this_thread():
    torch._C._pop_torch_dispatch_stack(None)


def replacements():
    start = threading.Thread.start

    def start_watched(new):
        run = new.run

        def run_watched():
            watch_this_thread()
            try:
                run()
            finally:
                stop_watching_this_thread()
                del new.run

        new.run = run_watched
        start(new)

    yield threading.Thread, {"start": start_watched}
