"""A snapshot as an object file and a header, for a C program."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from rushlight import pipeline
from rushlight.errors import UnsupportedError
from rushlight.ir import Graph, Layout, Size, Symbol, TensorType
from rushlight.ir.effects import AsSize, Extern
from rushlight.ir.reproducers import reproducing
from rushlight.ir.shapes import dense_strides
from rushlight.ir.sizes import fits_64_bits, symbols
from rushlight.ir.unsupported import Unsupported, list_of
from rushlight.program.entry import entry_graph, is_number_or_tensor
from rushlight.program.snapshot import Snapshot
from rushlight.support.dump import Dump
from rushlight.support.files import replacing, with_companion
from rushlight.targets.cpu.c_header import Api, Parameter, is_generated
from rushlight.targets.cpu.c_object import standalone
from rushlight.targets.cpu.target import CpuTarget


def checked_paths(path: Path) -> tuple[Path, Path]:
    """The object file's path and the header's. Raises `InputError` unless both may be written."""
    return with_companion(path, ".h", "its header", lambda x: is_generated(x.read_bytes()))


def save(snapshot: Snapshot, path: Path, cpu: str | None) -> None:
    _, header_path = checked_paths(path)
    target, snapshot = CpuTarget(cpu), snapshot.with_known_zeros()
    graph, signature = entry_graph(snapshot, integers_are_tensors=False), snapshot.signature
    api = _api(snapshot, graph, path.stem)
    _refuse_what_needs_python(snapshot, graph, api)
    first_state = len(api.inputs)
    layout = replace(
        Layout.dense(graph.inputs, graph.outputs[: len(api.outputs)]),
        mutated=(*signature.mutated, *range(first_state, first_state + len(api.state))),
    )
    held = [x.array for x in snapshot.weights]
    threads = snapshot.adapter.threads()
    graph, layout, weights = pipeline.with_weights(graph, layout, held, target, threads)
    with reproducing(pipeline.compile_again, graph, layout, target.name):
        loops = pipeline.to_loops(graph, layout, target, Dump())
        arrays = [*map(target.device.download, weights)]
        code, header = standalone(loops, target.machine, api, arrays)
    with contextlib.ExitStack() as stack:
        stack.enter_context(replacing(path)).write_bytes(code)
        stack.enter_context(replacing(header_path)).write_bytes(header.encode("ascii"))


def _api(snapshot: Snapshot, graph: Graph, name: str) -> Api:
    contract, signature = snapshot.contract, snapshot.signature
    tensors = [
        (x.name, x.expected) for x in contract.arguments if isinstance(x.expected, TensorType)
    ]
    inputs = [Parameter(*x, k in signature.mutated) for k, x in enumerate(tensors)]
    results = zip(snapshot.nesting.result_paths(), signature.results, strict=True)
    paths = (path for path, result in results if is_number_or_tensor(result))
    outputs = [Parameter(path, x.type, True) for path, x in zip(paths, graph.outputs, strict=False)]
    # A caller in Python passes real tensors, whose sizes cannot be negative.
    natural: list[Size] = [s for s in graph.symbols if s.low == 0]
    natural += [n for _, type in tensors for n in type.shape if symbols(n)]
    guards = {**{n: f"{n} >= 0" for n in natural}, **contract.ranges, **contract.guards}
    guards = {constraint: text for constraint, text in guards.items() if fits_64_bits(constraint)}
    integers = {x.expected: x.name for x in contract.arguments if isinstance(x.expected, Symbol)}
    sizes = {symbol: integers.get(symbol, symbol.name) for symbol in graph.symbols}
    return Api(name, sizes, guards, inputs, outputs, [x.array for x in snapshot.state])


def _refuse_what_needs_python(snapshot: Snapshot, graph: Graph, api: Api) -> None:
    staged = "a size that comes from data or from floats"
    left = [
        Unsupported(node.op.name if isinstance(node.op, Extern) else staged, node.source)
        for node in graph.walk()
        if isinstance(node.op, Extern | AsSize)
    ]
    left += [
        Unsupported(f"the check that {text}, which needs floats", None)
        for constraint, text in api.guards.items()
        if not symbols(constraint) <= {*api.sizes}
    ]
    left += [
        Unsupported(f"a write to {x.name}, whose example was not contiguous", None)
        for k, (x, placed) in enumerate(zip(api.inputs, snapshot.signature.inputs, strict=True))
        if k in snapshot.signature.layout_matters and placed.strides != dense_strides(x.type.shape)
    ]
    if left:
        raise UnsupportedError(f"Rushlight cannot put these in an object file:{list_of(left)}")
