"""Takes out the f64 that rules and Python's floats bring into a program that has none of its own.

Rushlight's own targets keep it, since it is how they match eager. An accelerator may have none.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rushlight import ops
from rushlight.ir import DType, Graph, Node, Value, make_node
from rushlight.ir import primitives as p
from rushlight.ir.binding import subgraph
from rushlight.ir.composites import MeanVar
from rushlight.ir.effects import AsSize
from rushlight.ir.graph import reachable
from rushlight.ir.pointwise import Convert, Map, Pointwise
from rushlight.ops import add, mul, sub
from rushlight.passes.narrow import is_discontinuous, retyped
from rushlight.passes.rewrite import rewrite
from rushlight.passes.simplify import simplify

_POWERS = {2: range(-126, 128), 10: range(-37, 39)}
"""For each base of a logarithm, the exponents of its powers that are normal in f32."""
_EXACT = ("add", "sub", "mul", "neg", "min", "max")
_HUGE, _TINY, _RESCALING = 2.0**40, 2.0**-30, 2.0**70
"""Values beyond these are rescaled, so that sums of their squares stay within f32's range."""


def _is_scalar_input(x: Value) -> bool:
    return x.rank == 0 and x.dtype is DType.f64


def _is_scalar_work(node: Node) -> bool:
    is_simple = isinstance(node.op, Pointwise | p.Constant | p.SizeValue)
    return is_simple and node.results[0].rank == 0


def without_doubles(graph: Graph, keeps_scalars: bool = False) -> Graph:
    """Computes f64 in f32. Work on scalars stays where its last digit may decide a size or a
    comparison; and, if it `keeps_scalars`, wherever `split_scalars` can take it out."""
    if not any(x.dtype is DType.f64 for node in graph.walk() for x in node.results):
        return graph
    graph = rewrite(graph, _guarded)
    on_host = _work_without_data(graph)
    spared = _decisive_work(graph, on_host) | (on_host if keeps_scalars else set())
    return simplify(rewrite(graph, lambda x: retyped(x, DType.f64, DType.f32), spared=spared))


def _work_without_data(graph: Graph) -> set[Node]:
    """The scalar work that depends on nothing but sizes and Python's floats."""
    known, found = {*filter(_is_scalar_input, graph.inputs)}, set()
    for node in graph.nodes:
        if _is_scalar_work(node) and known >= {*node.operands}:
            known.update(node.results)
            found.add(node)
    return found


def _rounds(node: Node) -> bool:
    """Whether scalar work may be inexact, as sums and products of sizes are not."""
    if isinstance(node.op, p.Constant):
        return bool(node.op.array % 1 != 0) if np.isfinite(node.op.array) else False
    return isinstance(node.op, Map) and node.op.function not in _EXACT


def _decisive_work(graph: Graph, without_data: set[Node]) -> set[Node]:
    """The scalar work behind each size, and that on sizes which is then compared or rounded."""
    sizes = (x.operands[0].node for x in graph.nodes if isinstance(x.op, AsSize))
    found = {*reachable(sizes, stop=lambda node: not _is_scalar_work(node))}
    sensitive: set[Value] = set()
    for node in reversed(graph.nodes):
        passes_on = isinstance(node.op, Pointwise | p.Movement) and node.results[0] in sensitive
        if passes_on or is_discontinuous(node):
            sensitive.update(node.operands)
            work = reachable([node] * (node in without_data), stop=found.__contains__)
            found.update(work if any(map(_rounds, work)) else ())
    return found


def _narrow_source(x: Value) -> Value | None:
    """The f32 that an f64 was widened from, if it was."""
    if isinstance(x.op, p.Broadcast) and (small := _narrow_source(x.operands[0])):
        return ops.broadcast(small, x.shape)
    if (known := ops.uniform(x)) is not None:
        return ops.full(x.shape, known, DType.f32) if DType.f32.round(known) == known else None
    is_widened = x.op == Convert(DType.f64) and x.operands[0].dtype.is_float
    return ops.widen(x.operands[0]) if is_widened else None


def _guarded(node: Node) -> Value | None:
    """Other forms for the rules that rely on f64 for more than their last digit."""
    if node.op == Map("div") and node.operands[0].op == Map("log"):
        x, divisor = _narrow_source(node.operands[0].operands[0]), ops.uniform(node.operands[1])
        base = next((base for base in _POWERS if math.log(base) == divisor), None)
        return ops.convert(_logarithm(x, base), DType.f64) if x and base else None
    if isinstance(node.op, Convert) and node.operands[0].dtype is DType.f64:
        (x,) = node.operands
        if x.op in (Map("add"), Map("sub")) and x.operands[0].op == Map("mul"):
            a, b, c = map(_narrow_source, (*x.operands[0].operands, x.operands[1]))
            if a and b and c:
                total = _fused_multiply_add(a, b, c if x.op == Map("add") else ops.neg(c))
                return ops.convert(total, node.op.dtype)
        is_root = x.op == Map("sqrt")
        if found := _rescaled_variance(x.operands[0] if is_root else x):
            variance, scale = found
            scaled = ops.sqrt(variance) if is_root else ops.mul(variance, scale)
            return ops.convert(ops.mul(scaled, scale), node.op.dtype)
    return None


