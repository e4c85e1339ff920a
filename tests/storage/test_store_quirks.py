"""Object stores that take only equal parts, archive old objects, or accept and never answer."""

import itertools
import os
import shutil
import signal
import sys
import threading
import time
from types import SimpleNamespace

import boto3
import pytest

from plait.checkpoint.catalog import UNFINISHED
from plait.checkpoint.history.locations import OWNER_FILE
from plait.checkpoint.saving import save as saving
from plait.config.checkpoint import SaveSettings
from plait.errors import PlaitError
from plait.host.waiting import asked_to_stop
from plait.storage import object_store
from plait.storage.opening import open_store
from tests.checkpoint.states import preview, resume, save
from tests.storage.s3 import BUCKET
from tests.train.runs import Run, make_model, random_rows, write_rows

needs_moto = pytest.mark.skipif(bool(shutil.which("weed")), reason="SeaweedFS has no storage classes")


@pytest.fixture
def archive(url):
    """Moves a folder's objects to Glacier, as a bucket's lifecycle rule does. By default that spares small ones."""
    client = boto3.client("s3")

    def archive(folder, spared=()):
        for file in set(open_store(url).files(folder)) - set(spared):
            key = f"{url}/{folder}/{file}".removeprefix(f"s3://{BUCKET}/")
            client.copy_object(Bucket=BUCKET, Key=key, CopySource=f"{BUCKET}/{key}", StorageClass="GLACIER")

    return archive


@pytest.fixture
def run(url, tmp_path):
    model, data = make_model(tmp_path / "model", num_hidden_layers=1), write_rows(tmp_path / "d.jsonl", random_rows(24))
    return Run(tmp_path / "run", model, data, f"--max-steps 3 --checkpoint-dir {url}")


def test_all_parts_of_an_upload_but_the_last_are_equal(url, monkeypatch):
    import s3fs

    part, sizes, call = 5 << 20, [], s3fs.S3File._call_s3

    def record(file, method, *arguments, **options):
        sizes.extend([len(options["Body"])] if method == "upload_part" else [])
        return call(file, method, *arguments, **options)

    monkeypatch.setattr(object_store, "_PART_BYTES", part)
    monkeypatch.setattr(s3fs.S3File, "_call_s3", record)
    data, store = os.urandom(3 * part + 7), open_store(url)
    cuts = [0, 100, part - 1, 2 * part + 999, 3 * part, len(data)]
    with store.writing("file") as sink:
        for start, stop in itertools.pairwise(cuts):
            sink.write(memoryview(data)[start:stop])
    assert sizes == [part, part, part, 7]
    assert store.get("file", len(data)) == data


@needs_moto
def test_archived_checkpoints_stand_in_the_way_of_nothing_newer(url, archive, tmp_path):
    store = open_store(url)
    save(url, 1)
    store.put("checkpoint-1/notes.txt", b"mine")  # So retention leaves its list of files there.
    save(url, 2, save_total_limit=1)
    save(url, 3)
    assert UNFINISHED in store.files("checkpoint-1")
    for folder in ("checkpoint-1", "checkpoint-2"):
        archive(folder)
    archived = store.files("checkpoint-1"), store.files("checkpoint-2")
    assert preview(SaveSettings(checkpoint_dir=url), tmp_path).step == 3
    trainer_state, _, messages = resume(tmp_path, checkpoint_dir=url)
    assert (trainer_state.step, messages) == (3, [])
    (message,) = save(url, 4, save_total_limit=1)
    assert message.startswith("saved")
    assert store.files("checkpoint-3") == {}
    assert (store.files("checkpoint-1"), store.files("checkpoint-2")) == archived


@needs_moto
@pytest.mark.parametrize("spared", [[], ["manifest.json"]], ids=["all", "all-but-the-manifest"])
def test_an_archived_newest_checkpoint_is_named_and_not_taken_for_damage(url, archive, tmp_path, spared):
    for step in (1, 2):
        save(url, step)
    archive("checkpoint-2", spared)
    before = open_store(url).files("")
    with pytest.raises(PlaitError, match=rf"{url}/checkpoint-2/\S+ is archived.*restored"):
        resume(tmp_path, checkpoint_dir=url)
    assert {name: size for name, size in open_store(url).files("").items() if name != OWNER_FILE} == before


def test_a_silent_store_is_named_at_start_up_and_given_up_on(s3, url, run, capfd):
    s3.silent.set()
    assert run.status("--save-timeout 4") == 1
    waiting, failure = capfd.readouterr().err.splitlines()
    assert waiting.startswith(f"waiting for an answer about {url}")
    assert f"{url}: no answer in 4 s (see --save-timeout)" in failure


def test_a_blocking_save_is_not_tried_again_past_its_timeout(s3, url, monkeypatch):
    monkeypatch.setattr(
        saving, "time", SimpleNamespace(sleep=lambda _: pytest.fail("a retry"), monotonic=time.monotonic)
    )
    s3.silent.set()
    with pytest.raises(PlaitError, match=r"could not save step 1.*no answer in 1 s"):
        save(open_store(url, 1), 1, save_timeout=1)


def test_a_request_in_flight_is_given_up_on_once_the_job_is_asked_to_stop(s3, url, monkeypatch):
    monkeypatch.setattr(object_store, "_TIMEOUT_WHEN_STOPPING", 0.5)
    monkeypatch.setattr(object_store, "asked_to_stop", s3.silent)
    s3.silent_from = b"GET /"
    with pytest.raises(TimeoutError, match="the job was asked to stop"):
        open_store(url).folders()


def test_a_store_that_falls_silent_holds_up_neither_training_nor_sigterm_in_silence(s3, url, run, capfd):
    s3.silent_from = b"PUT /" + f"{url}/checkpoint-1/".removeprefix("s3://").encode()
    stopper = threading.Thread(target=lambda: s3.silent.wait(200) and os.kill(os.getpid(), signal.SIGTERM), daemon=True)
    stopper.start()
    assert run.status("--save-steps 1 --save-timeout 10") == 1
    out, err = capfd.readouterr()
    assert "SIGTERM: waiting for the ranks to save and exit" in err
    assert f"waiting for an answer about {url}/checkpoint-1/" in out
    assert "waiting for the last checkpoint to be written" in out
    assert "--save-timeout" in err.splitlines()[-1]
    s3.silent_from = None
    s3.silent.clear()
    assert [record["step"] for record in run.train().metrics] == [1, 2, 3]


def test_a_missing_client_is_named_by_its_own_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(PlaitError, match="run `pip install gcsfs`"):
        open_store("gs://bucket/run")


@pytest.mark.parametrize("flags", ["", "--save-steps 1"], ids=["blocking", "in the background"])
def test_on_sigterm_a_silent_store_is_given_up_and_the_runs_folder_takes_the_step(s3, url, run, flags, monkeypatch):
    monkeypatch.setattr(object_store, "_TIMEOUT_WHEN_STOPPING", 0.5)
    s3.silent_from = b"PUT /" + f"{url}/checkpoint-".removeprefix("s3://").encode()
    threading.Thread(target=lambda: s3.silent.wait(200) and os.kill(os.getpid(), signal.SIGTERM), daemon=True).start()
    try:
        last = run.train_here(flags).metrics[-1]["step"]
    finally:
        asked_to_stop.clear()
    assert (run.folder / f"checkpoint-{last}").exists()
    s3.silent_from = None
    s3.silent.clear()
    assert [record["step"] for record in run.train_here("--max-steps 4").metrics] == [1, 2, 3, 4]
