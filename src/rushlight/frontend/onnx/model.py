"""Reads and checks an ONNX model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from rushlight.errors import InputError, UnsupportedError
from rushlight.support import oserrors
from rushlight.support.formats import Format, format_of, seeming

_OLDEST_OPSET = 7
"""Before it, ops broadcast by attributes. `onnx` converts such a model."""


@dataclass(frozen=True)
class Model:
    proto: onnx.ModelProto
    title: str
    """What messages call it."""
    folder: str | None
    """Where its external data lies, if it came from a file."""


def one_line(error: object) -> str:
    return " ".join(str(error).split())[:400]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(x.domain): x.version for x in imports}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (x.g for x in node.attribute if x.type == onnx.AttributeProto.GRAPH)


def read(source: onnx.ModelProto | str | os.PathLike[str]) -> Model:
    if isinstance(source, onnx.ModelProto):
        model = Model(source, "the ONNX model", None)
    else:
        model = Model(_parsed(path := Path(source)), str(path), str(path.absolute().parent))
    if not (model.proto.graph.output and model.proto.opset_import):
        raise InputError(f"cannot read {model.title}: it has no outputs, or no opset")
    version, newest = (
        opsets_of(model.proto.opset_import).get("", _OLDEST_OPSET),
        onnx.defs.onnx_opset_version(),
    )
    if version > newest:
        raise UnsupportedError(
            f"{model.title} has opset {version}, and the installed onnx knows up to {newest}"
        )
    return _upgraded(model, version) if version < _OLDEST_OPSET else model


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
        proto = onnx.version_converter.convert_version(model.proto, _OLDEST_OPSET + 2)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise UnsupportedError(
            f"onnx cannot convert {model.title} from opset {version}: {one_line(error)}"
        ) from None
    return Model(proto, model.title, model.folder)
