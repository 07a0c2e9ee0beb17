"""A snapshot as MLIR: the order of the entry function's arguments and results, and the files."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from rushlight.errors import InputError, UnsupportedError
from rushlight.files import replacing
from rushlight.frontend import torch_dialect
from rushlight.frontend.export.snapshot import Snapshot
from rushlight.frontend.options import list_of
from rushlight.frontend.tensors import to_tensor
from rushlight.frontend.trace import Unsupported
from rushlight.garbage import uncollected
from rushlight.ir import ops
from rushlight.ir.binding import inline
from rushlight.ir.effects import SEED, AsSize
from rushlight.ir.graph import Graph, Value, make_node, sizes_within
from rushlight.ir.readings import readings
from rushlight.ir.sizes import Expr, Symbol
from rushlight.ir.types import DType, TensorType
from rushlight.runtime.contract import Argument, Fixed
from rushlight.runtime.convention import Number, Result
from rushlight.targets.mlir.write import EMITTERS, write_mlir

_NUMBER_TYPES = {bool: DType.bool, int: DType.i64, float: DType.f64}


def _passed(snapshot: Snapshot, seeded: bool = True) -> list[Argument]:
    """Tensors, the integers that may vary, and a seed if there are random ops."""
    passed = [x for x in snapshot.contract.arguments if isinstance(x.expected, TensorType | Expr)]
    return passed + [Argument("seed", SEED)] * (seeded and snapshot.draws)


def _entry_results(
    snapshot: Snapshot, outputs: Sequence[Any], numbers: Sequence[Any]
) -> Iterator[Any]:
    """Tensors from `outputs`, the contract's `numbers`, and Python's constant ones."""
    rest = iter(outputs[len(snapshot.convention.fresh) :])
    for result in snapshot.convention.results:
        match result:
            case Result():
                yield next(rest)
            case Number(position):
                yield numbers[position]
            case Fixed(bool() | int() | float() as constant):
                yield constant
    yield from rest


def _numbers(snapshot: Snapshot, outputs: Sequence[Value]) -> Sequence[Value]:
    count = sum(isinstance(result, Number) for result in snapshot.convention.results)
    return outputs[len(outputs) - count :]


def entry_graph(snapshot: Snapshot) -> Graph:
    """The function as MLIR has it, where a number that is passed or returned is a tensor."""
    passed = [x.expected for x in _passed(snapshot)]
    inputs = [Value(x if isinstance(x, TensorType) else TensorType(DType.i64, ())) for x in passed]
    tensors = [value for value, x in zip(inputs, passed, strict=True) if isinstance(x, TensorType)]
    held = [Value(value.type) for value in snapshot.graph.inputs[len(tensors) :]]
    read = readings([size for value in tensors for size in value.shape])
    effects = [
        make_node(AsSize(x), value)
        for value, x in zip(inputs, passed, strict=True)
        if isinstance(x, Symbol) and x not in read
    ]
    numbers, definitions = inline(snapshot.contract.numbers, [])
    outputs, checks = inline(snapshot.graph, tensors + held)
    results = [
        x if isinstance(x, Value) else ops.as_value(x, _NUMBER_TYPES[type(x)])
        for x in _entry_results(snapshot, outputs, _numbers(snapshot, numbers))
    ]
    # A symbol that only a guard uses needs no definition, which not every dialect could write.
    graph = Graph.of(read, inputs + held, results, checks)
    for node in reversed(effects + definitions):
        used = {symbol for size in sizes_within(graph) for symbol in size.symbols}
        if isinstance(node.op, AsSize) and node.op.size in used:
            graph = Graph.of(read, graph.inputs, results, [node, *graph.effects])
    return graph


def _refuse_doubles(snapshot: Snapshot) -> None:
    """TOSA may do without the f64 that rules use for good measure, but not the user's own."""
    doubles = [
        Unsupported(call.source.op if call.source else str(call.op), call.source)
        for call in snapshot.trace.calls
        if call.op is not torch.ops.aten.scalar_tensor.default
        if any(result and result.meta.type.dtype is DType.f64 for result in call.results)
    ]
    if doubles:
        raise UnsupportedError(f"TOSA has no f64, which these ops give:{list_of(doubles)}")


@uncollected()
def to_text(snapshot: Snapshot, dialect: str, with_weights: bool, entry: str = "main") -> str:
    if dialect not in (*EMITTERS, "torch"):
        raise InputError(
            f"unknown dialect {dialect!r}; the dialects are {', '.join(EMITTERS)}, torch"
        )
    inside = snapshot.weights if with_weights else ()
    held = snapshot.state + snapshot.weights[len(inside) :]
    passed, contract = _passed(snapshot, seeded=dialect != "torch"), snapshot.contract
    names = [*(x.name for x in passed), *(x.names[0] for x in held)]
    constants = [x.array for x in inside]
    if dialect == "tosa":
        _refuse_doubles(snapshot)
    if dialect != "torch":
        guards = {**contract.ranges, **contract.guards}
        return write_mlir(entry_graph(snapshot), dialect, names, constants, guards, entry)
    trace = snapshot.trace
    tensors = iter(trace.inputs)
    inputs = [x.expected if isinstance(x.expected, Expr) else next(tensors) for x in passed]
    results = _entry_results(snapshot, trace.outputs, _numbers(snapshot, contract.numbers.outputs))
    return torch_dialect.write(
        trace.calls, [*inputs, *tensors], list(results), snapshot.sizes, names, constants, entry
    )


def save(snapshot: Snapshot, path: str | os.PathLike[str], dialect: str) -> None:
    text_path = Path(path)
    if not text_path.name or text_path.suffix == ".safetensors":
        raise InputError(
            f"{text_path} cannot name the text: the weights go beside it, in .safetensors"
        )
    held = snapshot.state + snapshot.weights
    metadata = {
        "format": "pt",
        "arguments": json.dumps([x.names[0] for x in held]),
        "tied": json.dumps({name: x.names[0] for x in held for name in x.names[1:]}),
    }
    with contextlib.ExitStack() as stack:
        text_file, weights_file = (
            stack.enter_context(replacing(x))
            for x in (text_path, text_path.with_suffix(".safetensors"))
        )
        tensors = {x.names[0]: to_tensor(x.array) for x in held}
        # The disk takes the weights while the text is being made.
        writing = stack.enter_context(ThreadPoolExecutor(1)).submit(
            safetensors.torch.save_file, tensors, weights_file, metadata
        )
        text_file.write_text(to_text(snapshot, dialect, with_weights=False), encoding="ascii")
        try:
            writing.result()
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
