"""Brings convolutions and pools to the forms that TOSA's ops take, within level 8k."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from rushlight import ops
from rushlight.ir import DType, Value, apply, sizes
from rushlight.ir import primitives as p
from rushlight.passes.expansions import (
    windows,
)
from rushlight.targets.mlir.narrow_products import (
    NarrowConvolution,
    widened,
)
from rushlight.targets.mlir.printer import is_static
from rushlight.targets.mlir.tosa_level import MAX_KERNEL, MAX_STRIDE

_MOST_GROUPS = 64
"""A convolution with more groups becomes one batched matmul, not one op for each group."""


def has_window_op(op: p.Windowed, operands: Sequence[Value]) -> bool:
    x, *weight = operands
    is_max = isinstance(op, p.ReduceWindow) and op.combiner == "max"
    is_narrow = isinstance(op, NarrowConvolution) or (
        is_max and x.dtype in (DType.i8, DType.f16, DType.bf16)
    )
    if not (x.dtype is DType.f32 or is_narrow) or not is_static(op.strides + op.dilations):
        return False
    if isinstance(op, p.ReduceWindow):
        plain = set(op.dilations) == {1} and is_static(op.window)
        return plain and len(op.window) <= 2 and op.combiner in ("add", "max")
    assert isinstance(op, p.Convolution)
    if len(op.strides) > 3 or not is_static(weight[0].shape[2:]):
        return False
    depthwise = weight[0].shape[1] == 1 and len(op.strides) <= 2
    return depthwise or (isinstance(op.groups, int) and op.groups <= _MOST_GROUPS)


def is_depthwise(op: p.Convolution, weight: Value) -> bool:
    return op.groups != 1 and weight.shape[1] == 1 and len(op.strides) == 2


def window_step(op: p.Windowed, operands: Sequence[Value]) -> Value | None:
    """One step towards TOSA's form, in which the last window ends where the padding does."""
    if not has_window_op(op, operands):
        return None
    x, *weight = operands
    rank = len(op.strides)
    window = _window(op, weight)
    if rank == 1:
        return windows.in_two_dimensions(op, *operands)
    grouped = isinstance(op, p.Convolution) and op.groups != 1 and not is_depthwise(op, weight[0])
    if grouped and isinstance(op, p.Convolution) and isinstance(op.groups, int):
        return windows.group_by_group(op, op.groups, *operands)
    space = x.shape[-rank:]
    counts = op.positions(space, window)
    columns = zip(counts, op.strides, window, op.dilations, op.before, space, op.after, strict=True)
    spare = [
        before + size + after - (count - 1) * step - (width - 1) * gap - 1
        for count, step, width, gap, before, size, after in columns
    ]
    padded = set(op.before + op.after) != {0}
    reaches = [width * gap for width, gap in zip(window, op.dilations, strict=True)]
    too_wide, too_far = _beyond(reaches, MAX_KERNEL), _beyond(op.strides, MAX_STRIDE)
    if padded and (too_wide or too_far or not _takes_padding(op, window, spare)):
        return windows.padded_first(op, *operands)
    if too_wide:
        return _in_parts(op, too_wide[0], *operands)
    if too_far:
        return _closed_up(op, too_far[0], *operands)
    if set(spare) == {0}:
        return None
    after = tuple(sizes.maximum(n - cut, 0) for n, cut in zip(op.after, spare, strict=True))
    for k in range(-rank, 0):
        x = ops.slice_axis(x, k, 0, x.shape[k] - spare[k] + op.after[k] - after[k])
    trimmed = apply(replace(op, after=after), x, *weight)
    return ops.shape_cast(trimmed, trimmed.shape[:-rank] + counts)


def _takes_padding(op: p.Windowed, window: sizes.Shape, spare: Sequence[sizes.Size]) -> bool:
    """An average leaves its padding out of the count; a maximum's must be less than a window."""
    if not is_static((*op.before, *op.after, *spare)) or _beyond(op.before + op.after, MAX_KERNEL):
        return False
    if not isinstance(op, p.ReduceWindow):
        return True
    pairs = zip(op.before + op.after, window * 2, strict=True)
    return op.combiner == "max" and all(sizes.known_le(n + 1, width) for n, width in pairs)


def _window(op: p.Windowed, weight: Sequence[Value]) -> sizes.Shape:
    return op.window if isinstance(op, p.ReduceWindow) else weight[0].shape[2:]


def _beyond(numbers: Sequence[sizes.Size], limit: int) -> list[int]:
    """The axes, counted from the end, whose numbers exceed a limit."""
    return [k for k, number in enumerate(p.ints(numbers), -len(numbers)) if number > limit]


def _in_parts(op: p.Windowed, axis: int, x: Value, *rest: Value) -> Value:
    """An unpadded window that is too wide for the level, as several that share out its taps."""
    if isinstance(op, NarrowConvolution) and x.dtype.is_float:  # Its sum must be rounded once.
        return widened(op, x, *rest)
    window = _window(op, rest)
    width, gap = p.ints([window[axis], op.dilations[axis]])
    count = op.positions(x.shape[-len(window) :], window)[axis]
    most, parts = max(MAX_KERNEL // gap, 1), []
    for first in range(0, width, most):
        taps = min(most, width - first)
        length = (count - 1) * op.strides[axis] + (taps - 1) * gap + 1
        own = replace(op, dilations=ops.replaced(op.dilations, axis, gap if taps > 1 else 1))
        if isinstance(own, p.ReduceWindow):
            own = replace(own, window=ops.replaced(window, axis, taps))
        weight = [ops.slice_axis(y, axis, first, taps) for y in rest[:1]]
        bias = rest[1:] if first == 0 else ()
        part = apply(own, ops.slice_axis(x, axis, first * gap, length), *weight, *bias)
        parts.append(ops.shape_cast(part, ops.replaced(part.shape, axis, count)))
    combiner = op.combiner if isinstance(op, p.ReduceWindow) else "add"
    return functools.reduce(functools.partial(ops.pointwise, combiner), parts)


def _closed_up(op: p.Windowed, axis: int, x: Value, *rest: Value) -> Value:
    """Unpadded windows whose stride is too long for the level, without what lies between them."""
    window = _window(op, rest)
    count = op.positions(x.shape[-len(window) :], window)[axis]
    span = (window[axis] - 1) * op.dilations[axis] + 1
    if count == 1:
        x = ops.slice_axis(x, axis, 0, span)
    else:
        starts, offsets = (ops.iota([count, span], k) for k in (0, 1))
        places = ops.flatten(ops.add(ops.mul(starts, op.strides[axis]), offsets))
        x = ops.move_axes(ops.gather(x, [axis], [places]), [0], x.rank + axis)
    result = apply(replace(op, strides=ops.replaced(op.strides, axis, span)), x, *rest)
    return ops.shape_cast(result, ops.replaced(result.shape, axis, count))
