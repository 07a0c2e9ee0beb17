"""Sorting, and the statistics that depend on order."""

from typing import Any

from rushlight import ops
from rushlight.frontend.torch.rules.registry import aten, rule
from rushlight.ir import DType, Size, TensorType, Value, apply
from rushlight.ir.composites import ArgReduce, KthPosition
from rushlight.ir.sizes import known_le
from rushlight.ops.indexing import in_order, pick


def _rows(x: Value, dim: int) -> Value:
    return ops.move_axes(x, [dim], x.rank - 1) if x.rank else ops.reshape(x, [1])


def _put_back(results: list[Value], dim: int, out: TensorType) -> list[Value]:
    moved = (ops.move_axes(x, [-1], ops.axis_of(dim, x.rank)) for x in results)
    return [ops.reshape(x, out.shape) for x in moved]


@rule(aten.sort.default, aten.sort.stable)
def sort(x: Value, *settings: Any, out: TensorType) -> list[Value]:
    *_stable, dim, descending = settings
    return _put_back(in_order(_rows(x, dim), None, descending), dim, out)


@rule(aten.topk)
def topk(x: Value, k: Size, dim: int, largest: bool, _sorted: bool, *, out: TensorType) -> Any:
    return _put_back(in_order(_rows(x, dim), k if x.rank else 1, largest), dim, out)


def _of_rank(rows: Value, rank: Value, out: TensorType) -> list[Value]:
    """The element that a sort would put at this place in each row, and its position."""
    at = ops.unsqueeze(apply(KthPosition(), rows, ops.broadcast(rank, rows.shape[:-1])), -1)
    return [ops.reshape(x, out.shape) for x in (pick(rows, at), at)]


@rule(aten.kthvalue.default)
def kthvalue(x: Value, k: Size, dim: int, _keep: bool, *, out: TensorType) -> list[Value]:
    return _of_rank(_rows(x, dim), ops.as_value(k - 1, DType.i64), out)


def _median(skips_nan: bool, x: Value, dim: int | None, out: TensorType) -> list[Value]:
    rows = ops.flatten(x) if dim is None else _rows(x, dim)
    size = rows.shape[-1]
    of_nothing = ops.full((), float("nan") if x.dtype.is_float else x.dtype.limits[0], x.dtype)
    if size == 0:
        return [of_nothing]
    numbers = ops.reduce(ops.convert(ops.eq(rows, rows), DType.i64), "add", [-1])
    middle = ops.div(ops.maximum(ops.sub(numbers, 1), 0), 2)
    if not skips_nan:  # NaNs come last, and the first of them wins.
        middle = ops.select(ops.lt(numbers, size), numbers, middle)
    results = _of_rank(rows, middle, out)
    if dim is None and not known_le(1, size):
        return [ops.select(ops.gt(ops.as_value(size, DType.i64), 0), results[0], of_nothing)]
    return results


def _medians(op: Any, skips_nan: bool) -> None:
    rule(op.default)(lambda x, *, out: _median(skips_nan, x, None, out)[0])
    rule(op.dim)(lambda x, dim, _keep, *, out: _median(skips_nan, x, dim, out))


_medians(aten.median, skips_nan=False)
_medians(aten.nanmedian, skips_nan=True)


@rule(aten.mode.default)
def mode(x: Value, dim: int, _keep: bool, *, out: TensorType) -> list[Value]:
    """The least of the most frequent values, and the last place where it stands."""
    values, positions = in_order(_rows(x, dim))
    size, last, places = values.shape[-1], values.rank - 1, ops.iota(values.shape, -1)
    neighbours = (ops.slice_axis(values, -1, start, size - 1) for start in (0, 1))
    starts_run = ops.pad(ops.ne(*neighbours), [1], [0], True)
    starts = ops.scan(ops.select(starts_run, places, 0), "max", last)
    end = ops.unsqueeze(apply(ArgReduce(last, greatest=True), ops.sub(places, starts)), -1)
    return [ops.reshape(pick(y, end), out.shape) for y in (values, positions)]
