"""ONNX Runtime's matmul and lookup of weights that have a few bits each, and scales by block.

Each is written as a decoding, which the kernels do in registers. No float weight is stored.
"""

import numpy as np

from rushlight import ops
from rushlight.frontend.onnx.registry import MICROSOFT, Context, axis_in, rule
from rushlight.frontend.onnx.rules.contraction import product
from rushlight.frontend.onnx.rules.quantisation import (
    centred,
    lined_up,
    nibble_words,
    recoded,
    shifted,
)
from rushlight.frontend.onnx.tensors import InvalidError, RefusalError
from rushlight.ir import Array, DType, Size, Value
from rushlight.ops.quantisation import bit_fields, repeated, unpacked_nibbles
from rushlight.ops.windows import take


def _require_bits(bits: int) -> None:
    if bits not in (2, 4, 8):
        raise RefusalError(f"weights of {bits} bits")


def _signed_fields(x: Value, bits: int) -> Value:
    """Bytes of levels along the last axis, each less the middle one: the default zero point."""
    return ops.sub(bit_fields(x, bits), 1 << (bits - 1))


def _levels(weight: Value, rows: int, bits: int, node: Context) -> Value:
    """`_signed_fields` of each row, but from the storage that the kernels read fastest."""
    if bits == 4 and weight in node.state.weights:
        return unpacked_nibbles(
            recoded(
                weight,
                "words",
                lambda x: np.ascontiguousarray(x).reshape(rows, -1).view("<i4"),
                node,
            )
        )
    shape = rows, weight.type.count // rows
    if bits == 8 and weight in node.state.weights:
        return ops.reshape(shifted(weight, 128, node), shape)
    return _signed_fields(ops.reshape(weight, shape), bits)


def _by_block(x: Value, rows: int, blocks: int, node: Context) -> Value:
    """Older models have these flat, with no axis along which to prepack them."""
    if x.rank == 1 and x.type.count == rows * blocks and x in node.state.weights:
        return recoded(x, f"{rows} rows", lambda array: array.reshape(rows, blocks), node)
    return ops.reshape(x, (rows, blocks))


def _zero_points(zeros: Value, rows: int, blocks: int, bits: int, node: Context) -> Value:
    """`[rows, blocks]`, less the middle level. Those of a weight get a byte each."""
    middle = 1 << (bits - 1)
    if zeros.dtype.is_float:
        return ops.sub(ops.widen(_by_block(zeros, rows, blocks, node)), middle)
    packed = ops.reshape(zeros, (rows, -(-blocks * bits // 8)))
    if zeros not in node.state.weights:
        return ops.slice_axis(_signed_fields(packed, bits), 1, 0, blocks)

    def unpacked(x: Array) -> Array:
        fields = x.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & 2 * middle - 1
        return (fields.reshape(rows, -1)[:, :blocks] - np.uint8(middle)).view(np.int8)

    return recoded(zeros, f"{rows} by {blocks} of {bits} bits", unpacked, node)


@rule("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    x: Value,
    weight: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
    node: Context,
) -> Value:
    """`accuracy_level` is the least precision that `x` may be given. It keeps all its own."""
    _require_bits(bits)
    if groups or weight_prepacked:
        raise RefusalError("g_idx" if groups else "weight_prepacked")
    if min(k, n) < 1 or block_size < 16 or block_size & (block_size - 1):
        raise InvalidError("K or N is not positive, or block_size is no power of two from 16 up")
    blocks, wide = -(-k // block_size), ops.widen(ops.shape_cast(x, (*x.shape[:-1], k)))
    if weight.type.count == 0:  # It stands for a projection that is left out.
        result = ops.full((*x.shape[:-1], n), 0, wide.dtype)
    else:
        if (
            isinstance(count := weight.type.count, int)
            and count * 8 != n * blocks * block_size * bits
        ):
            raise InvalidError(f"its weight is not {n} rows of {blocks} blocks")
        offsets = zeros and repeated(_zero_points(zeros, n, blocks, bits, node), 1, block_size)
        steps = centred(_levels(weight, n, bits, node), offsets, wide.dtype)
        factors = repeated(ops.widen(_by_block(scales, n, blocks, node)), 1, block_size)
        padded = ops.pad(wide, [0], [blocks * block_size - k])
        result = product(padded, ops.swap_axes(ops.mul(steps, factors), 0, 1))
    return ops.convert(ops.add(result, ops.widen(bias)) if bias else result, x.dtype)


@rule("GatherBlockQuantized", domain=MICROSOFT, takes_narrow=True)
def gather_blocks(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    node: Context,
) -> Value:
    """Only the rows that are picked are decoded. An index that is out of range picks zeros."""
    axis, blocked = axis_in(gather_axis, table.rank), axis_in(quantize_axis, table.rank)
    if block_size < 0 or scales.rank != table.rank:
        raise InvalidError("its block_size is negative, or its scales have another rank")
    size, last, is_narrow = table.shape[axis], table.rank - 1, table in node.state.narrow
    index = ops.convert(indices, DType.i64)
    index = ops.select(ops.lt(index, 0), ops.add(index, size), index)

    def picked(x: Value, at: Value = index) -> Value:
        """With the indices as one axis, so that the other axes keep their places."""
        return take(x, axis, ops.flatten(at))

    zero: Value | None = zeros
    if table.dtype is DType.u8 and not is_narrow:
        _require_bits(bits)
        if bits < 8 and axis == last:
            raise InvalidError("it gathers along the axis that is packed")
        levels = _signed_fields(picked(table), bits)
        zero = zeros and ops.slice_axis(_signed_fields(zeros, bits), last, 0, scales.shape[last])
    elif is_narrow and table in node.state.weights and axis != last:
        levels = unpacked_nibbles(picked(nibble_words(table, last, node)))
        levels = ops.slice_axis(levels, last, 0, table.shape[last])
        zero = shifted(zeros, 8, node) if table.dtype is DType.u8 else zeros
    else:
        levels = picked(table)
    width: Size = block_size or (size if axis == blocked else levels.shape[blocked])

    def spread(x: Value) -> Value:
        if x.rank == 0:
            return x
        if axis == blocked:
            return picked(x, ops.div(index, width))
        if block_size:
            return lined_up(picked(x), levels, blocked, block_size, node)
        return picked(x)

    steps = centred(levels, zero and spread(zero), scales.dtype.compute)
    values = ops.mul(steps, ops.widen(spread(scales)))
    is_inside = ops.and_(ops.ge(index, 0), ops.lt(index, size))
    values = ops.select(
        ops.unsqueeze(ops.flatten(is_inside), *range(1, table.rank - axis)), values, 0
    )
    shape = ops.replaced(values.shape, axis, *indices.shape)
    return ops.reshape(ops.convert(values, scales.dtype), shape)
