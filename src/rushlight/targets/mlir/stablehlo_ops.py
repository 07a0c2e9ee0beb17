"""StableHLO's types and sizes, and its ops that make, move and map tensors.

Dynamic shapes are built from `stablehlo.get_dimension_size` with ops that shape refinement folds.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rushlight import ops
from rushlight.ir import Array, DType, Shape, Size, Value
from rushlight.targets.mlir.emitter import DeferredView, Emitter
from rushlight.targets.mlir.printer import Ssa, dense, integers, is_static, listed
from rushlight.targets.mlir.size_bounds import bound
from rushlight.targets.mlir.sizes import MlirTensor, SizeFunction

_ELEMENTWISE_OPS = {
    "sub": "stablehlo.subtract",
    "mul": "stablehlo.multiply",
    "div": "stablehlo.divide",
    "rem": "stablehlo.remainder",
    "min": "stablehlo.minimum",
    "max": "stablehlo.maximum",
    "neg": "stablehlo.negate",
    "round": "stablehlo.round_nearest_even",
    "exp": "stablehlo.exponential",
    "expm1": "stablehlo.exponential_minus_one",
    "log1p": "stablehlo.log_plus_one",
    "sin": "stablehlo.sine",
    "cos": "stablehlo.cosine",
    "pow": "stablehlo.power",
}
"""The other functions keep their names: stablehlo.add, stablehlo.abs, stablehlo.and, stablehlo.or,
stablehlo.xor, stablehlo.not, stablehlo.shift_left, stablehlo.floor, stablehlo.ceil, stablehlo.sqrt,
stablehlo.log, stablehlo.tanh, stablehlo.tan and stablehlo.atan2."""


class StableHloOps(Emitter):
    signless = False

    def type(self, dtype: DType, shape: Shape) -> str:
        if not self.options.bounded or is_static(shape):
            return super().type(dtype, shape)
        limits = listed("?" if isinstance(size, int) else bound(size) for size in shape)
        return f"{super().type(dtype, shape)[:-1]}, #stablehlo.bounds<{limits}>>"

    def _op(
        self, name: str, operands: Sequence[Ssa], like: MlirTensor | Value, /, **properties: object
    ) -> MlirTensor:
        return self.generic(name, operands, like.dtype, like.shape, **properties)

    # Sizes, as i64 tensors of rank 0

    def size_constant(self, number: int) -> Ssa:
        return self.constant(np.asarray(number, np.int64))

    def size_of(self, x: MlirTensor, axis: int) -> Ssa:
        size = self.generic("stablehlo.get_dimension_size", [x], DType.i32, (), dimension=axis)
        return self._convert(size, DType.i64)

    def size_function(self, function: SizeFunction, left: Ssa, right: Ssa) -> Ssa:
        return self._function(function, *(self.tensor(x, DType.i64, ()) for x in (left, right)))

    def as_size(self, x: MlirTensor) -> Ssa:
        return x

    def _size_value(self, size: Size) -> MlirTensor:
        return self.tensor(self.size(size), DType.i64, ())

    def _shape(self, shape: Sequence[Size]) -> MlirTensor:
        if is_static(shape):
            return self.constant(np.array(shape, np.int64))
        parts = [
            self._shape([size])
            if isinstance(size, int)
            else self.generic("stablehlo.reshape", [self.size(size)], DType.i64, [1])
            for size in shape
        ]
        return parts[0] if len(parts) == 1 else self._concatenate(parts, [len(parts)], 0)

    def _concatenate(self, parts: list[MlirTensor], shape: Sequence[Size], axis: int) -> MlirTensor:
        return self.generic("stablehlo.concatenate", parts, parts[0].dtype, shape, dimension=axis)

    def _sized(
        self, name: str, operands: Sequence[Ssa], dtype: DType, shape: Shape, **properties: object
    ) -> MlirTensor:
        """An op, or for a dynamic shape its twin that takes the shape: `stablehlo.dynamic_iota`,
        `stablehlo.dynamic_reshape` or `stablehlo.dynamic_broadcast_in_dim`."""
        if not is_static(shape):
            name, operands = name.replace(".", ".dynamic_"), [*operands, self._shape(shape)]
        return self.generic(name, operands, dtype, shape, **properties)

    # Making and moving tensors

    def constant(self, array: Array) -> MlirTensor:
        dtype = DType.of(array)
        value = f"{dense(array)} : {self.type(dtype, array.shape)}"
        return self.generic("stablehlo.constant", [], dtype, array.shape, value=value)

    def iota(self, count: Size) -> MlirTensor:
        return self._sized("stablehlo.iota", [], DType.i64, (count,), iota_dimension=0)

    def reshape(self, x: MlirTensor, shape: Shape) -> MlirTensor:
        return self._sized("stablehlo.reshape", [x], x.dtype, shape)

    def arranged(self, view: DeferredView, axes: Sequence[int | None]) -> MlirTensor:
        # More consumers take a dynamic broadcast than a dynamic reshape.
        x = view.tensor
        if len(axes) <= len(view.axes) or is_static(x.shape):
            return super().arranged(view, axes)
        shape = tuple(x.shape[view.axes.index(a)] if a in view.spanned else 1 for a in axes)
        return self.broadcast(view.renumbered({a: axes.index(a) for a in view.spanned}), shape)

    def transpose(self, x: MlirTensor, order: Sequence[int]) -> MlirTensor:
        shape = [x.shape[axis] for axis in order]
        return self.generic("stablehlo.transpose", [x], x.dtype, shape, permutation=integers(order))

    def _set_sizes(self, x: MlirTensor, shape: Shape) -> MlirTensor:
        for axis, size in enumerate(shape):
            if size != x.shape[axis]:
                length = (
                    self.constant(np.asarray(size, np.int32)) if isinstance(size, int) else None
                )
                operands = [x, length or self._convert(self._size_value(size), DType.i32)]
                sizes = ops.replaced(x.shape, axis, size)
                x = self.generic(
                    "stablehlo.set_dimension_size", operands, x.dtype, sizes, dimension=axis
                )
        return x

    def broadcast(self, view: DeferredView, shape: Shape) -> MlirTensor:
        if self.options.bounded and not is_static(shape):  # It carries a size to a composite.
            return self._set_sizes(self.broadcast(view, tuple(map(bound, shape))), shape)
        spare = [axis for axis in range(len(shape)) if axis not in view.axes]
        if len(view.axes) > len(shape):
            view = DeferredView.of(self.arranged(view, view.spanned), view.spanned)
        x, axes = view.tensor, [spare.pop() if axis is None else axis for axis in view.axes]
        properties = {"broadcast_dimensions": integers(axes)}
        if not is_static(shape):
            kept = [k for k, axis in enumerate(axes) if x.shape[k] == shape[axis]]
            grown = [k for k in range(len(axes)) if k not in kept]
            properties["known_expanding_dimensions"] = integers(grown)
            properties["known_nonexpanding_dimensions"] = integers(kept)
        return self._sized("stablehlo.broadcast_in_dim", [x], x.dtype, shape, **properties)

    # Elementwise ops

    def _convert(self, x: MlirTensor, dtype: DType) -> MlirTensor:
        return x if x.dtype is dtype else self.generic("stablehlo.convert", [x], dtype, x.shape)

    def _function(self, function: str, *operands: MlirTensor) -> MlirTensor:
        x, name = operands[0], _ELEMENTWISE_OPS.get(function, f"stablehlo.{function}")
        if function in ("eq", "ne", "lt", "le"):
            how = {"comparison_direction": f"#stablehlo<comparison_direction {function.upper()}>"}
            return self.generic("stablehlo.compare", operands, DType.bool, x.shape, **how)
        if function == "shift_right":
            signed = x.dtype.kind == "i"
            name = "stablehlo.shift_right_arithmetic" if signed else "stablehlo.shift_right_logical"
        return x if (function, x.dtype.kind) == ("abs", "u") else self._op(name, operands, x)
