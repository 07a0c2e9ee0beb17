"""The bodies of ops that are defined as functions, by ONNX's schemas or by the model itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import helper

from rushlight.frontend.onnx.model import domain_of, subgraphs
from rushlight.frontend.onnx.registry import Datum, TensorSequence, tensors_in
from rushlight.frontend.onnx.tensors import ELEMENT_TYPES, RefusalError
from rushlight.ir import Value

Schema: TypeAlias = Any
"""An `OpSchema`, whose stub lacks its function bodies."""


def schema_of(node: onnx.NodeProto, opset: int) -> Schema | None:
    try:
        return onnx.defs.get_schema(node.op_type, opset, domain_of(node.domain))
    except onnx.defs.SchemaError:
        return None


def has_body(schema: Schema | None) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def type_proto(x: Datum) -> onnx.TypeProto:
    if isinstance(x, TensorSequence):
        return helper.make_sequence_type_proto(type_proto(next(iter(tensors_in(x)), None)))
    if not isinstance(x, Value):
        return onnx.TypeProto()
    shape = [n if isinstance(n, int) else str(n) for n in x.shape]
    return helper.make_tensor_type_proto(ELEMENT_TYPES[x.dtype], shape)


def schema_body(
    schema: Schema, node: onnx.NodeProto, opset: int, inputs: Sequence[Datum]
) -> onnx.FunctionProto:
    """The body that the schema gives for these inputs, with the defaults of its attributes."""

    def nearest(versions: Sequence[int]) -> int:
        return max((n for n in versions if n <= opset), default=min(versions))

    if schema.has_context_dependent_function:
        version, types = (
            nearest(schema.context_dependent_function_opset_versions),
            [type_proto(x).SerializeToString() for x in inputs],
        )
        data = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    else:
        data = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    if not body.output:
        raise RefusalError("operands that ONNX's own expansion of it does not take")
    body.attribute_proto.extend(
        x.default_value for x in schema.attributes.values() if x.default_value.name
    )
    return body


def bound_nodes(body: onnx.FunctionProto, call: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Copies of a function's nodes, with the call's attributes in the place of references."""
    given = {x.name: x for x in (*body.attribute_proto, *call.attribute)}
    for node in body.node:
        (copy := onnx.NodeProto()).CopyFrom(node)
        _bind(copy, given)
        yield copy


def _bind(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for graph in subgraphs(node):
        for inner in graph.node:
            _bind(inner, given)
    for k in reversed(range(len(node.attribute))):
        name, reference = node.attribute[k].name, node.attribute[k].ref_attr_name
        if reference in given:
            node.attribute[k].CopyFrom(given[reference])
            node.attribute[k].name = name
        elif reference:
            del node.attribute[k]
