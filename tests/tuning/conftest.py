import pytest


@pytest.fixture(autouse=True)
def _allow_lora(monkeypatch):
    monkeypatch.setattr("plait.train.preflight._refuse_unsaved_adapter", lambda setup: None)
