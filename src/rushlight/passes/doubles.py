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
from rushlight.ir.graph import reachable
from rushlight.ir.pointwise import Convert, Map, Pointwise
from rushlight.passes.narrow import retyped
from rushlight.passes.rewrite import Replacement, rewrite
from rushlight.passes.simplify import simplify

_POWERS = {2: range(-126, 128), 10: range(-37, 39)}
"""For each base of a logarithm, the exponents of its powers that are normal in f32."""
_HUGE, _TINY, _RESCALING = 2.0**40, 2.0**-30, 2.0**70
"""Values beyond these are rescaled, so that sums of their squares stay within f32's range."""


def _is_scalar_input(x: Value) -> bool:
    return x.rank == 0 and x.dtype is DType.f64


def _is_scalar_work(node: Node) -> bool:
    is_simple = isinstance(node.op, Pointwise | p.Constant | p.SizeValue)
    return is_simple and node.results[0].rank == 0


def without_doubles(graph: Graph, keeps_scalars: bool = False) -> Graph:
    """Computes f64 in f32. Work on scalars stays if a size may depend on it; and, if it
    `keeps_scalars`, where `split_scalars` can take it out."""
    if not any(x.dtype is DType.f64 for node in graph.walk() for x in node.results):
        return graph
    graph = rewrite(graph, _guarded)
    has_sizes, known = graph.unbacked_symbols(), {*filter(_is_scalar_input, graph.inputs)}

    def rule(node: Node) -> Replacement:
        if _is_scalar_work(node) and (has_sizes or (keeps_scalars and known >= {*node.operands})):
            known.update(node.results)
            return None
        return retyped(node, DType.f64, DType.f32)

    return simplify(rewrite(graph, rule))


def _narrow_source(x: Value) -> Value | None:
    """The f32 that an f64 was widened from, if it was."""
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
        is_root = x.op == Map("sqrt")
        if found := _rescaled_variance(x.operands[0] if is_root else x):
            variance, scale = found
            scaled = ops.sqrt(variance) if is_root else ops.mul(variance, scale)
            return ops.convert(ops.mul(scaled, scale), node.op.dtype)
    return None


def _logarithm(x: Value, base: int) -> Value:
    """It is exact at the powers of the base, since programs take its floor."""
    exponents, result = _POWERS[base], ops.div(ops.log(x), math.log(base))
    whole = ops.pointwise("round", result)
    powers = ops.constant((float(base) ** np.array(exponents)).astype(np.float32))
    place = ops.convert(ops.select(ops.lt(ops.absolute(whole), 128), whole, 0), DType.i64)
    nearest = ops.gather(powers, [0], [ops.sub(place, exponents.start)])
    return ops.select(ops.eq(nearest, x), whole, result)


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
    known, moved = {*filter(_is_scalar_input, graph.inputs)}, list[Value]()
    for node in graph.nodes:
        if _is_scalar_work(node) and known >= {*node.operands}:
            (result,) = node.results
            known.add(result)
            leaves_f64 = result.dtype is not DType.f64 and any(map(_is_scalar_input, node.operands))
            is_size = isinstance(node.op, p.SizeValue) and not isinstance(node.op.size, int)
            moved += [result] * (leaves_f64 or is_size)
    cuts = {x.node for x in moved}
    nodes = reachable([*(x.node for x in graph.outputs), *graph.effects], stop=cuts.__contains__)
    used = replace(graph, nodes=tuple(nodes)).used_values()
    moved = [x for x in moved if x in used]
    rest = subgraph(graph.symbols, (*graph.inputs, *moved), nodes, graph.outputs)
    return ScalarSplit(Graph.of(graph.symbols, graph.inputs, moved), rest)
