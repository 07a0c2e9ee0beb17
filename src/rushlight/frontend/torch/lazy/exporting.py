"""`rushlight.lazy.pending`: exports what the tape has recorded as a `Program`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rushlight.errors import InputError
from rushlight.frontend.torch.adapter import TorchAdapter
from rushlight.frontend.torch.compat import for_lazy, pytree
from rushlight.frontend.torch.export.nesting import PytreeNesting
from rushlight.frontend.torch.export.snapshots import copied
from rushlight.frontend.torch.export.torch_dialect import AtenOrigin, known_calls, with_inputs
from rushlight.frontend.torch.lazy.fitting import Fit
from rushlight.frontend.torch.lazy.naming import (
    Names,
    argument_places,
    optimised_cells,
    weight_names,
)
from rushlight.frontend.torch.lazy.replay import Replay, structure_of
from rushlight.frontend.torch.lazy.runner import RUNNER
from rushlight.frontend.torch.lazy.tape import Cell, Entry, Place, Recording
from rushlight.frontend.torch.lazy.tensor import LazyTensor
from rushlight.frontend.torch.rules.importer import import_trace
from rushlight.frontend.torch.trace.doubles import float64_ops
from rushlight.ir import Array, Graph
from rushlight.program.program import Program
from rushlight.program.snapshot import Held, Snapshot
from rushlight.runtime.contract import Argument, Contract
from rushlight.runtime.signature import Signature


def pending_program(
    outputs: Any,
    arguments: Mapping[str, Any] | None,
    model: torch.nn.Module | None,
    optimizer: Any,
) -> Program:
    tensors, tree = pytree.tree_flatten(outputs)
    if strangers := [x for x in tensors if not isinstance(x, LazyTensor)]:
        kind = getattr(strangers[0], "device", None)
        what = f"a tensor on {kind}" if kind else type(strangers[0]).__name__
        raise InputError(f"pending takes tensors on the lazy device, not {what}")
    has_state = not (arguments is None and model is None and optimizer is None)
    if not tensors and model is None and optimizer is None:
        raise InputError("pending needs the lazy tensors that the program should return")
    optimisers = (
        [*optimizer]
        if isinstance(optimizer, list | tuple)
        else [optimizer] * (optimizer is not None)
    )
    with RUNNER.lock, for_lazy.plain_dispatch():
        RUNNER.finish_interrupted()
        given, names = argument_places(arguments or {}), weight_names(model, optimisers)
        for place in given.values():
            names.pop(place, None)
        places = [x._place for x in tensors]
        recording = _recording(places, given, names, has_state)
        if model is not None or optimisers:
            _check_optimisers(recording, names, optimised_cells(optimisers))
        nesting = PytreeNesting(dict.fromkeys(given, pytree.tree_structure(0)), [*given], tree)
        return Program(_snapshot(recording, places, given, names, nesting, has_state))


def _recording(
    results: Sequence[Place], arguments: Mapping[str, Place], names: Names, has_state: bool
) -> Recording:
    """What the results need. With state, that includes the writes to every named tensor, and to
    each other that the step starts from."""
    given = {place.cell for place in arguments.values()}
    tape = [x for x in RUNNER.tape if given.isdisjoint(place.cell for place in x.changed)]
    wanted = {place.cell for place in (*results, *names)}
    for error in (cell.error for cell in wanted if cell.error):
        raise error
    while True:
        also = [*results, *arguments.values()]
        recording = Recording(tape, wanted.__contains__, also, takes_zeros=names.__contains__)
        written = (x.cell for x in recording.inputs if x.cell.written_in == RUNNER.number)
        more = {cell for cell in written if has_state and cell.is_live()} - wanted - given
        if not more:
            break
        wanted |= more
    _check_arguments(recording.entries, arguments)
    if has_state:
        _check_whole(recording, given, names)
    for place in recording.outputs:
        if names.get(place):
            raise InputError(
                f"this step makes {names[place][0]}, so it is not like the steps that follow:"
                " call mark_step, and record another"
            )
    return recording


def _check_whole(recording: Recording, given: set[Cell], names: Names) -> None:
    """What has already run is no part of the program, and its results would be constants."""
    if not recording.entries:
        raise InputError("no op of the step is still recorded: call pending before it runs")
    sources = given | {place.cell for place in names}
    runs = [cell.met_in for cell in sources if cell.met_in >= RUNNER.marked]
    for cell in (x.cell for x in recording.inputs if runs and x.cell not in sources):
        if min(runs) <= cell.written_in < RUNNER.number:
            raise InputError(
                f"a part of the step has already run, for {RUNNER.last_early_run or 'op_by_op'}, so"
                " the program would lack it. Read no value within the step, and call mark_step"
                " before it"
            )


def _check_optimisers(recording: Recording, names: Names, owned: set[Cell]) -> None:
    """An optimiser that is not named may count its steps in Python, or make its state just now."""
    if not any(x.cell.is_weight and x.cell not in owned for x in recording.updated):
        return
    zeros = (x.made[0] for x in recording.entries if x.plan.makes_zeros)
    if any(x.cell.is_live() and x not in names for x in (*zeros, *recording.updated)):
        raise InputError(
            "the step updates weights with state that has no name: pass each of its optimisers as"
            " optimizer, and keep any other such state in the model's buffers"
        )


def _check_arguments(entries: Sequence[Entry], arguments: Mapping[str, Place]) -> None:
    """The ops that made an argument are left out, so the step must read only its last value."""
    kept, named = {*entries}, {place.cell: name for name, place in arguments.items()}
    read, lost = set[Cell](), dict[Cell, str]()
    for entry in RUNNER.tape:
        changed = {place.cell for place in entry.changed}
        if entry in kept:
            read.update(place.cell for place in entry.operands)
        for cell in changed & named.keys():
            if cell in read:
                raise InputError(
                    f"the argument {named[cell]!r} is written to at {entry.source}, after the step"
                    " has read it: call pending before that"
                )
            lost |= dict.fromkeys(changed - named.keys(), named[cell])
    for cell in lost.keys() & read:
        raise InputError(
            f"the op that makes the argument {lost[cell]!r} also makes another tensor of the step:"
            " name both, or call mark_step after it"
        )


def _value(recording: Recording, place: Place) -> Array:
    if place in recording.zeros:
        type: Any = place.meta.type
        return np.zeros(type.shape, type.dtype.numpy)
    return copied(place.real())


def _snapshot(
    recording: Recording,
    places: Sequence[Place],
    arguments: Mapping[str, Place],
    names: Names,
    nesting: PytreeNesting,
    has_state: bool,
) -> Snapshot:
    tracer, count = RUNNER.tracer, len(places)
    fit = Fit(tracer.symbols, [[*itertools.chain(*structure_of(recording)[1])]])
    replay = Replay(recording, tracer, fit, floats=None)
    # A snapshot has each result twice: laid out for a caller, and as a value for MLIR.
    results = [replay.functionaliser.copy(replay.alias(place)) for place in [*places] * 2]
    closed = replay.close(results, [*recording.updated, *recording.zeros] if has_state else ())
    graph, externs = import_trace(closed, tracer.recorder)
    trace, signature = known_calls(closed.trace, tracer.recorder, ()), closed.signature

    position = {place: k for k, place in enumerate(recording.inputs)}
    given, used = [position[x] for x in arguments.values()], graph.used_values()
    for name, k in zip(arguments, given, strict=True):
        if graph.inputs[k] not in used:
            raise InputError(
                f"the recorded ops that the step needs do not read the argument {name!r}"
            )
    held = [position[x] for x in dict.fromkeys([*names, *position]) if x in position]
    new_values = {k: j for j, k in enumerate(signature.mutated, 2 * count)}
    state = [k for k in held if k in new_values]
    weights = [
        k for k in held if graph.inputs[k] in used and k not in new_values and k not in given
    ]
    inputs, outputs = given + state + weights, [*range(2 * count), *map(new_values.get, state)]
    graph = replace(graph, inputs=_picked(graph.inputs, inputs))
    trace = replace(trace, outputs=_picked(trace.outputs, outputs))
    specs = _picked(signature.inputs, given)
    declared = (Argument(x, y.type, y.is_complex) for x, y in zip(arguments, specs, strict=True))

    def hold(k: int) -> Held:
        place = recording.inputs[k]
        return Held(tuple(names.get(place) or [f"tensor_{k}"]), _value(recording, place))

    return Snapshot(
        replace(graph, outputs=_picked(graph.outputs, outputs)),
        Signature(specs, signature.outputs[:count], (), signature.results[:count]),
        Contract(tuple(declared), {}, Graph.of((), [], [])),
        nesting,
        TorchAdapter(),
        tuple(map(hold, state)),
        tuple(map(hold, weights)),
        externs,
        AtenOrigin(with_inputs(trace, inputs)),
        float64_ops=[*float64_ops(closed.trace)],
    )


def _picked(items: Sequence[Any], positions: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(items[k] for k in positions)
