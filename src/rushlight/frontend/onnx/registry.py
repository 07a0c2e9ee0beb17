"""The rule table, the `rule` decorator that fills it, and what a rule may ask about its node.

A rule's positional parameters are the node's inputs, with None for one that is left out. Its
keyword-only parameters are the attributes, in snake case, and `node`, which is its `Context`. An
attribute that has the name of a positional parameter arrives as a constant tensor, so one rule
serves the opsets from before that attribute became an input.
"""

from __future__ import annotations

import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from rushlight import ops
from rushlight.frontend.onnx.extents import stretchable
from rushlight.frontend.onnx.state import State
from rushlight.frontend.onnx.tensors import InvalidError, RefusalError
from rushlight.ir import DType, Size, SourceLocation, TensorType, Value, make_node
from rushlight.ir.effects import SEED, Check
from rushlight.ir.sizes import known_le
from rushlight.ops.random import Draws, hashed

F = TypeVar("F", bound=Callable[..., Any])
MICROSOFT = "com.microsoft"


class Span(NamedTuple):
    """Tensors that lie side by side in a sequence, and whose number may vary."""

    joined: Value
    """They are its rows, unless there are `lengths`."""
    lengths: Value | None = None
    """The size of each along `axis`, along which they are joined."""
    axis: int = 0


@dataclass(frozen=True)
class TensorSequence:
    """ONNX's sequence."""

    items: tuple[Value | Span, ...]
    earlier: object = None
    """In a loop's body, stands for what comes before `items`, which cannot be read there."""

    @property
    def has_spans(self) -> bool:
        return any(isinstance(x, Span) for x in self.items)


Datum: TypeAlias = Value | TensorSequence | None
"""What a name of the model stands for. None is an optional that is empty."""


def tensors_in(x: Datum | Span) -> list[Value]:
    if isinstance(x, TensorSequence):
        return [y for item in x.items for y in tensors_in(item)]
    return [y for y in (x if isinstance(x, Span) else [x]) if isinstance(y, Value)]


@dataclass(frozen=True)
class Subgraph:
    """An attribute that is a graph. Calling it builds its nodes, which may read the outer scope."""

    proto: Any
    run: Callable[[Sequence[Datum]], list[Datum]]


@dataclass
class Context:
    state: State
    source: SourceLocation
    opset: int
    outputs: Sequence[str]
    """The names of the node's outputs. One that is not wanted is empty."""
    has_drawn: bool = False

    def sizes(self, x: Value) -> list[Size]:
        """The elements of an integer tensor. Those that come from data become unbacked sizes."""
        return self.state.sizes(x)

    def shape(self, x: Value) -> list[Size]:
        """As `sizes`, for extents, which are checked not to be negative."""
        return [*map(self.extent, self.sizes(x))]

    def extent(self, size: Size) -> Size:
        if isinstance(size, int) and size < 0:
            raise InvalidError(f"{size} is no extent")
        return size if self.guard(size) else self.define(ops.as_value(size, DType.i64))

    def guard(self, size: Size) -> bool:
        """Requires a size not to be negative, and says whether that is settled before a call
        starts. It is not for one that depends on data, or in a branch or a loop."""
        if known_le(0, size):
            return True
        if self.state.effects is not self.state.top_effects or not self.state.is_backed(size):
            return False
        self.state.guards.setdefault(size, self.source)
        return True

    def define(self, scalar: Value, least: float = 0, most: float = math.inf) -> Size:
        """An unbacked size, whose value is an i64 of rank 0."""
        return self.state.define(self.state.knowledge.symbol(least, most), scalar)

    def ints(self, x: Value) -> list[int]:
        """The elements of a tensor that must be a constant, as axes must."""
        return [*map(int, self.state.array(x).flat)]

    def tensor_of(self, items: Sequence[Size], shape: Sequence[int] | None = None) -> Value:
        type = TensorType(DType.i64, (len(items),) if shape is None else tuple(shape))
        return self.state.tensor_of(items, type)

    def check(self, condition: Value, error: type[Exception], message: str) -> None:
        """Makes the compiled code raise unless the condition holds everywhere."""
        if (known := self.state.concrete(condition)) is None or not known.all():
            self.state.effects.append(
                make_node(Check(error, f"{message} ({self.source})"), condition)
            )

    def draws(self, shape: Sequence[Size], seed: float | None = None) -> Draws:
        """With a seed of the model's own, every call draws the same numbers."""
        self.has_drawn = True
        start: ops.Operand = SEED if seed is None else int(np.float32(seed).view(np.uint32))
        start = functools.reduce(hashed, self.state.iterations, start)
        return Draws(lambda: (start, next(self.state.streams)), shape)


def axis_in(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise InvalidError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def one_of(name: str, given: object, *choices: object) -> int:
    """Which of its choices an attribute has."""
    if given not in choices:
        raise InvalidError(f"its {name} is {given!r}, and not one of {choices}")
    return choices.index(given)


def unless_empty(x: Value | None) -> Value | None:
    """Some ops take an empty tensor for an input that is left out."""
    return None if x is None or x.type.count == 0 else x


class Rule(NamedTuple):
    function: Callable[..., Any]
    until: float
    """The last opset that it serves."""
    takes_narrow: bool
    """Whether it takes the types of less than a byte. See `State.narrow`."""
    broadcasts: bool
    """Whether its inputs broadcast against each other."""
    parameters: Mapping[str, inspect.Parameter]

    def __call__(
        self, node: Context, inputs: Sequence[Datum], attributes: Mapping[str, Any]
    ) -> list[Datum]:
        given, keywords = (
            [*inputs],
            {"node": node} if "node" in self.parameters else dict[str, Any](),
        )
        while given and given[-1] is None and len(given) > self._required:
            given.pop()
        if self.broadcasts:
            shapes = [x.shape for x in given if isinstance(x, Value)]
            given = [stretchable(x, shapes) if isinstance(x, Value) else x for x in given]
        for name, value in attributes.items():
            parameter = self.parameters.get(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
            if parameter is None or name == "node":
                raise RefusalError(f"the attribute {name!r}")
            if parameter.kind is not parameter.KEYWORD_ONLY:
                value = node.state.constant(np.asarray(value, np.int64 if value == [] else None))
            keywords[parameter.name] = value
        results = self.function(*given, **keywords)
        return [*results] if isinstance(results, list | tuple) else [results]

    @property
    def _required(self) -> int:
        parameters = self.parameters.values()
        return sum(x.kind is x.POSITIONAL_OR_KEYWORD and x.default is x.empty for x in parameters)


_TABLE: dict[tuple[str, str], list[Rule]] = {}


def rule(
    *names: str,
    domain: str = "",
    until: float = math.inf,
    takes_narrow: bool = False,
    broadcasts: bool = False,
) -> Callable[[F], F]:
    """Registers a function for some ops. It returns a value, or a list with one for each output."""

    def register(function: F) -> F:
        made = Rule(
            function, until, takes_narrow, broadcasts, inspect.signature(function).parameters
        )
        for name in names:
            _TABLE.setdefault((domain, name), []).append(made)
        return function

    return register


def rule_for(domain: str, name: str, opset: int) -> Rule | None:
    fitting = (x for x in _TABLE.get((domain, name), ()) if opset <= x.until)
    return min(fitting, key=lambda x: x.until, default=None)
