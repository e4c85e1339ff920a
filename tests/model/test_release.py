"""Runs that release f1bad4e trained through transformers' classes go on in the decoder, on any layout.

Never write format-1/ again. Each sample there has a source, a run's folder with the checkpoint of step 1, and its
shared-memory directory with the snapshot of step 2.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import plait
from plait.errors import PlaitError
from plait.snapshot.shm_directory import ShmDirectory
from tests.snapshot.test_stored_formats import install
from tests.sweeps import sweep
from tests.train.exports import export, tensors_in
from tests.train.reference import Reference, load
from tests.train.runs import Run

SAMPLES = Path(__file__).parent / "format-1"
ROWS = [json.loads(line) for line in (SAMPLES / "rows.jsonl").read_text().splitlines()]
LAYOUTS = {
    "gemma2": "--pp 2 --sep 2",
    "phi3": "--pp 2 --tp 2",
    "mixtral": "--pp 2 --sharding 2 --ep 2",
    "qwen3_moe": "--sharding 3 --ep 3",
    "gpt_oss": "--tp 2 --sharding 2 --ep 2",
    "deepseek_v3": "--pp 2 --dp 2 --ep 2",
    "gemma3": "--tp 2 --sharding 2",
}


@pytest.fixture
def old_run(tmp_path):
    def installed(family, in_ram=False):
        install(SAMPLES / family, tmp_path / "run")
        if not in_ram:
            shutil.rmtree(shm.path)
        return Run(tmp_path / "run", SAMPLES / family / "source", SAMPLES / "rows.jsonl", "--max-steps 3")

    shm = ShmDirectory.named_after(tmp_path / "run")
    yield installed
    shutil.rmtree(shm.path, ignore_errors=True)


def assert_trained_as_in_transformers(run, family):
    source = SAMPLES / family / "source"
    Reference(source, ROWS).assert_matches(run)
    exported, given = tensors_in(export(run.folder)), tensors_in(source)
    assert exported.keys() == given.keys()
    for key in (key for key in given if "vision" in key or "correction_bias" in key):
        assert torch.equal(exported[key], given[key])


@pytest.mark.parametrize("in_ram", [False, True], ids=["checkpoint", "snapshot"])
@pytest.mark.parametrize("family", LAYOUTS)
def test_it_resumes_on_one_rank(old_run, capsys, family, in_ram):
    run = old_run(family, in_ram).train_here()
    said = capsys.readouterr().out
    assert f"resumed from step {1 + in_ram}" in said
    assert "own class" not in said
    assert_trained_as_in_transformers(run, family)


@pytest.mark.parametrize(
    ("family", "in_ram"),
    [("gpt_oss", True), *(sweep(it, ram) for it in LAYOUTS for ram in (False, True) if (it, ram) != ("gpt_oss", True))],
)
def test_it_resumes_on_axes_that_it_did_not_have(old_run, capfd, family, in_ram):
    run = old_run(family, in_ram).train(LAYOUTS[family])
    assert f"resumed from step {1 + in_ram}" in capfd.readouterr().out
    assert_trained_as_in_transformers(run, family)


@pytest.mark.parametrize("in_ram", [False, True], ids=["checkpoint", "snapshot"])
@pytest.mark.parametrize("family", ["mixtral", "gemma3"])
def test_it_resumes_without_its_source(old_run, capsys, family, in_ram):
    run = old_run(family, in_ram)
    del run.words[1:3]
    assert_trained_as_in_transformers(run.train_here(), family)
    assert ("own class" in capsys.readouterr().out) == (family == "gemma3")  # For the sake of its tower.


def test_a_tower_that_only_the_checkpoint_holds_reaches_the_other_axes_through_the_checkpoint(old_run):
    run = old_run("gemma3")
    del run.words[1:3]
    with pytest.raises(PlaitError, match=r"would lose .* such as model.vision_tower.* its last checkpoint as --model"):
        run.train_here("--precision fp8")
    old = run.folder / "checkpoint-1"
    Reference(SAMPLES / "gemma3/source", ROWS).assert_matches(run.train_here(f"--model {old}"))
    assert tensors_in(run.checkpoint).keys() == tensors_in(old).keys()


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3", sweep("phi3"), sweep("mixtral"), sweep("deepseek_v3")])
def test_an_engine_still_resumes_what_plait_train_saved(tmp_path, old_run, family):
    run, model = old_run(family).train_here(), load(SAMPLES / family / "source")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    with plait.Engine(model, optimizer, output_dir=tmp_path / "engine", resume_from=str(run.checkpoint)) as engine:
        assert engine.step_count == 3
        torch.testing.assert_close(model.state_dict(), load(run.checkpoint).state_dict(), rtol=0, atol=0)
