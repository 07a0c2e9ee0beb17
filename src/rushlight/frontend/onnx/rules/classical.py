"""The optimisers of ai.onnx.preview.training, and the preprocessors of ai.onnx.ml."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, rule
from rushlight.frontend.onnx.rules.movement import gather
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import DType, Value
from rushlight.ops import add, div, mul, sub

_TRAINING, _ML = "ai.onnx.preview.training", "ai.onnx.ml"


def _optimised(
    update: Callable[..., Sequence[Value]],
    rate: Value,
    tensors: Sequence[Value],
    groups: int,
    decay: float,
) -> list[Value]:
    """`tensors` has all the parameters, all their gradients, and then each kind of state."""
    count, results = len(tensors) // groups, []
    if not count or len(tensors) % groups:
        raise InvalidError(f"it needs {groups} tensors for each parameter")
    for x, gradient, *state in (tensors[k::count] for k in range(count)):
        regularised = add(mul(x, decay), gradient)
        results.append(update(ops.convert(rate, x.dtype), x, regularised, *state))
    return [*itertools.chain(*zip(*results, strict=True))]


@rule("Adagrad", domain=_TRAINING)
def adagrad(
    rate: Value,
    steps: Value,
    *tensors: Value,
    decay_factor: float = 0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
) -> list[Value]:
    def update(rate: Value, x: Value, gradient: Value, squares: Value) -> list[Value]:
        squares = add(squares, mul(gradient, gradient))
        return [sub(x, div(mul(rate, gradient), add(ops.sqrt(squares), epsilon))), squares]

    rate = div(rate, add(mul(ops.convert(steps, rate.dtype), decay_factor), 1))
    return _optimised(update, rate, tensors, 3, norm_coefficient)


@rule("Adam", domain=_TRAINING)
def adam(
    rate: Value,
    steps: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
    norm_coefficient_post: float = 0,
) -> list[Value]:
    def update(rate: Value, x: Value, gradient: Value, mean: Value, squares: Value) -> list[Value]:
        mean = add(mul(mean, alpha), mul(gradient, 1 - alpha))
        squares = add(mul(squares, beta), mul(mul(gradient, gradient), 1 - beta))
        x = sub(x, div(mul(rate, mean), add(ops.sqrt(squares), epsilon)))
        return [mul(x, 1 - norm_coefficient_post), mean, squares]

    first, second = (sub(1, ops.power(x, ops.convert(steps, rate.dtype))) for x in (alpha, beta))
    rate = ops.select(ops.gt(steps, 0), div(mul(rate, ops.sqrt(second)), first), rate)
    return _optimised(update, rate, tensors, 4, norm_coefficient)


@rule("Momentum", domain=_TRAINING)
def momentum(
    rate: Value,
    steps: Value,
    *tensors: Value,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Value]:
    if mode not in ("standard", "nesterov"):
        raise InvalidError(f"the mode is {mode!r}")

    def update(rate: Value, x: Value, gradient: Value, speed: Value) -> list[Value]:
        speed = add(mul(speed, alpha), ops.select(ops.gt(steps, 0), mul(gradient, beta), gradient))
        move = speed if mode == "standard" else add(gradient, mul(speed, alpha))
        return [sub(x, mul(rate, move)), speed]

    return _optimised(update, rate, tensors, 3, norm_coefficient)


@rule("Binarizer", domain=_ML)
def binarizer(x: Value, *, threshold: float = 0) -> Value:
    bound = threshold if x.dtype.is_float else np.floor(threshold)
    return ops.convert(ops.gt(x, float(bound)), x.dtype)


@rule("ArrayFeatureExtractor", domain=_ML)
def features(x: Value, indices: Value, *, node: Context) -> Value:
    """A vector counts as one row."""
    rows = ops.unsqueeze(x, 0) if x.rank == 1 else x
    return gather(rows, ops.flatten(indices), axis=-1, node=node)


@rule("Scaler", domain=_ML)
def scaler(
    x: Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,), node: Context
) -> Value:
    dtype = DType.f64 if x.dtype is DType.f64 else DType.f32
    shift, factor = (node.state.constant(np.asarray(y, dtype.numpy)) for y in (offset, scale))
    return ops.convert(mul(sub(ops.convert(x, dtype), shift), factor), DType.f32)


@rule("Normalizer", domain=_ML)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    x = ops.convert(x, DType.f32)
    if (terms := {"MAX": x, "L1": ops.absolute(x), "L2": mul(x, x)}.get(norm)) is None:
        raise InvalidError(f"the norm is {norm!r}")
    total = ops.reduce(terms, "max" if norm == "MAX" else "add", [-1], keep=True)
    return div(x, ops.select(ops.eq(total, 0), 1, ops.sqrt(total) if norm == "L2" else total))
