"""The `reference` target: the interpreter, behind the calling convention of compiled code."""

from collections.abc import Sequence
from dataclasses import dataclass

from rushlight.ir.graph import Graph, Layout
from rushlight.ir.interpreter import interpret
from rushlight.ir.sizes import Symbol
from rushlight.runtime.program import array_at


@dataclass(frozen=True)
class ReferenceProgram:
    graph: Graph
    layout: Layout

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return self.graph.symbols

    def run(self, sizes: Sequence[int], addresses: Sequence[int], thread_count: int) -> None:
        graph, layout = self.graph, self.layout
        bound = dict(zip(graph.symbols, sizes, strict=True))
        strides = layout.input_strides + layout.output_strides
        arrays = [
            array_at(address, value.type, steps, bound)
            for address, value, steps in zip(
                addresses, graph.inputs + graph.outputs, strides, strict=False
            )
        ]
        inputs, fresh = arrays[: len(graph.inputs)], arrays[len(graph.inputs) :]
        # A result may be a view of an input that another result is about to overwrite.
        results = [result.copy() for result in interpret(graph, sizes, inputs)]
        for target, result in zip(
            fresh + [inputs[k] for k in layout.mutated], results, strict=True
        ):
            target[...] = result
