"""A --checkpoint-dir belongs to one run."""

import shutil

import pytest

from plait.errors import PlaitError
from plait.train import run_folder
from tests.checkpoint.history.mishaps import await_savers, manifests, resumed_from, settle, steps_in, train_with


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def saving(store):
    return f"--checkpoint-dir {store} --save-steps 2"


@pytest.fixture
def first(run_in, saving):
    return run_in("first", saving).train_here("--stop-at-step 4")


@pytest.mark.parametrize("fate", ["stays", "gives up its path"])
def test_a_second_run_neither_takes_nor_deletes_the_firsts(first, run_in, saving, store, fate):
    before, second = manifests(store), run_in("first" if fate == "gives up its path" else "second", saving)
    if fate == "gives up its path":
        first.folder.rename(first.folder.with_name("old"))
    with pytest.raises(PlaitError, match=r"holds step 4 of another run.*--checkpoint-dir of its own"):
        second.train_here("--save-total-limit 1")
    assert manifests(store) == before
    assert resumed_from(second.train_here(f"--checkpoint-dir {store}-2 --stop-at-step 1")) == 0


@pytest.mark.parametrize("place", ["store", "first"])
def test_nor_does_one_that_starts_before_the_first_has_saved(run_in, tmp_path, place):
    saving = f"--checkpoint-dir {tmp_path / place}"

    def start_second(_):
        with pytest.raises(PlaitError, match=r"is the --checkpoint-dir of another run \(.*first\)"):
            run_in("second", saving).train_here()

    first = run_in("first", saving)
    with run_folder.locked(first.folder):
        train_with(first, "--stop-at-step 2", 1, start_second)


def test_a_run_that_cannot_be_seen_stops_rather_than_write_among_anothers(run_in, saving, store):
    def start_second(_):
        run_in("second", f"--checkpoint-dir {store}").train_here("--stop-at-step 1")

    with pytest.raises(PlaitError, match=r"second has taken .*store"):
        train_with(
            run_in("first", f"--checkpoint-dir {store} --save-total-limit 1"), "--stop-at-step 3", 2, start_second
        )
    assert steps_in(store) == [1]


def test_the_same_command_on_a_new_machine_goes_on_and_another_command_does_not(first, store, capsys):
    shutil.rmtree(first.folder)
    with pytest.raises(PlaitError, match="holds a run with another --learning-rate"):
        first.train_here("--learning-rate 0.5")
    assert resumed_from(first.train_here("--stop-at-step 6 --save-total-limit 1")) == 4
    assert "takes up the run" in capsys.readouterr().out
    assert steps_in(store) == [6]


def test_so_it_does_with_a_new_output_dir_for_each_job_but_removes_only_its_own(first, run_in, saving, store):
    second, third = (run_in(f"job-{number}", f"{saving} --save-total-limit 1") for number in (2, 3))
    shutil.rmtree(first.folder)
    for flags in ("--seed 7", f"--seed 7 --resume-from {store}-of-a-base-run"):
        with pytest.raises(PlaitError, match="holds a run with another --seed"):
            second.train_here(flags)
    assert resumed_from(second.train_here("--stop-at-step 5")) == 4
    assert resumed_from(second.train_here("--stop-at-step 6")) == 5
    shutil.rmtree(second.folder)
    assert resumed_from(third.train_here("--stop-at-step 7")) == 6
    assert steps_in(store) == [2, 4, 6, 7]


def test_a_run_whose_folder_is_lost_can_be_named_from_another(first, run_in, saving, store):
    shutil.rmtree(first.folder)
    second = run_in("second", f"{saving} --resume-from {store} --save-total-limit 1")
    assert resumed_from(second.train_here("--stop-at-step 5").train_here("--stop-at-step 6")) == 5
    assert steps_in(store) == [6]


def test_a_moved_run_keeps_its_checkpoint_dir(first, run_in, saving, store, tmp_path):
    (tmp_path / "far").mkdir()
    first.folder.rename(tmp_path / "far/away")
    assert resumed_from(run_in("far/away", saving).train_here("--stop-at-step 6 --save-total-limit 1")) == 4
    assert steps_in(store) == [6]


def test_a_run_moved_to_another_disk_goes_on_but_removes_nothing_from_before(first, run_in, saving, store, tmp_path):
    shutil.copytree(first.folder, tmp_path / "other")
    shutil.rmtree(first.folder)
    assert resumed_from(run_in("other", saving).train_here("--stop-at-step 8 --save-total-limit 1")) == 4
    assert steps_in(store) == [2, 4, 8]


def test_a_copy_with_a_copy_of_the_checkpoints_ignores_the_originals_later_steps(first, run_in, store, tmp_path):
    shutil.copytree(first.folder, tmp_path / "copy")
    shutil.copytree(store, tmp_path / "store-2")
    first.train_here("--stop-at-step 8")
    copy = run_in("copy", f"--checkpoint-dir {tmp_path}/store-2").train_here("--stop-at-step 5 --save-total-limit 1")
    assert resumed_from(copy) == 4
    assert (steps_in(store), steps_in(tmp_path / "store-2")) == ([2, 4, 6, 8], [5])


