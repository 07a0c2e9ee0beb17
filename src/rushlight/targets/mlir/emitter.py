"""What the dialects' emitters share: functions, and deferred views.

A broadcast, a transpose or a reshape of unit axes emits nothing. It changes a `DeferredView`, which
the ops that read it fold into their own indexing where the dialect lets them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeAlias

import numpy as np

from rushlight import ops
from rushlight.errors import InternalError
from rushlight.ir import Array, DType, Graph, Node, Shape, Size, Value
from rushlight.ir import primitives as p
from rushlight.ir.control import Call
from rushlight.ir.effects import AsSize, CustomOp, Extern
from rushlight.ir.sizes import bounds, fits_64_bits, known_le, symbols
from rushlight.targets.mlir import printer
from rushlight.targets.mlir.options import EntryPoint, MlirOptions
from rushlight.targets.mlir.printer import ModuleText, Ssa, extents, listed, string
from rushlight.targets.mlir.sizes import MlirTensor, SizeWriter

Axes: TypeAlias = tuple[int | None, ...]


@dataclass(frozen=True)
class DeferredView:
    """A value, held in a tensor whose axis `k` runs along the value's axis `axes[k]`.

    None stands for an axis of size 1. Along the axes that are missing, the value is broadcast.
    """

    tensor: MlirTensor
    axes: Axes

    @staticmethod
    def of(tensor: MlirTensor, axes: Sequence[int | None] | None = None) -> DeferredView:
        pairs = zip(range(len(tensor.shape)) if axes is None else axes, tensor.shape, strict=True)
        return DeferredView(tensor, tuple(None if size == 1 else axis for axis, size in pairs))

    @property
    def spanned(self) -> list[int]:
        return [axis for axis in self.axes if axis is not None]

    def covers(self, shape: Shape) -> bool:
        return len(self.spanned) == len(long_axes(shape))

    def renumbered(self, numbers: Mapping[int, int]) -> DeferredView:
        axes = tuple(None if axis is None else numbers[axis] for axis in self.axes)
        return DeferredView(self.tensor, axes)


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def conversion_steps(source: DType, target: DType) -> list[DType]:
    """The dtypes that a conversion goes through in PyTorch, the last being the target."""
    halves = [dtype for dtype in (source, target) if dtype.compute is not dtype]
    return [DType.f32, target] if halves and DType.f32 not in (source, target) else [target]


def _signature(operands: Sequence[MlirTensor], types: Sequence[str]) -> str:
    return f"({listed(x.type for x in operands)}) -> ({listed(types)})"


def _origin(node: Node) -> str:
    return f" for {node.source.op or 'the op'} at {node.source}" if node.source else ""


class Emitter(SizeWriter):
    """Writes one function. A subclass supplies its dialect's ops."""

    signless: ClassVar[bool] = True
    folds_scales: ClassVar[bool] = False
    """Whether it requantises in integers, and so needs the values of scales and biases."""

    alias_mark: ClassVar[str] = ""
    """The attribute by which an argument lends its storage to the result of some number."""

    def __init__(self, module: ModuleText, options: MlirOptions) -> None:
        super().__init__(module)
        self.options = options
        self.mutated: Collection[int] = ()
        """The positions of the entry point's arguments that the program writes to."""
        self.views: dict[Value, DeferredView] = {}
        self._depth = 0
        """How many graphs are being emitted: more than one within a branch or a loop."""

    # What a dialect supplies

    def check_signature(self, graph: Graph, names: Sequence[str]) -> None:
        """Raises `UnsupportedError` for an argument or a result that the dialect cannot have."""

    def place(self, graph: Graph, entry: EntryPoint) -> Collection[int]:
        """Decides on which devices the inputs lie. Gives the positions of those that the user has
        placed, which the passes must not fold away."""
        return ()

    def weight(self, position: int, array: Array) -> MlirTensor:
        """The input at this position, which is written in the text."""
        return self.constant(array)

    def result_attributes(self, entry: EntryPoint, count: int) -> list[list[str]]:
        return []

    def check_module(self) -> None:
        """Raises `UnsupportedError` if the finished module breaks a limit that it must keep."""

    def argument_attributes(
        self, entry: EntryPoint, arguments: Sequence[MlirTensor]
    ) -> list[list[str]]:
        donated = entry.aliases if self.options.donate else {}
        return [
            [self.alias_mark.format(donated[k])] if k in donated else []
            for k in range(len(arguments))
        ]

    def legalise(self, graph: Graph) -> Graph:
        """The graph in primitives that `emit` takes. Raises `UnsupportedError` if there is none."""
        raise NotImplementedError

    def emit(self, node: Node) -> DeferredView | Sequence[MlirTensor] | None:
        """A node's results. None leaves them to a later node that is fused with it."""
        raise NotImplementedError

    def constant(self, array: Array) -> MlirTensor:
        raise NotImplementedError

    def iota(self, count: Size) -> MlirTensor:
        raise NotImplementedError

    def reshape(self, x: MlirTensor, shape: Shape) -> MlirTensor:
        raise NotImplementedError

    def transpose(self, x: MlirTensor, order: Sequence[int]) -> MlirTensor:
        raise NotImplementedError

    def broadcast(self, view: DeferredView, shape: Shape) -> MlirTensor:
        raise NotImplementedError

    def as_size(self, x: MlirTensor) -> Ssa:
        raise NotImplementedError

    def require(self, constraint: Size, text: str) -> None:
        """Stop the program unless the constraint is not negative, if the dialect can."""

    def call(self, op: Call, name: str, operands: list[MlirTensor], types: list[str]) -> list[Ssa]:
        return self._func_call(name, operands, types)

    def external(
        self, op: CustomOp, operands: Sequence[MlirTensor], results: Sequence[Value]
    ) -> list[Ssa]:
        """A call to code that the consumer supplies: here, a function without a body."""
        module, types = self.b.module, self.types_of(results)
        settings = printer.dictionary(op.settings)
        notes = f"rushlight.op = {string(str(op))}, rushlight.settings = {settings}"
        key = str(op), f"{_signature(operands, types)} attributes {{{notes}}}\n"
        if key not in module.function_names:
            earlier = sum(other[0] == key[0] for other in module.function_names)
            name = module.function_names[key] = f"{op}${earlier}" if earlier else str(op)
            module.functions.append([f"func.func private @{string(name)}", key[1]])
        return self._func_call(module.function_names[key], operands, types)

    def _func_call(self, name: str, operands: Sequence[MlirTensor], types: list[str]) -> list[Ssa]:
        call = f"func.call @{string(name)}({listed(operands)})"
        return self.b.several(f"{call} : {_signature(operands, types)}", *types)

    # Types

    def type(self, dtype: DType, shape: Shape) -> str:
        element = printer.element_type(dtype, self.signless)
        return f"tensor<{'x'.join([*extents(shape), element])}>"

    def types_of(self, values: Sequence[Value | MlirTensor]) -> list[str]:
        return [self.type(value.dtype, value.shape) for value in values]

    def tensors(self, held: Sequence[Ssa], like: Sequence[Value | MlirTensor]) -> list[MlirTensor]:
        return [self.tensor(x, v.dtype, v.shape) for x, v in zip(held, like, strict=True)]

    def arguments(self, like: Sequence[Value | MlirTensor]) -> list[MlirTensor]:
        return self.tensors([*map(self.b.fresh, self.types_of(like))], like)

    def generic(
        self,
        name: str,
        operands: Sequence[Ssa],
        dtype: DType,
        shape: Sequence[Size],
        *regions: str,
        **properties: object,
    ) -> MlirTensor:
        type = self.type(dtype, tuple(shape))
        (result,) = self.b.generic(name, operands, [type], regions, **properties)
        return self.tensor(result, dtype, shape)

    # Views

    def reshaped(self, x: MlirTensor, shape: Sequence[Size]) -> MlirTensor:
        return x if x.shape == tuple(shape) else self.reshape(x, tuple(shape))

    def arranged(self, view: DeferredView, axes: Sequence[int | None]) -> MlirTensor:
        """A tensor whose axes run along these of the value's. Broadcast axes have size 1."""
        x, place = view.tensor, {axis: k for k, axis in enumerate(view.axes) if axis is not None}
        shape = tuple(x.shape[place[axis]] if axis in place else 1 for axis in axes)
        order = [place[axis] for axis in axes if axis in place]
        units = [k for k, axis in enumerate(view.axes) if axis is None]
        # A transpose needs no sizes, so it is also the simpler way to move a dynamic unit axis.
        dynamic = any(not isinstance(size, int) for size in shape)
        if len(axes) == len(view.axes) and shape != x.shape and (dynamic or order != sorted(order)):
            x = self.transpose(x, [place[axis] if axis in place else units.pop(0) for axis in axes])
        elif order != sorted(order):
            x = self.transpose(x, units + order)
        return self.reshaped(x, shape)

    def materialise(self, value: Value, order: Sequence[int] | None = None) -> MlirTensor:
        """The value as a tensor of its own, or its transpose."""
        order = range(value.rank) if order is None else order
        view = self.views[value].renumbered({axis: k for k, axis in enumerate(order)})
        shape = tuple(value.shape[axis] for axis in order)
        covered = view.covers(shape)
        return self.arranged(view, range(value.rank)) if covered else self.broadcast(view, shape)

    def operands(self, node: Node) -> list[MlirTensor]:
        return [*map(self.materialise, node.operands)]

    def covering(self, value: Value) -> DeferredView:
        """A view of the value with no axis left to broadcast."""
        view = self.views[value]
        return view if view.covers(value.shape) else DeferredView.of(self.materialise(value))

    def shaped(self, value: Value, shape: Sequence[Size]) -> MlirTensor:
        """The value's elements, in row-major order, in another shape."""
        view = self.covering(value)
        in_order = view.spanned == sorted(view.spanned)
        return self.reshaped(view.tensor if in_order else self.materialise(value), shape)

    def _as_view(self, node: Node) -> DeferredView | None:
        result = node.results[0]
        match node.op:
            case p.Constant(array=array):
                return DeferredView.of(self.constant(array))
            case p.Iota(shape, axis):
                return DeferredView.of(self.iota(shape[axis]), [axis])
            case p.Broadcast():
                x = node.operands[0]
                added = result.rank - x.rank
                return self.views[x].renumbered({k: k + added for k in range(x.rank)})
            case p.Transpose(order):
                return self.views[node.operands[0]].renumbered(dict(enumerate(ops.inverse(order))))
            case p.Reshape(shape) | p.ShapeCast(shape):
                x = node.operands[0]
                old, new = long_axes(x.shape), long_axes(shape)
                if [x.shape[axis] for axis in old] == [shape[axis] for axis in new]:
                    return self.views[x].renumbered(dict(zip(old, new, strict=True)))
                if isinstance(node.op, p.ShapeCast) and extents(x.shape) == extents(shape):
                    return DeferredView.of(replace(self.materialise(x), shape=shape))
                return DeferredView.of(self.shaped(x, shape))
        return None

    # Graphs

    def run(self, graph: Graph, operands: Sequence[MlirTensor]) -> list[MlirTensor]:
        """Emit a graph's nodes into the current block."""
        self.views.update(zip(graph.inputs, map(DeferredView.of, operands), strict=True))
        self._depth += 1
        required: set[Size] = set()
        for node in graph.nodes:
            self.b.source = node.source
            for constraint in self._unbacked_preconditions(node):
                if constraint not in required:
                    required.add(constraint)
                    self.require(constraint, f"{constraint} >= 0{_origin(node)}")
            made = self._node(node)
            if isinstance(made, DeferredView):
                self.views[node.results[0]] = made
            elif made is not None:
                for result, tensor in zip(node.results, made, strict=True):
                    same_shape = extents(tensor.shape) == extents(result.shape)
                    if tensor.dtype is not result.dtype or not same_shape:
                        raise InternalError(f"{node.op} gave {tensor.type}, not {result.type}")
                    self.views[result] = DeferredView.of(replace(tensor, shape=result.shape))
        self._depth -= 1
        return [self.materialise(output) for output in graph.outputs]

    def _unbacked_preconditions(self, node: Node) -> list[Size]:
        """The preconditions that cannot be checked on entry: those in a branch or a loop, and
        those on a size that is read from data. A slice that broke one would be out of bounds."""
        return [
            constraint
            for constraint in node.op.preconditions(*(x.type for x in node.operands))
            if self._depth > 1 or not symbols(constraint).isdisjoint(self.defined)
            if all(map(self.knows, symbols(constraint))) and not known_le(0, constraint)
        ]

    def _define(self, size: Size, node: Node) -> None:
        """Defines an unbacked size. What was proved of it rests on its range, so that is
        checked."""
        self.defined[size] = self.as_size(self.materialise(node.operands[0]))
        for limit, sign, relation in zip(bounds(size), (1, -1), (">=", "<="), strict=True):
            if isinstance(limit, int) and fits_64_bits(constraint := (size - limit) * sign):
                self.require(constraint, f"{size} {relation} {limit}{_origin(node)}")

    def _node(self, node: Node) -> DeferredView | Sequence[MlirTensor] | None:
        match node.op:
            case AsSize(size):
                self._define(size, node)
                return []
            case Call() as op:
                return self._call(op, node)
            case Extern(custom=CustomOp() as custom):
                held = self.external(custom, self.operands(node), node.results)
                self.b.forget_last()
                return self.tensors(held, node.results)
        return (self._as_view(node) if node.results else None) or self.emit(node)

    def _call(self, op: Call, node: Node) -> list[MlirTensor]:
        module, callee = self.b.module, type(self)(self.b.module, self.options)
        callee.size_carriers, callee.b.locates = {}, False  # Only the calls have locations.
        arguments = callee.arguments(op.body.inputs)
        callee.measure(arguments)
        results = callee.run(op.body, arguments)
        pieces = callee.b.function([*arguments, *callee.size_carriers.values()], results)
        # XLA refines a function for one set of sizes, so only calls with equal sizes share one.
        sizes = str([x.type for x in node.operands]), str(list(callee.size_carriers))
        key = op.name, *sizes, *pieces
        if key not in module.function_names:
            name = module.function_names[key] = f"{op.name}.{len(module.function_names)}"
            module.functions.append([f"func.func private @{string(name)}", *pieces])
        zero = DeferredView.of(self.constant(np.zeros((), np.int8)))
        size_carriers = [self.broadcast(zero, (symbol,)) for symbol in callee.size_carriers]
        operands = [*self.operands(node), *size_carriers]
        held = self.call(op, module.function_names[key], operands, self.types_of(node.results))
        return self.tensors(held, node.results)
