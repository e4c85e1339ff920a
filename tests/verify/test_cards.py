"""`plait verify --device cuda`."""

import re

import pytest
import torch

from plait.cli.main import main
from plait.snapshot.saver import copier
from tests.plan.models import write_config

MODEL = {
    "model_type": "qwen3",
    "vocab_size": 203,
    "hidden_size": 32,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


def break_scaled_mm():
    right = torch._scaled_mm
    torch._scaled_mm = lambda *args, **options: right(*args, **options) * 1.1


def break_pinned_copies():
    copier.copy_piece = lambda source, target: target.copy_(source + target.is_pinned())


@pytest.fixture
def verify(tmp_path, capfd, monkeypatch, simulated_gpu, quick_start):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    model = write_config(tmp_path / "model", MODEL)

    def verify(flags):
        assert main(["verify", "--model", str(model), *f"--device cuda --seq-len 32 {flags}".split()]) == 0
        return capfd.readouterr().out

    return verify


def test_the_table_has_each_path_and_the_layout_trains_on_the_cards(verify, simulated_gpu):
    simulated_gpu.plant(break_scaled_mm)
    out = verify("--tp 2 --precision fp8 --global-batch-size 2")
    assert re.search(r"^2 x NVIDIA H100 .*, sm_90: driver .*, torch 2\.", out, re.MULTILINE)
    results = dict(re.findall(r"^(\w+) .* (passed|FAILED|not offered)\b", out, re.MULTILINE))
    assert results.pop("scaled_mm") == "FAILED"
    assert set(results.values()) == {"passed"}
    assert {"nccl", "swiglu", "cast", "addmm", "cudnn_attention", "varlen_attention", "fused_adamw"} < set(results)
    assert "--tp 2 on GPUs" in out
    assert "has the GPU's own checksums" in out
    assert out.endswith("This layout trains as transformers does in one process.\n")


def test_a_wrong_snapshot_is_reported(verify, simulated_gpu):
    simulated_gpu.plant(break_pinned_copies)
    out = verify("--precision fp32 --global-batch-size 2")
    assert "FAILED in that run: a snapshot's fast copy gave wrong bytes" in out
    assert "has the GPU's own checksums" not in out


def test_a_layout_with_more_ranks_than_cards_is_still_checked_on_the_cpu(verify, monkeypatch):
    monkeypatch.delenv("PLAIT_SHARE_GPU")
    out = verify("--tp 2 --precision fp32 --global-batch-size 2")
    assert "tp x sep x pp takes 2 GPUs and there are 1" in out
    assert re.search(r"^fused_adamw .* passed$", out, re.MULTILINE)
    assert "--tp 2 on the CPU" in out
