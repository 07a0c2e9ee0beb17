PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-pretrained fuzz bench

demo: .venv/installed
	$(BIN)/python examples/demo.py

# The workers share the cores, so OpenMP's threads must not spin while they wait.
test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 8

test-pretrained: .venv/installed-dev
	$(BIN)/pytest -q -m pretrained

fuzz: .venv/installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto tests/targets/cpu/test_random_graphs.py --graphs 5000

bench: .venv/installed-dev
	$(BIN)/python benchmarks/run.py $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
