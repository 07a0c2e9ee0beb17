"""A small builder of MLIR text, with CSE and dead code elimination. Every op is pure unless it has
no results: a repeated op is printed once, and an unused one not at all."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rushlight.ir import Array, DType, Shape, Size, SourceLocation
from rushlight.ir.pointwise import widened

_NAME = re.compile(r"%\d+")
_LONGEST_READABLE = 16


def string(text: str) -> str:
    """A string literal, in plain ASCII on one line whatever `text` holds."""
    plain = set(range(32, 127)) - set(b'"\\')
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:02X}" for byte in data) + '"'


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def integers(items: Iterable[Size], type: str = "i64") -> str:
    """A dense array attribute."""
    text = listed(items)
    return f"array<{type}: {text}>" if text else f"array<{type}>"


def element_type(dtype: DType, signless: bool = True) -> str:
    if dtype.kind == "u":
        return f"{'' if signless else 'u'}i{8 * dtype.bytes}"
    if dtype.is_float8:
        return f"f8{dtype.name[2:].upper()}"
    return "i1" if dtype is DType.bool else dtype.name


def extents(shape: Shape) -> list[str]:
    return [str(size) if isinstance(size, int) else "?" for size in shape]


def is_static(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def number(scalar: Array) -> str:
    """The exact literal of an array of one element."""
    dtype = DType.of(scalar)
    if dtype is DType.bool:
        return "true" if scalar.item() else "false"
    if not dtype.is_float:
        return str(scalar.item())
    value: Any = widened(scalar).reshape(())[()]
    if math.isfinite(value):
        return np.format_float_scientific(value, trim="0")
    return f"0x{scalar.view(f'u{dtype.bytes}').item():0{2 * dtype.bytes}X}"


def dense(array: Array) -> str:
    """A constant's elements. Bools are never in hexadecimal, whose packing varies by version."""

    def nested(part: Array) -> str:
        if part.ndim == 0:
            return number(part)
        return f"[{listed(nested(part[k, ...]) for k in range(len(part)))}]"

    if array.size <= 1:
        return f"dense<{number(array) if array.size else ''}>"
    if array.dtype == np.bool_:
        return f"dense<{str(array.tolist()).lower()}>"
    if array.size <= _LONGEST_READABLE:
        return f"dense<{nested(array)}>"
    return f'dense<"0x{np.ascontiguousarray(array).reshape(-1).view(np.uint8).data.hex()}">'


def attribute(value: Any) -> str:
    """The attribute for a Python constant or a list of them. Anything else becomes a string."""
    match value:
        case bool():
            return str(value).lower()
        case int():
            return f"{value} : i64"
        case float():
            return f"{number(np.asarray(value))} : f64"
        case list() | tuple():
            return f"[{listed(map(attribute, value))}]"
    return string(str(value))


def dictionary(settings: Iterable[tuple[str, Any]]) -> str:
    return f"{{{listed(f'{string(key)} = {attribute(value)}' for key, value in settings)}}}"


@dataclass(frozen=True)
class Ssa:
    name: str
    type: str

    def __str__(self) -> str:
        return self.name


def types(values: Iterable[Ssa]) -> str:
    return listed(value.type for value in values)


@dataclass(frozen=True)
class _Op:
    results: tuple[str, ...]
    text: str
    location: str


@dataclass
class Block:
    ops: list[_Op] = field(default_factory=list)

    def pieces(self) -> list[str]:
        used: set[str] = set()
        pieces: list[str] = []
        for op in reversed(self.ops):
            if not op.results or used.intersection(op.results):
                used.update(_NAME.findall(op.text) if "%" in op.text else ())
                defined = f"{listed(op.results)} = " if op.results else ""
                pieces += ["\n", op.location, op.text.replace("\n", "\n  "), defined, "  "]
        return pieces[::-1]


