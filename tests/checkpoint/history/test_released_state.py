"""Runs that were saved before states had a lineage."""

import json
import shutil

import pytest

from plait.errors import PlaitError
from plait.snapshot.shm_directory import ShmDirectory
from tests.checkpoint.history.mishaps import await_savers, kill_at, manifests, resumed_from, steps_in
from tests.checkpoint.test_integrity import edit_manifest


def strip(fields):
    for key in ("lineage", "health"):
        fields["trainer"].pop(key, None)


def as_released(run, store=None):
    """Take out all that has since been added to the run's folder, checkpoints and snapshots."""
    for path in ShmDirectory.of(run.folder).path.glob("rank-*/*.json"):
        fields = json.loads(path.read_bytes())
        if path.name != "origin.json":
            strip(fields)
        path.write_text(json.dumps({key: it for key, it in fields.items() if key not in ("run", "inode", "began")}))
    for checkpoint in (store or run.folder).glob("checkpoint-*"):
        edit_manifest(checkpoint, strip)
    (run.folder / "plait-lineage.json").unlink(missing_ok=True)
    ((store or run.folder) / ".plait-owner.json").unlink(missing_ok=True)
    return run


@pytest.mark.parametrize("fate", ["stays", "is moved", "is copied"])
def test_their_snapshots_resume(run_in, fate):
    run, other = as_released(kill_at(run_in("run", "--flash-steps 1 --save-steps 2"), 3)), run_in("other")
    if fate == "is moved":
        run.folder.rename(other.folder)
    elif fate == "is copied":
        shutil.copytree(run.folder, other.folder)
    run_in("unrelated", "--flash-steps 1").train_here("--stop-at-step 1")
    for folder in (it for it in (other, run) if it.folder.exists()):
        assert resumed_from(kill_at(folder, 4, "--flash-steps 1")) == 3
        assert resumed_from(folder.train_here("--stop-at-step 5 --save-total-limit 1")) == 4
        assert steps_in(folder.folder) == [5]


def test_a_backup_does_not_take_a_later_snapshot(run_in, tmp_path):
    run = kill_at(run_in("run", "--flash-steps 1 --save-steps 2"), 2)
    shutil.copytree(run.folder, tmp_path / "backup")
    shutil.rmtree(as_released(kill_at(run, 5)).folder)
    (tmp_path / "backup").rename(run.folder)
    assert resumed_from(as_released(run).train_here("--stop-at-step 3")) == 2


def test_their_checkpoint_dir_stays_theirs(run_in, tmp_path):
    store, saving = tmp_path / "store", f"--checkpoint-dir {tmp_path}/store --save-steps 2"
    run = as_released(run_in("run", saving).train_here("--stop-at-step 4"), store)
    before = manifests(store)
    shutil.copytree(run.folder, tmp_path / "copy")
    for name in ("second", "copy"):
        with pytest.raises(PlaitError, match="holds step 4 of another run"):
            run_in(name, saving).train_here("--save-total-limit 1")
    assert manifests(store) == before
    run.train_here("--stop-at-step 6")
    assert resumed_from(run_in("copy").train_here("--stop-at-step 5")) == 4
    assert resumed_from(run.train_here("--stop-at-step 7 --save-total-limit 1")) == 6
    assert steps_in(store) == [7]


@pytest.mark.parametrize("fate", ["is lost", "is moved", "has a new path for each job"])
def test_and_resumes_without_the_folder_or_from_its_new_place(run_in, tmp_path, fate):
    saving = f"--checkpoint-dir {tmp_path}/store"
    run = as_released(run_in("run", saving).train_here("--stop-at-step 2"), tmp_path / "store")
    run.folder.rename(tmp_path / "moved")
    run = run_in({"is lost": "run", "is moved": "moved"}.get(fate, "new"), saving)
    assert resumed_from(kill_at(run, 3)) == resumed_from(run.train_here("--stop-at-step 3")) == 2


def test_they_survive_a_divergence_and_roll_back_once(run_in):
    run = as_released(run_in("run", "--save-steps 1").train_here("--stop-at-step 3"))
    flag = f"--resume-from {run.folder}/checkpoint-2"
    as_released(run.train_here(f"{flag} --stop-at-step 4"))
    assert resumed_from(run) == 2
    with pytest.raises(PlaitError, match=r"checkpoint-4$"):
        run.train_here(f"{flag} --learning-rate 1e30 --save-total-limit 1")
    await_savers(run.folder)
    assert resumed_from(run) == 4
    assert steps_in(run.folder) == [2, 4, 14]
