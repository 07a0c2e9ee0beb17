"""TOSA's ops on tensors: sizes, constants, movement, elementwise functions and conversions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rushlight import ops
from rushlight.ir import Array, DType, Number, Shape, Size, sizes
from rushlight.passes.expansions.doubling import LONGEST_AXIS
from rushlight.targets.mlir.emitter import DeferredView, Emitter, long_axes
from rushlight.targets.mlir.options import MlirOptions
from rushlight.targets.mlir.printer import ModuleText, Ssa, dense, integers, is_static
from rushlight.targets.mlir.sizes import MlirTensor, SizeFunction
from rushlight.targets.mlir.tosa_level import MAX_RANK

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
_SHAPE_OPS = {"div": "div_floor", "rem": "mod"}
_DIGIT = 256
_LONGEST_SIZE = 2**30
_LONGEST_IOTA_CONSTANT = 4096


def i32(number: int) -> str:
    return f"{number} : i32"


class TosaTensors(Emitter):
    def __init__(self, module: ModuleText, options: MlirOptions) -> None:
        super().__init__(module, options)
        self._i32_sources: dict[str, MlirTensor] = {}
        """For each i64 tensor that was widened from an i32 one, that i32 tensor."""
        self._reshape_sources: dict[str, MlirTensor] = {}
        """For each result of a reshape, its operand."""
        self._sized_like: Sequence[MlirTensor] = ()
        """The tensors that dynamic sizes may be copied from, in place of shape operators."""

    def _op(
        self, name: str, operands: Sequence[Ssa], shape: Sequence[Size], **properties: object
    ) -> MlirTensor:
        """An op whose result has the dtype of its first operand."""
        assert isinstance(operands[0], MlirTensor)
        return self.generic(name, operands, operands[0].dtype, shape, **properties)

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
        return self.b.generic("tosa.dim", [x], ["!tosa.shape<1>"], axis=i32(axis))[0]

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
        if extent := self._extent(size):
            # With a constant true, IREE folds the operand away, and then fails to compile the sum.
            ones = self._cast(
                self._function("or", extent, self._function("not", extent)), DType.i32
            )
            axis = i32(ones.shape.index(size))
            total = self._op("tosa.reduce_sum", [ones], [1] * len(ones.shape), axis=axis)
            return self.reshaped(total, [1])
        extra = 0 if sizes.known_le(1, size) else 1
        ones = self.broadcast(DeferredView.of(self._filled(1, DType.i32, 1)), (size + extra,))
        total = self._op("tosa.reduce_sum", [ones], [1], axis=i32(0))
        return self._function("sub", total, extra) if extra else total

    def _extent(self, size: Size, rank: int | None = None) -> MlirTensor | None:
        """Some bools along an axis of this size, with every other axis of size 1. They are reduced
        from one of `_sized_like`, and so take no shape operator."""
        found = [x for x in self._sized_like if size in x.shape and rank in (None, len(x.shape))]
        if isinstance(size, int) and rank and self._sized_like:
            # IREE cannot tile a tensor that has two dynamic axes.
            true, times = self._filled(True, DType.bool, rank), (size, *[1] * (rank - 1))
            return self._op("tosa.tile", [true, self._shape(times)], times)
        if not found:
            return None
        smallest = min(found, key=lambda x: sizes.hint(sizes.product(x.shape)))
        bools, kept = self._convert(smallest, DType.bool), smallest.shape.index(size)
        for axis in long_axes(bools.shape):
            if axis != kept:
                shape = ops.replaced(bools.shape, axis, 1)
                bools = self._op("tosa.reduce_any", [bools], shape, axis=i32(axis))
        return bools

    # Making and moving tensors

    def constant(self, array: Array) -> MlirTensor:
        if array.ndim > MAX_RANK:  # Whatever reads it reshapes it, and the two reshapes fold.
            return self.reshape(self.constant(array.reshape(-1)), array.shape)
        dtype = DType.of(array)
        values = f"{dense(array)} : {self.type(dtype, array.shape)}"
        return self.generic("tosa.const", [], dtype, array.shape, values=values)

    def _filled(self, value: Number, dtype: DType, rank: int) -> MlirTensor:
        return self.constant(dtype.cast(np.full((1,) * rank, value)))

    def iota(self, count: Size) -> MlirTensor:
        """A long iota is the sum of its digits, each of which runs along an axis of its own."""
        # A digit that no count reaches would be worked out by a divisor that overflows.
        bounded = {
            s: sizes.Symbol(s.name, s.low, min(s.high, _LONGEST_SIZE)) for s in sizes.symbols(count)
        }
        most = int(min(sizes.bounds(sizes.substitute(count, bounded))[1], LONGEST_AXIS))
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
        if source := self._reshape_sources.get(x.name):
            return self.reshaped(replace(source, dtype=x.dtype), shape)
        result = self._op("tosa.reshape", [x, self._shape(shape)], shape)
        self._reshape_sources[result.name] = x
        return result

    def transpose(self, x: MlirTensor, order: Sequence[int]) -> MlirTensor:
        if narrow := self._i32_sources.get(x.name):
            return self._cast(self.transpose(narrow, order), x.dtype)
        shape = [x.shape[k] for k in order]
        return self._op("tosa.transpose", [x], shape, perms=integers(order, "i32"))

    def broadcast(self, view: DeferredView, shape: Shape) -> MlirTensor:
        x = self.arranged(view, range(len(shape)))
        if narrow := self._i32_sources.get(x.name):
            return self._cast(self.broadcast(DeferredView.of(narrow), shape), x.dtype)
        for axis, size in enumerate(shape):
            if x.shape[axis] != size and (extent := self._extent(size, len(shape))):
                along = DeferredView.of(extent).renumbered({extent.shape.index(size): axis})
                x = self._function("select", self.arranged(along, range(len(shape))), x, x)
        times = [size if have == 1 else 1 for have, size in zip(x.shape, shape, strict=True)]
        return x if set(times) <= {1} else self._op("tosa.tile", [x, self._shape(times)], shape)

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
