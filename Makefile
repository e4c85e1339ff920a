PYTHON ?= python3
BIN := .venv/bin

.PHONY: test test-all demo

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

test-all: test
	$(BIN)/pytest -m sweep

demo: .venv/.base
	$(BIN)/python examples/demo.py

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.test: .venv/.base
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[test]"
	touch $@
