"""Writes a Graph as an MLIR module in linalg, StableHLO or TOSA: legalises it, then emits it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rushlight import ops
from rushlight.ir import Array, DType, Graph, Layout, Size, Symbol, Value
from rushlight.ir.binding import inline
from rushlight.ir.quantised import LEVELS
from rushlight.ir.readings import readings
from rushlight.ir.reproducers import reproducing
from rushlight.ir.sizes import fits_64_bits, minimum, substitute, symbols
from rushlight.ir.verify import verify
from rushlight.passes.integer_products import recognise_integer_products
from rushlight.passes.scatters import with_slice_scatters
from rushlight.passes.simplify import simplify
from rushlight.support.dump import Dump
from rushlight.targets.mlir import legal
from rushlight.targets.mlir.emitter import Emitter
from rushlight.targets.mlir.linalg import Linalg
from rushlight.targets.mlir.options import EntryPoint
from rushlight.targets.mlir.printer import ModuleText
from rushlight.targets.mlir.sizes import MlirTensor
from rushlight.targets.mlir.stablehlo import StableHlo
from rushlight.targets.mlir.tosa import Tosa

EMITTERS: dict[str, type[Emitter]] = {"linalg": Linalg, "stablehlo": StableHlo, "tosa": Tosa}


def write_mlir(graph: Graph, dialect: str, entry: EntryPoint | None = None) -> str:
    entry = entry or EntryPoint.numbered(len(graph.inputs))
    with reproducing(write_again, graph, Layout.dense(graph.inputs, graph.outputs), dialect):
        return _written(graph, dialect, entry, Dump())


def write_again(graph: Graph, _: Layout, dialect: str) -> str:
    """The entry point that a reproducer script calls."""
    return _written(graph, dialect, EntryPoint.numbered(len(graph.inputs)), Dump(wanted=False))


def _written(graph: Graph, dialect: str, entry: EntryPoint, dump: Dump) -> str:
    emitter = EMITTERS[dialect](module := ModuleText(), entry.options)
    names, constants, guards = entry.arguments, entry.constants, entry.guards
    given = graph.inputs[: len(names)]
    module.comments += [f"{name}: {value.type}" for name, value in zip(names, given, strict=True)]
    module.comments += [f"requires {text}" for text in guards.values()]
    emitter.check_signature(graph, names)
    placed = emitter.place(graph, entry)
    graph = dump.stage("graph", verify(_with_small_constants(graph, constants, emitter, placed)))
    graph = dump.stage("simplify", verify(simplify(legal.without_checks(graph))))
    graph, emitter.mutated = with_slice_scatters(graph), entry.aliases.keys()
    graph = dump.stage("legalise", verify(emitter.legalise(recognise_integer_products(graph))))

    arguments = emitter.arguments(given)
    _require_relations(emitter, arguments, names)
    emitter.measure(arguments)
    readable = readings([size for value in given for size in value.shape]).keys()
    for constraint, text in guards.items():
        if symbols(constraint) <= readable and fits_64_bits(constraint):
            emitter.require(constraint, text)
    weights = [emitter.weight(k, array) for k, array in enumerate(constants, len(names))]
    results = emitter.run(graph, [*arguments, *weights])
    marks = (
        emitter.argument_attributes(entry, arguments),
        emitter.result_attributes(entry, len(results)),
    )
    module.add_entry(entry.name, emitter.b.function(arguments, results, names, *marks))
    emitter.check_module()
    return dump.stage(dialect, str(module), suffix="mlir")


def _require_relations(
    emitter: Emitter, arguments: Sequence[MlirTensor], names: Sequence[str]
) -> None:
    """Asserts the relations among the arguments' axes. Each axis gets a symbol of its own here, to
    check that it is what the others make it."""
    own = []
    for x, name in zip(arguments, names, strict=True):
        axes = enumerate(x.shape)
        shape = tuple(n if isinstance(n, int) else Symbol(f"{name}.shape[{k}]") for k, n in axes)
        own.append(replace(x, shape=shape))
    emitter.measure(own)
    expected, actual = ([size for x in side for size in x.shape] for side in (arguments, own))
    values: dict[Symbol, Size] = {}
    for symbol, reading in readings(expected).items():
        rest = substitute(reading.rest, values)
        values[symbol] = (actual[reading.position] - rest) // reading.scale
    for size, given in zip(expected, actual, strict=True):
        if symbols(size) <= values.keys() and (gap := substitute(size, values) - given) != 0:
            emitter.require(minimum(gap, -gap), f"{given} == {size}")


def _with_small_constants(
    graph: Graph, constants: Sequence[Array], emitter: Emitter, placed: Collection[int]
) -> Graph:
    """Inlines positions and masks, which the passes learn from, and a quantised model's scales and
    biases if the dialect works those into integers. Weights would only slow the passes."""
    has_levels = any(x.dtype in LEVELS for node in graph.nodes for x in node.operands)
    inputs = [Value(value.type) for value in graph.inputs]
    operands = inputs.copy()
    for k, array in enumerate(constants, len(inputs) - len(constants)):
        if k in placed:
            continue
        is_vector = array.squeeze().ndim < 2 and array.dtype != np.int8
        if inputs[k].dtype is DType.i64 or (is_vector and has_levels and emitter.folds_scales):
            operands[k] = ops.constant(array)
    return Graph.of(graph.symbols, inputs, *inline(graph, operands))
