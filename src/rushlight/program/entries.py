"""Programs with several entries, which share their weights and can share state.

One graph computes all that any entry does, so it is quantised, frozen and packed once. An entry is
the part of it that gives some of the results, with some sizes fixed. State is a tensor that the
caller holds, and passes to each entry that takes it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rushlight.errors import InputError, UnsupportedError
from rushlight.ir import Array, DType, Graph, Layout, Symbol, TensorType, Value, sizes
from rushlight.ir.binding import bind, inline
from rushlight.ir.graph import sizes_within
from rushlight.ir.primitives import ints
from rushlight.ir.shapes import dense_strides
from rushlight.program import module
from rushlight.runtime import object_code, saved
from rushlight.runtime.arena import aligned
from rushlight.runtime.compiled import CompiledGraph
from rushlight.runtime.contract import Argument, Contract
from rushlight.runtime.devices import HOST
from rushlight.runtime.native import NativeGraph
from rushlight.runtime.numpy_adapter import NumpyAdapter
from rushlight.runtime.saved import Saved, SavedCode
from rushlight.runtime.signature import TensorSpec
from rushlight.support.dump import Dump
from rushlight.targets import registry
from rushlight.targets.cpu import machine

if TYPE_CHECKING:
    from rushlight.program.snapshot import Snapshot


class Entry(NamedTuple):
    arguments: Sequence[str]
    results: Sequence[int]
    """Positions among the whole program's results."""
    sizes: Mapping[str, int] = {}
    """The values that it fixes for some symbols, by their names."""
    least: Mapping[str, int] = {}
    """The least values that it takes for others. It needs no code for smaller ones."""


@dataclass(frozen=True)
class Entries:
    """A compiled program's entries. They take and give dense arrays."""

    whole: Saved
    entries: Mapping[str, Entry]
    codes: Mapping[str, CompiledGraph]

    def contract(self, name: str) -> Contract:
        return _contract(self.whole.contract, self.entries[name])

    def bound(self, name: str, state: Sequence[Array] = ()) -> BoundEntry:
        return BoundEntry(self, name, state)

    def encoded(self) -> tuple[dict[str, Any], list[Array]]:
        """The header and the blocks of a saved file."""
        header, blocks = saved.encoded(self.whole)
        listed = {
            name: entry._asdict() | {"block": len(blocks) + k}
            for k, (name, entry) in enumerate(self.entries.items())
        }
        codes = [np.frombuffer(self.codes[x].object_code(), np.uint8) for x in self.entries]
        return header | {"entries": listed}, blocks + codes

    @staticmethod
    def decoded(header: Any, blocks: Sequence[Array]) -> Entries:
        """Links the saved code if this compiler made it for this processor, or compiles again."""
        whole, listed = saved.decoded(header, blocks), header["entries"]
        entries = {
            name: Entry(x["arguments"], x["results"], x["sizes"], x["least"])
            for name, x in listed.items()
        }
        if whole.code.made_for != object_code.maker(machine.host()):
            return _compiled(whole, *module.with_unpacking(whole.code), entries)
        codes = {}
        for name, entry in entries.items():
            symbols = Graph.of(_contract(whole.contract, entry).readings, (), ())
            codes[name] = NativeGraph(
                *object_code.unpack(blocks[listed[name]["block"]].tobytes(), symbols)
            )
        return Entries(whole, entries, codes)


class BoundEntry:
    """An entry, with some arrays as its last arguments. Those are looked at only once."""

    def __init__(self, entries: Entries, name: str, state: Sequence[Array]) -> None:
        whole, entry, contract = entries.whole, entries.entries[name], entries.contract(name)
        count, fixed = len(contract.arguments) - len(state), _fixed(whole.contract, entry)
        pairs = zip(contract.arguments[count:], map(_described, state), strict=True)
        distinct = {(x.expected, given): (x, given) for x, given in pairs}.values()
        arguments = *contract.arguments[:count], *(x for x, _ in distinct)
        self._contract, self._code = replace(contract, arguments=arguments), entries.codes[name]
        self._state = [given for _, given in distinct]
        self._held = [*state, *(x.array for x in whole.code.weights)]
        self._addresses = [x.ctypes.data for x in self._held]
        self._types = [bind(whole.signature.outputs[k].type, fixed) for k in entry.results]
        self._threads = NumpyAdapter().threads()

    def __call__(self, *arrays: Array) -> list[Array]:
        run, results = self.prepared(arrays)
        run()
        return results

    def prepared(
        self, arrays: Sequence[Array], spare: Sequence[Array] = ()
    ) -> tuple[Callable[[], None], list[Array]]:
        """A call that has been checked but not made, and the arrays that it will fill. Those are
        the `spare` results of another call, if they fit."""
        values, _ = self._contract.check([*map(_described, arrays), *self._state])
        types, results = [bind(x, values) for x in self._types], [*spare]
        if types != [*map(TensorType.of, spare)]:
            results = [np.empty(ints(x.shape), x.dtype.numpy) for x in types]
        given, fresh = ([x.ctypes.data for x in side] for side in (arrays, results))
        call = [values[x] for x in self._code.symbols], given + self._addresses + fresh

        def run(_alive: object = (arrays, results)) -> None:
            self._code.run(*call, self._threads)

        return run, results


