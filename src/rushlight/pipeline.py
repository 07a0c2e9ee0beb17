"""A compilation's stages, in order, from the Graph on."""

from rushlight.dump import Dump
from rushlight.errors import UnsupportedError
from rushlight.ir.graph import Graph, Layout
from rushlight.ir.verify import verify
from rushlight.passes.simplify import simplify
from rushlight.runtime.program import Runnable
from rushlight.targets.reference import ReferenceProgram


def compile_graph(graph: Graph, layout: Layout, target: str, dump: Dump) -> Runnable:
    graph = dump.stage("graph", verify(graph))
    graph = dump.stage("simplify", verify(simplify(graph)))
    if target == "reference":
        return ReferenceProgram(graph, layout)
    raise UnsupportedError(f"the {target!r} target is not available")
