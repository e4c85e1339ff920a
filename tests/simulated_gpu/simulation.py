"""Turning the simulated GPU on and off, in this process and in those that it starts."""

import os
import pkgutil
import sys
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest import mock

import torch

from tests.simulated_gpu import dispatch, fla, graphs, ipc, nccl, randomness, runtime, sdpa, streams, tensors
from tests.simulated_gpu.findings import read_notes

_SITE = str(Path(__file__).parent / "site")
_is_installed = False


class Simulation:
    """What all of its processes have done so far."""

    def __init__(self, folder):
        self._folder, self._expected = folder, set()

    def plant(self, *hooks):
        """Have each process that starts from now on call these first: module-level functions, or "module:name"."""
        names = [hook if isinstance(hook, str) else f"{hook.__module__}:{hook.__qualname__}" for hook in hooks]
        with open(self._folder / "hooks", "a") as file:
            print(*names, file=file)

    def seen(self, kind):
        """The distinct notes of one kind: "kernel", "attention", "cudnn plan", "nccl" or "host wait"."""
        return read_notes(self._folder, kind)

    def take_faults(self):
        """The faults that have not been taken yet. Any that is left at the end fails the simulation."""
        faults = [fault for fault in self.seen("fault") if fault not in self._expected]
        self._expected.update(faults)
        return faults


@contextmanager
def simulate(gpus=1):
    with tempfile.TemporaryDirectory(prefix="simulated-gpu-", ignore_cleanup_errors=True) as folder:
        for name in ("notes.jsonl", "hooks"):
            Path(folder, name).touch()
        path = os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")]))
        variables = {"SIMULATED_GPU": folder, "SIMULATED_GPU_COUNT": str(gpus), "PYTHONPATH": path}
        simulation = Simulation(Path(folder))
        with _setting(variables), nullcontext() if _is_installed else _install():
            yield simulation
        if faults := simulation.take_faults():
            raise AssertionError("the simulated GPU found:\n" + "\n".join(faults))


def on_a_gpu():
    """A real card if there is one, and then it gives None. Otherwise a simulation."""
    return nullcontext() if torch.cuda.is_available() and not _is_installed else simulate()


def join(folder):
    """Put this new process in its parent's simulation, for good."""
    global _for_good
    os.environ["SIMULATED_GPU"] = folder
    if os.path.isdir(folder):
        _for_good = None if _is_installed else _install()
        for name in Path(folder, "hooks").read_text().split():
            pkgutil.resolve_name(name)()


@contextmanager
def _setting(variables):
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def _install():
    """Returns the stack that undoes it."""
    undo = ExitStack()
    for module in (dispatch, fla, graphs, ipc, nccl, randomness, runtime, sdpa, streams, tensors):
        for owner, values in list(module.replacements()):
            undo.enter_context(mock.patch.multiple(owner, create=True, **values))
    undo.enter_context(mock.patch.object(BaseProcess, "start", _joining(BaseProcess.start)))
    undo.enter_context(mock.patch(f"{__name__}._is_installed", True))
    sys.path.insert(0, _SITE)  # A parent may build its children's PYTHONPATH from this.
    undo.callback(sys.path.remove, _SITE)
    undo.callback(torch._C._set_sdp_priority_order, torch._C._get_sdp_priority_order())
    torch._C._set_sdp_priority_order(sdpa.PRIORITY)
    undo.callback(runtime.contexts.clear)
    undo.callback(streams.set_sync_debug_mode, 0)
    undo.callback(streams.thread.__init__)
    undo.callback(lambda: streams.default_stream(0).early_frees.clear())
    dispatch.watch_this_thread()
    undo.callback(dispatch.stop_watching_this_thread)
    return undo


class _Ticket:
    """multiprocessing rebuilds a Process's attributes in the child, and rebuilding this one joins the simulation."""

    def __reduce__(self):
        return join, (os.environ["SIMULATED_GPU"],)


def _joining(start):
    def start_in_the_simulation(process):
        process.simulated_gpu = _Ticket()
        start(process)

    return start_in_the_simulation
