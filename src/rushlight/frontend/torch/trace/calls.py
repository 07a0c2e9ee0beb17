"""The functional ATen trace: calls that neither alias nor mutate their tensors."""

from __future__ import annotations

import functools
import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import OpOverload
from rushlight.frontend.torch.tensors import DTYPES
from rushlight.ir import Shape, Size, SourceLocation, TensorType
from rushlight.ir.shapes import dense_strides
from rushlight.runtime.signature import NO_BITS, MathBits, TensorSpec


@dataclass(frozen=True, slots=True)
class Meta:
    """What eager PyTorch would know of a tensor, short of its data."""

    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: Size = 0
    is_conj: bool = False
    is_neg: bool = False
    """PyTorch's math bits: the tensor shows its memory conjugated, or negated."""
    on_host: bool = False
    """Whether it lies on the CPU, in a graph that runs on a GPU."""

    @staticmethod
    def contiguous(dtype: torch.dtype, shape: Sequence[Size]) -> Meta:
        return Meta(dtype, tuple(shape), dense_strides(shape))

    @property
    def math_bits(self) -> MathBits:
        return self.is_conj, self.is_neg

    def with_bits(self, bits: MathBits = NO_BITS) -> Meta:
        return self if bits == self.math_bits else replace(self, is_conj=bits[0], is_neg=bits[1])

    @property
    def type(self) -> TensorType:
        """A complex tensor has a further axis, for its two parts."""
        return TensorType(DTYPES[self.dtype], self.shape + (2,) * self.dtype.is_complex)

    @property
    def spec(self) -> TensorSpec:
        if not self.dtype.is_complex:
            return TensorSpec(
                self.type, self.strides, self.offset, False, self.math_bits, self.on_host
            )
        strides = *(2 * step for step in self.strides), 1
        return TensorSpec(self.type, strides, 2 * self.offset, True, self.math_bits, self.on_host)


@dataclass(eq=False, slots=True)
class Tensor:
    meta: Meta
    constant: torch.Tensor | None = None
    opaque: bool = False
    """Whether a call that could not be traced made the tensor. Such a trace is only reported on."""


@dataclass(frozen=True, eq=False)
class Draw:
    """One op's use of the graph's seed. Ops with the same number draw the same values."""

    number: int


@dataclass(frozen=True, slots=True)
class AtenCall:
    op: OpOverload
    args: tuple[Any, ...]
    """Every argument of the schema, in its order."""
    results: tuple[Tensor | None, ...]
    """The op's results, flattened; then the new value of each tensor that it writes to."""
    source: SourceLocation | None
    number: Any = None
    """The size or the scalar that an `item` call reads out of a tensor."""
    regions: tuple[Trace, ...] = ()
    """The regions of a `cond` or a `while_loop`, whose `args` are just its tensors."""
    seed: Tensor | Draw | None = None
    """The call's own random seed, or its own streams of the graph's."""


@dataclass(frozen=True)
class Trace:
    inputs: tuple[Tensor, ...]
    calls: tuple[AtenCall, ...]
    outputs: tuple[Tensor, ...]

    def __str__(self) -> str:
        names: dict[Tensor, str] = {}

        def name(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return Verbatim(names.setdefault(leaf, f"%{len(names)}"))
            return getattr(leaf, "expression", leaf)

        def define(tensor: Tensor | None) -> str:
            return f"{name(tensor)}: {tensor.meta.type}" if tensor else "_"

        lines = [f"input {define(tensor)}" for tensor in self.inputs]
        for call in self.calls:
            args = ", ".join(map(repr, map_leaves(name, call.args)))
            where = f" at {json.dumps(call.source.file)}:{call.source.line}" if call.source else ""
            made = ", ".join(map(define, call.results)) or name(call.number)
            lines.append(f"{made} = {call.op}({args}){where}")
            lines += [textwrap.indent(str(region), "  ") for region in call.regions]
        return "\n".join([*lines, f"return {', '.join(map(name, self.outputs))}"])


class Verbatim(str):
    """Text that stands without quotes when a container is printed."""

    __repr__ = str.__str__


class CannotTraceError(Exception):
    """A call does something that the trace cannot hold. The message names it."""


class NeedsAotError(CannotTraceError):
    """A call that the trace cannot hold, though AOTAutograd may rewrite it into one that it can."""


_CONTAINERS = list, tuple, dict, slice


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to all that is not a list, a tuple, a dict or a slice."""
    if not isinstance(tree, _CONTAINERS):
        return function(tree)
    if isinstance(tree, (list, tuple)):
        items = [
            map_leaves(function, x) if isinstance(x, _CONTAINERS) else function(x) for x in tree
        ]
        if isinstance(tree, list):
            return items
        if type(tree) is tuple:
            return tuple(items)
        if hasattr(tree, "n_fields"):  # Such as torch.return_types.max, whose fields have names.
            return type(tree)(items)
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return slice(*map_leaves(function, [tree.start, tree.stop, tree.step]))


def leaves(tree: Any) -> Iterator[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return iter(found)


def in_schema_order(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """All of a call's arguments by position, defaults included."""
    rest = compat.schema(op).arguments[len(args) :]
    return (*args, *(kwargs.get(parameter.name, parameter.default_value) for parameter in rest))


def settings_of(
    op: compat.OpOverload, args: Sequence[Any], operands: tuple[type, ...]
) -> tuple[tuple[str, Any], ...]:
    """By name, the arguments that are given and hold nothing of these types."""
    return tuple(
        (parameter.name, tuple(arg) if isinstance(arg, list) else arg)
        for parameter, arg in zip(compat.schema(op).arguments, args, strict=True)
        if arg is not None and not any(isinstance(x, operands) for x in leaves(arg))
    )


def as_python_call(op: OpOverload, args: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The reverse of `in_schema_order`. Keywords at their defaults are left out."""
    positional, keywords = [], {}
    for parameter, arg in zip(compat.schema(op).arguments, args, strict=True):
        if not parameter.kwarg_only:
            positional.append(arg)
        elif type(arg) is not type(parameter.default_value) or arg != parameter.default_value:
            keywords[parameter.name] = arg
    return positional, keywords


@functools.cache
def written_positions(op: OpOverload) -> list[int]:
    """Which of its arguments an op writes to."""
    aliases = (parameter.alias_info for parameter in compat.schema(op).arguments)
    return [k for k, alias in enumerate(aliases) if alias and alias.is_write]


def written_by(op: OpOverload, args: Sequence[Any]) -> list[Any]:
    """The tensors that a call writes to. `args` are in the schema's order."""
    return [x for x in leaves([args[k] for k in written_positions(op)]) if x is not None]
