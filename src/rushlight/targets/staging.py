"""Compiles a graph that has control flow, or sizes that depend on data, piece by piece.

So a target needs to know only straight lines, with every size known before they start.
"""

from collections.abc import Sequence
from dataclasses import replace

from rushlight.ir import Graph, Layout, Shape, Symbol, Value
from rushlight.ir.control import If, While
from rushlight.ir.effects import AsSize, Extern
from rushlight.ir.shapes import dense_strides
from rushlight.passes.split import split
from rushlight.runtime.buffers import BufferDevice
from rushlight.runtime.staged import (
    Branch,
    Code,
    Compute,
    Define,
    ExternCall,
    Loop,
    Share,
    Stage,
    StagedGraph,
)
from rushlight.targets.protocol import Compiler, Target


def compile_in_stages(
    graph: Graph,
    layout: Layout,
    target: Target,
    compile_piece: Compiler,
) -> StagedGraph:
    given = dict(zip(graph.inputs, layout.input_strides, strict=True))
    held = {graph.inputs[k] for k in layout.weights}

    def strides(values: Sequence[Value]) -> tuple[Shape, ...]:
        return tuple(given.get(value) or dense_strides(value.shape) for value in values)

    def weights(values: Sequence[Value]) -> frozenset[int]:
        return frozenset(k for k, value in enumerate(values) if value in held)

    def code(part: Graph, reads: Sequence[Value], in_place: bool = False) -> Code:
        layout = Layout(strides(reads), tuple(dense_strides(x.shape) for x in part.outputs))
        if in_place:
            layout = Layout(layout.input_strides, (), tuple(range(len(part.outputs))))
        layout = replace(layout, weights=weights(reads))
        return Code(compile_piece(part, layout), part.preconditions())

    steps: list[Stage] = []
    if isinstance(target.device, BufferDevice):
        read_only = [x for k, x in enumerate(given.items()) if k not in layout.mutated]
        steps.append(Share(target.device, read_only))
    last_uses: dict[Value, int] = {}
    *pieces, last = split(graph, target.splits_at, bool(layout.mutated))
    for piece in pieces:
        if piece.makes or piece.graph.nodes:
            steps.append(Compute(code(piece.graph, piece.reads), piece.reads, piece.makes))
            last_uses |= dict.fromkeys(piece.reads + piece.makes, len(steps) - 1)
        node, known = piece.barrier, piece.graph.symbols
        assert node is not None
        regions = [replace(region, symbols=known) for region in node.op.regions()]
        match node.op:
            case AsSize(Symbol() as symbol):
                steps.append(Define(symbol, node.operands[0], node.source))
            case Extern():
                operands = [*zip(node.operands, strides(node.operands), strict=True)]
                steps.append(ExternCall(node.op, operands, node.results))
            case If():
                condition, *reads = node.operands
                sides = (Compute(code(side, reads), reads, node.results) for side in regions)
                steps.append(Branch(condition, *sides))
            case While():
                starts = node.operands[: len(node.results)]
                fixed = node.operands[len(node.results) :]
                copies = [Value(value.type) for value in starts]
                start = Compute(code(Graph.of(known, copies, copies), starts), starts, node.results)
                test = code(regions[0], [*node.results, *fixed])
                body = code(regions[1], [*node.results, *fixed], in_place=True)
                steps.append(Loop(start, test, regions[0].outputs[0], body, fixed))
        last_uses |= dict.fromkeys(node.operands + node.results, len(steps) - 1)
    dead: list[list[Value]] = [[] for _ in steps]
    for value in last_uses.keys() - {*last.reads}:
        dead[last_uses[value]].append(value)
    layout = replace(layout, input_strides=strides(last.reads), weights=weights(last.reads))
    ending = compile_piece(last.graph, replace(layout, is_donated=False))
    finish = Code(ending, last.graph.preconditions())
    unbacked = tuple(step.symbol for step in steps if isinstance(step, Define))
    return StagedGraph(
        graph.symbols,
        graph.inputs,
        [*zip(steps, dead, strict=True)],
        finish,
        last.reads,
        target.device,
        unbacked,
    )
