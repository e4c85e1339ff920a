"""A run that diverges keeps its last good state, names it, and goes on from it."""

import pytest
import torch

import plait
from plait.checkpoint.history.health import Health, steps_to_keep
from plait.cli.main import main
from plait.errors import PlaitError
from tests.checkpoint.history.mishaps import await_savers, kill_at, losses, resumed_from, steps_in


@pytest.mark.parametrize("saving", ["--save-steps 2", "--save-steps 1", "--flash-steps 1"])
def test_the_last_checkpoint_from_before_stays_and_the_error_names_it(run_in, saving, capsys):
    flags = f"--precision bf16 --save-total-limit 1 {saving}"
    run = run_in("run", flags).train_here("--stop-at-step 4")
    with pytest.raises(PlaitError, match=f"not finite.*--resume-from {run.folder}/checkpoint-4$"):
        run.train_here("--learning-rate 1e30")
    await_savers(run.folder)
    assert steps_in(run.folder) == [4, 14]

    assert main(["checkpoint", "export", str(run.folder), str(run.folder.with_name("out"))]) == 0
    assert "checkpoint-14 may have diverged" in capsys.readouterr().err

    run.train_here("--stop-at-step 6")
    assert "had diverged by step 14" in capsys.readouterr().out
    assert (steps_in(run.folder), steps_in(run.folder, "abandoned-checkpoint-")) == ([6], [14])
    assert losses(run) == losses(run_in("unbroken", "--precision bf16").train_here("--stop-at-step 6"))


def test_ruined_weights_whose_loss_looks_sound_are_neither_named_nor_kept(run_in):
    run = run_in("run", "--precision bf16 --save-steps 2 --save-total-limit 1").train_here("--stop-at-step 4")
    with pytest.raises(PlaitError, match=r"checkpoint-4$"):
        run.train_here("--learning-rate 1e5 --weight-decay 0.01")
    await_savers(run.folder)
    assert dict(losses(run))[7] < 5
    assert steps_in(run.folder)[:-1] == [4]
    assert resumed_from(run.train_here("--stop-at-step 5")) == 4


def test_a_good_state_that_only_ram_holds_reaches_the_disk(run_in):
    run = kill_at(run_in("run", "--precision bf16 --flash-steps 1 --save-total-limit 1"), 4)
    with pytest.raises(PlaitError, match=r"checkpoint-4$"):
        run.train_here("--learning-rate 1e30")
    await_savers(run.folder)
    assert resumed_from(run.train_here("--stop-at-step 5")) == 4


@pytest.mark.parametrize(("rate", "last"), [(1e30, 5), (30, 8)], ids=["before any loss shows it", "with finite losses"])
def test_a_run_that_ends_with_ruined_weights_keeps_the_good_ones(run_in, rate, last, capsys):
    run = run_in("run", "--save-steps 1 --save-total-limit 1").train_here("--stop-at-step 4")
    run.train_here(f"--learning-rate {rate} --stop-at-step {last}")
    assert not any(record["skipped"] for record in run.metrics)
    assert {4, last} <= set(steps_in(run.folder))
    assert "checkpoint-4 is kept beyond --save-total-limit" in capsys.readouterr().out


def test_the_engine_does_the_same(tmp_path):
    def train(rate, steps):
        model = torch.nn.Linear(3, 3)
        optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
        with plait.Engine(model, optimizer, output_dir=tmp_path, save_steps=1, save_total_limit=1) as engine:
            for _ in range(steps):
                engine.step(model(torch.ones(3)).square().sum())

    train(1e-3, 2)
    with pytest.raises(PlaitError, match=r"checkpoint-2$"):
        train(1e30, 20)
    assert 2 in steps_in(tmp_path)


def healths(records):
    found = [Health()]
    for step, trainer in enumerate(records, start=1):
        found.append(found[-1].after(trainer, step))
    return found[1:]


def of_losses(*values, data="a"):
    return [{"record": {"loss": loss}, "data": data} for loss in values]


FALLING_SCALE = {"record": {"loss": 2.0, "skipped": True}, "optimizer": {"loss_scale": {"skips_in_a_row": 0}}}


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (of_losses(2, 2.1, 1.9, 11, 11), {2}),
        (of_losses(2, 2.1, 1.9, 11, 2), set()),
        (of_losses(0.0, 9, 8, 0.0, 8), set()),
        (of_losses(0.1, 0.9, 0.2, 1.3), set()),
        (of_losses(2, 2, 2) + of_losses(9, 9, data="b"), set()),
        ([*of_losses(2, 2, data=None), FALLING_SCALE], set()),
        (of_losses(2, 2, 9, 9, 9, None), {1, 4}),
    ],
    ids=["collapse", "spike", "steps with no target", "noise", "new data", "fp16's search", "collapse, then NaN"],
)
def test_what_the_losses_alone_keep_from_rotation(records, expected):
    *older, newest = healths(records)
    assert steps_to_keep(newest, older) == expected
