"""Ops that read or write at positions that tensors give, and those that search for positions."""

from collections.abc import Sequence
from typing import Any

from rushlight.frontend.rules.registry import Checker, aten, rule
from rushlight.ir import ops
from rushlight.ir.composites import SearchSorted
from rushlight.ir.graph import Value, apply
from rushlight.ir.ops import Operand
from rushlight.ir.primitives import Combiner
from rushlight.ir.sizes import Size
from rushlight.ir.types import DType, TensorType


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
        index = ops.select(ops.lt(index, 0), ops.add(index, size), index)
    if check:
        check(ops.and_(ops.ge(index, 0), ops.lt(index, size)), error, message)
    return index


def _at_least_1d(x: Value) -> Value:
    return ops.reshape(x, x.shape or (1,))


def _out_of_bounds(dim: int) -> str:
    return f"index is out of bounds for dimension {dim}"


@rule(aten.embedding)
def embedding(weight: Value, ids: Value, *_: Any, check: Checker) -> Value:
    return ops.gather(weight, [0], [checked(ids, weight.shape[0], check)])


@rule(aten.index_select.default)
def index_select(x: Value, dim: int, index: Value, *, out: TensorType, check: Checker) -> Value:
    x, dim = _at_least_1d(x), ops.axis_of(dim, x.rank)
    error = IndexError if dim == 0 else RuntimeError
    picked = ops.gather(x, [dim], [checked(_at_least_1d(index), x.shape[dim], check, error)])
    return ops.reshape(ops.move_axes(picked, [0], dim), out.shape)


def _along(x: Value, dim: int, index: Value, check: Checker) -> list[Value]:
    """One index for each axis: `index` for `dim`, and the element's own position for the others."""
    dim = ops.axis_of(dim, x.rank)
    index = checked(index, x.shape[dim], check, RuntimeError, _out_of_bounds(dim))
    return [index if axis == dim else ops.iota(index.shape, axis) for axis in range(x.rank)]


@rule(aten.gather.default)
def gather(
    x: Value, dim: int, index: Value, _sparse: bool, *, out: TensorType, check: Checker
) -> Value:
    if 0 in index.shape:
        return ops.full(out.shape, 0, out.dtype)
    x, index = _at_least_1d(x), _at_least_1d(index)
    return ops.reshape(ops.gather(x, range(x.rank), _along(x, dim, index, check)), out.shape)


def scatter_along(
    x: Value, dim: int, index: Value, source: Operand, combiner: Combiner | None, check: Checker
) -> Value:
    if 0 in index.shape:
        return x
    target, index, updates = _at_least_1d(x), _at_least_1d(index), ops.as_value(source, x.dtype)
    for axis in range(updates.rank):
        updates = ops.slice_axis(updates, axis, 0, index.shape[axis])
    indices = _along(target, dim, index, check)
    return ops.reshape(ops.scatter(target, range(target.rank), indices, updates, combiner), x.shape)


def adding(dtype: DType) -> Combiner:
    return "or" if dtype is DType.bool else "add"


@rule(aten.scatter.src, aten.scatter.value)
def scatter(x: Value, dim: int, index: Value, source: Operand, *, check: Checker) -> Value:
    return scatter_along(x, dim, index, source, None, check)


@rule(aten.scatter_add.default)
def scatter_add(x: Value, dim: int, index: Value, source: Value, *, check: Checker) -> Value:
    return scatter_along(x, dim, index, source, adding(x.dtype), check)


def _advanced(
    x: Value, indices: Sequence[Value | None], check: Checker | None
) -> tuple[list[int], list[Value], int]:
    """The indexed axes, their indices, and the axis of the result at which the indices' own stand."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes = list(given)
    positions = [
        checked(index, x.shape[axis], check, IndexError, _out_of_bounds(axis), wraps=True)
        for axis, index in given.items()
    ]
    return axes, positions, axes[0] if axes[-1] - axes[0] < len(axes) else 0


def _has_mask(indices: Sequence[Value | None]) -> bool:
    return any(index is not None and index.dtype in (DType.bool, DType.u8) for index in indices)


@rule(aten.index.Tensor)
def index(x: Value, indices: Sequence[Value | None], *, check: Checker | None) -> Any:
    if _has_mask(indices):
        return NotImplemented
    axes, positions, start = _advanced(x, indices, check)
    rank = len(ops.common_shape(positions))
    return ops.move_axes(ops.gather(x, axes, positions), range(rank), start)


@rule(aten._unsafe_index.Tensor)
def unchecked_index(x: Value, indices: Sequence[Value | None]) -> Any:
    return index(x, indices, check=None)


@rule(aten.index_put.default, aten._unsafe_index_put.default, aten._index_put_impl.default)
def index_put(
    x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool, *_: Any, check: Checker
) -> Any:
    if _has_mask(indices):
        (axis, mask), *others = [(k, index) for k, index in enumerate(indices) if index is not None]
        if others or accumulate or new.type.count != 1:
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
    return ops.scatter(x, axes, positions, updates, adding(x.dtype) if accumulate else None)


@rule(aten.put.default)
def put(x: Value, index: Value, new: Value, accumulate: bool, *, check: Checker) -> Value:
    flat = ops.reshape(x, [x.type.count])
    index = checked(index, flat.shape[0], check, message="out of range", wraps=True)
    combiner = adding(x.dtype) if accumulate else None
    return ops.reshape(
        ops.scatter(flat, [0], [index], ops.reshape(new, index.shape), combiner), x.shape
    )


def _search(boundaries: Value, x: Operand, right: bool, promoted: DType, out: TensorType) -> Value:
    boundaries, x = ops.convert(boundaries, promoted), ops.as_value(x, promoted)
    if boundaries.rank > 1:
        boundaries = ops.reshape(boundaries, (*x.shape[:-1], boundaries.shape[-1]))
    return ops.convert(apply(SearchSorted(right), boundaries, x), out.dtype)


@rule(aten.bucketize)
def bucketize(
    x: Operand, boundaries: Value, _int32: bool, right: bool, *, promoted: DType, out: TensorType
) -> Value:
    return _search(boundaries, x, right, promoted, out)


@rule(aten.searchsorted)
def searchsorted(
    boundaries: Value,
    x: Operand,
    _int32: bool,
    right: bool,
    side: str | None,
    sorter: Value | None,
    *,
    promoted: DType,
    out: TensorType,
    check: Checker,
) -> Value:
    if sorter is not None:
        boundaries = gather(boundaries, -1, sorter, False, out=boundaries.type, check=check)
    return _search(boundaries, x, right or side == "right", promoted, out)
