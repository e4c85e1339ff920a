"""--resume-from with one of the run's own checkpoints."""

import math
import shutil
from unittest import mock

import pytest

from plait.errors import PlaitError
from plait.train import step
from tests.checkpoint.history.mishaps import await_savers, kill_at, losses, manifests, resumed_from, steps_in
from tests.checkpoint.states import flip

ABANDONED = "abandoned-checkpoint-"


@pytest.fixture
def run(run_in):
    return run_in("run", "--save-steps 2").train_here("--stop-at-step 6")


def test_it_rolls_back_once_and_the_same_command_goes_on(run, run_in):
    before, flags = losses(run), f"--resume-from {run.folder}/checkpoint-2 --save-total-limit 1 --learning-rate 0.01"
    run.train_here(f"{flags} --stop-at-step 5")
    assert resumed_from(run) == 2
    assert (steps_in(run.folder), steps_in(run.folder, ABANDONED)) == ([2, 5], [4, 6])
    assert len((run.folder / "abandoned-metrics-6.jsonl").read_text().splitlines()) == 6
    assert losses(run)[:3] == before[:3]
    assert losses(run)[3] != before[3]

    moved = run_in("moved", "--save-steps 2 --save-total-limit 1")
    run.folder.rename(moved.folder)
    assert resumed_from(moved.train_here(f"--resume-from {moved.folder}/checkpoint-2 --stop-at-step 7")) == 5
    assert resumed_from(moved.train_here("--stop-at-step 8")) == 7
    assert steps_in(moved.folder) == [2, 8]
    assert [step for step, _ in losses(moved)] == list(range(1, 9))


def test_a_later_snapshot_is_set_aside_too_and_a_kill_undoes_nothing(run, capsys):
    kill_at(run, 7, "--flash-steps 1")
    flags = f"--resume-from {run.folder}/checkpoint-4 --flash-steps 1 --save-total-limit 1"
    assert resumed_from(kill_at(run, 5, flags)) == 4
    assert steps_in(run.folder, ABANDONED) == [6, 7]
    assert resumed_from(run.train_here(f"{flags} --stop-at-step 6")) == 5
    assert "rolled back to --resume-from before" in capsys.readouterr().out


def test_the_errors_advice_works_when_the_job_already_had_that_flag(run):
    flag, update = f"--resume-from {run.folder}/checkpoint-4", step.optimizer_step

    def fail(state, loss, *arguments):
        return update(state, loss * (math.nan if state.step > 4 else 1), *arguments)

    with mock.patch.object(step, "optimizer_step", fail), pytest.raises(PlaitError, match=f"add {flag}$"):
        run.train_here(f"{flag} --save-total-limit 1")
    await_savers(run.folder)
    assert resumed_from(run.train_here(f"{flag} --stop-at-step 5")) == 4


def test_a_rollback_can_be_taken_back(run):
    before = losses(run)
    run.train_here(f"--resume-from {run.folder}/checkpoint-2 --learning-rate 0.01 --stop-at-step 4")
    flags = f"--resume-from {run.folder}/{ABANDONED}6 --save-steps 0"
    kill_at(run, 7, flags)
    assert resumed_from(run.train_here(f"{flags} --stop-at-step 7")) == 6
    assert losses(run)[:6] == before
    assert steps_in(run.folder) == [2, 7]


def test_it_reaches_into_a_checkpoint_dir_that_the_run_has_left(run, tmp_path):
    run.train_here(f"--checkpoint-dir {tmp_path}/store --stop-at-step 8")
    shutil.copytree(run.folder / "checkpoint-4", tmp_path / "best")
    run.train_here(f"--checkpoint-dir {tmp_path}/store --resume-from {tmp_path}/best --stop-at-step 5")
    assert (steps_in(run.folder), steps_in(tmp_path / "store")) == ([2, 4], [5])
    assert resumed_from(run.train_here("--stop-at-step 6")) == 5


def test_a_checkpoint_that_is_missing_or_damaged_is_refused_and_nothing_moves(run):
    with pytest.raises(PlaitError, match=r"checkpoint-3 is not a whole checkpoint.*2, 4, 6"):
        run.train_here(f"--resume-from {run.folder}/checkpoint-3")
    flip(next((run.folder / "checkpoint-2").glob("optimizer-*.safetensors")))
    before = manifests(run.folder), losses(run)
    with pytest.raises(PlaitError, match="checkpoint-2/optimizer"):
        run.train_here(f"--resume-from {run.folder}/checkpoint-2")
    assert (manifests(run.folder), losses(run)) == before


def test_a_run_that_began_from_anothers_checkpoint_is_never_rolled_back_to_it(run, run_in):
    before, flag = manifests(run.folder), f"--resume-from {run.folder}/checkpoint-2"
    branch = run_in("branch").train_here(f"{flag} --stop-at-step 3").train_here("--stop-at-step 4")
    assert resumed_from(branch.train_here(f"{flag} --stop-at-step 5")) == 4
    assert manifests(run.folder) == before
