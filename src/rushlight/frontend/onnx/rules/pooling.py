"""Pooling, by window and over whole planes, and `MaxUnpool`."""

import functools
from collections.abc import Callable, Sequence

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, one_of, rule
from rushlight.frontend.onnx.rules import windows
from rushlight.frontend.onnx.rules.windows import Ints
from rushlight.frontend.onnx.tensors import InvalidError, RefusalError
from rushlight.ir import Shape, Size, Value, apply, sizes
from rushlight.ir.primitives import Combiner, ReduceWindow
from rushlight.ir.shapes import dense_strides
from rushlight.ops import pooling


def _pool(
    combiner: Combiner,
    x: Value,
    kernel_shape: Sequence[int],
    auto_pad: str,
    ceil_mode: int,
    *placement: Ints,
) -> tuple[ReduceWindow, Shape, Shape]:
    """The windows; how many there are; and the padding at the end, less what `ceil_mode` adds."""
    space = windows.space_of(x)
    window = windows.amounts("kernel_shape", kernel_shape, len(space), 1)
    at, counts = windows.placed(space, window, auto_pad, *placement)
    op = ReduceWindow(at.strides, at.dilations, at.before, at.after, window, combiner)
    if not ceil_mode or auto_pad in windows.SAME:
        return op, counts, at.after
    longer = tuple(size + step - 1 for size, step in zip(space, op.strides, strict=True))
    # No window starts in the padding at the end.
    starts = (
        sizes.ceil_divide(a + n, step)
        for a, n, step in zip(op.before, space, op.strides, strict=True)
    )
    counts = tuple(map(sizes.minimum, op.positions(longer, window), starts))
    return pooling.covering(op, space, counts), counts, at.after


@rule("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> list[Value]:
    op, counts, _ = _pool("max", x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    (peaks, places), space = pooling.max_pool(op, x, counts), x.shape[2:]
    if one_of("storage_order", storage_order, 0, 1):
        columns = zip(space, dense_strides(space), dense_strides(space[::-1])[::-1], strict=True)
        steps = (ops.mul(ops.rem(ops.div(places, old), n), new) for n, old, new in columns)
        places = functools.reduce(ops.add, steps)
    planes = ops.add(ops.mul(ops.iota(peaks.shape), x.shape[1]), ops.iota(peaks.shape, 1))
    return [peaks, ops.add(ops.mul(planes, sizes.product(space)), places)]


@rule("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """What `ceil_mode` adds is not padding, and is never counted, as in PyTorch and ONNX Runtime.
    ONNX's reference evaluator counts it. For dilated windows so do ONNX's tests, while no exporter
    relies on either answer, so those are refused."""
    op, counts, after = _pool("add", x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    if (
        count_include_pad
        and max(dilations or [1]) > 1
        and not all(map(sizes.known_le, op.after, after))
    ):
        raise RefusalError("count_include_pad, and dilated windows that overhang the padding")
    counted = (op.before, after) if count_include_pad else ((0,) * len(counts),) * 2
    divisor: Value | Size = sizes.product(op.window)
    if counted != (op.before, op.after):
        divisor = pooling.divisors(op, x.shape[2:], counts, *counted)
    return windows.with_space(pooling.avg_pool(op, divisor, x), counts)


def lp_norm(x: Value, p: float, total: Callable[[Value], Value]) -> Value:
    """The norm, in the compute dtype, of the elements that `total` adds up."""
    if p <= 0:
        raise InvalidError(f"its p is {p}, which is not positive")
    x = ops.widen(x)
    if p == 2:
        return ops.sqrt(total(ops.mul(x, x)))
    if p == 1:
        return total(ops.absolute(x))
    return ops.power(total(ops.power(ops.absolute(x), p)), 1 / p)


@rule("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: float = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    op, counts, _ = _pool("add", x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    norms = lp_norm(x, p, lambda powers: apply(op, powers))
    return windows.with_space(ops.convert(norms, x.dtype), counts)


@rule("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.convert(ops.mean(ops.widen(x), range(2, x.rank), keep=True), x.dtype)


@rule("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.reduce(x, "max", range(2, x.rank), keep=True)


@rule("GlobalLpPool")
def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    norms = lp_norm(x, p, lambda powers: ops.reduce(powers, "add", range(2, x.rank), keep=True))
    return ops.convert(norms, x.dtype)


@rule("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
    node: Context,
) -> Value:
    """The indices count through the whole result, and not through one plane of it."""
    space = windows.space_of(x)
    op = windows.explicit(len(space), "NOTSET", None, pads, strides)
    window = windows.amounts("kernel_shape", kernel_shape, len(space), 1)
    columns = zip(space, op.strides, window, op.before, op.after, strict=True)
    shape = [*x.shape[:2], *((n - 1) * step + width - a - b for n, step, width, a, b in columns)]
    if len(shape := node.shape(output_shape) if output_shape else shape) != x.rank:
        raise InvalidError(f"its output_shape has {len(shape)} sizes, and not {x.rank}")
    indices = ops.shape_cast(indices, x.shape)
    inside = ops.and_(ops.ge(indices, 0), ops.lt(indices, sizes.product(shape)))
    node.check(inside, IndexError, "an index is out of range")
    return pooling.unpool(x.rank, x, indices, tuple(shape), None)
