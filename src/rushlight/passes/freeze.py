"""Freezing: moves the work that depends only on frozen weights into a graph that runs once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from rushlight.ir import Graph, Node, Primitive, TensorType, Value, apply, make_node
from rushlight.ir import primitives as p
from rushlight.ir.encoded import decoding, is_stored
from rushlight.ir.graph import reachable, sizes_within
from rushlight.ir.packing import Unpack
from rushlight.ir.pointwise import FUNCTIONS, Convert, Map, Pointwise
from rushlight.passes.rewrite import Maker, rewrite, substituted

_SMALL = 1 << 18
"""A result of at most this many elements is worth storing even if it outgrows its operands."""
_UNPACKING = ("shift_left", "shift_right", "and")
"""What takes several narrow weights out of one element."""


class Weights(NamedTuple):
    """What a packer may ask of the freezing."""

    is_frozen: Callable[[Value], bool]
    store: Callable[[Value], Value]
    """Makes an input that holds a value computed once."""
    share: Callable[[Value, Value], object] = lambda *_: None
    """Takes a weight and its packed form, which its other readers will read too. So a tied
    embedding is held once."""


Packer: TypeAlias = Callable[[Weights], Callable[[Node], tuple[Primitive, Sequence[Value]]]]
"""How a target packs weights. It gives each node's op and operands, after packing."""


@dataclass(frozen=True)
class FrozenGraphs:
    once: Graph
    """Computes the prepared values from the frozen inputs."""
    each_call: Graph
    """Takes all the original inputs, and then the prepared values."""


def _is_static(node: Node) -> bool:
    attributes_and_types = *node.op.attributes().values(), *(x.type for x in node.results)
    return next(sizes_within(attributes_and_types), None) is None


def _count(values: Sequence[Value]) -> int:
    return sum(count for x in values if isinstance(count := x.type.count, int))


def _widens(node: Node) -> bool:
    return isinstance(node.op, Convert) and node.op.dtype.bytes > node.operands[0].dtype.bytes


