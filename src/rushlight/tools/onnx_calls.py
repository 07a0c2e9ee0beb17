"""The program and the inputs on which a tool runs an ONNX model, which holds no examples."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rushlight.errors import InputError, UnsupportedError
from rushlight.exporting import export
from rushlight.frontend.onnx.inputs import declared_inputs, examples_of
from rushlight.frontend.onnx.model import Model, ModelOrigin
from rushlight.frontend.onnx.structure import bodies_of
from rushlight.frontend.onnx.tensors import DTYPES
from rushlight.ir import Array, DType, TensorType, sizes
from rushlight.program.program import Program


class StandInWarning(UserWarning):
    """A tool was given no inputs, and has made some up."""


def input_dtypes(model: Model) -> dict[str, DType]:
    types = {x.name: x.type.tensor_type.elem_type for x in declared_inputs(model)}
    if odd := [name for name, x in types.items() if x not in DTYPES]:
        raise UnsupportedError(f"Rushlight cannot take the input {odd[0]!r}, for its type")
    return {name: DTYPES[x] for name, x in types.items()}


def model_of(program: Program) -> Model:
    origin = program._snapshot.origin
    assert isinstance(origin, ModelOrigin)
    return origin.model()


@contextlib.contextmanager
def prepared_call(
    source: Any, args: Sequence[Any], kwargs: Mapping[str, Any], stacklevel: int
) -> Iterator[tuple[Program, dict[str, Array]]]:
    """The inputs are those that are given, or else the program's examples, or else stand-ins.

    Those come with a warning, whose `stacklevel` counts from the caller.
    """
    program = source if isinstance(source, Program) else export(source, args, kwargs)
    snapshot, names = program._snapshot, program._snapshot.nesting.positional
    if args or kwargs or snapshot.examples or not names:
        given = args if args or kwargs else snapshot.examples or ()
        inputs = examples_of(names, given, kwargs)
        program._checked((), inputs)
        yield program, inputs
        return
    inputs = _stand_ins(program)
    listed = ", ".join(f"{name}: {TensorType.of(x)}" for name, x in inputs.items())
    try:
        yield program, inputs
    except (InputError, IndexError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"give the model's inputs, since it fails on made-up ones: {error}"
        ) from None
    warnings.warn(
        f"no inputs were given, so these were made up: {listed}", StandInWarning, stacklevel + 2
    )


def _stand_ins(program: Program) -> dict[str, Array]:
    """Normal floats. Any integer is 1, which is a fair index, length, divisor and mask."""
    snapshot, generator = program._snapshot, np.random.default_rng(0)
    nodes = (node for body in bodies_of(model_of(program).proto) for node in body.node)
    if snapshot.graph.unbacked_symbols() or any(x.op_type == "Loop" for x in nodes):
        raise InputError(
            "the model's work may depend on its inputs' values, so none can be made up: give"
            f" {', '.join(snapshot.nesting.positional)}"
        )
    inputs = {}
    for x in snapshot.contract.arguments:
        assert isinstance(x.expected, TensorType)
        shape, dtype = [*map(sizes.hint, x.expected.shape)], x.expected.dtype
        drawn = generator.standard_normal(shape, np.float32) if dtype.is_float else np.ones(shape)
        inputs[x.name] = np.asarray(drawn).astype(dtype.numpy)
    return inputs
