# `make test TORCH=2.14.1 PYTHON=python3.13` tests other versions, in a venv of their own. TORCH may
# also be `newest` or `nightly`, and NEWEST names other packages to take at their newest.
PYTHON ?= python3
OTHER := $(TORCH)$(if $(NEWEST),-newest)$(filter-out -python3,-$(notdir $(PYTHON)))
VENV := .venv$(if $(OTHER),/torch$(OTHER))
TOSA := .venv/tosa$(if $(filter tosa-tools,$(NEWEST)),-newest)
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint $(VENV)/constraints.txt
UNPINNED := $(NEWEST) $(if $(TORCH),torch triton sympy numpy)
NIGHTLY := --pre --index-url https://download.pytorch.org/whl/nightly/cpu
# PyPI's PyTorch requires one version of Triton, and a CPU build names none. This prints PyPI's pin.
TRITON_PIN := $(BIN)/pip list --format freeze | grep -o '^torch==[0-9.]*' \
	| $(BIN)/uv pip compile --quiet --system-certs --python $(BIN)/python --python-platform linux - \
	| grep '^triton=='
PIN_TRITON := $(if $(filter triton,$(NEWEST)),,$(filter-out nightly,$(TORCH)))
INTERPRET := TRITON_INTERPRET=1
export TOSA_TOOLS := $(CURDIR)/$(TOSA)
export TORCH_MLIR := $(CURDIR)/.venv/torch-mlir

.PHONY: demo lint check-locks test test-long conformance conformance-onnx halves test-gpu fuzz wheel bench
.PHONY: bench-quantized bench-export bench-gpu bench-programs bench-pieces bench-sorting bench-ops
.PHONY: bench-caches bench-onnx bench-tasks bench-windows test-windows test-arm
.PHONY: bench-models bench-generate bench-shapes bench-scaling bench-training bench-serving
.PHONY: bench-numerics bench-finetuning

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/windows --follow-imports skip \
		$(addprefix src/rushlight/support/,platform/windows.py platform/interface.py signals.py)
	$(BIN)/lint-imports

# It asks the package index, so like the installs it runs again only when its inputs change.
check-locks: $(VENV)/locks-checked
$(VENV)/locks-checked: .ci/check_locks.py constraints-tosa.txt examples/iree_target/pyproject.toml \
		$(VENV)/installed-dev
	$(BIN)/python .ci/check_locks.py
	touch $@

# The workers share the cores, so OpenMP's threads must not spin while they wait.
test: $(VENV)/installed-dev $(TOSA)/installed $(if $(OTHER),,check-locks lint)
	$(BIN)/python -m compileall -q src  # For the tests that start a process.
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 8 $(ARGS)

test-long: $(VENV)/installed-dev $(TOSA)/installed .venv/torch-mlir/installed
	$(BIN)/pytest -q -m 'pretrained or slow' --graphs 120 $(ARGS)
	$(if $(ARGS),,$(BIN)/pytest -q tests/targets -k random --graphs 120)

# Other platforms' builds of Python and PyTorch, under Wine and under qemu-user. See docs/versions.md.
test-windows: .venv/wine/windows/installed
	OMP_WAIT_POLICY=passive .ci/windows-python -m pytest -q $(or $(ARGS),@tests/windows.txt)
	$(if $(ARGS),,$(BIN)/pytest -q -m wine tests/support/test_wine.py tests/program/test_object_file.py)

# qemu 7.2 can abort if a process that has had threads come and go forks, so that test runs apart.
test-arm: .venv/arm/installed
	OMP_WAIT_POLICY=passive .ci/arm-python -m pytest -q -n auto --maxprocesses 8 $(or $(ARGS),@tests/arm.txt -k 'not forked')
	$(if $(ARGS),,.ci/arm-python -m pytest -q @tests/arm.txt -k forked)

conformance: $(VENV)/installed-dev $(TOSA)/installed .venv/mlir/installed
	$(INTERPRET) PYTHONPATH=tests $(BIN)/python -m conformance $(ARGS)
	$(if $(ARGS),,$(MAKE) conformance-onnx)

conformance-onnx: $(VENV)/installed-dev $(TOSA)/installed .venv/mlir/installed
	$(INTERPRET) PYTHONPATH=tests $(BIN)/python -m onnx_conformance $(ARGS)

halves: $(VENV)/installed-dev
	PYTHONPATH=tests $(BIN)/python -m halves $(ARGS)

fuzz: $(VENV)/installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto tests/targets/cpu -k random -m 'not pretrained' --graphs 5000
	PYTHONPATH=tests $(BIN)/python -m fuzzing.readers
	PYTHONPATH=tests $(BIN)/python -m fuzzing.onnx_files
	$(INTERPRET) PYTHONPATH=tests $(BIN)/python -m fuzzing $(ARGS)

wheel:
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .

BENCHMARKS := $(addprefix bench-,models programs shapes scaling pieces training numerics finetuning)
bench: $(BENCHMARKS) bench-serving bench-generate

$(BENCHMARKS): bench-%: $(VENV)/installed-bench
	$(BIN)/python -m compileall -q src  # As pip does when it installs a package.
	$(BIN)/python benchmarks/$*.py $(ARGS)

bench-serving: $(VENV)/installed-dev
	$(PYTHON) -m venv .venv/serving
	.venv/serving/bin/pip install --quiet --constraint constraints.txt click llvmlite ml_dtypes numpy safetensors
	.venv/serving/bin/pip install --quiet --no-deps --force-reinstall .
	$(BIN)/python benchmarks/serving.py .venv/serving/bin/python $(ARGS)