@pytest.mark.parametrize("original_goes_on", [False, True])
def test_a_copy_that_shares_the_checkpoint_dir_needs_its_own(first, run_in, saving, store, original_goes_on):
    copy = run_in("copy", f"{saving} --save-total-limit 1")
    shutil.copytree(first.folder, copy.folder)
    if original_goes_on:
        first.train_here("--stop-at-step 6")
    before = manifests(store)
    with pytest.raises(PlaitError, match="is a copy, and goes on from its step 4 once it has a --checkpoint-dir"):
        copy.train_here()
    assert resumed_from(copy.train_here(f"--checkpoint-dir {store}-2 --stop-at-step 5")) == 4
    assert manifests(store) == before


def test_a_copy_whose_steps_the_original_has_removed_says_so(first, run_in, store):
    copy = run_in("copy", f"--checkpoint-dir {store}-2")
    shutil.copytree(first.folder, copy.folder)
    first.train_here("--stop-at-step 6 --save-total-limit 1")
    with pytest.raises(PlaitError, match=r"as far as step 4, but .* only the checkpoints of another run, up to step 6"):
        copy.train_here()


def test_a_folder_restored_from_a_backup_says_that_its_run_went_on(first, tmp_path, capsys):
    shutil.copytree(first.folder, tmp_path / "backup")
    shutil.rmtree(first.train_here("--stop-at-step 6").folder)
    shutil.copytree(tmp_path / "backup", first.folder)
    assert resumed_from(first.train_here("--stop-at-step 7")) == 6
    assert "only up to step 4, as if restored from a backup" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["", "--save-steps 3"], ids=["blocking", "in the background"])
def test_a_step_that_the_checkpoint_dir_does_not_take_is_saved_in_the_runs_folder(run_in, store, flags):
    run = run_in("run", f"--checkpoint-dir {store} {flags}")
    with pytest.raises(PlaitError, match=f"could not save step 3 .* has saved in {run.folder}"):
        train_with(run, "--stop-at-step 3", 1, lambda _: (shutil.rmtree(store), store.touch()))
    await_savers(run.folder)
    store.unlink()
    assert resumed_from(run.train_here("--stop-at-step 4")) == 3


def test_resume_from_may_name_a_location_or_a_source_within_the_runs_folder(run_in):
    run = run_in("run")
    saving = f"--checkpoint-dir {run.folder}/saves"
    run.train_here(f"{saving} --stop-at-step 1").train_here(
        f"{saving} --resume-from {run.folder}/saves --stop-at-step 2"
    )
    assert resumed_from(run.train_here(f"{saving} --resume-from {run.folder}/deleted --stop-at-step 3")) == 2


def test_a_start_that_cannot_see_the_checkpoints_does_not_disown_them(first, run_in, saving, store, tmp_path):
    moved = run_in("moved", saving)
    first.folder.rename(moved.folder)
    store.rename(tmp_path / "unmounted")
    with pytest.raises(PlaitError, match="no checkpoint is to be found"):
        moved.train_here()
    assert resumed_from(moved.train_here(f"--checkpoint-dir {tmp_path}/unmounted --stop-at-step 5")) == 4


def test_a_copy_stays_out_of_a_checkpoint_dir_within_the_originals_folder(run_in, tmp_path):
    saving = f"--checkpoint-dir {tmp_path}/run/saves"
    run, copy = run_in("run", saving).train_here("--stop-at-step 1"), run_in("copy", saving)
    shutil.copytree(run.folder, copy.folder)
    with pytest.raises(PlaitError, match="is a copy, and goes on from its step 1"):
        copy.train_here()
    assert resumed_from(copy.train_here(f"--checkpoint-dir {copy.folder}/saves --stop-at-step 2")) == 1
    assert steps_in(run.folder / "saves") == [1]


def test_a_job_says_so_when_its_checkpoint_dir_is_moved(run_in, saving, store, tmp_path, capsys):
    run = run_in("run", saving)
    train_with(run, "--stop-at-step 4", 3, lambda manager: (settle(manager), store.rename(tmp_path / "moved")))
    assert capsys.readouterr().out.count(f"{store} was moved or deleted") == 1
    assert (steps_in(tmp_path / "moved"), steps_in(store)) == ([2], [4])


def test_anothers_checkpoint_that_was_put_in_the_folder_is_resumed_with_a_warning(first, run_in, store, capsys):
    second = run_in("second").train_here("--stop-at-step 1")
    shutil.copytree(store / "checkpoint-4", second.folder / "checkpoint-4")
    assert resumed_from(second.train_here("--stop-at-step 5")) == 4
    assert f"not in this folder's history, but from the run in {first.folder}" in capsys.readouterr().out
