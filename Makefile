PYTHON ?= python3
BIN = .venv/bin
export ORT_DISABLE_TELEMETRY = 1

.PHONY: install demo lint test fuzz

install: .venv/installed

# Development pins torch 2.13, which still has the old kernels that the tests compare with.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python fixtures/digits/demo.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q -n auto

fuzz: install
	$(BIN)/python tests/fuzz.py