def _is_cheaper_to_recompute(node: Node, origins: dict[Value, int]) -> bool:
    """Whether a node's result would be dearer to read than to make again."""
    if _widens(node):
        return _count(node.results) > _SMALL // 64  # Narrow weights stay narrow in memory.
    made_from = sum(origins[x] for x in node.operands)
    if isinstance(node.op, Map) and node.op.function in _UNPACKING:
        return _count(node.results) > max(_SMALL // 64, made_from)
    grows = _count(node.results) > max(_SMALL, made_from)
    return grows and not isinstance(node.op, p.Broadcast)


def _computed_scales(graph: Graph) -> set[TensorType]:
    """The types of the scales that narrow weights' decodings work out, which need a buffer."""
    products = (node for node in graph.nodes if isinstance(node.op, p.Matmul))
    steps = {step for node in products for x in node.operands for step in decoding(x)}
    return {x.type for step in steps for x in step.operands if x not in steps and not is_stored(x)}


def _widens_scales(node: Node, scales: set[TensorType]) -> bool:
    return _widens(node) and node.operands[0].dtype.is_float8 and node.results[0].type in scales


def freeze(graph: Graph, frozen: Collection[int], packer: Packer | None) -> FrozenGraphs:
    """Splits the graph in two. `frozen` are the positions of the inputs that never change."""
    weights = [graph.inputs[k] for k in sorted(frozen)]
    origins = {value: _count([value]) for value in weights}
    """For each value that never changes, how many elements it is made from."""
    weighty = set(weights)
    computed: set[Value] = set()
    """The values that never change and are worth computing ahead of time."""
    prepared: dict[Value, Value] = {}
    sources: dict[Value, Value] = {}
    """The reverse of `prepared`."""
    panels: set[Value] = set()
    decoded: set[Value] = set()
    """The values that never change, and are too large to store. Their sums are not."""
    shared: dict[Value, Value] = {}
    scales = _computed_scales(graph)
    views = p.Constant | p.Iota | p.Broadcast | p.Reshape | p.Transpose | p.Slice | Unpack

    def stays_narrow(node: Node) -> bool:
        """A target that packs nothing may hand a narrow bias to its vendor's routine as it is."""
        return not packer and _widens(node)

    def stand_in(x: Value) -> Value:
        """Broadcasts and reshapes stay in the graph, so nothing is stored larger than it is."""
        if x not in computed:
            return x
        if x.node and (isinstance(x.op, p.Broadcast | p.Reshape) or stays_narrow(x.node)):
            return apply(x.node.op, stand_in(x.operands[0]))
        return stored(x)

    def stored(x: Value) -> Value:
        sources[prepared.setdefault(x, Value(x.type))] = x
        return prepared[x]

    def is_frozen(x: Value) -> bool:
        return x in origins or (x in sources and x not in panels)

    def stored_packed(x: Value) -> Value:
        panels.add(held := stored(x))
        return held

    packed = packer and packer(Weights(is_frozen, stored_packed, shared.setdefault))

    def rule(node: Node) -> Sequence[Value | Node] | None:
        constant = all(x in origins for x in node.operands) and not node.op.has_effect
        is_kept = constant and not _is_cheaper_to_recompute(node, origins)
        if constant and _is_static(node) and (is_kept or _widens_scales(node, scales)):
            size = sum(origins[x] for x in node.operands) if node.operands else _count(node.results)
            origins.update(dict.fromkeys(node.results, size))
            if weighty.intersection(node.operands):
                weighty.update(node.results)
            # Masks and positions made from nothing are better left to the index algebra.
            costly = isinstance(node.op, Map) and FUNCTIONS[node.op.function].costly
            works = node.results[0] in weighty or (costly and node.results[0].dtype.is_float)
            is_free = isinstance(node.op, views) or stays_narrow(node)
            if (works and not is_free) or computed.intersection(node.operands):
                computed.update(node.results)
            return None
        if (
            all(x in origins or x in decoded or x in sources for x in node.operands)
            and not node.op.has_effect
        ):
            if isinstance(node.op, p.Reduce) and _is_static(node):
                origins[node.results[0]] = _count(node.results)
                weighty.update(node.results)
                computed.update(node.results)
                return None
            if isinstance(node.op, Pointwise | views) and _is_static(node):
                decoded.update(node.results)
        op, given = packed(node) if packed else (node.op, node.operands)
        operands = [*map(stand_in, given)]
        if operands == list(node.operands):
            return None
        changed = make_node(op, *operands)
        return [*changed.results, *[changed] * node.op.has_effect]

    rewritten = _sharing(rewrite(graph, rule, regions=lambda region: region), shared)
    used = rewritten.used_values()
    prepared = {x: held for x, held in prepared.items() if held in used}
    each_call = replace(rewritten, inputs=(*graph.inputs, *prepared.values()))
    return FrozenGraphs(_once(weights, [*prepared], sources), each_call)


def _once(weights: Sequence[Value], made: Sequence[Value], sources: dict[Value, Value]) -> Graph:
    """What has been prepared may be read in turn, as when a weight's scales are packed. There, the
    inputs that hold it give way to their `sources`."""
    copies = {x: Value(x.type) for x in weights}
    inputs = [*copies.values()]
    for old in reachable((x.node for x in (*made, *sources.values())), stop=lambda _: False):
        node = make_node(old.op, *(copies[sources.get(x, x)] for x in old.operands))
        node.source = old.source
        copies.update(zip(old.results, node.results, strict=True))
    return Graph.of((), inputs, [copies[x] for x in made])


def _sharing(graph: Graph, packed: dict[Value, Value]) -> Graph:
    """The graph in which the readers of some weights read their packed forms."""

    def maker(node: Node) -> Maker:
        def make(operands: Sequence[Value]) -> Sequence[Value]:
            pairs = zip(node.operands, operands, strict=True)
            return make_node(node.op, *(packed.get(old, new) for old, new in pairs)).results

        return node.operands, make

    readers = [x for x in graph.nodes if not x.op.has_effect and packed.keys() & {*x.operands}]
    return substituted(graph, {node: maker(node) for node in readers}) if readers else graph


def with_copies(parts: FrozenGraphs, frozen: Collection[int]) -> FrozenGraphs:
    """Makes a prepared value of each frozen input that is read at each call, so that all of them
    can be kept on another device."""
    once, each_call = parts.once, parts.each_call
    used, inputs = each_call.used_values(), [*each_call.inputs]
    read = {k: x for k, x in zip(sorted(frozen), once.inputs, strict=True) if inputs[k] in used}
    for k in read:
        inputs.append(inputs[k])
        inputs[k] = Value(inputs[k].type)
    return FrozenGraphs(
        replace(once, outputs=(*once.outputs, *read.values())),
        replace(each_call, inputs=tuple(inputs)),
    )
