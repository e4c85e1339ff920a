import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from plait.cli.main import main
from plait.data.corpus import CorpusWriter
from plait.data.tokenizing import ingest, tokenizer
from plait.errors import PlaitError
from tests.data.fixtures import TEMPLATES, documents, prepared, shown, token_rows, write_jsonl, write_model

CHAT = {"messages": [{"role": "user", "content": "why"}, {"role": "assistant", "content": "yes"}]}

PREPARE = """
import os, signal, sys, time
from pathlib import Path
from plait.data.corpus import CorpusWriter
from plait.data.prepare import prepare
from plait.config.data import DataSettings

append = CorpusWriter.append
CorpusWriter.append = lambda *args: (append(*args), {while_writing})
data = prepare(DataSettings(data=[sys.argv[2]]), Path(sys.argv[1]), 1 << 20, print)
print(data.fingerprint, len(data.train()[0].lengths), "torch" in sys.modules, "transformers" in sys.modules)
"""


def start(model, path, while_writing="None"):
    command = [sys.executable, "-c", PREPARE.format(while_writing=while_writing), model, path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_one_of_many_processes_builds_and_token_ids_need_neither_torch_nor_transformers(tmp_path, model):
    path = write_jsonl(tmp_path / "a.jsonl", token_rows([3] * 5))
    processes = [start(model, path, "time.sleep(0.5)") for _ in range(3)]
    outputs, logs = zip(*(process.communicate(timeout=120) for process in processes), strict=True)
    assert set(outputs) == {f"{prepared(model, path).fingerprint} 5 False False\n"}
    assert sum("tokenizing" in log for log in logs) == 1


def test_a_warm_cache_does_not_import_transformers(tmp_path, model):
    path = write_jsonl(tmp_path / "a.jsonl", [CHAT])
    fingerprint = prepared(model, path).fingerprint
    assert start(model, path).communicate(timeout=120) == (f"{fingerprint} 1 False False\n", "")


def test_a_killed_build_is_not_mistaken_for_a_cache(tmp_path, bare_model, cache):
    path = write_jsonl(tmp_path / "a.jsonl", token_rows([3] * 5))
    process = start(bare_model, path, "os.kill(os.getpid(), signal.SIGKILL)")
    process.communicate(timeout=120)
    assert process.returncode == -signal.SIGKILL
    assert list(cache.glob("*.partial"))
    assert prepared(bare_model, path).train()[0].lengths == (3,) * 5
    assert not list(cache.glob("*.partial"))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_builds_at_once_on_a_file_system_with_no_locks_leave_one_whole_cache(
    tmp_path, bare_model, cache, monkeypatch, code
):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    path, append, all_writing = (
        write_jsonl(tmp_path / "a.jsonl", token_rows([3] * 5)),
        CorpusWriter.append,
        threading.Barrier(3),
    )
    monkeypatch.setattr(fcntl, "flock", fail)
    monkeypatch.setattr(CorpusWriter, "append", lambda *args: (append(*args), all_writing.wait(60)))
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda _: prepared(bare_model, path, shuffle=False), range(3)))
    assert [data.train()[0].input_ids.tolist() for data in found] == [list(range(1, 16))] * 3
    assert sorted(it.name.split("-")[0] for it in cache.iterdir() if it.is_dir()) == ["sequences", "tokens"]


def test_a_cache_with_a_cut_or_missing_file_is_rebuilt(tmp_path, bare_model, cache):
    path = write_jsonl(tmp_path / "a.jsonl", [row | {"labels": [1, 2, 3]} for row in token_rows([3] * 5)])
    expected = repr(prepared(bare_model, path).train()[0])
    for file in [file for file in cache.glob("*/*") if file.stat().st_size]:
        for damage in (os.unlink, lambda file: os.truncate(file, 4)):
            damage(file)
            assert repr(prepared(bare_model, path).train()[0]) == expected


