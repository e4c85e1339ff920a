from functools import cache
from itertools import count

import pytest

from plait.monitor.metrics import read_events
from tests.train.reference import Reference
from tests.train.runs import BATCH, Run, make_model, random_rows, write_rows


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tied Qwen3 with biases, which has every kind of parameter."""
    return make_model(tmp_path_factory.mktemp("model"), "qwen3", attention_bias=True)


@pytest.fixture(scope="session")
def rows():
    return random_rows(12 * BATCH)


@pytest.fixture(scope="session")
def data(tmp_path_factory, rows):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@pytest.fixture(scope="session")
def eval_data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "eval.jsonl", random_rows(7, seed=1))


@pytest.fixture(scope="session")
def reference(model, rows):
    return cache(lambda steps: Reference(model, rows[: steps * BATCH]))


@pytest.fixture
def no_fallback(tmp_path):
    """A run whose self-checks turn a wrong fast path off gets the right numbers, and would otherwise pass."""
    yield
    events = [event for file in tmp_path.glob("*/events.jsonl") for event in read_events(file.parent)]
    assert any(event["kind"] == "fast_paths" for event in events)
    assert [event["text"] for event in events if "self-check" in event.get("text", "")] == []


@pytest.fixture
def new_run(tmp_path, model, data):
    numbers = count()
    return lambda flags="", model=model, data=data: Run(tmp_path / f"run-{next(numbers)}", model, data, flags)
