"""LoRA against peft."""

import math
import re

import pytest
import torch

from plait.model.families import FAMILIES
from tests.model.family_cases import Case, all_cases
from tests.sweeps import sweep
from tests.train.reference import load
from tests.train.runs import BATCH, Run, random_rows, write_rows
from tests.tuning.peft_reference import adapter_of, assert_matches_peft, flags_of

CASES = {str(case): case for case in all_cases()}
LLAMA = Case("llama", {"attention_bias": True, "mlp_bias": True})
ALL_LINEAR = {"r": 3, "lora_alpha": 20, "target_modules": "all-linear"}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
# Each is one leg of a run, and resumes the one before. A model without experts leaves --ep out.
EVERY_AXIS = ["--tp 2 --sep 2 --ep 2 --recompute", "--pp 2 --vpp 2 --sharding 2 --ep 2 --schedule zero-bubble"]


def cases(*covering):
    return [name if name in covering else sweep(name) for name in CASES]


def new_run(tmp_path, model, rows, flags, name="run"):
    return Run(tmp_path / name, model, write_rows(tmp_path / "rows.jsonl", rows), f"--micro-batch-size 2 {flags}")


def train_legs(run, legs, has_experts=False):
    """B starts at zero, so A gets no gradient in the first step. One rank makes that, and then each leg one."""
    run.train_here(f"--max-steps {1 + len(legs)} --stop-at-step 1")
    for step, leg in enumerate(legs, 2):
        flags = leg if has_experts else re.sub(r"--ep \d", "", leg)
        (run.train if leg else run.train_here)(f"--max-steps {1 + len(legs)} --stop-at-step {step} {flags}")
    return run


def assert_parity(tmp_path, case, options, legs, **changes):
    model, rows = case.save(tmp_path / "model", **changes), random_rows(BATCH * (1 + len(legs)), longest=24)
    flags = f"{case.flags} {flags_of(options)}"
    first = adapter_of(new_run(tmp_path, model, rows, flags, "first").train_here("--max-steps 1 --learning-rate 0"))
    run = train_legs(new_run(tmp_path, model, rows, flags), legs, case.has_experts)
    base = load(model).state_dict()
    for key in (key for key in first if ".lora_" not in key):
        assert torch.equal(first[key], base[key.removeprefix("base_model.model.")])
    assert_matches_peft(run, model, options, first, rows)


def everything(case):
    """peft's all-linear reaches the experts of only some families."""
    return ALL_LINEAR | (EXPERTS if case.has_experts and case.family.startswith(("gpt", "gemma", "qwen3_5")) else {})


@pytest.mark.parametrize("name", cases("phi3", "deepseek_v3"))
def test_every_matrix_trains_as_in_peft_on_every_axis(tmp_path, name):
    assert_parity(tmp_path, CASES[name], everything(CASES[name]), EVERY_AXIS)


@pytest.mark.parametrize("name", cases("gpt_oss", "qwen3_next"))
def test_so_it_does_on_one_rank(tmp_path, name):
    assert_parity(tmp_path, CASES[name], everything(CASES[name]) | {"use_rslora": True}, [""])


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["phi3", "deepseek_v3"])
def test_so_it_does_at_the_later_sharding_stages(tmp_path, name):
    legs = [
        "--sharding 2 --pp 2 --sharding-stage 2 --schedule zero-bubble",
        "--sharding 2 --tp 2 --sharding-stage 3 --recompute",
        "--sharding 4 --ep 2 --sharding-stage 3",
    ]
    assert_parity(tmp_path, CASES[name], ALL_LINEAR, legs)


