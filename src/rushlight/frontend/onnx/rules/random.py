"""Ops that draw random numbers. Their streams are Rushlight's own."""

from collections.abc import Sequence

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, rule
from rushlight.frontend.onnx.tensors import InvalidError, dtype_of
from rushlight.ir import DType, Value


def _like(x: Value, dtype: int | None) -> DType:
    if not (chosen := x.dtype if dtype is None else dtype_of(dtype)).is_float:
        raise InvalidError(f"it cannot draw {chosen}")
    return chosen


@rule("RandomNormalLike")
def normal_like(
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
    node: Context,
) -> Value:
    drawn = node.draws(x.shape, seed).normal(chosen := _like(x, dtype))
    return ops.convert(ops.add(ops.mul(drawn, scale), mean), chosen)


@rule("RandomUniformLike")
def uniform_like(
    x: Value,
    *,
    dtype: int | None = None,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
    node: Context,
) -> Value:
    drawn = node.draws(x.shape, seed).uniform(chosen := _like(x, dtype))
    return ops.convert(ops.add(ops.mul(drawn, high - low), low), chosen)


def _template(shape: Sequence[int], node: Context) -> Value:
    return ops.full([*map(node.extent, shape)], 0, DType.f32)


@rule("RandomNormal")
def normal(
    *,
    shape: Sequence[int],
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
    node: Context,
) -> Value:
    like = _template(shape, node)
    return normal_like(like, dtype=dtype, mean=mean, scale=scale, seed=seed, node=node)


@rule("RandomUniform")
def uniform(
    *,
    shape: Sequence[int],
    dtype: int | None = None,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
    node: Context,
) -> Value:
    like = _template(shape, node)
    return uniform_like(like, dtype=dtype, low=low, high=high, seed=seed, node=node)


@rule("Bernoulli")
def bernoulli(
    x: Value, *, dtype: int | None = None, seed: float | None = None, node: Context
) -> Value:
    """ONNX's own function body gives 1 with the probability `1 - x`, against its description."""
    drawn = node.draws(x.shape, seed).uniform(x.dtype.compute)
    return ops.convert(ops.lt(drawn, ops.widen(x)), x.dtype if dtype is None else dtype_of(dtype))


@rule("Multinomial")
def multinomial(
    logits: Value,
    *,
    dtype: int | None = None,
    sample_size: int = 1,
    seed: float | None = None,
    node: Context,
) -> Value:
    logits = ops.widen(logits)
    weights = ops.exp(ops.sub(logits, ops.reduce(logits, "max", [1], keep=True)))
    draws = node.draws((logits.shape[0], node.extent(sample_size)), seed)
    return ops.convert(draws.categorical(weights), DType.i32 if dtype is None else dtype_of(dtype))


@rule("Dropout")
def dropout(
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    node: Context,
) -> list[Value]:
    if training_mode is None or node.state.known(training_mode) == [0]:
        return [x, ops.full(x.shape, 1, x.dtype if node.opset < 10 else DType.bool)]
    dtype = x.dtype.compute
    share = ops.as_value(0.5 if ratio is None else ops.reshape(ratio, ()), dtype)
    share = ops.select(ops.reshape(training_mode, ()), share, 0)
    fits = ops.and_(ops.ge(share, 0), ops.lt(share, 1))
    node.check(fits, RuntimeError, "the ratio of a dropout is not in [0, 1)")
    kept = ops.ge(node.draws(x.shape, seed).uniform(dtype), share)
    factors = ops.select(kept, ops.div(1, ops.sub(1, share)), 0)
    return [ops.convert(ops.mul(ops.widen(x), factors), x.dtype), kept]
