"""Makes a legalised graph static, by padding each dynamic axis to its bound.

A tensor's elements lie at the start of each axis. The padding after them may hold anything, so it
is masked before an op that would mix it in. Sizes are still known, as scalars.

XLA can pad for itself, but not the ops that take a shape as an operand, which most programs need.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rushlight import ops
from rushlight.errors import UnsupportedError
from rushlight.ir import (
    DType,
    Graph,
    Node,
    Number,
    Primitive,
    Shape,
    Size,
    TensorType,
    Value,
    apply,
    make_node,
)
from rushlight.ir import primitives as p
from rushlight.ir.composites import Sort
from rushlight.ir.control import Call, Control
from rushlight.ir.effects import Extern
from rushlight.ir.graph import attribute_to, sizes_within
from rushlight.ir.shapes import dense_strides
from rushlight.ir.sizes import known_le, product
from rushlight.targets.mlir.collectives import CrossReplica
from rushlight.targets.mlir.printer import is_static
from rushlight.targets.mlir.size_bounds import bound


@dataclass(frozen=True)
class SetSizes(Primitive):
    """The same memory with other sizes, within the same bounds."""

    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, self.shape)


@dataclass(frozen=True)
class ScatterOrDrop(p.Scatter):
    """Drops an update whose index is out of range, as StableHLO's scatter does."""


def padded(graph: Graph) -> Graph:
    """A function that takes and returns what `graph` does."""
    inputs = [Value(x.type) for x in graph.inputs]
    results, effects = _copy(graph, [*map(_to_bounds, inputs)])
    outputs = [_sized(x, like.shape) for x, like in zip(results, graph.outputs, strict=True)]
    return Graph.of(graph.symbols, inputs, outputs, effects)


def _bounds(shape: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(bound, shape))


