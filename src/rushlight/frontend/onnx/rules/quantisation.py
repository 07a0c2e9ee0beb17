"""Quantisation and dequantisation, by tensor, by axis and by block.

A dequantisation is plain arithmetic. The passes find it in front of a matmul or a convolution, and
multiply the levels instead, or decode the weight in registers.
"""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from rushlight import ops
from rushlight.frontend.onnx.registry import MICROSOFT, Context, axis_in, rule
from rushlight.frontend.onnx.rules.pointwise import converted
from rushlight.frontend.onnx.tensors import ELEMENT_TYPES, NARROW, InvalidError, dtype_of
from rushlight.ir import Array, DType, Value, sizes
from rushlight.ops.quantisation import (
    NIBBLES,
    nearest_levels,
    packed_nibbles,
    repeated,
    unpacked_nibbles,
)

_NIBBLE_LIMITS: dict[int, tuple[int, int]] = {TensorProto.INT4: (-8, 7), TensorProto.UINT4: (0, 15)}
_WIDE_ROW = 128


def parameter(x: Value, node: Context) -> Value:
    """A scale or a zero point, as a scalar if it is one throughout. Symmetric weights come with
    a tensor of zeros, which would cost a correction for each sum."""
    known = node.state.concrete(x)
    if known is not None and known.size and (known == known.flat[0]).all():
        return ops.constant(np.asarray(known.flat[0]))
    return ops.reshape(x, ()) if x.type.count == 1 else x


def recoded(x: Value, label: str, change: Callable[[Array], Array], node: Context) -> Value:
    """A weight in another form, which the program holds in its place."""
    state = node.state
    if (key := (label, x)) not in state.made:
        held = state.weights[x]
        array = np.ascontiguousarray(change(held.array))
        state.made.maps[-1][key] = state.weight(array, f"{held.names[0]}:{label}")
    found: Value = state.made[key]
    return found


def shifted(zero: Value | None, by: int, node: Context) -> Value:
    """Zero points as i8, for unsigned levels that have been lowered `by` so much."""
    if zero is None:
        return ops.as_value(-by, DType.i8)
    if zero in node.state.weights:
        return recoded(zero, f"less {by}", lambda x: (x - np.uint8(by)).view(np.int8), node)
    return ops.convert(ops.sub(zero, by), DType.i8)


def signed_weight(x: Value, zero: Value | None, node: Context) -> tuple[Value, Value | None]:
    """Levels and their zero points, as i8 if they are a weight: dot-product instructions take
    unsigned bytes on one side only."""
    if x.dtype is DType.u8 and x.rank > 1 and x in node.state.weights:
        return shifted(x, 128, node), shifted(zero, 128, node)
    return x, zero


def centred(x: Value, zero: Value | None, dtype: DType) -> Value:
    x = ops.convert(x, dtype)
    return x if zero is None else ops.sub(x, ops.convert(zero, dtype))


def lined_up(given: Value, x: Value, axis: int, block_size: int, node: Context) -> Value:
    """A scale or a zero point, in a shape that broadcasts to that of `x`."""
    if (given := parameter(given, node)).rank == 0:
        return given
    whole = x.shape[axis := axis_in(axis, x.rank)]
    if block_size < 0 or given.rank != (x.rank if block_size else 1):
        raise InvalidError(f"{given.type} suits no blocks of {block_size}")
    if not block_size:
        return ops.unsqueeze(ops.shape_cast(given, [whole]), *range(1, x.rank - axis))
    blocks = ops.replaced(x.shape, axis, sizes.ceil_divide(whole, block_size))
    return ops.slice_axis(repeated(ops.broadcast(given, blocks), axis, block_size), axis, 0, whole)


@rule("QuantizeLinear", takes_narrow=True)
@rule("QuantizeLinear", domain=MICROSOFT, takes_narrow=True)
def quantise(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    node: Context,
) -> Value:
    of_zero = zero and node.state.narrow.get(zero, ELEMENT_TYPES[zero.dtype])
    if output_dtype and of_zero not in (None, output_dtype):
        raise InvalidError("output_dtype is not the type of the zero point")
    element_type = output_dtype or of_zero or TensorProto.UINT8
    dtype = NARROW.get(element_type) or dtype_of(element_type)
    divides_in = dtype_of(precision) if precision else scale.dtype
    divides_in = divides_in if divides_in.is_float else DType.f64
    divisor = lined_up(ops.convert(scale, divides_in), x, axis, block_size, node)
    steps = ops.widen(ops.div(ops.convert(x, divides_in), divisor))
    offset = ops.as_value(lined_up(zero, x, axis, block_size, node) if zero else 0, steps.dtype)
    if dtype.is_float:  # Adding a zero would lose the sign of one.
        is_shifted = zero and ops.uniform(parameter(zero, node)) != 0
        return converted(ops.add(steps, offset) if is_shifted else steps, dtype, saturate)
    result = nearest_levels(steps, offset, dtype, _NIBBLE_LIMITS.get(element_type))
    if element_type in NARROW:
        node.state.narrow[result] = element_type
    return result


def nibble_words(x: Value, depth_axis: int, node: Context) -> Value:
    """A weight of int4 or uint4, as the 4-bit kernels read it: in words along an axis, which is
    moved last. The levels of uint4 become 8 less."""

    def packed(levels: Array) -> Array:
        rows = np.moveaxis(levels.view(np.int8) - 8 * (x.dtype is DType.u8), depth_axis, -1)
        spare = -rows.shape[-1] % NIBBLES
        return packed_nibbles(np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, spare)]))

    return recoded(x, f"nibbles along {depth_axis}", packed, node)


@rule("DequantizeLinear", takes_narrow=True)
@rule("DequantizeLinear", domain=MICROSOFT, takes_narrow=True)
def dequantise(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    node: Context,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    if x in node.state.narrow and x in node.state.weights and x.rank == 2 and x.type.count != 0:
        # A product sums along the blocks, or else across the axis that has the scales.
        axis = axis_in(axis, 2) if scale.type.count != 1 else 1
        depth = axis if block_size else 1 - axis
        zero = shifted(zero, 8, node) if x.dtype is DType.u8 else zero
        rows = ops.slice_axis(unpacked_nibbles(nibble_words(x, depth, node)), 1, 0, x.shape[depth])
        x = ops.swap_axes(rows, depth, 1)
    else:
        x, zero = signed_weight(x, zero, node)
    steps = centred(x, zero and lined_up(zero, x, axis, block_size, node), dtype.compute)
    factor = ops.convert(lined_up(scale, x, axis, block_size, node), steps.dtype)
    return ops.convert(ops.mul(steps, factor), dtype)


@rule("DynamicQuantizeLinear")
def quantise_by_range(x: Value) -> list[Value]:
    """Each row's range comes first, which threads share and a norm's kernel can take in."""
    is_wide = x.rank > 1 and sizes.hint(x.shape[-1]) >= _WIDE_ROW
    lows, highs = ops.reduce(x, "min", [-1] * is_wide), ops.reduce(x, "max", [-1] * is_wide)
    low = ops.minimum(ops.reduce(lows, "min", range(lows.rank)), 0)
    high = ops.maximum(ops.reduce(highs, "max", range(highs.rank)), 0)
    scale = ops.select(ops.eq(high, low), 1, ops.div(ops.sub(high, low), 255))
    zero = nearest_levels(ops.div(ops.neg(low), scale), 0, DType.u8)
    return [nearest_levels(ops.div(x, scale), ops.convert(zero, x.dtype), DType.u8), scale, zero]
