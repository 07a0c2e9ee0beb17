"""Chooses what each pointwise `linalg.generic` computes, and what it reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from rushlight import ops
from rushlight.ir import Graph, Node, Value
from rushlight.ir import primitives as p
from rushlight.ir.pointwise import Pointwise
from rushlight.targets.mlir.emitter import Axes, long_axes


def fused_groups(graph: Graph) -> dict[Node, list[Node]]:
    """For each pointwise node, the nodes that its loop computes: none if a later one's does."""
    readers: defaultdict[Value, list[Node | None]] = defaultdict(list)
    for output in graph.outputs:
        readers[output].append(None)
    root: dict[Node | None, Node] = {}
    groups: dict[Node, list[Node]] = {}
    for node in reversed(graph.nodes):
        if isinstance(node.op, Pointwise):
            groups[node] = []
            match list({root.get(reader) for reader in readers[node.results[0]]}):
                case [Node() as last] if last.source == node.source:
                    root[node] = last
            groups[root.setdefault(node, node)].insert(0, node)
        for operand in node.operands:
            readers[operand].append(node)
    return groups


class Element(NamedTuple):
    """The element of a value that one point of a loop nest needs."""

    value: Value
    loops: Axes
    """For each axis, the loop that runs along it. An axis of size 1 has None."""

    @staticmethod
    def of(value: Value, loops: Sequence[int | None]) -> Element:
        pairs = zip(value.shape, loops, strict=True)
        return Element(value, tuple(None if size == 1 else loop for size, loop in pairs))

    def operands(self) -> list[Element] | None:
        """The elements that it comes from, if it needs one of each. Those of a gather are its
        indices'."""
        value, loops = self
        match value.op, value.operands:
            case Pointwise(), operands:
                return [Element(x, loops) for x in operands]
            case p.Gather(), [_, *indices]:
                return [Element(x, loops[: x.rank]) for x in indices]
            case p.Broadcast(), [x]:
                return [Element.of(x, loops[value.rank - x.rank :])]
            case p.Transpose(order), [x]:
                return [Element(x, tuple(loops[axis] for axis in ops.inverse(order)))]
            case p.Reshape(), [x]:
                old, new = long_axes(x.shape), long_axes(value.shape)
                if [x.shape[axis] for axis in old] == [value.shape[axis] for axis in new]:
                    along = {a: loops[b] for a, b in zip(old, new, strict=True)}
                    return [Element(x, tuple(map(along.get, range(x.rank))))]
        return None


Schedule: TypeAlias = dict[Element, list[Element] | None]
"""Elements, each with those that it comes from and after them. One that is read has None."""


def schedule(result: Value, computes: Callable[[Value], bool]) -> Schedule:
    """What a loop nest needs for an element of `result`."""
    done: Schedule = {}
    stack = [Element.of(result, range(result.rank))]
    while stack:
        element = stack[-1]
        operands = element.operands() if computes(element.value) else None
        if due := [x for x in operands or () if x not in done]:
            stack += reversed(due)
        else:
            done[stack.pop()] = operands
    return done
