"""Hugging Face models outside our own families, through `plait train`."""

import json
import shlex
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from plait.errors import PlaitError
from plait.model.families import FAMILIES
from plait.model.hf import loss
from plait.state import reducer
from plait.state.guards import AllGatherGuard
from tests.engine.own_loops import LateCommStream
from tests.model.hf.architectures import differences, make_tiny, sample_rows
from tests.ranks import run_on_ranks
from tests.train.reference import Reference, load, mean_loss
from tests.train.runs import (
    BATCH,
    VOCAB,
    Run,
    assert_bit_equal,
    make_model,
    random_rows,
    read_tensors,
    train_in_place,
    write_rows,
)

NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
# Trained weights and 82M-term norms round more than a tiny model's do, in the fp32 reference as well.
REAL_MODEL = {"loss": 2e-6, "grad_norm": 1e-4, "update": 2e-3, "exp_avg": 1e-4, "exp_avg_sq": 2e-4}
FACTORS = {"short_factor": [1, 1, 1, 1], "long_factor": [2, 3, 4, 5]}
MODELS = {
    "gpt2": NO_DROPOUT,
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "hidden_size": 48},
    "phi3": {
        "tie_word_embeddings": False,
        "hidden_size": 48,
        "original_max_position_embeddings": 24,
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **FACTORS},
    },
    "mixtral": {"num_local_experts": 3, "intermediate_size": 52, "tie_word_embeddings": False},
}


def forget_families(patch):
    """So that these train through transformers' classes, as they do when the decoder refuses one of their settings."""
    for family in MODELS:
        patch.delitem(FAMILIES, family, raising=False)


@pytest.fixture(autouse=True)
def without_the_decoder(monkeypatch):
    forget_families(monkeypatch)


def tiny(folder, family, **changes):
    return make_model(folder / f"{family}-model", family, **{"num_hidden_layers": 2} | MODELS.get(family, {}) | changes)


def train_each(commands):
    """With logits in slices and collectives that act late. Returns how many steps left their gathers running."""
    forget_families(pytest.MonkeyPatch())
    loss.LOGITS_AT_ONCE["cpu"], reducer.CommStream = 13 * VOCAB, lambda device: LateCommStream()
    with mock.patch.object(AllGatherGuard, "watch", autospec=True, side_effect=AllGatherGuard.watch) as watch:
        for words in commands:
            train_in_place(words)
    return watch.call_count


train = Run.train_here


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", random_rows(4 * BATCH))


def assert_opens_as_saved(checkpoint):
    from transformers import AutoModelForCausalLM
    from transformers.core_model_loading import revert_weight_conversion

    model, report = AutoModelForCausalLM.from_pretrained(checkpoint, output_loading_info=True)
    assert not any(report.values())
    opened, stored = revert_weight_conversion(model, model.state_dict()), read_tensors(checkpoint, "model")
    opened |= {name.removeprefix("transformer."): tensor for name, tensor in opened.items()}
    torch.testing.assert_close({name: opened[name] for name in stored}, stored, rtol=0, atol=0)


def test_models_train_as_in_transformers_across_layouts_and_open_with_from_pretrained(tmp_path, data):
    rows, held_out = random_rows(4 * BATCH), random_rows(5, seed=1)
    flags = f"--max-steps 4 --eval-data {write_rows(tmp_path / 'eval.jsonl', held_out)}"
    runs = {family: Run(tmp_path / family, tiny(tmp_path, family), data, flags) for family in MODELS}
    legs = (
        "--sharding 2 --stop-at-step 2 --micro-batch-size 3 --eval-steps 1 --flash-steps 1",
        "--dp 2 --stop-at-step 3 --recompute",
    )
    commands = [run.words + shlex.split(leg) for run in runs.values() for leg in legs]
    assert run_on_ranks(train_each, 2, commands) == [2 * len(MODELS)] * 2
    for family, run in runs.items():
        reference = Reference(tmp_path / f"{family}-model", rows)
        reference.assert_matches(train(run, "--micro-batch-size 6"))
        assert run.metrics[-1]["eval_loss"] == pytest.approx(mean_loss(reference.model, held_out).item(), rel=1e-5)
        assert_opens_as_saved(run.checkpoint)


