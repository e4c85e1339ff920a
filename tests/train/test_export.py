"""What comes out is what went in, trained: the same tensors under the same names, and the same files."""

import json
import os
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import plait
from plait.cli.main import main
from plait.errors import PlaitError
from plait.model.wrappers import WRAPPERS
from plait.snapshot.emergency import await_emergency_save
from plait.snapshot.shm_directory import ShmDirectory
from tests.checkpoint.states import contents, flip
from tests.model.hf.architectures import make_tiny, sample_rows
from tests.train import hooks
from tests.train.exports import add_tensors, export, tensors_in, unlike_source
from tests.train.reference import Reference, load
from tests.train.runs import BATCH, Run, make_model, random_rows, read_tensors, write_rows

# Never write these again: they stand for the checkpoints that users already have, with the classes' own names.
VERSION_1 = Path(__file__).parent / "version-1"
UNTRAINED = "model-untrained-00001-of-00001.safetensors"
FILES = {
    "README.md": b"# A model\n",
    "preprocessor_config.json": b'{"size": 4}',
    ".gitattributes": b"*.safetensors filter=lfs\n",
    "manifest.json": b"{}",
    "ema.safetensors": b"the model's own",
    "assets/large.png": bytes(range(256)) * 5000,
}


def with_more(model):
    """A head for multi-token prediction, which transformers does not load, and the files of a real repository."""
    for name, data in FILES.items():
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_bytes(data)
    return add_tensors(model, {"mtp.fc.weight": torch.randn(5, 3), "mtp.fc.scale": torch.arange(3, dtype=torch.uint8)})


def changed(exported, source):
    ours, theirs = tensors_in(exported), tensors_in(source)
    assert {key: it.shape for key, it in ours.items()} == {key: it.shape for key, it in theirs.items()}
    return {key for key in theirs if not torch.equal(ours[key], theirs[key])}


@pytest.fixture
def short(tmp_path):
    """Runs of short steps."""
    data = write_rows(tmp_path / "rows.jsonl", sample_rows())
    flags = "--global-batch-size 1 --bucket-size 1000000"
    return lambda model, more="", name="run": Run(tmp_path / name, model, data, f"{flags} {more}")


@pytest.fixture
def gemma(tmp_path):
    return with_more(shutil.copytree(VERSION_1 / "gemma3/source", tmp_path / "source"))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gpt_neox", "olmoe", "qwen3_vl_moe", "qwen3"])
def test_at_rate_0_the_export_is_the_source_even_when_that_is_gone(tmp_path, short, family):
    source = with_more(make_tiny(tmp_path / "source", family))
    run = short(source, "--learning-rate 0 --max-steps 2 --save-total-limit 1").train_here("--stop-at-step 1")
    source = source.rename(tmp_path / "elsewhere")
    assert unlike_source(export(run.train_here().folder), source) == []
    assert tensors_in(run.checkpoint).keys() == tensors_in(source).keys()
    assert {key.partition("/")[0] for key in read_tensors(run.checkpoint, "optimizer")} < tensors_in(source).keys()
    named = getattr(transformers, json.loads((source / "config.json").read_text())["architectures"][0])
    assert not named.from_pretrained(run.checkpoint, output_loading_info=True)[1]["missing_keys"]


def test_a_sharded_source_of_mixed_dtypes_with_its_tied_head_stored_twice(tmp_path, short):
    source = make_model(tmp_path / "source", "qwen3", num_hidden_layers=1, num_nextn_predict_layers=1)
    weights = {key: it.bfloat16() for key, it in load_file(source / "model.safetensors").items()}
    more = {"lm_head.weight": weights["model.embed_tokens.weight"], "model.layers.1.eh_proj.weight": torch.randn(2, 2)}
    more["model.norm.weight"] = weights.pop("model.norm.weight").float() + 1e-4
    places = {key: f"part-{number}.safetensors" for number, part in enumerate((weights, more)) for key in part}
    save_file(weights, source / "part-0.safetensors")
    save_file(more, source / "part-1.safetensors")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (source / "model.safetensors").unlink()
    run = short(source, "--precision bf16 --save-steps 1 --max-steps 2 --warmup-steps 1").train_here()
    first = export(run.folder / "checkpoint-1", parent=tmp_path)  # The rate starts at 0.
    torch.testing.assert_close(tensors_in(first), weights | more, rtol=0, atol=0)
    assert contents(first).keys() == {"config.json", "generation_config.json", "model.safetensors"}
    assert contents(first)["config.json"] == contents(source)["config.json"]
    full = tensors_in(export(run.folder, "--dtype", "fp32"))
    masters = read_tensors(run.checkpoint, "master_weights")
    assert torch.equal(full["lm_head.weight"], masters["model.embed_tokens.weight"])
    assert "lm_head.weight" not in masters
    assert not torch.equal(full["lm_head.weight"], more["lm_head.weight"].float())


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.layers.0.mlp.up_proj.bias"])
def test_a_tensor_that_shows_a_wrong_config_is_still_refused(tmp_path, short, name):
    source = add_tensors(make_model(tmp_path / "source", num_hidden_layers=1), {name: torch.ones(2)})
    with pytest.raises(PlaitError, match=f"do not fit its config.json: it has the unexpected {name}"):
        short(source).train_here()


