"""Random ops, from the counter-based generator in `rushlight.ops.random`."""

import functools
import math
from collections.abc import Callable
from typing import Any

from rushlight import ops
from rushlight.frontend.torch.rules.registry import Checker, aten, rule
from rushlight.frontend.torch.trace import dropout
from rushlight.ir import DType, Size, TensorType, Value
from rushlight.ops import Operand, add, mul
from rushlight.ops.indexing import in_order
from rushlight.ops.random import PRECISION, Draws, Stream


def _drawn(
    function: Callable[..., Any], *args: Any, out: TensorType, stream: Stream, has_generator: bool
) -> Any:
    """The rule for `function(draws, dtype, *args)`. A user's `Generator` is left to PyTorch."""
    if has_generator:
        return NotImplemented
    result = function(Draws(stream, out.shape), out.dtype, *args)
    return ops.convert(result, out.dtype) if isinstance(result, Value) else result


def _scaled(x: Value, offset: Operand, scale: Operand) -> Value:
    return add(mul(x, ops.as_value(scale, x.dtype)), ops.as_value(offset, x.dtype))


def _bernoulli(draws: Draws, probability: Operand) -> Value:
    wide = isinstance(probability, Value) and probability.rank and probability.dtype is DType.f64
    chance = draws.uniform(DType.f64 if wide else DType.f32)
    return ops.lt(chance, ops.as_value(probability, chance.dtype))


def _uniform(draws: Draws, dtype: DType, _like: Value, low: float, high: float, *_: Any) -> Value:
    result = ops.convert(_scaled(draws.uniform(dtype), low, high - low), dtype)
    return ops.select(ops.eq(result, high), low, result)  # Rounding must not reach the end.


def _random_bits(draws: Draws, dtype: DType, low: Size = 0, high: Size | None = None) -> Any:
    most = 2 ** PRECISION[dtype] if dtype.is_float else int(dtype.limits[1])
    if high is None and (low, most) == (-(2**63), 2**63 - 1):
        return ops.convert(draws.bits(), DType.i64)
    end = most + 1 if high is None else high
    return draws.between(low, end) if most < 2**63 else NotImplemented


def _below(draws: Draws, _dtype: DType, _like: Value, high: Size, *_: Any) -> Value:
    return draws.between(0, high)


def _between(draws: Draws, _dtype: DType, _like: Value, low: Size, high: Size, *_: Any) -> Value:
    return draws.between(low, high)


def _normal(draws: Draws, dtype: DType, mean: Operand, std: Operand, *_: Any) -> Value:
    return _scaled(draws.normal(dtype), mean, std)


def _geometric(draws: Draws, dtype: DType, _like: Value, p: float, *_: Any) -> Value:
    waits = draws.exponential(DType.f64 if dtype is DType.f64 else DType.f32)
    return ops.pointwise("ceil", mul(waits, -1 / math.log1p(-p)))


def _cauchy(
    draws: Draws, dtype: DType, _like: Value, median: float, scale: float, *_: Any
) -> Value:
    angle = mul(add(draws.uniform(dtype.compute), -0.5), math.pi)
    return _scaled(ops.pointwise("tan", angle), median, scale)


def _dropout(draws: Draws, dtype: DType, x: Value, p: Operand, train: bool | None) -> list[Value]:
    if train is False:
        return [x, ops.full(x.shape, True, DType.bool)]
    share = ops.sub(1, ops.as_value(p, DType.f64))
    kept, factor = _bernoulli(draws, share), ops.select(ops.eq(share, 0), 0, ops.div(1, share))
    return [masked_scale(x, kept, factor, out=TensorType(dtype, x.shape)), kept]


def _fused_dropout(draws: Draws, dtype: DType, x: Value, share: Operand, _: Any) -> list[Value]:
    """`share` is the probability that an element is kept."""
    result, kept = _dropout(draws, dtype, x, ops.sub(1, ops.as_value(share, DType.f64)), True)
    return [result, ops.convert(kept, DType.u8)]


