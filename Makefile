PYTHON ?= python3
BIN := .venv/bin
BUNDLE := $(BIN)/python -m monai.bundle run --config_file bundles

.PHONY: install demo test lint benchmark

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BUNDLE)/p2a_refine/configs/train.json
	$(BUNDLE)/p2a_refine/configs/evaluate.json
	$(BIN)/python -m analysis report runs/p2a_refine/evaluate --out runs/report

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

benchmark: install
	set -e; for script in benchmarks/[!_]*.py; do $(BIN)/python $$script; done
