"""64-bit integers in TOSA: sizes as values, u64 as i64, and what i64 has no op for.

A random seed is a size that is only used as a value, and its hash is in u64.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rushlight import ops
from rushlight.ir import (
    DType,
    Graph,
    Node,
    Symbol,
    Value,
    apply,
    make_node,
    sizes,
)
from rushlight.ir import primitives as p
from rushlight.ir.control import Control
from rushlight.ir.effects import AsSize
from rushlight.ir.graph import sizes_within
from rushlight.ir.pointwise import Bitcast, Convert, Map, Pointwise
from rushlight.passes.rewrite import Replacement, rewrite

_SIGN_AGNOSTIC = ("add", "sub", "mul", "neg", "and", "or", "xor", "not", "eq", "ne", "shift_left")
"""The functions whose results have the same bits for signed and for unsigned operands."""


def _term_value(atoms: sizes.Monomial, scale: int) -> Value:
    factors = [ops.as_value(atom, DType.i64) for atom in atoms]
    return functools.reduce(ops.mul, factors, ops.as_value(scale, DType.i64))


def size_arithmetic(node: Node) -> Value | None:
    """Rewrites size arithmetic as tensor ops, because TOSA turns a size into a value by counting,
    which suits only a size that could be an axis's."""
    size = node.op.size if isinstance(node.op, p.SizeValue) else None
    if isinstance(size, sizes.Polynomial):
        return functools.reduce(ops.add, (_term_value(*term) for term in size.terms))
    if isinstance(size, sizes.Operation):
        left, right = (ops.as_value(x, DType.i64) for x in (size.left, size.right))
        if isinstance(size, sizes.Min | sizes.Max):
            return ops.pointwise(type(size).__name__.lower(), left, right)
        if sizes.known_le(0, size.left) and sizes.known_le(0, size.right):
            quotient = ops.div(left, right)
            is_quotient = isinstance(size, sizes.FloorDiv)
            return quotient if is_quotient else ops.sub(left, ops.mul(quotient, right))
    return None


def with_sizes_as_values(graph: Graph, outer: Mapping[Symbol, Value] | None = None) -> Graph:
    """TOSA cannot turn a tensor into a size. Where such a size is only turned back into a tensor,
    the first tensor serves. `outer` gives the inputs of a region that hold such sizes."""
    values = dict(outer or {})
    if not values and not any(isinstance(node.op, AsSize) for node in graph.walk()):
        return graph
    done: set[Graph] = set()

    def passing(op: Control, operands: Sequence[Value]) -> Replacement:
        """A region reads nothing but its inputs, so each value becomes a further operand."""
        used = {s for x in op.regions() for size in sizes_within(x) for s in size.symbols}
        passed, regions = [symbol for symbol in values if symbol in used], {}
        for name, old in op.attributes().items():
            if isinstance(old, Graph):
                given = {symbol: Value(values[symbol].type) for symbol in passed}
                wider = replace(old, inputs=(*old.inputs, *given.values()))
                regions[name] = with_sizes_as_values(wider, given)
        done.update(regions.values())
        node = make_node(replace(op, **regions), *operands, *(values[x] for x in passed))
        return [*node.results, node]

    def rule(node: Node) -> Replacement:
        match node.op:
            case AsSize(Symbol() as symbol):
                values[symbol] = node.operands[0]
            case p.SizeValue(Symbol() as symbol):
                return values.get(symbol)
            case p.SizeValue(size) if not sizes.symbols(size).isdisjoint(values):
                return size_arithmetic(node)
            case Control() as op if done.isdisjoint(op.regions()):
                return passing(op, node.operands)
        return None

    graph = rewrite(graph, rule, regions=lambda region: region)
    others = (node for node in graph.nodes if not isinstance(node.op, AsSize))
    attributes = tuple(value for node in others for value in node.op.attributes().values())
    used = {symbol for size in sizes_within(attributes) for symbol in size.symbols}
    effects = [x for x in graph.effects if not isinstance(x.op, AsSize) or used & {*x.op.defined()}]
    return Graph.of(graph.symbols, graph.inputs, graph.outputs, effects)


