"""Which primitives StableHLO has ops for, and what the others become."""

from rushlight import ops
from rushlight.ir import DType, Graph, Node, Value, apply
from rushlight.ir import primitives as p
from rushlight.ir.composites import Sort
from rushlight.ir.control import Control
from rushlight.ir.effects import AsSize
from rushlight.ir.fourier import Fourier
from rushlight.ir.pointwise import Map, Pointwise
from rushlight.passes.expansions import indexed, sorting, windows
from rushlight.passes.rewrite import Replacement
from rushlight.targets.mlir import legal, partial_ops
from rushlight.targets.mlir.collectives import CrossReplica, ReplicaId, with_collectives
from rushlight.targets.mlir.float_sizes import with_integer_sizes
from rushlight.targets.mlir.narrow_products import with_narrow_products
from rushlight.targets.mlir.padding import ScatterOrDrop, SetSizes, padded
from rushlight.targets.mlir.printer import is_static
from rushlight.targets.mlir.size_bounds import with_bounded_sizes


def legalised(graph: Graph, bounded: bool) -> Graph:
    graph = with_narrow_products(with_collectives(graph))
    if bounded:
        # The first round leaves few kinds of op to pad. A scan waits until its length is static.
        def stays(node: Node) -> bool:
            return isinstance(node.op, p.Scan) or _claims(node)

        graph = padded(legal.legalised(with_bounded_sizes(graph), "StableHLO", stays, _lower))
    else:
        graph = with_integer_sizes(graph)
    return partial_ops.with_total_ops(legal.legalised(graph, "StableHLO", _claims, _lower))


def _has_fixed_steps(op: p.Windowed) -> bool:
    window = op.window if isinstance(op, p.ReduceWindow) else ()
    groups = (op.groups,) if isinstance(op, p.Convolution) else ()
    return is_static(op.strides + op.dilations + window + groups)


class _ScaledInverse(Fourier):
    """An inverse transform that is divided by its length, as StableHLO's is."""


def _claims(node: Node) -> bool:
    match node.op:
        case Map("erf" | "trunc"):
            return False
        case Sort(count, descending):
            x = node.operands[0]
            return x.dtype in (DType.i32, DType.i64) and not descending and count == x.shape[-1]
        case p.UpdateSlice(steps=steps):
            return set(steps) <= {1}
        case p.Scan(axis=axis):
            # A window's size is an attribute, which refinement cannot fill in.
            return isinstance(node.operands[0].shape[axis], int)
        case ScatterOrDrop() | SetSizes():
            return True
        case p.Scatter():
            return indexed.is_clamped(node)
        case Fourier(length, is_inverse=is_inverse):
            return isinstance(length, int) and (
                not is_inverse or isinstance(node.op, _ScaledInverse)
            )
        case p.Windowed() as op:
            return _has_fixed_steps(op) and is_static(op.before + op.after)
    sources = p.Constant | p.Iota | p.SizeValue | AsSize | ReplicaId | CrossReplica
    return isinstance(node.op, sources | Pointwise | p.Movement | p.Reduce | p.Matmul | Control)


def _lower(node: Node) -> Replacement:
    if isinstance(node.op, p.Windowed) and _has_fixed_steps(node.op):
        return windows.padded_first(node.op, *node.operands)
    if isinstance(op := node.op, Fourier) and isinstance(op.length, int):
        return ops.mul(
            apply(_ScaledInverse(op.length, op.is_real, True), *node.operands), op.length
        )
    if isinstance(op := node.op, Sort):
        (x,) = node.operands
        if op.count == x.shape[-1]:
            return sorting.integer_keys(op, _with_one_zero(x) if x.dtype.is_float else x)
        return ops.slice_axis(apply(Sort(x.shape[-1], op.descending), x), -1, 0, op.count)
    return legal.expanded(node, loops=True)


def _with_one_zero(x: Value) -> Value:
    """`x` with its negative zeros made positive. XLA would drop an addition of zero."""
    x = ops.widen(x)
    bits = ops.bitcast(x, DType.i64 if x.dtype is DType.f64 else DType.i32)
    return ops.select(ops.eq(bits, bits.dtype.limits[0]), 0.0, x)
