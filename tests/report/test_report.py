import base64
import hashlib
import json
import math
import os
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.cli.main import main
from plait.report import charts, tables
from plait.report.load import SHADES
from plait.report.page import render
from plait.report.runs import load_runs
from tests.monitor.records import step_record


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, tag):
        return [attrs for name, attrs in self.tags if name == tag]


def make_run(folder, records, events=()):
    folder.mkdir(parents=True)
    for name, rows in (("metrics.jsonl", records), ("events.jsonl", events)):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def event(kind, step, **fields):
    return {"kind": kind, "time": 1.8e9, "step": step, **fields}


@pytest.fixture
def restarted(tmp_path):
    """Four steps on one layout and six on another. The first after each start is slow."""
    first = [step_record(1, step_time=60.0), step_record(2), step_record(3, eval_loss=3.5), step_record(4)]
    later = {"step_time": 4.0, "seconds": {"forward": 1.0, "pipeline_wait": 3.0}}
    second = [step_record(5, step_time=30.0, loss=None, skipped=True), *(step_record(n, **later) for n in range(6, 11))]
    events = [event("start", 0, layout=""), event("save", 2), event("notice", 4, text="saved it"), event("save", 4)]
    events += [event("start", 6, layout="--tp 2"), event("start", 4, layout="--pp 2", settings={"pp": 2, "seed": 1})]
    return make_run(tmp_path / "restarted", first + second, events)


def test_the_command_overlays_runs_on_a_page_that_fetches_nothing(restarted, tmp_path, monkeypatch, capsys):
    make_run(tmp_path / "plain", [step_record(step) for step in range(1, 21)])
    monkeypatch.chdir(tmp_path)
    assert main(["report", "restarted", "plain/metrics.jsonl"]) == 0
    assert capsys.readouterr().out == "wrote report.html\n"
    html = (tmp_path / "report.html").read_text()
    page = Page(html)
    assert not re.search(r"https?:|url\(|@import|\b(src|href)=", html)
    assert len(page.all("svg")) == len(charts.MEASURES) - 1  # Neither run has a loss scale.
    first, second = (json.loads(line["data-readings"]) for line in page.all("g")[:2])
    assert first["line"][0] == [1, 2, 3, 4, 6, 7, 8, 9, 10]
    assert first["dots"] == [[3], [3.5]]
    assert second["line"][1] == pytest.approx([1 + 8 / step for step in range(1, 21)], rel=1e-4)
    marks = [f"{mark['class']} {mark['style']}" for mark in page.all("i") if "left" in mark.get("style", "")]
    assert marks == [
        "save left:10.0%",
        "save left:20.0%",
        "restart left:20.0%",
        "restart left:30.0%",
        "skip left:25.0%",
    ]
    digest = hashlib.sha256(re.search("<script>(.*)</script>", html, re.DOTALL)[1].encode()).digest()
    assert f"'sha256-{base64.b64encode(digest).decode()}'" in page.all("meta")[2]["content"]


def test_totals_and_phases_are_those_of_the_records(restarted):
    runs = load_runs([restarted])
    assert {heading: cell for heading, (cell,) in tables.totals(runs).items()} == {
        "steps": "10",
        "tokens": "41k",
        "time": "1m 56s",
        "last loss": "1.8000",
        "best eval": "3.5000",
        "median tokens/s": "2,048",
        "median MFU": "42.5%",
        "peak memory": "3.00 GiB",
        "skipped": "1",
        "saves": "2",
        "restarts": "2",
    }
    assert tables.breakdowns(runs) == [
        (0, "one process", 2.0, {"forward": 0.5, "backward": 1.25, "other": 0.25}),
        (0, "--pp 2", 4.0, {"forward": 1.0, "pipeline_wait": 3.0}),
    ]
    assert tables.history(runs[0])[1] == ("2027-01-15 08:00:00", "save", "2 times, from step 2 to step 4")


def test_runs_get_distinct_names_and_differing_settings_come_first(tmp_path):
    folders = [
        make_run(tmp_path / name / "out", [step_record(1)], [event("start", 0, settings={"seed": 1, "seq_len": size})])
        for name, size in (("a", 8), ("b", 16))
    ]
    runs = load_runs([*folders, folders[0]])
    assert [run.name for run in runs] == ["a/out", "b/out"]
    assert list(tables.settings(runs).items()) == [("--seq-len", ["8", "16"]), ("--seed", ["1", "1"])]


def test_users_text_stays_text(tmp_path):
    text = "'\"><img src=x onerror=f()><script>{{7*7}}&amp;"
    events = [event("start", 0, layout=text, settings={"model": text, text: [text]}), event(text, 1, text=text)]
    folder = make_run(tmp_path / (text + os.fsdecode(b"\xff")), [step_record(1, seconds={text: 1.0})], events)
    assert main(["report", str(folder), "--output", str(tmp_path / "new" / "page.html")]) == 0
    page = Page((tmp_path / "new" / "page.html").read_text())
    assert (len(page.all("script")), page.all("img")) == (1, [])
    assert not any("onerror" in attrs for _, attrs in page.tags)
    assert sum(text in shown for shown in page.texts) >= 10


