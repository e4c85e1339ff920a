"""A stand-in for a trainer. Each element of its state is a known function of the step, so any mix of steps shows."""

import os
import signal
import time
import zlib
from pathlib import Path

import torch

from plait.checkpoint.trainer_state import TrainerState
from plait.config.snapshot import FlashSettings
from plait.layout.degrees import Layout
from plait.parallel.mesh import Mesh
from plait.snapshot.manager import CheckpointManager, Saving
from plait.snapshot.shm_directory import ShmDirectory
from plait.state.buffers import FlatBuffers
from plait.state.owned import held
from tests.checkpoint.states import read_part
from tests.layout.plans import indices, make_plan

MODEL_FILES = {"config.json": b'{"model_type": "toy"}'}


def toy_plan(layout=None, **options):
    return make_plan(Layout(**layout or {}), **{"layers": 4, "frozen": True} | options)


def values(name, places, row, step):
    """Exact in fp32. Row 0 holds the masters, and rows 1 and 2 the moments."""
    return (places + zlib.crc32(name.encode()) % 997).float() + 4096 * (3 * step + row)


def frozen_values(name, places):
    return ((places + len(name)) % 128).float()


def whole(plan, name, row, step):
    spec = plan.tensors[name]
    places = torch.arange(spec.numel).view(spec.shape)
    return frozen_values(name, places) if name in plan.frozen else values(name, places, row, step)


class Toy:
    def __init__(self, folder, layout=None, *, identity="toy", timeout=60, device="cpu", dtype="float32", **settings):
        self.folder, self.plan = Path(folder), self._plan(layout)
        self.mesh = Mesh(self.plan.layout, torch.device(device), timeout)
        self.notices, self.saved, self.step = [], [], 0
        self.folder.mkdir(exist_ok=True)
        saving = Saving(FlashSettings(**settings), self.folder, identity, MODEL_FILES, self.saved.append)
        self.manager = CheckpointManager(saving, self.plan, getattr(torch, dtype), self.mesh, self.notices.append)
        try:
            self.buffers = FlatBuffers(
                self.plan, self.mesh.rank, getattr(torch, dtype), self.mesh.device, shareable=True
            )
            self.resumed = self.manager.resume(self.buffers)
            if self.resumed:
                self.step = self.resumed.step
                self._check_resumed()
            else:
                self._fill()
            self.manager.start(self.step)
        except BaseException:
            self.manager.abandon()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.manager.abandon()

    @property
    def saver(self):
        return self.manager._saver.pid

    def trainer_state(self, loss=1.0, skipped=False):
        record = {"step": self.step, "loss": loss, "skipped": skipped}
        return TrainerState(self.step, {"record": record}, {"count": torch.tensor([self.step])})

    def train(self, until, **record):
        while self.step < until:
            self.manager.before_update()
            self.mesh.control.all_reduce(torch.ones(1))
            self.step += 1
            self._fill()
            self.manager.after_step(self.trainer_state(**record))
        return self

    def finish(self):
        self.manager.finish(self.trainer_state())
        return self

    def crash(self):
        """Once every rank has its copy, lose the savers too, so that nothing reaches the disk."""
        self.manager.before_update()
        self.mesh.control.all_reduce(torch.ones(1))
        os.kill(self.saver, signal.SIGKILL)
        self.mesh.control.all_reduce(torch.ones(1))
        self.manager.abandon()
        return self

    def _plan(self, layout):
        return toy_plan(layout)

    def _expected(self):
        for extent in self.buffers.map.owned:
            for row, buffer in enumerate(self.buffers.state):
                yield held(buffer, extent), values(extent.name, indices(extent), row, self.step)
        for extent in self.buffers.map.owned_frozen:
            yield held(self.buffers.parameters, extent), frozen_values(extent.name, indices(extent))

    def _fill(self):
        for part, expected in self._expected():
            part.copy_(expected)

    def _check_resumed(self):
        assert self.resumed.trainer["record"]["step"] == self.resumed.extras["count"].item() == self.step
        for part, expected in self._expected():
            assert torch.equal(part.float().cpu(), expected)


def assert_holds(folder, step):
    """The checkpoint has exactly that step's state, in every element."""
    checkpoint, plan = Path(folder, f"checkpoint-{step}"), toy_plan()
    model, optimizer = read_part(checkpoint, "model"), read_part(checkpoint, "optimizer")
    assert model["count"].item() == step
    for name in plan.tensors:
        assert torch.equal(model[name], whole(plan, name, 0, step)), name
        for row, moment in () if name in plan.frozen else ((1, "exp_avg"), (2, "exp_avg_sq")):
            assert torch.equal(optimizer[f"{name}/{moment}"], whole(plan, name, row, step)), name


def steps_on_disk(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in Path(folder).glob("checkpoint-*"))


def await_savers(folder):
    assert ShmDirectory.of(Path(folder)).wait_until_idle(60)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
