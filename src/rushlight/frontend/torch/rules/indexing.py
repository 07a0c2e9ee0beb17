"""Ops that read or write at positions that tensors give, and those that search for positions."""

import math
from collections.abc import Sequence
from typing import Any

from rushlight import ops
from rushlight.frontend.torch.rules.pointwise import mul
from rushlight.frontend.torch.rules.registry import Checker, Definer, aten, rule
from rushlight.ir import DType, Size, TensorType, Value, apply, sizes
from rushlight.ir.composites import Sort
from rushlight.ops import Operand
from rushlight.ops.indexing import Reduction, along_axis, from_front, is_within, scatter_reduce
from rushlight.ops.windows import take

_REDUCTIONS: dict[str, Reduction] = {
    "add": "add",
    "sum": "add",
    "mean": "mean",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


def checked(
    index: Value,
    size: Size,
    check: Checker | None,
    error: type[Exception] = IndexError,
    message: str = "index out of range in self",
    wraps: bool = False,
) -> Value:
    """An index as i64, counted from the front, with a check that it lies within `size`."""
    index = ops.convert(index, DType.i64)
    if wraps:
        index = from_front(index, size)
    if check:
        check(is_within(index, size), error, message)
    return index


def _at_least_1d(x: Value) -> Value:
    return ops.reshape(x, x.shape or (1,))


def _out_of_bounds(dim: int) -> str:
    return f"index is out of bounds for dimension {dim}"


@rule(aten.embedding)
def embedding(weight: Value, ids: Value, *_: Any, check: Checker) -> Value:
    return ops.gather(weight, [0], [checked(ids, weight.shape[0], check)])


@rule(aten.embedding_dense_backward)
def embedding_backward(
    grad: Value, ids: Value, count: Size, padding: Size, by_frequency: bool, *, out: TensorType
) -> Value:
    ids, grad = ops.convert(ids, DType.i64), ops.widen(grad)
    if by_frequency:
        one = ops.as_value(1, grad.dtype)
        uses = ops.scatter(ops.full([count], 0, grad.dtype), [0], [ids], one, "add")
        grad = ops.div(grad, ops.unsqueeze(ops.gather(uses, [0], [ids]), -1))
    grad = ops.select(ops.unsqueeze(ops.eq(ids, padding), -1), 0, grad)
    sums = ops.scatter(ops.full(out.shape, 0, grad.dtype), [0], [ids], grad, "add")
    return ops.convert(sums, out.dtype)


@rule(aten.one_hot.default)
def one_hot(x: Value, _classes: Size, *, out: TensorType, check: Checker) -> Value:
    message = "Class values must be non-negative and smaller than num_classes."
    x = checked(x, out.shape[-1], check, RuntimeError, message)
    return ops.convert(ops.eq(ops.unsqueeze(x, -1), ops.iota(out.shape[-1:])), out.dtype)


@rule(aten.take, linear=True)
def take_flat(x: Value, index: Value, *, check: Checker) -> Value:
    index = checked(index, x.type.count, check, message="out of range", wraps=True)
    return ops.gather(ops.flatten(x), [0], [index])


@rule(aten.index_select.default, linear=True)
def index_select(x: Value, dim: int, index: Value, *, out: TensorType, check: Checker) -> Value:
    x, dim = _at_least_1d(x), ops.axis_of(dim, x.rank)
    error = IndexError if dim == 0 else RuntimeError
    index = checked(_at_least_1d(index), x.shape[dim], check, error)
    return ops.reshape(take(x, dim, index), out.shape)


def _along(x: Value, dim: int, index: Value, check: Checker) -> list[Value]:
    dim = ops.axis_of(dim, x.rank)
    index = checked(index, x.shape[dim], check, RuntimeError, _out_of_bounds(dim))
    return along_axis(index, dim)


@rule(aten.gather.default, linear=True)
def gather(
    x: Value, dim: int, index: Value, _sparse: bool, *, out: TensorType, check: Checker
) -> Value:
    if 0 in index.shape:
        return ops.full(out.shape, 0, out.dtype)
    x, index = _at_least_1d(x), _at_least_1d(index)
    return ops.reshape(ops.gather(x, range(x.rank), _along(x, dim, index, check)), out.shape)


def _combined(
    x: Value,
    axes: Sequence[int],
    indices: Sequence[Value],
    updates: Value,
    reduction: str | None = None,
    include_self: bool = True,
) -> Value:
    """A scatter with one of PyTorch's named reductions, or with none."""
    known = None if reduction is None else _REDUCTIONS[reduction]
    return scatter_reduce(x, axes, indices, updates, known, include_self)


@rule(aten.scatter, aten.scatter_reduce)
def scatter(x: Value, dim: int, index: Value, source: Operand, *how: Any, check: Checker) -> Value:
    if 0 in index.shape:
        return x
    target, index, updates = _at_least_1d(x), _at_least_1d(index), ops.as_value(source, x.dtype)
    for axis in range(updates.rank):
        updates = ops.slice_axis(updates, axis, 0, index.shape[axis])
    indices = _along(target, dim, index, check)
    return ops.reshape(_combined(target, range(target.rank), indices, updates, *how), x.shape)


@rule(aten.scatter_add.default, linear=True)
def scatter_add(x: Value, dim: int, index: Value, source: Value, *, check: Checker) -> Value:
    return scatter(x, dim, index, source, "sum", check=check)


def _update_slices(x: Value, dim: int, index: Value, source: Value, *how: Any) -> Value:
    """Scatter whole slices across `dim`, to an index that is already checked."""
    dim = ops.axis_of(dim, x.rank)
    updates = ops.move_axes(source, [dim], 0) if source.rank else source
    result = _combined(_at_least_1d(x), [dim], [_at_least_1d(index)], updates, *how)
    return ops.reshape(result, x.shape)


@rule(aten.index_add.default)
def index_add(
    x: Value, dim: int, index: Value, source: Value, alpha: Operand, *, check: Checker
) -> Value:
    # Eager hands the first and the last axis of a matrix or more to `scatter_add`.
    by_scatter = x.rank > 1 and ops.axis_of(dim, x.rank) in (0, x.rank - 1)
    by_scatter = by_scatter and alpha == 1 and index.dtype is DType.i64
    error = RuntimeError if by_scatter else IndexError
    index = checked(index, _at_least_1d(x).shape[dim], check, error)
    source, factor = ops.widen(source), ops.as_value(alpha, x.dtype)
    sums = _update_slices(ops.widen(x), dim, index, mul(source, factor, out=source.type), "sum")
    return ops.convert(sums, x.dtype)


@rule(aten.index_reduce.default, aten.index_copy.default)
def index_reduce(
    x: Value, dim: int, index: Value, source: Value, *how: Any, check: Checker
) -> Value:
    index = checked(index, _at_least_1d(x).shape[dim], check)
    return _update_slices(x, dim, index, source, *how)


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Value, dim: int, index: Value, fill: Operand, *, check: Checker) -> Value:
    index = checked(index, _at_least_1d(x).shape[dim], check, wraps=True)
    return _update_slices(x, dim, index, ops.as_value(fill, x.dtype))


