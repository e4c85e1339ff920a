"""Each case of `family_cases` against transformers, and what happens to a model that the decoder cannot train."""

import math
import re
import sys
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from plait.config.data import DataSettings
from plait.data.prepare import prepare
from plait.model.families import FAMILIES
from tests.model.family_cases import Case, all_cases
from tests.sweeps import sweep
from tests.train.exports import export, tensors_in, unlike_source
from tests.train.reference import Reference, decays
from tests.train.runs import BATCH, SEQ_LEN, VOCAB, Run, random_rows, write_rows

CASES = all_cases()
each_case = pytest.mark.parametrize("case", [case if case.covering else sweep(case) for case in CASES], ids=str)

# Each is one leg of a run, and resumes the one before. A model without experts leaves --ep out.
EVERY_AXIS = [
    "--tp 2 --sep 2 --ep 2 --recompute",
    "--pp 2 --vpp 2 --sharding 2 --ep 2 --schedule zero-bubble",
]
ALONE = ["", "--dp 2", "--sharding 3", "--pp 3", "--tp 4", "--sep 4", "--sharding 4 --ep 4"]
MIXED = [
    "--pp 2 --vpp 2 --tp 2 --sep 2 --ep 2 --schedule zero-bubble --recompute",
    "--dp 2 --sharding 2 --ep 2 --recompute",
    "--pp 2 --sep 3 --ep 3",
    "--dp 2 --tp 3",
]


def new_run(tmp_path, case, rows, flags="", **changes):
    model = case.save(tmp_path / "model", **changes)
    return model, Run(tmp_path / "run", model, write_rows(tmp_path / "rows.jsonl", rows), f"{case.flags} {flags}")


def without_transformers():
    sys.modules["transformers"] = None


def assert_parity(tmp_path, case, legs):
    """One step in each leg, of packed documents. The reference runs each document alone."""
    rows = random_rows(4 * BATCH * len(legs), longest=24)
    model, run = new_run(tmp_path, case, rows, f"--packing --shuffle --micro-batch-size 2 --max-steps {len(legs)}")
    samples = prepare(DataSettings(data=[str(tmp_path / "rows.jsonl")], seq_len=SEQ_LEN), model, VOCAB, print).train()

    def documents(sample):
        ids, labels = (torch.tensor(row).split(sample.lengths) for row in (sample.input_ids, sample.labels))
        return [{"input_ids": its.tolist(), "labels": wanted.tolist()} for its, wanted in zip(ids, labels, strict=True)]

    steps = [[row for n in range(BATCH) for row in documents(samples[step * BATCH + n])] for step in range(len(legs))]
    assert all(len(step) > 2 * BATCH and max(len(row["input_ids"]) for row in step) > 16 for step in steps)
    for step, leg in enumerate(legs, 1):
        flags = leg if case.has_experts else re.sub(r"--ep \d", "", leg)
        run.train(f"--stop-at-step {step} {flags}", [without_transformers])
    Reference(model, steps, batch=None).assert_matches(run)
    assert tensors_in(run.checkpoint).keys() == tensors_in(model).keys()


def test_every_family_has_a_case():
    assert {case.family for case in CASES if not case.variant} == FAMILIES.keys()


@pytest.mark.parametrize("case", [sweep(it) if it.variant and not it.covering else it for it in CASES], ids=str)
def test_packed_documents_train_as_in_transformers(tmp_path, case):
    one = EVERY_AXIS[zlib.crc32(str(case).encode()) % len(EVERY_AXIS)]
    assert_parity(tmp_path, case, EVERY_AXIS if case.covering else [one])


