"""The types of a model's inputs, in which each named dimension is a symbol."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from rushlight.errors import InputError, UnsupportedError
from rushlight.frontend.onnx.model import Model
from rushlight.frontend.onnx.tensors import DTYPES, type_name
from rushlight.ir import Array, Graph, Size, Symbol, TensorType, Value, sizes
from rushlight.ir.pointwise import Convert, Map
from rushlight.ir.primitives import Concat, Movement
from rushlight.runtime.nesting import Nesting
from rushlight.runtime.numpy_adapter import NumpyAdapter

_BATCH_HINT, _USUAL_HINT = 1, 128


def declared_inputs(model: Model) -> list[onnx.ValueInfoProto]:
    """An input that has an initializer is a weight."""
    graph = model.proto.graph
    weights = {x.name for x in graph.initializer} | {
        x.values.name for x in graph.sparse_initializer
    }
    return [x for x in graph.input if x.name not in weights]


def examples_of(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Array]:
    """The examples by name. They may be given for only some of the inputs."""
    if not isinstance(args, tuple | list):
        raise InputError(f"args must be a tuple of the model's inputs, not {type(args).__name__}")
    given = [*names[: len(args)], *(x for x in names[len(args) :] if x in kwargs)]
    if unknown := [x for x in kwargs if x not in names]:
        raise InputError(f"the model's inputs are {', '.join(names)}, and not {unknown[0]}")
    leaves = Nesting(dict.fromkeys(given), names[: len(args)], None).flatten(args, kwargs)
    found = {}
    for name, x in zip(given, leaves, strict=True):
        accepted = NumpyAdapter().accept(name, np.asarray(x) if isinstance(x, np.generic) else x)
        if accepted is None:
            raise InputError(f"{name} must be a tensor, not {type(x).__name__}")
        found[name] = accepted[1]
    return found


def _identifier(name: str, taken: Sequence[str]) -> str:
    """A name that a Graph's text, C and MLIR can hold."""
    word = re.sub("[^A-Za-z0-9]+", "_", name).strip("_")[:60]
    word = word if word[:1].isalpha() else f"n{word}"
    while word in (*taken, "min", "max", "inf", "nan", "None", "True", "False"):
        word += "_"
    return word


def _range(name: str, given: Any) -> tuple[int, float]:
    low, high = (
        (given, given)
        if isinstance(given, int)
        else given
        if isinstance(given, tuple | list) and len(given) == 2
        else (None, None)
    )
    if (
        type(low) is not int
        or type(high) not in (int, type(None))
        or not 0 <= low <= (math.inf if high is None else high)
    ):
        raise InputError(
            f"dynamic_shapes[{name!r}] must be a size, or (least, most), not {given!r}"
        )
    return low, math.inf if high is None else high


def _concatenated(graph: Graph, origins: dict[Value, Value]) -> Iterator[Size]:
    """The sizes along which inputs are concatenated. The first piece may have been moved,
    converted or scaled, and `origins` has the input that each such value comes from."""
    for node in graph.nodes:
        if isinstance(node.op, Concat):
            uses = Counter(map(origins.get, node.operands))  # Several parts of one are no cache.
            for k, x in enumerate(node.operands):
                size, origin = x.shape[node.op.axis], origins.get(x)
                if (
                    origin
                    and uses[origin] == 1
                    and size in origin.shape
                    and (k == 0 or x is origin)
                ):
                    yield size
        elif isinstance(node.op, Movement | Convert | Map) and node.operands[0] in origins:
            origins[node.results[0]] = origins[node.operands[0]]
        for region in node.op.regions():
            captured = zip(region.inputs[::-1], node.operands[::-1], strict=False)
            yield from _concatenated(region, {x: origins[y] for x, y in captured if y in origins})


class Dimensions:
    """A dimension is at least 1, unless `ranges` or `relaxed` says otherwise."""

    def __init__(self, ranges: Mapping[str, Any] | None) -> None:
        if not isinstance(ranges or {}, Mapping):
            raise InputError("for an ONNX model, dynamic_shapes is a dict by the dimensions' names")
        self._ranges = {name: _range(name, x) for name, x in (ranges or {}).items()}
        self._sizes: dict[str, Size] = {}

    def types(
        self, inputs: Sequence[onnx.ValueInfoProto], examples: Mapping[str, Array]
    ) -> list[TensorType]:
        found = [self._type(x, examples.get(x.name)) for x in inputs]
        if unknown := [x for x in self._ranges if x not in self._sizes]:
            raise InputError(
                f"dynamic_shapes names {unknown[0]!r}, but the dimensions are {[*self._sizes]}"
            )
        return found

    def _type(self, declared: onnx.ValueInfoProto, example: Array | None) -> TensorType:
        name, tensor = declared.name, declared.type.tensor_type
        if (
            kind := declared.type.WhichOneof("value")
        ) != "tensor_type" or tensor.elem_type not in DTYPES:
            what = (
                f"a tensor of {type_name(tensor.elem_type)}"
                if kind == "tensor_type"
                else f"of {kind}"
            )
            raise UnsupportedError(f"Rushlight cannot take the input {name!r}, which is {what}")
        dims = [*tensor.shape.dim]
        if not tensor.HasField("shape"):
            if example is None:
                raise InputError(f"the model does not give the rank of {name!r}; pass an example")
            dims = [onnx.TensorShapeProto.Dimension()] * example.ndim
        shape: list[Size] = []
        for axis, dim in enumerate(dims):
            hint = _BATCH_HINT if axis == 0 and len(dims) > 1 else _USUAL_HINT
            hint = example.shape[axis] if example is not None and axis < example.ndim else hint
            is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
            label = dim.dim_param if dim.dim_param not in ("", "?") else f"{name}.shape[{axis}]"
            shape.append(dim.dim_value if is_fixed else self._size(label, hint))
        return TensorType(DTYPES[tensor.elem_type], tuple(shape))

    def _size(self, label: str, hint: int) -> Size:
        if label not in self._sizes:
            low, high = self._ranges.get(label, (min(hint, 1), math.inf))
            name = _identifier(label, [*map(str, self._sizes.values())])
            typical = int(min(max(hint, low, 1), high))
            self._sizes[label] = low if low == high else Symbol(name, low, high, typical)
        return self._sizes[label]

    def learn_from(self, graph: Graph) -> bool:
        """Revises the symbols after a first import, and says whether any has changed.

        Dimensions that the graph requires to be equal become one. An input that is concatenated
        along a dimension may be empty along it, as a cache of keys is at first.
        """
        before, constraints = dict(self._sizes), graph.preconditions()
        for constraint in constraints:
            used = [x for x in self._sizes.values() if x in sizes.symbols(constraint)]
            if (
                -constraint in constraints
                and len({*used}) == 2
                and constraint == used[-1] - used[0]
            ):
                self._replace(used[-1], used[0])
        concatenated = {*_concatenated(graph, {x: x for x in graph.inputs})}
        for label, size in before.items():
            if size in concatenated and isinstance(n := self._sizes[label], Symbol):
                self._replace(n, Symbol(n.name, 0, n.high, n.hint))
        return before != self._sizes

    def _replace(self, old: Size, new: Size) -> None:
        if not any(self._sizes[label] == old for label in self._ranges):
            self._sizes = {label: new if x == old else x for label, x in self._sizes.items()}
