"""Ops that move elements without computing. Their shapes and positions become sizes."""

import itertools
from collections.abc import Sequence

from rushlight import ops
from rushlight.frontend.onnx.extents import cancelled, difference, stretchable
from rushlight.frontend.onnx.known import at_most
from rushlight.frontend.onnx.registry import Context, Datum, axis_in, one_of, rule
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import DType, Shape, Size, Value, sizes
from rushlight.ir.primitives import without
from rushlight.ops.indexing import from_front, is_within

_ENDLESS = (1 << 31) - 1
"""Exporters write a slice that goes to the end with the greatest int32 or int64."""


@rule("Identity")
def identity(x: Datum) -> list[Datum]:
    return [x]


@rule("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0, node: Context) -> Value:
    """A size that varies is taken for itself, and never for the 0 that copies a dimension, unless
    it may be negative too, and comes from data or from a choice."""
    wanted = node.sizes(shape)
    if wanted.count(-1) > 1 or any(isinstance(n, int) and n < -1 for n in wanted):
        raise InvalidError(f"{wanted} is no shape")
    doubtful = [k for k, n in enumerate(wanted) if n != -1 and not _is_extent(n, node)]
    for k, n in enumerate(wanted[: 0 if allowzero else x.rank]):
        if n == 0 or k in doubtful:
            wanted[k] = n + sizes.minimum(at_most(n, 0), at_most(0, n)) * x.shape[k]
    if doubtful:
        wanted = _inferred_when_run(x, wanted, doubtful, node)
    if -1 in wanted:
        others = sizes.product(n for n in wanted if n != -1)
        whole = sizes.divide_exactly(x.type.count, others)
        wanted[wanted.index(-1)] = (
            x.type.count // sizes.maximum(others, 1) if whole is None else whole
        )
    return ops.reshape(x, wanted)


def _is_extent(size: Size, node: Context) -> bool:
    """A length such as a convolution's is negative only for an input that is too short."""
    is_chosen = any(x.high - x.low == 1 for x in sizes.operations(size))
    return sizes.known_le(0, size) or (not is_chosen and sizes.hint(size) > 0 and node.guard(size))


def _inferred_when_run(
    x: Value, wanted: Sequence[Size], doubtful: Sequence[int], node: Context
) -> list[Size]:
    """The shape, when any of the `doubtful` sizes may turn out to be -1."""
    items = [ops.as_value(n, DType.i64) for n in wanted]
    others = ops.as_value(1, DType.i64)
    for item in items:
        others = ops.mul(others, ops.absolute(item))
    rest = ops.div(x.type.count, others)
    return [
        node.define(ops.select(ops.eq(items[k], -1), rest, items[k])) if k in doubtful else n
        for k, n in enumerate(wanted)
    ]


@rule("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else axis_in(axis, x.rank)
    return ops.reshape(x, [sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])])


@rule("Squeeze")
def squeeze(x: Value, axes: Value | None = None, *, node: Context) -> Value:
    """With no axes, the result's rank needs each dimension that varies to be other than 1."""
    chosen = [axis_in(k, x.rank) for k in node.ints(axes)] if axes else []
    if not chosen:
        chosen = [k for k, n in enumerate(x.shape) if sizes.hint(n) == 1]
        for n in without(x.shape, chosen):
            node.check(ops.ne(n, 1), RuntimeError, f"the program was exported for {n} other than 1")
    return ops.reshape(
        ops.shape_cast(x, [1 if k in chosen else n for k, n in enumerate(x.shape)]),
        without(x.shape, chosen),
    )


@rule("Unsqueeze")
def unsqueeze(x: Value, axes: Value, *, node: Context) -> Value:
    given = node.ints(axes)
    if len(chosen := {axis_in(k, x.rank + len(given)) for k in given}) < len(given):
        raise InvalidError("an axis is given twice")
    return ops.unsqueeze(x, *chosen)


