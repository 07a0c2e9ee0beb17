"""A compilation's stages, in order, from the Graph on."""

import functools

from rushlight.dump import Dump
from rushlight.errors import UnsupportedError
from rushlight.ir.control import Call
from rushlight.ir.graph import Graph, Layout
from rushlight.ir.verify import verify
from rushlight.loops.contractions import claims
from rushlight.loops.fuse import fuse
from rushlight.loops.lower import lower
from rushlight.loops.memory import plan_memory
from rushlight.loops.tile import tile
from rushlight.passes.expand import expand
from rushlight.passes.simplify import simplify
from rushlight.passes.split import is_barrier
from rushlight.runtime.native import NativeProgram
from rushlight.runtime.program import Runnable
from rushlight.staging import compile_in_stages
from rushlight.targets.cpu.assemble import assemble
from rushlight.targets.cpu.entry import generate
from rushlight.targets.cpu.machine import host
from rushlight.targets.reference import ReferenceProgram


def compile_graph(graph: Graph, layout: Layout, target: str, dump: Dump) -> Runnable:
    graph = dump.stage("graph", verify(graph))
    graph = dump.stage("simplify", verify(simplify(graph)))
    if any(map(is_barrier, graph.walk())):
        graph = expand(graph, lambda node: not isinstance(node.op, Call))
        return compile_in_stages(
            graph, layout, functools.partial(compile_graph, target=target, dump=dump)
        )
    if target == "reference":
        return ReferenceProgram(graph, layout)
    if target != "cpu":
        raise UnsupportedError(f"the {target!r} target is not available")
    graph = dump.stage("expand", verify(simplify(expand(graph, claims))))
    loops = dump.stage("lower", lower(graph, layout))
    loops = dump.stage("fuse", fuse(loops))
    loops = dump.stage("tile", tile(loops))
    loops = dump.stage("memory", plan_memory(loops))
    machine = host()
    module, interface = generate(loops, machine)
    dump.stage("llvm", module, suffix="ll")
    code = dump.stage("object", assemble(module, machine), suffix="o")
    return NativeProgram(code, interface)
