"""`--freeze` against transformers, what a frozen weight saves, and the mistakes that are refused."""

import re
from collections import Counter
from functools import partial

import pytest
import torch

from plait.model.families import FAMILIES
from plait.ops.matmuls import Matmuls
from tests.model.family_cases import Case
from tests.sweeps import sweep
from tests.train import hooks
from tests.train.exports import export, tensors_in
from tests.train.reference import load
from tests.train.runs import BATCH, OPTIMIZER, assert_bit_equal, random_rows, read_tensors
from tests.tuning.peft_reference import assert_same_training, train
from tests.tuning.test_lora import CASES, EVERY_AXIS, LLAMA, new_run, train_legs

GEMMA4 = next(case for case in CASES.values() if case.config.get("hidden_size_per_layer_input"))
GPT2 = Case("gpt2", dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0))


@pytest.mark.parametrize(
    ("case", "patterns", "frozen", "legs"),
    [
        (LLAMA, "k_proj up_proj.weight 2.*norm", r"k_proj|up_proj.weight|2\..*norm", EVERY_AXIS[:1]),
        (LLAMA, "lm_head 'layers.[01]'", r"embed|layers\.[01]", ["--pp 2 --vpp 2 --schedule zero-bubble"]),
        (LLAMA, "embed_tokens layers", "embed|layers", [""]),
        (CASES["gpt_oss"], "experts.gate_up_proj sinks router", "gate_up_proj$|sinks|router", [""]),
        (CASES["mixtral"], "w2 block_sparse_moe.gate", "down_proj|mlp.gate", [""]),
        (GPT2, "wte h.0 c_attn", r"wte|h\.0|c_attn", [""]),
        sweep(Case("llama", {"tie_word_embeddings": False}), "model", "^model", ["--pp 2 --tp 2", "--recompute"]),
        sweep(CASES["gpt_oss"], r"'bias$'", "bias$", EVERY_AXIS),
        sweep(CASES["qwen3_next"], "experts conv1d in_proj_ba", r"\.experts|conv1d|in_proj_ba", EVERY_AXIS),
        sweep(CASES["deepseek_v3"], "q_a_proj embed_tokens layers.0", r"q_a_proj|embed|layers\.0", EVERY_AXIS),
        sweep(GEMMA4, "embed_tokens layers.0", r"embed_tokens\.|layers\.0", EVERY_AXIS),
        sweep(GEMMA4, r"'model\.(embed|per_)' 'layers.[01]'", r"model\.(embed|per_)|layers\.[01]", EVERY_AXIS),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_frozen_tensors_stay_and_the_rest_train_as_in_transformers(tmp_path, case, patterns, frozen, legs):
    folder, rows = case.save(tmp_path / "model"), random_rows(BATCH * (1 + len(legs)), longest=24)
    run = train_legs(new_run(tmp_path, folder, rows, f"{case.flags} --freeze {patterns}"), legs, case.has_experts)
    model = load(folder)
    first = {name: it.detach().clone() for name, it in model.named_parameters()}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not re.search(frozen, name))
    metrics, got = train(model, rows), dict(load(run.checkpoint).named_parameters())
    assert_same_training(run, metrics, first, got, dict(model.named_parameters()))
    moments = sum(it.numel() for it in read_tensors(run.checkpoint, "optimizer").values())
    assert moments == 2 * sum(it.numel() for it in model.parameters() if it.requires_grad)


@pytest.mark.parametrize("case", [LLAMA, sweep(GPT2)], ids=str)
def test_a_resume_or_a_run_from_a_checkpoint_may_freeze_other_tensors(tmp_path, case):
    def changed(before, after):
        pairs = zip(load(before).named_parameters(), load(after).parameters(), strict=True)
        return {re.search(r"mlp|attn|$", name)[0] for (name, old), new in pairs if not torch.equal(old, new)}

    rows = random_rows(3 * BATCH)
    run = new_run(tmp_path, before := case.save(tmp_path / "model"), rows, "--max-steps 3")
    for step, (frozen, trained) in enumerate([("mlp", "attn"), ("*attn", "mlp"), ("mlp", "attn")], 1):
        after = run.train_here(f"--stop-at-step {step} --freeze {frozen}").checkpoint
        assert changed(before, after) == {trained, ""}
        before = after
    first = run.folder / "checkpoint-1"
    assert changed(first, new_run(tmp_path, first, rows, "", "next").train_here().checkpoint) == {"attn", "mlp", ""}


def test_a_tensor_that_begins_to_train_gets_adams_first_step(tmp_path):
    """Whatever its gradient, that is the learning rate. With the run's count of updates it would be 0.58 of it."""
    model, rows = LLAMA.save(tmp_path / "model"), random_rows(4 * BATCH)
    run = new_run(tmp_path, model, rows, "--from-scratch --weight-decay 0 --adam-epsilon 1e-12")
    before = read_tensors(run.train_here("--stop-at-step 3 --freeze mlp").checkpoint, "model")
    after = read_tensors(run.train_here().checkpoint, "model")
    steps = {name: (after[name] - it).abs().median().item() / OPTIMIZER["lr"] for name, it in before.items()}
    assert {name for name, it in steps.items() if abs(it - 1) < 1e-3} == {name for name in steps if "mlp" in name}


@pytest.mark.sweep
def test_a_kill_changes_no_bit_with_a_frozen_stage_experts_and_moving_biases_at_stage_3(tmp_path):
    case = CASES["deepseek_v3"]
    flags = (
        f"{case.flags} --pp 2 --sharding 2 --ep 2 --sharding-stage 3 --precision bf16 --flash-steps 1 --ema-decay 0.5 "
        "--freeze embed_tokens 'layers.[01].*.weight' --pp-split 2 2 --router-bias-update-rate 0.01"
    )
    model, rows = case.save(tmp_path / "model", num_hidden_layers=4, tie_word_embeddings=False), random_rows(3 * BATCH)
    plain, killed = (new_run(tmp_path, model, rows, flags, name) for name in ("plain", "killed"))
    assert killed.status(hooks=[partial(hooks.misbehave, 1, 3, "SIGKILL")]) == 1
    assert_bit_equal(plain.train(), killed.train())
    for part in ("model", "ema"):
        torch.testing.assert_close(*(read_tensors(it.checkpoint, part) for it in (plain, killed)), rtol=0, atol=0)
    first, last = read_tensors(model, "model"), read_tensors(plain.checkpoint, "model")
    assert all(not torch.equal(it, last[name]) for name, it in first.items() if "correction_bias" in name)


def test_a_bf16_run_exports_frozen_tensors_as_they_came(tmp_path):
    run = new_run(tmp_path, model := LLAMA.save(tmp_path / "model"), random_rows(BATCH), "--precision bf16")
    run.train_here("--freeze k_proj")
    exported, source = tensors_in(export(run.folder, "--dtype", "source")), tensors_in(model)
    assert {name for name, it in source.items() if torch.equal(exported[name], it)} == {
        name for name in source if "k_proj" in name
    }


def test_frozen_tensors_start_from_scratch_as_trained_ones_do(tmp_path):
    model, rows, flags = LLAMA.save(tmp_path / "model"), random_rows(BATCH), "--from-scratch --learning-rate 0"
    plain = new_run(tmp_path, model, rows, flags, "plain").train_here()
    frozen = new_run(tmp_path, model, rows, flags).train_here("--freeze q_proj norm embed_tokens")
    torch.testing.assert_close(*(read_tensors(run.checkpoint, "model") for run in (frozen, plain)), rtol=0, atol=0)


def test_no_matmul_or_saved_input_serves_a_frozen_weight_or_a_layer_below_all_that_train(tmp_path, monkeypatch):
    calls, saved = Counter(), Counter()

    def count(name):
        method = getattr(Matmuls, name)
        monkeypatch.setattr(Matmuls, name, lambda *arguments: calls.update([name]) or method(*arguments))

    for name in ("forward", "input_gradient", "add_weight_gradient"):
        count(name)
    run = new_run(tmp_path, LLAMA.save(tmp_path / "model"), random_rows(1), "--global-batch-size 1")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.update(x.shape[-1:]) or x, lambda x: x):
        run.train_here("--freeze embed_tokens 'layers.[01]' down_proj")
    assert calls == {"forward": 4 * 4, "input_gradient": 2 * 4, "add_weight_gradient": 2 * 3}
    assert (saved[2 * 53], saved[53]) == (2, 0)  # The activation's input, and down_proj's.


