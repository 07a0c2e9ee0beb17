"""The walk that every pass shares: rebuild a graph in order, replacing some of its nodes."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from rushlight.ir.graph import Graph, Node, Value, attribute_to, reachable, require

Rewrite: TypeAlias = Callable[[Node], Value | Sequence[Value] | None]
"""Gives what replaces a node's results, or None to keep the node."""


def rewrite(graph: Graph, rule: Rewrite) -> Graph:
    """Apply `rule` to each node, and to the nodes that it makes. Dead nodes are dropped."""
    renamed: dict[Value, Value] = {}
    settled: set[Node] = set()
    effects: list[Node] = []

    def visit(old: Node) -> None:
        node = Node(old.op, tuple(renamed.get(x, x) for x in old.operands), source=old.source)
        node.results = tuple(Value(result.type, node) for result in old.results)
        replacement = rule(node)
        if replacement is None:
            results = node.results
            settled.add(node)
            if node.op.has_effect:
                effects.append(node)
        else:
            made = [replacement] if isinstance(replacement, Value) else replacement
            attribute_to(node.source, (value.node for value in made))
            for new in reachable((value.node for value in made), stop=settled.__contains__):
                visit(new)
            results = tuple(renamed.get(value, value) for value in made)
        for before, after in zip(old.results, results, strict=True):
            if before.type != after.type:
                require(False, f"{old.op}: a rewrite turned {before.type} into {after.type}")
            renamed[before] = after

    for node in graph.nodes:
        visit(node)
    outputs = [renamed.get(output, output) for output in graph.outputs]
    return Graph.of(graph.symbols, graph.inputs, outputs, effects)
