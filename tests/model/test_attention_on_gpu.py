"""The newer kinds of attention with a GPU's precisions, graphs and fallbacks."""

import pytest
import torch

from tests.model.family_cases import CALM, Case, all_cases
from tests.sweeps import sweep
from tests.train.reference import FP32, Reference
from tests.train.runs import BATCH, Run, random_rows, write_rows
from tests.train.test_self_checks import BF16, assert_named, paths_of, plant_in_kernels, warnings_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("quick_start")]
BLOCKWISE = ["blockwise_attention", "blockwise_attention_backward"]
LATENT = {"q_lora_rank": 20, "kv_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
CASES = {str(case): case for case in all_cases()} | {
    "wide": Case("mistral", CALM | {"head_dim": 264, "sliding_window": 5}),
    # With no router among them, no rounding changes which experts a token takes.
    "latent": Case("deepseek_v3", LATENT | {"num_key_value_heads": 6, "first_k_dense_replace": 2}),
    "sinks": Case("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 5}),
}
GRADIENTS = BF16 | {"update": torch.inf}  # A first step moves each weight by the sign of its gradient, however small.


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch, tmp_path):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))


def train(tmp_path, name, flags):
    """One step of three micro-batches, so that a graph is replayed with other documents than it was captured with."""
    model, rows = CASES[name].save(tmp_path / "model", num_hidden_layers=2), random_rows(BATCH, longest=24)
    run = Run(tmp_path / "run", model, write_rows(tmp_path / "rows.jsonl", rows), "--device cuda --max-steps 1")
    return run.train_here(f"--micro-batch-size 2 {flags}"), Reference(model, rows)


@pytest.mark.parametrize("name", ["gemma2", "phi3", *map(sweep, ("ministral3", "latent", "sinks"))])
def test_a_cuda_graph_gives_the_gradients_of_transformers(tmp_path, name):
    run, reference = train(tmp_path, name, "--precision bf16 --cuda-graphs")
    assert not warnings_of(run)
    assert paths_of(run)["cuda_graphs"]
    reference.assert_matches(run, GRADIENTS)


@pytest.mark.parametrize("flags", ["--precision fp32", sweep("--precision fp16 --deterministic --recompute")])
@pytest.mark.parametrize("name", ["wide", *map(sweep, ("gemma2", "latent", "sinks"))])
def test_so_do_the_other_precisions(tmp_path, name, flags):
    run, reference = train(tmp_path, name, flags)
    assert not warnings_of(run)
    assert (BLOCKWISE[0] in paths_of(run)) == (name != "latent")
    reference.assert_matches(run, FP32 if "fp32" in flags else GRADIENTS)


@pytest.mark.parametrize("fault", ["is wrong", sweep("raises")])
def test_faulty_blockwise_kernels_give_way_to_their_plain_forms(tmp_path, monkeypatch, fault):
    plant_in_kernels(monkeypatch, fault, BLOCKWISE)
    run, reference = train(tmp_path, "gemma2", "--precision bf16")
    assert_named(run, BLOCKWISE, fault)
    reference.assert_matches(run, GRADIENTS)
