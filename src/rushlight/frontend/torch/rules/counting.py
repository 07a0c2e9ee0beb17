"""Ops whose results have unbacked (data-dependent) sizes, `item`, and histograms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from rushlight import ops
from rushlight.frontend.torch.rules.registry import Checker, Definer, aten, rule
from rushlight.ir import DType, Shape, Size, TensorType, Value
from rushlight.ops.indexing import coordinates, count_set, distinct, set_positions
from rushlight.ops.windows import along


@rule(aten._local_scalar_dense)
def item(x: Value, *, number: Any, define: Definer) -> tuple[()]:
    define(number, ops.reshape(x, ()))
    return ()


def _as_rows(columns: Sequence[Value], out: TensorType) -> Value:
    if not columns:
        return ops.full(out.shape, 0, out.dtype)
    return ops.concat([ops.unsqueeze(column, 1) for column in columns], 1)


@rule(aten.nonzero)
def nonzero(x: Value, *, out: TensorType, define: Definer) -> Value:
    define(out.shape[0], count_set(x))
    return _as_rows(coordinates(set_positions(x, out.shape[0]), x.shape), out)


def _triangle_indices(side: Callable[[Value, Size], Value], *args: Any, out: TensorType) -> Value:
    shape, offset = args[:2], args[2]
    inside = side(ops.sub(ops.iota(shape, 1), ops.iota(shape, 0)), offset)
    places = coordinates(set_positions(inside, out.shape[1]), shape)
    return ops.convert(ops.concat([ops.unsqueeze(x, 0) for x in places], 0), out.dtype)


rule(aten.tril_indices.default)(functools.partial(_triangle_indices, ops.le))
rule(aten.triu_indices.default)(functools.partial(_triangle_indices, ops.ge))


@rule(aten.nonzero_static)
def nonzero_static(x: Value, count: Size, fill: int, *, out: TensorType) -> Value:
    flat = set_positions(x, count)
    found = ops.lt(flat, x.type.count)
    return _as_rows([ops.select(found, at, fill) for at in coordinates(flat, x.shape)], out)


@rule(aten.masked_select)
def masked_select(x: Value, mask: Value, *, out: TensorType, define: Definer) -> Value:
    shape = ops.common_shape([x, mask])
    define(out.shape[0], count_set(mask := ops.broadcast(mask, shape)))
    flat = set_positions(mask, out.shape[0])
    return ops.gather(ops.flatten(ops.broadcast(x, shape)), [0], [flat])


@rule(aten.bincount)
def bincount(x: Value, *rest: Any, out: TensorType, check: Checker, define: Definer) -> Value:
    bins, (weights, least) = ops.convert(x, DType.i64), rest
    check(ops.ge(bins, 0), RuntimeError, "bincount only supports 1-d non-negative integral inputs.")
    define(out.shape[0], ops.maximum(ops.add(ops.reduce(bins, "max", [0]), 1), least))
    amounts = ops.as_value(1 if weights is None else weights, out.dtype)
    return ops.scatter(ops.full(out.shape, 0, out.dtype), [0], [bins], amounts, "add")


def _distinct(
    x: Value, dim: int | None, sort: bool, outs: Sequence[TensorType], define: Definer
) -> list[Value]:
    """The distinct slices across `dim`; which of them each slice is; and how often each occurs."""
    axis = 0 if dim is None else ops.axis_of(dim, x.rank)
    slices = ops.flatten(x) if dim is None else ops.move_axes(x, [axis], 0)

    def counted(number: Value) -> Size:
        define(outs[0].shape[axis], number)
        return outs[0].shape[axis]

    values, _, inverse, counts = distinct(slices, sort, counted)
    extras = [
        ops.full(out.shape, 0, out.dtype) if 0 in out.shape else ops.reshape(extra, out.shape)
        for extra, out in zip((inverse, counts), outs[1:], strict=False)
    ]
    return [ops.move_axes(values, [0], axis), *extras]


@rule(aten._unique, aten._unique2)
def unique(x: Value, *_: Any, outs: list[TensorType], define: Definer) -> list[Value]:
    return _distinct(x, None, True, outs, define)


@rule(aten.unique_dim)
def unique_dim(x: Value, dim: int, *_: Any, outs: list[TensorType], define: Definer) -> Any:
    return _distinct(x, dim, True, outs, define)


@rule(aten.unique_consecutive)
def unique_consecutive(x: Value, *settings: Any, outs: list[TensorType], define: Definer) -> Any:
    return _distinct(x, settings[2], False, outs, define)


# Histograms. Bin edges round as eager's do, since they pick bins.


Limits: TypeAlias = Sequence[float] | None


def _range(x: Value, limits: Limits, padding: float, check: Checker) -> tuple[Value, Value]:
    """The given range or else that of the data, widened by `padding` if it is a single point."""
    if limits:
        low, high = (ops.as_value(limit, DType.f64) for limit in limits)
    else:
        low, high = (ops.convert(ops.reduce(x, end, [0]), DType.f64) for end in ("min", "max"))
        empty = ops.gt(low, high)
        low, high = ops.select(empty, 0, low), ops.select(empty, 1, high)
    width = ops.sub(high, low)
    check(ops.lt(ops.absolute(width), math.inf), RuntimeError, "the range is not finite")
    check(ops.ge(width, 0), RuntimeError, "max must be larger than min")
    room = ops.select(ops.eq(width, 0), ops.as_value(padding, DType.f64), 0)
    return ops.convert(ops.sub(low, room), x.dtype), ops.convert(ops.add(high, room), x.dtype)


def _even_edges(x: Value, bins: Size, limits: Limits, check: Checker) -> Value:
    low, high = map(ops.widen, _range(x, limits, 0.5, check))
    step, places = ops.div(ops.sub(high, low), bins), ops.iota([bins + 1])
    # Eager counts from the nearer end, with a multiply-add that rounds once.
    early = ops.lt(places, (bins + 1) // 2)
    parts = ops.select(early, places, ops.sub(places, bins)), step, ops.select(early, low, high)
    steps, step, end = (ops.convert(part, DType.f64) for part in parts)
    return ops.convert(ops.add(ops.mul(steps, step), end), x.dtype)


def _tally(shape: Shape, bins: Sequence[Value], inside: Value, weights: Value) -> Value:
    zeros, weights = ops.full(shape, 0, weights.dtype), ops.select(inside, weights, 0)
    return ops.scatter(zeros, range(len(shape)), bins, weights, "add")


def _within(x: Value, low: Value, high: Value) -> Value:
    return ops.and_(ops.ge(x, low), ops.le(x, high))


def _places(x: Value, low: Value, high: Value, bins: Size) -> Value:
    return ops.div(ops.mul(ops.sub(x, low), bins), ops.sub(high, low))


@rule(aten.histc)
def histc(x: Value, bins: Size, least: float, greatest: float, *, check: Checker) -> Value:
    x = ops.flatten(x)
    low, high = _range(x, None if least == greatest else (least, greatest), 1, check)
    places, inside = _places(x, low, high, bins), _within(x, low, high)
    if x.dtype is DType.f16:  # Where eager's arithmetic overflows, it picks an arbitrary bin.
        fits = ops.and_(ops.lt(places, math.inf), ops.lt(ops.sub(high, low), math.inf))
        wide = _places(ops.widen(x), ops.widen(low), ops.widen(high), bins)
        places = ops.select(fits, ops.widen(places), wide)
    places = ops.minimum(ops.select(inside, places, 0), bins)
    return ops.convert(_tally((bins,), [places], inside, ops.as_value(1, DType.i64)), x.dtype)


def _histogram(
    columns: Sequence[Value], edges: Sequence[Value], weights: Value | None, density: bool
) -> Value:
    dtype, shape = columns[0].dtype, tuple(row.shape[0] - 1 for row in edges)
    bins, insides = [], []
    for x, row, count in zip(columns, edges, shape, strict=True):
        # The scatter clamps, which puts the last edge in the last bin.
        bins.append(ops.sub(ops.search_sorted(row, x), 1))
        insides.append(_within(x, ops.slice_axis(row, 0, 0, 1), ops.slice_axis(row, 0, count, 1)))
    weights = ops.as_value(1 if weights is None else ops.flatten(weights), dtype.compute)
    result = _tally(shape, bins, functools.reduce(ops.and_, insides), weights)
    if density:
        result = ops.div(result, ops.reduce(result, "add", range(result.rank)))
        for axis, row in enumerate(edges, -len(edges)):
            widths = ops.sub(*(ops.slice_axis(row, 0, first, shape[axis]) for first in (1, 0)))
            result = ops.div(result, along(ops.widen(widths), axis))
    return ops.convert(result, dtype)


@rule(aten.histogram.bins_tensor)
def histogram(x: Value, edges: Value, weights: Value | None, density: bool) -> tuple[Value, Value]:
    return _histogram([ops.flatten(x)], [edges], weights, density), edges


@rule(aten.histogram.bin_ct)
def even_histogram(
    x: Value, bins: Size, limits: Limits, *rest: Any, check: Checker
) -> tuple[Value, Value]:
    return histogram(x, _even_edges(ops.flatten(x), bins, limits, check), *rest)


def _columns(x: Value, count: int) -> list[Value]:
    return [ops.flatten(ops.slice_axis(x, -1, k, 1)) for k in range(count)]


@rule(aten._histogramdd_bin_edges)
def bin_edges(
    x: Value, bins: Sequence[Size], limits: Limits, *_: Any, check: Checker
) -> list[Value]:
    return [
        _even_edges(column, bins[k], limits and limits[2 * k : 2 * k + 2], check)
        for k, column in enumerate(_columns(x, len(bins)))
    ]


@rule(aten._histogramdd_from_bin_tensors)
def histogram_by_edges(x: Value, edges: Sequence[Value], *rest: Any) -> Value:
    return _histogram(_columns(x, len(edges)), edges, *rest)


@rule(aten._histogramdd_from_bin_cts)
def histogram_by_counts(
    x: Value, bins: Sequence[Size], limits: Limits, *rest: Any, check: Checker
) -> Value:
    return histogram_by_edges(x, bin_edges(x, bins, limits, check=check), *rest)
