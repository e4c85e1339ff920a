"""The README's job on a real model and real chats, with a kill in the middle."""

import shlex
from functools import partial

import pytest
import torch

from plait.cli.main import main
from tests.train import hooks
from tests.train.chats import write_chats
from tests.train.reference import relative_error
from tests.train.runs import Run, read_tensors

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
README = "--eval-share 0.02 --save-steps 100"
SHORT = "--max-steps 6 --seq-len 256 --global-batch-size 2 --micro-batch-size 1 --eval-steps 3 --learning-rate 1e-4"
BF16 = 2**-8


def readme_run(folder, chats, flags):
    run = Run(folder, MODEL, chats)
    run.words = shlex.split(f"train --model {MODEL} --data {chats} --output-dir {folder} {README} {SHORT} {flags}")
    return run


@pytest.mark.gpu
@pytest.mark.hub
@pytest.mark.sweep
@pytest.mark.timeout(3600)
def test_it_trains_resumes_from_a_snapshot_and_exports_with_the_losses_of_the_cpu(tmp_path, capfd, no_fallback):
    from transformers import AutoModelForCausalLM

    chats = write_chats(tmp_path / "chats.jsonl")
    run = readme_run(tmp_path / "run", chats, "--device cuda --sharding 1 --flash-steps 1")
    assert run.status(hooks=[partial(hooks.misbehave, 0, 5, "SIGKILL")]) == 1
    assert "was killed by SIGKILL" in capfd.readouterr().err
    run.train()
    said = capfd.readouterr().out
    assert "from RAM" in said
    assert "in bf16 on cuda" in said

    # Not fp32: most of the first updates are below the spacing of bf16 weights, so fp32 learns sooner.
    on_cpu = readme_run(tmp_path / "cpu", chats, "--device cpu --precision bf16 --save-only-model").train()
    assert [record["step"] for record in run.metrics] == [1, 2, 3, 4, 5, 6]
    for key, units in {"loss": 4, "eval_loss": 4, "grad_norm": 20}.items():
        ours, theirs = ([record[key] for record in it.metrics if key in record] for it in (run, on_cpu))
        print(f"{key}: {ours} against {theirs}; at worst {max(map(relative_error, ours, theirs)):.2%} apart")
        assert ours == pytest.approx(theirs, rel=units * BF16)
    first, last = (record["eval_loss"] for record in run.metrics if "eval_loss" in record)
    assert last < first

    assert main(["checkpoint", "export", str(run.folder), str(tmp_path / "my-model")]) == 0
    exported, report = AutoModelForCausalLM.from_pretrained(tmp_path / "my-model", output_loading_info=True)
    assert not any(report.values())
    masters = read_tensors(run.checkpoint, "master_weights")
    for name, parameter in exported.named_parameters():
        assert torch.equal(parameter, masters[name].to(parameter.dtype)), name
