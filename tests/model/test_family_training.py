"""Each family of `CONFIGS` against transformers, and what happens to a model that the decoder cannot train."""

import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from plait.config.data import DataSettings
from plait.data.prepare import prepare
from plait.model.families import FAMILIES
from tests.train.exports import export, tensors_in, unlike_source
from tests.train.reference import Reference
from tests.train.runs import BATCH, SEQ_LEN, VOCAB, Run, make_model, random_rows, write_rows

# Settings under which every part of the family acts.
CONFIGS = {
    "smollm3": {
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 5,
        "mlp_bias": True,  # Not attention's: without rotary positions, a key's bias has only rounding for a gradient.
        "rope_parameters": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16},
    },
    "gemma3_text": {
        "sliding_window_pattern": 2,
        "sliding_window": 5,
        "query_pre_attn_scalar": 11,
        "attention_bias": True,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "olmo2": {"attention_bias": True},
}
each_family = pytest.mark.parametrize("family", CONFIGS)


def new_run(tmp_path, family, rows, flags="", **changes):
    model = make_model(tmp_path / "model", family, **{"num_hidden_layers": 4} | CONFIGS[family] | changes)
    return model, Run(tmp_path / "run", model, write_rows(tmp_path / "rows.jsonl", rows), flags)


def without_transformers():
    sys.modules["transformers"] = None


@each_family
def test_packed_documents_train_as_in_transformers_on_every_axis(tmp_path, family):
    model, run = new_run(tmp_path, family, random_rows(90, longest=17), "--packing --shuffle --micro-batch-size 2")
    samples = prepare(DataSettings(data=[str(tmp_path / "rows.jsonl")], seq_len=SEQ_LEN), model, VOCAB, print).train()

    def documents(sample):
        ids, labels = (torch.tensor(row).split(sample.lengths) for row in (sample.input_ids, sample.labels))
        return [{"input_ids": its.tolist(), "labels": wanted.tolist()} for its, wanted in zip(ids, labels, strict=True)]

    steps = [[row for n in range(BATCH) for row in documents(samples[step * BATCH + n])] for step in range(2)]
    assert all(len(step) > 2 * BATCH for step in steps)
    run.train("--max-steps 2 --stop-at-step 1 --tp 2 --sep 2 --recompute", [without_transformers])
    run.train("--max-steps 2 --pp 2 --vpp 2 --sharding 2 --schedule zero-bubble")
    Reference(model, steps, batch=None).assert_matches(run)


@each_family
def test_a_run_of_transformers_own_class_is_resumed_by_the_decoder(tmp_path, monkeypatch, family):
    model, run = new_run(tmp_path, family, rows := random_rows(2 * BATCH), "--max-steps 2", tie_word_embeddings=False)
    with monkeypatch.context() as patch:
        patch.delitem(FAMILIES, family)
        run.train_here("--stop-at-step 1")
    files = sorted(path.name for path in export(run.folder).iterdir())
    Reference(model, rows).assert_matches(run.train_here())
    assert sorted(path.name for path in export(run.folder).iterdir()) == files


@each_family
def test_at_rate_0_the_export_is_the_source(tmp_path, family):
    model, run = new_run(tmp_path, family, random_rows(BATCH), "--max-steps 1 --learning-rate 0")
    assert unlike_source(export(run.train_here().folder), model) == []


@each_family
def test_weights_from_scratch_start_as_in_transformers(tmp_path, family):
    from transformers import AutoConfig, AutoModelForCausalLM

    model, run = new_run(tmp_path, family, random_rows(BATCH), "--max-steps 1 --learning-rate 0 --from-scratch")
    ours = tensors_in(run.train_here().checkpoint)
    theirs = dict(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).named_parameters())
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        if tensor.ndim == 1:
            assert torch.equal(ours[name], tensor), name
        else:
            assert ours[name].std().item() == pytest.approx(tensor.std().item(), rel=0.15), name
            assert torch.equal(ours[name] == 0, tensor == 0), name  # The padding's row.


@each_family
def test_with_no_gradient_only_the_matrices_shrink(tmp_path, family):
    rows = [{"input_ids": [8, 9, 10], "labels": [-100] * 3}, {"input_ids": [8, 9, 10]}]
    flags = "--global-batch-size 1 --stop-at-step 1 --learning-rate 0.5 --weight-decay 1"
    model, run = new_run(tmp_path, family, rows, flags)
    expected = {name: it if it.ndim == 1 else it / 2 for name, it in tensors_in(model).items()}
    torch.testing.assert_close(tensors_in(run.train_here().checkpoint), expected, rtol=0, atol=0)


def test_a_setting_that_the_decoder_lacks_leaves_only_the_data_axes(tmp_path, capfd):
    rows = random_rows(BATCH)
    model, run = new_run(tmp_path, "gemma3_text", rows, "--max-steps 1", final_logit_softcapping=2.0)
    for flags in ("--tp 2", "--precision fp8"):
        assert run.status(flags) == 1
        error = capfd.readouterr().err
        assert "final_logit_softcapping = 2.0" in error
        assert "--dp and --sharding" in error
    Reference(model, rows).assert_matches(run.train_here())
    assert "final_logit_softcapping" in capfd.readouterr().out


def test_files_whose_names_only_transformers_knows_still_train_and_keep_them(tmp_path):
    model, run = new_run(tmp_path, "gemma3_text", random_rows(BATCH), "--max-steps 2 --learning-rate 0")
    tensors = {name.removeprefix("model."): it for name, it in load_file(model / "model.safetensors").items()}
    save_file(tensors, model / "new", {"format": "pt"})
    (model / "new").replace(model / "model.safetensors")
    run.train_here("--stop-at-step 1")
    model = model.rename(tmp_path / "elsewhere")  # So the decoder takes over, from the checkpoint alone.
    assert unlike_source(export(run.train_here().folder), model) == []


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@each_family
def test_a_gpu_takes_every_fast_path(tmp_path, simulated_gpu, capfd, family, precision):
    model, run = new_run(tmp_path, family, rows := random_rows(3 * BATCH), num_hidden_layers=2)
    run.train_here(f"--max-steps 3 --device cuda --precision {precision}")
    assert "self-check" not in capfd.readouterr().out
    expected = [step["loss"] for step in Reference(model, rows).metrics]
    limit = {"bf16": 2**-8, "fp8": 2**-5}[precision]
    assert [step["loss"] for step in run.metrics] == pytest.approx(expected, rel=limit)
