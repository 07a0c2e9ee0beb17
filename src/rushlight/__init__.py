"""Rushlight, a PyTorch compiler: `torch.compile(model, backend="rushlight")`, or `export`."""

import importlib
from typing import TYPE_CHECKING, Any

from rushlight.errors import FormatError, InputError, RushlightError, UnsupportedError
from rushlight.support import version  # noqa: F401  It reads the source files.
from rushlight.support.collector import uncollected

if TYPE_CHECKING:
    from rushlight.exporting import export
    from rushlight.frontend.torch.export.torch_mlir import export_and_import
    from rushlight.generation.building import generator
    from rushlight.loading import load
    from rushlight.tools.explain.api import explain
    from rushlight.tools.verify.api import verify

__all__ = [
    "FormatError",
    "InputError",
    "RushlightError",
    "UnsupportedError",
    "explain",
    "export",
    "export_and_import",
    "generator",
    "load",
    "verify",
]

_HOMES = {
    "explain": "tools.explain.api",
    "export": "exporting",
    "export_and_import": "frontend.torch.export.torch_mlir",
    "generator": "generation.building",
    "load": "loading",
    "verify": "tools.verify.api",
}
"""These are imported on first use, since they import PyTorch or LLVM."""


def __getattr__(name: str) -> Any:
    if name in ("extend", "fx", "onnx_backend"):
        return importlib.import_module(f"rushlight.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'rushlight' has no attribute {name!r}")
    with uncollected():
        return getattr(importlib.import_module(f"rushlight.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