@pytest.mark.parametrize(("family", "changes"), [("gpt2", {}), ("phi3", {}), ("mamba", {"state_size": 4})])
def test_a_packed_document_gives_what_it_gives_alone(tmp_path, family, changes):
    rows = [row for row in random_rows(16, longest=30) if max(row["labels"]) >= 0]
    model = tiny(tmp_path, family, **changes)
    flags = "--packing --seq-len 64 --global-batch-size 16 --micro-batch-size 16"
    run = train(Run(tmp_path / "run", model, write_rows(tmp_path / "rows.jsonl", rows), flags))
    assert run.metrics[0]["tokens"] == sum(len(row["input_ids"]) for row in rows)
    Reference(model, rows, batch=16).assert_matches(run)


def test_a_step_with_no_target_has_a_zero_gradient(tmp_path):
    rows = random_rows(2) + [{"input_ids": [5, 6, 7], "labels": [-100] * 3}] * 2
    model, data = tiny(tmp_path, "gpt2"), write_rows(tmp_path / "rows.jsonl", rows)
    Reference(model, rows, batch=2).assert_matches(train(Run(tmp_path / "run", model, data, "--global-batch-size 2")))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda --deterministic", marks=pytest.mark.gpu)])
def test_dropout_is_the_same_after_a_resume_from_the_checkpoint_alone_and_with_recompute(
    tmp_path, data, device, quick_start
):
    model = tiny(tmp_path, "gpt2", **dict.fromkeys(NO_DROPOUT, 0.2))
    flags = f"--max-steps 3 --micro-batch-size 2 --precision bf16 --device {device}"
    whole = train(Run(tmp_path / "whole", model, data, flags))
    other_seed = train(Run(tmp_path / "other", model, data, flags), "--seed 5 --stop-at-step 1")
    assert other_seed.metrics[0]["loss"] != whole.metrics[0]["loss"]
    legs = train(Run(tmp_path / "legs", model, data, flags), f"--stop-at-step 1 --eval-data {data} --eval-steps 1")
    shutil.rmtree(model)
    assert_bit_equal(whole, train(legs, "--recompute"))


@pytest.mark.parametrize(("precision", "error"), [("bf16", 3e-2), ("fp16", 4e-3)])
def test_low_precision_stays_near_fp32_with_logits_made_in_slices(tmp_path, data, monkeypatch, precision, error):
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, "cpu", 5 * VOCAB)
    model = tiny(tmp_path, "gemma2")
    run = train(Run(tmp_path / "run", model, data, f"--max-steps 1 --precision {precision}"))
    errors = Reference(model, random_rows(BATCH)).errors(run)
    assert max(errors["loss"][0], errors["grad_norm"][0], errors["exp_avg"][0] / 3) < error


def test_the_head_sees_only_tokens_with_a_target_a_slice_at_a_time_and_the_layers_run_once(tmp_path, data, monkeypatch):
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, "cpu", 9 * VOCAB)
    rows_seen, look_ups = [], []

    def note(module, _arguments, output):
        if module.training and getattr(module, "out_features", None) == VOCAB:
            rows_seen.append(output.numel() // VOCAB)
        if module.training and isinstance(module, torch.nn.Embedding):
            look_ups.append(output.shape)

    with torch.nn.modules.module.register_module_forward_hook(note):
        run = train(Run(tmp_path / "run", tiny(tmp_path, "gemma2"), data, "--max-steps 1"))
    assert (max(rows_seen), sum(rows_seen)) == (9, run.metrics[0]["target_tokens"])
    assert len(look_ups) == BATCH - 1  # One row has no target.


def test_from_scratch_depends_on_the_seed_alone(tmp_path, data):
    model = tiny(tmp_path, "gpt2")
    (model / "model.safetensors").unlink()
    first, again, other = (
        train(Run(tmp_path / name, model, data, f"--from-scratch --max-steps 1 --seed {seed}"))
        for name, seed in (("first", 1), ("again", 1), ("other", 2))
    )
    assert_bit_equal(first, again)
    assert first.metrics[0]["loss"] != other.metrics[0]["loss"]
    assert first.state()["transformer.wte.weight"].std() == pytest.approx(0.1, rel=0.1)


def test_a_table_of_sines_stays_frozen_though_from_pretrained_thaws_it(tmp_path):
    model, name = make_tiny(tmp_path / "model", "marian"), "model.decoder.embed_positions.weight"
    assert differences(tmp_path, model, Reference(model, sample_rows(), batch=2)) == {}
    assert torch.equal(read_tensors(tmp_path / "run/checkpoint-2", "model")[name], read_tensors(model, "model")[name])


def test_a_model_that_rescales_its_weights_to_be_evaluated_trains_without_that(tmp_path):
    model = make_tiny(tmp_path / "model", "rwkv")
    assert differences(tmp_path, model, Reference(model, sample_rows(), batch=2)) == {}


@pytest.mark.parametrize(("family", "padding"), [("youtu", 7), ("youtu", None), ("gemma2", 7)])
def test_a_row_that_from_pretrained_would_clear_is_named(tmp_path, data, capsys, family, padding):
    model = edit_config(make_tiny(tmp_path / "model", family), pad_token_id=padding)
    run = train(Run(tmp_path / "run", model, data, "--max-steps 1"))
    saved = read_tensors(run.checkpoint, "model")["model.embed_tokens.weight"]
    assert saved[7].any()
    is_lost = not torch.equal(load(run.checkpoint).get_input_embeddings().weight, saved)
    assert ("clears the weights of token 7" in capsys.readouterr().out) == is_lost


def edit_weights(model, edit):
    save_file(edit(load_file(model / "model.safetensors")), model / "model.safetensors", {"format": "pt"})
    return model


def edit_config(model, **changes):
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))
    return model


