"""The Graph: pure SSA over value tensors.

A value points to the node that made it, so building needs no builder: `apply` makes a node, and
`Graph.of` gathers those that some outputs need.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, cast

from rushlight.errors import InternalError
from rushlight.ir.shapes import dense_strides
from rushlight.ir.sizes import Expr, Shape, Size, Symbol, bounds, known_le, symbols
from rushlight.ir.types import Array, DType, TensorType


@dataclass(frozen=True, slots=True)
class SourceLocation:
    """A line of the user's program, and the op there. A node of an ONNX model has line 0."""

    file: str
    line: int
    op: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True)
class Primitive:
    """An operation. A subclass's fields are its attributes."""

    @classmethod
    def keyword(cls) -> str:
        """The class's name in a Graph's text."""
        return _snake_case(cls.__name__)

    @property
    def mnemonic(self) -> str:
        """This operation's name in a Graph's text."""
        return self.keyword()

    def attribute_texts(self) -> list[str]:
        return [f"{key}={_attribute_text(value)}" for key, value in self.attributes().items()]

    @property
    def has_effect(self) -> bool:
        """Whether the op must run, in order with other effects, even if its results are unused."""
        return False

    def infer(self, *operands: TensorType) -> TensorType | tuple[TensorType, ...]:
        """The type rule. Raises `IllegalError` for operands or attributes that are not legal."""
        raise NotImplementedError

    def evaluate(self, *operands: Array) -> Array | tuple[Array, ...]:
        """The reference semantics, once every size among the attributes is an int."""
        raise NotImplementedError

    def preconditions(self, *operands: TensorType) -> Iterable[Size]:
        """Constraints: sizes that must not be negative. Any unproved are checked at each call."""
        return ()

    def attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _attribute_names(cast(Any, type(self)))}

    def defined(self) -> Iterable[Symbol]:
        """The unbacked symbols that this op gives values to."""
        return ()

    def regions(self) -> list[Graph]:
        return []


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


@functools.cache
def _attribute_names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind) if field.repr]


class IllegalError(InternalError):
    """A node or a graph breaks the rules of the IR."""


class MisfitError(IllegalError):
    """A precondition fails whatever the sizes are."""


def equal(left: Size, right: Size) -> Shape:
    """Two sizes' equality, as preconditions."""
    return () if left == right else (left - right, right - left)


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise IllegalError(problem)


@dataclass(eq=False, slots=True)
class Value:
    """A graph's input, or a result of `node`."""

    type: TensorType
    node: Node | None = field(default=None, repr=False)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def op(self) -> Primitive | None:
        return self.node.op if self.node else None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.node.operands if self.node else ()


@dataclass(eq=False, slots=True)
class Node:
    op: Primitive
    operands: tuple[Value, ...]
    results: tuple[Value, ...] = ()
    source: SourceLocation | None = None
    serial: int = field(default_factory=itertools.count().__next__)
    """Nodes are numbered as they are made, which is a valid order to run them in."""


def result_types(op: Primitive, operands: Sequence[Value]) -> tuple[TensorType, ...]:
    types = [operand.type for operand in operands]
    try:
        inferred = op.infer(*types)
        if any(bounds(constraint)[1] < 0 for constraint in op.preconditions(*types)):
            raise MisfitError("the sizes do not fit")
    except IllegalError as error:
        raise type(error)(f"{op} of {types}: {error}") from None
    return inferred if isinstance(inferred, tuple) else (inferred,)


def make_node(op: Primitive, *operands: Value) -> Node:
    node = Node(op, operands)
    node.results = tuple(Value(type, node) for type in result_types(op, operands))
    return node


def apply(op: Primitive, *operands: Value) -> Value:
    """The result of a primitive that has just one."""
    (result,) = make_node(op, *operands).results
    return result


def reachable(roots: Iterable[Node | None], stop: Callable[[Node], bool]) -> list[Node]:
    """The roots and all that they read, in topological order, short of where `stop` holds."""
    seen: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and not stop(node):
            seen.add(node)
            pending.extend(operand.node for operand in node.operands)
    return sorted(seen, key=lambda node: node.serial)


def attribute_to(source: SourceLocation | None, roots: Iterable[Node | None]) -> None:
    """Give a source line to the nodes behind `roots` that have none yet."""
    if source is not None:
        for node in reachable(roots, stop=lambda node: node.source is not None):
            node.source = source
            for region in node.op.regions():
                attribute_to(source, region.nodes)


