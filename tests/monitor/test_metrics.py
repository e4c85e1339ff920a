import errno
import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from plait.errors import PlaitError
from plait.monitor.metrics import MetricsLog, log_event, read_events, read_metrics
from tests.monitor.records import step_record


def lines(*steps):
    return "".join(json.dumps(step_record(step)) + "\n" for step in steps)


def test_a_line_is_readable_at_once_and_is_strict_json(tmp_path):
    log = MetricsLog(tmp_path, 0, None)
    log.append(step_record(1, loss=math.nan, grad_norm=math.inf, seconds={"data": -math.inf}))
    stored = json.loads((tmp_path / "metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert stored == step_record(1, loss=None, grad_norm=None, seconds={"data": None})
    assert read_metrics(tmp_path) == [stored]
    log.sync()
    log.close()
    assert os.listdir(tmp_path) == ["metrics.jsonl"]


def test_each_step_stands_once_wherever_a_crash_cut_the_file(tmp_path):
    path, written = tmp_path / "metrics.jsonl", lines(1, 2, 3, 4, 5)
    edges = [len(lines(*range(1, steps + 1))) for steps in (2, 3, 4, 5)]
    for cut in [edge + offset for edge in edges for offset in (-1, 0, 1, 40)]:
        path.write_text(written[:cut])
        log = MetricsLog(tmp_path, 3, step_record(3))
        log.append(step_record(4))
        log.close()
        assert path.read_text() == lines(1, 2, 3, 4)


@pytest.mark.parametrize(
    ("found", "resumed_step", "left"),
    [
        (lines(1, 2), 0, ""),
        (lines(1, 2), 5, lines(1, 2)),
        (lines(1, 2, 2, 1, 3), 3, lines(1, 2, 3)),
        (lines(1) + "\0\0\0\n[]\n{}\n\n" + lines(2), 2, lines(1, 2)),
    ],
    ids=["starting over", "no record to add", "repeats", "debris"],
)
def test_opening_keeps_only_whole_lines_of_steps_that_were_resumed(tmp_path, found, resumed_step, left):
    (tmp_path / "metrics.jsonl").write_text(found)
    MetricsLog(tmp_path, resumed_step, None).close()
    assert (tmp_path / "metrics.jsonl").read_text() == left


def test_a_full_disk_while_opening_is_explained_and_loses_no_line(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "metrics.jsonl").write_text(lines(1, 2, 3))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(PlaitError, match=r"metrics\.jsonl: No space left on device"):
        MetricsLog(tmp_path, 2, None)
    assert (tmp_path / "metrics.jsonl").read_text() == lines(1, 2, 3)


def test_events_are_timed_and_outlast_a_torn_line(tmp_path):
    assert read_events(tmp_path) == read_metrics(tmp_path) == []
    odd_name = os.fsdecode(b"caf\xe9.txt")
    log_event(tmp_path, "start", step=0, layout="pp 2", settings={"data": (Path(odd_name),)})
    with (tmp_path / "events.jsonl").open("a") as file:
        file.write('{"kind": "sa')
    log_event(tmp_path, "notice", text="two\nlines")
    start, notice = read_events(tmp_path)
    assert 0 < start.pop("time") <= notice.pop("time")
    assert start == {"kind": "start", "format": 1, "step": 0, "layout": "pp 2", "settings": {"data": [odd_name]}}
    assert notice == {"kind": "notice", "text": "two\nlines"}


def test_threads_lose_no_event(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda step: log_event(tmp_path, "save", step=step, padding="x" * 9000), range(100)))
    assert sorted(event["step"] for event in read_events(tmp_path)) == list(range(100))
