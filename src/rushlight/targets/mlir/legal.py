"""Brings a graph within what a dialect can express, or names all that is beyond it."""

from collections.abc import Callable

from rushlight.errors import UnsupportedError
from rushlight.ir.effects import AsSize, Check, Extern
from rushlight.ir.graph import Graph, Node
from rushlight.ir.pointwise import Map
from rushlight.passes.rewrite import Replacement, rewrite
from rushlight.passes.simplify import simplify


def without_checks(graph: Graph) -> Graph:
    """A tensor program cannot raise. Every primitive is total, so it stays safe without them."""
    return rewrite(graph, lambda node: () if isinstance(node.op, Check) else None)


def legalised(
    graph: Graph,
    title: str,
    claims: Callable[[Node], bool],
    lower: Callable[[Node], Replacement],
) -> Graph:
    """`lower` is asked about each node that is not claimed, and about those that it makes."""
    graph = rewrite(graph, lambda node: None if claims(node) else lower(node))
    refuse(title, [node for node in graph.walk() if not claims(node)])
    return simplify(graph)


def refuse(title: str, nodes: list[Node]) -> None:
    if nodes:
        lines = {_culprit(node): _needs(node) for node in reversed(nodes)}
        listing = "".join(f"\n  {where}: {what}" for where, what in reversed(lines.items()))
        raise UnsupportedError(f"Rushlight cannot write these in {title}:{listing}")


def _culprit(node: Node) -> str:
    name = node.op.name if isinstance(node.op, Extern) else node.source.op if node.source else ""
    return (name or "the program") + (f", at {node.source}" if node.source else "")


def _needs(node: Node) -> str:
    if isinstance(node.op, Extern):
        return "it has no rule"
    if isinstance(node.op, AsSize):
        return "it needs a size, or a random seed, that is not the size of an argument"
    name = node.op.function if isinstance(node.op, Map) else type(node.op).__name__
    return f"it needs {name} on {', '.join(str(x.type) for x in node.operands or node.results)}"
