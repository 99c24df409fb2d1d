PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: bench test lint

bench: .venv/installed
	$(BIN)/sparse-compile run $(ARGS)

test: lint
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev,bitsandbytes,torchao,transformers]"
	touch $@
