"""A running job's files are moved or removed."""

import errno
import fcntl
import os
import shutil
import signal
import time
from functools import partial
from unittest import mock

import pytest
import torch

from plait.errors import PlaitError
from plait.snapshot.manager import CheckpointManager
from plait.snapshot.saver import server
from plait.snapshot.shm_directory import ShmDirectory
from plait.train import run_folder
from tests.checkpoint.history.mishaps import (
    Killed,
    after_step,
    await_savers,
    kill,
    kill_at,
    resumed_from,
    settle,
    steps_in,
    train_with,
)
from tests.train import hooks
from tests.train.runs import read_tensors


@pytest.mark.parametrize(
    ("flags", "inner"),
    [("", ""), ("--save-steps 1", ""), ("--flash-steps 1 --save-steps 2 --checkpoint-dir {}/saves", "saves")],
)
def test_saves_and_records_follow_a_moved_folder(run_in, tmp_path, flags, inner, capsys):
    run, moved = (run_in(name, flags.format(tmp_path / name)) for name in ("run", "moved"))
    train_with(run, "--stop-at-step 4 --save-total-limit 1 --profile", 2, lambda _: run.folder.rename(moved.folder))
    assert not run.folder.exists()
    assert f"moved from {run.folder} to {moved.folder}" in capsys.readouterr().out
    assert steps_in(moved.folder / inner) == [4]
    assert (moved.folder / "trace.json").exists()
    assert resumed_from(moved.train_here("--stop-at-step 5")) == 4


def move_and_die(folder, once):
    def before(state, step):
        if step == 3 and not once.exists():
            once.touch()
            folder.rename(folder.with_name("moved"))
            os.kill(os.getpid(), signal.SIGKILL)

    hooks.around_update(before=before)


def test_so_do_the_emergency_save_and_the_restart(run_in, tmp_path):
    run = run_in("run", "--flash-steps 1 --max-steps 4 --max-restarts 1")
    run.train(hooks=[partial(move_and_die, run.folder, tmp_path / "once")])
    assert not run.folder.exists()
    assert steps_in(tmp_path / "moved") in ([1, 4], [2, 4])
    assert [record["step"] for record in run_in("moved").metrics] == [1, 2, 3, 4]


def test_a_folder_that_is_moved_while_its_job_starts_loses_nothing(run_in):
    run, moved, resume = kill_at(run_in("run", "--flash-steps 1"), 2), run_in("moved"), CheckpointManager.resume
    with (
        mock.patch.object(
            CheckpointManager, "resume", lambda *given: (run.folder.rename(moved.folder), resume(*given))[1]
        ),
        pytest.raises(PlaitError, match="moved while the job was starting"),
    ):
        run.train_here("--stop-at-step 3")
    assert not run.folder.exists()
    assert resumed_from(moved.train_here("--stop-at-step 3")) == 2


def test_a_job_whose_folder_is_deleted_says_so_and_saves(run_in, capsys):
    run = run_in("run", "--save-steps 2")
    train_with(run, "--stop-at-step 4", 3, lambda manager: (settle(manager), shutil.rmtree(run.folder)))
    assert "was deleted or moved to another disk" in capsys.readouterr().out
    assert steps_in(run.folder) == [4]


@pytest.fixture
def log_out(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.05)))
    return lambda run: lambda _: shutil.rmtree(ShmDirectory.of(run.folder).path, ignore_errors=True)


@pytest.mark.parametrize(
    ("flags", "copier"),
    [("--save-steps 3", "saver"), ("--save-steps 2 --ema-decay 0.5", "saver"), ("--flash-steps 1", "trainer")],
)
def test_saving_goes_on_when_dev_shm_is_cleared(run_in, log_out, flags, copier, monkeypatch, capsys):
    if copier == "trainer":
        monkeypatch.setattr(server, "open_handle", None)
    run, unbroken = (run_in(name, f"{flags} --stop-at-step 4") for name in ("run", "unbroken"))
    train_with(run, "", 2, log_out(run))
    assert capsys.readouterr().out.count("were removed, as systemd does at logout") == 1
    assert steps_in(run.folder) == steps_in(unbroken.train_here().folder)
    for step in steps_in(run.folder):
        found, expected = (read_tensors(it.folder / f"checkpoint-{step}", "") for it in (run, unbroken))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not ShmDirectory.of(run.folder).exists()


def test_and_the_newest_snapshot_is_back_a_step_later(run_in, log_out):
    run = run_in("run", "--flash-steps 2")
    with after_step(3, kill), pytest.raises(Killed):
        train_with(run, "", 2, lambda manager: (settle(manager), log_out(run)(manager)))
    await_savers(run.folder)
    assert resumed_from(run.train_here("--stop-at-step 3")) == 2


@pytest.fixture
def no_flock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr("plait.train.lease.BEAT_SECONDS", 0.1)


@pytest.mark.usefixtures("no_flock")
def test_without_flock_the_folder_still_keeps_a_second_job_out(tmp_path, capsys):
    with run_folder.locked(tmp_path):
        assert "cannot be locked (Function not implemented)" in capsys.readouterr().err
        with pytest.raises(PlaitError, match="another job is running"), run_folder.locked(tmp_path):
            pass
        left_by_a_kill = (tmp_path / ".heartbeat").read_text()
    assert not (tmp_path / ".heartbeat").exists()
    (tmp_path / ".heartbeat").write_text(left_by_a_kill)
    with run_folder.locked(tmp_path):
        assert (tmp_path / ".heartbeat").read_text().split()[0] not in left_by_a_kill
