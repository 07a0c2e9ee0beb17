"""`DequantizePacked`: the block formats of GGUF files, decoded by shifts, masks and lookups."""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, rule
from rushlight.frontend.onnx.tensors import InvalidError, RefusalError, dtype_of
from rushlight.ir import DType, Value
from rushlight.ops import Operand, add, and_, mul, or_, sub
from rushlight.ops.quantisation import bit_fields, repeated
from rushlight.ops.windows import take

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = tuple(sign * n for sign in (1, -1) for n in (0, 1, 2, 3, 4, 6, 8, 12))
_WITH_PARITY = tuple(n | n.bit_count() % 2 << 7 for n in range(128))
"""Seven signs, and an eighth that makes the negative ones even in number."""


def _up(x: Value, bits: Operand) -> Value:
    return ops.pointwise("shift_left", x, bits)


def _field(x: Value, lowest: int, bits: int) -> Value:
    return and_(ops.pointwise("shift_right", x, lowest), (1 << bits) - 1)


def _float(x: Value) -> Value:
    return ops.convert(x, DType.f32)


def _half(bits: Value) -> Value:
    return ops.widen(ops.bitcast(ops.convert(bits, DType.i16), DType.f16))


def _spread(x: Value, like: Value) -> Value:
    """A value for each sub-block, for each of its elements."""
    return x if x.shape[1] == 1 else repeated(x, 1, like.shape[1] // x.shape[1])


def _scaled(x: Value, scales: Value) -> Value:
    return mul(_float(x), _spread(scales, x))


def _looked_up(table: Sequence[int], index: Value) -> Value:
    return take(ops.constant(np.array(table, np.int32)), 0, index)


@dataclass(frozen=True)
class _Blocks:
    """Reads the fields of `[blocks, bytes]`. Every result has a row for each block."""

    data: Value
    node: Context

    def bytes(self, start: int, count: int, step: int = 1) -> Value:
        return ops.convert(ops.slice_axis(self.data, 1, start, count, step), DType.i32)

    def signed(self, start: int, count: int) -> Value:
        return ops.bitcast(ops.slice_axis(self.data, 1, start, count), DType.i8)

    def words(self, start: int, count: int, size: int, step: int = 0) -> Value:
        parts = (_up(self.bytes(start + k, count, step or size), 8 * k) for k in range(size))
        return reduce(or_, parts)

    def half(self, start: int) -> Value:
        return _half(self.words(start, 1, 2))

    def fields(self, start: int, count: int, bits: int, run: int = 1) -> Value:
        return bit_fields(self.bytes(start, count), bits, run=run)

    def points(self, grid: str, index: Value) -> Value:
        """Rows of one of the format's codebooks, which the `onnx` package holds."""
        try:
            table = importlib.import_module("onnx.reference.ops.op_dequantize_packed")._grid(grid)
        except (ImportError, AttributeError):
            raise RefusalError("a codebook that this version of onnx does not give") from None
        made = self.node.state.made
        if ("codebook", grid) not in made:
            made.maps[-1]["codebook", grid] = self.node.state.weight(table, grid)
        return ops.reshape(take(made["codebook", grid], 0, index), (index.shape[0], 256))


def _plain(b: _Blocks, bits: int, has_least: bool) -> Value:
    """32 levels of four bits, or of five, whose highest bits come first."""
    start = 4 if has_least else 2
    levels = b.fields(start + 4 * (bits == 5), 16, 4, 16)
    levels = or_(levels, _up(b.fields(start, 4, 1), 4)) if bits == 5 else levels
    if has_least:
        return add(_scaled(levels, b.half(0)), b.half(2))
    return _scaled(sub(levels, 1 << (bits - 1)), b.half(0))


def _less_minima(levels: Value, scales: Value, minima: Value, b: _Blocks, start: int) -> Value:
    least = _spread(_scaled(minima, b.half(start + 2)), levels)
    return sub(_scaled(levels, _scaled(scales, b.half(start))), least)


def _q2_k(b: _Blocks) -> Value:
    both = b.bytes(0, 16)
    return _less_minima(b.fields(16, 64, 2, 32), _field(both, 0, 4), _field(both, 4, 4), b, 80)


def _q3_k(b: _Blocks) -> Value:
    scales = sub(or_(b.fields(96, 8, 4, 8), _up(b.fields(104, 4, 2, 4), 4)), 32)
    levels = sub(or_(b.fields(32, 64, 2, 32), _up(b.fields(0, 32, 1, 32), 2)), 4)
    return _scaled(levels, _scaled(scales, b.half(108)))


def _q4_k(b: _Blocks, has_fifth_bit: bool) -> Value:
    def six_bits(start: int, nibble: int) -> Value:
        """The last four have their highest bits above the first four."""
        first = b.bytes(start, 4)
        last = or_(_field(b.bytes(12, 4), 4 * nibble, 4), _up(_field(first, 6, 2), 4))
        return ops.concat([_field(first, 0, 6), last], 1)

    levels = b.fields(48 if has_fifth_bit else 16, 128, 4, 32)
    levels = or_(levels, _up(b.fields(16, 32, 1, 32), 4)) if has_fifth_bit else levels
    return _less_minima(levels, six_bits(4, 0), six_bits(8, 1), b, 0)


def _q6_k(b: _Blocks) -> Value:
    levels = sub(or_(b.fields(0, 128, 4, 64), _up(b.fields(128, 64, 2, 32), 4)), 32)
    return _scaled(levels, _scaled(b.signed(192, 16), b.half(208)))


def _with_signs(b: _Blocks, grid: str, index: Value, signs: Value, scales: Value) -> Value:
    sizes = _scaled(b.points(grid, index), _scaled(scales, b.half(0)))
    return ops.select(ops.eq(bit_fields(signs, 1), 0), sizes, ops.neg(sizes))


def _odd(x: Value, unit: float = 1) -> Value:
    """The odd multiples of a unit, by their positions."""
    return mul(_float(add(mul(x, 2), 1)), unit)


def _xxs(b: _Blocks, grid: str, index: Value, words: Value, unit: float) -> Value:
    """Each word has four sets of signs, and then a scale."""
    signs = _looked_up(_WITH_PARITY, bit_fields(words, 7, 4))
    return _with_signs(b, grid, index, signs, _odd(_field(words, 28, 4), unit))


def _iq2_xxs(b: _Blocks) -> Value:
    index = bit_fields(b.words(2, 8, 4, step=8), 8, 4)
    return _xxs(b, "iq2xxs_grid", index, b.words(6, 8, 4, step=8), 1 / 8)


def _iq2_xs(b: _Blocks) -> Value:
    words, scales = b.words(2, 32, 2), _odd(b.fields(66, 8, 4), 1 / 8)
    signs = _looked_up(_WITH_PARITY, _field(words, 9, 7))
    return _with_signs(b, "iq2xs_grid", _field(words, 0, 9), signs, scales)


def _iq2_s(b: _Blocks) -> Value:
    index = or_(b.bytes(2, 32), _up(b.fields(66, 8, 2), 8))
    return _with_signs(b, "iq2s_grid", index, b.bytes(34, 32), _odd(b.fields(74, 8, 4), 1 / 8))


def _iq3_s(b: _Blocks) -> Value:
    index = or_(b.bytes(2, 64), _up(b.fields(66, 8, 1), 8))
    return _with_signs(b, "iq3s_grid", index, b.bytes(74, 32), _odd(b.fields(106, 4, 4)))


def _iq1(b: _Blocks, index: Value, is_lowered: Value, scales: Value) -> Value:
    points = b.points("iq1s_grid", index)
    return _scaled(add(points, _spread(sub(1 / 8, mul(_float(is_lowered), 1 / 4)), points)), scales)


def _iq1_s(b: _Blocks) -> Value:
    words = b.words(34, 8, 2)
    index = or_(b.bytes(2, 32), _up(bit_fields(words, 3, 4), 8))
    return _iq1(b, index, _field(words, 15, 1), _scaled(_odd(_field(words, 12, 3)), b.half(0)))


def _iq1_m(b: _Blocks) -> Value:
    """The block's own scale lies in the highest nibbles of its sub-blocks' four words."""
    words, high = b.words(48, 4, 2), b.fields(32, 16, 4)
    whole = _half(reduce(or_, (_up(_field(b.bytes(49 + 2 * k, 1), 4, 4), 4 * k) for k in range(4))))
    index = or_(b.bytes(0, 32), _up(_field(high, 0, 3), 8))
    return _iq1(b, index, _field(high, 3, 1), _scaled(_odd(bit_fields(words, 3, 4)), whole))


def _iq4_xs(b: _Blocks) -> Value:
    scales = sub(or_(b.fields(4, 4, 4), _up(b.fields(2, 2, 2), 4)), 32)
    return _scaled(_looked_up(_NONLINEAR, b.fields(8, 128, 4, 16)), _scaled(scales, b.half(0)))


def _tq1_0(b: _Blocks) -> Value:
    """A byte is a fraction of 256, whose digits in base three are levels."""
    runs = (0, 32, 5), (32, 16, 5), (48, 4, 4)
    fractions = [mul(b.bytes(start, n), 3**k) for start, n, digits in runs for k in range(digits)]
    digits = _field(mul(and_(ops.concat(fractions, 1), 255), 3), 8, 2)
    return _scaled(sub(digits, 1), b.half(52))


def _mxfp4(b: _Blocks) -> Value:
    """The scale is half a power of two, and subnormal for the least two exponents."""
    exponent = b.bytes(0, 1)
    subnormal = mul(add(exponent, 1), 1 << 21)
    bits = ops.select(ops.lt(exponent, 2), subnormal, _up(sub(exponent, 1), 23))
    return _scaled(_looked_up(_TWICE_FLOAT4, b.fields(1, 16, 4, 16)), ops.bitcast(bits, DType.f32))


def _nvfp4(b: _Blocks) -> Value:
    """A scale is half of a float8 with no sign, in which the NaN's bits stand for zero."""
    code = b.bytes(0, 4)
    normal = ops.bitcast(add(_up(_field(code, 0, 7), 20), 119 << 23), DType.f32)
    subnormal = mul(_float(_field(code, 0, 3)), 2.0**-10)
    scales = ops.select(ops.eq(_field(code, 3, 4), 0), subnormal, normal)
    levels = _looked_up(_TWICE_FLOAT4, b.fields(4, 32, 4, 8))
    return _scaled(levels, ops.select(ops.eq(code, 127), 0, scales))


_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "q1_0": (128, 18, lambda b: _scaled(sub(mul(b.fields(2, 16, 1), 2), 1), b.half(0))),
    "q2_0": (64, 18, lambda b: _scaled(sub(b.fields(2, 16, 2), 1), b.half(0))),
    "q4_0": (32, 18, partial(_plain, bits=4, has_least=False)),
    "q4_1": (32, 20, partial(_plain, bits=4, has_least=True)),
    "q5_0": (32, 22, partial(_plain, bits=5, has_least=False)),
    "q5_1": (32, 24, partial(_plain, bits=5, has_least=True)),
    "q8_0": (32, 34, lambda b: _scaled(b.signed(2, 32), b.half(0))),
    "q8_1": (32, 36, lambda b: _scaled(b.signed(4, 32), b.half(0))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, partial(_q4_k, has_fifth_bit=False)),
    "q5_k": (256, 176, partial(_q4_k, has_fifth_bit=True)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (
        256,
        292,
        lambda b: _scaled(b.signed(4, 256), ops.bitcast(b.words(0, 1, 4), DType.f32)),
    ),
    "iq1_s": (256, 50, _iq1_s),
    "iq1_m": (256, 56, _iq1_m),
    "iq2_xxs": (256, 66, _iq2_xxs),
    "iq2_xs": (256, 74, _iq2_xs),
    "iq2_s": (256, 82, _iq2_s),
    "iq3_xxs": (
        256,
        98,
        lambda b: _xxs(b, "iq3xxs_grid", b.bytes(2, 64), b.words(66, 8, 4), 1 / 4),
    ),
    "iq3_s": (256, 110, _iq3_s),
    "iq4_nl": (
        32,
        18,
        lambda b: _scaled(_looked_up(_NONLINEAR, b.fields(2, 16, 4, 16)), b.half(0)),
    ),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: _scaled(sub(b.fields(0, 64, 2, 32), 1), b.half(64))),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}
"""The elements and the bytes of each format's blocks, and their decoding."""


@rule("DequantizePacked")
def dequantise_packed(
    x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1, node: Context
) -> Value:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in _FORMATS:
        raise InvalidError(f"there is no format {format!r}")
    (elements, size, decode), dtype = _FORMATS[name], dtype_of(output_dtype)
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise InvalidError(f"the rows of {shape} are not whole blocks of {elements}")
    if x.dtype is not DType.u8 or dtype.bytes < 2 or not dtype.is_float:
        raise InvalidError(f"it does not decode {x.dtype} to {dtype}")
    count = math.prod(shape) // elements
    data = ops.reshape(ops.shape_cast(x, [count * size]), (count, size))
    return ops.convert(ops.reshape(decode(_Blocks(data, node)), shape), dtype)
