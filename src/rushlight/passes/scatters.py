"""Restates scatters and updates so that they write whole slices, to a tensor itself and not to a
view of it. A consumer can then update a KV cache in place."""

from collections.abc import Sequence

from rushlight import ops
from rushlight.ir import DType, Graph, Node, Size, Value, apply
from rushlight.ir import primitives as p
from rushlight.passes.rewrite import Maker, rewrite, substituted


def with_slice_scatters(graph: Graph) -> Graph:
    if not any(isinstance(node.op, p.Scatter | p.UpdateSlice) for node in graph.walk()):
        return graph
    makers: dict[Node, Maker] = {}
    for node in reversed(graph.nodes):
        if makers.keys().isdisjoint(found := _through_view(node)):
            makers |= found
    return rewrite(substituted(graph, makers), _of_whole_axes)


def _unbroadcast(index: Value, axis: int) -> Value | None:
    """The index without one of its axes, if it is the same all along that."""
    shape = p.without(index.shape, [axis])
    if isinstance(index.op, p.Iota) and index.op.axis != axis:
        return ops.iota(shape, index.op.axis - (index.op.axis > axis))
    small = index.operands[0] if isinstance(index.op, p.Broadcast) else index
    aligned = (1,) * (index.rank - small.rank) + small.shape
    if aligned[axis] != 1:
        return None
    return ops.broadcast(ops.reshape(small, p.without(aligned, [axis])), shape)


def _of_whole_axes(node: Node) -> Value | None:
    """`Tensor.scatter` has an index for every axis. One that only counts along all of its axis,
    while the others stand still, makes that an axis of the slices."""
    if not isinstance(op := node.op, p.Scatter) or len(op.axes) == 1:
        return None
    x, updates, *indices = node.operands
    for axis, index in zip(op.axes, indices, strict=True):
        if not isinstance(index.op, p.Iota) or index.shape[index.op.axis] != x.shape[axis]:
            continue
        along, axes = index.op.axis, [k for k in op.axes if k != axis]
        others = [_unbroadcast(indices[op.axes.index(k)], along) for k in axes]
        if None not in others:
            place = index.rank - 1 + sum(k not in axes for k in range(axis))
            moved = ops.move_axes(updates, [along], place)
            return ops.scatter(x, axes, [*filter(None, others)], moved, op.combiner)
    return None


def _long(shape: Sequence[Size]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _is_movable(write: Node) -> bool:
    """Whether a write takes all of each axis of size 1, so that those can be left out."""
    view, new = write.operands[0].shape, write.operands[1].shape
    if isinstance(write.op, p.Scatter):
        return 1 not in (view[axis] for axis in write.op.axes)
    return all(count == 1 for size, count in zip(view, new, strict=True) if size == 1)


def _through_view(node: Node) -> dict[Node, Maker]:
    """A write to `x[k]` takes a part of `x`, updates that and puts it back. This makes `k` a
    further index of each update."""
    if not isinstance(op := node.op, p.UpdateSlice):
        return {}
    (x, part), writes = node.operands, list[Node]()
    taken = p.Slice(op.starts, op.steps, part.shape)
    while part.node and isinstance(part.op, p.Reshape | p.Scatter | p.UpdateSlice):
        writes += [] if isinstance(part.op, p.Reshape) else [part.node]
        part = part.operands[0]
    if not writes or part.op != taken or part.operands[0] is not x:
        return {}
    kept = [x.shape[axis] for axis in _long(taken.shape)]
    shapes = [taken.shape, *(write.results[0].shape for write in writes)]
    if any([size for size in shape if size != 1] != kept for shape in shapes):
        return {}
    if not all(map(_is_movable, writes)):
        return {}
    wholes: list[Value] = []

    def moved(write: Node) -> Maker:
        def make(operands: Sequence[Value]) -> list[Value]:
            whole, *rest = operands
            wholes.append(_on_whole(write, taken, wholes[-1] if wholes else whole, *rest))
            return [ops.reshape(apply(taken, wholes[-1]), write.results[0].shape)]

        return (x, *write.operands[1:]), make

    return {node: ((), lambda _: wholes[-1:]), **{write: moved(write) for write in writes}}


def _on_whole(write: Node, taken: p.Slice, x: Value, new: Value, *indices: Value) -> Value:
    """What `write` does to a part of `x`, which has whole axes but for those of size 1."""
    op = write.op
    outer = dict(zip(_long(write.results[0].shape), _long(taken.shape), strict=True))
    if isinstance(op, p.UpdateSlice):
        starts, steps, shape = [*taken.starts], [*taken.steps], [*taken.shape]
        for k, axis in outer.items():
            starts[axis], steps[axis], shape[axis] = op.starts[k], op.steps[k], new.shape[k]
        return apply(p.UpdateSlice((*starts,), (*steps,)), x, ops.reshape(new, shape))
    assert isinstance(op, p.Scatter)
    picked, units = indices[0].shape, [k for k, size in enumerate(taken.shape) if size == 1]
    at = {axis: ops.full(picked, taken.starts[axis], DType.i64) for axis in units}
    at |= {outer[k]: index for k, index in zip(op.axes, indices, strict=True)}
    axes = sorted(at)
    new = ops.reshape(new, picked + p.without(x.shape, axes))
    return ops.scatter(x, axes, [at[axis] for axis in axes], new, op.combiner)
