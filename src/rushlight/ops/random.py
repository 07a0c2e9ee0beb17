"""A counter-based random generator. Each element's bits are a hash of a seed, a stream's number
and its position, so draws need no state, fuse, and do not depend on the number of threads."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from rushlight import ops
from rushlight.ir import DType, Size, Value, sizes
from rushlight.ops import Operand, add, mul
from rushlight.ops.polynomials import fitted

Stream: TypeAlias = Callable[[], tuple[Operand, int]]
"""Gives a seed, and a number that no other user of that seed gets."""
GOLDEN = 0x9E3779B97F4A7C15
MIXING = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
"""The shift and the factor of each of SplitMix64's rounds."""
PRECISION = {DType.f16: 11, DType.bf16: 8, DType.f32: 24, DType.f64: 53}


def _high(bits: Value, dropped: int) -> Value:
    return ops.pointwise("shift_right", bits, dropped)


def hashed(start: Operand, counter: Operand) -> Value:
    """SplitMix64's output at this step from this state."""
    bits = add(ops.as_value(start, DType.u64), mul(ops.as_value(counter, DType.u64), GOLDEN))
    for shift, factor in MIXING:
        bits = mul(ops.xor(bits, _high(bits, shift)), factor)
    return bits


def _fraction(bits: Value, dtype: DType) -> Value:
    precision = PRECISION[dtype]
    whole = ops.convert(_high(bits, 64 - precision), DType.i32 if precision < 32 else DType.i64)
    return mul(ops.convert(whole, dtype.compute), 2.0**-precision)


def _half_turn_cosine(fraction: float) -> float:
    return math.cos(math.pi * fraction)


class Draws:
    """The random numbers of one op. Each request gives new ones."""

    def __init__(self, stream: Stream, shape: Sequence[Size]) -> None:
        self._stream, self._shape = stream, tuple(shape)

    def bits(self) -> Value:
        start = hashed(*self._stream())
        positions = ops.reshape(ops.iota([sizes.product(self._shape)]), self._shape)
        return hashed(start, positions)

    def uniform(self, dtype: DType) -> Value:
        """Draws in [0, 1), on a grid that `dtype` holds exactly, in its compute dtype."""
        return _fraction(self.bits(), dtype)

    def exponential(self, dtype: DType) -> Value:
        """Exponential draws of rate 1, which are never zero."""
        half_step = 2.0 ** -(PRECISION[dtype.compute] + 1)
        return ops.neg(ops.log1p(ops.neg(ops.maximum(self.uniform(dtype.compute), half_step))))

    def normal(self, dtype: DType) -> Value:
        """Box and Muller's transform. Unless it is for f64, one hash has bits enough."""
        dtype, bits = dtype.compute, self.bits()
        others = self.bits() if dtype is DType.f64 else ops.pointwise("shift_left", bits, 32)
        half_step = 2.0 ** -(PRECISION[dtype] + 1)
        radius = ops.sqrt(mul(ops.log(add(_fraction(bits, dtype), half_step)), -2))
        return mul(radius, fitted(_fraction(others, dtype), _half_turn_cosine, 0, 1))

    def categorical(self, weights: Value) -> Value:
        """Positions along the last axis, drawn with replacement in proportion to the weights."""
        totals = ops.scan(ops.convert(weights, DType.f64), "add", weights.rank - 1)
        whole = ops.slice_axis(totals, -1, weights.shape[-1] - 1, 1)
        found = ops.search_sorted(totals, mul(self.uniform(DType.f64), whole))
        return ops.minimum(found, weights.shape[-1] - 1)  # TOSA's f32 can round a draw up to 1.

    def between(self, low: Size, high: Size) -> Value:
        span = ops.as_value(high - low, DType.u64)
        return add(ops.convert(ops.rem(self.bits(), span), DType.i64), low)
