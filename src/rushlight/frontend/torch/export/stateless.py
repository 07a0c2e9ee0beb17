"""Reads a bare FX graph, from a `torch.compile` back end or `make_fx`, into a snapshot."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import GraphModule

from rushlight.errors import InputError, UnsupportedError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import for_export
from rushlight.frontend.torch.export.snapshots import Traced
from rushlight.frontend.torch.rules import RULES
from rushlight.frontend.torch.trace.aliasing import Alias
from rushlight.frontend.torch.trace.calls import leaves
from rushlight.frontend.torch.trace.capture import Capture, beyond_limits
from rushlight.frontend.torch.trace.recorder import Recorder
from rushlight.frontend.torch.trace.subclasses import Unwrapped
from rushlight.frontend.torch.trace.symbols import Symbols
from rushlight.ir.unsupported import list_of
from rushlight.program.snapshot import Snapshot
from rushlight.runtime.nesting import Nesting
from rushlight.support.collector import compiling
from rushlight.support.dump import Dump


@compiling()
def snapshot_of_graph(module: GraphModule, keep: Collection[compat.OpOverload]) -> Snapshot:
    """Its arguments are the placeholders, whose types are those that tracing left on them."""
    if excess := beyond_limits(module):
        raise UnsupportedError(f"Rushlight cannot import {excess.what}")
    nodes = module.graph.find_nodes(op="placeholder")
    names, examples = [x.name for x in nodes], [*map(compat.example_value, nodes)]
    if untyped := [x.name for x in nodes if x.users and compat.example_value(x) is None]:
        raise InputError(
            f"the graph does not record the type of {', '.join(untyped)}: trace it with"
            " torch.compile or make_fx, or pass it and its arguments to export_and_import"
        )
    for x in examples:
        if isinstance(item := compat.item_of_scalar_input(x), torch.SymFloat):
            float(item)  # Dynamo passes a float as a tensor. This makes it a guarded constant.
    made = leaves([*map(compat.example_value, module.graph.nodes)])
    gpus = (x.device for x in made if isinstance(x, torch.Tensor) and x.is_cuda)
    # The graph's own ShapeEnv, so that Dynamo checks any guard that our tracing adds.
    symbols = Symbols(compat.shape_env_of(examples) or for_export.new_shape_env())
    recorder = Recorder(symbols, {*RULES, *keep}, next(gpus, compat.CPU))
    with for_export.without_libraries(), torch.no_grad():
        capture = Capture(module, examples, recorder, by_value=True)
        if capture.obstacles:
            raise UnsupportedError(f"Rushlight cannot import:{list_of(capture.obstacles)}")
        results = [*leaves(capture.results)]
        if any(isinstance(x, Unwrapped) for x in (*capture.inputs, *results)):
            raise UnsupportedError("Rushlight cannot import a graph on tensor subclasses")
        first = sum(isinstance(x, Alias) for x in capture.inputs)
        held = {first + k: ([f"attribute_{k}"], x) for k, x in enumerate(capture.attributes)}
        tree = {"kind": "tuple", "items": [None] * len(results)}
        nesting = Nesting(dict.fromkeys(names), names, tree)
        arguments = dict(zip(names, capture.inputs, strict=True))
        return Traced(capture, arguments, held, results, nesting).snapshot(keep, Dump())