def _fused_multiply_add(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c` as if rounded once: the errors of the product (Dekker) and of the sum (Knuth)
    are added back."""

    def halves(x: Value) -> tuple[Value, Value]:
        spread = mul(x, 2**12 + 1)
        high = sub(spread, sub(spread, x))
        return high, sub(x, high)

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    product, cross = mul(a_high, b_high), add(mul(a_high, b_low), mul(a_low, b_high))
    total = add(product, c)  # The product is exact, so a consumer may fuse it here or not.
    taken = sub(total, product)
    lost = add(sub(product, sub(total, taken)), sub(c, taken))
    result = add(total, add(cross, add(lost, mul(a_low, b_low))))
    return ops.select(ops.lt(ops.absolute(result), math.inf), result, add(mul(a, b), c))


def _logarithm(x: Value, base: int) -> Value:
    """It is counted from the nearest power of the base, since programs take its floor."""
    exponents = _POWERS[base]
    whole = ops.pointwise("round", ops.div(ops.log(x), math.log(base)))
    whole = ops.select(
        ops.and_(ops.ge(whole, exponents[0]), ops.le(whole, exponents[-1])), whole, 0
    )
    powers = ops.constant((float(base) ** np.array(exponents)).astype(np.float32))
    nearest = ops.gather(powers, [0], [sub(ops.convert(whole, DType.i64), exponents[0])])
    rest = ops.div(ops.log(ops.div(x, nearest)), math.log(base))
    return ops.select(ops.eq(nearest, x), whole, add(whole, rest))


def _rescaled_variance(x: Value) -> tuple[Value, Value] | None:
    """If `x` is a multiple of a widened tensor's variance, then in f32: that multiple for the
    tensor over a power of two, and the power."""
    if isinstance(x.op, p.Reshape) and (found := _rescaled_variance(x.operands[0])):
        return ops.reshape(found[0], x.shape), ops.reshape(found[1], x.shape)
    if x.op in (Map("mul"), Map("div")) and (found := _rescaled_variance(x.operands[0])):
        assert isinstance(x.op, Map)
        factor = ops.convert(x.operands[1], DType.f32)
        return ops.pointwise(x.op.function, found[0], factor), found[1]
    if not (x.node and isinstance(x.op, MeanVar) and x is x.node.results[1]):
        return None
    if not (given := _narrow_source(x.operands[0])):
        return None
    most = ops.reduce(ops.absolute(given), "max", x.op.axes, keep=True)
    scale = ops.select(ops.lt(most, _TINY), 1 / _RESCALING, ops.full(most.shape, 1, DType.f32))
    scale = ops.select(ops.gt(most, _HUGE), _RESCALING, scale)
    return make_node(x.op, ops.div(given, scale)).results[1], ops.reshape(scale, x.shape)


class ScalarSplit(NamedTuple):
    scalars: Graph
    """Takes the graph's symbols and its inputs, of which it reads only the f64 of rank 0."""
    rest: Graph
    """Takes the graph's inputs, and then the outputs of `scalars`."""


def split_scalars(graph: Graph) -> ScalarSplit:
    """Moves to the host the work on sizes and on Python's floats, up to where it leaves f64."""
    work, moved = _work_without_data(graph), list[Value]()
    for node in (x for x in graph.nodes if x in work):
        (result,) = node.results
        leaves_f64 = result.dtype is not DType.f64 and any(map(_is_scalar_input, node.operands))
        is_size = isinstance(node.op, p.SizeValue) and not isinstance(node.op.size, int)
        is_float = result in graph.outputs and result.dtype is DType.f64
        moved += [result] * (leaves_f64 or is_size or is_float)
    cuts = {x.node for x in moved}
    nodes = reachable([*(x.node for x in graph.outputs), *graph.effects], stop=cuts.__contains__)
    used = replace(graph, nodes=tuple(nodes)).used_values()
    moved = [x for x in moved if x in used]
    rest = subgraph(graph.symbols, (*graph.inputs, *moved), nodes, graph.outputs)
    return ScalarSplit(Graph.of(graph.symbols, graph.inputs, moved), rest)