# A bf16 run rounds the buffers of MiniMax's routers, and from_pretrained writes into those of Zaya's.
@pytest.mark.parametrize("family", ["minimax_m2", "zaya"])
def test_a_run_in_another_precision_exports_in_that_or_in_the_sources(tmp_path, short, family):
    source = make_tiny(tmp_path / "source", family)
    run = short(source, "--precision bf16 --learning-rate 0 --max-steps 1").train_here()
    assert load_file(export(run.folder) / "model.safetensors")["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert unlike_source(export(run.folder, "--dtype", "source"), source) == []


def test_what_does_not_train_is_stored_once_and_follows_the_run(tmp_path, short, gemma):
    run = short(gemma, "--save-steps 1 --save-total-limit 2 --compress int8").train_here("--stop-at-step 2")
    source = gemma.rename(tmp_path / "elsewhere")
    run.folder.rename(tmp_path / "moved")
    moved = short(gemma, "--save-steps 1 --save-total-limit 2", "moved").train_here("--stop-at-step 3")
    for name in (UNTRAINED, "assets/large.png"):
        assert (moved.folder / "checkpoint-2" / name).samefile(moved.checkpoint / name)
    assert not [key for key in moved.state() if "vision" in key and "/" in key]
    # A checkpoint alone is enough, to resume from or as the model of a new run.
    alone = shutil.copytree(moved.checkpoint, tmp_path / "alone")
    shutil.rmtree(moved.folder)
    (alone / "NOTES.md").write_text("added by hand")
    resumed = short(gemma, f"--resume-from {alone} --checkpoint-dir {tmp_path / 'store'}", "resumed").train_here()
    for location in (tmp_path / "store", short(alone, "--max-steps 1", "again").train_here().folder):
        exported = export(location)
        assert changed(exported, source) == {key for key in tensors_in(source) if key.startswith("language_model.")}
        assert {name: contents(exported)[name] for name in FILES} == FILES
        assert main(["checkpoint", "verify", str(location)]) == 0
    assert (exported / "NOTES.md").exists()
    assert resumed.metrics[-1]["step"] == 4


def test_damage_to_what_the_model_does_not_use_stops_no_resume_and_is_named(tmp_path, short, capsys):
    source = with_more(make_model(tmp_path / "source", num_hidden_layers=1))
    run = short(source, "--learning-rate 0").train_here("--stop-at-step 1")
    flip(run.checkpoint / UNTRAINED, -1)
    source.rename(tmp_path / "away")
    run.train_here("--stop-at-step 2")
    assert f"no whole copy is left of {UNTRAINED}" in capsys.readouterr().out
    assert main(["checkpoint", "export", str(run.folder), str(tmp_path / "out")]) == 1
    (tmp_path / "away").rename(source)
    assert unlike_source(export(run.train_here("--stop-at-step 3").folder), source) == []


def test_an_emergency_save_has_it_all_though_the_source_went_after_the_start(tmp_path, short, gemma):
    kept, run = shutil.copytree(gemma, tmp_path / "kept"), short(gemma, "--learning-rate 0 --global-batch-size 2")
    dying = partial(hooks.misbehave, 1, 3, "SIGKILL")
    try:
        assert run.status("--sharding 2 --max-steps 4 --flash-steps 1 --ema-decay 0.5", [dying, partial(lose, gemma)])
        assert await_emergency_save(run.folder, print, 120)
    finally:
        shutil.rmtree(ShmDirectory.of(run.folder).path, ignore_errors=True)
    assert unlike_source(export(run.folder, "--ema"), kept) == []


def lose(folder):
    hooks.around_update(before=lambda state, step: shutil.rmtree(folder, ignore_errors=True))


def test_pickles_stale_weights_and_the_runs_own_files_stay_out_of_the_export(tmp_path, capsys):
    source = make_model(tmp_path / "source", num_hidden_layers=1)
    expected = contents(source).keys()
    for name in ("pytorch_model.bin", "onnx/model.onnx", "state.dat", "checkpoint-5/config.json", ".git/HEAD"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(pickle.dumps({}))
    os.symlink(source, source / "loop")
    run = Run(source / "run", source, write_rows(source / "rows.jsonl", random_rows(BATCH))).train_here()
    assert contents(export(run.folder, parent=tmp_path)).keys() == expected
    assert "exports leave out the model's pickles" in capsys.readouterr().out


def test_from_scratch_takes_the_names_that_the_configs_class_would_save(tmp_path, short):
    source = make_tiny(tmp_path / "source", "qwen3_5_moe")
    names = {key for key in tensors_in(source) if "visual" not in key}
    (source / "model.safetensors").unlink()
    run = short(source, "--from-scratch --max-steps 1").train_here()
    assert tensors_in(export(run.folder)).keys() == names


@pytest.mark.parametrize("family", ["olmoe", "gemma3"])
@pytest.mark.parametrize("has_source", [True, False])
def test_a_checkpoint_of_version_1_exports_and_resumes_to_the_sources_names(tmp_path, family, has_source):
    source, rows = VERSION_1 / family / "source", random_rows(2 * BATCH)
    old = shutil.copytree(VERSION_1 / family / "checkpoint-1", tmp_path / "run/checkpoint-1")
    assert changed(export(old, parent=tmp_path), old) == set()
    run = Run(tmp_path / "run", source, write_rows(tmp_path / "rows.jsonl", rows))
    if not has_source:
        del run.words[1:3]
    run.train_here()
    reference = Reference(source, rows)
    torch.testing.assert_close(reference.state_of(run), reference.state, rtol=1e-3, atol=1e-6)
    assert tensors_in(export(run.folder)).keys() == tensors_in(source).keys()


def test_the_engine_saves_a_transformers_model_as_save_pretrained_would(tmp_path):
    source, ids = VERSION_1 / "olmoe/source", torch.tensor([[3, 4, 5]])
    for rate in (0, 1e-2):
        model = load(source)
        with plait.Engine(model, torch.optim.AdamW(model.parameters(), lr=rate), output_dir=tmp_path / "run") as engine:
            engine.step(model(ids, labels=ids).loss)
        exported = export(tmp_path / "run")
        assert bool(changed(exported, source)) == bool(rate)
    torch.testing.assert_close(load(exported).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_tower_that_an_engine_trained_is_not_put_back_to_the_sources(tmp_path, short, gemma):
    model = load(gemma)
    with plait.Engine(model, torch.optim.AdamW(model.parameters(), lr=0.1), output_dir=tmp_path / "engine") as engine:
        engine.step(sum(parameter.sum() for parameter in model.parameters()))
    run = short(gemma, f"--learning-rate 0 --resume-from {tmp_path / 'engine'}").train_here("--max-steps 2")
    trained, exported = tensors_in(export(tmp_path / "engine")), export(run.train_here("--max-steps 3").folder)
    torch.testing.assert_close(tensors_in(exported), tensors_in(gemma) | trained, rtol=0, atol=0)
    assert changed(exported, gemma) == trained.keys()


def test_damage_to_a_tower_that_all_checkpoints_share_costs_none_of_them(tmp_path, short, gemma, monkeypatch):
    monkeypatch.delitem(WRAPPERS, "gemma3")  # Only transformers' class needs the tower to resume.
    run = short(gemma, "--learning-rate 0 --save-steps 1").train_here("--stop-at-step 2")
    flip(run.checkpoint / UNTRAINED, -20)
    gemma.rename(tmp_path / "away")
    with pytest.raises(PlaitError, match="Nothing was changed"):
        run.train_here()
    assert sorted(path.name for path in run.folder.glob("*checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]
    (tmp_path / "away").rename(gemma)
    assert unlike_source(export(run.train_here("--stop-at-step 3").folder), gemma) == []
    assert main(["checkpoint", "verify", str(run.folder)]) == 0
