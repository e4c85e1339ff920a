"""Models from the Hub: revisions, the commit that a run keeps to, and a cache that holds only some of the files."""

import json

import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from plait.errors import PlaitError
from plait.hub.download import find_config, find_model
from tests.data.fixtures import TEMPLATES, VOCAB_SIZE, write_jsonl, write_model
from tests.train.runs import Run, assert_bit_equal, make_model

NAME = "owner/model"
CHATS = [
    {"messages": [{"role": "user", "content": f"why {n}"}, {"role": "assistant", "content": "no"}]} for n in range(9)
]
# from_pretrained reads none of these. Exports carry on the first list, and not the second.
OTHERS = ["README.md", ".gitattributes", "tokenizer.model", "draft/model.safetensors"]
UNWANTED = ["pytorch_model.bin", "original/consolidated.pth", "checkpoint-500/model.safetensors"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = make_model(write_model(tmp_path_factory.mktemp("hub") / "m"), num_hidden_layers=1, vocab_size=VOCAB_SIZE)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def new_run(tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", CHATS)
    return lambda folder: Run(tmp_path / folder, NAME, data, "--max-steps 2")


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def cache_only(names):
    snapshot_download(NAME, allow_patterns="config.json")  # This also caches the list of all the files.
    for name in names:
        hf_hub_download(NAME, name)


def with_other_padding(files):
    return {"config.json": json.dumps(json.loads(files["config.json"]) | {"pad_token_id": 3}).encode()}


def test_all_is_fetched_that_an_export_carries_on(hub, files):
    hub.push(NAME, files | dict.fromkeys(OTHERS + UNWANTED, b"other"))
    assert names_in(find_model(NAME, weights=False)) == {n for n in [*files, *OTHERS] if ".safetensors" not in n}
    assert names_in(find_model(NAME, weights=True)) == {*files, *OTHERS}


def test_a_revision_is_a_tag_or_a_commit(hub, files):
    first, second = hub.push(NAME, files, tag="refs/pr/1"), hub.push(NAME, with_other_padding(files))
    for suffix, commit in {
        "": second,
        "#main": second,
        "#refs/pr/1": first,
        f"#{first}": first,
        f"@{first}": first,
    }.items():
        commits = {}
        assert (
            find_model(NAME + suffix, weights=True, commits=commits).name == find_config(NAME + suffix).name == commit
        )
        assert commits == {NAME + suffix: commit}
    with pytest.raises(PlaitError, match="Check the revision v9"):
        find_model(f"{NAME}#v9", weights=True)


def test_what_from_pretrained_cached_trains_offline(hub, files, go_offline, new_run, capsys):
    hub.push(NAME, files | dict.fromkeys(OTHERS, b"other"))
    cache_only(files)
    go_offline()
    assert len(new_run("run").train_here().metrics) == 2
    assert f"exports will lack its other files: {', '.join(OTHERS)}" in capsys.readouterr().out


@pytest.mark.parametrize("absent", ["model.safetensors", "chat_template.jinja"])
def test_a_needed_file_that_the_cache_lacks_is_named(hub, files, go_offline, absent):
    hub.push(NAME, files)
    cache_only(set(files) - {absent})
    go_offline()
    with pytest.raises(PlaitError, match=f"the cache lacks {absent}"):
        find_model(NAME, weights=True)


def test_a_resume_keeps_to_its_commit_whatever_upstream_does(hub, files, new_run, go_offline):
    first = hub.push(NAME, files)
    unbroken = new_run("unbroken").train_here()
    online, offline = (new_run(name).train_here("--stop-at-step 1") for name in ("online", "offline"))
    second = hub.push(NAME, with_other_padding(files) | {"chat_template.jinja": TEMPLATES["like-mistral"].encode()})
    assert_bit_equal(online.train_here(), unbroken)
    later = new_run("later").train_here()
    go_offline()
    assert_bit_equal(offline.train_here(), unbroken)
    assert (online.checkpoint / "chat_template.jinja").read_bytes() == files["chat_template.jinja"]
    for run, commit in ((online, first), (offline, first), (later, second)):
        assert json.loads((run.folder / "run.json").read_text())["model"]["commits"] == {NAME: commit}
        assert commit in (run.checkpoint / "manifest.json").read_text()


def test_a_run_that_recorded_no_commit_resumes_with_its_own_files(hub, files, new_run, monkeypatch, capsys):
    hub.push(NAME, files)
    unbroken = new_run("unbroken").train_here()
    with monkeypatch.context() as patch:
        patch.setattr("plait.train.preflight.find_model", lambda name, weights, **_: find_model(name, weights=weights))
        run = new_run("run").train_here("--stop-at-step 1")
    hub.push(NAME, with_other_padding(files) | {"chat_template.jinja": TEMPLATES["like-mistral"].encode()})
    assert_bit_equal(run.train_here(), unbroken)
    assert "has changed on the Hub" in capsys.readouterr().out
