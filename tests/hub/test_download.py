"""Finding a model's files. The Hub is a stand-in that copies them from a folder."""

import json

import huggingface_hub.utils
import pytest

from plait.errors import PlaitError
from plait.hub.download import find_config, find_model

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
FILES = {
    "whole": {"model.safetensors": ""},
    "sharded": dict.fromkeys(SHARDS, "")
    | {"model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))})},
}


@pytest.fixture(params=FILES)
def snapshot(request, tmp_path, monkeypatch):
    files = FILES[request.param] | {"config.json": "{}", "tokenizer.json": "", "pytorch_model.bin": ""}
    folder = tmp_path / "snapshot"
    folder.mkdir()

    def download(name, revision, tqdm_class, **patterns):
        wanted = list(huggingface_hub.utils.filter_repo_objects(files, **patterns))
        with (tqdm_class or huggingface_hub.utils.tqdm)(wanted, desc="Fetching", disable=False) as bar:
            for file in bar:
                (folder / file).write_text(files[file])
        return str(folder)

    huggingface_hub.utils.enable_progress_bars()  # Other tests turn them off for the whole process.
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return folder


def test_progress_shows_only_while_weights_are_missing(snapshot, capsys):
    def shows_progress(weights):
        assert find_model("owner/model", weights=weights) == snapshot
        return "Fetching" in capsys.readouterr().err

    assert not shows_progress(weights=False)
    assert not list(snapshot.glob("model*"))
    assert [shows_progress(weights=True) for _ in range(2)] == [True, False]
    (lost := max(snapshot.glob("*.safetensors"))).unlink()
    assert shows_progress(weights=True)
    assert lost.exists()


def test_planning_fetches_the_config_alone(snapshot):
    assert [path.name for path in find_config("owner/model").iterdir()] == ["config.json"]


@pytest.mark.parametrize("name", ["./missing", "~no-such-user/model", "./" + "a" * 300], ids=["plain", "user", "long"])
def test_a_path_that_leads_nowhere_gets_one_message(name):
    with pytest.raises(PlaitError, match="no such folder"):
        find_config(name)
