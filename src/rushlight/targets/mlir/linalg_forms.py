"""Other ways to write some primitives in linalg, where a consumer gets the plain one wrong or
rounds it badly."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rushlight import ops
from rushlight.ir import DType, Node, Size, Value, apply, sizes
from rushlight.ir import primitives as p
from rushlight.ir.pointwise import Map
from rushlight.ops import absolute, add, div, mul, select, sub
from rushlight.ops.elementary import is_odd
from rushlight.passes.expansions.arithmetic import ConvertInRange, PositivePower

_LONGEST_ROW, _MOST_TERMS, _BLOCK = 4096, 1024, 256
"""How many terms are added in order: along one axis, along several, and in a block of a sum."""


@dataclass(frozen=True)
class Reduced(Map):
    """A function whose operand has had its range reduced."""


@dataclass(frozen=True)
class _SumOfBlocks(p.Reduce):
    """The last step of a sum in blocks, which is not split again."""


def other_form(node: Node) -> Value | None:
    match node.op, node.operands:
        case p.ReduceWindow(combiner="add") as op, [x] if _is_unpadded_splat(op, x):
            (result,) = node.results  # IREE 3.14 would count one term alone.
            return mul(
                ops.full(result.shape, ops.uniform(x) or 0, x.dtype), sizes.product(op.window)
            )
        case p.ReduceWindow(window=window) as op, [x]:
            return _without_unread(op, window, x)
        case p.Convolution() as op, [x, weight]:
            return _without_unread(op, weight.shape[2:], x, weight)
        case _SumOfBlocks(), _:
            return None
        case p.Reduce("add", axes), [x] if x.dtype.is_float:
            return _sum_in_blocks(x, axes)
        case op, [x] if op == Map("tan") and x.dtype is DType.f32:
            return _tan(x)
        case PositivePower(), [base, exponent] if base.dtype is DType.f32:
            return _power(base, exponent)
    return None


def _is_unpadded_splat(op: p.Windowed, x: Value) -> bool:
    return ops.uniform(x) is not None and set(op.before + op.after) == {0}


def _without_unread(
    op: p.Windowed, window: tuple[Size, ...], x: Value, *rest: Value
) -> Value | None:
    """Where a window takes only one place along an axis, IREE 3.14 stretches it over all of that.
    So what lies beyond the window is cut off."""
    first, after, image = x.rank - len(window), [*op.after], x
    for k, count in enumerate(op.positions(x.shape[first:], window)):
        size, reach = x.shape[first + k], (window[k] - 1) * op.dilations[k] + 1 - op.before[k]
        if count == 1 and size + after[k] != reach and sizes.known_le(0, reach):
            kept = sizes.minimum(size, reach)
            image, after[k] = ops.slice_axis(image, first + k, 0, kept), reach - kept
    if image is x and tuple(after) == op.after:
        return None
    return apply(replace(op, after=tuple(after)), image, *rest)


def _sum_in_blocks(x: Value, axes: tuple[int, ...]) -> Value | None:
    """A consumer may add in order, and the error of that grows with the number of terms."""
    long, shape = [axis for axis in axes if x.shape[axis] != 1], p.without(x.shape, axes)
    terms = sizes.product(x.shape[axis] for axis in long)
    if sizes.product(shape) == 1 and not sizes.known_le(terms, _MOST_TERMS):
        x, long, axes = ops.flatten(x), [0], (0,)  # A loss has as many terms as the batch gives it.
    elif sizes.hint(terms) <= (_MOST_TERMS if len(long) > 1 else _LONGEST_ROW):
        return None
    axis = long[-1]
    if len(long) > 1:
        return ops.reduce(ops.reduce(x, "add", [axis], keep=True), "add", axes)
    blocks, none = sizes.ceil_divide(terms, _BLOCK), [0] * x.rank
    x = ops.pad(x, none, ops.replaced(none, axis, blocks * _BLOCK - terms))
    x = ops.reduce(ops.reshape(x, ops.replaced(x.shape, axis, blocks, _BLOCK)), "add", [axis + 1])
    total = p.Reduce if sizes.hint(blocks) > _MOST_TERMS else _SumOfBlocks
    return ops.reshape(apply(total("add", axes), x), shape)


def _leading_bits(x: Value) -> Value:
    """The first 12 bits of an f32. Its product with another such number is exact."""
    return ops.bitcast(ops.and_(ops.bitcast(x, DType.i32), -(1 << 12)), DType.f32)


def _tan(x: Value) -> Value:
    """MLIR's approximation subtracts multiples of a rounded π/2, which loses most digits near a
    pole. Here they are subtracted in pieces whose products are exact (Cody and Waite)."""
    turns = ops.pointwise("round", mul(x, 2 / math.pi))
    turns = select(ops.lt(absolute(turns), 1 << 12), turns, 0)
    rest, left = x, math.pi / 2
    for bits in (11, 23, 35):
        piece = round(left * 2**bits) / 2**bits
        rest, left = sub(rest, mul(turns, piece)), left - piece
    rest = select(ops.eq(turns, 0), x, sub(rest, mul(turns, left + math.cos(math.pi / 2))))
    is_negative = ops.lt(rest, 0)
    ratio = apply(Reduced("tan"), select(is_negative, ops.neg(rest), rest))
    ratio = select(is_negative, ops.neg(ratio), ratio)
    return select(is_odd(turns), div(-1, ratio), ratio)


def _power(base: Value, exponent: Value) -> Value:
    """The error of `exp(exponent * log(base))` grows with the logarithm. So the base is brought
    near one by a power of two, whose own power is worked out with no rounding of the product."""
    bits, root_half = ops.bitcast(base, DType.i32), int(np.float32(0.5**0.5).view(np.int32))
    twos = ops.pointwise("shift_right", sub(bits, root_half), 23)
    is_modest = ops.lt(absolute(mul(ops.convert(twos, DType.f32), exponent)), 250)
    twos = select(ops.and_(is_modest, ops.ge(bits, 1 << 23)), twos, 0)
    near_one = ops.bitcast(sub(bits, mul(twos, 1 << 23)), DType.f32)
    scale, high = ops.convert(twos, DType.f32), _leading_bits(exponent)
    whole = ops.pointwise("round", mul(scale, exponent))
    fraction = add(sub(mul(scale, high), whole), mul(scale, sub(exponent, high)))
    result = mul(apply(Reduced("pow"), near_one, exponent), ops.exp(mul(fraction, math.log(2))))
    half = ops.floor(mul(whole, 0.5))
    for part in (half, sub(whole, half)):  # Each of these two factors is a normal number.
        biased = apply(ConvertInRange(DType.i32), add(part, 127))
        result = mul(result, ops.bitcast(mul(biased, 1 << 23), DType.f32))
    return result
