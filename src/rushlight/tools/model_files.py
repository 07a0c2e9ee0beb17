"""The model that a subcommand is given: a .pt2 file, or an ONNX model, which needs no PyTorch."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import rushlight
from rushlight.errors import InputError
from rushlight.exporting import is_onnx, require_onnx
from rushlight.support.files import check_output
from rushlight.tools.reporting import progress

if TYPE_CHECKING:
    from rushlight.program.program import Program
    from rushlight.tools.arguments import Files

Call: TypeAlias = tuple[Any, Sequence[Any], dict[str, Any]]
"""A source for `explain` or `verify`, with its arguments by position and by name."""


@dataclass(frozen=True)
class Quantisation:
    """What the three options about it ask for."""

    scheme: str | None
    calibration: tuple[Path, ...]
    skip: tuple[str, ...]


def _read(paths: Sequence[Path]) -> Files:
    from rushlight.tools.tensors import read_arrays

    return [(x, read_arrays(x)) for x in paths]


class ModelFile(abc.ABC):
    @abc.abstractmethod
    def _exported(self, keep: tuple[str, ...]) -> Program: ...

    @abc.abstractmethod
    def _arguments(self, files: Files) -> tuple[Sequence[Any], dict[str, Any]]: ...

    @abc.abstractmethod
    def call(self, inputs: Sequence[Path]) -> Call:
        """With the arguments that the files give."""

    def quantised_call(self, quantisation: Quantisation, call: Call) -> Call:
        return self.quantised(quantisation, call[0]), *call[1:]

    def program(self, quantisation: Quantisation, keep: tuple[str, ...] = ()) -> Program:
        with progress("Exporting"):
            program = self._exported(keep)
        return self.quantised(quantisation, program)

    def quantised(self, quantisation: Quantisation, program: Program) -> Program:
        def sample(path: Path) -> dict[str, Any]:
            args, kwargs = self._arguments(_read([path]))
            return dict(zip(program._snapshot.nesting.positional, args, strict=False)) | kwargs

        if not quantisation.scheme:
            return program
        samples = map(sample, quantisation.calibration) if quantisation.calibration else None
        with progress("Quantising"):
            return program.quantize(quantisation.scheme, samples, quantisation.skip)


class _Pt2(ModelFile):
    def __init__(self, path: Path) -> None:
        from rushlight.frontend.torch.export.pt2 import load_pt2

        self._loaded = load_pt2(path)

    def _exported(self, keep: tuple[str, ...]) -> Program:
        return rushlight.export(self._loaded, keep=keep)

    def _arguments(self, files: Files) -> tuple[Sequence[Any], dict[str, Any]]:
        from rushlight.tools.arguments import for_exported

        return for_exported(self._loaded, files)

    def call(self, inputs: Sequence[Path]) -> Call:
        return self._loaded, *self._arguments(_read(inputs))

    def quantised_call(self, quantisation: Quantisation, call: Call) -> Call:
        args, kwargs = call[1:] if any(call[1:]) else self._loaded.example_inputs or ((), {})
        return self.program(quantisation), args, kwargs


class _Onnx(ModelFile):
    def __init__(self, path: Path, outputs: Sequence[Path]) -> None:
        require_onnx()
        from rushlight.frontend.onnx.model import read

        self._model = read(path)
        for output in outputs:
            check_output(output, self._model.data_files())

    def _exported(self, keep: tuple[str, ...]) -> Program:
        from rushlight.frontend.onnx.api import export

        if keep:
            raise InputError("--keep names PyTorch's ops, and an ONNX model has none")
        return export(self._model, (), {}, None)

    def _arguments(self, files: Files) -> tuple[Sequence[Any], dict[str, Any]]:
        from rushlight.tools.arguments import for_inputs
        from rushlight.tools.onnx_calls import input_dtypes

        return (), for_inputs(input_dtypes(self._model), files)

    def call(self, inputs: Sequence[Path]) -> Call:
        from rushlight.frontend.onnx.api import export

        given = self._arguments(_read(inputs))[1] if inputs else {}
        with progress("Exporting"):
            return export(self._model, (), given, None), (), given


def opened(path: Path, outputs: Sequence[Path] = ()) -> ModelFile:
    """`outputs` are to be written, and so must not hold the model's external data."""
    with progress(f"Reading {path}"):
        return _Onnx(path, outputs) if is_onnx(path) else _Pt2(path)
