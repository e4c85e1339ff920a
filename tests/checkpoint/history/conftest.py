import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from plait.snapshot.shm_directory import ShmDirectory
from tests.train.runs import Run, make_model, random_rows, write_rows


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    rows = [row | {"labels": row["input_ids"]} for row in random_rows(24, longest=8)]
    return make_model(folder / "model", num_hidden_layers=1), write_rows(folder / "rows.jsonl", rows)


@pytest.fixture
def run_in(tmp_path, inputs):
    return lambda name, flags="": Run(tmp_path / name, *inputs, f"--global-batch-size 1 --max-steps 40 {flags}")


@pytest.fixture(autouse=True)
def _no_syncs_and_no_ram_left(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # No power is cut here.
    yield
    for shm in ShmDirectory.all():
        for origin in list(shm.path.glob("rank-*/origin.json"))[:1]:
            with suppress(FileNotFoundError):
                if Path(json.loads(origin.read_bytes()).get("folder", "/")).is_relative_to(tmp_path.resolve()):
                    assert shm.wait_until_idle(60), "a saver is still there"
                    shutil.rmtree(shm.path, ignore_errors=True)
