"""Walks a model's nodes, and applies each one's rule or else its function body."""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NoReturn, TypeAlias

import onnx

from rushlight.errors import InputError, InternalError, RushlightError
from rushlight.frontend.onnx import functions, rules  # noqa: F401  The rules register themselves.
from rushlight.frontend.onnx.model import Model, domain_of, one_line, opsets_of, subgraphs
from rushlight.frontend.onnx.registry import (
    Context,
    Datum,
    Subgraph,
    TensorSequence,
    rule_for,
    tensors_in,
)
from rushlight.frontend.onnx.state import NeedsExampleError, State
from rushlight.frontend.onnx.structure import needed, node_title
from rushlight.frontend.onnx.tensors import NARROW, InvalidError, RefusalError, array_of, type_name
from rushlight.ir import DType, SourceLocation, Value
from rushlight.ir.graph import MisfitError, attribute_to
from rushlight.ir.limits import MOST_BYTES, MOST_CALLS, MOST_RANK, MOST_REGIONS
from rushlight.ir.unsupported import Unsupported
from rushlight.support.signals import let_through

Scope: TypeAlias = MutableMapping[str, Any]
"""For each name, a `Datum`; a tensor that nothing has read yet; or `_REFUSED`."""
Opsets: TypeAlias = Mapping[str, int]
_OBJECTIONS = onnx.checker.ValidationError, onnx.shape_inference.InferenceError
_REFUSED = object()
"""Stands for the results of a node that was refused, and of every node that reads those."""


class _RefusedOperandError(Exception):
    """A node reads what a refused one makes, so nothing more can be said of it."""


