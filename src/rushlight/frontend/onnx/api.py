"""`rushlight.export` of an ONNX model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rushlight.errors import UnsupportedError
from rushlight.frontend.onnx.importer import Importer
from rushlight.frontend.onnx.inputs import Dimensions, declared_inputs, examples_of
from rushlight.frontend.onnx.model import Model, ModelOrigin, read
from rushlight.frontend.onnx.registry import Datum, TensorSequence, tensors_in
from rushlight.frontend.onnx.state import State
from rushlight.ir import Array, Graph, Symbol, Value, sizes
from rushlight.ir.effects import SEED
from rushlight.ir.graph import sizes_within
from rushlight.ir.unsupported import Unsupported, list_of
from rushlight.program.program import Program
from rushlight.program.snapshot import Snapshot
from rushlight.runtime.calling import TensorAdapter
from rushlight.runtime.contract import describe
from rushlight.runtime.devices import Device
from rushlight.runtime.nesting import Nesting
from rushlight.runtime.numpy_adapter import NumpyAdapter
from rushlight.support.collector import compiling


class NeedsExamplesError(UnsupportedError):
    """The model may compile once examples give the values of some of its inputs."""


class Imported(NamedTuple):
    snapshot: Snapshot
    fixed_inputs: Sequence[str]
    """The inputs whose examples have been compiled in, since they decide the graph's structure."""


def export(
    source: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    elsewhere: Callable[[Device], TensorAdapter] | None = None,
) -> Program:
    snapshot = imported(model := read(source), args, kwargs, dynamic_shapes).snapshot
    if snapshot.examples:  # They had better fit.
        snapshot.contract.check(describe(snapshot.adapter, snapshot.contract, snapshot.examples)[0])
    return Program(replace(snapshot, origin=ModelOrigin(model), adapter=NumpyAdapter(elsewhere)))


@compiling()
def imported(
    model: Model,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Imported:
    names, dimensions = [x.name for x in declared_inputs(model)], Dimensions(dynamic_shapes)
    examples = examples_of(names, args, kwargs or {})
    graph, state, results = _graph_of(model, dimensions, examples)
    if dimensions.learn_from(graph):
        graph, state, results = _graph_of(model, dimensions, examples)
    snapshot = Snapshot.of_graph(graph, [state.weights[x] for x in graph.inputs[len(names) :]])
    arguments = (
        replace(x, name=name) for x, name in zip(snapshot.contract.arguments, names, strict=True)
    )
    sources = state.guards | {x: node.source for x, node in graph.preconditions().items()}
    guards = {x: f"{x} >= 0 for {source}" for x, source in sources.items()}
    snapshot = replace(
        snapshot,
        contract=replace(snapshot.contract, arguments=(*arguments,), guards=guards),
        nesting=Nesting(dict.fromkeys(names), names, results),
        examples=[examples[x].copy() for x in names] if len(examples) == len(names) else None,
        float64_ops=state.float64_ops,
    )
    return Imported(snapshot, state.fixed_inputs)


def _graph_of(
    model: Model, dimensions: Dimensions, examples: Mapping[str, Array]
) -> tuple[Graph, State, Any]:
    """The Graph, whose last inputs are weights; what was built with it; and its results' tree."""
    declared = declared_inputs(model)
    inputs = {
        x.name: Value(type)
        for x, type in zip(declared, dimensions.types(declared, examples), strict=True)
    }
    importer = Importer(model, state := State({x: name for name, x in inputs.items()}, examples))
    results = dict(
        zip((x.name for x in model.proto.graph.output), importer.run(inputs), strict=False)
    )
    refused = importer.unsupported + [
        Unsupported(f"the output {name!r}, which is empty or has less than a byte an element", None)
        for name, x in results.items()
        if x is None or x in state.narrow
    ]
    refused += [
        Unsupported(f"the output {name!r}, a sequence whose length is not a constant", None)
        for name, x in results.items()
        if isinstance(x, TensorSequence) and x.has_spans
    ]
    if refused:
        raise (NeedsExamplesError if importer.needs_examples else UnsupportedError)(
            f"Rushlight cannot compile these in {model.title}:{list_of(refused)}"
        )
    graph = Graph.of((), (), [y for x in results.values() for y in tensors_in(x)], state.effects)
    used = graph.used_values()
    symbols: list[Symbol] = [
        *dict.fromkeys(s for x in inputs.values() for n in x.shape for s in sizes.symbols(n))
    ]
    symbols += [SEED] * any(SEED in n.symbols for n in sizes_within(graph))
    graph = replace(
        graph,
        symbols=(*symbols,),
        inputs=(*inputs.values(), *(x for x in state.weights if x in used)),
    )
    return (
        graph,
        state,
        {
            "kind": "dict",
            "keys": [*results],
            "items": [*map(_tree, results.values())],
            "named": True,
        },
    )


def _tree(x: Datum) -> Any:
    return (
        {"kind": "list", "items": [None] * len(x.items)} if isinstance(x, TensorSequence) else None
    )
