"""Reads and checks an ONNX model."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import onnx
from google.protobuf.message import DecodeError, EncodeError

from rushlight.errors import InputError, UnsupportedError
from rushlight.frontend.onnx.external import Folder, is_external
from rushlight.frontend.onnx.legacy import OLDEST_OPSET, upgraded
from rushlight.frontend.onnx.structure import (
    domain_of,
    opsets_of,
    problems,
    subgraphs,
    tensors_of,
)
from rushlight.support import oserrors
from rushlight.support.formats import Format, format_of, seeming

__all__ = ["Model", "ModelOrigin", "domain_of", "one_line", "opsets_of", "read", "subgraphs"]


@dataclass(frozen=True)
class Model:
    proto: onnx.ModelProto
    title: str
    """What messages call it."""
    folder: Folder | None
    """Where its external data lies, if it came from a file."""

    def data_files(self) -> set[Path]:
        tensors = filter(is_external, tensors_of(self.proto))
        each = {y.value: x for x in tensors for y in x.external_data if y.key == "location"}
        return {*map(self.folder.file_of, each.values())} if self.folder else set()


class ModelOrigin:
    """How a `Program` finds its model again, for `verify`. A file is read anew, so that the program
    does not hold its weights twice."""

    def __init__(self, model: Model) -> None:
        self._source: Path | bytes
        self._source = model.folder.model if model.folder else _serialised(model.proto)
        self._stamp = self._now()

    def _now(self) -> tuple[int, int] | None:
        with oserrors.suppressed():
            if isinstance(self._source, Path):
                return (status := self._source.stat()).st_mtime_ns, status.st_size
        return None

    def model(self) -> Model:
        if self._now() != self._stamp:
            raise InputError(f"{self._source!s} has changed or gone since the program was exported")
        if not self._source:
            raise InputError("the program keeps no ModelProto of over 2 GB: pass the model itself")
        source = self._source
        return read(source if isinstance(source, Path) else onnx.ModelProto.FromString(source))

    def torch_dialect(self, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "the torch dialect holds PyTorch's own ops, and an ONNX model has none: choose linalg,"
            " stablehlo or tosa"
        )


def _serialised(proto: onnx.ModelProto) -> bytes:
    try:
        data: bytes = proto.SerializeToString()
    except (EncodeError, ValueError):
        return b""
    return data


def one_line(error: object) -> str:
    text = " ".join(str(error).split())[:400]
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def read(source: Model | onnx.ModelProto | str | os.PathLike[str]) -> Model:
    if isinstance(source, Model):
        return source
    if isinstance(source, onnx.ModelProto):
        model = Model(source, "the ONNX model", None)
    elif isinstance(source, str | os.PathLike):
        model = Model(_parsed(path := Path(source)), str(path), Folder(path.absolute(), str(path)))
    else:
        raise InputError(f"an ONNX model is a ModelProto or a path, not {type(source).__name__}")
    version = opsets_of(model.proto.opset_import).get("", OLDEST_OPSET)
    if version > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"{model.title} has opset {version}, and the installed onnx knows up to {newest}"
        )
    if problem := next(problems(model.proto), None):
        raise InputError(f"cannot read {model.title}: {one_line(problem)}")
    if not model.folder and (x := next(filter(is_external, tensors_of(model.proto)), None)):
        raise InputError(
            f"cannot read {model.title}: the external data of {x.name!r} has not been loaded."
            " Pass the model's path, or call onnx.load_external_data_for_model"
        )
    return _upgraded(model, version) if version < OLDEST_OPSET else model


def _parsed(path: Path) -> onnx.ModelProto:
    found = format_of(path)
    if found not in (Format.ONNX, None):
        raise InputError(f"{path} is not an ONNX model{seeming(found)}")
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {oserrors.reason(error)}") from None
    except DecodeError:
        raise InputError(
            f"cannot read {path}: it is damaged or cut short, or is no ONNX model"
        ) from None


def _upgraded(model: Model, version: int) -> Model:
    try:
        proto = upgraded(model.proto)
    except Exception as error:  # It lets out whatever its C++ throws.
        oserrors.let_causes_through(error)
        reason = one_line(str(error).rpartition(" failed: ")[2])
        raise UnsupportedError(
            f"onnx cannot convert {model.title} from opset {version}: {reason}"
        ) from None
    return replace(model, proto=proto)
