"""`plait verify` with LoRA and --freeze."""

import json
import shlex

import pytest

from plait.cli.main import main
from tests.tuning.test_lora import CASES, LLAMA


def status(tmp_path, case, flags):
    (tmp_path / "config.json").write_text(json.dumps(case.config_json()))
    return main(["verify", "--model", str(tmp_path), "--global-batch-size", "4", *shlex.split(flags)])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("case", "flags", "words"),
    [
        (LLAMA, "--tp 2 --lora-r 2 --lora-dropout 0.1 --lora-modules-to-save lm_head", "lora_"),
        (LLAMA, "--pp 2 --freeze embed_tokens k_proj", "tensors train"),
        (CASES["deepseek_v3"], "--sharding 2 --ep 2 --lora-r 2 --lora-target-modules all-linear", "lora_"),
    ],
    ids=["lora", "freeze", "experts"],
)
def test_what_trains_is_what_is_compared(tmp_path, capfd, case, flags, words):
    assert status(tmp_path, case, flags) == 0
    assert words in capfd.readouterr().out


def test_an_adapter_is_refused_as_the_model(tmp_path, capfd):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert main(["verify", "--model", str(tmp_path)]) == 1
    assert "give its base" in capfd.readouterr().err