def sizes_within(attribute: object) -> Iterator[Expr]:
    if isinstance(attribute, Expr):
        yield attribute
    elif isinstance(attribute, TensorType):
        yield from sizes_within(attribute.shape)
    elif isinstance(attribute, tuple):
        for item in attribute:
            if type(item) is not int:
                yield from sizes_within(item)
    elif isinstance(attribute, Graph):
        yield from sizes_within(tuple(value.type for value in attribute.inputs))
        for node in attribute.nodes:
            yield from sizes_within(tuple(node.op.attributes().values()))


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from the values of `symbols`, and from `inputs`, to `outputs`."""

    symbols: tuple[Symbol, ...]
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @staticmethod
    def of(
        symbols: Iterable[Symbol],
        inputs: Iterable[Value],
        outputs: Sequence[Value],
        effects: Iterable[Node] = (),
    ) -> Graph:
        nodes = reachable([*(output.node for output in outputs), *effects], stop=lambda _: False)
        return Graph(tuple(symbols), tuple(inputs), tuple(nodes), tuple(outputs))

    @property
    def effects(self) -> list[Node]:
        return [node for node in self.nodes if node.op.has_effect]

    def used_values(self) -> set[Value]:
        """The values that a node reads or that the graph returns."""
        return {*self.outputs, *(x for node in self.nodes for x in node.operands)}

    def walk(self) -> Iterator[Node]:
        """Every node, including the nodes of regions."""
        for node in self.nodes:
            yield node
            for region in node.op.regions():
                yield from region.walk()

    def unbacked_symbols(self) -> set[Symbol]:
        """The data-dependent sizes, which the graph's own nodes define."""
        return {symbol for node in self.nodes for symbol in node.op.defined()}

    def preconditions(self) -> dict[Size, Node]:
        """The constraints that a call must not make negative, each with a node that relies on it.

        Constraints on unbacked sizes, or in branches and loops, are left until they are reached.
        """
        unbacked = self.unbacked_symbols()
        found: dict[Size, Node] = {}
        for node in self.nodes:
            for constraint in node.op.preconditions(*(operand.type for operand in node.operands)):
                found.setdefault(constraint, node)
        unproved = (x for x in found if not (known_le(0, x) or symbols(x) & unbacked))
        return {constraint: found[constraint] for constraint in unproved}

    def text(self, sources: bool = True) -> str:
        """The text that `ir.parse` reads. Saved files hold it, so its syntax never changes."""
        names: dict[Value, str] = {}

        def define(value: Value) -> str:
            names[value] = f"%{len(names)}"
            return f"{names[value]}: {value.type}"

        unbacked = sorted(self.unbacked_symbols() - {*self.symbols}, key=str)
        lines = [
            f"{word} {s.name} in {s.low}..{s.high} hint {s.hint}"
            for word, declared in (("size", self.symbols), ("late", unbacked))
            for s in declared
        ]
        lines += [f"input {define(value)}" for value in self.inputs]
        for node in self.nodes:
            arguments = [*(names[x] for x in node.operands), *node.op.attribute_texts()]
            line = f"{node.op.mnemonic}({', '.join(arguments)})"
            if node.results:
                line = f"{', '.join(map(define, node.results))} = {line}"
            if sources and node.source:
                line += f" at {json.dumps(node.source.file)}:{node.source.line}"
            lines.append(line)
        lines.append(f"return {', '.join(names[output] for output in self.outputs)}".rstrip())
        return "\n".join(lines)

    __str__ = text


def _attribute_text(value: object) -> str:
    match value:
        case tuple():
            return f"[{', '.join(map(_attribute_text, value))}]"
        case type():
            return value.__name__
        case Graph():
            return f"{{\n{textwrap.indent(str(value), '  ')}\n}}"
    known = value is None or isinstance(value, int | float | Expr | DType | TensorType)
    return str(value) if known else json.dumps(str(value))


@dataclass(frozen=True)
class Layout:
    """Where a graph's inputs and outputs lie in memory. Strides count elements."""

    input_strides: tuple[Shape, ...]
    output_strides: tuple[Shape, ...]
    """The strides of the first outputs, which are written to fresh memory."""
    mutated: tuple[int, ...] = ()
    """For each remaining output, the input whose memory receives it."""
    is_donated: bool = False
    """Whether the caller gives up its inputs, so that each may be freed after its last use."""
    weights: frozenset[int] = field(default=frozenset(), repr=False)
    """The inputs that are a model's weights, which only other packages' targets are told."""

    @staticmethod
    def dense(inputs: Iterable[Value], outputs: Iterable[Value]) -> Layout:
        first, second = (tuple(dense_strides(x.shape) for x in side) for side in (inputs, outputs))
        return Layout(first, second)
