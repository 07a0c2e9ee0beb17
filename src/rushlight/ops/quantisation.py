"""Quantised tensors: levels with a scale and a zero point, and levels that take four bits."""

from __future__ import annotations

import numpy as np

from rushlight import ops
from rushlight.ir import Array, DType, Number, Size, Value, apply
from rushlight.ir import primitives as p
from rushlight.ir.pointwise import Convert, Map
from rushlight.ops import Operand

NIBBLES = 8
"""How many 4-bit levels an i32 holds."""


def quantised(x: Value, scale: Operand, zero: Operand, dtype: DType) -> Value:
    """The nearest levels, which saturate. The scale and the zero point have the dtype of `x`."""
    return nearest_levels(ops.mul(x, ops.div(ops.as_value(1, x.dtype), scale)), zero, dtype)


def nearest_levels(
    steps: Value, zero: Operand, dtype: DType, limits: tuple[Number, Number] | None = None
) -> Value:
    """Rounds half to even, adds the zero point, and saturates: by default, at the dtype's ends."""
    (low, high), levels = limits or dtype.limits, ops.add(ops.pointwise("round", steps), zero)
    return ops.convert(ops.minimum(ops.maximum(levels, low), high), dtype)


def repeated(x: Value, axis: int, times: Size) -> Value:
    """Each element `times` times over, along an axis: a value for each group, for each member."""
    axis = ops.axis_of(axis, x.rank)
    spread = ops.broadcast(
        ops.unsqueeze(x, axis + 1), ops.replaced(x.shape, axis, x.shape[axis], times)
    )
    return ops.reshape(spread, ops.replaced(x.shape, axis, x.shape[axis] * times))


def packed_nibbles(levels: Array) -> Array:
    """Levels from -8 to 7, plus 8, in i32 words along the last axis. The first is the lowest."""
    nibbles = (levels + 8).astype(np.uint8)
    return np.ascontiguousarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4).view("<i4")


def unpacked_nibbles(words: Value) -> Value:
    """The reverse of `packed_nibbles`, as i32."""
    shifts = ops.convert(ops.mul(ops.iota([NIBBLES]), 4), DType.i32)
    lowest = ops.pointwise("shift_right", ops.unsqueeze(words, -1), shifts)
    levels = ops.sub(ops.and_(lowest, 15), 8)
    return ops.reshape(levels, ops.replaced(words.shape, -1, words.shape[-1] * NIBBLES))


def bit_fields(x: Value, bits: int, count: int = 0, run: int = 1) -> Value:
    """Takes `count` fields out of each integer, the lowest first, as i32. By default they fill a
    byte. Along the last axis, a `run` of integers gives its first fields, and then its next."""
    (*leading, length), count = x.shape, count or 8 // bits
    runs = ops.reshape(ops.convert(x, DType.i32), (*leading, length // run, 1, run))
    shifts = ops.convert(ops.mul(ops.iota([count, 1]), bits), DType.i32)
    fields = ops.and_(ops.pointwise("shift_right", runs, shifts), (1 << bits) - 1)
    return ops.reshape(fields, (*leading, length * count))


def as_signed(levels: Value) -> Value:
    """8-bit levels as i8. Unsigned ones become 128 less, and so must their zero points."""
    if levels.dtype is DType.i8:
        return levels
    if (known := ops.uniform(levels)) is not None:
        return ops.full(levels.shape, known - 128, DType.i8)
    op, first = levels.op, levels.operands[0] if levels.operands else levels
    if isinstance(op, Convert) and first.op == Map("add") and ops.uniform(first.operands[1]) == 128:
        widened = first.operands[0]
        if widened.op == Convert(DType.i32) and widened.operands[0].dtype is DType.i8:
            return widened.operands[0]
    pools = isinstance(op, p.ReduceWindow) and op.combiner == "max"
    moves = isinstance(op, p.Reshape | p.Transpose | p.Broadcast | p.Slice | p.Pad | p.Concat)
    if op and (pools or moves or op in (Map("min"), Map("max"))):  # They keep the levels' order.
        return apply(op, *map(as_signed, levels.operands))
    return ops.convert(ops.sub(ops.convert(levels, DType.i32), 128), DType.i8)


def as_unsigned(levels: Value) -> Value:
    """The reverse of `as_signed`, which knows to undo it."""
    return ops.convert(ops.add(ops.convert(levels, DType.i32), 128), DType.u8)
