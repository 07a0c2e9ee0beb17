"""Restates scatters so that they write whole slices, of the tensor itself and not of a view of it.
A consumer can then update a KV cache in place."""

from collections.abc import Sequence

from rushlight import ops
from rushlight.ir import DType, Graph, Node, Size, Value, apply
from rushlight.ir import primitives as p
from rushlight.passes.rewrite import Maker, rewrite, substituted


def with_slice_scatters(graph: Graph) -> Graph:
    if not any(isinstance(node.op, p.Scatter) for node in graph.walk()):
        return graph
    makers = {old: new for node in graph.nodes for old, new in _through_view(node).items()}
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


def _through_view(node: Node) -> dict[Node, Maker]:
    """`x[k].index_copy_(...)` takes a part of `x`, scatters into that and puts it back. This makes
    `k` a further index of each scatter."""
    if not isinstance(op := node.op, p.UpdateSlice):
        return {}
    (x, part), scatters = node.operands, list[Node]()
    shape = part.shape
    while part.node and isinstance(part.op, p.Reshape | p.Scatter):
        scatters += [part.node] * isinstance(part.op, p.Scatter)
        part = part.operands[0]
    if part.op != p.Slice(op.starts, op.steps, shape) or part.operands[0] is not x:
        return {}
    long, wholes = _long(shape), list[Value]()
    lengths = [[x.shape[k] for k in long], [shape[k] for k in long]]
    lengths += [[n for n in each.results[0].shape if n != 1] for each in scatters]
    if not scatters or any(each != lengths[0] for each in lengths):
        return {}

    def scatter(old: Node) -> Maker:
        inner, view = old.op, old.results[0].shape
        assert isinstance(inner, p.Scatter)
        outer = dict(zip(_long(view), long, strict=True))

        def make(operands: Sequence[Value]) -> list[Value]:
            whole, updates, *indices = operands
            picked = indices[0].shape
            at = {
                k: ops.full(picked, n, DType.i64) for k, n in enumerate(op.starts) if k not in long
            }
            at |= {outer[k]: i for k, i in zip(inner.axes, indices, strict=True) if k in outer}
            axes = sorted(at)
            updates = ops.reshape(updates, picked + p.without(x.shape, axes))
            whole = wholes[-1] if wholes else whole
            wholes.append(ops.scatter(whole, axes, [at[k] for k in axes], updates, inner.combiner))
            return [ops.reshape(apply(p.Slice(op.starts, op.steps, shape), wholes[-1]), view)]

        return (x, *old.operands[1:]), make

    return {node: ((), lambda _: wholes[-1:]), **{old: scatter(old) for old in scatters}}
