"""The TOSA emitter. A static program is TOSA 1.0; a dynamic one uses the shape operators of 1.1.

Shape operators appear only where sizes must be spelt out: broadcasts fold into the implicit ones of
elementwise ops, and values stay in the layout that made them until an op needs another.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence

import numpy as np

from rushlight import ops
from rushlight.errors import UnsupportedError
from rushlight.ir import Array, DType, Graph, Node, Number, Shape, Size, Value, sizes
from rushlight.ir import primitives as p
from rushlight.ir.composites import ArgReduce
from rushlight.ir.control import If, While
from rushlight.ir.effects import CustomOp
from rushlight.ir.graph import sizes_within
from rushlight.ir.pointwise import Convert, Map, Pointwise, Select
from rushlight.ir.readings import readings
from rushlight.passes.expansions.doubling import LONGEST_AXIS
from rushlight.targets.mlir import printer, tosa_forms
from rushlight.targets.mlir.emitter import Axes, DeferredView, Emitter, conversion_steps, long_axes
from rushlight.targets.mlir.narrow_products import NarrowConvolution, NarrowMatmul
from rushlight.targets.mlir.options import MlirOptions
from rushlight.targets.mlir.printer import ModuleText, Ssa, dense, integers, is_static
from rushlight.targets.mlir.sizes import MlirTensor, SizeFunction
from rushlight.targets.mlir.tosa_integers import Clamp, LookUp, Rescale

_ELEMENTWISE_OPS = {
    "min": "tosa.minimum",
    "max": "tosa.maximum",
    "eq": "tosa.equal",
    "lt": "tosa.greater",
    "le": "tosa.greater_equal",
    "neg": "tosa.negate",
    "div": "tosa.intdiv",
    "shift_left": "tosa.logical_left_shift",
    "shift_right": "tosa.arithmetic_right_shift",
}
"""These keep their names: tosa.add, tosa.sub, tosa.mul, tosa.abs, tosa.floor, tosa.ceil, tosa.pow,
tosa.exp, tosa.log, tosa.tanh, tosa.erf, tosa.sin, tosa.cos, tosa.rsqrt, tosa.reciprocal and
tosa.select. Bools take tosa.logical_and, tosa.logical_or, tosa.logical_xor and tosa.logical_not,
and integers tosa.bitwise_and, tosa.bitwise_or, tosa.bitwise_xor and tosa.bitwise_not."""
_REDUCTIONS = {"add": "sum", "mul": "product", "and": "all", "or": "any"}
_SHAPE_OPS = {"div": "div_floor", "rem": "mod"}
_DIGIT = 256
_LONGEST_IOTA_CONSTANT = 4096


def _i32(number: int) -> str:
    return f"{number} : i32"


def _is_discontinuous(node: Node) -> bool:
    """Whether the last bit of an operand can change the node's result by much."""
    if isinstance(node.op, Convert):
        return not node.op.dtype.is_float
    return isinstance(node.op, Map) and node.op.function in ("floor", "ceil", "eq", "lt", "le")


