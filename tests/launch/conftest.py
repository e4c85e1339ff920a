from tests.train.conftest import data, model, new_run, rows  # noqa: F401
