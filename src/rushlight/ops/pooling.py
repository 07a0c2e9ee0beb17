"""Pooling over the last axes, and its gradients. `counts` is the result's size along each."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from rushlight import ops
from rushlight.ir import DType, Shape, Size, Value, apply, sizes
from rushlight.ir.primitives import Combiner, ReduceWindow
from rushlight.ir.shapes import dense_strides
from rushlight.ops.windows import along, interleave, polyphase, spread, take, untake, window_taps


def covering(op: ReduceWindow, space: Shape, counts: Shape) -> ReduceWindow:
    """`op`, with as much padding at the far end as `counts` windows need."""
    columns = space, counts, op.window, op.strides, op.dilations, op.before
    needed = tuple(
        sizes.maximum((count - 1) * step + (width - 1) * gap + 1 - size - padding, 0)
        for size, count, width, step, gap, padding in zip(*columns, strict=True)
    )
    return replace(op, after=needed)


def _adaptive_taps(size: Size, count: Size) -> tuple[Value, Value]:
    """`[width, count]` positions, for the widest window; and where each window ends."""
    width = sizes.divide_exactly(size, count)
    width = sizes.ceil_divide(size, count) + 1 if width is None else width
    scaled = ops.mul(ops.iota([count]), size)
    ends = ops.div(ops.add(scaled, size + count - 1), count)
    return ops.add(ops.iota([width, 1]), ops.div(scaled, count)), ends


# Maxima


def _on_grid(taps: Sequence[Value]) -> list[Value]:
    """Each axis's `[width, count]` taps, ready to broadcast to `[*widths, *counts]`."""
    rank = len(taps)
    return [
        ops.unsqueeze(tap, *(axis for axis in range(2 * rank) if axis % rank != k))
        for k, tap in enumerate(taps)
    ]


def _patches(x: Value, taps: Sequence[Value]) -> Value:
    """The elements of each window, as `[*batch, *widths, *counts]`."""
    lead = x.rank - len(taps)
    picked = ops.gather(x, range(lead, x.rank), _on_grid(taps))
    return ops.move_axes(picked, range(2 * len(taps)), lead)


def _positions_of(peaks: Value, x: Value, taps: Sequence[Value]) -> Value:
    """Where in its plane each window's maximum lies: the first such place, or the last NaN."""
    window = range(x.rank - len(taps), x.rank)
    space, patches = x.shape[window.start :], _patches(x, taps)
    flat, inside = ops.as_value(0, DType.i64), ops.as_value(True, DType.bool)
    for tap, size in zip(_on_grid(taps), space, strict=True):
        flat = ops.add(ops.mul(flat, size), tap)
        inside = ops.and_(inside, ops.and_(ops.ge(tap, 0), ops.lt(tap, size)))
    return _argmax(peaks, patches, flat, inside, window, sizes.product(space))


def _argmax(
    peaks: Value, patches: Value, flat: Value, inside: Value, window: range, area: Size
) -> Value:
    wins = ops.and_(inside, ops.eq(patches, ops.unsqueeze(peaks, *window)))
    first = ops.reduce(ops.select(wins, flat, area), "min", window)
    is_nan = ops.and_(inside, ops.ne(patches, patches))
    last_nan = ops.reduce(ops.select(is_nan, flat, 0), "max", window)
    return ops.select(ops.ne(peaks, peaks), last_nan, first)


def max_pool(op: ReduceWindow, x: Value, counts: Shape) -> tuple[Value, Value]:
    """The maxima, and the flat position of each in its plane."""
    peaks = ops.broadcast(apply(op, x), (*x.shape[: -len(counts)], *counts))
    taps = list(map(window_taps, counts, op.window, op.strides, op.dilations, op.before))
    return peaks, _positions_of(peaks, x, taps)


def adaptive_max_pool(x: Value, counts: Shape) -> tuple[Value, Value]:
    windows = map(_adaptive_taps, x.shape[-len(counts) :], counts)
    # A narrower window reads its last element again, which changes no maximum.
    taps = [ops.minimum(positions, ops.sub(ends, 1)) for positions, ends in windows]
    peaks = ops.reduce(_patches(x, taps), "max", range(x.rank - len(counts), x.rank))
    return peaks, _positions_of(peaks, x, taps)


def _fractional_taps(shift: Value, size: Size, width: Size, count: Size) -> Value:
    """`[planes, width, count]` positions, from each plane's random shift."""
    places, room = ops.iota([count]), size - width
    step = ops.div(ops.as_value(room, shift.dtype), sizes.maximum(count - 1, 1))
    ahead = ops.add(ops.convert(places, shift.dtype), shift)
    starts = ops.sub(*(ops.convert(ops.mul(x, step), DType.i64) for x in (ahead, shift)))
    return ops.add(ops.select(ops.eq(places, count - 1), room, starts), ops.iota([width, 1]))