def test_a_changed_file_tokenizer_or_template_renews_the_cache(tmp_path):
    model = write_model(tmp_path / "model", "like-mistral")
    path = write_jsonl(tmp_path / "a.jsonl", [CHAT])
    assert shown(model, path) == ["<s>[INST] why[/INST]⟦ yes</s>⟧"]
    before = path.stat()
    path.write_text(path.read_text().replace("yes", "nay"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shown(model, path) == ["<s>[INST] why[/INST]⟦ nay</s>⟧"]
    (model / "chat_template.jinja").write_text(TEMPLATES["like-mistral"].replace("[INST] ", "[INST]"))
    assert shown(model, path) == ["<s>[INST]why[/INST]⟦ nay</s>⟧"]
    old = documents(model, path)
    shutil.copy(write_model(tmp_path / "other", style="pieces") / "tokenizer.json", model)
    assert documents(model, path) != old
    assert shown(model, path) == ["<s>[INST]why[/INST]⟦ nay</s>⟧"]


def test_copies_of_the_tokenizer_and_the_file_hit_the_cache_and_repeat_its_notices(tmp_path, model, monkeypatch):
    path, cold, warm = write_jsonl(tmp_path / "a.jsonl", [{"text": "1 2 3 4 5"}, {"text": ""}]), [], []
    first = prepared(model, path, seq_len=4, notices=cold)
    checkpoint = shutil.copytree(model, tmp_path / "checkpoint-1")
    (checkpoint / "config.json").write_text('{"model_type": "llama", "dtype": "float32"}')
    monkeypatch.delattr(tokenizer, "load_tokenizer")
    assert (
        prepared(checkpoint, path.rename(tmp_path / "b.jsonl"), seq_len=4, notices=warm).fingerprint
        == first.fingerprint
    )
    assert len(cold) == 2
    assert warm == [notice.replace("a.jsonl", "b.jsonl") for notice in cold]


def test_many_batches_keep_the_rows_order(tmp_path, model, monkeypatch):
    monkeypatch.setattr(ingest, "_BATCH_CHARACTERS_PER_CORE", 20)
    rows = [{"text": f"{n}"} if n % 3 else {"prompt": "why ", "completion": f"{n}"} for n in range(200)]
    expected = [f"⟦<s>{n}</s>⟧" if n % 3 else f"<s>why ⟦{n}</s>⟧" for n in range(200)]
    assert shown(model, write_jsonl(tmp_path / "a.jsonl", rows)) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 100]}, "a.jsonl, line 2: token id 100 is outside the model's vocabulary of 100"),
        ({"input_ids": [-100, 1]}, "a.jsonl, line 2: token id -100 is outside"),
        ({"input_ids": [1, 2**32 + 1]}, "a.jsonl, line 2: token id 4294967297 is outside"),
        ({"input_ids": [1, 2], "labels": [-100, -1]}, "a.jsonl, line 2: label -1 is outside"),
        ({"input_ids": [1, 2], "labels": [1, -100]}, "a.jsonl has no token to train on"),
        ({"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}, "no token to train on within --seq-len 2"),
        ({"text": "why"}, "a.jsonl, line 2: this row needs a tokenizer"),
    ],
)
def test_data_that_the_model_cannot_train_on_is_refused(tmp_path, bare_model, row, cause):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [99]}, row])
    with pytest.raises(PlaitError, match=cause):
        prepared(bare_model, path, vocab_size=100, seq_len=2, shuffle=False, packing=False)


@pytest.mark.parametrize("content", [None, "{"])
def test_a_missing_or_broken_vocabulary_is_named(tmp_path, content):
    model = write_model(tmp_path / "model")
    (model / "tokenizer_config.json").write_text("{}")
    (model / "tokenizer.json").write_text(content) if content else (model / "tokenizer.json").unlink()
    with pytest.raises(PlaitError, match=r"tokenizer\.json"):
        prepared(model, write_jsonl(tmp_path / "a.jsonl", [{"text": "why"}]))


def test_a_file_that_grows_while_it_is_read_is_refused(tmp_path, bare_model, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", token_rows([3]))
    monkeypatch.setattr(CorpusWriter, "append", lambda *_: write_jsonl(path, token_rows([3, 3])))
    with pytest.raises(PlaitError, match="changed while it was read"):
        prepared(bare_model, path)


def test_a_full_disk_is_named_and_the_room_given_back(tmp_path, bare_model, cache, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(CorpusWriter, "append", fail)
    with pytest.raises(PlaitError, match=r"No space left on device.*PLAIT_CACHE"):
        prepared(bare_model, write_jsonl(tmp_path / "a.jsonl", token_rows([3])))
    assert not list(cache.glob("*/*"))


def test_the_command_prints_whole_documents_in_order(tmp_path, bare_model, capsys):
    rows = [{"input_ids": [4, 5, 6], "labels": [-100, -100, -100]}, {"input_ids": [1, 2], "labels": [1, 2]}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert main(["data", "--model", str(bare_model), "--data", str(path), "--seq-len", "2", "--jsonl"]) == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == rows


def test_the_command_shows_counts_and_trained_tokens_for_a_training_config(tmp_path, model, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "\x1b[2J[xyz]", "completion": "12"}])
    config = tmp_path / "run.yaml"
    config.write_text(f"model: {model}\ndata: {path}\neval_data: {path}\nlearning_rate: 0.001\nseq_len: 26\n")
    assert main(["data", str(config)]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "tokens 13 trained tokens 3 (23.1%) sequences 1 of up to 26 tokens, 50.0% unfilled" in output
    assert "<s>\\x1b[2J[xyz]⟦12</s>⟧" in output
    assert "Evaluation data" in output
