"""What the import of one model builds up: its weights, constants, effects and unbacked sizes."""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rushlight import ops
from rushlight.frontend.onnx.known import MOST_KNOWN, MOST_SYMBOLIC, Knowledge
from rushlight.frontend.onnx.tensors import RefusalError
from rushlight.ir import (
    Array,
    DType,
    Expr,
    Node,
    Size,
    SourceLocation,
    Symbol,
    TensorType,
    Value,
    make_node,
    sizes,
)
from rushlight.ir.effects import AsSize, Check
from rushlight.ir.graph import reachable
from rushlight.ir.primitives import ints
from rushlight.ir.unsupported import Unsupported
from rushlight.program.snapshot import Held

_LONGEST_SIZE = 400
"""In characters."""


def _may_wrap(size: Size) -> bool:
    return isinstance(size, Expr) and any(abs(scale) >> 31 for _, scale in size.terms)


class NeedsExampleError(RefusalError):
    """Inputs decide the structure of the graph, as axes do, and no example gives their values."""


class State:
    def __init__(self, inputs: Mapping[Value, str], examples: Mapping[str, Array]) -> None:
        self._inputs, self._examples = inputs, examples
        self.knowledge, self.streams = Knowledge(), itertools.count()
        self.weights: dict[Value, Held] = {}
        self.narrow: dict[Value, int] = {}
        """ONNX's element type of each value that is narrower than the dtype that holds it."""
        self.fixed_inputs: list[str] = []
        """The inputs whose examples have been compiled in."""
        self.float64_ops: list[Unsupported] = []
        """The model's own nodes on f64, as opposed to the f64 that a rule uses."""
        self.effects: list[Node] = []
        self.top_effects = self.effects
        self.iterations: list[Value] = []
        """The counters of the loops whose bodies are being built."""
        self.made: ChainMap[Any, Any] = ChainMap()
        """Constants, tensors of sizes, defined symbols and nodes' results, by what makes them. What
        a region has made is not seen outside it."""
        self.pure: set[Value] = set()
        """The values that depend on nothing but constants and sizes, and are known exactly."""
        self.guards: dict[Size, SourceLocation] = {}
        """Sizes that a call must not make negative, besides the Graph's own preconditions."""
        self._weight_names: set[str] = set()

    @contextlib.contextmanager
    def region(self) -> Iterator[list[Node]]:
        """Yields the list that gathers the effects of a branch or of a loop's body."""
        outer = self.effects, self.made
        self.effects, self.made = [], self.made.new_child()
        try:
            yield self.effects
        finally:
            self.effects, self.made = outer

    def constant(self, array: Array, name: str = "constant") -> Value:
        """A scalar or a few integers are written into the Graph, and all else is a weight."""
        if array.size > (1 if DType.of(array).is_float else MOST_SYMBOLIC):
            return self.weight(array, name)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self.made:
            if array.size > 1:
                made = ops.constant(array)
            else:
                one = array.reshape(()) if array.size else np.zeros((), array.dtype)
                made = ops.broadcast(ops.constant(one), array.shape)
            self.made[key] = made
            self.pure.add(made)
        found: Value = self.made[key]
        return found

    def weight(self, array: Array, name: str) -> Value:
        names = (f"{name}#{k}" if k else name for k in itertools.count())
        self._weight_names.add(name := next(x for x in names if x not in self._weight_names))
        self.weights[value := Value(TensorType.of(array))] = Held((name,), array)
        self.knowledge.tell(value, array)
        return value

    def tensor_of(self, items: Sequence[Size], type: TensorType) -> Value:
        """A tensor of these sizes."""
        if all(isinstance(n, int) for n in items):
            return self.constant(np.asarray(items, type.dtype.numpy).reshape(ints(type.shape)))
        if (key := (type, *items)) not in self.made:
            pieces = [ops.as_value(n, type.dtype) for n in items]
            whole = ops.concat([ops.reshape(x, [1]) for x in pieces], 0) if type.rank else pieces[0]
            self.made[key] = ops.reshape(whole, type.shape)
            self.pure.add(self.made[key])
        found: Value = self.made[key]
        return found

    def folded(self, x: Value) -> Value:
        """The simplest form of what a rule has made from pure values. Sizes neither round nor
        wrap, so what might do either keeps its nodes."""
        is_small = (
            all(isinstance(n, int) for n in x.shape) and sizes.hint(x.type.count) <= MOST_SYMBOLIC
        )
        if not is_small or (array := self.knowledge.of(x)) is None:
            return x
        if array.dtype != object:
            return self.constant(array) if array.size < 2 or not x.dtype.is_float else self._pure(x)
        items = [*array.flat]
        if x.dtype not in (DType.i64, DType.bool) or any(map(_may_wrap, items)):
            return x
        return x if self._undefined(items) else self.tensor_of(items, x.type)

    def abbreviated(self, x: Value) -> Value:
        """`x`, with an unbacked size for each that has grown too long to reason about."""
        for n in x.shape:
            if isinstance(n, Expr) and len(n.text) > _LONGEST_SIZE and ("size", n) not in self.made:
                symbol = self.knowledge.symbol(max(n.low, 0), n.high, sizes.hint(n))
                self.made["size", n] = self.define(symbol, ops.as_value(n, DType.i64))
        return ops.shape_cast(x, [self.made.get(("size", n), n) for n in x.shape])

    def _pure(self, x: Value) -> Value:
        self.pure.add(x)
        return x

    def is_backed(self, size: Size) -> bool:
        """Whether the inputs' shapes give a size."""
        return all(any(symbol in x.shape for x in self._inputs) for symbol in sizes.symbols(size))

    def _undefined(self, items: Sequence[Size]) -> list[Symbol]:
        used = sorted({symbol for n in items for symbol in sizes.symbols(n)}, key=str)
        return [x for x in used if x in self.knowledge.tentative and x not in self.made]

    def known(self, x: Value) -> list[Size] | None:
        """The elements of an integer tensor, if the sizes that are already defined give them."""
        array = self.knowledge.of(x)
        if array is None or x.dtype.is_float:
            return None
        items = [n if isinstance(n, Expr) else int(n) for n in array.flat]
        return None if self._undefined(items) else items

    def sizes(self, x: Value) -> list[Size]:
        """The elements of an integer tensor. Those that come from data become unbacked sizes."""
        x = x if x.dtype in (DType.i64, DType.i32) else ops.convert(x, DType.i64)
        if (array := self.knowledge.of(x)) is None:
            return [*map(int, self.array(x).flat)]
        items = [n if isinstance(n, Expr) else int(n) for n in array.flat]
        for symbol in self._undefined(items):
            tensor, position = self.knowledge.tentative[symbol]
            element = ops.reshape(ops.slice_axis(ops.flatten(tensor), 0, position, 1), ())
            self.define(symbol, ops.convert(element, DType.i64))
        return items

    def define(self, symbol: Symbol, scalar: Value) -> Symbol:
        self.effects.append(make_node(AsSize(symbol), scalar))
        self.made[symbol] = True
        return symbol

    def concrete(self, x: Value) -> Array | None:
        """The value of a weight, or of a small tensor that depends on no input."""
        array = self.weights[x].array if x in self.weights else self.knowledge.of(x)
        return None if array is None or array.dtype == object else array

    def array(self, x: Value) -> Array:
        """The value of a tensor that must be a constant. If it comes from inputs, their examples
        are compiled in, and each call checks that it passes the same."""
        if (found := self.concrete(x)) is not None:
            return found
        behind = {x, *(y for node in reachable([x.node], lambda _: False) for y in node.operands)}
        inputs = {y: name for y, name in self._inputs.items() if y in behind}
        if not inputs or any(sizes.hint(y.type.count) > MOST_KNOWN for y in inputs):
            raise RefusalError("an operand that must be a constant, and is not")
        if not set(inputs.values()) <= self._examples.keys():
            raise NeedsExampleError(
                f"an operand that must be a constant, and comes from {', '.join(inputs.values())}"
                " (an example would fix its value)"
            )
        for value, name in inputs.items():
            self._fix(value, name)
        self.knowledge.forget_guesses()
        if (found := self.concrete(x)) is None:
            raise RefusalError("an operand that must be a constant, and is not")
        return found

    def _fix(self, x: Value, name: str) -> None:
        if name not in self.fixed_inputs:
            self.fixed_inputs.append(name)
            self.knowledge.tell(x, example := self._examples[name])
            message = f"the program was exported for {name} = {example.tolist()}"
            same = ops.eq(ops.shape_cast(x, example.shape), ops.constant(example))
            self.top_effects.append(make_node(Check(RuntimeError, message), same))
