"""`rushlight.verify`, which hands its source to the oracle of its front end."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rushlight.errors import InputError
from rushlight.exporting import is_from_onnx, require_onnx
from rushlight.program.options import Options
from rushlight.program.program import Program
from rushlight.support.collector import uncollected
from rushlight.tools.verify.verdict import Verdict


def verify(
    source: Any,
    args: Sequence[Any] = (),
    target: str = "cpu",
    *,
    kwargs: Mapping[str, Any] | None = None,
    quantize: str | Callable[[Program], Program] | None = None,
) -> Verdict:
    """Compare what `rushlight.export` takes with eager. Neither it nor the arguments change.

    A source that is already exported, and is given no arguments, takes those of its example.
    An ONNX model, or its `Program`, is compared with ONNX's reference evaluator.
    `quantize` is a scheme of `Program.quantize`, or a function that calls it. The verdict then also
    has the error of the quantised program, and of each of its layers.
    Loading a .pt2 file unpickles it, which can run any code: use only one that you trust.
    """
    Options.parse(None, {"target": target})
    if is_from_onnx(source):
        require_onnx()
        from rushlight.tools.verify import by_onnx

        return by_onnx.verify(source, args, kwargs or {}, target, quantize)
    if isinstance(source, Program):
        raise InputError("verify needs the model, since a Program cannot run in eager")
    with uncollected():
        from rushlight.tools.verify import by_eager

    return by_eager.verify(source, args, kwargs, target, quantize)
