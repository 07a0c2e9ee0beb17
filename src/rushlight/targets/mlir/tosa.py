"""The TOSA emitter. A static program is TOSA 1.0; a dynamic one uses the shape operators of 1.1.

Shape operators appear only where sizes must be spelt out: broadcasts fold into the implicit ones of
elementwise ops, and values stay in the layout that made them until an op needs another.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Sequence

import numpy as np

from rushlight import ops
from rushlight.errors import UnsupportedError
from rushlight.ir import Array, DType, Graph, Node, Value, sizes
from rushlight.ir import primitives as p
from rushlight.ir.composites import ArgReduce
from rushlight.ir.control import If, While
from rushlight.ir.effects import CustomOp
from rushlight.ir.graph import sizes_within
from rushlight.ir.pointwise import Convert, Map, Pointwise, Select
from rushlight.ir.readings import readings
from rushlight.passes.narrow import is_discontinuous
from rushlight.targets.mlir import printer, tosa_forms
from rushlight.targets.mlir.emitter import Axes, DeferredView, conversion_steps, long_axes
from rushlight.targets.mlir.narrow_products import NarrowConvolution, NarrowMatmul
from rushlight.targets.mlir.options import MlirOptions
from rushlight.targets.mlir.printer import ModuleText, Ssa, integers, is_static
from rushlight.targets.mlir.sizes import MlirTensor
from rushlight.targets.mlir.tosa_integers import Clamp, LookUp, Rescale
from rushlight.targets.mlir.tosa_level import MAX_RANK, LevelChecker
from rushlight.targets.mlir.tosa_tensors import TosaTensors, i32
from rushlight.targets.mlir.tosa_windows import is_depthwise

_REDUCTIONS = {"add": "sum", "mul": "product", "and": "all", "or": "any"}


def _dynamic_inputs(graph: Graph, operands: Sequence[MlirTensor]) -> list[MlirTensor]:
    """Those of a graph's operands that it reads, that have a dynamic size, and can be compared."""
    used, pairs = graph.used_values(), zip(graph.inputs, operands, strict=True)
    return [x for own, x in pairs if own in used and not (is_static(x.shape) or x.dtype.is_float8)]