def test_files_with_no_prefix_load_and_code_that_comes_with_a_model_never_runs(tmp_path, data):
    model = tiny(tmp_path, "gpt2")
    reference = Reference(model, random_rows(BATCH))
    edit_weights(model, lambda weights: {name.removeprefix("transformer."): it for name, it in weights.items()})
    (model / "own.py").write_text("raise SystemExit('the code that came with the model ran')")
    edit_config(model, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    run = train(Run(tmp_path / "run", model, data, "--max-steps 1"))
    reference.assert_matches(run)
    assert_opens_as_saved(run.checkpoint)


@pytest.mark.parametrize(
    ("family", "spoil", "flags", "message"),
    [
        ("gpt2", None, "--seq-len 129", "above the model's 128 positions; use --seq-len 128"),
        ("gpt2", lambda it: edit_config(it, model_type="homemade"), "", "never runs the code"),
        ("gpt2", lambda it: edit_config(it, model_type="t5"), "", "not a causal language model"),
        ("gpt2", lambda it: edit_config(it, quantization_config={"bits": 4}), "", "quantized"),
        ("gpt2", lambda it: edit_config(it, n_layer=3), "", "such as transformer.h.2.* missing"),
        ("gpt2", lambda it: edit_config(it, n_inner=7), "", "of another shape"),
        ("gpt2", lambda it: (it / "model.safetensors").rename(it / "pytorch_model.bin"), "", "pickle"),
        ("phi3", lambda it: edit_config(it, tie_word_embeddings=True), "", "two different tensors"),
        ("mixtral", None, "--router-aux-loss-coef 0.1", "--router-aux-loss-coef is for Plait's own"),
        ("bert", None, "", "lets tokens see later ones"),
        ("xlnet", None, "", "lets tokens see later ones"),  # Its look-up takes the ids transposed.
        ("xmod", None, "", "a trial pass of XmodForCausalLM failed with .*language unknown"),
    ],
)
def test_what_cannot_be_trained_rightly_is_refused(tmp_path, data, family, spoil, flags, message):
    model = make_tiny(tmp_path / "model", family) if family == "xlnet" else tiny(tmp_path, family)
    if spoil:
        spoil(model)
    with pytest.raises(PlaitError, match=message):
        train(Run(tmp_path / "run", model, data, flags))


@pytest.mark.parametrize("axis", ["pp", "tp", "sep"])
def test_another_axis_is_refused_with_the_families_that_have_it(tmp_path, data, capsys, axis):
    assert Run(tmp_path / "run", tiny(tmp_path, "gpt2"), data).status(f"--{axis} 2") != 0
    assert f"--{axis} is for the {', '.join(FAMILIES)} families" in capsys.readouterr().err


@pytest.mark.hub
@pytest.mark.sweep
def test_distilgpt2_trains_as_in_transformers(tmp_path):
    from plait.hub.download import find_model

    source = find_model("distilbert/distilgpt2", weights=True)
    model = shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (model / "model.safetensors").symlink_to(source / "model.safetensors")
    rows, data = random_rows(2), write_rows(tmp_path / "rows.jsonl", random_rows(2))
    run = train(
        Run(tmp_path / "run", edit_config(model, **NO_DROPOUT), data, "--global-batch-size 2 --bucket-size 4000000")
    )
    Reference(model, rows, batch=2).assert_matches(run, REAL_MODEL)
    assert load(run.checkpoint).lm_head.weight.shape == (50257, 768)
    shutil.rmtree(tmp_path)
