"""`rushlight.export`, which hands its source to the front end that takes it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rushlight.errors import InputError, UnsupportedError
from rushlight.support.collector import uncollected
from rushlight.support.formats import Format, format_of

if TYPE_CHECKING:
    from rushlight.program.program import Program
    from rushlight.runtime.calling import TensorAdapter
    from rushlight.runtime.devices import Device


def is_onnx(source: Any) -> bool:
    """A file goes by its content, or by its name if that does not tell."""
    if isinstance(source, str | os.PathLike):
        found = format_of(path := Path(source))
        return found is Format.ONNX or (found is not Format.PT2 and path.suffix.lower() == ".onnx")
    return isinstance(source, getattr(sys.modules.get("onnx"), "ModelProto", ()))


def require_onnx() -> None:
    try:
        with uncollected():
            import onnx  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "onnx":
            raise
        raise UnsupportedError("an ONNX model needs the onnx package: pip install onnx") from None


def is_from_onnx(source: Any) -> bool:
    """Whether it is an ONNX model, or the `Program` of one."""
    origin = getattr(getattr(source, "_snapshot", None), "origin", None)
    ours = getattr(sys.modules.get("rushlight.frontend.onnx.model"), "ModelOrigin", ())
    return isinstance(origin, ours) or is_onnx(source)


def export(
    source: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    keep: Iterable[Any] = (),
) -> Program:
    """Take a snapshot of a module, a function, an `ExportedProgram`, a .pt2 file or an ONNX model.

    `args`, `kwargs` and `dynamic_shapes` are those of `torch.export.export`. The ops named in
    `keep`, such as "aten.gelu", stay recognisable in MLIR.

    An ONNX model is a file or a `ModelProto`, and needs no PyTorch. Examples are optional, and tell
    its typical sizes. `dynamic_shapes` maps a dimension's name to a size, or to `(least, most)`.

    Loading a .pt2 file unpickles it, which can run any code: use only one that you trust.
    """
    if not is_onnx(source):
        with uncollected():
            from rushlight.frontend.torch.export import api

        return api.export(source, args, kwargs, dynamic_shapes=dynamic_shapes, keep=keep)
    if keep:
        raise InputError("keep names PyTorch's ops, and an ONNX model has none")
    require_onnx()
    with uncollected():
        from rushlight.frontend.onnx import api as onnx_api

    return onnx_api.export(source, args, kwargs or {}, dynamic_shapes, _gpu_adapter)


def _gpu_adapter(device: Device) -> TensorAdapter:
    """A GPU's memory is PyTorch's, so code there takes its tensors, whatever the model was."""
    from rushlight.frontend.torch.adapter import TorchAdapter

    return TorchAdapter().on(device)
