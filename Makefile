PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-slow test-all lint

train: .venv/.installed
	$(BIN)/graphattn train $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

test-slow: .venv/.installed-dev
	$(BIN)/pytest -n 2 -m slow $(ARGS)

test-all: test test-slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/.installed

include mk/docs.mk
include mk/gpu.mk
include mk/lowest.mk
include mk/peers.mk
