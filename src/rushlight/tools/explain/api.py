"""`rushlight.explain`, which hands its source to the front end that takes it."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rushlight.errors import InputError
from rushlight.exporting import is_from_onnx, require_onnx
from rushlight.support.collector import uncollected
from rushlight.support.dump import Dump, Stage
from rushlight.tools.explain.facts import Facts
from rushlight.tools.explain.measure import Explanation, measured


def explain(source: Any, args: Sequence[Any] = ()) -> Explanation:
    """A module or a function goes through `torch.compile`, and an exported one through `export`.

    It is called several times, without gradients, on copies of its tensors and of `args`. Loading
    a .pt2 file unpickles it, which can run any code: use only one that you trust.
    An ONNX model that is given no `args` runs on random ones.
    """
    if not isinstance(args, tuple | list):
        kind = type(args).__name__
        raise InputError(f"args must be a tuple of the model's arguments, not {kind}")
    return explain_as(_name(source), source, args, {})


def explain_as(name: str, source: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Explanation:
    """`explain`, under this title. Only an exported program takes `kwargs`."""
    if is_from_onnx(source):
        return Explanation(_of_onnx(name, source, args, kwargs))
    with uncollected():
        from rushlight.tools.explain import of_pytorch

    return Explanation(of_pytorch.facts(name, source, args, kwargs))


def _of_onnx(name: str, source: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Facts:
    require_onnx()
    from rushlight.tools.onnx_calls import prepared_call

    stages: list[Stage] = []
    with prepared_call(source, args, kwargs, stacklevel=4) as (program, inputs):
        call = functools.partial(program._compile(None, "error", Dump(stages)), **inputs)
        snapshot = program._snapshot
        return measured(name, lambda: call, stages, snapshot.adapter.threads, snapshot.layers)


def _name(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return Path(source).name
    return str(getattr(source, "__name__", type(source).__name__))
