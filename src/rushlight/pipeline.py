"""A compilation's stages, in order, from the Graph on."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rushlight.dump import Dump
from rushlight.ir.control import Call
from rushlight.ir.graph import Graph, Layout
from rushlight.ir.shapes import dense_strides
from rushlight.ir.text import fingerprint
from rushlight.ir.types import Array, TensorType
from rushlight.ir.verify import verify
from rushlight.loops.builder import Appetite
from rushlight.loops.fuse import fuse
from rushlight.loops.lower import claims, lower
from rushlight.loops.memory import plan_memory
from rushlight.loops.nests import LoopProgram
from rushlight.loops.tile import shape_loops, tile
from rushlight.passes.attention import recognise_attention
from rushlight.passes.expand import expand
from rushlight.passes.freeze import freeze
from rushlight.passes.simplify import simplify
from rushlight.passes.split import is_barrier
from rushlight.runtime import cache, objects
from rushlight.runtime.arena import aligned
from rushlight.runtime.executable import Blueprint
from rushlight.runtime.native import Interface, NativeProgram
from rushlight.runtime.program import Runnable
from rushlight.staging import compile_in_stages
from rushlight.targets.cpu.assemble import assemble
from rushlight.targets.cpu.entry import generate
from rushlight.targets.cpu.machine import Machine, host
from rushlight.targets.reference import ReferenceProgram
from rushlight.targets.triton import generate as triton

PASSES: dict[str, Callable[[Graph], Graph]] = {
    "simplify": simplify,
    "attention": recognise_attention,
    "expand": functools.partial(expand, claims=claims),
}
"""Those of the CPU's that can be run alone, by name."""


def compile_graph(
    graph: Graph, layout: Layout, target: str, dump: Dump, device: str = "cpu"
) -> Runnable:
    if any(map(is_barrier, graph.walk())):
        return compile_in_stages(
            _without_calls(graph),
            layout,
            functools.partial(compile_graph, target=target, dump=dump),
        )
    if target == "reference":
        return ReferenceProgram(_simplified(graph, dump), layout)
    if target == "triton":
        from rushlight.targets.triton.program import TritonProgram  # It needs PyTorch.

        return TritonProgram(*for_triton(graph, layout, dump), device)
    machine = host()
    key = cache.key_of(*fingerprint(graph), repr((layout, machine)).encode())
    if not dump.is_wanted and (found := cache.read(key)):
        return NativeProgram(*objects.unpack(found, graph))
    code, interface = _for_cpu(_simplified(graph, dump), layout, machine, dump)
    cache.write(key, objects.pack(code, interface))
    return NativeProgram(code, interface)


def _without_calls(graph: Graph) -> Graph:
    return expand(simplify(verify(graph)), lambda node: not isinstance(node.op, Call))


def _simplified(graph: Graph, dump: Dump) -> Graph:
    graph = dump.stage("graph", verify(graph))
    return dump.stage("simplify", verify(simplify(graph)))


def _for_cpu(graph: Graph, layout: Layout, machine: Machine, dump: Dump) -> tuple[bytes, Interface]:
    graph = dump.stage("expand", verify(simplify(expand(recognise_attention(graph), claims))))
    loops = dump.stage("lower", lower(graph, layout, Appetite()))
    loops = dump.stage("fuse", fuse(loops))
    loops = dump.stage("tile", tile(loops))
    loops = dump.stage("memory", plan_memory(loops))
    module, interface = generate(loops, machine)
    dump.stage("llvm", module, suffix="ll")
    return dump.stage("object", assemble(module, machine), suffix="o"), interface


def for_triton(graph: Graph, layout: Layout, dump: Dump) -> tuple[LoopProgram, triton.Module]:
    graph = expand(recognise_attention(_simplified(graph, dump)), triton.claims, sorts=False)
    graph = dump.stage("expand", verify(simplify(graph)))
    loops = dump.stage("lower", lower(graph, layout, triton.APPETITE))
    loops = dump.stage("fuse", shape_loops(fuse(loops)))
    loops = dump.stage("memory", plan_memory(loops))
    return loops, dump.stage("triton", triton.generate(loops), suffix="py")


@dataclass(frozen=True)
class FrozenCode:
    """Code that takes some prepared values after its inputs, and the code that prepares them."""

    each_call: Runnable
    graph: Graph
    layout: Layout
    _once: Runnable
    _types: tuple[TensorType, ...]

    def prepare(self, frozen_addresses: Sequence[int], thread_count: int) -> list[Array]:
        arrays = aligned(self._types)
        self._once.run([], [*frozen_addresses, *(x.ctypes.data for x in arrays)], thread_count)
        return arrays


def compile_frozen(
    graph: Graph, layout: Layout, frozen: Sequence[int], target: str, dump: Dump
) -> FrozenCode:
    """`frozen` are the positions, in order, of the inputs that never change."""
    graph = _without_calls(graph)
    parts = freeze(graph, frozen, host().panel_width if target == "cpu" else None)
    types = tuple(value.type for value in parts.once.outputs)
    dense = tuple(dense_strides(type.shape) for type in types)
    once = Layout(tuple(layout.input_strides[k] for k in frozen), dense)
    each_call = replace(layout, input_strides=layout.input_strides + dense)
    return FrozenCode(
        compile_graph(parts.each_call, each_call, target, dump),
        parts.each_call,
        each_call,
        compile_graph(parts.once, once, target, Dump(wanted=False)),
        types,
    )


def build(
    graph: Graph, layout: Layout, weights: Sequence[Array], target: str, threads: int, dump: Dump
) -> Blueprint:
    """For a graph whose last inputs are these weights, which never change."""
    frozen = range(len(graph.inputs) - len(weights), len(graph.inputs))
    code = compile_frozen(graph, layout, frozen, target, dump)
    prepared, graph = code.prepare([x.ctypes.data for x in weights], threads), code.graph
    read = {*graph.outputs, *(x for node in graph.nodes for x in node.operands)}
    unread = np.empty(0)  # So that a weight which has been replaced can be freed.
    kept = [x if graph.inputs[k] in read else unread for k, x in zip(frozen, weights, strict=True)]
    return Blueprint(code.each_call, graph, code.layout, kept + prepared, objects.maker(host()))
