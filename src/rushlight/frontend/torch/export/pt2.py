"""Reads the .pt2 files that `torch.export.save` writes. That unpickles them."""

import logging
import os
import re
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import BinaryIO

import torch
from torch.export import ExportedProgram

from rushlight.errors import InputError
from rushlight.support import oserrors
from rushlight.support.formats import Format, format_of, seeming

_MAKE_ONE = 'torch.export.save(torch.export.export(model.eval(), example_args), "model.pt2")'
_WEIGHTS_ALONE = f"Build the model in Python, load its weights, and make one with {_MAKE_ONE}"
_REMEDIES = {
    Format.EXECUTABLE: "`rushlight run` and rushlight.load take that; here, give the .pt2 file that"
    f" it came from, or make one with {_MAKE_ONE}",
    Format.ONNX: "rushlight.export takes that, and its to_mlir writes linalg, StableHLO or TOSA",
    Format.CHECKPOINT: _WEIGHTS_ALONE,
    Format.SAFETENSORS: _WEIGHTS_ALONE,
}


def load_pt2(path: str | os.PathLike[str]) -> ExportedProgram:
    """The file's one program. Loading unpickles it, which can run any code."""
    path = Path(path)
    try:
        if path.is_dir():
            raise _no_pt2(path)
        with path.open("rb") as file:
            if not file.seekable():
                raise InputError(f"cannot read {path}: it is a pipe; save it to a file first")
            _check_contents(path, file)
            _check_crcs(path, file)
            file.seek(0)
            return _loaded(path, file)
    except OSError as error:
        raise InputError(f"cannot read {path}: {oserrors.reason(error)}") from None


def _no_pt2(path: Path) -> InputError:
    found = format_of(path)
    remedy = _REMEDIES.get(found, "") if found else ""
    remedy = remedy or f"Make one from the PyTorch model with {_MAKE_ONE}"
    return InputError(f"{path} is not a .pt2 file{seeming(found)}. {remedy}")


def _check_contents(path: Path, file: BinaryIO) -> None:
    """`torch.export.load` would load any native code, and drop all programs but one."""
    from torch.export.pt2_archive import PT2ArchiveReader

    try:
        members = PT2ArchiveReader(file).get_file_names()
    except (RuntimeError, AssertionError, ValueError, OSError) as error:
        oserrors.let_causes_through(error)
        if isinstance(error, OSError):
            oserrors.reason(error)
        if format_of(path) is Format.PT2:  # The layout of PyTorch 2.7, which holds one program.
            return
        raise _no_pt2(path) from None
    if any(name.startswith("data/aotinductor/") for name in members):
        raise InputError(
            f"{path} is an AOTInductor package, whose native code Rushlight does not load."
            f" Save the exported program alone, with {_MAKE_ONE}"
        )
    programs = [x[1] for name in members if (x := re.fullmatch(r"models/(.+)\.json", name))]
    if not programs:
        raise InputError(f"{path} holds no exported program. Save one with {_MAKE_ONE}")
    if programs != ["model"]:
        held = f"{len(programs)} programs" if programs[1:] else "a program under its own name"
        raise InputError(
            f"{path} holds {held} ({', '.join(programs)}), and Rushlight takes the one that"
            " torch.export.save writes. Save each to a file of its own with that"
        )


def _check_crcs(path: Path, file: BinaryIO) -> None:
    """PyTorch reads damaged weights without complaint. It may have written zeros for the CRCs."""
    try:
        with zipfile.ZipFile(file) as archive:
            has_crcs = all(x.CRC or not x.file_size for x in archive.infolist())
            if not (has_crcs and (member := archive.testzip())):
                return
        problem = f"the checksum of {member} does not match"
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        oserrors.let_causes_through(error)
        problem = str(error) or "it is cut short"
    raise InputError(f"{path} is damaged: {problem}. Copy it again, or save the program again")


def _loaded(path: Path, file: BinaryIO) -> ExportedProgram:
    logged: list[BaseException] = []

    def noted(record: logging.LogRecord) -> bool:
        """PyTorch logs the real cause, with its traceback, and raises another."""
        logged.extend(filter(None, record.exc_info[1:2] if record.exc_info else ()))
        return False

    log = logging.getLogger("torch.export")
    log.addFilter(noted)
    try:
        with warnings.catch_warnings():  # PyTorch's, about its own way of reading the weights.
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return torch.export.load(file)
    except Exception as error:
        for raised in (*logged, error):
            oserrors.let_causes_through(raised)
        cause = logged[0] if logged else error
        raise InputError(f"{path} {_problem(cause)}") from cause
    finally:
        log.removeFilter(noted)


def _problem(error: BaseException) -> str:
    """Why PyTorch could not load a file, with the remedy where the error shows one."""
    while error.__cause__:  # The outer ones quote a whole node and a traceback.
        error = error.__cause__
    text = " ".join(str(error).split())
    if op := re.search(r"resolve torch\.ops\.(\w+\.\w+)", text):
        return f"needs the op {op[1]}: first import the module that defines it (--import MODULE)"
    if kind := re.search(r"Deserializing (\S+) in pytree is not registered", text):
        module = kind[1].rpartition(".")[0]
        remedy = f"import {module} (--import {module})"
        if module in ("", "__main__"):
            remedy = "import the module that registers it (--import MODULE)"
        return f"needs the class {kind[1]}, which is not registered with pytree: first {remedy}"
    return f"cannot be loaded by PyTorch {torch.__version__}: {type(error).__name__}: {text[:500]}"
