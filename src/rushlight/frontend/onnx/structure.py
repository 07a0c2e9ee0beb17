"""Walks a model, and finds what is wrong with its structure before any rule sees it.

`onnx.checker.check_model` refuses much that runs well: unsorted nodes, outputs with no shape, and
ONNX Runtime's own ops in the standard domain. So it is asked about one node at a time.
"""

from __future__ import annotations

import graphlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import onnx

from rushlight.ir.limits import MOST_BYTES

Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(x.domain): x.version for x in imports}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (x.g for x in node.attribute if x.type == onnx.AttributeProto.GRAPH)


def bodies_within(body: Body) -> Iterator[Body]:
    """Itself, and its subgraphs at any depth."""
    yield body
    for node in body.node:
        for graph in subgraphs(node):
            yield from bodies_within(graph)


def bodies_of(model: onnx.ModelProto) -> Iterator[Body]:
    tops: list[Body] = [model.graph, *model.functions]
    return (x for top in tops for x in bodies_within(top))


def tensors_of(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The initializers, and the attributes that are tensors."""
    for body in bodies_of(model):
        for x in _constants(body):
            yield from [x] if isinstance(x, onnx.TensorProto) else [x.values, x.indices]


def _constants(body: Body) -> Iterator[onnx.TensorProto | onnx.SparseTensorProto]:
    if isinstance(body, onnx.GraphProto):
        yield from (*body.initializer, *body.sparse_initializer)
    for x in (x for node in body.node for x in node.attribute if not x.ref_attr_name):
        if x.type in (x.TENSOR, x.SPARSE_TENSOR):
            yield x.t if x.type == x.TENSOR else x.sparse_tensor


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in subgraphs(node):
        yield from (x.name for x in graph.output)
        yield from (name for inner in graph.node for name in names_read(inner))


def needed(nodes: Iterable[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs need, each after those it reads. Not every tool sorts them."""
    nodes = [*nodes]
    makers = {name: k for k, node in enumerate(nodes) for name in node.output if name}
    reads: dict[int, list[int]] = {}
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (k := pending.pop()) not in reads:
            reads[k] = [makers[name] for name in names_read(nodes[k]) if name in makers]
            pending += reads[k]
    order, entered, pending = dict[int, None](), set[int](), sorted(reads, reverse=True)
    while pending:
        if (k := pending[-1]) in entered:
            order[pending.pop()] = None
        else:
            entered.add(k)
            pending += [x for x in reads[k] if x not in entered]
    return [nodes[k] for k in order]


def node_title(node: onnx.NodeProto) -> str:
    if node.name:
        return f"node {node.name!r}"
    return f"the node that gives {next(iter(node.output), '')!r}"


def problems(model: onnx.ModelProto) -> Iterator[str]:
    """Each completes "cannot read the model: ...". Only the first is sure to make sense."""
    if not (model.graph.output and model.opset_import):
        yield "it has no outputs or no opset, and so is cut short, or is no ONNX model"
    if not all(isinstance(x, str) for x in _names(model)):
        yield "it is damaged: a name is not UTF-8"
    for body in bodies_of(model):
        yield from _repeated_names(body)
        for x in _constants(body):
            if min(x.dims, default=0) < 0 or math.prod(n or 1 for n in x.dims) > MOST_BYTES:
                yield f"a constant has the shape {[*x.dims]}"
    tops: list[Any] = [model, *model.functions]
    for top in tops:
        opsets = opsets_of([*model.opset_import, *top.opset_import])
        if not all(0 < x < 1 << 31 for x in opsets.values()):
            yield f"it has the opsets {opsets}"
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, opsets
        for body in bodies_within(model.graph if top is model else top):
            for node in body.node:
                if problem := _objection(node, opsets, context):
                    yield f"<{node_title(node)}>: {problem}"
    yield from _recursion(model)


def _names(model: onnx.ModelProto) -> Iterator[object]:
    """Protobuf gives bytes for a string that it cannot decode."""
    yield from (x.domain for x in model.opset_import)
    yield from (x.name for x in tensors_of(model))
    for body in bodies_of(model):
        for node in body.node:
            yield from (node.op_type, node.domain, *node.input, *node.output)
            yield from (x.name for x in node.attribute)
        if isinstance(body, onnx.FunctionProto):
            yield from (*body.input, *body.output, *(x.domain for x in body.opset_import))
        else:
            yield from (x.name for x in (*body.input, *body.output))
            yield from (n.dim_param for x in body.input for n in x.type.tensor_type.shape.dim)


def _repeated_names(body: Body) -> Iterator[str]:
    made = [name for node in body.node for name in node.output if name]
    if isinstance(body, onnx.FunctionProto):
        given = [*body.input]
    else:
        given = [x.name for x in body.input]
        if not all(x.name for x in (*body.input, *body.output)):
            yield "an input or an output has no name"
        given += {x.name for x in body.initializer} - {*given}
    for name, count in Counter(given + made).items():
        if count > 1:
            yield f"{name!r} is given a value more than once"


def _objection(node: onnx.NodeProto, opsets: dict[str, int], context: Any) -> str | None:
    """What onnx's checker finds wrong with a node's attributes, or its number of operands."""
    if any(not (x.type or x.ref_attr_name) for x in node.attribute):
        return "an attribute has no type"
    try:
        domain = domain_of(node.domain)
        schema = onnx.defs.get_schema(node.op_type, opsets.get(domain, 0), domain)
    except onnx.defs.SchemaError:
        return None
    if schema.deprecated:
        return None
    last: Any = schema.inputs[-1] if schema.inputs else None
    is_list = last and last.option.name == "Variadic" and last.is_homogeneous
    if is_list and not all(node.input[len(schema.inputs) - 1 :]):
        return f"one of its {last.name} is left out"
    # The checker would look for external data in the current folder, and want subgraphs sorted.
    bare = onnx.NodeProto(op_type=node.op_type, domain=domain, input=node.input, output=node.output)
    for x in node.attribute:
        if x.type == x.GRAPH:
            bare.attribute.add(name=x.name, type=x.type).g.name = "graph"
        elif x.type == x.TENSOR:
            bare.attribute.add(name=x.name, type=x.type, t={"data_type": 1, "dims": [0]})
        elif x.ref_attr_name or x.type == x.SPARSE_TENSOR:
            return None
        else:
            bare.attribute.append(x)
    try:
        onnx.checker.check_node(bare, context)
    except onnx.checker.ValidationError as error:
        return str(error).partition("\n")[0]
    return None


def _recursion(model: onnx.ModelProto) -> Iterator[str]:
    calls = {
        (x.domain, x.name, x.overload): {
            (node.domain, node.op_type, node.overload)
            for body in bodies_within(x)
            for node in body.node
        }
        for x in model.functions
    }
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as error:
        yield f"the function {error.args[1][0][1]!r} calls itself"
