"""Pooling."""

from collections.abc import Sequence

from rushlight.frontend.rules.contraction import per_axis
from rushlight.frontend.rules.registry import aten, rule
from rushlight.ir import ops, sizes
from rushlight.ir.graph import Value, apply
from rushlight.ir.primitives import Combiner, ReduceWindow
from rushlight.ir.sizes import Shape, Size
from rushlight.ir.types import DType, TensorType


def _windows(
    x: Value,
    out: TensorType,
    combiner: Combiner,
    window: Shape,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
) -> ReduceWindow:
    """The windows that give PyTorch's result size, which settles what `ceil_mode` adds."""
    rank = len(window)
    strides, dilations, before = (per_axis(s, rank) for s in (stride or window, dilation, padding))
    columns = x.shape[-rank:], out.shape[-rank:], window, strides, dilations, before
    after = tuple(
        sizes.maximum((count - 1) * step + (width - 1) * gap + 1 - size - margin, 0)
        for size, count, width, step, gap, margin in zip(*columns, strict=True)
    )
    return ReduceWindow(strides, dilations, before, after, window, combiner)


def _positions_of(peaks: Value, x: Value, op: ReduceWindow) -> Value:
    """Where in its plane each window's maximum lies: the first such place, or the last NaN."""
    rank = len(op.window)
    lead, space = x.rank - rank, x.shape[-rank:]
    grid = (*op.window, *peaks.shape[-rank:])
    taps, flat, inside = [], ops.full(grid, 0, DType.i64), ops.full(grid, True, DType.bool)
    for k, size in enumerate(space):
        start = ops.sub(ops.mul(ops.iota(grid, rank + k), op.strides[k]), op.before[k])
        taps.append(ops.add(start, ops.mul(ops.iota(grid, k), op.dilations[k])))
        flat = ops.add(ops.mul(flat, size), taps[-1])
        inside = ops.and_(inside, ops.and_(ops.ge(taps[-1], 0), ops.lt(taps[-1], size)))
    seen = ops.move_axes(ops.gather(x, range(lead, x.rank), taps), range(2 * rank), lead)
    window = range(lead, x.rank)
    wins = ops.and_(inside, ops.eq(seen, ops.unsqueeze(peaks, *window)))
    first = ops.reduce(ops.select(wins, flat, sizes.product(space)), "min", window)
    last_nan = ops.reduce(ops.select(ops.and_(inside, ops.ne(seen, seen)), flat, 0), "max", window)
    return ops.select(ops.ne(peaks, peaks), last_nan, first)


@rule(aten.max_pool2d_with_indices)
def max_pool(
    x: Value,
    window: Sequence[Size],
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    _ceil: bool,
    *,
    out: TensorType,
) -> tuple[Value, Value]:
    op = _windows(x, out, "max", per_axis(window, 2), stride, padding, dilation)
    peaks = ops.broadcast(apply(op, x), out.shape)
    return peaks, _positions_of(peaks, x, op)
