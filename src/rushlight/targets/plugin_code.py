"""Runs the code of another package's target as Rushlight runs its own.

The target sees only straight lines of the primitives that it takes. Control flow, extern calls,
errors, strides and Python's floats are dealt with here, or before.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rushlight import ops
from rushlight.errors import RushlightError
from rushlight.ir import Array, DType, Graph, Layout, Node, Value, make_node
from rushlight.ir.binding import bind
from rushlight.ir.effects import Check, Extern
from rushlight.ir.graph import sizes_within
from rushlight.ir.interpreter import interpret
from rushlight.ir.readings import readings
from rushlight.passes.doubles import split_scalars
from rushlight.passes.expand import expand, refuse
from rushlight.passes.simplify import simplify
from rushlight.runtime.buffers import Buffer, BufferDevice

_MOST_VARIANTS = 64


class Vendor(NamedTuple):
    """What is needed of a target, whether or not it has memory of its own."""

    device: BufferDevice
    takes: Callable[[Node], bool]
    dynamic: bool
    compile: Callable[[Graph, frozenset[int], Mapping[int, int]], Callable[..., Sequence[Any]]]


def _flags(graph: Graph) -> tuple[list[Value], Callable[..., Sequence[Array]]]:
    """A bool of rank 0 for each check, and what raises the first error, given their values."""
    nodes = [x for x in graph.effects if isinstance(x.op, Check)]
    checks = [x.op for x in nodes]

    def raise_first(*flags: Array) -> Sequence[Array]:
        for check, flag in zip(checks, flags, strict=True):
            check.evaluate(flag)
        return ()

    return [ops.reduce(x.operands[0], "and", range(x.operands[0].rank)) for x in nodes], raise_first


def with_checks_first(graph: Graph) -> Graph | None:
    """The graph with an extern call in the place of its checks, if it has any. That ends a piece,
    so every error is raised before a buffer is overwritten."""
    flags, raise_first = _flags(graph)
    call = make_node(Extern("checks", (), raise_first, is_fallback=False), *flags)
    return Graph.of(graph.symbols, graph.inputs, graph.outputs, [call]) if flags else None


class PluginCode:
    """Takes the symbols' values and a buffer for each input, and gives one for each output."""

    def __init__(self, vendor: Vendor, graph: Graph, layout: Layout) -> None:
        self._vendor, self._count = vendor, len(graph.outputs)
        flags, self._raise_first = _flags(graph)
        graph = Graph.of(graph.symbols, graph.inputs, [*graph.outputs, *flags])
        self._scalars, graph = split_scalars(simplify(graph))
        given = {x: k for k, x in enumerate(graph.inputs) if x.dtype is DType.f64 and not x.rank}
        self._floats_given = {j: given[x] for j, x in enumerate(graph.outputs) if x in given}
        """The outputs that the host has worked out, each with its position among the inputs."""
        made = [j for j in range(len(graph.outputs)) if j not in self._floats_given]
        graph = replace(graph, outputs=_picked(graph.outputs, made))
        floats, read = self._scalars.used_values(), graph.used_values()
        self._floats = [k for k, x in enumerate(self._scalars.inputs) if x in floats]
        self._scalars = replace(self._scalars, inputs=_picked(self._scalars.inputs, self._floats))
        self._used = [k for k, x in enumerate(graph.inputs) if x in read]
        graph = replace(graph, inputs=_picked(graph.inputs, self._used))
        written = dict(enumerate(layout.mutated, len(layout.output_strides)))
        new_values = {written[j]: i for i, j in enumerate(made) if j in written}
        self._aliases = {i: new_values[k] for i, k in enumerate(self._used) if k in new_values}
        self._weights = frozenset(i for i, k in enumerate(self._used) if k in layout.weights)
        mentioned = {symbol for size in sizes_within(graph) for symbol in size.symbols}
        self._graph = replace(graph, symbols=tuple(s for s in graph.symbols if s in mentioned))
        readable = readings([n for x in graph.inputs for n in x.shape]) if vendor.dynamic else {}
        self._fixed = [symbol for symbol in self._graph.symbols if symbol not in readable]
        self._variant = functools.lru_cache(_MOST_VARIANTS)(self._compiled)
        if self._fixed:  # What it cannot take is reported now, and not by some later call.
            self._legal(bind(self._graph, {symbol: symbol.hint for symbol in self._fixed}))
        else:
            self._variant()

    def _legal(self, graph: Graph) -> Graph:
        takes, name = self._vendor.takes, self._vendor.device.owner
        for _ in range(2):  # Expansions leave much to simplify, which may make other primitives.
            graph = expand(simplify(graph), takes, sorts=False)
        refuse(f"for the target {name!r}", [x for x in graph.nodes if not takes(x)])
        return graph

    def _compiled(self, *values: int) -> Callable[..., Sequence[Any]]:
        if not self._graph.outputs:  # Views of the inputs leave nothing to compute.
            return lambda *_: ()
        fixed = bind(self._graph, dict(zip(self._fixed, values, strict=True)))
        return self._vendor.compile(self._legal(fixed), self._weights, self._aliases)

    def __call__(self, sizes: Sequence[int], inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        bound, device = dict(zip(self._scalars.symbols, sizes, strict=True)), self._vendor.device
        function = self._variant(*(bound[s] for s in self._fixed))
        if self._scalars.outputs:
            scalars = interpret(self._scalars, sizes, [inputs[k].on_host() for k in self._floats])
            inputs = [*inputs, *(device.buffer(np.asarray(x)) for x in scalars)]
        floats = {j: np.array(inputs[k].on_host()) for j, k in self._floats_given.items()}
        handles = [*function(*(inputs[k].on_device() for k in self._used))]
        outputs = self._graph.outputs
        if len(handles) != len(outputs):
            counts = f"{len(handles)} results, not {len(outputs)}"
            raise RushlightError(f"the target {device.owner!r} returned {counts}")
        pairs = zip(outputs, handles, strict=True)
        results = [Buffer(device, bind(x.type, bound), None, handle) for x, handle in pairs]
        for j, value in floats.items():
            results.insert(j, device.buffer(value))
        self._raise_first(*(flag.on_host() for flag in results[self._count :]))
        return results[: self._count]


def _picked(values: Sequence[Value], positions: Sequence[int]) -> tuple[Value, ...]:
    return tuple(values[k] for k in positions)
