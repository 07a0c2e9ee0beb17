"""All that a `Program` holds. Any front end can make one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from rushlight import ops
from rushlight.errors import InputError, UnsupportedError
from rushlight.ir import Array, Graph, Symbol, Value
from rushlight.ir.binding import bind, inline
from rushlight.ir.effects import SEED
from rushlight.ir.shapes import dense_strides
from rushlight.ir.unsupported import Unsupported
from rushlight.passes.doubles import without_doubles
from rushlight.runtime.calling import TensorAdapter
from rushlight.runtime.contract import Argument, Contract
from rushlight.runtime.nesting import Nesting
from rushlight.runtime.numpy_adapter import NumpyAdapter
from rushlight.runtime.signature import Signature, TensorResult, TensorSpec


class Held(NamedTuple):
    """A parameter, a buffer or a constant. A tied one has several names."""

    names: tuple[str, ...]
    array: Array
    is_meta: bool = False
    """Whether its values are unknown, so that `array` gives only its type."""


@dataclass(frozen=True)
class LayerReport:
    """What `Program.quantize` has made of a layer. An error is a root mean square, over that of the
    float values."""

    name: str
    weights: str
    inputs: str
    """How its input is scaled: "float", "run time" or "fixed". An embedding has "lookup"."""
    bytes: int
    weight_error: float
    input_error: float | None


class Origin(Protocol):
    """The program in its framework's own ops, with the same inputs and outputs as the Graph."""

    def torch_dialect(
        self, snapshot: Snapshot, names: Sequence[str], constants: Sequence[Array], entry: str
    ) -> str: ...


@dataclass(frozen=True)
class Snapshot:
    """The inputs of `graph` are the tensor arguments, the state and the weights.

    Its outputs are the signature's; then the value of each tensor among the results, for MLIR and
    C; then the new values of the mutated arguments and of the state.
    """

    graph: Graph
    signature: Signature
    contract: Contract
    nesting: Nesting
    adapter: TensorAdapter
    state: tuple[Held, ...] = ()
    weights: tuple[Held, ...] = ()
    externs: Sequence[Unsupported] = ()
    origin: Origin | None = None
    sizes: Mapping[Symbol, int] = field(default_factory=dict)
    """The symbols that have been fixed since export, which `origin` still has."""
    device: str = "cpu"
    """Where the examples' tensors lay."""
    examples: Sequence[Any] | None = None
    """Copies of the leaves of the arguments at export, on the host, unless they are large."""
    layers: tuple[LayerReport, ...] = ()
    """Those that have been quantised."""
    float64_ops: Sequence[Unsupported] | None = None
    """The user's ops on f64, as opposed to the f64 that a rule uses. None if that is not known."""

    @staticmethod
    def of_graph(graph: Graph, weights: Sequence[Held] = ()) -> Snapshot:
        """A program from arrays x0, x1 and so on to a tuple. The last inputs are `weights`."""
        given = graph.inputs[: len(graph.inputs) - len(weights)]
        arguments = tuple(Argument(f"x{k}", x.type) for k, x in enumerate(given))
        guards = {x: f"{x} >= 0" for x in graph.preconditions()}
        contract = Contract(arguments, guards, Graph.of((), (), ()))
        if unread := [x for x in graph.symbols if x not in (*contract.readings, SEED)]:
            raise UnsupportedError(f"no argument's size gives the value of {unread[0]}")
        inputs = tuple(TensorSpec(x.type, dense_strides(x.shape)) for x in given)
        outputs = tuple(TensorSpec(x.type, dense_strides(x.shape)) for x in graph.outputs)
        results = tuple(TensorResult(True, k) for k in range(len(outputs)))
        names, tree = [x.name for x in arguments], {"kind": "tuple", "items": [None] * len(outputs)}
        graph = replace(graph, outputs=graph.outputs * 2)
        signature = Signature(inputs, outputs, (), results)
        nesting = Nesting(dict.fromkeys(names), names, tree)
        return Snapshot(graph, signature, contract, nesting, NumpyAdapter(), weights=tuple(weights))

    @property
    def draws(self) -> bool:
        """Whether it has random ops, and so needs a seed."""
        return SEED in self.graph.symbols

    def with_values(self, purpose: str) -> Snapshot:
        """Itself, unless it came from a model on the meta device."""
        for x in self.state + self.weights:
            if x.is_meta:
                raise InputError(
                    f"cannot {purpose} the program: {x.names[0]} was on the meta device, and has no"
                    " values. Load the weights before exporting, or write MLIR"
                )
        return self

    def with_known_zeros(self) -> Snapshot:
        """With constants in the place of integer weights that are all zero, as the zero points of
        symmetric levels are. Then no code is spent on them."""
        first = len(self.graph.inputs) - len(self.weights)
        zeros = [
            x.array.dtype.kind in "iu" and not (x.is_meta or x.array.any()) for x in self.weights
        ]
        if not any(zeros):
            return self
        inputs = [Value(x.type) for x in self.graph.inputs]
        pairs = zip(inputs[first:], zeros, strict=True)
        known = [ops.full(x.shape, 0, x.dtype) if is_zero else x for x, is_zero in pairs]
        outputs, effects = inline(self.graph, inputs[:first] + known)
        return replace(self, graph=Graph.of(self.graph.symbols, inputs, outputs, effects))

    def without_doubles(self, keeps_scalars: bool = False) -> Snapshot:
        """With no f64, unless the user's program has some."""
        if self.float64_ops is None or self.float64_ops:
            return self
        return replace(self, graph=without_doubles(self.graph, keeps_scalars))

    def fixed(self, bound: Mapping[Symbol, int]) -> Snapshot:
        return replace(
            self,
            graph=bind(self.graph, bound),
            signature=self.signature.fixed(bound),
            contract=self.contract.fixed(bound),
            sizes={**self.sizes, **bound},
        )
