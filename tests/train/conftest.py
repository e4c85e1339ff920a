from functools import cache
from itertools import count

import pytest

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
def new_run(tmp_path, model, data):
    numbers = count()
    return lambda flags="", model=model, data=data: Run(tmp_path / f"run-{next(numbers)}", model, data, flags)