class ModuleText:
    def __init__(self) -> None:
        self.comments: list[str] = []
        self.attributes: list[str] = []
        """If there are none, the module is left implicit."""
        self.functions: list[Sequence[str]] = []
        """Each function's text in pieces, since one may hold gigabytes."""
        self.function_names: dict[tuple[str, ...], str] = {}
        self.misfits: list[str] = []
        """A line for each op that breaks a limit which the module must keep."""
        self._aliases: dict[str, str] = {}

    def add_entry(self, name: str, pieces: Sequence[str]) -> None:
        symbol = name if name.isascii() and name.isidentifier() else string(name)
        self.functions.insert(0, [f"func.func @{symbol}", *pieces])

    def alias(self, kind: str, text: str) -> str:
        return self._aliases.setdefault(text, f"#{kind}{len(self._aliases)}")

    def location(self, source: SourceLocation | None) -> str:
        if source is None:
            return ""
        place = f"{string(source.file)}:{source.line}:0"
        named = f"{string(source.op)}({place})" if source.op else place
        return f" loc({self.alias('loc', f'loc({named})')})"

    def __str__(self) -> str:
        comments = [f"// {line.encode('unicode_escape').decode()}\n" for line in self.comments]
        aliases = [f"{name} = {text}\n" for text, name in self._aliases.items()]
        body = [*itertools.chain(*self.functions)]
        if self.attributes:
            body = [f"module attributes {{{listed(self.attributes)}}} {{\n", *body, "}\n"]
        return "".join([*comments, *aliases, *body])


class OpBuilder:
    """Writes the ops of one function."""

    def __init__(self, module: ModuleText) -> None:
        self.module = module
        self.source: SourceLocation | None = None
        self.locates = True
        self._block = Block()
        self._known: ChainMap[str, tuple[str, ...]] = ChainMap()
        self._numbers = itertools.count()

    def fresh(self, type: str) -> Ssa:
        """A name for the argument of a block."""
        return Ssa(f"%{next(self._numbers)}", type)

    def several(self, text: str, *result_types: str) -> list[Ssa]:
        names = self._known.get(text)
        if not names:
            names = self._known[text] = tuple(self.fresh(type).name for type in result_types)
            location = self.module.location(self.source if self.locates else None)
            self._block.ops.append(_Op(names, text, location))
        return [Ssa(name, type) for name, type in zip(names, result_types, strict=True)]

    def forget_last(self) -> None:
        """Exempts the latest op from CSE, because it gives other results each time."""
        self._known.pop(self._block.ops[-1].text, None)

    def op(self, text: str, type: str) -> Ssa:
        return self.several(text, type)[0]

    def generic(
        self,
        name: str,
        operands: Sequence[Ssa],
        result_types: Sequence[str],
        /,
        regions: Sequence[str] = (),
        **properties: object,
    ) -> list[Ssa]:
        """An op in the generic form, which every version of MLIR reads alike."""
        text = f'"{name}"({listed(operands)})'
        if properties:
            text += f" <{{{listed(f'{key} = {value}' for key, value in properties.items())}}}>"
        if regions:
            text += f" ({listed(regions)})"
        results = result_types[0] if len(result_types) == 1 else f"({listed(result_types)})"
        return self.several(f"{text} : ({types(operands)}) -> {results}", *result_types)

    def end(self, name: str, values: Sequence[Ssa]) -> None:
        """End a block with an op such as `scf.yield`."""
        self.several(f"{name} {listed(values)} : {types(values)}" if values else name)

    def function(
        self,
        arguments: Sequence[Ssa],
        results: Sequence[Ssa],
        names: Sequence[str] = (),
        attributes: Sequence[Sequence[str]] = (),
        result_attributes: Sequence[Sequence[str]] = (),
    ) -> list[str]:
        """End the function, and give the text that follows its name."""
        self.source = None
        self.end("return", results)
        labels = [f" loc({string(name)})" for name in names] or [""] * len(arguments)
        for k, marks in enumerate(attributes):
            labels[k] = f" {{{listed(marks)}}}" * bool(marks) + labels[k]
        labelled = zip(arguments, labels, strict=True)
        listing = listed(f"{x}: {x.type}{label}" for x, label in labelled)
        returned = [x.type for x in results]
        for k, marks in enumerate(result_attributes):
            returned[k] += f" {{{listed(marks)}}}" * bool(marks)
        return [f"({listing}) -> ({listed(returned)}) {{\n", *self._block.pieces(), "}\n"]

    @contextlib.contextmanager
    def block(self, isolated: bool = False) -> Iterator[Block]:
        """Ops go into a new block. Unless it is isolated, they may use the values around it."""
        outer = self._block, self._known, self.source
        self._block, self._known = Block(), ChainMap() if isolated else self._known.new_child()
        try:
            yield self._block
        finally:
            self._block, self._known, self.source = outer


def region(block: Block, arguments: Sequence[Ssa] = ()) -> str:
    declared = listed(f"{x}: {x.type}" for x in arguments)
    label = f"^bb0({declared}):\n" if arguments else ""
    return "".join(["{\n", label, *block.pieces(), "}"])
