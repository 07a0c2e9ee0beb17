"""Narrows 64-bit types to 32 bits, for targets that lack them; a range analysis guides it."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from rushlight import ops
from rushlight.ir import DType, Graph, Node, Value, make_node, sizes
from rushlight.ir import primitives as p
from rushlight.ir.control import Control
from rushlight.ir.pointwise import Bitcast, Convert, Map, Select
from rushlight.passes.expansions import arithmetic
from rushlight.passes.expansions.doubling import LONGEST_AXIS
from rushlight.passes.rewrite import Replacement, rewrite

Range: TypeAlias = tuple[float, float]

_MOST_ELEMENTS = 2**40


class Ranges:
    """Interval analysis: bounds on the elements that are not NaN. It sees the nodes in order."""

    def __init__(self) -> None:
        self._found: dict[Value, Range] = {}

    def of(self, value: Value) -> Range:
        return self._found.get(value, value.dtype.limits)

    def infer(self, node: Node) -> bool:
        """Bound a node's result, and say whether that was done. If so, it does not overflow."""
        if len(node.results) == 1 and (found := _range(node, [*map(self.of, node.operands)])):
            (result,) = node.results
            if result.dtype.is_float or _within(found, result.dtype):
                self._found[result] = found
                return True
        return False


def is_discontinuous(node: Node) -> bool:
    """Whether the last bit of an operand can change the node's result by much."""
    if isinstance(node.op, Convert):
        return not node.op.dtype.is_float
    return isinstance(node.op, Map) and node.op.function in ("floor", "ceil", "eq", "lt", "le")


def retyped(node: Node, wide: DType, narrow: DType) -> Replacement:
    """The node on narrow operands, between conversions that cancel those of its neighbours."""
    types = [x.dtype for x in node.operands + node.results]
    match node.op:
        case _ if wide not in types or node.op.has_effect:
            return None
        case p.Constant(array=array):
            return ops.convert(ops.constant(narrow.cast(array)), wide)
        case Convert(dtype):
            halfway = narrow in types
            return None if halfway else ops.convert(ops.convert(node.operands[0], narrow), dtype)
        case p.Gather(axes) | p.Scatter(axes):
            data = len(node.operands) - len(axes)
        case p.Iota() | p.SizeValue() | Bitcast() | Control():
            return None
        case _:
            data = len(node.operands)
    if wide not in types[:data]:
        return None
    operands = [ops.convert(x, narrow) if x.dtype is wide else x for x in node.operands[:data]]
    results = make_node(node.op, *operands, *node.operands[data:]).results
    return [ops.convert(new, old.dtype) for new, old in zip(results, node.results, strict=True)]


def demote_floats(graph: Graph) -> Graph:
    """Compute f64 in f32, which changes results. The conversions that are left simplify away."""
    return rewrite(graph, lambda node: retyped(node, DType.f64, DType.f32))


def narrow_integers(graph: Graph) -> Graph:
    """Compute in i32 the i64 values that are sure to fit, and drop the redundant clamps."""
    ranges = Ranges()

    def fits(value: Value) -> bool:
        return value.dtype is not DType.i64 or _within(ranges.of(value), DType.i32)

    def rule(node: Node) -> Replacement:
        known, bounded = [*map(ranges.of, node.operands)], ranges.infer(node)
        if node.op in (Map("min"), Map("max")) and not node.results[0].dtype.is_float:
            for low, high in ((0, 1), (1, 0)):
                if known[low][1] <= known[high][0]:
                    return node.operands[low if node.op == Map("min") else high]
        picks = isinstance(node.op, p.Gather | p.Scatter)
        values = node.operands[:1] if picks else node.operands
        if all(map(fits, values + node.results)) and (new := retyped(node, DType.i64, DType.i32)):
            return new
        if bounded and arithmetic.may_be_out_of_range(node):
            # The bounds say nothing of NaN, whose integer must be small too for a clamp to go.
            return arithmetic.float_to_integer(node.operands[0], node.results[0].dtype, 0.0)
        return None

    return rewrite(graph, rule)


def _within(span: Range, dtype: DType) -> bool:
    return dtype.limits[0] <= span[0] and span[1] <= dtype.limits[1]


def _size_range(size: sizes.Size) -> Range:
    low, high = sizes.bounds(size)
    return (low, LONGEST_AXIS // 2) if high == math.inf and low > -math.inf else (low, high)


def most_terms(shape: sizes.Shape, axes: Sequence[int]) -> int:
    """A bound on the number of elements that a reduction combines into each result."""
    return int(min(_size_range(sizes.product(shape[axis] for axis in axes))[1], _MOST_ELEMENTS))


def _hull(numbers: list[float]) -> Range | None:
    return None if any(map(math.isnan, numbers)) else (min(numbers), max(numbers))


def _range(node: Node, known: list[Range]) -> Range | None:
    """Bounds on the elements of a node's result that are not NaN, if it does not wrap around."""
    result = node.results[0]
    match node.op:
        case p.Constant(array=array) if array.size:
            return _hull([result.dtype.round(x.item()) for x in (array.min(), array.max())])
        case p.Iota(shape, axis):
            return 0, max(_size_range(shape[axis])[1] - 1, 0)
        case p.SizeValue(size):
            return _size_range(size)
        case p.Gather():
            return known[0]
        case p.Scatter(combiner=None | "min" | "max"):
            return _hull([*known[0], *known[1]])
        case p.Movement():
            return _hull([end for span in known for end in span])
        case Select():
            return _hull([*known[1], *known[2]])
        case p.Reduce("min" | "max", axes):
            filled = all(sizes.known_le(1, node.operands[0].shape[axis]) for axis in axes)
            return known[0] if filled else None
        case p.Reduce("add", axes):
            count = most_terms(node.operands[0].shape, axes)
            return _rounded(_hull([0, *(end * count for end in known[0])]), result.dtype)
        case Convert() if result.dtype is not DType.bool:
            return _rounded(known[0], result.dtype)
        case Map(function) if result.dtype is not DType.bool:
            return _rounded(_function_range(function, result.dtype, *known), result.dtype)
    return None


def _rounded(span: Range | None, dtype: DType) -> Range | None:
    """Wide enough for any rounding to this dtype."""
    if span is None or not all(map(math.isfinite, span)):
        return span
    low, high = span
    if dtype.is_float:
        return (low - abs(low) / 64, high + abs(high) / 64) if dtype.bytes > 2 else None
    return math.trunc(low), math.trunc(high)


def _function_range(function: str, dtype: DType, a: Range, b: Range = (0, 0)) -> Range | None:
    match function:
        case "add":
            return _hull([a[0] + b[0], a[1] + b[1]])
        case "min" | "max":
            return _hull([*map(min if function == "min" else max, a, b)])
        case "floor" | "ceil" | "trunc" | "round":  # Each is monotonic.
            return _hull([float(getattr(np, function)(end)) for end in a])
        case "sub":
            return _hull([a[0] - b[1], a[1] - b[0]])
        case "neg":
            return -a[1], -a[0]
        case "abs":
            return max(a[0], -a[1], 0), max(-a[0], a[1])
        case "mul":
            return _hull([x * y for x in a for y in b])
        case "div" if dtype.is_float:
            return _hull([x / y for x in a for y in b]) if b[0] > 0 else None
        case "div" | "rem" | "shift_right" if not dtype.is_float:
            if a[0] >= 0 and (b[0] >= 0 or function != "div"):
                return 0, a[1]
            return -max(-a[0], a[1]), max(-a[0], a[1])
        case "and" if b[0] >= 0:
            return 0, b[1]
    return None