def u64_as_i64(node: Node) -> Value | None:
    """Works on the same bits in i64. Each u64 is then a conversion, which its readers look past."""
    if len(node.results) != 1 or all(
        x.dtype is not DType.u64 for x in node.operands + node.results
    ):
        return None
    (result,), operands = node.results, [*map(_signed, node.operands)]
    if any(x.dtype is DType.u64 for x in operands):
        return None
    match node.op:
        case p.Constant(array=array):
            bits = ops.constant(array.view(DType.i64.numpy))
        case Convert() | Bitcast():
            if (
                result.dtype.is_float
                or operands[0].dtype.is_float
                or _signed(result) is node.operands[0]
            ):
                return None
            bits = ops.convert(operands[0], DType.i64)
        case Map("shift_right") if (count := ops.uniform(operands[1])) in range(1, 64):
            bits = _logical_shift_right(operands[0], int(count or 0))
        case Map("rem"):
            bits = _unsigned_remainder(*operands)
        case Map(function) if function not in _SIGN_AGNOSTIC:
            return None
        case Pointwise() | p.Movement():
            bits = apply(node.op, *operands)
        case _:
            return None
    return ops.convert(bits, result.dtype)


def _signed(x: Value) -> Value:
    is_cast = x.op == Convert(DType.u64) and x.operands[0].dtype is DType.i64
    return x.operands[0] if is_cast else x


def _logical_shift_right(x: Value, count: int) -> Value:
    return ops.and_(ops.pointwise("shift_right", x, count), 2 ** (64 - count) - 1)


def _unsigned_remainder(a: Value, b: Value) -> Value:
    """Twice the quotient of half of `a`, which is not negative, falls short by one at most."""
    quotient = ops.select(ops.lt(b, 0), 0, ops.mul(ops.div(_logical_shift_right(a, 1), b), 2))
    rest, sign = ops.sub(a, ops.mul(quotient, b)), DType.i64.limits[0]
    rest = ops.select(ops.lt(ops.xor(rest, sign), ops.xor(b, sign)), rest, ops.sub(rest, b))
    return ops.select(ops.eq(b, 0), 0, rest)


def split_i64(node: Node) -> Value | None:
    """TOSA converts an i64 only to i32, and cannot gather one, so both work on 32-bit halves."""
    if not isinstance(node.op, Convert | p.Gather):
        return None
    x, target = node.operands[0], node.results[0].dtype
    if x.dtype.is_float and target is DType.i64:
        whole, rest = ops.as_value(0, target), ops.widen(x)
        for unit in (2**32, 2**16, 1):  # Each part is exact, and fits in an i32.
            part = ops.convert(ops.mul(rest, 1 / unit), DType.i32)
            whole = ops.add(whole, ops.mul(ops.convert(part, target), unit))
            rest = ops.sub(rest, ops.mul(ops.convert(part, rest.dtype), unit))
        return whole
    if x.dtype is DType.u32 and target.is_float:
        return ops.convert(ops.convert(x, DType.i64), target)
    if x.dtype is not DType.i64 or not (target.is_float or isinstance(node.op, p.Gather)):
        return None
    low = ops.convert(x, DType.i32)
    high = ops.convert(ops.pointwise("shift_right", x, 32), DType.i32)
    if isinstance(node.op, p.Gather):
        indices = node.operands[1:]
        high, low = (ops.convert(apply(node.op, half, *indices), target) for half in (high, low))
        return ops.or_(ops.pointwise("shift_left", high, 32), ops.and_(low, 2**32 - 1))
    # With the low half signed, a small number has no high half, and converts exactly.
    high, carry, low = (ops.convert(part, DType.f32) for part in (high, ops.lt(low, 0), low))
    return ops.convert(ops.add(ops.mul(ops.add(high, carry), 2**32), low), target)