def _advanced(
    x: Value, indices: Sequence[Value | None], check: Checker | None
) -> tuple[list[int], list[Value], int]:
    """The indexed axes, their indices, and where in the result the indices' own axes start."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes = list(given)
    positions = [
        checked(index, x.shape[axis], check, IndexError, _out_of_bounds(axis), wraps=True)
        for axis, index in given.items()
    ]
    return axes, positions, axes[0] if axes[-1] - axes[0] < len(axes) else 0


def _has_mask(indices: Sequence[Value | None]) -> bool:
    return any(index is not None and index.dtype in (DType.bool, DType.u8) for index in indices)


@rule(aten.index.Tensor, linear=True)
def index(x: Value, indices: Sequence[Value | None], *, check: Checker | None) -> Any:
    if _has_mask(indices):
        return NotImplemented
    axes, positions, start = _advanced(x, indices, check)
    rank = len(ops.common_shape(positions))
    return ops.move_axes(ops.gather(x, axes, positions), range(rank), start)


rule(aten._unsafe_index.Tensor, linear=True)(lambda x, indices: index(x, indices, check=None))


@rule(aten.index_put.default, linear=True)
@rule(aten._unsafe_index_put.default, aten._index_put_impl.default)
def index_put(
    x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool, *_: Any, check: Checker
) -> Any:
    if _has_mask(indices):
        (axis, mask), *more = [(k, index) for k, index in enumerate(indices) if index is not None]
        if more or accumulate or new.type.count != 1:
            return NotImplemented
        mask = ops.reshape(mask, (*mask.shape, *[1] * (x.rank - axis - mask.rank)))
        fill = ops.convert(ops.reshape(new, ()), x.dtype)
        return ops.select(ops.convert(mask, DType.bool), fill, x)
    axes, positions, start = _advanced(x, indices, check)
    picked = ops.common_shape(positions)
    others = [size for axis, size in enumerate(x.shape) if axis not in axes]
    shape = (*others[:start], *picked, *others[start:])
    new = ops.broadcast(ops.reshape(new, new.shape[max(new.rank - len(shape), 0) :]), shape)
    updates = ops.move_axes(ops.convert(new, x.dtype), range(start, start + len(picked)), 0)
    return _combined(x, axes, positions, updates, "sum" if accumulate else None)


@rule(aten.put.default, linear=True)
def put(x: Value, index: Value, new: Value, accumulate: bool, *, check: Checker) -> Value:
    flat = ops.flatten(x)
    index = checked(index, flat.shape[0], check, message="out of range", wraps=True)
    updates, reduction = ops.reshape(new, index.shape), "sum" if accumulate else None
    return ops.reshape(_combined(flat, [0], [index], updates, reduction), x.shape)


def _ranks(mask: Value) -> Value:
    """For each set element, the number of set elements before it, in row-major order."""
    flags = ops.convert(ops.flatten(mask), DType.i64)
    return ops.reshape(ops.sub(ops.scan(flags, "add", 0), 1), mask.shape)


@rule(aten.masked_scatter)
def masked_scatter(
    x: Value, mask: Value, source: Value, *, out: TensorType, check: Checker
) -> Value:
    ranks, count = _ranks(ops.broadcast(mask, out.shape)), source.type.count
    message = "Number of elements of source < number of ones in mask"
    check(ops.lt(ranks, count), RuntimeError, message)
    return ops.select(mask, ops.gather(ops.reshape(source, [count]), [0], [ranks]), x)


@rule(aten.repeat_interleave.Tensor)
def repeat_positions(
    repeats: Value, _total: Any, *, out: TensorType, check: Checker, define: Definer
) -> Value:
    counts, (total,) = ops.convert(repeats, DType.i64), out.shape
    check(ops.ge(counts, 0), RuntimeError, "repeats can not be negative")
    define(total, ops.reduce(counts, "add", [0]))
    return ops.convert(ops.repeat_positions(counts, total), repeats.dtype)


_MOST_COMPARED = 256
"""When both operands of `isin` have more elements than this, it sorts one and searches it."""


@rule(aten.isin)
def isin(x: Operand, among: Operand, _unique: bool, invert: bool, *, promoted: DType) -> Value:
    if isinstance(x, int) and not promoted.limits[0] <= x <= promoted.limits[1]:
        promoted = DType.i64  # Otherwise `x` could wrap around to a value in `among`.
    x, among = ops.as_value(x, promoted), ops.as_value(among, promoted)
    among = ops.reshape(among, [count := among.type.count])
    if min(sizes.hint(count), sizes.hint(x.type.count)) <= _MOST_COMPARED:
        found = ops.reduce(ops.eq(ops.unsqueeze(x, -1), among), "or", [-1])
    else:
        among = take(among, 0, apply(Sort(count, descending=False), among))
        # NaNs come last, but a search would not know that.
        bounds = ops.select(ops.eq(among, among), among, math.inf) if promoted.is_float else among
        places = ops.search_sorted(bounds, x, right=False)
        found = ops.and_(ops.lt(places, count), ops.eq(take(among, 0, places), x))
    return ops.not_(found) if invert else found


def _search(boundaries: Value, x: Operand, right: bool, promoted: DType, out: TensorType) -> Value:
    boundaries, x = ops.convert(boundaries, promoted), ops.as_value(x, promoted)
    if boundaries.rank > 1:
        boundaries = ops.reshape(boundaries, (*x.shape[:-1], boundaries.shape[-1]))
    return ops.convert(ops.search_sorted(boundaries, x, right), out.dtype)


@rule(aten.bucketize)
def bucketize(
    x: Operand, boundaries: Value, _int32: bool, right: bool, *, promoted: DType, out: TensorType
) -> Value:
    return _search(boundaries, x, right, promoted, out)


@rule(aten.searchsorted)
def searchsorted(*args: Any, promoted: DType, out: TensorType, check: Checker) -> Value:
    boundaries, x, _int32, right, side, sorter = args
    if sorter is not None:
        boundaries = gather(boundaries, -1, sorter, False, out=boundaries.type, check=check)
    return _search(boundaries, x, right or side == "right", promoted, out)