class Tosa(TosaTensors):
    title, folds_scales = tosa_forms.TITLE, True

    def __init__(self, module: ModuleText, options: MlirOptions) -> None:
        super().__init__(module, options)
        if options.level == "8k":
            self.b = LevelChecker(module)
        self._sensitive: set[Value] = set()
        """The values that are rounded or compared, by themselves or after further steps."""

    def check_signature(self, graph: Graph, names: Sequence[str]) -> None:
        labelled = [*zip(names, graph.inputs, strict=False)]
        labelled += [("a weight", value) for value in graph.inputs[len(names) :]]
        labelled += [(f"result {k}", value) for k, value in enumerate(graph.outputs)]
        for label, value in labelled:
            if value.dtype in (DType.f64, DType.u64) or 0 in value.shape:
                lacks = "empty tensors" if 0 in value.shape else value.dtype
                advice = "; drop_empty=True leaves it out" * (0 in value.shape)
                raise UnsupportedError(f"TOSA has no {lacks}, and {label} is {value.type}{advice}")

    def check_module(self) -> None:
        if misfits := self.b.module.misfits:
            listing = "".join(f"\n  {line}" for line in dict.fromkeys(misfits))
            raise UnsupportedError(f"Rushlight cannot write these in TOSA at level 8k:{listing}")

    def legalise(self, graph: Graph) -> Graph:
        return tosa_forms.legalise(graph)

    def run(self, graph: Graph, operands: Sequence[MlirTensor]) -> list[MlirTensor]:
        for node in reversed(graph.nodes):
            is_step = isinstance(node.op, Pointwise | p.Movement)
            passes_on = is_step and node.results[0] in self._sensitive
            self._sensitive.update(node.operands if passes_on or is_discontinuous(node) else ())
        outer, results = self._sized_like, list[MlirTensor]()
        self._sized_like = self._size_sources(graph, operands)
        for x in super().run(graph, operands):
            # A serialised graph names each result by the op that makes it.
            while x.name in {other.name for other in (*operands, *results)}:
                x = self._op("tosa.identity", [x], x.shape)
            results.append(x)
        self._sized_like = outer
        return results

    def _size_sources(self, graph: Graph, operands: Sequence[MlirTensor]) -> list[MlirTensor]:
        """To copy a size from a tensor takes a pass over it. That is done only if it rids the graph
        of every shape operator, and only with tensors that the graph reads anyway."""
        if not (sources := _dynamic_inputs(graph, operands)):
            return []
        trial = _WithoutShapeOps(ModuleText(), MlirOptions())
        trial.measure(arguments := trial.arguments(operands))
        try:
            trial.run(graph, arguments)
        except (_ShapeOpError, UnsupportedError):
            return []
        return sources

    def materialise(self, value: Value, order: Sequence[int] | None = None) -> MlirTensor:
        """A tile or a transpose has the location of the op that it comes from."""
        reader = self.b.source
        self.b.source = (value.node and value.node.source) or reader
        x = super().materialise(value, order)
        self.b.source = reader
        return x

    def _as_view(self, node: Node) -> DeferredView | None:
        """A tensor of too high a rank is reshaped at once, so that no other op works on it."""
        if isinstance(node.op, p.Reshape) and node.operands[0].rank > MAX_RANK:
            return DeferredView.of(self.shaped(node.operands[0], node.op.shape))
        return super()._as_view(node)

    def external(
        self, op: CustomOp, operands: Sequence[MlirTensor], results: Sequence[Value]
    ) -> list[Ssa]:
        loose = json.dumps(dict(op.settings), default=str)
        return self.b.generic(
            "tosa.custom",
            operands,
            self.types_of(results),
            domain_name=printer.string(op.library),
            operator_name=printer.string(op.name),
            implementation_attrs=printer.string(json.dumps(json.loads(loose, parse_constant=str))),
        )

    def _pointwise(self, node: Node) -> DeferredView:
        result, views = node.results[0], [self.views[x] for x in node.operands]
        spanned = {axis for view in views for axis in view.spanned}
        leaders = [view.axes for view in views if len(view.spanned) == len(spanned)]
        axes = max(leaders, key=len, default=tuple(range(result.rank)))
        operands = [self._operand(x, axes) for x in node.operands]
        return DeferredView.of(self._apply(node, axes, operands), axes)

    def _operand(self, x: Value, axes: Axes) -> MlirTensor:
        if (known := ops.uniform(x)) is not None:
            return self._filled(known, x.dtype, len(axes))
        return self.arranged(self.views[x], axes)

    def _apply(self, node: Node, axes: Axes, operands: list[MlirTensor]) -> MlirTensor:
        last = node.operands[-1]
        match node.op:
            case Convert(dtype):
                steps = conversion_steps(last.dtype, dtype)
                return functools.reduce(self._convert, steps, operands[0])
            case Select():
                return self._function("select", *operands)
            case Map("div") if last.dtype.is_float and node.results[0] in self._sensitive:
                return self._exact_quotient(*operands)
            case Map("sqrt") if node.results[0] in self._sensitive:
                return self._exact_root(operands[0])
            case Map("div") if last.op == Map("sqrt"):
                root = self._function("rsqrt", self.arranged(self.views[last.operands[0]], axes))
                plain = ops.uniform(node.operands[0]) == 1
                return root if plain else self._function("mul", operands[0], root)
            case Map("shift_left" | "shift_right" as function):
                if ops.uniform(last) not in range(8 * last.dtype.bytes):
                    return self._shift(function, *operands)
        assert isinstance(node.op, Map)
        return self._function(node.op.function, *operands)

    # Nodes

    def emit(self, node: Node) -> DeferredView | Sequence[MlirTensor]:
        if isinstance(node.op, If | While):
            return self._control(node)
        result = node.results[0]
        if isinstance(node.op, p.SizeValue):
            return DeferredView.of(self._cast(self._size_value(node.op.size), DType.i64), [None])
        x = node.operands[0]
        match node.op:
            case Pointwise():
                return self._pointwise(node)
            case p.Slice(starts, _, shape):
                return [self._slice(self.materialise(x), starts, shape)]
            case p.Reverse(axes):
                reversed_ = self.materialise(x)
                for axis in axes:
                    reversed_ = self._op("tosa.reverse", [reversed_], x.shape, axis=i32(axis))
                return [reversed_]
            case p.Pad(before, after):
                amounts = self._shape([n for pair in zip(before, after, strict=True) for n in pair])
                fill = self._filled(ops.uniform(node.operands[1]) or 0, x.dtype, 1)
                return [self._op("tosa.pad", [self.materialise(x), amounts, fill], result.shape)]
            case p.Concat(axis):
                return [self._op("tosa.concat", self.operands(node), result.shape, axis=i32(axis))]
            case p.Gather():
                index = self.covering(node.operands[1])
                index = DeferredView(self._cast(index.tensor, DType.i32), index.axes)
                operands = self.shaped(x, (1, *x.shape)), self.arranged(index, [None, 0])
                rows = self._op("tosa.gather", operands, (1, *result.shape))
                return DeferredView.of(rows, [None, 0, 1])
            case p.Reduce(combiner, axes):
                return self._reduce(combiner, x, axes)
            case ArgReduce(axis):
                scores, shape = self.materialise(x), result.shape
                found = self.generic("tosa.argmax", [scores], DType.i32, shape, axis=i32(axis))
                return [self._cast(found, DType.i64)]
            case tosa_forms.Fft2d():
                name, settings = (
                    ("tosa.fft2d", {"inverse": "false"})
                    if node.operands[1:]
                    else ("tosa.rfft2d", {})
                )
                made = self.b.generic(
                    name, self.operands(node), self.types_of(node.results), (), **settings
                )
                return self.tensors(made, node.results)
            case Rescale() as op:
                return self._rescale(op, x)
            case LookUp():
                view, table = self.covering(x), self.materialise(node.operands[1])
                return DeferredView(
                    self._op("tosa.table", [view.tensor, table], view.tensor.shape), view.axes
                )
            case Clamp(low, high):
                view, ends = self.covering(x), {"min_val": f"{low} : i8", "max_val": f"{high} : i8"}
                return DeferredView(
                    self._op("tosa.clamp", [view.tensor], view.tensor.shape, **ends), view.axes
                )
            case p.Matmul():
                return self._matmul(result, *node.operands)
            case p.ReduceWindow() as op:
                return self._pool(op, x, result)
            case p.Convolution() as op:
                return self._convolve(op, result, *node.operands)
        raise AssertionError(node.op)

    def _reduce(self, combiner: p.Combiner, x: Value, axes: Sequence[int]) -> DeferredView:
        """Emits, for each axis, tosa.reduce_sum, tosa.reduce_product, tosa.reduce_min,
        tosa.reduce_max, tosa.reduce_all or tosa.reduce_any."""
        name, view = f"tosa.reduce_{_REDUCTIONS.get(combiner, combiner)}", self.covering(x)
        total = view.tensor
        for k, axis in enumerate(view.axes):
            if axis in axes:
                total = self._op(name, [total], ops.replaced(total.shape, k, 1), axis=i32(k))
        kept = [axis for axis in range(x.rank) if axis not in axes]
        numbers = {axis: k for k, axis in enumerate(kept)}
        return DeferredView.of(total, view.axes).renumbered(numbers)

    def _rescale(self, op: Rescale, x: Value) -> DeferredView:
        per_channel = len(op.shifts) > 1
        view = DeferredView.of(self.materialise(x)) if per_channel else self.covering(x)
        factors: list[Array] = [np.array(op.multipliers, np.int32), np.array(op.shifts, np.int8)]
        zeros = self._filled(0, x.dtype, 1), self._filled(op.zero, op.dtype, 1)
        result = self.generic(
            "tosa.rescale",
            [view.tensor, *map(self.constant, factors), *zeros],
            op.dtype,
            view.tensor.shape,
            scale32="true",
            rounding_mode="#tosa.rounding_mode<SINGLE_ROUND>",
            per_channel=printer.attribute(per_channel),
            input_unsigned="false",
            output_unsigned="false",
        )
        return DeferredView(result, view.axes)

    def _zero_points(self, result: Value) -> list[MlirTensor]:
        """Those of a product's two operands, or of a pool's operand and result."""
        op, dtype = result.op, result.operands[0].dtype
        zero = op.zero if isinstance(op, NarrowMatmul | NarrowConvolution) else 0
        return [self._filled(zero, dtype, 1), self._filled(0, dtype, 1)]

    def _matmul(self, result: Value, left: Value, right: Value) -> DeferredView:
        if not is_static(left.shape + right.shape):
            return self._broadcasting_matmul(result, left, right)
        batch, rank = sizes.product(result.shape[:-2]), result.rank
        operands = [self.shaped(x, (batch, *x.shape[-2:])) for x in (left, right)]
        shape = batch, *result.shape[-2:]
        product = self.generic(
            "tosa.matmul", operands + self._zero_points(result), result.dtype, shape
        )
        match long_axes(result.shape[:-2]):
            case [] | [_] as long:
                return DeferredView.of(product, [next(iter(long), None), rank - 2, rank - 1])
        return DeferredView.of(self.reshape(product, result.shape))

    def _broadcasting_matmul(self, result: Value, *factors: Value) -> DeferredView:
        """Version 1.1 takes any ranks and broadcasts the batch, so each operand keeps its rank."""
        matrix, operands = [result.rank - 2, result.rank - 1], []
        views = [self.views[x] for x in factors]
        for k, x in enumerate(factors):
            if any(x.shape[axis] != 1 and axis not in views[k].axes for axis in matrix):
                views[k] = self.covering(x)
        rank = max(len(view.axes) for view in views)
        batch = range(result.rank - 2) if rank >= result.rank else long_axes(result.shape[:-2])
        axes = [*[None] * (rank - len(batch) - 2), *batch, *matrix]
        for view in views:
            needed = [len(axes) - axes.index(axis) for axis in view.spanned]
            operands.append(self.arranged(view, axes[-max(2, len(view.axes), *needed) :]))
        batches = itertools.zip_longest(*(x.shape[-3::-1] for x in operands), fillvalue=1)
        shape = *[b if a == 1 else a for a, b in batches][::-1], *result.shape[-2:]
        operands += self._zero_points(result)
        product = self.generic("tosa.matmul", operands, result.dtype, shape)
        return DeferredView.of(product, axes[-len(shape) :])

    def _window_properties(self, op: p.Windowed) -> dict[str, object]:
        pad = (n for pair in zip(op.before, op.after, strict=True) for n in pair)
        return {"pad": integers(pad), "stride": integers(op.strides)}

    def _pool(self, op: p.ReduceWindow, x: Value, result: Value) -> DeferredView:
        if x.rank == 4:
            image = self.materialise(x, [0, 2, 3, 1])
        else:
            image = self.shaped(x, (sizes.product(x.shape[:-2]), *x.shape[-2:], 1))
        shape = image.shape[0], *result.shape[-2:], image.shape[3]
        properties = self._window_properties(op) | {"kernel": integers(op.window)}
        if op.combiner == "max":
            pooled = self._op("tosa.max_pool2d", [image], shape, **properties)
        else:
            operands = [image, *self._zero_points(result)]
            means = self._op("tosa.avg_pool2d", operands, shape, acc_type="f32", **properties)
            count = sizes.product(op.window)
            assert isinstance(count, int)
            pooled = self._function("mul", means, count)
        if x.rank == 4:
            return DeferredView.of(pooled, [0, 2, 3, 1])
        return DeferredView.of(self.reshape(pooled, result.shape))

    def _convolve(
        self, op: p.Convolution, result: Value, x: Value, weight: Value, *given: Value
    ) -> DeferredView:
        order = [0, *range(2, x.rank), 1]
        if is_depthwise(op, weight):
            filters = self.materialise(weight, [2, 3, 0, 1])
            shape = *weight.shape[2:], op.groups, weight.shape[0] // op.groups
            name, filters = "tosa.depthwise_conv2d", self.reshaped(filters, shape)
        else:
            name = "tosa.conv2d" if x.rank == 4 else "tosa.conv3d"
            filters = self.materialise(weight, order)
        bias = (
            self.shaped(given[0], weight.shape[:1]) if given else self._filled(0, result.dtype, 1)
        )
        operands = [self.materialise(x, order), filters, bias, *self._zero_points(result)]
        properties = self._window_properties(op) | {"dilation": integers(op.dilations)}
        shape = tuple(result.shape[axis] for axis in order)
        sums = self.generic(
            name, operands, result.dtype, shape, acc_type=result.dtype.compute, **properties
        )
        return DeferredView.of(sums, order)

    def _control(self, node: Node) -> list[MlirTensor]:
        """A region sees only its arguments, so a loop also carries what it does not change. Each
        symbol that their sizes do not give away is the length of one further argument."""
        operands, regions = self.operands(node), []
        needed = {s for x in node.op.regions() for size in sizes_within(x) for s in size.symbols}
        needed -= readings([size for x in operands for size in x.shape]).keys()
        zero = DeferredView.of(self._filled(0, DType.i8, 1))
        carriers = [
            self.broadcast(zero, (s + 1,)) for s in sorted(needed, key=str) if self.knows(s)
        ]
        for graph in node.op.regions():
            arguments = self.arguments([*graph.inputs, *carriers])
            with self.b.block(isolated=True) as block, self.isolated(arguments):
                results = self.run(graph, arguments[: len(graph.inputs)])
                if isinstance(node.op, While) and graph is node.op.body:
                    results += arguments[len(results) :]
                self.b.generic("tosa.yield", results, [])
            regions.append(printer.region(block, arguments))
        operands += carriers
        is_if = isinstance(node.op, If)
        name, like = ("tosa.cond_if", node.results) if is_if else ("tosa.while_loop", operands)
        held = self.b.generic(name, operands, self.types_of(like), regions)
        return self.tensors(held[: len(node.results)], node.results)


class _ShapeOpError(Exception):
    pass


class _WithoutShapeOps(Tosa):
    """A trial emitter, which stops at the first shape operator."""

    def _size_sources(self, graph: Graph, operands: Sequence[MlirTensor]) -> list[MlirTensor]:
        return _dynamic_inputs(graph, operands)

    def size_of(self, x: MlirTensor, axis: int) -> Ssa:
        raise _ShapeOpError
