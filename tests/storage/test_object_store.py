"""Checkpoints on S3, against a real server that also goes away."""

import shutil
import time
from types import SimpleNamespace

import pytest

from plait.checkpoint.saving import save as saving
from plait.cli.main import main
from plait.config.checkpoint import SaveSettings
from plait.errors import PlaitError, StoreError
from plait.layout.degrees import Layout
from plait.storage import object_store
from plait.storage.opening import open_store
from tests.checkpoint.states import MODEL_FILES, contents, names, preview, resume, resumed_step, save
from tests.layout.plans import make_plan
from tests.train.runs import Run, make_model, random_rows, write_rows

OPTIMIZER = "optimizer-00001-of-00001.safetensors"


def test_the_manifest_goes_last_and_retention_and_the_tools_work(s3, url, tmp_path):
    assert resumed_step(tmp_path, checkpoint_dir=url) is None
    save(url, 1)
    assert [line for line in s3.requests if not line.startswith("DELETE")][-1].endswith("checkpoint-1/manifest.json")
    store = open_store(url)
    store.put("checkpoint-1-notes/mine.txt", b"mine")
    save(url, 10, save_total_limit=1)
    assert store.files("checkpoint-1") == {}
    assert store.files("checkpoint-1-notes") == {"mine.txt": 4}
    assert (
        resumed_step(tmp_path, checkpoint_dir=url)
        == resumed_step(tmp_path / "new", resume_from=f"{url}/checkpoint-10")
        == 10
    )
    assert contents(preview(SaveSettings(checkpoint_dir=url), tmp_path).copy_description()).keys() == MODEL_FILES.keys()
    assert main(["checkpoint", "verify", url]) == main(["checkpoint", "export", url, str(tmp_path / "model")]) == 0
    assert "model.safetensors" in names(tmp_path / "model")


def test_a_damaged_object_is_set_aside(url, tmp_path):
    for step in (1, 2):
        save(url, step)
    store = open_store(url)
    store.put(f"checkpoint-2/{OPTIMIZER}", store.get(f"checkpoint-1/{OPTIMIZER}", 1 << 20))
    before = store.files("checkpoint-2")
    trainer_state, _, (message,) = resume(tmp_path, checkpoint_dir=url)
    assert trainer_state.step == 1
    assert f"{url}/checkpoint-2/{OPTIMIZER} fails its checksum" in message
    assert (store.files("checkpoint-2"), store.files("damaged-checkpoint-2")) == ({}, before)


def test_a_server_that_goes_away_mid_upload_is_waited_for(s3, url, tmp_path, monkeypatch):
    plan = make_plan(Layout(), hidden=256, vocab=3500, layers=0)
    monkeypatch.setattr(object_store, "_PART_BYTES", 5 << 20)
    comes_back = SimpleNamespace(sleep=lambda _: setattr(s3, "budget", None), monotonic=time.monotonic, time=time.time)
    monkeypatch.setattr(saving, "time", comes_back)
    s3.budget = 8 << 20
    retried, saved = save(url, 1, plan)
    assert "trying again" in retried
    assert saved.startswith("saved")
    assert any("partNumber=" in line for line in s3.requests)
    assert resumed_step(tmp_path, plan, checkpoint_dir=url) == 1


def test_a_server_that_stays_away_loses_nothing_and_never_looks_empty(s3, url, tmp_path, monkeypatch):
    monkeypatch.setattr(object_store.ObjectStore, "retry_waits", (0.0,))
    save(url, 1)
    s3.budget = 100_000
    with pytest.raises(StoreError, match=r"could not save step 2.*Earlier checkpoints stand"):
        save(url, 2, save_total_limit=1)
    with pytest.raises(StoreError, match="Check the URL"):
        resume(tmp_path, checkpoint_dir=url)
    s3.budget = None
    store = open_store(url)
    assert store.files("checkpoint-2")
    trainer_state, _, messages = resume(tmp_path, checkpoint_dir=url)
    assert (trainer_state.step, messages) == (1, [])
    save(url, 3)
    assert store.files("checkpoint-2") == store.files("damaged-checkpoint-2") == {}


def test_a_wrong_bucket_or_secret_stops_the_run_before_it_trains(url, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")  # SeaweedFS minds only this, and moto only the bucket.
    with pytest.raises(PlaitError, match="cannot use s3://no-such-bucket/run"):
        resume(tmp_path, checkpoint_dir="s3://no-such-bucket/run")


def test_a_run_resumes_from_s3_on_a_machine_that_has_nothing(url, tmp_path, capfd):
    model, data = make_model(tmp_path / "model", num_hidden_layers=2), write_rows(tmp_path / "d.jsonl", random_rows(24))
    flags = "--max-steps 4 --sharding 2"
    unbroken = Run(tmp_path / "unbroken", model, data, flags).train()
    flags += f" --checkpoint-dir {url} --save-steps 1 --save-total-limit 1"
    shutil.rmtree(Run(tmp_path / "run", model, data, flags).train("--stop-at-step 2").folder)
    Run(tmp_path / "run", model, data, flags).train()
    assert "resumed from step 2" in capfd.readouterr().out
    assert [folder for folder in open_store(url).folders() if open_store(url).files(folder)] == ["checkpoint-4"]
    assert main(["checkpoint", "diff", str(unbroken.checkpoint), url]) == 0