def fractional_max_pool(x: Value, counts: Shape, window: Shape, samples: Value) -> list[Value]:
    rank, shape = len(counts), (*x.shape[: -len(counts)], *counts)
    planes, space = sizes.product(x.shape[:-rank]), x.shape[-rank:]
    samples = ops.slice_axis(samples, 0, 0, sizes.product(x.shape[: -rank - 1]))
    samples, taps = ops.reshape(samples, (planes, 1, rank)), []
    for k, geometry in enumerate(zip(space, window, counts, strict=True)):
        # In two dimensions the width takes the first sample, and in three the last.
        tap = _fractional_taps(ops.slice_axis(samples, 2, 1 - k if rank == 2 else k, 1), *geometry)
        taps.append(ops.unsqueeze(tap, *(1 + axis for axis in range(2 * rank) if axis % rank != k)))
    flat = functools.reduce(ops.add, map(ops.mul, taps, dense_strides(space)))
    x, axes = ops.reshape(x, (planes, sizes.product(space))), range(1, rank + 1)
    patches = ops.gather(x, [0, 1], [ops.iota(flat.shape), flat])
    peaks = ops.reduce(patches, "max", axes)
    positions = _argmax(peaks, patches, flat, ops.as_value(True, DType.bool), axes, x.shape[1])
    return [ops.reshape(peaks, shape), ops.reshape(positions, shape)]


def unpool(rank: int, x: Value, positions: Value, shape: Shape, how: Combiner | None) -> Value:
    """Zeros of this shape, with the elements of `x` at their positions in each plane."""
    planes = sizes.product(shape[:-rank])
    rows = planes, sizes.product(x.shape[-rank:])
    zeros = ops.full((planes, sizes.product(shape[-rank:])), 0, x.dtype)
    indices = ops.iota(rows), ops.reshape(positions, rows)
    return ops.reshape(ops.scatter(zeros, [0, 1], indices, ops.reshape(x, rows), how), shape)


# Averages


def divisors(op: ReduceWindow, space: Shape, counts: Shape, before: Shape, after: Shape) -> Value:
    """How many elements each window covers, of the operand and of this much of its padding."""
    lengths = []
    for k in range(-len(space), 0):
        starts = ops.sub(ops.mul(ops.iota([counts[k]]), op.strides[k]), op.before[k])
        first, end = (
            ops.maximum(ops.sub(-before[k], starts), 0),
            ops.sub(space[k] + after[k], starts),
        )
        if (gap := op.dilations[k]) != 1:
            first, end = (ops.div(ops.add(n, gap - 1), gap) for n in (first, end))
        lengths.append(along(ops.sub(ops.minimum(end, op.window[k]), first), k))
    return functools.reduce(ops.mul, lengths)


def _divided(x: Value, divisor: Value | Size) -> Value:
    return ops.div(x, ops.as_value(divisor, x.dtype))


def avg_pool(op: ReduceWindow, divisor: Value | Size, x: Value) -> Value:
    return ops.convert(_divided(apply(op, ops.widen(x)), divisor), x.dtype)


def avg_pool_backward(op: ReduceWindow, divisor: Value | Size, grad: Value, x: Value) -> Value:
    """One axis at a time: each position sums the shares of the windows that cover it."""
    shares = _divided(ops.widen(grad), divisor)
    for axis in range(-len(op.window), 0):
        width, size = op.window[axis], x.shape[axis]
        if (runs := polyphase(op, axis, width)) is None:
            shares = sliding_sums(spread(shares, axis, op, width, size), axis, width)
            continue
        count, parts = sizes.ceil_divide(size, op.strides[axis]), []
        for run in runs:
            sums = ops.full(ops.replaced(shares.shape, axis, count), 0, shares.dtype)
            sums = (
                sliding_sums(run.image(shares, axis, count), axis, run.taps) if run.taps else sums
            )
            phases = ops.replaced(sums.shape, axis, count, run.phases)
            parts.append(ops.broadcast(ops.unsqueeze(sums, axis), phases))
        shares = interleave(parts, axis, size)
    return ops.convert(shares, x.dtype)


def sliding_sums(x: Value, axis: int, width: Size) -> Value:
    """The sum of each `width` neighbours along an axis, which is counted from the end."""
    ones, none = (1,) * -axis, (0,) * -axis
    return (
        x
        if width == 1
        else apply(ReduceWindow(ones, ones, none, none, (width, *ones[1:]), "add"), x)
    )


def _adaptive_shares(size: Size, count: Size, axis: int) -> tuple[Value, Value, Value]:
    """The taps; then, lined up with `axis`, which lie in their window, and each window's length."""
    taps, ends = _adaptive_taps(size, count)
    lengths = ops.sub(ends, ops.div(ops.mul(ops.iota([count]), size), count))
    return taps, along(ops.lt(taps, ends), axis), along(lengths, axis)


def adaptive_avg_pool(x: Value, counts: Shape) -> Value:
    dtype, x = x.dtype, ops.widen(x)
    for axis, count in enumerate(counts, -len(counts)):
        size = x.shape[axis]
        if (width := sizes.divide_exactly(size, count)) is not None:
            x = ops.mean(ops.reshape(x, ops.replaced(x.shape, axis, count, width)), [axis])
        else:
            taps, counted, lengths = _adaptive_shares(size, count, axis)
            patches = ops.select(counted, take(x, axis, taps), 0)
            x = _divided(ops.reduce(patches, "add", [axis - 1]), lengths)
    return ops.convert(x, dtype)


def adaptive_avg_pool_backward(rank: int, grad: Value, x: Value) -> Value:
    grad = ops.widen(grad)
    for axis in range(-rank, 0):
        taps, counted, lengths = _adaptive_shares(x.shape[axis], grad.shape[axis], axis)
        shares = ops.select(counted, ops.unsqueeze(_divided(grad, lengths), axis - 1), 0)
        grad = untake(shares, axis, taps, x.shape[axis])
    return ops.convert(grad, x.dtype)
