import pytest

from tests.data.fixtures import write_model


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("data") / "model")


@pytest.fixture(scope="session")
def bare_model(tmp_path_factory):
    """A model with no tokenizer."""
    return write_model(tmp_path_factory.mktemp("data") / "bare", style=None)
