"""Views, and the ops that only rearrange elements."""

import functools
from collections.abc import Sequence
from typing import Any

from rushlight.frontend.rules.registry import aten, rule
from rushlight.ir import ops, sizes
from rushlight.ir.graph import Value
from rushlight.ir.ops import Operand
from rushlight.ir.sizes import Size
from rushlight.ir.types import DType, TensorType

_NO_END = 2**62


@rule(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze)
def reshape(x: Value, *_: Any, out: TensorType) -> Value:
    return ops.reshape(x, out.shape)


@rule(aten.view.dtype)
def view_as_dtype(x: Value, _dtype: Any, *, out: TensorType) -> Any:
    if x.dtype.bytes != out.dtype.bytes:
        return NotImplemented
    bools = DType.bool in (x.dtype, out.dtype)
    return ops.convert(x, out.dtype) if bools else ops.bitcast(x, out.dtype)


@rule(aten.expand)
def expand(x: Value, *_: Any, out: TensorType) -> Value:
    return ops.broadcast(x, out.shape)


rule(aten.permute)(ops.transpose)
rule(aten.transpose.int)(ops.swap_axes)
rule(aten.flip)(ops.reverse)


@rule(aten.t)
def t(x: Value) -> Value:
    return ops.swap_axes(x, 0, -1)


def _from_front(position: Size, size: Size) -> Size:
    """A position counted from the front, whether or not its sign is known."""
    return position + size * sizes.clamp(-position, 0, 1)


def _slice_start(start: Size | None, size: Size) -> Size:
    if start is None or (isinstance(start, int) and start <= -_NO_END):
        return 0
    return sizes.clamp(_from_front(start, size), 0, size)


@rule(aten.slice.Tensor)
def slice_(
    x: Value, dim: int, start: Size | None, _end: Any, step: Size, *, out: TensorType
) -> Value:
    return ops.slice_axis(x, dim, _slice_start(start, x.shape[dim]), out.shape[dim], step)


@rule(aten.slice_scatter)
def slice_scatter(
    x: Value, new: Value, dim: int, start: Size | None, _end: Any, step: Size
) -> Value:
    start = _slice_start(start, x.shape[dim])
    return ops.update_axis(x, ops.convert(new, x.dtype), dim, start, step)


@rule(aten.select.int)
def select(x: Value, dim: int, index: Size, *, out: TensorType) -> Value:
    return ops.reshape(ops.slice_axis(x, dim, _from_front(index, x.shape[dim]), 1), out.shape)


@rule(aten.select_scatter)
def select_scatter(x: Value, new: Value, dim: int, index: Size) -> Value:
    new = ops.unsqueeze(ops.convert(new, x.dtype), dim)
    return ops.update_axis(x, new, dim, _from_front(index, x.shape[dim]))


@rule(aten.cat.default)
def cat(pieces: Sequence[Value], dim: int, *, out: TensorType) -> Value:
    # An empty tensor of rank 1 may stand among pieces of any rank.
    return ops.concat([ops.convert(x, out.dtype) for x in pieces if x.rank == out.rank], dim)


@rule(aten.constant_pad_nd)
def constant_pad(x: Value, amounts: Sequence[Size], fill: Operand) -> Value:
    before, after = amounts[-2::-2], amounts[::-2]
    x = ops.pad(x, *([sizes.maximum(n, 0) for n in side] for side in (before, after)), fill=fill)
    for axis, (first, last) in enumerate(zip(before, after, strict=True), x.rank - len(before)):
        start, cut = sizes.maximum(-first, 0), sizes.maximum(-last, 0)
        x = ops.slice_axis(x, axis, start, x.shape[axis] - start - cut)
    return x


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


@rule(aten.as_strided)
def as_strided(flat: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> Value:
    """Aliasing hands over the storage laid out flat."""
    steps = (ops.mul(ops.iota(shape, axis), step) for axis, step in enumerate(strides))
    return ops.gather(
        flat, [0], [functools.reduce(ops.add, steps, ops.full(shape, offset, DType.i64))]
    )


@rule(aten.diagonal.default)
def diagonal(x: Value, offset: int, first: int, second: int, *, out: TensorType) -> Value:
    along = ops.iota(out.shape[-1:])
    axes = [ops.axis_of(first, x.rank), ops.axis_of(second, x.rank)]
    picked = ops.gather(x, axes, [ops.add(along, max(-offset, 0)), ops.add(along, max(offset, 0))])
    return ops.move_axes(picked, [0], out.rank - 1)


@rule(aten.unfold)
def unfold(x: Value, dim: int, size: Size, step: Size, *, out: TensorType) -> Value:
    if x.rank == 0:
        return ops.broadcast(x, out.shape)
    dim = ops.axis_of(dim, x.rank)
    positions = ops.add(ops.mul(ops.iota([out.shape[dim], 1]), step), ops.iota([size]))
    windows = ops.move_axes(ops.gather(x, [dim], [positions]), [1], x.rank)
    return ops.move_axes(windows, [0], dim)
