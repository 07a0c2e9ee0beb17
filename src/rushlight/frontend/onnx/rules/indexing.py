"""Ops that read or write at positions that tensors give, and those that search for positions."""

from collections.abc import Sequence
from typing import Any

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, axis_in, rule
from rushlight.frontend.onnx.rules.movement import checked
from rushlight.frontend.onnx.tensors import InvalidError, dtype_of
from rushlight.ir import DType, Size, Value, sizes
from rushlight.ops import indexing
from rushlight.ops.windows import along, take

_REDUCTIONS = "none", "add", "mul", "max", "min", "mean"


def _scalar(x: Value) -> Value:
    return ops.convert(ops.reshape(x, ()), DType.i64)


def _elements(x: Value, indices: Value, axis: int, node: Context) -> list[Value]:
    """One index for each axis of `x`. Across `axis`, there may be fewer indices than elements."""
    if indices.rank != x.rank:
        raise InvalidError("the data and the indices differ in rank")
    axis = axis_in(axis, x.rank)
    for k, (count, whole) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if k != axis and not sizes.known_le(count, whole):
            node.check(ops.le(count, whole), IndexError, "the indices are larger than the data")
    return indexing.along_axis(checked(indices, x.shape[axis], node), axis)


def _tuples(x: Value, indices: Value, batch: int, node: Context) -> list[Value]:
    """One index for each of the first axes of `x`, from the tuples along the last of `indices`."""
    *shape, width = indices.shape
    if not isinstance(width, int):
        (width,) = node.ints(node.tensor_of([width]))
    if not (0 <= batch < indices.rank and batch + width <= x.rank):
        raise InvalidError(f"tuples of {width} do not index it")
    shape[:batch] = x.shape[:batch]
    indices = ops.shape_cast(indices, (*shape, width))
    columns = (ops.reshape(ops.slice_axis(indices, -1, k, 1), shape) for k in range(width))
    return [
        *(ops.iota(shape, k) for k in range(batch)),
        *(checked(column, n, node) for column, n in zip(columns, x.shape[batch:], strict=False)),
    ]


