"""Expands strided slices, slice updates, gathers and scatters into their simplest forms."""

import functools
from collections.abc import Sequence

from rushlight import ops
from rushlight.ir import DType, Node, Size, Value, apply, sizes
from rushlight.ir import primitives as p
from rushlight.ir.pointwise import Map


def _pad_axis(x: Value, axis: int, before: Size, after: Size) -> Value:
    none = [0] * x.rank
    return ops.pad(x, ops.replaced(none, axis, before), ops.replaced(none, axis, after))


def strided_slice(op: p.Slice, x: Value) -> Value | None:
    """Fold each strided axis into rows one step long, and take the first of each."""
    if set(op.steps) <= {1}:
        return None
    for axis, (start, step, count) in enumerate(zip(op.starts, op.steps, op.shape, strict=True)):
        if step == 1 or count == 1:
            x = ops.slice_axis(x, axis, start, count)
            continue
        if not sizes.known_le(start + count * step, x.shape[axis]):
            x = _pad_axis(x, axis, 0, step - 1)
        x = ops.slice_axis(x, axis, start, count * step)
        rows = ops.reshape(x, ops.replaced(x.shape, axis, count, step))
        x = ops.reshape(ops.slice_axis(rows, axis + 1, 0, 1), ops.replaced(x.shape, axis, count))
    return x


def _among_zeros(x: Value, axis: int, start: Size, step: Size, size: Size) -> Value:
    """`x` among zeros, at `start + i*step` along an axis of this size."""
    count = x.shape[axis]
    if step != 1 and count != 1:
        rows = _pad_axis(ops.unsqueeze(x, axis + 1), axis + 1, 0, step - 1)
        x = ops.reshape(rows, ops.replaced(x.shape, axis, count * step))
        x = ops.slice_axis(x, axis, 0, sizes.maximum((count - 1) * step + 1, 0))
    x = _pad_axis(x, axis, start, size - start - x.shape[axis])
    return ops.shape_cast(x, ops.replaced(x.shape, axis, size))


def update_slice(op: p.UpdateSlice, x: Value, update: Value) -> Value:
    columns = enumerate(zip(op.starts, op.steps, update.shape, strict=True))
    partial = [(axis, *rest) for axis, rest in columns if rest != (0, 1, x.shape[axis])]
    match partial:
        case []:
            return update
        case [(axis, start, 1, count)]:
            spans = (0, start), (start + count, x.shape[axis] - start - count)
            if all(length == 0 or sizes.known_le(1, length) for _, length in spans):
                first, last = (ops.slice_axis(x, axis, *span) for span in spans)
                return ops.shape_cast(ops.concat([first, update, last], axis), x.shape)
    masks = []
    for axis, start, step, count in partial:
        update = _among_zeros(update, axis, start, step, x.shape[axis])
        mask = _among_zeros(ops.full([count], True, DType.bool), 0, start, step, x.shape[axis])
        masks.append(ops.unsqueeze(mask, *range(1, x.rank - axis)))
    return ops.select(functools.reduce(ops.and_, masks), update, x)


def _indices(node: Node) -> list[tuple[Value, Size]]:
    """The indices of a gather or a scatter, each with the size of its axis."""
    assert isinstance(node.op, p.Gather | p.Scatter)
    axes, shape = node.op.axes, node.operands[0].shape
    return list(zip(node.operands[-len(axes) :], (shape[axis] for axis in axes), strict=True))


def as_size(x: Value) -> Size | None:
    x = x.operands[0] if isinstance(x.op, p.Broadcast) else x
    if isinstance(x.op, p.SizeValue):
        return x.op.size
    return number if isinstance(number := ops.uniform(x), int) else None


def _is_within(index: Value, size: Size) -> bool:
    while isinstance(index.op, p.Broadcast | p.Reshape | p.ShapeCast | p.Transpose):
        index = index.operands[0]
    match index.op, index.operands:
        case p.Iota(shape, axis), _:
            return sizes.known_le(shape[axis], size)
        case Map("max"), (inner, least) if inner.op == Map("min") and ops.uniform(least) == 0:
            return as_size(inner.operands[1]) == size - 1
    return False


def is_clamped(node: Node) -> bool:
    """Whether a target can take the indices of a gather or a scatter as they are."""
    return all(_is_within(index, size) for index, size in _indices(node))


def clamp(index: Value, size: Size) -> Value:
    return index if _is_within(index, size) else ops.maximum(ops.minimum(index, size - 1), 0)


def clamped(node: Node) -> Value | None:
    if is_clamped(node):
        return None
    indices = [clamp(index, size) for index, size in _indices(node)]
    return apply(node.op, *node.operands[: -len(indices)], *indices)


def as_rows(node: Node, axes: Sequence[int]) -> tuple[Value, Value]:
    """The first operand as a matrix whose rows are what the indices pick, and the rows' numbers."""
    x, pairs = node.operands[0], _indices(node)
    numbers = pairs[0][0]
    if len(pairs) > 1:
        numbers = clamp(*pairs[0])
        for index, size in pairs[1:]:
            numbers = ops.add(ops.mul(numbers, size), clamp(index, size))
    count = sizes.product(size for _, size in pairs)
    rows = ops.reshape(ops.move_axes(x, axes, 0), (count, sizes.product(p.without(x.shape, axes))))
    return rows, ops.reshape(clamp(numbers, count), [numbers.type.count])


def gather_rows(node: Node, axes: Sequence[int]) -> Value:
    """Any gather, as one that picks a list of rows from a matrix."""
    rows, numbers = as_rows(node, axes)
    return ops.reshape(ops.gather(rows, [0], [numbers]), node.results[0].shape)