class Importer:
    def __init__(self, model: Model, state: State) -> None:
        self._model, self._state = model, state
        self._functions = {(x.domain, x.name, x.overload): x for x in model.proto.functions}
        self._depth = self._count = 0
        self.unsupported: list[Unsupported] = []
        self.needs_examples = False

    def run(self, inputs: Mapping[str, Datum]) -> list[Datum]:
        """The model's outputs. They mean nothing if `unsupported` has any."""
        proto = self._model.proto
        try:
            return self._graph(proto.graph, {}, inputs, opsets_of(proto.opset_import))
        except _RefusedOperandError:
            return []
        except RefusalError as error:
            self.unsupported.append(Unsupported(f"an output with {error}", None))
            return []
        except InvalidError as error:
            raise InputError(f"cannot read {self._model.title}: {one_line(error)}") from None

    def _graph(
        self, graph: onnx.GraphProto, outer: Scope, inputs: Mapping[str, Datum], opsets: Opsets
    ) -> list[Datum]:
        own: Scope = {x.name: x for x in graph.initializer}
        own.update({x.values.name: x for x in graph.sparse_initializer} | {**inputs})
        return self._nodes(graph.node, [x.name for x in graph.output], ChainMap(own, outer), opsets)

    def _nodes(
        self,
        nodes: Iterable[onnx.NodeProto],
        outputs: Sequence[str],
        scope: Scope,
        opsets: Opsets,
        source: SourceLocation | None = None,
    ) -> list[Datum]:
        """The nodes of a function's body have the `source` of its call."""
        if self._depth > 4 * MOST_REGIONS:
            raise InvalidError("its graphs and functions nest too deeply, or call themselves")
        self._depth += 1
        try:
            for node in needed(nodes, outputs):
                results = self._node(node, scope, opsets, source or _source_of(node))
                scope.update(
                    (name, x) for name, x in zip(node.output, results, strict=False) if name
                )
        finally:
            self._depth -= 1
        return [self._read(name, scope) for name in outputs]

    def _read(self, name: str, scope: Scope) -> Datum:
        if not name:
            return None
        if name not in scope:
            raise InvalidError(f"nothing gives a value to {name!r}")
        if (found := scope[name]) is _REFUSED:
            raise _RefusedOperandError
        if isinstance(found, onnx.TensorProto | onnx.SparseTensorProto):
            key, made = ("initializer", id(found)), self._state.made
            if key not in made:  # The tensor is kept too, so that its id stays its own.
                made.maps[-1][key] = self._constant(found, name), found
            found = made[key][0]
        assert found is None or isinstance(found, Value | TensorSequence)
        _check_limits(found)
        return found

    def _constant(self, tensor: onnx.TensorProto | onnx.SparseTensorProto, name: str) -> Value:
        array = array_of(tensor, self._model.folder)
        if not isinstance(tensor, onnx.TensorProto) or tensor.data_type not in NARROW:
            return self._state.constant(array, name)
        self._state.narrow[value := self._state.weight(array, name)] = tensor.data_type
        return value

    def _node(
        self, node: onnx.NodeProto, scope: Scope, opsets: Opsets, source: SourceLocation
    ) -> Sequence[object]:
        if (domain := domain_of(node.domain)) not in opsets:
            raise InvalidError(f"{source} is of the domain {domain!r}, for which there is no opset")
        self._count += 1
        if self._count > MOST_CALLS:
            raise InvalidError(f"it has over {MOST_CALLS:,} nodes, which is Rushlight's limit")
        try:
            if self._lacks(node, opsets):
                raise _RefusedOperandError
            inputs = [self._read(name, scope) for name in node.input]
            return self._applied(node, inputs, scope, opsets, source)
        except RefusalError as error:
            self.needs_examples |= isinstance(error, NeedsExampleError)
            self.unsupported.append(Unsupported(f"{_title(node, opsets)} with {error}", source))
            self._list_missing(node, opsets)
        except _RefusedOperandError:
            self._list_missing(node, opsets)
        return [_REFUSED] * len(node.output)

    def _local(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def _lacks(self, node: onnx.NodeProto, opsets: Opsets) -> bool:
        opset = opsets.get(domain := domain_of(node.domain), 0)
        is_ruled = node.op_type == "Constant" or rule_for(domain, node.op_type, opset)
        return not (
            is_ruled or self._local(node) or functions.has_body(functions.schema_of(node, opset))
        )

    def _list_missing(self, node: onnx.NodeProto, opsets: Opsets, depth: int = 0) -> None:
        if self._lacks(node, opsets):
            self.unsupported.append(Unsupported(_title(node, opsets), _source_of(node)))
        inner = [x for graph in subgraphs(node) for x in graph.node]
        if (body := self._local(node)) and depth < MOST_REGIONS:
            inner, opsets = [*body.node], {**opsets, **opsets_of(body.opset_import)}
        for x in inner:
            self._list_missing(x, opsets, depth + 1)

    def _applied(
        self,
        node: onnx.NodeProto,
        inputs: Sequence[Datum],
        scope: Scope,
        opsets: Opsets,
        source: SourceLocation,
    ) -> Sequence[Datum]:
        state, opset = self._state, opsets[domain := domain_of(node.domain)]
        if (domain, node.op_type) == ("", "Constant") and len(node.attribute) == 1:
            value = onnx.helper.get_attribute_value(node.attribute[0])
            if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                return [self._constant(value, node.output[0])]
        body, rule = self._local(node), rule_for(domain, node.op_type, opset)
        if body or not rule:
            return self._inlined(node, body, inputs, opsets, source)
        if narrow := [
            state.narrow[x] for x in inputs if x in state.narrow and not rule.takes_narrow
        ]:
            raise RefusalError(f"tensors of {type_name(narrow[0])}")
        wanted, settings = map(bool, node.output), (x.SerializeToString() for x in node.attribute)
        if (
            key := (rule.function, node.op_type, opset, (*inputs,), *wanted, *settings)
        ) in state.made:
            known: Sequence[Datum] = state.made[key]
            return known
        context, first_effect = Context(state, source, opset, node.output), len(state.effects)
        try:
            attributes = {x.name: self._attribute(x, scope, opsets) for x in node.attribute}
            results = rule(context, inputs, attributes)
        except (RefusalError, _RefusedOperandError, InputError):
            raise
        except Exception as error:
            self._blame(error, node, inputs, opsets, source)
        for x in results:
            _check_limits(x)
        if any(node.output[len(results) :]):
            raise RefusalError(f"{len(node.output)} outputs")
        if all(x is None or x in state.pure for x in inputs) and not context.has_drawn:
            results = [
                state.folded(x) if isinstance(x, Value) and x not in state.narrow else x
                for x in results
            ]
        results = [
            state.abbreviated(x) if isinstance(x, Value) and x not in state.narrow else x
            for x in results
        ]
        if any(isinstance(x, Value) and x.dtype is DType.f64 for x in (*inputs, *results)):
            state.float64_ops.append(Unsupported(node.op_type, source))
        values = (y for x in results for y in tensors_in(x))
        attribute_to(source, [*(x.node for x in values), *state.effects[first_effect:]])
        if not (context.has_drawn or any(subgraphs(node))):
            state.made[key] = results
        return results

    def _attribute(self, attribute: onnx.AttributeProto, scope: Scope, opsets: Opsets) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        match attribute.type:
            case attribute.STRING:
                return value.decode(errors="replace")
            case attribute.STRINGS:
                return [x.decode(errors="replace") for x in value]
            case attribute.TENSOR:
                return array_of(value, self._model.folder)
            case attribute.GRAPH:
                return Subgraph(value, functools.partial(self._subgraph, value, scope, opsets))
        return value

    def _subgraph(
        self, graph: onnx.GraphProto, scope: Scope, opsets: Opsets, inputs: Sequence[Datum]
    ) -> list[Datum]:
        if len(inputs) > len(graph.input):
            raise InvalidError(f"its graph takes {len(graph.input)} inputs, not {len(inputs)}")
        return self._graph(
            graph, scope, {x.name: y for x, y in zip(graph.input, inputs, strict=False)}, opsets
        )

    def _inlined(
        self,
        node: onnx.NodeProto,
        body: onnx.FunctionProto | None,
        inputs: Sequence[Datum],
        opsets: Opsets,
        source: SourceLocation,
    ) -> Sequence[Datum]:
        is_standard, opset = body is None, opsets[domain_of(node.domain)]
        if body is None:
            schema = functions.schema_of(node, opset)
            assert schema is not None
            try:
                body = functions.schema_body(schema, node, opset, inputs)
            except (RuntimeError, ValueError, *_OBJECTIONS) as error:
                problem = InvalidError(error) if isinstance(error, _OBJECTIONS) else error
                self._blame(problem, node, inputs, opsets, source)
        scope: Scope = dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))
        wanted = [name * bool(used) for name, used in zip(body.output, node.output, strict=False)]
        nodes, opsets = (
            functions.bound_nodes(body, node),
            {**opsets, **opsets_of(body.opset_import)},
        )
        return self._nodes(nodes, wanted, scope, opsets, source if is_standard else None)

    def _blame(
        self,
        error: Exception,
        node: onnx.NodeProto,
        inputs: Sequence[Datum],
        opsets: Opsets,
        source: SourceLocation,
    ) -> NoReturn:
        """A rule has failed. That is the model's fault if ONNX's checks of the node fail too."""
        let_through(error)
        if isinstance(error, RushlightError) and not isinstance(error, InternalError):
            raise error
        problem = error if isinstance(error, InvalidError) else _objection(node, inputs, opsets)
        types = ", ".join(str(x.type) for x in inputs if isinstance(x, Value))
        if isinstance(error, MisfitError) or str(error).endswith("the ranks differ"):
            problem = problem or "the sizes do not fit together"
        if problem:
            raise InputError(
                f"cannot read {self._model.title}: {source} of {types}: {one_line(problem)}"
            ) from None
        raise InternalError(
            f"the rule for {_title(node, opsets)} failed at {source} on {types}:"
            f" {type(error).__name__}: {error}\nThis is a bug in Rushlight."
        ) from error


