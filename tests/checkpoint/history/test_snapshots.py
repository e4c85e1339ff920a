"""Snapshots follow their run's history, and not a path."""

import json
import shutil
from unittest import mock

import pytest

from plait.cli.main import main
from plait.errors import StoreError
from plait.snapshot import recovery
from plait.snapshot.shm_directory import ShmDirectory
from tests.checkpoint.history.mishaps import (
    Killed,
    after_step,
    await_savers,
    kill,
    kill_at,
    losses,
    resumed_from,
    settle,
    steps_in,
    train_with,
)

SAVING = "--flash-steps 1 --save-steps 2"


@pytest.fixture
def killed(run_in):
    """With step 2 on disk and step 3 in RAM."""
    return kill_at(run_in("run", SAVING), 3)


def listed(capsys, *folder):
    capsys.readouterr()
    assert main(["checkpoint", "list", "--json", *map(str, folder)]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["renamed", "far/away"])
def test_a_moved_folder_finds_its_snapshot_whatever_ran_meanwhile(killed, run_in, tmp_path, name, capsys):
    (tmp_path / "far").mkdir()
    killed.folder.rename(tmp_path / name)
    run_in("unrelated", SAVING).train_here("--stop-at-step 1")
    assert resumed_from(run_in("run", SAVING).train_here("--stop-at-step 1")) == 0
    assert "RAM holds step 3 of a run in" in capsys.readouterr().out
    assert [row["step"] for row in listed(capsys, tmp_path / name)] == [3]
    assert resumed_from(run_in(name, SAVING).train_here("--stop-at-step 4")) == 3
    assert listed(capsys, tmp_path / name) == listed(capsys, killed.folder) == []


def test_a_copy_and_its_original_both_resume_the_snapshot(killed, run_in):
    copy = run_in("copy", SAVING)
    shutil.copytree(killed.folder, copy.folder)
    assert main(["checkpoint", "free", str(copy.folder)]) == 1
    assert resumed_from(copy.train_here("--stop-at-step 5")) == resumed_from(killed.train_here("--stop-at-step 5")) == 3
    assert losses(copy) == losses(killed)


def test_a_copy_that_comes_too_late_for_the_snapshot_says_so(killed, run_in, capsys):
    copy = run_in("copy", SAVING)
    shutil.copytree(killed.folder, copy.folder)
    kill_at(killed, 7)
    assert resumed_from(copy.train_here("--stop-at-step 3")) == 2
    assert "had come as far as step 3" in capsys.readouterr().out
    assert resumed_from(killed.train_here("--stop-at-step 8")) == 7


def test_a_copy_says_so_when_the_snapshot_is_in_use(killed, run_in, monkeypatch, capsys):
    monkeypatch.setattr("plait.snapshot.start._BORROW_SECONDS", 0.0)
    copy = run_in("copy")
    shutil.copytree(killed.folder, copy.folder)
    with ShmDirectory.of(killed.folder).claimed():
        assert resumed_from(copy.train_here("--stop-at-step 3")) == 2
    assert "as far as step 3, but another folder's job or its savers still use" in capsys.readouterr().out


def test_a_folder_restored_from_a_backup_goes_on_from_there_and_the_later_snapshot_is_kept(run_in, tmp_path, capsys):
    run, backup = run_in("run", SAVING), tmp_path / "backup"

    def back_up_and_go_on(manager):
        settle(manager)
        shutil.copytree(run.folder, backup)

    with after_step(7, kill), pytest.raises(Killed):
        train_with(run, "", 2, back_up_and_go_on)
    await_savers(run.folder)
    shutil.rmtree(run.folder)
    shutil.copytree(backup, run.folder)
    for last in (3, 4):
        assert resumed_from(run.train_here(f"--stop-at-step {last}")) == last - 1
        assert "RAM holds step 7 of a run" in capsys.readouterr().out
    (kept,) = listed(capsys, run.folder)
    assert (kept["step"], kept["state"]) == (7, "stale")
    assert main(["checkpoint", "persist", str(run.folder)]) == 1
    assert main(["checkpoint", "persist", kept["path"], str(tmp_path / "saved")]) == 0
    assert main(["checkpoint", "free", kept["path"]]) == 0
    assert (steps_in(tmp_path / "saved"), listed(capsys, run.folder)) == ([7], [])


def test_a_deleted_folders_snapshot_is_freed_by_its_old_path(killed, capsys):
    shutil.rmtree(killed.folder)
    assert [(row["step"], row["state"]) for row in listed(capsys, killed.folder)] == [(3, "stale")]
    assert main(["checkpoint", "free", str(killed.folder)]) == 0
    assert listed(capsys, killed.folder) == []


@pytest.mark.parametrize("lossy", ["--compress int4", "--save-only-model"])
def test_the_exact_snapshot_wins_over_the_lossy_checkpoint_of_its_step(run_in, lossy):
    run = kill_at(run_in("run", f"{SAVING} {lossy} --save-total-limit 1"), 2)
    run.train_here("--stop-at-step 4 --bucket-size 512")  # Any other plan takes the way through the disk.
    assert losses(run) == losses(run_in("unbroken").train_here("--stop-at-step 4"))
    assert [path.name for path in run.folder.glob("*checkpoint-*")] == ["checkpoint-4"]


@pytest.mark.parametrize("error", [StoreError("the disk is full"), Killed()], ids=repr)
def test_the_lossy_checkpoint_comes_back_if_the_exact_one_is_not_written(run_in, error):
    run = kill_at(run_in("run", f"{SAVING} --compress int4"), 2)
    with mock.patch.object(recovery, "save_checkpoint", side_effect=error), pytest.raises(type(error)):
        run.train_here("--bucket-size 512")
    shutil.rmtree(ShmDirectory.of(run.folder).path)
    assert resumed_from(run.train_here("--stop-at-step 3")) == 2


def test_a_snapshot_alone_carries_the_models_files(run_in, inputs, tmp_path):
    model = shutil.copytree(inputs[0], tmp_path / "model")
    run = kill_at(run_in("run", f"--flash-steps 1 --model {model}"), 2)
    shutil.rmtree(model)
    assert resumed_from(run.train_here("--stop-at-step 3")) == 2
