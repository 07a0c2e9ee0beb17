"""The graph rewriter that every pass shares: rebuilds a graph in order, replacing some nodes."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from rushlight.ir import Graph, Node, Value
from rushlight.ir.control import Control
from rushlight.ir.graph import attribute_to, reachable, require

Replacement: TypeAlias = Value | Sequence[Value | Node] | None
"""What replaces a node's results, and any nodes that replace its effect. None keeps the node."""
Maker: TypeAlias = tuple[Sequence[Value], Callable[[Sequence[Value]], Sequence[Value]]]
"""Some values of the old graph, and what makes a node's results from their copies."""


def rewrite(
    graph: Graph,
    rule: Callable[[Node], Replacement],
    regions: Callable[[Graph], Graph] | None = None,
    spared: Container[Node] = (),
) -> Graph:
    """Apply `rule` to each node, and to the nodes that it makes, but not to those that are
    `spared`. Dead nodes are dropped.

    A node's regions are rewritten before it: by `regions`, or else by the same rule.
    """
    renamed: dict[Value, Value] = {}
    settled: set[Node] = set()
    effects: list[Node] = []

    def visit(old: Node) -> None:
        op = old.op
        if isinstance(op, Control):
            inner = {name: x for name, x in op.attributes().items() if isinstance(x, Graph)}
            again = regions or (lambda region: rewrite(region, rule))
            op = replace(op, **{name: again(region) for name, region in inner.items()})
        node = Node(op, tuple(renamed.get(x, x) for x in old.operands), source=old.source)
        node.results = tuple(Value(result.type, node) for result in old.results)
        replacement = None if old in spared else rule(node)
        if replacement is None:
            results = node.results
            settled.add(node)
            if node.op.has_effect:
                effects.append(node)
        else:
            made = [replacement] if isinstance(replacement, Value) else replacement
            roots = [x.node if isinstance(x, Value) else x for x in made]
            attribute_to(node.source, roots)
            for new in reachable(roots, stop=settled.__contains__):
                visit(new)
            results = tuple(renamed.get(x, x) for x in made if isinstance(x, Value))
        for before, after in zip(old.results, results, strict=True):
            if before.type != after.type:
                require(False, f"{old.op}: a rewrite turned {before.type} into {after.type}")
            renamed[before] = after

    for node in graph.nodes:
        visit(node)
    outputs = [renamed.get(output, output) for output in graph.outputs]
    return Graph.of(graph.symbols, graph.inputs, outputs, effects)


def substituted(graph: Graph, makers: Mapping[Node, Maker]) -> Graph:
    """A copy of a graph with new results for some nodes. Dead nodes are dropped."""
    renamed: dict[Value, Value] = {}
    effects: list[Node] = []
    for old in graph.nodes:
        reads, make = makers.get(old, (old.operands, None))
        operands = tuple(renamed.get(x, x) for x in reads)
        if make is None:
            node = Node(old.op, operands, source=old.source)
            results = node.results = tuple(Value(x.type, node) for x in old.results)
            effects += [node] * node.op.has_effect
        else:
            results = tuple(make(operands))
            attribute_to(old.source, (x.node for x in results))
        renamed.update(zip(old.results, results, strict=True))
    return Graph.of(
        graph.symbols, graph.inputs, [renamed.get(x, x) for x in graph.outputs], effects
    )
