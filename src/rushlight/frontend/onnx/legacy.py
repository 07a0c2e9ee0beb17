"""Converts a model from before opset 7, when ops broadcast by attributes.

onnx's converter does all but the broadcasting, where it misplaces `axis` and takes no named size.
That needs ranks, and so a `Reshape` in the form whose shape onnx infers.
"""

from __future__ import annotations

import onnx
from onnx import helper

OLDEST_OPSET = 7
_CONVERTED_OPSET = 9
_OURS = "Add And Div Equal Gemm Greater Less Mul Or PRelu Pow Reshape Sub Xor"
_DROPPED = "axis", "broadcast", "consumed_inputs"
_HIDDEN = "rushlight.converted"
"""The converter leaves the nodes of another domain alone."""


def upgraded(original: onnx.ModelProto) -> onnx.ModelProto:
    (model := onnx.ModelProto()).CopyFrom(original)
    for x in model.opset_import:  # Before opset 6, few ops say what shapes they give.
        x.version = x.version if x.domain not in ("", "ai.onnx") else OLDEST_OPSET - 1
    for node in model.graph.node:
        if node.op_type == "Reshape" and (
            given := [x for x in node.attribute if x.name == "shape"]
        ):
            shape, name = given[0].ints, f"{node.output[0]} ({_HIDDEN})"
            made = helper.make_tensor(name, onnx.TensorProto.INT64, [len(shape)], shape)
            model.graph.initializer.append(made)
            node.input.append(name)
            del node.attribute[:]
    model.ir_version = max(model.ir_version, 4)  # Before it, an initializer is an input too.
    model = onnx.shape_inference.infer_shapes(model)
    del model.opset_import[:]
    model.opset_import.extend(original.opset_import)
    graph, nodes = model.graph, list[onnx.NodeProto]()
    types = {x.name: x.type.tensor_type for x in (*graph.input, *graph.value_info, *graph.output)}
    ranks = {name: len(x.shape.dim) for name, x in types.items() if x.HasField("shape")}
    ranks |= {x.name: len(x.dims) for x in graph.initializer}
    for node in graph.node:
        is_ours = not node.domain and node.op_type in _OURS.split()
        nodes += _as_numpy_broadcasts(node, ranks) if is_ours else [node]
    del graph.node[:]
    graph.node.extend(nodes)
    model.opset_import.append(helper.make_opsetid(_HIDDEN, 1))
    model = onnx.version_converter.convert_version(model, _CONVERTED_OPSET)
    for node in model.graph.node:
        node.domain = node.domain.removeprefix(_HIDDEN)
    return model


def _as_numpy_broadcasts(node: onnx.NodeProto, ranks: dict[str, int]) -> list[onnx.NodeProto]:
    """`axis` is where the second operand's dimensions start among the first's."""
    first, second, *rest = node.input
    given, before = {x.name: x.i for x in node.attribute}, []
    axis = given.get("axis") if given.get("broadcast") else None
    if node.op_type == "PRelu" and ranks.get(second) == 1:
        axis = 1  # There is a slope for each channel.
    if axis is not None:
        if not {first, second} <= ranks.keys():
            raise ValueError(f"the ranks of {first!r} and {second!r} are not known")
        if axes := [*range(ranks[second], ranks[first] - axis % max(ranks[first], 1))]:
            aligned = f"{node.output[0]} ({_HIDDEN})"
            before = [helper.make_node("Unsqueeze", [second], [aligned], node.name, axes=axes)]
            second = aligned
    made = helper.make_node(node.op_type, [first, second, *rest], node.output, node.name)
    made.domain = _HIDDEN
    made.attribute.extend(x for x in node.attribute if x.name not in _DROPPED)
    return [*before, made]
