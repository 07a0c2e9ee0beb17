"""From a functional trace to the Graph.

Each call becomes its rule's primitives, else those of an allow-listed PyTorch decomposition, else
an extern call. A rule that raises is a bug, and is never papered over by the next choice.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import torch

from rushlight.errors import InputError, InternalError
from rushlight.frontend import compat
from rushlight.frontend.decompositions import decompose, decomposition_for
from rushlight.frontend.extern import extern_call, must_run
from rushlight.frontend.recorder import Recorder
from rushlight.frontend.rules import RULES
from rushlight.frontend.rules.registry import Context
from rushlight.frontend.symbols import Scalar
from rushlight.frontend.tensors import to_array
from rushlight.frontend.trace import (
    Call,
    Tensor,
    Trace,
    Unsupported,
    leaves,
    map_leaves,
)
from rushlight.ir import control, ops
from rushlight.ir.effects import Extern
from rushlight.ir.graph import (
    Graph,
    Layout,
    MisfitError,
    Node,
    Value,
    attribute_to,
    make_node,
    sizes_within,
)


def import_trace(
    trace: Trace,
    layout: Layout,
    recorder: Recorder,
    wrapped_floats: dict[Any, int],
    keep: Container[compat.OpOverload] = (),
) -> tuple[Graph, list[Unsupported]]:
    """The graph, and the calls in it that are left to PyTorch. Ops in `keep` become `Call`s."""
    inputs = [Value(tensor.meta.type) for tensor in trace.inputs]
    importer = _Importer(recorder, {key: inputs[k] for key, k in wrapped_floats.items()}, keep)
    importer.values.update(zip(trace.inputs, inputs, strict=True))
    for call in trace.calls:
        importer.add(call, call)
    graph = Graph.of((), inputs, [importer.value(x) for x in trace.outputs], importer.effects)
    mentions = (
        layout.input_strides,
        layout.output_strides,
        graph,
    )
    symbols = {symbol for size in sizes_within(mentions) for symbol in size.symbols}
    left = [Unsupported(n.op.name, n.source) for n in graph.walk() if isinstance(n.op, Extern)]
    return replace(graph, symbols=tuple(sorted(symbols, key=lambda symbol: symbol.name))), left


class _Importer:
    def __init__(
        self,
        recorder: Recorder,
        wrapped_floats: dict[Any, Value],
        keep: Container[compat.OpOverload],
    ) -> None:
        self.values: dict[Tensor, Value] = {}
        self.effects: list[Node] = []
        self._recorder = recorder
        self._wrapped_floats = wrapped_floats
        self._keep = keep
        self._expanding: set[Any] = set()

    def value(self, tensor: Tensor) -> Value:
        if tensor not in self.values and tensor.constant is not None:
            with compat.real_tensors():
                self.values[tensor] = ops.constant(to_array(tensor.constant).copy())
        elif tensor not in self.values and tensor.opaque:
            self.values[tensor] = Value(tensor.meta.type)
        return self.values[tensor]

    def _operand(self, leaf: Any) -> Any:
        if isinstance(leaf, Scalar):
            value = self._recorder.symbols.value(leaf, self._wrapped_floats)
            if value is None:  # It becomes a constant, under a guard.
                return (bool if isinstance(leaf.number, torch.SymBool) else float)(leaf.number)
            return value
        return self.value(leaf) if isinstance(leaf, Tensor) else leaf

    def add(self, call: Call, origin: Call) -> None:
        """Import a call, which is `origin` or a part of its decomposition."""
        first_effect = len(self.effects)
        args = map_leaves(self._operand, call.args)
        results = self._kept(call) if call.op in self._keep else self._by_rule(call, args)
        if results is None:
            results = self._by_decomposition(call, origin)
        if results is None:
            name = str(call.op) if call.op is origin.op else f"{call.op}, as part of {origin.op}"
            node = extern_call(name, call, args)
            self.effects += [node] if must_run(call) else []
            made = iter(node.results)
            results = [next(made) if tensor else None for tensor in call.results]
        for tensor, result in zip(call.results, results, strict=True):
            if tensor is not None and result is not None:
                if (result.dtype, result.rank) != (tensor.meta.type.dtype, len(tensor.meta.shape)):
                    raise InternalError(f"{call.op} gave {result.type}, not {tensor.meta.type}")
                # PyTorch may spell the same sizes in another way.
                self.values[tensor] = ops.broadcast(result, tensor.meta.shape)
        roots = [self.values[tensor].node for tensor in call.results if tensor in self.values]
        attribute_to(call.source, [*roots, *self.effects[first_effect:]])

    def _kept(self, call: Call) -> Sequence[Value | None]:
        inner = _Importer(self._recorder, self._wrapped_floats, ())
        args = map_leaves(lambda x: Tensor(x.meta) if isinstance(x, Tensor) else x, call.args)
        inputs = {x: Value(x.meta.type) for x in leaves(args) if isinstance(x, Tensor)}
        inner.values.update(inputs)
        inner.add(replace(call, args=args), call)
        outputs = [inner.values[result] for result in call.results if result]
        settings = tuple(
            (parameter.name, tuple(arg) if isinstance(arg, list) else arg)
            for parameter, arg in zip(compat.schema(call.op).arguments, args, strict=True)
            if arg is not None and not any(isinstance(x, Tensor) for x in leaves(arg))
        )
        body = Graph.of((), inputs.values(), outputs, inner.effects)
        op = control.Call(str(call.op).removesuffix(".default"), settings, body)
        node = make_node(op, *(self.value(x) for x in leaves(call.args) if isinstance(x, Tensor)))
        self.effects += [node] if op.has_effect else []
        made = iter(node.results)
        return [next(made) if tensor else None for tensor in call.results]

    def _by_rule(self, call: Call, args: Sequence[Any]) -> Sequence[Value | None] | None:
        if call.op not in RULES:
            return None
        context = Context(call)
        try:
            results = RULES[call.op](context, args)
        except MisfitError as error:  # Tracing misses some of what eager's kernels check.
            shapes = [x.type for x in leaves(args) if isinstance(x, Value)]
            raise InputError(f"{call.op} at {call.source} cannot take {shapes}") from error
        except Exception as error:
            raise InternalError(
                f"the rule for {call.op} at {call.source} failed: {error}"
            ) from error
        if results is NotImplemented:
            return None
        self.effects += context.effects
        return [results] if isinstance(results, Value) else list(results)

    def _by_decomposition(self, call: Call, origin: Call) -> Sequence[Value | None] | None:
        function = decomposition_for(call.op)
        if function is None or call.op in self._expanding:
            return None
        calls, results = decompose(function, call, self._recorder)
        if results is None:
            return None
        self._expanding.add(call.op)
        for inner in calls:
            self.add(inner, origin)
        self._expanding.remove(call.op)
        return [
            ops.convert(self.value(result), wanted.meta.type.dtype) if result and wanted else None
            for result, wanted in zip(results, call.results, strict=True)
        ]
