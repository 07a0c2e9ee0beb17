"""Softmax and the normalisation layers."""

import math
from collections.abc import Sequence
from typing import Any

from rushlight.frontend.rules.registry import aten, rule
from rushlight.ir import ops
from rushlight.ir.composites import MeanVar, Softmax
from rushlight.ir.graph import Value, apply, make_node
from rushlight.ir.sizes import Size
from rushlight.ir.types import TensorType


@rule(aten._softmax)
def softmax(x: Value, dim: int, _to_float: Any, *, out: TensorType) -> Value:
    wide = ops.reshape(ops.convert(x, out.dtype.compute), x.shape or (1,))
    result = apply(Softmax(ops.axis_of(dim, x.rank)), wide)
    return ops.reshape(ops.convert(result, out.dtype), out.shape)


@rule(aten._safe_softmax)
def safe_softmax(x: Value, dim: int, _dtype: Any, *, out: TensorType) -> Value:
    x = ops.convert(x, out.dtype)
    hidden = ops.eq(ops.reduce(ops.widen(x), "max", [dim], keep=True), -math.inf)
    return ops.select(hidden, 0, softmax(x, dim, False, out=out))


@rule(aten._log_softmax)
def log_softmax(x: Value, dim: int, _to_float: bool, *, out: TensorType) -> Value:
    wide = ops.widen(x)
    shifted = ops.sub(wide, ops.reduce(wide, "max", [dim], keep=True))
    total = ops.reduce(ops.exp(shifted), "add", [dim], keep=True)
    return ops.convert(ops.sub(shifted, ops.log(total)), out.dtype)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is not None:
        x = ops.mul(x, ops.convert(weight, x.dtype))
    return x if bias is None else ops.add(x, ops.convert(bias, x.dtype))


def _reciprocal_deviation(variance: Value, eps: float) -> Value:
    return ops.div(1, ops.sqrt(ops.add(variance, eps)))


@rule(aten.native_layer_norm)
def layer_norm(
    x: Value,
    shape: Sequence[Size],
    weight: Value | None,
    bias: Value | None,
    eps: float,
    *,
    outs: list[TensorType],
) -> list[Value]:
    wide, axes = ops.widen(x), tuple(range(x.rank - len(shape), x.rank))
    mean, variance = (ops.unsqueeze(m, *axes) for m in make_node(MeanVar(axes), wide).results)
    scale = _reciprocal_deviation(variance, eps)
    results = _affine(ops.mul(ops.sub(wide, mean), scale), weight, bias), mean, scale
    return [ops.convert(result, out.dtype) for result, out in zip(results, outs, strict=True)]


@rule(aten.native_batch_norm)
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    training: bool,
    _momentum: float,
    eps: float,
    *,
    outs: list[TensorType],
) -> list[Value]:
    wide, others = ops.widen(x), (0, *range(2, x.rank))
    if training:
        mean, variance = make_node(MeanVar(others), wide).results
    mean, variance = ops.convert(mean, wide.dtype), ops.convert(variance, wide.dtype)
    deviation = _reciprocal_deviation(variance, eps)
    # Like eager, fold all that belongs to a channel into one scale and one shift.
    scale = _affine(deviation, weight, None)
    shift = _affine(ops.neg(ops.mul(mean, scale)), None, bias)
    result = _affine(wide, ops.unsqueeze(scale, *others), ops.unsqueeze(shift, *others))
    saved = [
        ops.convert(statistic, out.dtype) if training else ops.full(out.shape, 0, out.dtype)
        for statistic, out in zip((mean, deviation), outs[1:], strict=True)
    ]
    return [ops.convert(result, x.dtype), *saved]


@rule(aten._native_batch_norm_legit_no_training)
def batch_norm_in_eval(*args: Any, outs: list[TensorType]) -> list[Value]:
    x, weight, bias, mean, variance, momentum, eps = args
    return batch_norm(x, weight, bias, mean, variance, False, momentum, eps, outs=outs)
