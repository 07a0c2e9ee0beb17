"""Views, padding, and the other ops that only rearrange elements."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from rushlight import ops
from rushlight.frontend.torch.rules.registry import Definer, aten, rule
from rushlight.ir import DType, Size, Symbol, TensorType, Value, sizes
from rushlight.ir.shapes import from_front, slice_bound
from rushlight.ops import Operand
from rushlight.ops.indexing import triangle
from rushlight.ops.windows import (
    Fold,
    edge_positions,
    pad_from_edges,
    pad_or_crop,
    reflected,
    replicated,
    take,
    unfold,
    untake,
    window_taps,
)

_UNSIGNED = {1: DType.u8, 2: DType.u16, 4: DType.u32, 8: DType.u64}


@rule(aten.view.default, aten._unsafe_view, aten._reshape_alias, linear=True)
@rule(aten.squeeze, aten.unsqueeze, linear=True)
def reshape(x: Value, *_: Any, out: TensorType) -> Value:
    return ops.reshape(x, out.shape)


@rule(aten.view.dtype)
def view_as_dtype(x: Value, _dtype: Any, *, out: TensorType) -> Value:
    if x.dtype.bytes != out.dtype.bytes:
        x = _regrouped(_same_bits(x, _UNSIGNED[x.dtype.bytes]), _UNSIGNED[out.dtype.bytes], out)
    return _same_bits(x, out.dtype)


def _same_bits(x: Value, dtype: DType) -> Value:
    return ops.convert(x, dtype) if DType.bool in (x.dtype, dtype) else ops.bitcast(x, dtype)


def _regrouped(bits: Value, dtype: DType, out: TensorType) -> Value:
    """The same bytes as wider or narrower integers, with the least significant first."""
    narrow, wide = sorted((bits.dtype, dtype), key=lambda each: each.bytes)
    count = wide.bytes // narrow.bytes
    shifts = ops.convert(ops.mul(ops.iota([count]), 8 * narrow.bytes), wide)
    if dtype is narrow:
        parts = ops.pointwise("shift_right", ops.unsqueeze(bits, -1), shifts)
        return ops.reshape(ops.convert(parts, dtype), out.shape)
    parts = ops.convert(ops.reshape(bits, (*out.shape, count)), wide)
    return ops.reduce(ops.pointwise("shift_left", parts, shifts), "add", [-1])


rule(aten.expand, linear=True)(lambda x, *_, out: ops.broadcast(x, out.shape))
rule(aten.permute, linear=True)(ops.transpose)
rule(aten.transpose.int, linear=True)(ops.swap_axes)
rule(aten.flip, linear=True)(ops.reverse)
rule(aten.t, linear=True)(lambda x: ops.swap_axes(x, 0, -1))


@rule(aten.slice.Tensor, linear=True)
def slice_(x: Value, dim: int, *bounds: Any, out: TensorType, define: Definer) -> Value:
    (start, end, step), size, count = bounds, x.shape[dim], out.shape[dim]
    first, last = slice_bound(start, size, 0), slice_bound(end, size, size)
    known = {symbol for n in (size, first, last) for symbol in sizes.symbols(n)}
    if isinstance(count, Symbol) and count not in known:
        # For bounds that depend on data, PyTorch makes a new unbacked size.
        length = sizes.ceil_divide(sizes.maximum(last - first, 0), step)
        define(count, ops.as_value(length, DType.i64))
    return ops.slice_axis(x, dim, first, count, step)


@rule(aten.slice_scatter, linear=True)
def slice_scatter(
    x: Value, new: Value, dim: int, start: Size | None, end: Size | None, step: Size
) -> Value:
    size = x.shape[dim]
    start, end = slice_bound(start, size, 0), slice_bound(end, size, size)
    count = sizes.ceil_divide(sizes.maximum(end - start, 0), step)
    # Tracing does not check the size of `new`. A shape cast there and back checks it.
    new = ops.shape_cast(ops.shape_cast(new, ops.replaced(x.shape, dim, count)), new.shape)
    return ops.update_axis(x, ops.convert(new, x.dtype), dim, start, step)


@rule(aten.select.int, linear=True)
def select(x: Value, dim: int, index: Size, *, out: TensorType) -> Value:
    return ops.reshape(ops.slice_axis(x, dim, from_front(index, x.shape[dim]), 1), out.shape)


@rule(aten.select_scatter, linear=True)
def select_scatter(x: Value, new: Value, dim: int, index: Size) -> Value:
    new = ops.unsqueeze(ops.convert(new, x.dtype), dim)
    return ops.update_axis(x, new, dim, from_front(index, x.shape[dim]))


@rule(aten.slice_backward, linear=True)
def slice_backward(grad: Value, _shape: Any, *where: Any, out: TensorType) -> Value:
    return slice_scatter(ops.full(out.shape, 0, out.dtype), grad, *where)


@rule(aten.select_backward, linear=True)
def select_backward(grad: Value, _shape: Any, dim: int, index: Size, *, out: TensorType) -> Value:
    return select_scatter(ops.full(out.shape, 0, out.dtype), grad, dim, index)


@rule(aten.cat.default, linear=True)
def cat(pieces: Sequence[Value], dim: int, *, out: TensorType) -> Value:
    # An empty tensor of rank 1 may stand among pieces of any rank.
    return ops.concat([ops.convert(x, out.dtype) for x in pieces if x.rank == out.rank], dim)


@rule(aten.stack, linear=True)
def stack(pieces: Sequence[Value], dim: int, *, out: TensorType) -> Value:
    return cat([ops.unsqueeze(x, dim) for x in pieces], dim, out=out)


@rule(aten.repeat, linear=True)
def repeat(x: Value, counts: Sequence[Size], *, out: TensorType) -> Value:
    shape = (*[1] * (out.rank - x.rank), *x.shape)
    spaced = ops.reshape(x, [n for size in shape for n in (1, size)])
    copies = ops.broadcast(spaced, [n for pair in zip(counts, shape, strict=True) for n in pair])
    return ops.reshape(copies, out.shape)


@rule(aten.roll, linear=True)
def roll(x: Value, shifts: Sequence[Size], dims: Sequence[int]) -> Value:
    if not dims:
        return ops.reshape(roll(ops.flatten(x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        cut = -shift % sizes.maximum(size, 1)
        back, front = ops.slice_axis(x, dim, cut, size - cut), ops.slice_axis(x, dim, 0, cut)
        x = ops.concat([back, front], dim)
    return x


rule(aten.tril, linear=True)(functools.partial(triangle, ops.le))
rule(aten.triu, linear=True)(functools.partial(triangle, ops.ge))


@rule(aten.pixel_shuffle)
def pixel_shuffle(x: Value, factor: int) -> Value:
    *batch, channels, height, width = x.shape
    channels //= factor * factor
    blocks = ops.reshape(x, (*batch, channels, factor, factor, height, width))
    n = len(batch)
    woven = ops.transpose(blocks, (*range(n + 1), n + 3, n + 1, n + 4, n + 2))
    return ops.reshape(woven, (*batch, channels, height * factor, width * factor))


@rule(aten.pixel_unshuffle)
def pixel_unshuffle(x: Value, factor: int, *, out: TensorType) -> Value:
    height, width = out.shape[-2:]
    blocks = ops.reshape(x, (*x.shape[:-2], height, factor, width, factor))
    return ops.reshape(ops.move_axes(blocks, (-3, -1), x.rank - 2), out.shape)


@rule(aten.as_strided, linear=True)
def as_strided(flat: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> Value:
    """The functionaliser passes the whole storage as a flat tensor."""
    steps = (ops.mul(ops.iota(shape, axis), step) for axis, step in enumerate(strides))
    return take(flat, 0, functools.reduce(ops.add, steps, ops.full(shape, offset, DType.i64)))


def _diagonal(
    rank: int, length: Size, offset: int, first: int, second: int
) -> tuple[list[int], list[Value]]:
    """The two axes of a diagonal, and its positions along each."""
    axes = [ops.axis_of(first, rank), ops.axis_of(second, rank)]
    return axes, [ops.add(ops.iota([length]), max(start, 0)) for start in (-offset, offset)]


@rule(aten.diagonal.default, linear=True)
def diagonal(x: Value, *which: int, out: TensorType) -> Value:
    picked = ops.gather(x, *_diagonal(x.rank, out.shape[-1], *which))
    return ops.move_axes(picked, [0], out.rank - 1)


@rule(aten.diagonal_scatter, linear=True)
def diagonal_scatter(x: Value, new: Value, *which: int) -> Value:
    updates = ops.move_axes(ops.convert(new, x.dtype), [-1], 0)
    return ops.scatter(x, *_diagonal(x.rank, new.shape[-1], *which), updates)


@rule(aten.diag_embed, linear=True)
def diag_embed(x: Value, *which: int, out: TensorType) -> Value:
    return diagonal_scatter(ops.full(out.shape, 0, out.dtype), x, *which)


@rule(aten.diagonal_backward, linear=True)
def diagonal_backward(grad: Value, _shape: Any, *which: int, out: TensorType) -> Value:
    return diag_embed(grad, *which, out=out)


@rule(aten.unfold, linear=True)
def unfold_(x: Value, dim: int, size: Size, step: Size, *, out: TensorType) -> Value:
    if x.rank == 0:
        return ops.broadcast(x, out.shape)
    dim = ops.axis_of(dim, x.rank)
    return unfold(x, dim, out.shape[dim], size, step)


@rule(aten.unfold_backward, linear=True)
def unfold_backward(
    grad: Value, _shape: Any, dim: int, size: Size, step: Size, *, out: TensorType
) -> Value:
    if out.rank == 0:
        return ops.reduce(grad, "add", [0])
    dim = ops.axis_of(dim, out.rank)
    taps = window_taps(grad.shape[dim], size, step, 1, 0)
    sums = untake(ops.move_axes(ops.widen(grad), [-1], dim), dim - out.rank, taps, out.shape[dim])
    return ops.convert(sums, out.dtype)


# Padding. PyTorch itself spells circular padding as copies of slices.


@rule(aten.constant_pad_nd, linear=True)
def constant_pad(x: Value, amounts: Sequence[Size], fill: Operand) -> Value:
    return pad_or_crop(x, amounts[-2::-2], amounts[::-2], fill)


def _from_edges(name: str, fold: Fold) -> None:
    def sides(amounts: Sequence[Size]) -> Iterator[tuple[int, Size, Size]]:
        for k, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
            if (before, after) != (0, 0):
                yield -k, before, after

    @rule(*(getattr(aten, f"{name}{rank}d") for rank in (1, 2, 3)), linear=True)
    def forward(x: Value, amounts: Sequence[Size]) -> Value:
        for side in sides(amounts):
            x = pad_from_edges(x, *side, fold)
        return x

    @rule(*(getattr(aten, f"{name}{rank}d_backward") for rank in (1, 2, 3)), linear=True)
    def backward(grad: Value, x: Value, amounts: Sequence[Size]) -> Value:
        sums = ops.widen(grad)
        for axis, *ends in sides(amounts):
            first, *last = edge_positions(x.shape[axis], ends[0], ends[1], fold)
            size, before, padded = x.shape[axis], first.shape[0], sums
            if not last:
                sums = untake(padded, axis, first, size)
                continue
            sums = ops.slice_axis(padded, axis, before, size)
            for index, start in ((first, 0), (last[0], before + size)):
                shares = ops.slice_axis(padded, axis, start, index.shape[0])
                sums = ops.scatter(sums, [axis], [index], ops.move_axes(shares, [axis], 0), "add")
        return ops.convert(sums, grad.dtype)


_from_edges("reflection_pad", reflected)
_from_edges("replication_pad", replicated)
