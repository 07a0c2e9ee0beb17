"""Closure conversion: a subgraph may read any outer value, and a region only its inputs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rushlight import ops
from rushlight.frontend.onnx.state import State
from rushlight.ir import Graph, Node, Primitive, Size, Symbol, Value, make_node, sizes
from rushlight.ir import primitives as p
from rushlight.ir.binding import subgraph
from rushlight.ir.graph import reachable


class Trace(NamedTuple):
    """The nodes of a branch or of a loop's body."""

    first: int
    """Older nodes than this lie outside."""
    effects: list[Node]

    @property
    def symbols(self) -> set[Symbol]:
        """The unbacked sizes that have values only within it."""
        return {symbol for node in self.effects for symbol in node.op.defined()}

    def varies(self, size: Size) -> bool:
        return bool(sizes.symbols(size) & self.symbols)

    def nodes(self, outputs: Sequence[Value]) -> list[Node]:
        """Constants are copied in, so that the passes see their values."""

        def is_outside(node: Node) -> bool:
            is_source = isinstance(node.op, p.Constant | p.Iota | p.SizeValue)
            is_splat = any(ops.uniform(x) is not None for x in node.results)
            return node.serial < self.first and not (is_source or is_splat)

        return reachable([*self.effects, *(x.node for x in outputs)], is_outside)

    def reads(self, outputs: Sequence[Value]) -> list[Value]:
        """The values that it uses and does not make."""
        made = {*(nodes := self.nodes(outputs))}
        used = (*(x for node in nodes for x in node.operands), *outputs)
        return [*dict.fromkeys(x for x in used if x.node not in made)]

    def region(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        return subgraph((), inputs, self.nodes(outputs), outputs)


@contextlib.contextmanager
def tracing(state: State) -> Iterator[Trace]:
    with state.region() as effects:
        yield Trace(Node(Primitive(), ()).serial, effects)


def apply_control(state: State, op: Primitive, *operands: Value) -> list[Value]:
    node = make_node(op, *operands)
    state.effects += [node] * op.has_effect
    return [*node.results]