def test_a_long_run_gives_a_small_page_that_keeps_its_spikes(tmp_path):
    steps = range(1, 20_001)
    records = [step_record(step, loss=900.0 if step == 12_345 else 2 + math.sin(step), eval_loss=2.0) for step in steps]
    records[-1]["seconds"] = {"late": 1.0}
    events = [event(kind, step) for step in steps[::4] for kind in ("save", "notice")]
    runs = load_runs([make_run(tmp_path / "long", records, events)])
    assert len(render(runs)) < 200_000
    curve = charts.thin(runs[0].steps, runs[0].columns["loss"], charts.MOST_POINTS)
    assert curve.highs.max() == 900
    assert abs(curve.steps[curve.highs.argmax()] - 12_345) <= 20
    assert curve.means.mean() == pytest.approx(sum(record["loss"] for record in records) / len(steps))
    assert (len(runs[0].phases["late"]), runs[0].phases["late"][-1]) == (len(steps), 1)


@pytest.mark.parametrize("odd", [None, 0, -1.5, 1e-320, 1e308, 10**400, math.nan, "text", [1], {"a": []}], ids=type)
def test_any_value_in_any_field_still_gives_a_page(tmp_path, odd):
    records = [dict.fromkeys([*step_record(1), "eval_loss"], odd) | {"step": 1}, {"step": 2, "seconds": {"data": odd}}]
    events = [dict.fromkeys(["time", "step", "layout", "settings", "text"], odd) | {"kind": "start"}] * 2
    folder = make_run(tmp_path / "odd", records, events)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    runs = load_runs([folder])
    assert list(runs[0].steps) == [1, 2]
    assert not re.search(r"nan|inf", str([attrs for tag, attrs in Page(render(runs)).tags if tag != "meta"]))


@given(st.floats(-1e100, 1e100), st.floats(-1e100, 1e100), st.booleans())
def test_an_axis_holds_its_values_under_a_few_distinct_labels(one, other, from_zero):
    axis = charts.value_axis(min(one, other), max(one, other), from_zero)
    assert all(-0.01 <= place <= charts.SIZE + 0.01 for place in axis.place([one, other]))
    assert 2 <= len({label for _, label in axis.labels()}) == len(axis.ticks) <= 8


def test_an_axis_keeps_to_one_notation():
    assert [label for _, label in charts.value_axis(0, 0.002, True).labels()] == ["0", "5e-4", "1e-3", "1.5e-3", "2e-3"]


def test_a_run_resumed_without_a_model_names_none(tmp_path):
    run = make_run(tmp_path / "run", [step_record(1)], [event("start", 0, settings={"model": None})])
    assert "None" not in Page(render(load_runs([run]))).texts


def test_numbers_are_short():
    values = [0, 0.0425, 3e-4, 999.6, 12_500, -1.2e9]
    assert [charts.short(value) for value in values] == ["0", "0.0425", "3e-4", "1k", "12.5k", "-1.2B"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "nowhere holds no metrics.jsonl"),
        (["empty"], "holds no step yet"),
        (["future"], "recorded by a newer Plait"),
        (["restarted", "--output", "restarted/metrics.jsonl"], "would overwrite a file that is not a page"),
        (["restarted", "--output", "restarted"], "cannot write restarted"),
    ],
)
def test_a_mistake_gets_one_message_and_nothing_is_written(restarted, tmp_path, monkeypatch, capsys, words, message):
    make_run(tmp_path / "empty", [])
    make_run(tmp_path / "future", [step_record(1)], [event("start", 0, format=2)])
    monkeypatch.chdir(tmp_path)
    assert main(["report", *words]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()
    assert len(load_runs([restarted])[0].steps) == 10


def test_the_load_of_the_experts_is_drawn_from_the_latest_counts(tmp_path):
    counts = {1: [[1, 1, 1], [1, 1, 1]], 2: [[0, 10, 20], [10, 10, 10]]}
    records = [step_record(step, expert_load_max=2.0, expert_load_min=0.0) for step in (1, 2, 3)]
    records = [it | {"expert_tokens": counts[it["step"]]} if it["step"] in counts else it for it in records]
    page = Page(render(load_runs([make_run(tmp_path / "run", records)])))
    assert {"Busiest expert, over the mean load", "step 2"} <= {text.strip() for text in page.texts}
    cells = {path["style"]: re.findall(r"M(\d) (\d)", path["d"]) for path in page.all("path") if "style" in path}
    assert cells == {
        f"fill:{SHADES[0]}": [("0", "0")],
        f"fill:{SHADES[0.8]}": [("1", "0"), ("0", "1"), ("1", "1"), ("2", "1")],
        f"fill:{SHADES[2]}": [("2", "0")],
    }


@pytest.mark.parametrize("counts", [None, [], [[]], [[1], [1, 2]], [["a"]], [[None]], [1, 2], {"a": 1}, [[10**400]]])
def test_counts_that_make_no_sense_are_not_drawn(tmp_path, counts):
    run = make_run(tmp_path / "run", [step_record(1, expert_tokens=counts)])
    assert "Load of the experts" not in render(load_runs([run]))
