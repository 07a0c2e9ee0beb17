"""Makes a portable artifact, which is VHLO bytecode, with StableHLO's own serialiser."""

import importlib
import re
from typing import Any

from rushlight.errors import InputError, UnsupportedError


def _bindings() -> tuple[Any, Any, Any]:
    """MLIR's `ir`, the `stablehlo` dialect, and a context that knows `func`."""
    for package in ("jaxlib.mlir", "mlir"):
        try:
            ir, stablehlo = (
                importlib.import_module(f"{package}.{name}")
                for name in ("ir", "dialects.stablehlo")
            )
            # jaxlib's contexts start with no dialects, and only JAX can give them MLIR's own.
            jax = importlib.import_module("jax.interpreters.mlir") if package != "mlir" else None
        except ImportError:
            continue
        context = jax.make_ir_context() if jax else ir.Context()
        stablehlo.register_dialect(context)
        return ir, stablehlo, context
    raise UnsupportedError(
        "a portable artifact needs StableHLO's serialiser: install jax, or StableHLO's own Python"
        " bindings"
    )


def _numbers(version: str) -> list[int]:
    return [*map(int, version.split("."))]


def check_version(version: str) -> None:
    _, stablehlo, _ = _bindings()
    oldest, newest = stablehlo.get_minimum_version(), stablehlo.get_current_version()
    is_well_formed = re.fullmatch(r"\d{1,9}\.\d{1,9}\.\d{1,9}", version, re.ASCII)
    if not is_well_formed or not _numbers(oldest) <= _numbers(version) <= _numbers(newest):
        raise InputError(
            f"unknown StableHLO version {version!r}; the installed serialiser writes those from"
            f" {oldest} to {newest}"
        )


def portable_artifact(text: str, version: str) -> bytes:
    ir, stablehlo, context = _bindings()
    problems: list[str] = []

    def note(diagnostic: Any) -> bool:
        problems.append(_problem(str(diagnostic.location), diagnostic.message))
        return True

    with context:
        module = ir.Module.parse(text)
        with context.attach_diagnostic_handler(note):
            try:
                return bytes(stablehlo.serialize_portable_artifact(module, version))
            except ValueError as error:
                cause = problems[0] if problems else error
    raise UnsupportedError(f"StableHLO {version} is too old for this program: {cause}")


def _problem(location: str, message: str) -> str:
    """A diagnostic in the user's terms. It may go on to print a whole function."""
    op = re.search(r"'vhlo\.(\w+)_v\d+'", message)
    if op is None:
        return message[:200]
    what = "the types of its function" if op[1] == "func" else f"stablehlo.{op[1]} as it is used"
    source = re.search(r'"([^"]+)"\("(.*)":(\d+):', location)
    return f"it lacks {what}" + (f" for {source[1]}, at {source[2]}:{source[3]}" if source else "")