def _sized(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else apply(SetSizes(shape), x)


def _to_bounds(x: Value) -> Value:
    return _sized(x, _bounds(x.shape))


def _region(graph: Graph) -> Graph:
    inputs = [Value(TensorType(x.dtype, _bounds(x.shape))) for x in graph.inputs]
    return Graph.of((), inputs, *_copy(graph, inputs))


def _copy(graph: Graph, operands: Sequence[Value]) -> tuple[list[Value], list[Node]]:
    renamed, effects = dict(zip(graph.inputs, operands, strict=True)), []
    for old in graph.nodes:
        given, op = [renamed[x] for x in old.operands], old.op
        if isinstance(op, Call | Extern):  # Whoever supplies its code needs the true sizes.
            given = [_sized(x, like.shape) for x, like in zip(given, old.operands, strict=True)]
            op = replace(op, body=padded(op.body)) if isinstance(op, Call) else op
        elif isinstance(op, Control):
            inner = {name: x for name, x in op.attributes().items() if isinstance(x, Graph)}
            op = replace(op, **{name: _region(x) for name, x in inner.items()})
        if isinstance(op, Control) or op.has_effect:
            node = make_node(op, *given)
            effects += [node] * op.has_effect
            results, roots = [*map(_to_bounds, node.results)], [node]
        else:
            results, roots = [_fit(_padded_op(old, given), _bounds(old.results[0].shape))], []
        attribute_to(old.source, [*roots, *(x.node for x in results)])
        renamed.update(zip(old.results, results, strict=True))
    return [renamed[x] for x in graph.outputs], effects


def _fit(x: Value, shape: Sequence[Size]) -> Value:
    """Cuts or pads the end of each axis. The bounds of equal sizes need not be equal."""
    pairs = list(zip(p.ints(x.shape), p.ints(shape), strict=True))
    for axis, (have, want) in enumerate(pairs):
        x = ops.slice_axis(x, axis, 0, min(have, want))
    return ops.pad(x, [0] * x.rank, [max(want - have, 0) for have, want in pairs])


def _is_inside(shape: Shape, starts: Shape, counts: Shape, axes: Iterable[int]) -> Value:
    tests = []
    for axis in axes:
        at = ops.unsqueeze(ops.iota([shape[axis]]), *range(1, len(shape) - axis))
        tests += [ops.le(starts[axis], at), ops.lt(at, starts[axis] + counts[axis])]
    return functools.reduce(ops.and_, tests)


def _masked(x: Value, sizes: Shape, axes: Iterable[int], fill: Number) -> Value:
    if not (dynamic := [axis for axis in axes if not isinstance(sizes[axis], int)]):
        return x
    return ops.select(_is_inside(x.shape, (0,) * x.rank, sizes, dynamic), x, fill)


def _take(x: Value, axis: int, start: Size, step: Size, count: int) -> Value:
    """`x[start + i*step]` along an axis, and anything where that is out of range."""
    if isinstance(start, int) and isinstance(step, int) and start >= 0 and step > 0:
        x = _fit(x, ops.replaced(x.shape, axis, start + count * step))
        return ops.slice_axis(x, axis, start, count, step)
    places = ops.add(ops.mul(ops.iota([count]), step), start)
    return ops.move_axes(ops.gather(x, [axis], [places]), [0], axis)


def _placed(x: Value, piece: Value, starts: Shape, counts: Shape) -> Value:
    """`x` with a piece of these true sizes written into it."""
    if is_static(counts):
        return apply(p.UpdateSlice(starts, (1,) * x.rank), x, piece)
    for axis, start in enumerate(starts):
        if isinstance(start, int):
            piece = ops.pad(piece, ops.replaced([0] * x.rank, axis, start), [0] * x.rank)
        else:
            piece = _take(piece, axis, -start, 1, bound(x.shape[axis]))
    is_inside = _is_inside(x.shape, starts, counts, range(x.rank))
    return ops.select(is_inside, _fit(piece, x.shape), x)


def _reshape(x: Value, old: Shape, new: Shape) -> Value:
    """Splits the axes into the least groups that hold as many elements before as after."""
    done = 0
    while old or new:
        ends = ((i, k) for i in range(len(old) + 1) for k in range(len(new) + 1) if i or k)
        i, k = next(
            ((i, k) for i, k in ends if product(old[:i]) == product(new[:k])), (len(old), len(new))
        )
        x = _regroup(x, done, old[:i], new[:k])
        old, new, done = old[i:], new[k:], done + k
    return x


def _regroup(x: Value, axis: int, old: Shape, new: Shape) -> Value:
    """Reshapes the axes from `axis` on. Padding on the first of them alone leaves no gaps."""
    before, after, shape = x.shape[:axis], x.shape[axis + len(old) :], _bounds(new)
    x = ops.reshape(x, (*before, product(_bounds(old)), *after))
    if is_static(old[1:] + new[1:]):
        return ops.reshape(_fit(x, (*before, product(shape), *after)), (*before, *shape, *after))
    steps = (ops.mul(ops.iota(shape, k), step) for k, step in enumerate(dense_strides(new)))
    left = functools.reduce(ops.add, steps, ops.full(shape, 0, DType.i64))
    place, stride = ops.full(shape, 0, DType.i64), 1
    for size in reversed(old[1:]):
        place = ops.add(place, ops.mul(ops.rem(left, size), stride))
        left, stride = ops.div(left, size), stride * bound(size)
    picked = ops.gather(x, [axis], [ops.add(place, ops.mul(left, stride))])
    return ops.move_axes(picked, range(len(new)), axis)


def _padded_op(node: Node, operands: list[Value]) -> Value:
    """The node's result, with at least its true sizes."""
    op, result, sizes = node.op, node.results[0], [x.shape for x in node.operands]
    shape = _bounds(result.shape)
    if isinstance(op, p.Iota):
        return ops.iota(shape, op.axis)
    attributes = tuple(sizes_within(tuple(op.attributes().values())))
    if not operands or all(map(is_static, [*sizes, attributes])):
        return apply(op, *operands)
    x, whole = operands[0], sizes[0]
    match op:
        case p.Broadcast():
            return ops.broadcast(x, shape)
        case p.ShapeCast():
            return x
        case p.Reshape():
            return _reshape(x, whole, result.shape)
        case p.Slice(starts, steps):
            for axis, (start, step, count) in enumerate(
                zip(starts, steps, result.shape, strict=True)
            ):
                if isinstance(count, int) and step == 1 and count <= bound(x.shape[axis]):
                    x = ops.slice_axis(x, axis, start, count)
                else:
                    x = _take(x, axis, start, step, bound(count))
            return x
        case p.Reverse(axes):
            for axis in axes:
                x = _take(x, axis, whole[axis] - 1, -1, shape[axis])
            return x
        case p.Pad(before):
            return _placed(ops.broadcast(operands[1], shape), x, before, whole)
        case p.Concat(axis) if not is_static(each[axis] for each in sizes[:-1]):
            x, start = _fit(x, shape), whole[axis]
            for piece, counts in zip(operands[1:], sizes[1:], strict=True):
                x = _placed(x, piece, ops.replaced([0] * x.rank, axis, start), counts)
                start += counts[axis]
            return x
        case p.UpdateSlice(starts):
            return _placed(x, operands[1], starts, sizes[1])
        case p.Gather(axes):
            pairs = zip(operands[1:], (whole[axis] for axis in axes), strict=True)
            x = apply(
                op, x, *(k if isinstance(n, int) else ops.minimum(k, n - 1) for k, n in pairs)
            )
            for size in (whole[axis] for axis in axes if not known_le(1, whole[axis])):
                x = ops.select(ops.eq(size, 0), 0, x)
            return x
        case p.Scatter(axes, combiner) if not is_static(sizes[2]):  # Its indices are clamped.
            operands[2] = _masked(operands[2], sizes[2], range(len(sizes[2])), -1)
            return apply(ScatterOrDrop(axes, combiner), *operands)
        case p.Reduce(combiner, axes):
            operands[0] = _masked(x, whole, axes, p.identity(combiner, x.dtype))
        case p.ReduceWindow(window=window, combiner=combiner):
            axes = tuple(range(x.rank - len(window), x.rank))
            operands[0] = _masked(x, whole, axes, p.identity(combiner, x.dtype))
        case p.Matmul():  # Both are masked, since zero times a NaN is not zero.
            operands = [_masked(operands[k], sizes[k], [x.rank - 1 - k], 0) for k in range(2)]
        case p.Convolution(groups=groups):
            if not is_static(sizes[1][2:] + sizes[1][:2] * (groups != 1)):
                raise _refusal(node, "a static window, and static groups")
            x = _masked(x, whole, range(1, x.rank), 0)
            x = _fit(x, ops.replaced(x.shape, 1, operands[1].shape[1] * groups))
            operands = [x, _masked(operands[1], sizes[1], [1], 0)]
        case Sort():  # It is stable and ascending, so the padding stays last.
            op = Sort(x.shape[-1], descending=False)
            operands = [_masked(x, whole, [x.rank - 1], x.dtype.limits[1])]
        case CrossReplica(exchange):
            if exchange.kind not in ("all_reduce", "rotate") and not is_static(whole[:1]):
                raise _refusal(node, "a static first axis")
            op = replace(op, shape=shape)
    return apply(op, *operands)


def _refusal(node: Node, need: str) -> UnsupportedError:
    culprit = f"{node.source.op}, at {node.source}" if node.source else "the program"
    return UnsupportedError(
        f"Rushlight cannot write these in bounded StableHLO:\n  {culprit}: it needs {need}"
    )
