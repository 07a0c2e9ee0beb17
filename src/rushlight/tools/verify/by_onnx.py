"""Runs an ONNX model in step with ONNX's reference evaluator, to find the first node that differs.

Each node is compiled alone and given the evaluator's operands, so that no error builds up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from rushlight.errors import InputError, InternalError, UnsupportedError
from rushlight.frontend.onnx.api import imported
from rushlight.frontend.onnx.model import Model
from rushlight.frontend.onnx.structure import node_title
from rushlight.ir import Array, DType
from rushlight.program.program import Program
from rushlight.targets.registry import REFERENCE
from rushlight.tools.onnx_calls import model_of, prepared_call
from rushlight.tools.rounding import is_rounding
from rushlight.tools.verify.evaluator import Evaluator, is_float, operands_of, widened
from rushlight.tools.verify.verdict import Quantize, Verdict, quantised, stage_of_op

_RANDOM = {"Bernoulli", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}
_QUANTISING = {"QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"}
"""A level that these give may be off by one, and what follows magnifies that."""
_TOLERANCES = {DType.f64: (1e-7, 1e-7), DType.f32: (1.3e-6, 1e-5), DType.f16: (1e-3, 1e-5)}
_BFLOAT16_TOLERANCE = 1.6e-2, 1e-5
"""Relative and absolute, as `torch.testing.assert_close` has them."""


class OnnxVerdict(Verdict):
    oracle = "ONNX's reference evaluator"


def verify(
    source: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    target: str,
    quantize: Quantize | None,
) -> Verdict:
    if isinstance(source, Program) and source._snapshot.layers:
        raise InputError("verify takes the program before it is quantised, and `quantize=`")
    with prepared_call(source, args, kwargs, stacklevel=3) as (program, inputs):
        evaluator = Evaluator(model_of(program))
        results = program.compile(target)(**inputs)  # First, since its errors name a bad input.
        values = evaluator.run(inputs)
        verdict = _node_by_node(evaluator, values, target)
        if verdict and not verdict.unspecified:
            exact = functools.cache(lambda: evaluator.run(inputs, wide=True))
            if found := _first_difference(results, values, exact):
                on_reference = program.compile(REFERENCE)(**inputs)
                in_front = _first_difference(on_reference, values, exact)
                stage = "the import or simplification" if in_front else "fusion or the memory plan"
                levels = {x.op_type for node in evaluator.nodes for x in evaluator.within(node)}
                if levels := levels & _QUANTISING:
                    verdict = replace(verdict, unspecified=(*sorted(levels),))
                else:
                    verdict = replace(verdict, stage=stage, difference=found)
        if quantize is None:
            return verdict
        small = quantised(program, quantize)
        error = _error(small.compile(target)(**inputs), values)
        return replace(verdict, layers=small._snapshot.layers, error=error)


def _node_by_node(evaluator: Evaluator, values: Mapping[str, Any], target: str) -> Verdict:
    checked, unspecified, constants = 0, dict[str, None](), {*evaluator.weights}
    for node in evaluator.nodes:
        operands = {name: values[name] for name in operands_of(node) if name in values}
        if drawing := [x.op_type for x in evaluator.within(node) if _draws(x, values)]:
            unspecified |= dict.fromkeys(drawing)
            continue
        # A shape is a constant here, as it is a size in the whole program.
        is_constant = node.op_type in ("Shape", "Size") or operands.keys() <= constants
        constants.update(node.output if is_constant else ())
        if node.op_type == "Constant" or not all(type(x) is np.ndarray for x in operands.values()):
            continue
        compare = functools.partial(_compared, evaluator, node, operands, constants, values)
        try:
            found = compare(REFERENCE if is_constant else target)
        except UnsupportedError:  # Its rule needs to know more of an operand than its value.
            continue
        checked += 1
        if found:
            stage = stage_of_op(target, is_constant or bool(compare(REFERENCE)))
            return OnnxVerdict(checked, stage, found, node.op_type, f"<{node_title(node)}>")
    return OnnxVerdict(checked, unspecified=(*unspecified,))


def _draws(node: onnx.NodeProto, values: Mapping[str, Any]) -> bool:
    if node.op_type == "Dropout" and any(node.input[2:]):
        return bool(values.get(node.input[2], True))
    return node.op_type in _RANDOM


def _compared(
    evaluator: Evaluator,
    node: onnx.NodeProto,
    operands: Mapping[str, Array],
    constants: set[str],
    values: Mapping[str, Any],
    target: str,
) -> str | None:
    inputs = {name: x for name, x in operands.items() if name not in constants}
    proto = evaluator.alone(node, operands)
    del proto.graph.output[:]
    proto.graph.output.extend(
        onnx.ValueInfoProto(name=x) for x in node.output if x and x in evaluator.read
    )
    for k, (name, x) in reversed([*enumerate(operands.items())]):
        if name in constants:
            del proto.graph.input[k]
            proto.graph.initializer.append(onnx.numpy_helper.from_array(x, name))
    try:
        snapshot = imported(Model(proto, evaluator.title, None), (), inputs).snapshot
        results = Program(snapshot).compile(target)(**inputs)
    except InternalError as error:
        return str(error)
    exact = functools.cache(lambda: evaluator.step(node, operands, wide=True))
    return _first_difference(results, values, exact, slack=node.op_type in _QUANTISING)


def _tensors(x: Any) -> list[Array]:
    """Those of a sequence, or the one. The evaluator holds an optional as a list too."""
    return [y for item in x for y in _tensors(item)] if isinstance(x, list) else [x]


def _first_difference(
    results: Mapping[str, Any],
    values: Mapping[str, Any],
    exact: Callable[[], Mapping[str, Any]],
    slack: int = 0,
) -> str | None:
    """`exact` gives the values in float64. `slack` is how far apart integers may be."""
    for name, x in results.items():
        ours, theirs = _tensors(x), _tensors(values[name])
        if len(ours) != len(theirs):
            return f"{name!r} has {len(ours)} tensors, not {len(theirs)}"
        for k, pair in enumerate(zip(ours, theirs, strict=True)):

            def truth(name: str = name, k: int = k) -> Array:
                return _tensors(exact()[name])[k]

            if found := _difference(*pair, truth, slack):
                return f"{name!r} {found}"
    return None


def _difference(got: Array, wanted: Array, exact: Callable[[], Array], slack: int) -> str | None:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype}{[*got.shape]}, not {wanted.dtype}{[*wanted.shape]}"
    ours, theirs = widened(got), widened(wanted)
    if is_float(got):
        tolerances = _TOLERANCES.get(DType.of(got), _BFLOAT16_TOLERANCE)
        differs = ~np.isclose(ours, theirs, *tolerances, equal_nan=True)
    else:
        differs = abs(got.astype(float) - wanted) > slack if slack else got != wanted
    if not differs.any():
        return None
    finite = np.isfinite(theirs)
    if is_float(got) and finite[differs].all() and (truth := exact()).shape == got.shape:
        errors = (abs(x[finite] - truth[finite]).max() for x in (ours, theirs))
        if is_rounding(next(errors), next(errors), abs(truth[finite]).max()):
            return None
    at = [*map(int, np.unravel_index(np.argmax(differs), got.shape))]
    return (
        f"has {differs.sum():,} of {got.size:,} elements wrong, the first at {at}:"
        f" {got[(*at,)]!s}, not {wanted[(*at,)]!s}"
    )


def _error(results: Mapping[str, Any], values: Mapping[str, Any]) -> float:
    """The root mean square of the float results' differences, over that of the evaluator's."""
    wrong = whole = 0.0
    both = (_tensors([side[name] for name in results]) for side in (results, values))
    for got, wanted in zip(*both, strict=False):
        if is_float(wanted) and got.shape == wanted.shape:
            ours, theirs = (widened(x)[np.isfinite(widened(wanted))] for x in (got, wanted))
            wrong, whole = wrong + np.square(ours - theirs).sum(), whole + np.square(theirs).sum()
    return float(np.sqrt(wrong / max(whole, 1e-300)))