def _check_limits(x: Datum) -> None:
    if not isinstance(x, Value):
        return
    if (type := x.type).rank > MOST_RANK:
        raise RefusalError(f"a tensor of rank {type.rank}, where the limit is {MOST_RANK}")
    if math.prod(n for n in type.shape if isinstance(n, int) and n) > MOST_BYTES:
        raise RefusalError(f"a tensor of {type}, which is beyond any memory")


def _objection(node: onnx.NodeProto, inputs: Sequence[Datum], opsets: Opsets) -> object:
    """What ONNX's own checks of a node, and its type inference, find wrong."""
    schema = functions.schema_of(node, opsets[domain_of(node.domain)])
    if schema is None and onnx.defs.has(node.op_type, domain_of(node.domain)):
        return f"the model's opset has no {node.op_type}"
    if schema is None or any(subgraphs(node)):
        return None
    types = {name: functions.type_proto(x) for name, x in zip(node.input, inputs, strict=True)}
    imports = [onnx.helper.make_opsetid(*x) for x in opsets.items()]
    try:
        onnx.shape_inference.infer_node_outputs(schema, node, types, opset_imports=imports)
    except (*_OBJECTIONS, ValueError) as error:
        return error
    return None


def _source_of(node: onnx.NodeProto) -> SourceLocation:
    """The brackets keep the name from being taken for a file's."""
    return SourceLocation(f"<{node_title(node)}>", 0, node.op_type)


def _title(node: onnx.NodeProto, opsets: Opsets) -> str:
    domain = domain_of(node.domain)
    name = f"{domain}.{node.op_type}" if domain else node.op_type
    return f"{name if name.isprintable() else ascii(name)} (opset {opsets.get(domain)})"