class Tosa(Emitter):
    title, folds_scales = tosa_forms.TITLE, True

    def __init__(self, module: ModuleText, options: MlirOptions) -> None:
        super().__init__(module, options)
        self._i32_sources: dict[str, MlirTensor] = {}
        """For each i64 tensor that was widened from an i32 one, that i32 tensor."""
        self._sensitive: set[Value] = set()
        """The values that are rounded or compared, by themselves or after further steps."""

    def check_signature(self, graph: Graph, names: Sequence[str]) -> None:
        labelled = [*zip(names, graph.inputs, strict=False)]
        labelled += [("a weight", value) for value in graph.inputs[len(names) :]]
        labelled += [(f"result {k}", value) for k, value in enumerate(graph.outputs)]
        for label, value in labelled:
            if value.dtype in (DType.f64, DType.u64) or 0 in value.shape:
                lacks = "empty tensors" if 0 in value.shape else value.dtype
                raise UnsupportedError(f"TOSA has no {lacks}, and {label} is {value.type}")

    def legalise(self, graph: Graph) -> Graph:
        return tosa_forms.legalise(graph)

    def run(self, graph: Graph, operands: Sequence[MlirTensor]) -> list[MlirTensor]:
        for node in reversed(graph.nodes):
            is_step = isinstance(node.op, Pointwise | p.Movement)
            passes_on = is_step and node.results[0] in self._sensitive
            self._sensitive.update(node.operands if passes_on or _is_discontinuous(node) else ())
        results: list[MlirTensor] = []
        for x in super().run(graph, operands):
            # A serialised graph names each result by the op that makes it.
            while x.name in {other.name for other in (*operands, *results)}:
                x = self._op("tosa.identity", [x], x.shape)
            results.append(x)
        return results

    def _op(
        self, name: str, operands: Sequence[Ssa], shape: Sequence[Size], **properties: object
    ) -> MlirTensor:
        """An op whose result has the dtype of its first operand."""
        assert isinstance(operands[0], MlirTensor)
        return self.generic(name, operands, operands[0].dtype, shape, **properties)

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

    # Sizes, as shapes of rank 1

    def _shape(self, shape: Sequence[Size]) -> Ssa:
        type = f"!tosa.shape<{len(shape)}>"
        if is_static(shape):
            values = f"dense<{list(shape) or ''}> : tensor<{len(shape)}xindex>"
            return self.b.generic("tosa.const_shape", [], [type], values=values)[0]
        parts = [*map(self.size, shape)]
        if len(parts) == 1:
            return parts[0]
        return self.b.generic("tosa.concat_shape", parts, [type])[0]

    def size_constant(self, number: int) -> Ssa:
        return self._shape([number])

    def size_of(self, x: MlirTensor, axis: int) -> Ssa:
        return self.b.generic("tosa.dim", [x], ["!tosa.shape<1>"], axis=_i32(axis))[0]

    def size_function(self, function: SizeFunction, left: Ssa, right: Ssa) -> Ssa:
        """Emits tosa.add_shape, tosa.sub_shape, tosa.mul_shape, tosa.div_floor_shape,
        tosa.mod_shape, tosa.min_shape or tosa.max_shape."""
        name = f"tosa.{_SHAPE_OPS.get(function, function)}_shape"
        return self.b.generic(name, [left, right], [left.type])[0]

    def _size_value(self, size: Size) -> MlirTensor:
        """No op turns a shape into a tensor, so a row of ones is summed."""
        if isinstance(size, int):
            return self._filled(size, DType.i32, 1)
        if not sizes.known_le(0, size):
            above, below = (self._count(sizes.maximum(x, 0)) for x in (size, -size))
            return self._function("sub", above, below)
        return self._count(size)

    def _count(self, size: Size) -> MlirTensor:
        """A tensor cannot be empty, so this sums one extra element if the size may be zero."""
        extra = 0 if sizes.known_le(1, size) else 1
        ones = self.broadcast(DeferredView.of(self._filled(1, DType.i32, 1)), (size + extra,))
        total = self._op("tosa.reduce_sum", [ones], [1], axis=_i32(0))
        return self._function("sub", total, extra) if extra else total

    # Making and moving tensors

    def constant(self, array: Array) -> MlirTensor:
        dtype = DType.of(array)
        values = f"{dense(array)} : {self.type(dtype, array.shape)}"
        return self.generic("tosa.const", [], dtype, array.shape, values=values)

    def _filled(self, value: Number, dtype: DType, rank: int) -> MlirTensor:
        return self.constant(dtype.cast(np.full((1,) * rank, value)))

    def iota(self, count: Size) -> MlirTensor:
        """A long iota is the sum of its digits, each of which runs along an axis of its own."""
        most = int(min(sizes.bounds(count)[1], LONGEST_AXIS))
        if most <= _LONGEST_IOTA_CONSTANT:
            positions = self.constant(np.arange(most, dtype=np.int32))
        else:
            units = [unit for unit in (_DIGIT**k for k in (3, 2, 1, 0)) if unit < most]
            digits, ones = [], [1] * len(units)
            for axis, unit in enumerate(units):
                values = np.arange(0, min(unit * _DIGIT, most), unit, dtype=np.int32)
                used = sizes.minimum(sizes.ceil_divide(count, unit), len(values))
                along_axis = [-1 if k == axis else 1 for k in range(len(ones))]
                digit = self.constant(values.reshape(along_axis))
                digits.append(self._slice(digit, [0] * len(ones), ops.replaced(ones, axis, used)))
            grid = functools.reduce(functools.partial(self._function, "add"), digits)
            positions = self.reshape(grid, (sizes.product(grid.shape),))
        return self._cast(self._slice(positions, [0], (count,)), DType.i64)

    def reshape(self, x: MlirTensor, shape: Shape) -> MlirTensor:
        if narrow := self._i32_sources.get(x.name):
            return self._cast(self.reshape(narrow, shape), x.dtype)
        return self._op("tosa.reshape", [x, self._shape(shape)], shape)

    def transpose(self, x: MlirTensor, order: Sequence[int]) -> MlirTensor:
        if narrow := self._i32_sources.get(x.name):
            return self._cast(self.transpose(narrow, order), x.dtype)
        shape = [x.shape[k] for k in order]
        return self._op("tosa.transpose", [x], shape, perms=integers(order, "i32"))

    def broadcast(self, view: DeferredView, shape: Shape) -> MlirTensor:
        x = self.arranged(view, range(len(shape)))
        if narrow := self._i32_sources.get(x.name):
            return self._cast(self.broadcast(DeferredView.of(narrow), shape), x.dtype)
        times = [size if have == 1 else 1 for have, size in zip(x.shape, shape, strict=True)]
        return self._op("tosa.tile", [x, self._shape(times)], shape)

    def _slice(self, x: MlirTensor, starts: Sequence[Size], shape: Shape) -> MlirTensor:
        if shape == x.shape:
            return x
        return self._op("tosa.slice", [x, self._shape(starts), self._shape(shape)], shape)

    # Elementwise ops, on operands of one rank

    def _function(self, function: str, *given: MlirTensor | Number) -> MlirTensor:
        like = next(x for x in reversed(given) if isinstance(x, MlirTensor))
        dtype, rank = like.dtype, len(like.shape)
        operands = [x if isinstance(x, MlirTensor) else self._filled(x, dtype, rank) for x in given]
        columns = zip(*(x.shape for x in operands), strict=True)
        shape = [next((size for size in column if size != 1), 1) for column in columns]
        name = _ELEMENTWISE_OPS.get(function, f"tosa.{function}")
        match function:
            case "lt" | "le":
                operands.reverse()
            case "mul":
                operands.append(self._filled(0, DType.i8, 1))
            case "neg":
                operands += [self._filled(0, dtype, 1)] * 2
            case "and" | "or" | "xor" | "not":
                name = f"tosa.{'logical' if dtype is DType.bool else 'bitwise'}_{function}"
            case "div" if dtype.is_float:
                return self._function("mul", operands[0], self._function("reciprocal", operands[1]))
            case "sqrt":
                return self._function("reciprocal", self._function("rsqrt", like))
            case "shift_right":
                return self.generic(name, operands, dtype, shape, round="false")
        result = DType.bool if function in ("eq", "lt", "le") else dtype
        return self.generic(name, operands, result, shape)

    def _exact_root(self, x: MlirTensor) -> MlirTensor:
        rough = self._function("sqrt", x)
        error = self._function("sub", x, self._function("mul", rough, rough))
        return self._newton_step(rough, error, self._function("add", rough, rough))

    def _exact_quotient(self, a: MlirTensor, b: MlirTensor) -> MlirTensor:
        """A product with the reciprocal may fall just short of a whole quotient; this mends it."""
        rough = self._function("div", a, b)
        error = self._function("sub", a, self._function("mul", rough, b))
        return self._newton_step(rough, error, b)

    def _newton_step(self, rough: MlirTensor, error: MlirTensor, slope: MlirTensor) -> MlirTensor:
        refined = self._function("add", rough, self._function("div", error, slope))
        finite = self._function("lt", self._function("abs", refined), np.inf)
        return self._function("select", finite, refined, rough)

    def _shift(self, function: str, x: MlirTensor, count: MlirTensor) -> MlirTensor:
        last = 8 * x.dtype.bytes - 1
        kept = self._function("and", count, last)
        emptied = self._function(function, x, last) if function == "shift_right" else 0
        shifted = self._function(function, x, kept)
        return self._function("select", self._function("eq", kept, count), shifted, emptied)

    def _cast(self, x: MlirTensor, dtype: DType) -> MlirTensor:
        if x.dtype is dtype:
            return x
        if narrow := self._i32_sources.get(x.name):
            return self._cast(self.tensor(narrow, DType.i32, x.shape), dtype)
        if x.type == self.type(dtype, x.shape):
            return self.tensor(x, dtype, x.shape)
        result = self.generic("tosa.cast", [x], dtype, x.shape)
        if (x.dtype, dtype) == (DType.i32, DType.i64):
            self._i32_sources[result.name] = x
        return result

    def _convert(self, x: MlirTensor, target: DType) -> MlirTensor:
        source = x.dtype
        if source.is_float and target.is_float:
            return self._cast(x, target)
        if target is DType.bool and (source.is_float or source is DType.i64):
            return self._function("not", self._function("eq", x, 0))
        if source.is_float:  # A cast would round to the nearest.
            down, up = (self._function(name, x) for name in ("floor", "ceil"))
            truncated = self._function("select", self._function("lt", x, 0), up, down)
            return self._cast(truncated, target)
        if source.kind == "u" and (target.is_float or target.bytes > source.bytes):
            wide = DType.i64 if source is DType.u32 else DType.i32
            x = self._function("and", self._cast(x, wide), source.limits[1])
        elif DType.i64 in (source, target) or (source is DType.bool and target.is_float):
            x = self._cast(x, DType.i32)
        return self._cast(x, target)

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
                    reversed_ = self._op("tosa.reverse", [reversed_], x.shape, axis=_i32(axis))
                return [reversed_]
            case p.Pad(before, after):
                amounts = self._shape([n for pair in zip(before, after, strict=True) for n in pair])
                fill = self._filled(ops.uniform(node.operands[1]) or 0, x.dtype, 1)
                return [self._op("tosa.pad", [self.materialise(x), amounts, fill], result.shape)]
            case p.Concat(axis):
                return [self._op("tosa.concat", self.operands(node), result.shape, axis=_i32(axis))]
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
                found = self.generic("tosa.argmax", [scores], DType.i32, shape, axis=_i32(axis))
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
                total = self._op(name, [total], ops.replaced(total.shape, k, 1), axis=_i32(k))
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
        if tosa_forms.is_depthwise(op, weight):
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
