"""Interpolation along one axis, which is counted from the end. Positions are clamped."""

import functools
from typing import TypeAlias

from rushlight import ops
from rushlight.ir import Value
from rushlight.ops import add, mul, sub
from rushlight.ops.windows import along, take

Taps: TypeAlias = list[tuple[Value, Value]]
"""Positions to read, each with its weight."""


def keys_cubic(distance: Value, a: float) -> Value:
    """Keys' cubic kernel, for distances up to 2."""
    near = add(mul(mul(sub(mul(distance, a + 2), a + 3), distance), distance), 1)
    far = sub(mul(add(mul(sub(mul(distance, a), 5 * a), distance), 8 * a), distance), 4 * a)
    return ops.select(ops.lt(distance, 1), near, far)


def blended(x: Value, axis: int, taps: Taps) -> Value:
    return functools.reduce(add, [mul(take(x, axis, at), along(w, axis)) for at, w in taps])


def filtered(x: Value, axis: int, places: Value, weights: Value) -> Value:
    """As `blended`, for any number of taps: the positions and weights are `[width, count]`."""
    # A tap with no weight lies outside the kernel, where not even a NaN counts.
    taps, outside = take(x, axis, places), along(ops.eq(weights, 0), axis)
    return ops.reduce(ops.select(outside, 0, mul(taps, along(weights, axis))), "add", [axis - 1])
