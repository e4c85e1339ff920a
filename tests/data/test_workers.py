import datetime
import os
import signal

import psutil
import pyarrow.parquet
import pytest

from plait.data.corpus import CorpusWriter
from plait.data.tokenizing import ingest
from plait.data.tokenizing.convert import Converter
from plait.errors import PlaitError
from tests.data.fixtures import documents, prepared, token_rows, write_jsonl


def use_workers(monkeypatch):
    for name, value in {"_BYTES_PER_WORKER": 1, "_FEWEST_WORKERS": 2, "_BATCH_CHARACTERS_PER_CORE": 200}.items():
        monkeypatch.setattr(ingest, name, value)
    monkeypatch.setattr(ingest, "usable_cores", lambda: 2)


def workers():
    children = [it for it in psutil.Process().children() if it.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if "plait.data.tokenizing.workers" in child.cmdline()]


def chat(number, **more):
    return {"messages": [{"role": "user", "content": "why"} | more, {"role": "assistant", "content": f"é {number}"}]}


def test_workers_give_the_tokens_and_notices_of_one_process(tmp_path, model, monkeypatch):
    rows = [row for n in range(40) for row in (chat(n), {"text": f"{n}" * (n % 7)}, {"input_ids": [n, n]})]
    dated = tmp_path / "dated.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([chat(0, sent=datetime.date(2020, 1, 2))]), dated)
    paths, alone, shared, here = [write_jsonl(tmp_path / "a.jsonl", rows), dated], [], [], []
    expected = documents(model, *paths, notices=alone)
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "another"))
    use_workers(monkeypatch)
    convert = Converter.__call__
    monkeypatch.setattr(Converter, "__call__", lambda self, rows: here.append(rows) or convert(self, rows))
    assert documents(model, *paths, notices=shared) == expected
    assert shared == alone
    assert alone == [
        f"empty rows, which train nothing: 6 (first: {paths[0]}, line 2)",
        f"rows whose messages' key 'sent' the chat template leaves out: 1 (first: {dated}, row 1)",
    ]
    assert len(here) == 1  # The batch with the date.
    assert not workers()


@pytest.mark.parametrize("with_workers", [False, True])
def test_the_first_of_several_faults_is_told(tmp_path, bare_model, monkeypatch, with_workers):
    if with_workers:
        use_workers(monkeypatch)
    rows = [*token_rows([1] * 50), {"input_ids": [100]}, {"text": 7}]
    (tmp_path / "b.csv").write_text("no header\n")
    with pytest.raises(PlaitError, match=r"a\.jsonl, line 51: token id 100 is outside"):
        prepared(bare_model, write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "b.csv", vocab_size=100)
    assert not workers()


def test_a_killed_worker_is_reported_and_leaves_no_cache(tmp_path, bare_model, cache, monkeypatch):
    use_workers(monkeypatch)
    monkeypatch.setattr(CorpusWriter, "append", lambda *_: [os.kill(it.pid, signal.SIGKILL) for it in workers()])
    with pytest.raises(PlaitError, match="has died"):
        prepared(bare_model, write_jsonl(tmp_path / "a.jsonl", token_rows([3] * 200)))
    assert not list(cache.glob("*/*"))


def test_a_small_file_starts_no_process_however_many_cores_there_are(tmp_path, bare_model, monkeypatch):
    monkeypatch.setattr(ingest, "usable_cores", lambda: 128)
    monkeypatch.delattr(ingest, "in_workers")
    assert len(documents(bare_model, write_jsonl(tmp_path / "a.jsonl", token_rows([3] * 1000)))) == 1000
