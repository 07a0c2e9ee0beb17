PYTHON ?= python3
BIN := .venv/bin
INTERPRET := TRITON_INTERPRET=1

.PHONY: demo test test-long conformance test-gpu fuzz bench bench-export bench-gpu
.PHONY: bench-models bench-generate bench-shapes bench-scaling bench-training

demo: .venv/installed
	$(BIN)/python examples/demo.py

# The workers share the cores, so OpenMP's threads must not spin while they wait.
test: .venv/installed-dev .venv/tosa/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 8

test-long: .venv/installed-dev .venv/tosa/installed
	$(BIN)/pytest -q -m 'pretrained or slow'

conformance: .venv/installed-dev .venv/tosa/installed .venv/mlir/installed
	$(INTERPRET) PYTHONPATH=tests $(BIN)/python -m conformance $(ARGS)

fuzz: .venv/installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto tests/targets/cpu -k random --graphs 5000
	$(INTERPRET) PYTHONPATH=tests $(BIN)/python -m fuzzing $(ARGS)

bench: bench-models bench-generate bench-shapes bench-scaling bench-training

bench-models bench-generate bench-shapes bench-scaling bench-training: bench-%: .venv/installed-bench
	$(BIN)/python -m compileall -q src  # As pip does when it installs a package.
	$(BIN)/python benchmarks/$*.py $(ARGS)

test-gpu: .venv/installed-dev
	TRITON_INTERPRET=0 $(BIN)/pytest -q tests/targets/triton/test_gpu.py

bench-gpu: .venv/installed-dev
	$(BIN)/python benchmarks/gpu.py $(ARGS)

bench-export: .venv/installed-dev .venv/torch-mlir/installed
	$(BIN)/python -m compileall -q src  # As pip does when it installs a package.
	$(BIN)/python benchmarks/export.py $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/installed-bench: .venv/installed-dev
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

# TOSA's validator and reference model pin a NumPy of their own, so they get a venv of their own.
.venv/tosa/installed: constraints.txt
	$(PYTHON) -m venv .venv/tosa
	.venv/tosa/bin/pip install --quiet --constraint constraints.txt tosa-tools
	touch $@

# mlir-opt and mlir-translate, 1.4 GB.
.venv/mlir/installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge mlir=21
	touch $@

.venv/torch-mlir/installed: constraints.txt .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target $(@D) torch-mlir
	touch $@