bench-generate: $(VENV)/installed-dev .venv/llama/installed
	$(BIN)/python -m compileall -q src  # As pip does when it installs a package.
	PYTHONPATH=tests $(BIN)/python benchmarks/generate.py .venv/llama/bin/python $(ARGS)

test-gpu: $(VENV)/installed-dev
	TRITON_INTERPRET=0 $(BIN)/pytest -q tests/targets/triton/test_gpu.py

bench-ops: $(VENV)/installed-dev
	PYTHONPATH=tests $(BIN)/python benchmarks/ops.py $(ARGS)

bench-quantized: $(VENV)/installed-bench
	PYTHONPATH=tests $(BIN)/python benchmarks/quantized.py $(ARGS)

bench-gpu: $(VENV)/installed-dev
	$(BIN)/python benchmarks/gpu.py $(ARGS)

bench-export: $(VENV)/installed-dev .venv/torch-mlir/installed
	$(BIN)/python -m compileall -q src  # As pip does when it installs a package.
	$(BIN)/python benchmarks/export.py $(ARGS)

bench-caches: $(VENV)/installed-dev
	$(BIN)/python benchmarks/caches.py $(ARGS)

bench-onnx: $(VENV)/installed-bench
	RUSHLIGHT_CACHE_DIR=/dev/null $(BIN)/python benchmarks/onnx_files.py $(ARGS)

bench-tasks: $(VENV)/installed-dev
	$(BIN)/python benchmarks/tasks.py $(ARGS)

bench-windows: .venv/wine/windows/installed
	$(BIN)/python benchmarks/windows.py .ci/windows-python $(ARGS)

bench-sorting: $(VENV)/installed-dev $(TOSA)/installed
	$(INTERPRET) $(BIN)/python benchmarks/sorting.py $(ARGS)

# PyTorch 2.11 brings Triton 3.6, whose interpreter fails with NumPy 2.4.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	grep -v -e '^#' $(UNPINNED:%=-e ^%==) constraints.txt > $(VENV)/constraints.txt
	$(if $(filter 2.11.%,$(TORCH)),echo 'numpy<2.4' >> $(VENV)/constraints.txt)
	$(INSTALL) $(if $(filter nightly,$(TORCH)),$(NIGHTLY)) torch$(addprefix ==,$(filter 2.%,$(TORCH)))
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(if $(PIN_TRITON),$(INSTALL) uv && $(TRITON_PIN) >> $(VENV)/constraints.txt)
	$(INSTALL) --editable '.[dev]' --editable examples/iree_target
	touch $@

$(VENV)/installed-bench: $(VENV)/installed-dev
	$(INSTALL) --editable '.[bench]'
	touch $@

.venv/tosa/installed: constraints-tosa.txt
.venv/tosa/installed .venv/tosa-newest/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(^:%=--constraint %) tosa-tools
	touch $@

# mlir-opt and mlir-translate, 1.4 GB.
.venv/mlir/installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge mlir=21
	touch $@

# llama.cpp, built for this processor. It needs a C++ compiler, and takes some minutes.
.venv/llama/installed:
	$(PYTHON) -m venv $(@D)
	CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF' $(@D)/bin/pip install --quiet \
		--no-binary llama-cpp-python --no-cache-dir gguf llama-cpp-python
	touch $@

.venv/torch-mlir/installed: $(VENV)/installed
	$(INSTALL) --no-deps --upgrade --target $(@D) torch-mlir
	touch $@

APT_INSTALL = dpkg -s $(1) > /dev/null 2>&1 || $(if $(filter 0,$(shell id -u)),,sudo) \
	sh -c 'apt-get update -qq && apt-get install --yes -qq --no-install-recommends $(1)'
FOREIGN_PYTHON = rm -rf $(@D) && micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) \
	--channel conda-forge --platform $(1) python=3.11
FOREIGN_INSTALL = $(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python \
	--python-version 3.11 --python-platform $(1) --target $(@D)/$(2) --constraint constraints.txt \
	--editable '.[generate,onnx]' onnxruntime expecttest hypothesis mpmath psutil pytest pytest-xdist torchao

# It lies two levels down, since a python.exe takes the pyvenv.cfg of the folder above for its own.
.venv/wine/windows/installed: $(VENV)/installed-dev
	$(call APT_INSTALL,wine wine64 gcc-mingw-w64-x86-64-win32 lld)
	$(call FOREIGN_PYTHON,win-64)
	$(call FOREIGN_INSTALL,windows,Lib/site-packages) peft examples/iree_target
	x86_64-w64-mingw32-gcc -shared .ci/bcryptprimitives.c -o $(@D)/bcryptprimitives.dll
	WINEPREFIX=$(CURDIR)/$(@D)/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree=;mshtml=' wine winecfg -v win10
	touch $@

# PyPI's PyTorch for Arm brings CUDA's libraries, 4 GB. It crashes on an x86 host's /proc/cpuinfo.
ARM_CPUINFO := processor\t: %s\nFeatures: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n$\
	CPU variant: 0x4\nCPU part\t: 0xd0c\nCPU revision: 1\n\n
.venv/arm/installed: $(VENV)/installed-dev
	$(call APT_INSTALL,qemu-user libc6-arm64-cross)
	$(call FOREIGN_PYTHON,linux-aarch64)
	$(call FOREIGN_INSTALL,aarch64-manylinux_2_28,lib/python3.11/site-packages)
	-$(BIN)/python -m compileall -qq -j 0 $(@D)/lib/python3.11  # It is far slower under qemu.
	mkdir -p $(@D)/root/proc && ln -s /usr/aarch64-linux-gnu/lib $(@D)/root/lib
	printf '$(ARM_CPUINFO)' $$(seq 0 $$(($$(nproc --all) - 1))) > $(@D)/root/proc/cpuinfo
	touch $@