@rule("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    order = range(x.rank)[::-1] if perm is None else [axis_in(k, x.rank) for k in perm]
    if sorted(order) != [*range(x.rank)]:
        raise InvalidError(f"{perm} is no order of its axes")
    return ops.transpose(x, order)


def _planes(x: Value, blocksize: int) -> Shape:
    if x.rank != 4 or blocksize < 1:
        raise InvalidError("it needs an input of rank 4, and a positive blocksize")
    return x.shape


@rule("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = _planes(x, side := blocksize)
    depth = channels // side**2
    if one_of("mode", mode, "DCR", "CRD"):
        blocks = ops.reshape(x, (batch, depth, side, side, height, width))
    else:
        blocks = ops.move_axes(ops.reshape(x, (batch, side, side, depth, height, width)), [3], 1)
    return ops.reshape(
        ops.transpose(blocks, (0, 1, 4, 2, 5, 3)), (batch, depth, height * side, width * side)
    )


@rule("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = _planes(x, side := blocksize)
    blocks = ops.reshape(x, (batch, channels, height // side, side, width // side, side))
    return ops.reshape(
        ops.move_axes(blocks, [3, 5], 1 + one_of("mode", mode, "DCR", "CRD")),
        (batch, channels * side**2, height // side, width // side),
    )


@rule("Concat")
def concat(*pieces: Value, axis: int) -> Value:
    axis = axis_in(axis, pieces[0].rank)
    whole = ops.concat(pieces, axis)
    return ops.shape_cast(whole, ops.replaced(whole.shape, axis, cancelled(whole.shape[axis])))


@rule("Expand")
def expand(x: Value, shape: Value, *, node: Context) -> Value:
    wanted = node.shape(shape)
    wanted[:0] = [1] * (x.rank - len(wanted))
    x = stretchable(x, [(*wanted,)])
    for k, have in enumerate(x.shape, len(wanted) - x.rank):
        if have != 1 and wanted[k] != have:
            may_stretch = wanted[k] != 0 and sizes.known_le(wanted[k], 1)
            if not may_stretch and (isinstance(wanted[k], int) or not isinstance(have, int)):
                continue
            fits = ops.or_(ops.eq(wanted[k], 1), ops.eq(wanted[k], have))
            node.check(fits, RuntimeError, f"cannot expand a dimension of {have}")
            wanted[k] = have
    return ops.broadcast(x, wanted)


@rule("Tile")
def tile(x: Value, repeats: Value, *, node: Context) -> Value:
    if len(counts := node.shape(repeats)) != x.rank:
        raise InvalidError("it needs one repeat for each axis")
    pairs = [*zip(counts, x.shape, strict=True)]
    spread = ops.broadcast(
        ops.unsqueeze(x, *range(0, 2 * x.rank, 2)), [n for pair in pairs for n in pair]
    )
    return ops.reshape(spread, [times * n for times, n in pairs])


@rule("Split")
def split(
    x: Value,
    split: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    node: Context,
) -> list[Value]:
    whole, count = x.shape[axis := axis_in(axis, x.rank)], num_outputs or len(node.outputs)
    if split is None:
        each = sizes.ceil_divide(whole, count)
        lengths = [sizes.clamp(whole - k * each, 0, each) for k in range(count)]
    else:
        lengths = node.shape(split)
        x = ops.shape_cast(x, ops.replaced(x.shape, axis, sizes.total(lengths)))
    starts = itertools.accumulate(lengths, initial=0)
    return [ops.slice_axis(x, axis, start, n) for start, n in zip(starts, lengths, strict=False)]


def _position(given: Size, whole: Size, low: Size, high: Size) -> Size:
    """A slice's start or end, counted from the front and clamped."""
    if isinstance(given, int) and abs(given) >= _ENDLESS and not isinstance(whole, int):
        return high if given > 0 else sizes.minimum(low, high)
    if not isinstance(is_negative := at_most(given, -1), int):
        is_negative = -sizes.clamp(given, -1, 0)  # To negate the least int64 would overflow.
    return sizes.clamp(given + whole * is_negative, low, high)


@rule("Slice")
def slice_axes(
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
    *,
    node: Context,
) -> Value:
    firsts, lasts = node.sizes(starts), node.sizes(ends)
    chosen = [axis_in(k, x.rank) for k in node.ints(axes)] if axes else range(len(firsts))
    strides = node.ints(steps) if steps else [1] * len(firsts)
    if 0 in strides or len({*map(len, (firsts, lasts, chosen, strides))}) > 1:
        raise InvalidError("a step is zero, or the starts, ends, axes and steps differ in number")
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        whole, gap = x.shape[axis], min(abs(step), _ENDLESS)
        if step > 0:
            start, end = (_position(n, whole, 0, whole) for n in (first, last))
        else:
            ends_at = _position(first, whole, 0, whole - 1), _position(last, whole, -1, whole - 1)
            x, (start, end) = ops.reverse(x, [axis]), (whole - 1 - n for n in ends_at)
        x = ops.slice_axis(x, axis, start, sizes.ceil_divide(difference(start, end), gap), gap)
    return x


def checked(index: Value, size: Size, node: Context) -> Value:
    """An index as i64, counted from the front, with a check that it lies within `size`."""
    index = ops.convert(index, DType.i64)
    if (known := node.state.concrete(index)) is None or (known < 0).any():
        index = from_front(index, size)
    node.check(is_within(index, size), IndexError, "an index is out of range")
    return index


@rule("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0, node: Context) -> Value:
    whole, known = x.shape[axis := axis_in(axis, x.rank)], ops.uniform(indices)
    if (
        indices.type.count == 1
        and known is not None
        and sizes.known_le(abs(int(known) + (known >= 0)), whole)
    ):
        row = ops.slice_axis(x, axis, int(known) + whole * (known < 0), 1)
        return ops.reshape(row, ops.replaced(x.shape, axis, *indices.shape))
    picked = ops.gather(x, [axis], [checked(indices, whole, node)])
    return ops.move_axes(picked, range(indices.rank), axis)
