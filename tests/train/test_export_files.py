"""Which of the files in a model's folder go into its exports, and which of its tensors."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from plait.errors import PlaitError
from tests.checkpoint.states import contents
from tests.model.hf.architectures import make_tiny, sample_rows
from tests.train.exports import add_tensors, export, tensors_in, unlike_source
from tests.train.runs import Run, make_model, write_rows

FLAGS = "--global-batch-size 1 --bucket-size 1000000 --learning-rate 0 --max-steps 1"


@pytest.fixture
def source(tmp_path):
    return with_files(make_model(tmp_path / "source", num_hidden_layers=1), "README.md", "manifest.json")


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", sample_rows())


def with_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def shard(source, *parts, unlisted=()):
    """Under names that no pattern foresees."""
    places = {key: f"part-{number}.safetensors" for number, part in enumerate(parts) for key in part}
    for number, part in enumerate(parts):
        save_file(part, source / f"part-{number}.safetensors")
    index = {"weight_map": {key: file for key, file in places.items() if key not in unlisted}}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    (source / "model.safetensors").unlink()


@pytest.mark.parametrize("flags", ["", "--from-scratch"])
def test_old_weights_stay_out_whatever_their_names(tmp_path, source, data, flags):
    make_model(source / "draft", num_hidden_layers=1, hidden_size=12)
    save_file({"mtp.fc.weight": torch.ones(2)}, source / "mtp.safetensors")
    expected, weights = contents(source).keys(), load_file(source / "model.safetensors")
    first = Run(tmp_path / "first", source, data, FLAGS).train_here()
    export(first.folder, parent=source)
    shutil.copytree(first.checkpoint, source / "best")
    shutil.copy(next(first.checkpoint.glob("optimizer-*")), source)
    save_file(weights, source / "backup.safetensors")  # vLLM would load it too, since the export has no index.
    shard(source, weights)
    run = Run(tmp_path / "run", source, data, f"{FLAGS} {flags}").train_here()
    assert contents(export(run.folder)).keys() == expected


def test_a_working_folder_keeps_its_data_keys_and_runs_to_itself(tmp_path, source, data, capsys):
    original = with_files(tmp_path / "original", "config.json", "assets/logo.png")
    expected = {*contents(with_files(source, "tokens.txt")), "assets/logo.png"}
    with_files(source, "hf_token.txt", "keys/id_rsa", "aws_credentials.json", "wandb/debug.log", "env/pyvenv.cfg")
    with_files(source, "odd\\name/file", "abandoned-checkpoint-2/notes.txt")
    (source / "assets").symlink_to(original / "assets")
    (source / "corpora").symlink_to(with_files(tmp_path / "elsewhere", "large.txt"))
    (source / "up").symlink_to(tmp_path)
    (source / "NOTICE").symlink_to(source / "keys/id_rsa")
    shutil.copy(data, source / "private-1.jsonl")
    Run(source, source, source / "private-*.jsonl", FLAGS).train_here()
    assert contents(export(source)).keys() == expected
    assert "hf_token.txt" in capsys.readouterr().out


def test_a_resume_keeps_the_runs_own_files_though_the_source_has_changed(tmp_path, source, data):
    kept = shutil.copytree(add_tensors(source, {"mtp.fc.weight": torch.zeros(2, 2)}), tmp_path / "kept")
    run = Run(tmp_path / "run", source, data, FLAGS).train_here()
    (source / "README.md").unlink()
    add_tensors(with_files(source, "nohup.out"), {"mtp.fc.weight": torch.tensor([[0.0, 0.0], [1.0, 1.0]])})
    assert unlike_source(export(run.train_here("--max-steps 2").folder), kept) == []
    (source / "model.safetensors").unlink()
    assert unlike_source(export(run.train_here("--max-steps 3").folder), kept) == []


def test_files_pass_through_the_checkpoint_of_a_run_from_scratch(tmp_path, source, data):
    (source / "large.png").write_bytes(bytes(2 << 20))
    pretrained = Run(tmp_path / "first", source, data, f"{FLAGS} --from-scratch").train_here()
    tuned = Run(tmp_path / "second", pretrained.checkpoint, data, FLAGS).train_here()
    assert unlike_source(export(tuned.folder), export(pretrained.folder)) == []
    assert contents(export(tuned.folder)).keys() == contents(source).keys()


def test_a_run_from_scratch_says_that_it_has_no_tower(tmp_path, data, capsys):
    Run(tmp_path / "run", make_tiny(tmp_path / "source", "qwen3_5"), data, f"{FLAGS} --from-scratch").train_here()
    assert "has no vision tower, so checkpoints and exports lack that" in capsys.readouterr().out


def test_a_tensor_that_a_shard_holds_and_the_index_omits_is_kept(tmp_path, source, data):
    weights = load_file(source / "model.safetensors") | {"mtp.fc.weight": torch.ones(2)}
    shard(source, weights, unlisted=["mtp.fc.weight"])
    run = Run(tmp_path / "run", source, data, FLAGS).train_here()
    torch.testing.assert_close(tensors_in(export(run.folder)), weights, rtol=0, atol=0)


def test_a_head_that_differs_from_its_tied_embedding_in_one_late_row_is_refused(tmp_path, source, data):
    weights = load_file(source / "model.safetensors")
    head = weights["model.embed_tokens.weight"].clone()
    head[-1] += 1
    shard(source, weights, {"lm_head.weight": head})
    with pytest.raises(PlaitError, match="two different matrices"):
        Run(tmp_path / "run", source, data, FLAGS).train_here()
