"""Gives an attention that serves both prompts and single tokens a kernel for each.

One of the two gets the whole batch and the other an empty one, so the sizes choose between them.
"""

from collections.abc import Sequence

from rushlight import ops
from rushlight.ir import Graph, Node, Size, Value, make_node, sizes
from rushlight.ir import primitives as p
from rushlight.ir.composites import BandedAttention
from rushlight.ir.pointwise import Convert, Select
from rushlight.loops.attention import decodes
from rushlight.passes.rewrite import rewrite


def with_decoding_attention(graph: Graph) -> Graph:
    made: set[Size] = set()

    def rule(node: Node) -> Sequence[Value] | None:
        if not _may_decode(node) or node.operands[0].shape[0] in made:
            return None
        batch, _, queries, _ = node.operands[0].shape
        many = batch * sizes.minimum(queries - 1, 1)
        lone, several = (_part(node, *x) for x in ((batch - many, 1), (many, queries)))
        if not decodes(lone):
            return None
        made.add(many)
        return [*map(_joined, lone.results, several.results)]

    return (
        rewrite(graph, rule, regions=lambda x: x) if any(map(_may_decode, graph.nodes)) else graph
    )


def _may_decode(node: Node) -> bool:
    if not isinstance(node.op, BandedAttention):
        return False
    query, key, *_ = node.operands
    queries = query.shape[2]
    may_be_one = queries != 1 and sizes.known_le(1, queries) and not sizes.known_le(2, queries)
    return may_be_one and _grows(key)


def _grows(key: Value) -> bool:
    """Whether these keys are a cache that each call makes longer. One that is updated in place
    belongs to a generator, which has a graph of its own for single tokens."""
    while isinstance(key.op, p.Slice | p.Reshape | p.ShapeCast | p.Scatter | Convert | Select):
        key = key.operands[isinstance(key.op, Select)]
    return key.op == p.Concat(key.rank - 2)


def _joined(lone: Value, several: Value) -> Value:
    """With the heads within the rows, so that they merge again without a copy."""
    pieces = ops.broadcast(lone, (lone.shape[0], *several.shape[1:])), several
    return ops.swap_axes(ops.concat([ops.swap_axes(x, 1, 2) for x in pieces], 0), 1, 2)


def _part(node: Node, batch: Size, queries: Size) -> Node:
    query, key, value, scale, *bias = (
        ops.slice_axis(x, 0, 0, batch) if x.rank else x for x in node.operands
    )
    query, *bias = (ops.slice_axis(x, 2, 0, queries) for x in (query, *bias))
    return make_node(node.op, query, key, value, scale, *bias)