@pytest.mark.parametrize(
    ("options", "legs"),
    [
        ({}, [""]),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, [""]),
        ({"modules_to_save": ["lm_head", "k_proj", "input_layernorm"]}, [""]),
        sweep({"modules_to_save": ["embed_tokens"]}, ["--pp 2 --tp 2"]),
        sweep({"modules_to_save": ["lm_head", "k_proj", "input_layernorm"]}, ["--tp 4", "--dp 2 --sep 2"]),
        ({"target_modules": r".*\.[23]\.mlp\.(up|down)_proj"}, ["--pp 3 --pp-split 2 1 1"]),
        sweep({"target_modules": ["0.self_attn.v_proj"]}, ["--pp 2 --vpp 2 --schedule zero-bubble --recompute"]),
    ],
    ids=str,
)
def test_pefts_options_mean_the_same(tmp_path, options, legs):
    assert_parity(tmp_path, LLAMA, {"r": 4} | options, legs)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (Case("gpt2", dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)), {"modules_to_save": ["lm_head"]}),
        sweep(Case("olmoe", {"num_experts": 5, "num_experts_per_tok": 2, "head_dim": 6}), ALL_LINEAR),
        sweep(Case("gpt_neox", {"head_dim": 6, "rotary_pct": 1.0}), ALL_LINEAR | {"modules_to_save": ["embed_in"]}),
    ],
    ids=lambda it: getattr(it, "family", ""),
)
def test_other_architectures_train_as_in_peft(tmp_path, case, options):
    assert_parity(tmp_path, Case(case.family), {"r": 3} | options, ["--sharding 2 --recompute"], **case.config)


@pytest.mark.parametrize("name", [sweep("gpt_oss"), "mixtral"])
def test_so_do_experts_in_transformers_own_class(tmp_path, monkeypatch, name):
    monkeypatch.delitem(FAMILIES, name)
    assert_parity(tmp_path, CASES[name], everything(CASES[name]), [""])


def test_the_first_adapter_is_pefts_kind_and_no_layout_changes_it_or_dropouts_masks(tmp_path):
    model, rows = LLAMA.save(tmp_path / "model"), random_rows(8 * BATCH, longest=16)
    flags = f"{flags_of(ALL_LINEAR)} --packing --max-steps 2 --learning-rate 0.01"
    first = adapter_of(new_run(tmp_path, model, rows, flags, "first").train_here("--learning-rate 0 --stop-at-step 1"))
    assert not any(it.any() for name, it in first.items() if "lora_B" in name)
    downs = torch.cat([it.flatten() * it.shape[1] ** 0.5 for name, it in first.items() if "lora_A" in name])
    assert len(downs.unique()) > 0.99 * len(downs)
    assert [downs.min(), downs.mean(), downs.max(), downs.std()] == pytest.approx([-1, 0, 1, 3**-0.5], abs=0.03)

    without = new_run(tmp_path, model, rows, flags, "without").train_here()
    alone = new_run(tmp_path, model, rows, f"{flags} --lora-dropout 0.3", "alone").train_here()
    split = new_run(tmp_path, model, rows, f"{flags} --lora-dropout 0.3", "split")
    split.train("--tp 2 --sep 2 --recompute --micro-batch-size 3")
    norms = [[step["grad_norm"] for step in run.metrics] for run in (without, alone, split)]
    assert norms[2] == pytest.approx(norms[1], rel=2e-5)
    assert not math.isclose(norms[0][0], norms[1][0], rel_tol=1e-2)
    torch.testing.assert_close(adapter_of(split), adapter_of(alone), rtol=0, atol=1e-4)


def test_transformers_own_class_draws_the_decoders_adapter_and_masks(tmp_path, monkeypatch):
    """There autograd differentiates the dropout, which the decoder does by hand."""
    model, rows = LLAMA.save(tmp_path / "model"), random_rows(2 * BATCH)
    flags = f"{flags_of(ALL_LINEAR)} --max-steps 2 --learning-rate 0.01 --lora-dropout 0.3"
    expected = adapter_of(decoder := new_run(tmp_path, model, rows, flags, "decoder").train_here())
    monkeypatch.delitem(FAMILIES, "llama")
    own = new_run(tmp_path, model, rows, flags, "own").train_here("--recompute")
    for kind in ("loss", "grad_norm"):
        assert [it[kind] for it in own.metrics] == pytest.approx([it[kind] for it in decoder.metrics], rel=2e-5)
    torch.testing.assert_close(adapter_of(own), expected, rtol=0, atol=1e-4)
