"""A compilation's stages, in order, from the Graph on."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rushlight.ir import Array, Graph, Layout, TensorType
from rushlight.ir.control import Call
from rushlight.ir.primitives import Constant
from rushlight.ir.reproducers import reproducing
from rushlight.ir.shapes import dense_strides
from rushlight.ir.verify import verify
from rushlight.loops.control import with_jumps
from rushlight.loops.fuse import fuse
from rushlight.loops.lower import lower
from rushlight.loops.program import LoopProgram
from rushlight.passes.attention import recognise_attention
from rushlight.passes.codebooks import recognise_codebooks
from rushlight.passes.expand import expand
from rushlight.passes.float8 import without_float8
from rushlight.passes.freeze import freeze, with_copies
from rushlight.passes.hoist import hoist
from rushlight.passes.integer_products import recognise_integer_products
from rushlight.passes.simplify import simplify
from rushlight.runtime import cache
from rushlight.runtime.compiled import CompiledGraph
from rushlight.runtime.devices import Device, DeviceTensor
from rushlight.support.dump import Dump
from rushlight.targets import registry
from rushlight.targets.protocol import LoopTarget, Target
from rushlight.targets.staging import compile_in_stages


def compile_graph(graph: Graph, layout: Layout, target: Target, dump: Dump) -> CompiledGraph:
    if any(map(target.splits_at, graph.walk())):
        piece = functools.partial(compile_graph, target=target, dump=dump)
        return compile_in_stages(_without_calls(graph), layout, target, piece)
    with reproducing(compile_again, graph, layout, target.name):
        if isinstance(target, LoopTarget):
            return _through_loops(graph, layout, target, dump)
        graph = verify(_simplified(graph, dump))
    return target.compile(graph, layout)


def _through_loops(graph: Graph, layout: Layout, target: LoopTarget, dump: Dump) -> CompiledGraph:
    """A dump shows every stage, so it does not read the cache."""
    ours = target.cache_key
    key = ours and cache.key_of(*fingerprint(graph), repr(layout).encode(), ours)
    if key and not dump.is_wanted and (found := cache.read(key)):
        return target.load(found, graph)
    code = target.link(target.generate(to_loops(graph, layout, target, dump), dump))
    if key:
        cache.write(key, code.object_code())
    return dump.stage("program", code, suffix=None)


def _simplified(graph: Graph, dump: Dump) -> Graph:
    graph = dump.stage("graph", verify(graph))
    return dump.stage("simplify", simplify(graph))


def _with_integer_products(graph: Graph, target: Target) -> Graph:
    return (
        recognise_integer_products(recognise_codebooks(graph))
        if target.multiplies_levels
        else graph
    )


def to_loops(
    graph: Graph, layout: Layout, target: LoopTarget, dump: Dump, prefix: str = ""
) -> LoopProgram:
    def region(graph: Graph, layout: Layout, prefix: str) -> LoopProgram:
        return to_loops(graph, layout, target, Dump(wanted=False), prefix)

    def trial(graph: Graph, layout: Layout) -> CompiledGraph:
        return compile_graph(graph, layout, target, Dump(wanted=False))

    graph = _with_integer_products(_simplified(graph, dump), target)
    graph = hoist(recognise_attention(graph), target.packer)
    graph = target.choose(without_float8(graph), trial)
    graph = target.prepare(without_float8(expand(graph, target.claims, target.sorts_integers)))
    graph = dump.stage("expand", verify(simplify(graph)))
    loops = dump.stage("lower", lower(graph, layout, target.lowering, prefix))
    loops = dump.stage("fuse", fuse(loops))
    loops = dump.stage("tile", target.tile(loops))
    return dump.stage("memory", with_jumps(target.plan(loops, layout), region, prefix))


def compile_again(graph: Graph, layout: Layout, name: str) -> Any:
    """For a reproducer: the stages that are Rushlight's own, with nothing linked or dumped."""
    target, dump = registry.find(name), Dump(wanted=False)
    if isinstance(target, LoopTarget):
        return target.generate(to_loops(graph, layout, target, dump), dump)
    return verify(_simplified(graph, dump))


def fingerprint(graph: Graph) -> list[bytes]:
    """All that decides what a graph computes. The text leaves out the bits of a NaN."""
    constants = (node.op.array for node in graph.walk() if isinstance(node.op, Constant))
    return [graph.text(sources=False).encode(), *(array.tobytes() for array in constants)]


def _without_calls(graph: Graph) -> Graph:
    return expand(simplify(verify(graph)), lambda node: not isinstance(node.op, Call))


@dataclass(frozen=True)
class Frozen:
    """A graph that takes some prepared values after its inputs, and the code that prepares them."""

    graph: Graph
    layout: Layout
    _once: CompiledGraph
    _types: tuple[TensorType, ...]
    device: Device
    """Where the frozen inputs must lie, and the code that prepares them runs."""
    _destination: Device

    def prepare(self, frozen_addresses: Sequence[int], thread_count: int) -> list[DeviceTensor]:
        prepared = self.device.allocate_tensors(self._types)
        self._once.run([], [*frozen_addresses, *(x.address for x in prepared)], thread_count)
        if self._destination is self.device:
            return prepared
        return [self._destination.upload(self.device.download(x)) for x in prepared]


def with_frozen(graph: Graph, layout: Layout, frozen: Sequence[int], target: Target) -> Frozen:
    """`frozen` are the positions, in order, of the inputs that never change."""
    parts = freeze(_with_integer_products(_without_calls(graph), target), frozen, target.packer)
    preparer = registry.find(target.preparer) if target.preparer else target
    if preparer.device is not target.device:
        parts = with_copies(parts, frozen)
    types = tuple(value.type for value in parts.once.outputs)
    dense = tuple(dense_strides(type.shape) for type in types)
    once = Layout(tuple(layout.input_strides[k] for k in frozen), dense)
    code = compile_graph(parts.once, once, preparer, Dump(wanted=False))
    weights = layout.weights.union(frozen, range(len(graph.inputs), len(parts.each_call.inputs)))
    layout = replace(layout, input_strides=layout.input_strides + dense, weights=weights)
    return Frozen(parts.each_call, layout, code, types, preparer.device, target.device)


def with_weights(
    graph: Graph, layout: Layout, arrays: Sequence[Array], target: Target, threads: int
) -> tuple[Graph, Layout, list[DeviceTensor]]:
    """Freezes a graph's last inputs, which are these weights. Gives the new graph, its layout,
    and the weights that it takes in their place: the prepared ones, and any that it still reads."""
    first = len(graph.inputs) - len(arrays)
    frozen = with_frozen(graph, layout, range(first, len(graph.inputs)), target)
    weights = [*map(frozen.device.upload, arrays)]
    held = [*weights, *frozen.prepare([x.address for x in weights], threads)]
    graph, used = frozen.graph, frozen.graph.used_values()
    kept = [k for k, value in enumerate(graph.inputs) if k < first or value in used]
    strides = tuple(frozen.layout.input_strides[k] for k in kept)
    return (
        replace(graph, inputs=tuple(graph.inputs[k] for k in kept)),
        replace(layout, input_strides=strides, weights=frozenset(range(first, len(kept)))),
        [held[k - first] for k in kept[first:]],
    )
