"""`rushlight doctor`: what is installed, and a small real run of each front end and target."""

import functools
import os
import platform
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import rushlight
from rushlight import ops
from rushlight.ir import Graph, TensorType, Value
from rushlight.program.program import Program
from rushlight.program.snapshot import Snapshot
from rushlight.runtime import threads
from rushlight.support.signals import raised_by_handler
from rushlight.targets import plugins
from rushlight.targets.cpu.machine import host

FAILED = "FAILED"
_PACKAGES = ("rushlight", "torch", "llvmlite", "numpy", "triton", "onnx")
_FEATURES: tuple[str, ...] = (
    "avx",
    "avx2",
    "fma",
    "f16c",
    "avx512f",
    "avx512vl",
    "avx512bf16",
    "neon",
    "sve",
)
_FEATURES += ("avxvnni", "avx512vnni", "dotprod", "i8mm")


class _NotTriedError(Exception):
    pass


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def facts() -> dict[str, str]:
    """The versions and the processor. The thread runtime is known once the checks load PyTorch."""
    machine = host()
    features = filter(machine.has, _FEATURES)
    return {
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{package: _version(package) or "not installed" for package in _PACKAGES},
        "cpu": f"{machine.cpu}, {8 * machine.vector_bytes}-bit vectors: {' '.join(features)}",
        "threads": threads.runtime_file() or "Rushlight's own: no OpenMP runtime is loaded",
    }


def outcome(check: Callable[[], object]) -> str:
    try:
        check()
    except _NotTriedError as reason:
        return f"not tried: {reason}"
    except Exception as error:
        if raised_by_handler(error):
            raise
        return f"{FAILED}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return "ok"


def checks() -> dict[str, Callable[[], object]]:
    partial, dialects = functools.partial, ("linalg", "stablehlo", "tosa", "torch")
    return {
        "torch.compile": _compiled,
        "export and load": _saved,
        "lazy tensors": _lazily,
        "ONNX": _from_onnx,
        **{name: partial(_graph_on, name) for name in ("cpu", "reference", *plugins.installed())},
        "triton target": _on_triton,
        **{f"{name} text": partial(_written, name) for name in dialects},
    }


def _graph_on(target: str) -> None:
    """Run a small Graph on a target. It needs no PyTorch, and is large enough for threads."""
    x = (np.arange(1 << 16, dtype=np.float32).reshape(256, 256) % 7 - 3) / 32  # Sums are exact.
    given = Value(TensorType.of(x))
    graph = Graph.of((), [given], [ops.tanh(ops.matmul(given, given))])
    (result,) = Program(Snapshot.of_graph(graph)).compile(target)(x)
    np.testing.assert_allclose(result, np.tanh(x @ x), atol=1e-5)


def _sample(device: str = "cpu") -> tuple[Any, Any, Any]:
    """A model, its input and eager's answer."""
    if not _version("torch"):
        raise _NotTriedError("PyTorch is not installed")
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()).requires_grad_(False)
    x = torch.linspace(-1, 1, 64, device=device).reshape(4, 16)
    return model.to(device), x, model(x).cpu().numpy()


def _compiled(target: str = "cpu", device: str = "cpu") -> None:
    model, x, expected = _sample(device)
    import torch

    options: Any = {"fallback": "error", "target": target}
    compiled = torch.compile(model, backend="rushlight", fullgraph=True, options=options)
    np.testing.assert_allclose(compiled(x).cpu(), expected, atol=1e-5)


def _on_triton() -> None:
    if not (_version("triton") and _version("torch")):
        raise _NotTriedError("it needs Triton and PyTorch")
    import torch

    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not (interpreted or torch.cuda.is_available()):
        raise _NotTriedError("there is no GPU, and TRITON_INTERPRET is not 1")
    _compiled("triton", "cpu" if interpreted else "cuda")


def _saved() -> None:
    model, x, expected = _sample()
    with tempfile.TemporaryDirectory() as folder:
        rushlight.export(model, (x,)).compile().save(path := Path(folder) / "model.rush")
        np.testing.assert_allclose(rushlight.load(path)(x.numpy()), expected, atol=1e-5)


def _lazily() -> None:
    model, x, expected = _sample()
    from rushlight import lazy

    lazy.configure(fallback="error")
    np.testing.assert_allclose(model.to("lazy")(x.to("lazy")).cpu(), expected, atol=1e-5)


def _from_onnx() -> None:
    if not _version("onnx"):
        raise _NotTriedError("onnx is not installed")
    import onnx

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> sample (float[n, 4] x) => (float[n, 4] y)'
        " { square = Mul(x, x) y = Tanh(square) }"
    )
    x = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
    np.testing.assert_allclose(rushlight.export(model).compile()(x)["y"], np.tanh(x * x), atol=1e-5)


def _written(dialect: str) -> None:
    model, x, _ = _sample()
    rushlight.export(model, (x,)).to_mlir(dialect)
