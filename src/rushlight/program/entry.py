"""A snapshot as one function on values, which is how MLIR and C see it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from rushlight import ops
from rushlight.ir import DType, Expr, Graph, Symbol, TensorType, Value, make_node
from rushlight.ir.binding import inline
from rushlight.ir.effects import SEED, AsSize
from rushlight.ir.graph import sizes_within
from rushlight.ir.readings import readings
from rushlight.program.snapshot import Snapshot
from rushlight.runtime.contract import Argument
from rushlight.runtime.signature import Fixed, NumberResult, Result, TensorResult

_NUMBER_TYPES = {bool: DType.bool, int: DType.i64, float: DType.f64}


def passed_arguments(snapshot: Snapshot, seeded: bool = True) -> list[Argument]:
    """Tensors, the integers that may vary, and a seed if there are random ops."""
    passed = [x for x in snapshot.contract.arguments if isinstance(x.expected, TensorType | Expr)]
    return passed + [Argument("seed", SEED)] * (seeded and snapshot.draws)


def is_number_or_tensor(result: Result) -> bool:
    return not isinstance(result, Fixed) or type(result.value) in _NUMBER_TYPES


def entry_results(
    snapshot: Snapshot, outputs: Sequence[Any], numbers: Sequence[Any]
) -> Iterator[Any]:
    """Tensors from `outputs`, numbers from the contract's outputs, and Python's constant ones."""
    rest, results = iter(outputs[len(snapshot.signature.outputs) :]), snapshot.signature.results
    numbers = numbers[len(numbers) - sum(isinstance(x, NumberResult) for x in results) :]
    for result in filter(is_number_or_tensor, results):
        match result:
            case TensorResult():
                yield next(rest)
            case NumberResult(position):
                yield numbers[position]
            case Fixed(constant):
                yield constant
    yield from rest


def entry_aliases(snapshot: Snapshot, results: int) -> dict[int, int]:
    """For each mutated argument or buffer, which of this many results is its new value."""
    passed = passed_arguments(snapshot)
    tensors = [k for k, x in enumerate(passed) if isinstance(x.expected, TensorType)]
    written = [tensors[k] for k in snapshot.signature.mutated]
    written += range(len(passed), len(passed) + len(snapshot.state))
    return {k: result for result, k in enumerate(written, results - len(written))}


def entry_graph(snapshot: Snapshot, integers_are_tensors: bool = True) -> Graph:
    """A number that is returned is a tensor. One that is passed is a tensor too, or a symbol."""
    arguments = passed_arguments(snapshot)
    passed = [
        x.expected for x in arguments if integers_are_tensors or isinstance(x.expected, TensorType)
    ]
    inputs = [Value(x if isinstance(x, TensorType) else TensorType(DType.i64, ())) for x in passed]
    tensors = [value for value, x in zip(inputs, passed, strict=True) if isinstance(x, TensorType)]
    held = [Value(value.type) for value in snapshot.graph.inputs[len(tensors) :]]
    read = [*readings([size for value in tensors for size in value.shape])]
    if not integers_are_tensors:
        read = [*snapshot.contract.readings, *[SEED] * snapshot.draws]
    effects = [
        make_node(AsSize(x), value)
        for value, x in zip(inputs, passed, strict=True)
        if isinstance(x, Symbol) and x not in read
    ]
    numbers, definitions = inline(snapshot.contract.numbers, [])
    outputs, checks = inline(snapshot.graph, tensors + held)
    results = [
        x if isinstance(x, Value) else ops.as_value(x, _NUMBER_TYPES[type(x)])
        for x in entry_results(snapshot, outputs, numbers)
    ]
    # A symbol that only a guard uses needs no definition, which not every dialect could write.
    graph = Graph.of(read, inputs + held, results, checks)
    for node in reversed(effects + definitions):
        used = {symbol for size in sizes_within(graph) for symbol in size.symbols}
        if isinstance(node.op, AsSize) and node.op.size in used:
            graph = Graph.of(read, graph.inputs, results, [node, *graph.effects])
    return graph
