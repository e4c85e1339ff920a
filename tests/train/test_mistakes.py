"""A user's mistake gets one message, before training, and nothing is overwritten."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from plait.cli.main import main
from tests.train.runs import make_model, write_rows


@pytest.fixture
def refusal(capfd):
    def refuse(run, flags=""):
        def contents():
            return {path: path.read_bytes() for path in run.folder.rglob("[!.]*") if path.is_file()}

        before = contents() if run.folder.is_dir() else None
        capfd.readouterr()
        assert run.status(flags) == 1
        (message,) = [line for line in capfd.readouterr().err.splitlines() if line.startswith(("plait:", "Traceback"))]
        assert contents() == (before or {})
        return message

    return refuse


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--lerning-rate 1", "did you mean --learning-rate?"),
        ("--sharding 0", "--sharding '0': Input should be greater than 0"),
        ("--precision int4", "'bf16', 'fp16', 'fp32' or 'fp8'"),
        ("--report-to mlflow", "'tensorboard' or 'wandb'"),
        ("--model ./nowhere", "no such folder"),
        ("--data ./nowhere.jsonl", "nowhere.jsonl"),
        ("--output-dir s3://bucket/run", "give the URL as --checkpoint-dir"),
        ("--eval-steps 2", "add --eval-data"),
        ("--pp 3 --vpp 2", "6 chunks, but the model has only 5 layers. The nearest layouts that work: --pp 3;"),
        ("--tp 2 --sep 4", "only 6 query heads. The nearest layouts that work: --sharding 2 --tp 2 --sep 2;"),
        ("--pp 2 --pp-split 1 1", "add up to the model's 5 layers"),
    ],
)
def test_bad_flags(new_run, refusal, flags, expected):
    assert expected in refusal(new_run(), flags)


def test_empty_data_and_ids_outside_the_vocabulary(new_run, refusal, tmp_path):
    assert "empty.jsonl" in refusal(new_run(data=write_rows(tmp_path / "empty.jsonl", [])))
    message = refusal(
        new_run(data=write_rows(tmp_path / "ids.jsonl", [{"input_ids": [1, 2]}, {"input_ids": [1, 101]}]))
    )
    assert "ids.jsonl" in message
    assert "vocabulary" in message


def test_more_than_the_gpus_can_do(new_run, refusal, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert "takes 4 ranks, but this machine has 2 GPUs" in refusal(new_run(), "--device cuda --sharding 4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    assert "has no bf16" in refusal(new_run(), "--device cuda --precision bf16")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 6))
    assert "has no fp8" in refusal(new_run(), "--device cuda --precision fp8")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "sees no GPU" in refusal(new_run(), "--device cuda")


def test_an_unwritable_folder(new_run, refusal, data):
    assert "cannot write to" in refusal(new_run(), f"--output-dir {data}/run")


def test_another_models_run_even_of_the_same_shape(new_run, refusal, tmp_path):
    run, sibling = (
        new_run().train("--max-steps 1"),
        make_model(tmp_path / "sibling", "qwen3", seed=1, attention_bias=True),
    )
    assert "holds a run of another model" in refusal(run, f"--max-steps 2 --model {sibling}")
    tuned_elsewhere = new_run().train("--max-steps 2").checkpoint
    assert "holds a run of another model" in refusal(run, f"--max-steps 2 --model {tuned_elsewhere}")
    shutil.rmtree(run.checkpoint)
    assert "holds a run of another model" in refusal(run, f"--max-steps 2 --model {sibling}")


def test_a_run_whose_checkpoints_are_gone_does_not_start_again_over_its_metrics(new_run, refusal):
    run = new_run().train("--max-steps 1")
    shutil.rmtree(run.checkpoint)
    assert "saved step 1, but no checkpoint is to be found" in refusal(run, "--max-steps 2")


def test_another_programs_folder(new_run, refusal):
    run = new_run()
    run.folder.mkdir()
    (run.folder / "metrics.jsonl").write_text('{"accuracy": 1}\n')
    assert "another program's run" in refusal(run)


def test_weights_that_do_not_fit_the_config(new_run, refusal, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    save_file(weights | {"lm_head.weight": -weights["model.embed_tokens.weight"]}, folder / "model.safetensors")
    assert "two different matrices" in refusal(new_run(model=folder))
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")
    assert "model.norm.weight" in refusal(new_run(model=folder))


def test_yaml_takes_every_spelling_and_flags_win(model, data, tmp_path, capfd):
    config = tmp_path / "run.yaml"
    lines = [
        f"model: {model}",
        f"data: {data}",
        f"output-dir: {tmp_path / 'run'}",
        "max_steps: 5",
        "learning_rate: 1e-4",
    ]
    config.write_text("\n".join([*lines, "no-shuffle: true", "seq_len: 40", "global_batch_size: 2", "device: cpu"]))
    assert main(["train", str(config), "--max_steps=1"]) == 0
    (record,) = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    assert record["learning_rate"] == 1e-4
    config.write_text("shardng: 2")
    assert main(["train", str(config)]) == 1
    assert "did you mean --sharding?" in capfd.readouterr().err


def test_help_imports_no_torch():
    code = """if True:
        import contextlib, sys
        from plait.cli.main import COMMANDS, main
        for words in [[], *([command] for command in COMMANDS)]:
            with contextlib.suppress(SystemExit):
                main([*words, "--help"])
        assert not {"torch", "transformers"} & set(sys.modules)
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "--global-batch-size" in result.stdout
