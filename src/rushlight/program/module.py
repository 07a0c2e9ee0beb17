"""A program's compiled code with its weights: built from a Graph, saved, and restored.

The compiler is imported only where it is needed, since a file for this processor loads without it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rushlight.errors import UnsupportedError
from rushlight.ir import Array, Graph, Node, TensorType, Value, apply
from rushlight.ir.binding import inline
from rushlight.ir.effects import Extern
from rushlight.ir.packing import Unpack
from rushlight.ir.parse import parse_graph
from rushlight.ir.unsupported import Unsupported, list_of
from rushlight.passes.rewrite import rewrite
from rushlight.runtime import object_code
from rushlight.runtime.compiled import CompiledGraph
from rushlight.runtime.devices import HOST, Device, DeviceTensor
from rushlight.runtime.native import NativeGraph
from rushlight.runtime.saved import SavedCode, SavedWeight
from rushlight.runtime.signature import Signature
from rushlight.support.dump import Dump
from rushlight.targets import registry
from rushlight.targets.cpu import machine

if TYPE_CHECKING:
    from rushlight.targets.protocol import Target


@dataclass(frozen=True)
class CompiledModule:
    """Code that takes the tensor arguments, the state and `weights`."""

    code: CompiledGraph
    weights: Sequence[DeviceTensor]
    target: str
    device: Device
    saved: Callable[[], SavedCode]
    """Gives what a saved file holds of it."""


def build(
    graph: Graph,
    signature: Signature,
    arrays: Sequence[Array],
    target: Target,
    threads: int,
    dump: Dump,
) -> CompiledModule:
    """For a graph whose last inputs are these weights."""
    from rushlight import pipeline

    layout = signature.layout(graph)
    graph, layout, weights = pipeline.with_weights(graph, layout, arrays, target, threads)
    code = pipeline.compile_graph(graph, layout, target, dump)

    def saved() -> SavedCode:
        refuse_externs(graph, "save ops that PyTorch runs")
        text, held = unpacked(target.unscheduled(graph), [*map(target.device.download, weights)])
        native = code.object_code()
        made_for = object_code.maker(machine.host()) if native else ""
        return SavedCode(text, held, code.symbols, native, made_for)

    return CompiledModule(code, weights, target.name, target.device, saved)


def refuse_externs(graph: Graph, what: str) -> None:
    left = [Unsupported(x.op.name, x.source) for x in graph.walk() if isinstance(x.op, Extern)]
    if left:
        raise UnsupportedError(f"Rushlight cannot {what}:{list_of(left)}")


def unpacked(graph: Graph, arrays: Sequence[Array]) -> tuple[str, list[SavedWeight]]:
    """The text of the graph that takes each packed weight unpacked, and how to get its weights."""
    first, used = len(graph.inputs) - len(arrays), graph.used_values()
    packings = {x.operands[0]: x.op for x in graph.nodes if isinstance(x.op, Unpack)}
    plain = {x: Value(op.infer(x.type)) for x, op in packings.items()}

    def rule(node: Node) -> Value | None:
        return plain[node.operands[0]] if isinstance(node.op, Unpack) else None

    inputs = [plain.get(x, x) for k, x in enumerate(graph.inputs) if k < first or x in used]
    pairs = zip(graph.inputs[first:], arrays, strict=True)
    weights = [SavedWeight(array, packings.get(x), x not in used) for x, array in pairs]
    return str(replace(rewrite(graph, rule), inputs=tuple(inputs))), weights


def restore(
    saved: SavedCode, signature: Signature, target: str, device: str, threads: int
) -> CompiledModule:
    """Links the saved code if this compiler made it for this processor, or else compiles again."""
    if saved.made_for == object_code.maker(machine.host()):
        code = NativeGraph(*object_code.unpack(saved.object_code, Graph.of(saved.symbols, (), ())))
        weights = [HOST.upload(x.array) for x in saved.weights]
        return CompiledModule(code, weights, target, HOST, lambda: saved)
    graph, arrays = with_unpacking(saved)
    return build(graph, signature, arrays, registry.find(target, device), threads, Dump())


def with_unpacking(saved: SavedCode) -> tuple[Graph, list[Array]]:
    """The graph that takes the weights as they were saved, and those."""
    graph, held = parse_graph(saved.graph), [x for x in saved.weights if not x.is_derived]
    inputs = [Value(x.type) for x in graph.inputs]
    operands = inputs.copy()
    for k, weight in enumerate(held, len(inputs) - len(held)):
        if weight.packing:
            inputs[k] = Value(TensorType.of(weight.array))
            operands[k] = apply(weight.packing, inputs[k])
    return Graph.of(graph.symbols, inputs, *inline(graph, operands)), [x.array for x in held]
