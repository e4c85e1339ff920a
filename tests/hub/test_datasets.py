"""Data sets from the Hub, through a stand-in for `datasets` and, where it is installed, through the real one."""

import json
import os
import sys
from types import SimpleNamespace

import pyarrow as pa
import pytest
from huggingface_hub import HfApi, constants, hf_hub_download

from plait.data.readers.sources import find_files
from plait.errors import PlaitError
from tests.train.runs import Run, assert_bit_equal, make_model

NAME = "owner/rows"


def stand_in(cache):
    """Like `datasets`, it keeps a folder for each commit, and offline gives the newest, whichever was asked for."""

    def load_dataset(name, config, split, revision, keep_in_memory):
        if constants.HF_HUB_OFFLINE:
            file = max(cache.glob(f"*/rows-{split}.arrow"), key=os.path.getmtime)
        else:
            commit = HfApi().dataset_info(name, revision=revision).sha
            with open(hf_hub_download(name, f"{split}.jsonl", repo_type="dataset", revision=commit)) as lines:
                table = pa.Table.from_pylist(list(map(json.loads, lines)))
            (file := cache / commit / f"rows-{split}.arrow").parent.mkdir(parents=True, exist_ok=True)
            with pa.ipc.new_stream(str(file), table.schema) as writer:
                writer.write(table)
        return SimpleNamespace(cache_files=[{"filename": str(file)}], info=SimpleNamespace(builder_name="json"))

    return SimpleNamespace(load_dataset=load_dataset)


@pytest.fixture(params=["stand-in", "real"])
def push(request, hub, tmp_path, monkeypatch):
    """Publishes rows that hold only the given id, and returns their commit."""
    if request.param == "stand-in":
        monkeypatch.setitem(sys.modules, "datasets", stand_in(tmp_path / "datasets"))
    else:
        settings = {"HF_ENDPOINT": hub.url, "HF_DATASETS_CACHE": tmp_path / "datasets"}
        settings["HUB_DATASETS_URL"] = hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}"
        settings |= {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}  # Both ask other hosts.
        for name, value in settings.items():
            monkeypatch.setattr(pytest.importorskip("datasets").config, name, value)

    def push(token, **options):
        rows = (json.dumps({"input_ids": [token] * 5}) + "\n").encode() * 12
        return hub.push(f"datasets/{NAME}", {"README.md": b"Rows", "train.jsonl": rows}, **options)

    return push


def token_of(entry, commits=None):
    (file,) = find_files(entry, print, commits)
    return pa.ipc.open_stream(file.read_bytes()).read_all()["input_ids"][0][0].as_py()


def test_a_revision_is_a_tag_or_a_commit(push):
    first, _ = push(1, tag="v1.0"), push(2)
    assert [token_of(NAME + suffix) for suffix in ("", "#v1.0", f":train#{first}", "#main")] == [2, 1, 1, 2]
    with pytest.raises(PlaitError, match="the Hub did not supply it"):
        token_of(f"{NAME}#v9")


def test_offline_a_commit_comes_from_the_cache_or_not_at_all(push, go_offline):
    uncached, commits = push(1), {}
    push(2)
    assert token_of(NAME, commits) == 2
    push(3)
    assert token_of(NAME) == 3
    go_offline()
    assert token_of(NAME, commits) == 2
    with pytest.raises(PlaitError, match=f"{uncached} is not in the cache"):
        token_of(f"{NAME}#{uncached}")


def test_a_resume_keeps_to_its_commit(push, tmp_path):
    model, first = make_model(tmp_path / "model", num_hidden_layers=1), push(1)
    unbroken = Run(tmp_path / "unbroken", model, NAME, "--max-steps 2").train_here()
    run = Run(tmp_path / "run", model, NAME, "--max-steps 2").train_here("--stop-at-step 1")
    push(2)
    assert_bit_equal(run.train_here(), unbroken)
    assert json.loads((run.folder / "run.json").read_text())["model"]["commits"] == {f"datasets/{NAME}": first}
