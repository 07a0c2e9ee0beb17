"""Finds upper bounds for the sizes that a graph defines itself, such as the length of `nonzero`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rushlight.errors import InputError
from rushlight.ir import DType, Graph, Size, Symbol, Value
from rushlight.ir import primitives as p
from rushlight.ir.binding import inline
from rushlight.ir.effects import AsSize
from rushlight.ir.pointwise import Convert, Map, Select
from rushlight.ir.sizes import Bound, bounds, product, substitute

LARGEST_SIZE = 2**31 - 1
"""StableHLO reads and sets a dynamic size as an i32."""
_ANY = -math.inf, math.inf
_MONOTONIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": lambda a, b: a * b if a and b else 0,
    "div": operator.truediv,
    "min": min,
    "max": max,
    "sqrt": lambda x: math.sqrt(max(x, 0)),
    "pow": np.float_power,
    **{name: getattr(np, name) for name in ("trunc", "floor", "ceil", "round")},
}
"""Functions whose extremes lie at the corners of their operands' ranges. For a quotient or a power,
the second operand must be positive."""


def bound(size: Size) -> int:
    """The length of the axis that holds this size when it is padded."""
    return size if isinstance(size, int) else max(int(size.high), 1)


def with_bounded_sizes(graph: Graph) -> Graph:
    """Narrows the range of each unbacked symbol. Raises `InputError` for a size with no bound."""
    narrowed: dict[Symbol, Any] = {}
    for node in graph.walk():
        if isinstance(node.op, AsSize) and isinstance(old := node.op.size, Symbol):
            high = _range(node.operands[0], narrowed, depth=16)[1]
            if high < old.high:
                high = int(max(math.ceil(high), old.low))
                narrowed[old] = Symbol(old.name, old.low, high, old.hint)
    graph = Graph.of(graph.symbols, graph.inputs, *inline(graph, graph.inputs, narrowed))
    advice = "give each Dim a max, and have the model check a bound on each data-dependent size"
    for node in graph.walk():
        where = f"{node.source.op} at {node.source}" if node.source else "the program"
        for size in (size for x in node.results for size in x.shape):
            require_bound(size, f"the size {size} in {where}", advice)
    return graph


def require_bound(size: Size, what: str, advice: str) -> None:
    if not isinstance(size, int) and size.high > LARGEST_SIZE:
        raise InputError(f"bounded=True needs a bound below 2**31 for {what}: {advice}")


def _range(x: Value, narrowed: Mapping[Symbol, Size], depth: int) -> tuple[Bound, Bound]:
    """Bounds on every element, as far as `depth` nodes back can tell."""
    if x.dtype is DType.bool:
        return 0, 1
    least, greatest = _ANY if x.dtype.is_float else x.dtype.limits
    low, high = _unwrapped_range(x, narrowed, depth) if depth else _ANY
    if x.dtype.is_float:
        return (low, high) if x.dtype is DType.f64 else _ANY
    if x.dtype is not DType.i64 and not least <= low <= high <= greatest:
        return least, greatest
    return np.floor(low).item(), np.ceil(high).item()


def _unwrapped_range(x: Value, narrowed: Mapping[Symbol, Size], depth: int) -> tuple[Bound, Bound]:
    def of(operand: Value) -> tuple[Bound, Bound]:
        return _range(operand, narrowed, depth - 1)

    match x.op:
        case p.Constant(array=array) if array.size and np.isfinite(array).all():
            return float(array.min()), float(array.max())
        case p.SizeValue(size):
            low, high = bounds(substitute(size, narrowed))
            return float(low), float(high)
        case Convert() | p.Broadcast() | p.Reshape() | p.ShapeCast() | p.Transpose() | p.Slice():
            return of(x.operands[0])
        case Select():
            lows, highs = zip(*map(of, x.operands[1:]), strict=True)
            return min(lows), max(highs)
        case p.Reduce("max", _):
            return -math.inf, of(x.operands[0])[1]
        case p.Reduce("add", axes):
            count = substitute(product(x.operands[0].shape[axis] for axis in axes), narrowed)
            return _corners("mul", (0, bounds(count)[1]), of(x.operands[0]))
        case Map(function) if function in _MONOTONIC:
            return _corners(function, *map(of, x.operands))
    return _ANY


def _corners(function: str, *ranges: tuple[Bound, Bound]) -> tuple[Bound, Bound]:
    first, *rest = ranges
    if function in ("div", "pow") and (rest[0][0] <= 0 or first[0] < 0):
        return _ANY
    pairs = [(a, b) for a in first for b in rest[0]] if rest else [(a,) for a in first]
    with np.errstate(all="ignore"):
        values = [float(_MONOTONIC[function](*pair)) for pair in pairs]
    return _ANY if any(map(math.isnan, values)) else (min(values), max(values))
