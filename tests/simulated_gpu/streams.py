"""Streams, events and the host, ordered by vector clocks.

A clock maps each stream to the number of its kernels that have surely ended. Nothing has ended until something has
waited for it, so the checks hold however slow the card is.
"""

import threading
import time
import warnings
from contextlib import contextmanager

import torch

from tests.simulated_gpu.findings import call_site, describe, note, require

lock = threading.RLock()  # Over all clocks, and all records of memory.
host_clock = {}  # One for all threads, so a race between two threads of the host goes unseen.
after_host_waits = []  # Callbacks.
_last_work = {}  # Each stream's clock, if it has had work since its device was last synchronized.
_default_streams = {}
_SYNC_DEBUG_MODES = ["default", "warn", "error"]
_sync_debug_mode = 0


class ThreadState(threading.local):
    def __init__(self):
        self.device_index = 0  # As in CUDA, a new thread starts on the first card.
        self.streams = {}  # The current one, by device index.
        self.capture = None  # The graph that is being captured.


thread = ThreadState()


def resolve(device=None):
    """Any spelling of a CUDA device, with its index."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.device("cuda", thread.device_index if index is None else index)


def advance(clock, other):
    with lock:
        for stream, count in other.items():
            if count > clock.get(stream, 0):
                clock[stream] = count


class Stream:
    def __init__(self, device=None, priority=0, name=None):
        self.device, self.priority = resolve(device), priority
        self.name = name or f"the stream made at {describe(call_site(depth=1))}"
        self.clock = {}
        self.early_frees = []  # See memory.py.

    def enqueue(self):
        """Returns the new kernel's number. It starts after all that the host has waited for."""
        advance(self.clock, host_clock)
        self.clock[self] = self.clock.get(self, 0) + 1
        _last_work[self] = self.clock
        return self.clock[self]

    def wait_stream(self, other):
        advance(self.clock, other.clock)

    def wait_event(self, event):
        event.wait(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        self.synchronize()
        return True

    def synchronize(self):
        host_wait(self.clock)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.device, self._clock, self._has_timing = None, {}, enable_timing

    def record(self, stream=None):
        stream = stream or current_stream()
        with lock:
            self.device, self._clock = stream.device, dict(stream.clock)
        self._time, self._was_polled = time.perf_counter(), False

    def wait(self, stream=None):
        advance((stream or current_stream()).clock, self._clock)

    def synchronize(self):
        # Helper threads exist to wait for events, and hold up no launch by doing so.
        host_wait(self._clock, stalls_launches=threading.current_thread() is threading.main_thread())

    def query(self):
        """Work that nobody has waited for is found running the first time, and ended the second."""
        if not self._has_passed() and self._was_polled:
            host_wait(self._clock, stalls_launches=False)
        self._was_polled = True
        return self._has_passed()

    def elapsed_time(self, end):
        require(self._has_timing and end._has_timing, "elapsed_time needs events with enable_timing")
        require(self._has_passed() and end._has_passed(), "elapsed_time of an event that may not have passed")
        return (end._time - self._time) * 1000

    def _has_passed(self):
        return all(host_clock.get(stream, 0) >= count for stream, count in self._clock.items())


def default_stream(device=None):
    device = resolve(device)
    if device not in _default_streams:
        _default_streams.setdefault(device, Stream(device, name="the default stream"))
    return _default_streams[device]


def current_stream(device=None):
    device = resolve(device)
    return thread.streams.get(device.index) or default_stream(device)


def set_stream(stream):
    thread.device_index, thread.streams[stream.device.index] = stream.device.index, stream


@contextmanager
def using_stream(stream):
    before = thread.device_index, dict(thread.streams)
    if stream is not None:
        set_stream(stream)
    try:
        yield
    finally:
        thread.device_index, thread.streams = before


def host_wait(clock, stalls_launches=True):
    require(thread.capture is None, "the host waits for the device inside a graph capture")
    if stalls_launches and _sync_debug_mode:
        message = f"called a synchronizing CUDA operation at {describe(call_site(depth=4))}"
        if _sync_debug_mode == 2:
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=1)
    if stalls_launches:
        note("host wait", describe(call_site()))
    with lock:
        advance(host_clock, clock)
        for callback in after_host_waits:
            callback()


def synchronize(device=None):
    device, clock = resolve(device), {}
    with lock:
        for stream in [stream for stream in _last_work if stream.device == device]:
            advance(clock, _last_work.pop(stream))
    host_wait(clock)


def set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = mode if isinstance(mode, int) else _SYNC_DEBUG_MODES.index(mode)


def replacements():
    yield (
        torch.cuda,
        {
            "Stream": Stream,
            "Event": Event,
            "stream": using_stream,
            "set_stream": set_stream,
            "current_stream": current_stream,
            "default_stream": default_stream,
            "synchronize": synchronize,
            "set_sync_debug_mode": set_sync_debug_mode,
            "get_sync_debug_mode": lambda: _sync_debug_mode,
        },
    )
