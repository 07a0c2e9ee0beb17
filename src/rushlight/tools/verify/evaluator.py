"""ONNX's reference evaluator, run one node at a time, in the model's own types or in float64."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from rushlight.errors import UnsupportedError
from rushlight.frontend.onnx.external import is_external
from rushlight.frontend.onnx.model import Model, one_line
from rushlight.frontend.onnx.structure import (
    bodies_within,
    domain_of,
    names_read,
    needed,
    node_title,
    opsets_of,
    subgraphs,
    tensors_of,
)
from rushlight.frontend.onnx.tensors import array_of
from rushlight.ir import Array, SourceLocation
from rushlight.ir.unsupported import Unsupported, list_of
from rushlight.support.signals import let_through

_SOUND_FROM = {"BatchNormalization": 15, "DequantizeLinear": 19}
"""The evaluator lacks these ops' earlier versions, or errs in them. Later ones mean the same."""
_FLATTENING = "Hardmax", "LogSoftmax", "Softmax"
"""Before opset 13 these take all the axes from `axis` on as one, which the evaluator forgets."""


def is_float(x: Array) -> bool:
    return "float" in x.dtype.name


def widened(x: Any) -> Any:
    if isinstance(x, list):
        return [*map(widened, x)]
    return x.astype(np.float64) if x is not None and is_float(x) else x


def operands_of(node: onnx.NodeProto) -> list[str]:
    """With those that its subgraphs read, which may be their own."""
    return [*dict.fromkeys(filter(None, names_read(node)))]


class Evaluator:
    def __init__(self, model: Model) -> None:
        """`model` must be a copy, for it is changed. Raises if the evaluator lacks an op."""
        self.title, self._proto = model.title, model.proto
        for tensor in filter(is_external, tensors_of(model.proto)):
            assert model.folder
            tensor.CopyFrom(model.folder.loaded(tensor))
        graph, self._opsets = model.proto.graph, opsets_of(model.proto.opset_import)
        self._functions = {(x.domain, x.name): x for x in model.proto.functions}
        self.nodes = needed(graph.node, (x.name for x in graph.output))
        for node in (x for top in self.nodes for x in self.within(top)):
            node.domain = domain_of(node.domain)
        self.read = read = {x.name for x in graph.output} | {
            x for y in self.nodes for x in names_read(y)
        }
        """The names that matter. An output that nothing reads, such as a mask, is not compared."""
        self.weights = {
            x.name: numpy_helper.to_array(x) for x in graph.initializer if x.name in read
        }
        self.weights |= {x.values.name: array_of(x, None) for x in graph.sparse_initializer}
        if lacking := [x for node in self.nodes for x in self.within(node) if self._lacks(x)]:
            raise UnsupportedError(
                f"cannot verify {self.title}, since ONNX's reference evaluator lacks these ops:"
                + list_of([*map(self._listed, lacking)])
            )

    def within(self, node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        """Itself, and the nodes of its subgraphs and of the functions that it calls."""
        yield node
        function = self._functions.get((node.domain, node.op_type))
        for body in [function] if function else subgraphs(node):
            yield from (x for inner in body.node for x in self.within(inner))

    def _lacks(self, node: onnx.NodeProto) -> bool:
        if (node.domain, node.op_type) in self._functions or any(subgraphs(node)):
            return False
        try:
            self._loaded(node)
        except NotImplementedError:
            return True
        except Exception as error:  # It may need its caller's attributes. Running it will tell.
            let_through(error)
            return not onnx.defs.has(node.op_type, node.domain)
        return False

    def _listed(self, node: onnx.NodeProto) -> Unsupported:
        name = f"{node.domain}.{node.op_type}".lstrip(".")
        source = SourceLocation(f"<{node_title(node)}>", 0)
        return Unsupported(f"{name} (opset {self._opsets.get(node.domain)})", source)

    def alone(self, node: onnx.NodeProto, operands: Mapping[str, Any]) -> onnx.ModelProto:
        """A model of one node, whose inputs are the operands."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            if isinstance(x, np.ndarray)
            else helper.make_empty_tensor_value_info(name)
            for name, x in operands.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        called = [(x.domain, x.op_type) for x in self.within(node)]
        # The evaluator wants a function after those that it calls.
        functions = [
            self._functions[x] for x in dict.fromkeys(called[::-1]) if x in self._functions
        ]
        model = helper.make_model(
            helper.make_graph([node], "node", inputs, outputs),
            opset_imports=[helper.make_opsetid(*x) for x in self._opsets.items()],
            functions=functions,
        )
        tops: list[Any] = [model.graph, *model.functions]
        for body in [x for top in tops for x in bodies_within(top)][::-1]:
            wanted = [x if isinstance(x, str) else x.name for x in body.output]
            ordered = [x.SerializeToString() for x in needed(body.node, wanted)]
            del body.node[:]
            body.node.extend(map(onnx.NodeProto.FromString, ordered))
        return model

    def _loaded(self, node: onnx.NodeProto, operands: Mapping[str, Any] | None = None) -> Any:
        model = self.alone(node, operands or {})
        if node.op_type in _SOUND_FROM and not any(node.output[1:]):
            for x in model.opset_import:
                x.version = x.version if x.domain else max(x.version, _SOUND_FROM[node.op_type])
        return ReferenceEvaluator(model)

    def step(self, node: onnx.NodeProto, operands: Mapping[str, Any], wide: bool) -> dict[str, Any]:
        """A node's outputs. If it does not take float64, only they are widened."""
        if wide:
            try:
                made = self.step(node, {k: widened(x) for k, x in operands.items()}, False)
            except UnsupportedError:
                made = self.step(node, operands, False)
            return {name: widened(x) for name, x in made.items()}
        if node.op_type in _FLATTENING and self._opsets.get(node.domain, 13) < 13:
            (x,), axis = operands.values(), next((y.i for y in node.attribute), 1)
            flat = helper.make_node(node.op_type, node.input, node.output, node.name, axis=-1)
            rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
            made = self._evaluated(flat, {node.input[0]: rows})
            return {name: y.reshape(x.shape) for name, y in made.items()}
        return self._evaluated(node, operands)

    def _evaluated(self, node: onnx.NodeProto, operands: Mapping[str, Any]) -> dict[str, Any]:
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                results = self._loaded(node, operands).run(None, {**operands})
        except Exception as error:
            let_through(error)
            raise UnsupportedError(
                f"cannot verify {self.title}, since ONNX's reference evaluator fails on"
                f" {node.op_type} at <{node_title(node)}>: {one_line(error)}"
            ) from None
        arrays = (np.asarray(x) if isinstance(x, np.generic) else x for x in results)
        return dict(zip(filter(None, node.output), arrays, strict=True))

    def run(self, inputs: Mapping[str, Array], wide: bool = False) -> dict[str, Any]:
        """The value of every name. Only the outputs are kept if it is `wide`."""
        values = {**self.weights, **inputs}
        last_reads = {name: k for k, x in enumerate(self.nodes) for name in operands_of(x)}
        last_reads |= {x.name: len(self.nodes) for x in self._proto.graph.output}
        for k, node in enumerate(self.nodes):
            operands = {name: values[name] for name in operands_of(node) if name in values}
            values |= self.step(node, operands, wide)
            for name in [x for x in operands if wide and last_reads[x] == k]:
                del values[name]
        return values
