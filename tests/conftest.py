import gc
import os
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

os.environ.setdefault("TRITON_INTERPRET", "1")  # Before PyTorch imports Triton.

import consumers
import pytest
import torch
from hypothesis import settings
from systems import LINUX, WINDOWS

from rushlight.support.platform import cgroups
from rushlight.targets.cpu import entry
from rushlight.targets.cpu import machine as machines
from rushlight.targets.triton import generate as triton

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("harness")
os.environ["RUSHLIGHT_CACHE_DIR"] = os.devnull  # Every test compiles, unless it asks for a cache.
cgroups.ROOT = Path(__file__)  # No quota, so a test gets the threads that it asks for.

IS_HERE = {"linux": LINUX, "posix": not WINDOWS, "windows": WINDOWS}
"""For each marker that names a system, whether its tests run."""
ONLY_ON_LINUX = [
    "frontend/torch/export/test_torch_backend.py",  # torch-mlir
    "frontend/torch/rules/test_cuda.py",  # It edits a table in libc10.so.
    "runtime/test_quotas.py",
    "targets/cpu/test_aarch64.py",  # qemu-user
    "targets/triton",
]
LACKS_XLA = not LINUX and not find_spec("jax")
"""`make test-windows` installs no JAX."""
collect_ignore = ONLY_ON_LINUX * (not LINUX) + ["targets/mlir/test_stablehlo.py"] * LACKS_XLA


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` tries other processors' vectors on random graphs, and `make test-long` on all."""
    own = machines.host().vector_bytes, machines.host().registers
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        shape = parameters.get("machine")
        if shape and (shape == own or "random" not in item.originalname):
            item.add_marker(pytest.mark.slow)
        if any(isinstance(x, str) and x == "triton" for x in parameters.values()):
            item.add_marker(pytest.mark.linux)


def pytest_runtest_setup(item):
    for system, is_here in IS_HERE.items():
        if not is_here and item.get_closest_marker(system):
            pytest.skip(f"it is for {system}")


def pytest_configure():
    if not LINUX:
        consumers.tosa_tool = lambda *_, **__: pytest.skip("TOSA's tools are set up on Linux alone")
    if LACKS_XLA:
        consumers.xla = lambda _: pytest.skip("JAX is not installed")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk all that PyTorch and transformers have imported.


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton would report at exit what it takes for leaks.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", "cpu"])
def target(request):
    return request.param


@pytest.fixture
def loop_programs(monkeypatch):
    """The loop programs that reach the CPU or the Triton target during a test, oldest first."""
    seen = []

    def recording(generate, program, *machine):
        seen.append(program)
        return generate(program, *machine)

    for module in (entry, triton):
        monkeypatch.setattr(module, "generate", partial(recording, module.generate))
    return seen


@pytest.fixture(params=[None, (64, 32), (16, 32)], ids=["host", "avx512-shape", "neon-shape"])
def machine(request, monkeypatch):
    """Other processors' vector widths and tiles, lowered to the host's own instructions."""
    chosen = machines.host()
    if request.param:
        chosen = replace(chosen, vector_bytes=request.param[0], registers=request.param[1])
    monkeypatch.setattr(machines, "host", lambda: chosen)
    return chosen


def pytest_addoption(parser):
    parser.addoption("--graphs", type=int, default=60, help="random graphs for each vector width")


@pytest.fixture(params=["linalg", "stablehlo", "tosa"])
def dialect(request):
    return request.param