@rule("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0, node: Context) -> Value:
    return ops.gather(x, range(x.rank), _elements(x, indices, axis, node))


@rule("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0, node: Context) -> Value:
    if not (places := _tuples(x, indices, batch_dims, node)):
        return ops.broadcast(x, (*indices.shape[:-1], *x.shape))
    return ops.gather(x, range(len(places)), places)


def _scattered(x: Value, places: Sequence[Value], updates: Value, reduction: Any) -> Value:
    updates = ops.shape_cast(updates, (*places[0].shape, *x.shape[len(places) :]))
    if reduction not in _REDUCTIONS:
        raise InvalidError(f"the reduction is {reduction!r}")
    reduction = None if reduction == "none" else reduction
    return indexing.scatter_reduce(x, range(len(places)), places, updates, reduction)


@rule("ScatterElements", "Scatter")
def scatter_elements(
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: str = "none",
    node: Context,
) -> Value:
    return _scattered(x, _elements(x, indices, axis, node), updates, reduction)


@rule("ScatterND")
def scatter_nd(
    x: Value, indices: Value, updates: Value, *, reduction: str = "none", node: Context
) -> Value:
    """Tuples of no indices stand for the whole tensor, hence the axis that is added."""
    if places := _tuples(x, indices, 0, node):
        return _scattered(x, places, updates, reduction)
    whole = [ops.full(indices.shape[:-1], 0, DType.i64)]
    return ops.reshape(_scattered(ops.unsqueeze(x, 0), whole, updates, reduction), x.shape)


@rule("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
    node: Context,
) -> Value:
    if (axis := axis_in(axis, cache.rank)) == 0 or mode not in ("linear", "circular"):
        raise InvalidError(f"the axis is the batch's, or the mode {mode!r} is unknown")
    whole, shape = cache.shape[axis], (cache.shape[0], update.shape[axis])
    update = ops.shape_cast(update, ops.replaced(cache.shape, axis, shape[1]))
    if starts is None:
        return ops.update_axis(cache, update, axis, 0)
    places = ops.add(ops.iota(shape, 1), ops.unsqueeze(ops.shape_cast(starts, shape[:1]), 1))
    places = ops.rem(places, whole) if mode == "circular" else places
    if mode == "linear":
        node.check(ops.ge(places, 0), IndexError, "an index is out of range")
    indices = [ops.iota(shape, 0), checked(places, whole, node)]
    return ops.scatter(cache, [0, axis], indices, ops.move_axes(update, [axis], 1))


def _set_positions(mask: Value, node: Context) -> Value:
    count = indexing.count_set(mask)
    known = node.state.known(count)
    most = sizes.bounds(mask.type.count)[1]
    return indexing.set_positions(mask, known[0] if known else node.define(count, 0, most))


@rule("NonZero")
def nonzero(x: Value, *, node: Context) -> Value:
    flat = _set_positions(x, node)
    rows = [ops.unsqueeze(row, 0) for row in indexing.coordinates(flat, x.shape)]
    return ops.concat(rows, 0) if rows else ops.full((0, *flat.shape), 0, DType.i64)


@rule("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None, node: Context) -> Value:
    x, axis = (ops.flatten(x), 0) if axis is None else (x, axis_in(axis, x.rank))
    places = _set_positions(condition, node)
    if not sizes.known_le(condition.type.count, x.shape[axis]):
        node.check(ops.lt(places, x.shape[axis]), IndexError, "the condition is too long")
    return take(x, axis, places)


@rule("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1, node: Context) -> list[Value]:
    x, axis = (ops.flatten(x), 0) if axis is None else (x, axis_in(axis, x.rank))
    most = sizes.bounds(x.shape[axis])[1]
    values, firsts, inverse, counts = indexing.distinct(
        ops.move_axes(x, [axis], 0), True, lambda count: node.define(count, 0, most)
    )
    if not sorted:
        firsts, order = indexing.in_order(firsts)
        ranks = ops.scatter(order, [0], [order], ops.iota(order.shape))
        values, counts = take(values, 0, order), take(counts, 0, order)
        inverse = take(ranks, 0, inverse)
    return [ops.move_axes(values, [0], axis), firsts, inverse, counts]


@rule("TopK")
def top_k(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1, node: Context
) -> list[Value]:
    """Any order will do if `sorted` is 0, so this one does."""
    axis, (count,) = axis_in(axis, x.rank), node.shape(k)
    found = indexing.in_order(ops.move_axes(x, [axis], x.rank - 1), count, bool(largest))
    return [ops.move_axes(part, [-1], axis) for part in found]


@rule("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1, node: Context) -> Value:
    axis, (count,) = axis_in(axis, indices.rank + 1), node.shape(depth)
    places = ops.unsqueeze(ops.convert(indices, DType.i64), axis)
    if node.opset >= 11:
        places = ops.select(ops.lt(places, 0), ops.add(places, count), places)
    off, on = (ops.slice_axis(ops.reshape(values, [2]), 0, k, 1) for k in (0, 1))
    return ops.select(ops.eq(places, along(ops.iota([count]), axis - places.rank)), on, off)


@rule("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return indexing.triangle(ops.ge if upper else ops.le, x, 0 if k is None else _scalar(k))


@rule("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    ones = ops.full(x.shape, 1, x.dtype if dtype is None else dtype_of(dtype))
    return indexing.triangle(ops.eq, ones, k)


@rule("ReverseSequence")
def reverse_sequence(
    x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0, node: Context
) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise InvalidError("the batch and the time are not its first two axes")
    lengths = checked_lengths(lengths, x.shape[batch_axis], x.shape[time_axis], node)
    lengths, times = ops.unsqueeze(lengths, time_axis), ops.iota(x.shape[:2], time_axis)
    mirrored = ops.select(ops.lt(times, lengths), ops.sub(ops.sub(lengths, 1), times), times)
    return ops.gather(x, [0, 1], indexing.along_axis(mirrored, time_axis))


def checked_lengths(lengths: Value, batch: Size, most: Size, node: Context) -> Value:
    """The lengths of a batch's sequences as i64, with a check that each lies in `0..most`."""
    lengths = ops.convert(ops.shape_cast(lengths, [batch]), DType.i64)
    fit = ops.and_(ops.ge(lengths, 0), ops.le(lengths, most))
    node.check(fit, RuntimeError, "the length of a sequence is out of range")
    return lengths
