PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint corpus scoreboard gpu

demo: .venv/installed
	$(BIN)/graphfit demo

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

corpus: .venv/installed-benchmarks
	$(BIN)/python -m benchmarks.corpus

scoreboard: corpus
	$(BIN)/python -m benchmarks.scoreboard

gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/installed-benchmarks: .venv/installed benchmarks/requirements.txt
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	touch $@