@rule(aten.native_dropout_backward, aten._masked_scale)
def masked_scale(x: Value, kept: Value, factor: Operand, *, out: TensorType) -> Value:
    wide = out.dtype.compute
    passed = mul(ops.convert(x, wide), ops.convert(kept, wide))
    return ops.convert(mul(passed, ops.as_value(factor, wide)), out.dtype)


def _rrelu(draws: Draws, dtype: DType, x: Value, noise: Value, *settings: Any) -> list[Value]:
    low, high, training, _ = settings
    slope = _scaled(draws.uniform(dtype.compute), low, high - low) if training else (low + high) / 2
    factors = ops.select(ops.le(x, 0), ops.as_value(slope, dtype.compute), 1)
    result = ops.convert(mul(ops.widen(x), factors), dtype)
    return [result, ops.convert(factors, noise.dtype) if training else noise]


_TABLE: dict[tuple[Any, ...], Callable[..., Any]] = {
    (aten.rand, aten.rand_like): lambda d, dtype, *_: d.uniform(dtype),
    (aten.randn, aten.randn_like): lambda d, dtype, *_: d.normal(dtype),
    (aten.uniform,): _uniform,
    (aten.normal,): _normal,
    (aten.normal_functional,): lambda d, dtype, _x, *args: _normal(d, dtype, *args),
    (aten.log_normal,): lambda d, dtype, _x, *args: ops.exp(_normal(d, dtype, *args)),
    (aten.exponential,): lambda d, dtype, _x, rate, _: ops.div(d.exponential(dtype), rate),
    (aten.geometric,): _geometric,
    (aten.cauchy,): _cauchy,
    (aten.bernoulli.default,): lambda d, _dtype, p, _: _bernoulli(d, p),
    (aten.bernoulli.p, aten.bernoulli.Tensor): lambda d, _dtype, _x, p, _: _bernoulli(d, p),
    (aten.randint.default, aten.randint.generator): lambda d, _dtype, high, *_: d.between(0, high),
    (aten.randint.low, aten.randint.low_generator): lambda d, _dtype, low, high, *_: d.between(
        low, high
    ),
    (aten.randint_like.default, aten.randint_like.generator, aten.random.to): _below,
    (aten.randint_like.low_dtype, aten.randint_like.low_generator_dtype): _between,
    (aten.random.default,): lambda d, dtype, *_: _random_bits(d, dtype),
    (getattr(aten.random, "from"),): lambda d, dtype, _x, *args: _random_bits(d, dtype, *args[:2]),
    (aten.randperm,): lambda d, *_: in_order(ops.convert(d.bits(), DType.i64))[1],
    (aten.native_dropout,): _dropout,
    (aten._fused_dropout,): _fused_dropout,
    (aten.rrelu_with_noise_functional,): _rrelu,
}
for _overloads, _function in _TABLE.items():
    rule(*_overloads)(functools.partial(_drawn, _function))


@rule(dropout.UNIFORM)
def seeded_uniform(seed: Value, _shape: Any, *, out: TensorType) -> Value:
    return Draws(lambda: (seed, 0), out.shape).uniform(DType.f32)


@rule(aten.multinomial)
def multinomial(
    weights: Value, *rest: Any, out: TensorType, stream: Stream, has_generator: bool, check: Checker
) -> Any:
    count, replacement, _generator = rest
    if has_generator:
        return NotImplemented
    weights = ops.widen(weights)
    problem = "probability tensor contains either `inf`, `nan` or element < 0"
    check(ops.and_(ops.ge(weights, 0), ops.lt(weights, math.inf)), RuntimeError, problem)
    problem = "invalid multinomial distribution (sum of probabilities <= 0)"
    check(ops.gt(ops.reduce(weights, "max", [-1]), 0), RuntimeError, problem)
    if not replacement or count == 1:  # The top k of weight / Exp(1), as in eager.
        times = Draws(stream, weights.shape).exponential(weights.dtype)
        return in_order(ops.div(weights, times), count, descending=True)[1]
    return Draws(stream, out.shape).categorical(weights)
