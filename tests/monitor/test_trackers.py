import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from plait.errors import PlaitError
from plait.monitor.trackers import Trackers, check_installed
from tests.monitor.records import step_record


def crash_and_resume(name, folder):
    """Steps 1 to 3, then 3 and 4 again from the state of step 2."""
    for resumed_step, steps, loss in ((0, (1, 2, 3), 5.0), (2, (3, 4), 2.0)):
        settings = {"data": [Path("chats.jsonl")], "pp": 2 + resumed_step}
        trackers = Trackers([name, name], Path(folder), settings, resumed_step, pytest.fail)
        for step in steps:
            trackers.log(step_record(step, loss=loss, grad_norm=math.inf, mfu=None, eval_loss=1.5))
        trackers.close()


def wandb_history(log):
    """The rows in a short offline log: after a 7-byte header, protobufs that each have a 7-byte header too."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = log.read_bytes()[7:]
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        items, rest = Record.FromString(rest[7:end]).history.item, rest[end:]
        if items:
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    crash_and_resume("tensorboard", tmp_path)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(point.step, point.value) for point in board.Scalars("train/loss")] == [(1, 5), (2, 5), (3, 2), (4, 2)]
    tags = set(board.Tags()["scalars"])
    assert {"eval/loss", "seconds/backward", "train/tokens_per_second"} <= tags
    assert not {"train/grad_norm", "train/mfu", "train/time"} & tags


def test_wandb_continues_the_same_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / folder))
    # In a process of its own, which takes wandb's service process with it when it ends.
    script = f"from tests.monitor.test_trackers import *; crash_and_resume('wandb', {str(tmp_path)!r})"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    run_id = (tmp_path / "wandb" / "run-id").read_text().strip()
    logs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert [log.name for log in logs] == [f"run-{run_id}.wandb"] * 2
    history = [[(row["step"], row["train/loss"]) for row in wandb_history(log)] for log in logs]
    assert history == [[(1, 5), (2, 5), (3, 5)], [(3, 2), (4, 2)]]
    assert all(b"chats.jsonl" in log.read_bytes() for log in logs)


def test_a_tracker_that_cannot_open_is_reported_and_training_goes_on(tmp_path, capsys):
    (tmp_path / "tensorboard").write_text("a file in the way")
    trackers = Trackers(["tensorboard"], tmp_path, {}, 0, print)
    trackers.log(step_record(1))
    trackers.close()
    assert capsys.readouterr().out.count("tensorboard failed") == 1


def test_a_tracker_that_fails_later_is_reported_once(tmp_path, monkeypatch):
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    def full(*_):
        raise OSError("No space left on device")

    notices = []
    trackers = Trackers(["tensorboard"], tmp_path, {}, 0, notices.append)
    monkeypatch.setattr(EventFileWriter, "add_event", full)
    trackers.log(step_record(1))
    trackers.log(step_record(2))
    trackers.close()
    assert len(notices) == 1
    assert "No space left on device" in notices[0]


def test_a_missing_tracker_is_refused_with_the_remedy(tmp_path, monkeypatch):
    check_installed(["tensorboard", "wandb"])
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    for folder in (tmp_path / "empty", tmp_path / "wandb"):  # The second looks like a package to Python.
        folder.mkdir()
        monkeypatch.setattr(sys, "path", [str(folder.parent)])
        sys.path_importer_cache.pop(str(tmp_path), None)
        with pytest.raises(PlaitError, match="pip install wandb"):
            check_installed(["wandb"])
