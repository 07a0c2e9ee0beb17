"""ONNX's own `Backend` interface, for its test runner and for tools that take a back end."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from rushlight.errors import InputError, UnsupportedError
from rushlight.frontend.onnx.api import NeedsExamplesError, imported
from rushlight.frontend.onnx.inputs import declared_inputs
from rushlight.frontend.onnx.model import Model, read
from rushlight.program.executable import Executable
from rushlight.program.program import Program

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]
_MOST_VARIANTS = 64


class _Prepared(base.BackendRep):
    """One compilation serves every call, unless an input decides the graph's structure, as axes
    do, or is empty. Then there is one for each such case that is met."""

    def __init__(self, model: Model, target: str | None) -> None:
        self._model, self._target = model, target
        self._fixed: dict[str, None] = {}
        self._variants: dict[tuple[Any, ...], Executable] = {}
        types = {x.name: x.type for x in declared_inputs(model)}
        self._names, self._outputs = [*types], [x.name for x in model.proto.graph.output]
        self._tuple = base.namedtupledict("Outputs", self._outputs)
        self._ranks = [name for name, x in types.items() if not x.tensor_type.HasField("shape")]
        if odd := [name for name, x in types.items() if not x.HasField("tensor_type")]:
            raise UnsupportedError(
                f"Rushlight cannot take the input {odd[0]!r}, which is no tensor"
            )
        if not self._ranks:
            with contextlib.suppress(NeedsExamplesError):
                self._variants[()] = Program(imported(model).snapshot).compile(target)

    def _key(self, given: Mapping[str, Any]) -> tuple[Any, ...]:
        arrays = {name: np.asarray(x) for name, x in given.items()}
        return (
            *((name, x.shape, x.tobytes()) for name, x in arrays.items() if name in self._fixed),
            *((name, x.shape) for name, x in arrays.items() if not x.size),
            *((name, x.ndim) for name, x in arrays.items() if name in self._ranks),
        )

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict by name, a list in the model's order, or the one array."""
        _refuse(kwargs)
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(self._names):
                raise InputError(f"the model takes {len(self._names)} inputs, not {len(inputs)}")
            inputs = dict(zip(self._names, inputs, strict=True))
        if (run := self._variants.get(self._key(inputs))) is None:
            snapshot, fixed = imported(self._model, (), inputs)
            if len(self._variants) >= _MOST_VARIANTS:
                self._variants.clear()
            self._fixed |= dict.fromkeys(fixed)
            run = self._variants[self._key(inputs)] = Program(snapshot).compile(self._target)
        results = run(**inputs)
        return self._tuple(*(results[x] for x in self._outputs))


def _refuse(options: Mapping[str, Any]) -> None:
    if options:
        raise InputError(f"the back end has no option {next(iter(options))!r}")


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the device suits. `prepare` names any op that Rushlight lacks."""
    return supports_device(device)


def prepare(
    model: Any, device: str = "CPU", *, target: str | None = None, **kwargs: Any
) -> base.BackendRep:
    """Compiles a `ModelProto` or a file."""
    _refuse(kwargs)
    if not supports_device(device):
        raise InputError(f"the back end runs on 'CPU', not on {device!r}")
    return _Prepared(read(model), target)


def run_model(model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """`outputs_info` is not needed, since the rule works out the outputs' types."""
    helper, arrays = (
        onnx.helper,
        dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True)),
    )
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = {node.domain: 1, "": opset_version or onnx.defs.onnx_opset_version()}
    model = helper.make_model(
        helper.make_graph([node], "node", declared, outputs),
        opset_imports=[helper.make_opsetid(*x) for x in opsets.items()],
    )
    return run_model(model, arrays, device, **kwargs)