@pytest.mark.sweep
@pytest.mark.parametrize("legs", [ALONE, MIXED], ids=["alone", "mixed"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_so_they_do_on_each_axis(tmp_path, case, legs):
    assert_parity(tmp_path, case, legs)


@each_case
def test_a_run_of_transformers_own_class_is_resumed_by_the_decoder(tmp_path, monkeypatch, case):
    model, run = new_run(tmp_path, case, rows := random_rows(2 * BATCH), "--max-steps 2", tie_word_embeddings=False)
    with monkeypatch.context() as patch:
        patch.delitem(FAMILIES, case.family)
        run.train_here("--stop-at-step 1")
    files = sorted(path.name for path in export(run.folder).iterdir())
    Reference(model, rows).assert_matches(run.train_here())
    assert sorted(path.name for path in export(run.folder).iterdir()) == files


@each_case
def test_at_rate_0_the_export_is_the_source(tmp_path, case):
    model, run = new_run(tmp_path, case, random_rows(BATCH), "--max-steps 1 --learning-rate 0")
    assert unlike_source(export(run.train_here().folder), model) == []


@each_case
def test_weights_from_scratch_start_as_in_transformers(tmp_path, case):
    from transformers import AutoConfig, AutoModelForCausalLM

    model, run = new_run(tmp_path, case, random_rows(BATCH), "--max-steps 1 --learning-rate 0 --from-scratch")
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).save_pretrained(tmp_path / "fresh")
    ours, theirs = tensors_in(run.train_here().checkpoint), tensors_in(tmp_path / "fresh")
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        # The step has balanced the one. The other has too heavy a tail for so few draws, and a test of its own.
        if name.endswith(("e_score_correction_bias", "A_log")):
            continue
        if tensor.min() == tensor.max():
            assert torch.equal(ours[name], tensor), name
        else:
            error = 5 * tensor.std().item() / math.sqrt(tensor.numel())  # Five standard errors.
            assert ours[name].std().item() == pytest.approx(tensor.std().item(), abs=error), name
            assert ours[name].mean().item() == pytest.approx(tensor.mean().item(), abs=1.5 * error), name
            assert torch.equal(ours[name] == 0, tensor == 0), name  # The padding's row.


@each_case
def test_with_no_gradient_only_the_matrices_shrink(tmp_path, case):
    rows = [{"input_ids": [8, 9, 10], "labels": [-100] * 3}, {"input_ids": [8, 9, 10]}]
    flags = "--global-batch-size 1 --stop-at-step 1 --learning-rate 0.5 --weight-decay 1"
    model, run = new_run(tmp_path, case, rows, flags)
    expected = {name: it / 2 if decays(name, it) else it for name, it in tensors_in(model).items()}
    torch.testing.assert_close(tensors_in(run.train_here().checkpoint), expected, rtol=0, atol=0)


def test_a_setting_that_the_decoder_lacks_leaves_only_the_data_axes(tmp_path, capfd):
    rows = random_rows(BATCH)
    model, run = new_run(tmp_path, Case("gemma3_text"), rows, "--max-steps 1", hidden_activation="silu")
    for flags in ("--tp 2", "--precision fp8"):
        assert run.status(flags) == 1
        error = capfd.readouterr().err
        assert "hidden_activation = 'silu'" in error
        assert "--dp and --sharding" in error
    Reference(model, rows).assert_matches(run.train_here())
    assert "hidden_activation" in capfd.readouterr().out


def test_files_whose_names_only_transformers_knows_still_train_and_keep_them(tmp_path):
    model, run = new_run(tmp_path, Case("gemma3_text"), random_rows(BATCH), "--max-steps 2 --learning-rate 0")
    tensors = {name.removeprefix("model."): it for name, it in load_file(model / "model.safetensors").items()}
    save_file(tensors, model / "new", {"format": "pt"})
    (model / "new").replace(model / "model.safetensors")
    run.train_here("--stop-at-step 1")
    model = model.rename(tmp_path / "elsewhere")  # So the decoder takes over, from the checkpoint alone.
    assert unlike_source(export(run.train_here().folder), model) == []


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", sweep("fp8")])
@each_case
def test_a_gpu_takes_every_fast_path(tmp_path, simulated_gpu, capfd, case, precision):
    """Rounding can send a token to another expert, so a step needs enough targets for that to weigh little."""
    model, run = new_run(tmp_path, case, rows := random_rows(3 * BATCH))
    run.train_here(f"--max-steps 3 --micro-batch-size 3 --device cuda --precision {precision}")
    assert not re.search("self-check|own class", capfd.readouterr().out)
    expected = [step["loss"] for step in Reference(model, rows).metrics]
    limit = {"bf16": 2**-8, "fp8": 2**-5}[precision]
    assert [step["loss"] for step in run.metrics] == pytest.approx(expected, rel=limit)
