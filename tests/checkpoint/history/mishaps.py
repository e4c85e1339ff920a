"""Things that befall a job of `plait train` that runs in this process, and ways to see what they left."""

import json
import os
import signal
from pathlib import Path
from unittest import mock

import pytest

from plait.monitor.metrics import read_events
from plait.snapshot.shm_directory import ShmDirectory
from plait.train.state import TrainState


class Killed(BaseException):
    pass


def after_step(step, act):
    """Meanwhile `act(manager)` is called once `step` has been handed over for saving."""
    offer_for_saving = TrainState.offer_for_saving

    def end_and_act(state, *arguments):
        offer_for_saving(state, *arguments)
        if state.step == step:
            act(state.checkpoints)

    return mock.patch.object(TrainState, "offer_for_saving", end_and_act)


def train_with(run, flags, step, act):
    with after_step(step, act):
        return run.train_here(flags)


def settle(manager):
    if saver := manager._saver:
        saver.await_copy()
        saver.await_write()


def kill(manager):
    """As SIGKILL to every process of the job: nothing more reaches the disk."""
    settle(manager)
    if manager._saver:
        os.kill(manager._saver.pid, signal.SIGKILL)
    raise Killed


def kill_at(run, step, flags=""):
    with pytest.raises(Killed):
        train_with(run, flags, step, kill)
    await_savers(run.folder)
    return run


def await_savers(folder):
    assert ShmDirectory.of(folder).wait_until_idle(60)


def steps_in(folder, prefix="checkpoint-"):
    return sorted(int(path.name.removeprefix(prefix)) for path in Path(folder).glob(f"{prefix}*"))


def resumed_from(run):
    """The step at which the last job began."""
    return [event["step"] for event in read_events(run.folder) if event["kind"] == "start"][-1]


def losses(run):
    return [(record["step"], record["loss"]) for record in run.metrics]


def manifests(folder):
    return {path.parent.name: path.read_bytes() for path in Path(folder).glob("*/manifest.json")}


def user_state(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_bytes())["trainer"]["user"]
