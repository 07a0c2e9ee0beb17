"""Gathers an exported program's guards, the conditions that it assumes of its dynamic sizes, into a
`Contract`. They are checked at each call by `Contract.check`, in runtime/contract.py."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Sequence
from typing import Any

import sympy
from torch.export import ExportedProgram

from rushlight import ops
from rushlight.errors import UnsupportedError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import for_export
from rushlight.frontend.torch.trace.recorder import Recorder
from rushlight.frontend.torch.trace.symbols import Scalar, symbol_of
from rushlight.ir import DType, Expr, Graph, Size, Symbol, TensorType
from rushlight.ir.effects import SEED
from rushlight.ir.sizes import known_le, product, substitute, symbols, terms, total
from rushlight.ops.formulas import Formulas, nonzero
from rushlight.runtime.contract import Argument, Contract
from rushlight.runtime.signature import Fixed


def declared_symbols(program: ExportedProgram, shape_env: Any) -> dict[Any, Symbol]:
    """Each symbol with the name and the range that the user gave it.

    PyTorch traces as if no size were below 2, but lets 0 and 1 through unless a named `Dim` forbids
    them. So do we, and what would go wrong at those sizes becomes a guard.
    """
    declared: dict[Any, Symbol] = {}
    names = for_export.dim_names(shape_env) if shape_env else {}
    for symbol, span in program.range_constraints.items():
        if symbol.is_Symbol and (hint := compat.symbol_facts(shape_env, symbol)[2]) is not None:
            name = names.get(symbol, "")
            low = sympy.Integer(0) if span.lower == 2 and not name else span.lower
            usable = is_usable_name(name) and name not in map(str, declared.values())
            declared[symbol] = symbol_of(name if usable else symbol.name, low, span.upper, hint)
    return declared


def is_usable_name(name: str) -> bool:
    is_reserved = re.fullmatch(r"(s|u|derived|rounded)\d+|_.*", name)
    return name.isascii() and name.isidentifier() and not is_reserved


def _spellings(position: int, argument: Argument) -> dict[str, Size]:
    """The ways in which export's guards write an argument's sizes. Strict export counts leaves."""
    match = re.match(r"\w+", argument.name)
    head = match[0] if match else ""
    places = [f"L[{head!r}]{argument.name[len(head) :]}", f"L['flat_args'][{position}]"]
    if variadic := re.fullmatch(r"(\w+)_(\d+)", head):
        places.append(f"L[{variadic[1]!r}][{variadic[2]}]{argument.name[len(head) :]}")
    expected = argument.expected
    if isinstance(expected, TensorType):
        return {f"{x}.size()[{k}]": size for x in places for k, size in enumerate(expected.shape)}
    return {} if isinstance(expected, Fixed) else dict.fromkeys(places, expected)


def _inequality(constraint: Size) -> str:
    above = total(product([scale, *atoms]) for atoms, scale in terms(constraint) if scale > 0)
    return f"{above} >= {above - constraint}"


def contract_of(
    exported_guards: Sequence[str],
    arguments: Sequence[Argument],
    graph: Graph,
    numbers: Sequence[Expr | Scalar],
    rooms: Sequence[Size],
    recorder: Recorder,
    above_one: Collection[Symbol] = (),
) -> Contract:
    """Gather the guards of PyTorch, of our own tracing and of the Graph's preconditions.

    `numbers` are the numbers among the results, and `rooms` the constraints of each `as_strided`.
    PyTorch's guards are left out where they say only that the symbols `above_one` are not 1.
    """
    known, shape_env = recorder.symbols, recorder.symbols.shape_env
    bare = Contract(tuple(arguments), {}, Graph.of((), (), ()))
    conditions = compat.guards_of(shape_env) if shape_env else []
    conditions = [x for x in conditions if not known.depends_on_data(x)]
    # Only Dynamo passes floats that vary, and it checks its own guards on them.
    conditions = [x for x in conditions if all(s.is_integer for s in x.free_symbols)]
    mentioned = [*conditions, *(x.expression for x in numbers if isinstance(x, Scalar))]
    mentioned += [x for x in known.originals.values() if not known.depends_on_data(x)]
    free = {s for x in mentioned for s in x.free_symbols}
    names = {s.name: known.convert(for_export.replaced(shape_env, s)) for s in free}
    for position, argument in enumerate(arguments):
        names |= _spellings(position, argument)
    formulas = Formulas(names)
    for symbol, original in list(known.originals.items()):
        if not original.is_Symbol:
            formulas.define(symbol, compat.python_text(original))

    def plain(text: str) -> str:
        text = re.sub(r"\b[su]\d+\b", lambda found: str(names.get(found[0], found[0])), text)
        text = re.sub(r"L\['flat_args'\]\[(\d+)\]", lambda k: arguments[int(k[1])].name, text)
        return re.sub(r"L\['(\w+)'\]", r"\1", ast.unparse(ast.parse(text.strip(), mode="eval")))

    guards: dict[Size, str] = {}
    # A live program has its guards in sympy; one that was loaded has them only as text.
    for text in (*map(compat.python_text, conditions), *exported_guards):
        if not re.search(r"\.(stride|storage_offset)\(", text):
            constraint = formulas.constraint(text)
            if not known_le(0, substitute(constraint, {x: x + 1 for x in above_one})):
                guards.setdefault(constraint, plain(text))
    for room in rooms:
        guards.setdefault(room, f"{_inequality(room)} for as_strided")
    for size in sorted(known.divisors, key=str):
        guards.setdefault(nonzero(size), f"{size} != 0, which it divides by")
    for size in sorted(recorder.unsqueezed, key=str):
        guards.setdefault(nonzero(size - 1), f"{size} != 1, which a squeeze would drop")
    for constraint, text in recorder.constraints.items():
        guards.setdefault(constraint, text)
    for constraint, node in graph.preconditions().items():
        where = f" for {node.source.op} at {node.source}" if node.source else ""
        guards.setdefault(constraint, _inequality(constraint) + where)
    results = [
        formulas.value(compat.python_text(x.expression))
        if isinstance(x, Scalar)
        else ops.as_value(x, DType.i64)
        for x in numbers
    ]
    defined = [symbol for node in formulas.definitions for symbol in node.op.defined()]
    available = {*bare.readings, *defined}
    if missing := set(graph.symbols) - available - {SEED}:
        listing = ", ".join(sorted(str(known.originals.get(symbol, symbol)) for symbol in missing))
        raise UnsupportedError(f"Rushlight cannot work out {listing} from the arguments' sizes")
    # The guards that are left out concern strides, of which the Graph knows nothing.
    kept = {m: text for m, text in guards.items() if symbols(m) <= available and not known_le(0, m)}
    outputs = [*(ops.as_value(size, DType.i64) for size in defined), *results]
    computation = Graph.of(bare.readings, (), outputs, formulas.definitions)
    return Contract(bare.arguments, kept, computation)