def _described(x: Array) -> tuple[DType, tuple[int, ...]]:
    if not (x.flags.c_contiguous and x.flags.aligned):
        raise InputError("an entry takes only contiguous arrays")
    return DType.of(x), x.shape


def _fixed(whole: Contract, entry: Entry) -> dict[Symbol, Any]:
    named = {x.name: x for x in whole.readings}
    least = {named[name]: low for name, low in entry.least.items()}
    narrowed = {x: Symbol(x.name, low, x.high, max(x.hint, low)) for x, low in least.items()}
    return narrowed | {named[name]: value for name, value in entry.sizes.items()}


def _contract(whole: Contract, entry: Entry) -> Contract:
    fixed, named = _fixed(whole, entry), {x.name: x for x in whole.arguments}
    arguments = tuple(Argument(x, bind(named[x].expected, fixed)) for x in entry.arguments)
    own = Contract(arguments, {}, Graph.of((), (), ()))
    guards = ((bind(x, fixed), text) for x, text in whole.guards.items())
    known = own.readings.keys()
    kept = {x: text for x, text in guards if sizes.symbols(x) <= known and not sizes.known_le(0, x)}
    return replace(own, guards=kept)


def compile_entries(snapshot: Snapshot, entries: Mapping[str, Entry]) -> Entries:
    """For a snapshot whose arguments and results are all tensors. It is compiled for the CPU."""
    signature, graph = snapshot.signature, snapshot.graph
    module.refuse_externs(
        graph, "compile these, and a program with several entries has no fallback"
    )
    fresh, count = len(signature.outputs), len(signature.results) + len(signature.mutated)
    graph = Graph.of(graph.symbols, graph.inputs, graph.outputs[fresh:][:count], graph.effects)
    state = zip(graph.inputs[len(signature.inputs) :], snapshot.state, strict=False)
    if names := [held.names[0] for x, held in state if x in graph.used_values()]:
        raise UnsupportedError(
            f"the model keeps state of its own in {names[0]}, which it writes to"
        )
    values = graph.outputs[: len(signature.results)]
    inputs, outputs = (
        tuple(TensorSpec(x.type, dense_strides(x.type.shape)) for x in side)
        for side in (signature.inputs, values)
    )
    signature = replace(signature, inputs=inputs, outputs=outputs, results=())
    whole = Saved(
        SavedCode("", (), (), b"", ""), signature, snapshot.contract, snapshot.nesting, ()
    )
    return _compiled(whole, graph, [x.array for x in snapshot.state + snapshot.weights], entries)


def _compiled(
    whole: Saved, graph: Graph, arrays: Sequence[Array], entries: Mapping[str, Entry]
) -> Entries:
    from rushlight import pipeline
    from rushlight.passes.bands import recognise_bands

    target = registry.find(registry.CPU)
    layout, threads = whole.signature.layout(graph), NumpyAdapter().threads()
    graph, _, weights = pipeline.with_weights(graph, layout, arrays, target, threads)
    banded = recognise_bands(graph)

    def compile(name: str) -> CompiledGraph:
        return pipeline.compile_graph(*_part(whole, banded, name, entries[name]), target, Dump())

    with ThreadPoolExecutor(2) as pool:  # LLVM works on one entry while Python lowers another.
        codes = dict(zip(entries, pool.map(compile, entries), strict=True))
    originals = {HOST.upload(x).address for x in arrays}
    held = [
        _copy(HOST.download(x)) if x.address in originals else HOST.download(x) for x in weights
    ]
    text, listed = module.unpacked(target.unscheduled(graph), held)
    is_native = all(isinstance(x, NativeGraph) for x in codes.values())
    code = SavedCode(text, listed, (), b"", object_code.maker(machine.host()) * is_native)
    return Entries(replace(whole, code=code), entries, codes)


def _copy(x: Array) -> Array:
    (copy,) = aligned([TensorType.of(x)])
    copy[...] = x
    return copy


def _part(whole: Saved, graph: Graph, name: str, entry: Entry) -> tuple[Graph, Layout]:
    """An entry's graph, which takes its own arguments and then all the weights."""
    names, contract = [x.name for x in whole.contract.arguments], _contract(whole.contract, entry)
    positions, fixed = [*map(names.index, entry.arguments)], _fixed(whole.contract, entry)
    inputs = [Value(bind(x.type, fixed)) for x in graph.inputs]
    outputs, effects = inline(graph, inputs, fixed)
    own = [*(inputs[k] for k in positions), *inputs[len(names) :]]
    updated = dict(
        zip(whole.signature.mutated, outputs[len(whole.signature.outputs) :], strict=True)
    )
    mutated = [j for j, k in enumerate(positions) if k in updated]
    results = [outputs[k] for k in entry.results]
    foreign: set[Any] = {*inputs} - {*own}
    symbols = {*contract.readings, *graph.unbacked_symbols()}
    for node in Graph.of((), inputs, outputs, effects).nodes:
        mentioned = sizes_within(tuple(node.op.attributes().values()))
        if foreign.intersection(node.operands) or any(x.symbols - symbols for x in mentioned):
            foreign.update((node, *node.results))
    wanted = [*results, *(updated[positions[j]] for j in mutated)]
    if foreign.intersection(wanted):
        raise UnsupportedError(f"the entry {name!r} depends on more than its own arguments")
    part = Graph.of(contract.readings, own, wanted, [x for x in effects if x not in foreign])
    return part, replace(Layout.dense(own, results), mutated=tuple(mutated))