@pytest.mark.parametrize(
    ("case", "flags", "words"),
    [
        (LLAMA, "--freeze q_proj attention", r"--freeze attention matches no tensor.*layers\.\*\.mlp\.up_proj"),
        (LLAMA, "--freeze '*'", "no tensor to train"),
        (LLAMA, "--freeze '(q_proj'", "no valid regular expression"),
        (CASES["phi3"], "--freeze q_proj", "matches no tensor.*qkv_proj"),
        (CASES["mixtral"], "--freeze experts.1", r"experts\.1\..*not all of .*experts\.(gate_up|down)_proj"),
        (CASES["qwen3_moe"], "--freeze gate_proj", "not all of .*experts.gate_up_proj"),
        (CASES["deepseek_v3"], "--lora-r 2 --router-bias-update-rate 0.1", "would move .*correction_bias"),
        (LLAMA, "--lora-alpha 16", "--lora-alpha is for LoRA"),
        (LLAMA, "--lora-r 2 --from-scratch", "drop --from-scratch"),
        (LLAMA, "--lora-r 2 --lora-target-modules q_proj proj", r"proj matches nothing.*self_attn\.o_proj"),
        (LLAMA, "--lora-r 2 --lora-modules-to-save head", "matches no module.*lm_head"),
        (LLAMA, "--lora-r 2 --freeze self_attn", "leave no matrix"),
        (LLAMA, "--lora-r 2 --freeze lm_head --lora-modules-to-save lm_head", "which the adapter trains"),
        (CASES["mixtral"], "--lora-r 2 --lora-target-modules w1", "w1 is half of"),
        (CASES["mixtral"], "--lora-r 2 --lora-target-modules w2 --lora-dropout 0.1", "drop --lora-dropout"),
        (GPT2, "--lora-r 2 --lora-target-modules q_proj", "matches nothing.*c_attn"),
    ],
    ids=lambda it: it if isinstance(it, str) and it.startswith("--") else "",
)
def test_a_mistake_is_refused_at_start(tmp_path, capfd, case, flags, words):
    assert new_run(tmp_path, case.save(tmp_path / "model"), random_rows(BATCH), flags).status() == 1
    assert re.search(words, " ".join(capfd.readouterr().err.split()))
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_one_expert_is_refused_in_transformers_own_class_too(tmp_path, capfd, monkeypatch):
    monkeypatch.delitem(FAMILIES, "mixtral")
    run = new_run(tmp_path, CASES["mixtral"].save(tmp_path / "model"), random_rows(BATCH), "--freeze experts.1")
    assert run.status() == 1
    assert "not all of" in " ".join(capfd.readouterr().err.split())
