"""Chooses the ranks that TOSA's ops work in.

Level 8k allows rank 6, so an op of a higher rank is done between reshapes, which cancel those of
its neighbours. A dynamic reshape takes shape operators, so those around a matmul are undone.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from rushlight import ops
from rushlight.ir import Graph, Node, Shape, Size, Value, apply, sizes
from rushlight.ir import primitives as p
from rushlight.ir.composites import ArgReduce
from rushlight.ir.pointwise import Pointwise
from rushlight.passes.rewrite import rewrite
from rushlight.passes.simplify import simplify
from rushlight.targets.mlir.emitter import long_axes
from rushlight.targets.mlir.printer import is_static
from rushlight.targets.mlir.tosa_integers import Clamp, LookUp, Rescale
from rushlight.targets.mlir.tosa_level import MAX_RANK

_Step: TypeAlias = Callable[[Value, dict[int, int]], Value]
"""Does part of an op on a folded tensor. It is told which of its axes are which of the op's."""


def with_legal_ranks(graph: Graph) -> Graph:
    if any(isinstance(x.op, p.Reshape) and not is_static(x.op.shape) for x in graph.walk()):
        graph = simplify(rewrite(graph, _sunk_reshape))
    return simplify(rewrite(graph, _folded)) if any(map(_is_high, graph.walk())) else graph


# Ranks above the level's


def _is_high(node: Node) -> bool:
    return any(x.rank > MAX_RANK for x in node.operands + node.results)


def _folded(node: Node) -> Value | None:
    if not _is_high(node) or (folded := _in_low_rank(node)) is None:
        return None
    return ops.reshape(folded, node.results[0].shape)


def _in_low_rank(node: Node) -> Value | None:
    """The elements of a node's result, in any shape."""
    operands = node.operands
    match node.op:
        case p.Constant(array=array):
            return ops.constant(array.reshape(-1))
        case p.Iota(shape, axis):
            return ops.iota(_around(shape, axis), 1)
        case Pointwise():
            return apply(node.op, *map(ops.flatten, operands))
        case p.ShapeCast():
            return operands[0]
        case p.Transpose(order):
            return _transposed(operands[0], order)
        case p.Concat(axis):
            return ops.concat([ops.reshape(x, _around(x.shape, axis)) for x in operands], 1)
        case ArgReduce(axis) as op:
            x = ops.reshape(operands[0], _around(operands[0].shape, axis))
            return apply(replace(op, axis=1), x)
        case p.Matmul():
            return apply(node.op, *(_batched(x, 2) for x in operands))
        case p.ReduceWindow(window=window):
            return apply(node.op, _batched(operands[0], len(window)))
        case Rescale() | LookUp() | Clamp():
            return apply(node.op, _batched(operands[0], 1), *operands[1:])
        case p.Broadcast() | p.Slice() | p.Pad() | p.Reverse() | p.Reduce():
            return _axis_by_axis(node)
    return None


def _around(shape: Shape, axis: int) -> Shape:
    return sizes.product(shape[:axis]), shape[axis], sizes.product(shape[axis + 1 :])


def _batched(x: Value, kept: int) -> Value:
    """With one axis before the last `kept`."""
    return ops.reshape(x, (sizes.product(x.shape[:-kept]), *x.shape[-kept:]))


def _axis_by_axis(node: Node) -> Value:
    """For the ops that treat each axis by itself."""
    op, x, shape = node.op, node.operands[0], node.results[0].shape
    if isinstance(op, p.Broadcast):
        if x.type.count == 1:  # It stays a splat.
            return ops.broadcast(ops.reshape(x, ()), [sizes.product(shape)])
        x = ops.unsqueeze(x, *range(len(shape) - x.rank))

    def step(y: Value, axes: dict[int, int]) -> Value:
        def chosen(given: Sequence[Size], others: Sequence[Size]) -> Shape:
            return tuple(given[axes[k]] if k in axes else n for k, n in enumerate(others))

        zeros = (0,) * y.rank
        match op:
            case p.Slice(starts):
                return apply(
                    p.Slice(chosen(starts, zeros), (1,) * y.rank, chosen(shape, y.shape)), y
                )
            case p.Pad(before, after):
                return ops.pad(y, chosen(before, zeros), chosen(after, zeros), node.operands[1])
            case p.Reverse():
                return ops.reverse(y, [*axes])
            case p.Reduce(combiner):
                return ops.reduce(y, combiner, axes, keep=True)
        return ops.broadcast(y, chosen(shape, y.shape))

    if isinstance(op, p.Reverse | p.Reduce):
        return _in_steps(x, op.axes, step)
    return _in_steps(x, [k for k in range(x.rank) if x.shape[k] != shape[k]], step)


def _in_steps(x: Value, axes: Sequence[int], step: _Step) -> Value:
    """Each step takes as many of `axes` as fit, and merges the axes between them."""
    while axes:
        parts = (axes[:count] for count in range(len(axes), 0, -1))
        part = next(part for part in parts if len(_groups(x.rank, part)) <= MAX_RANK)
        groups = _groups(x.rank, part)
        own = {k: group[0] for k, group in enumerate(groups) if group[0] in part}
        y, shape = step(_merged(x, groups), own), list(x.shape)
        for k, axis in own.items():
            shape[axis] = y.shape[k]
        x, axes = ops.reshape(y, shape), axes[len(part) :]
    return x


def _groups(rank: int, alone: Sequence[int]) -> list[list[int]]:
    runs = itertools.groupby(range(rank), lambda axis: axis if axis in alone else None)
    return [[*run] for _, run in runs]


def _merged(x: Value, groups: Sequence[Sequence[int]]) -> Value:
    return ops.reshape(x, [sizes.product(x.shape[axis] for axis in group) for group in groups])


def _transposed(x: Value, order: Sequence[int]) -> Value:
    """Each step brings as many axes as it can to their places, and leaves the others in order."""
    long = long_axes(x.shape)
    order = [long.index(axis) for axis in order if axis in long]
    x = ops.reshape(x, [x.shape[axis] for axis in long])
    while order != sorted(order):
        steps = ([*order[:count], *sorted(order[count:])] for count in range(x.rank, 0, -1))
        step = next(step for step in steps if len(_runs(step)) <= MAX_RANK)
        runs = _runs(step)
        moved = ops.transpose(_merged(x, sorted(runs)), [*map(sorted(runs).index, runs)])
        x = ops.reshape(moved, [x.shape[axis] for axis in step])
        order = [*map(step.index, order)]
    return x


def _runs(order: Sequence[int]) -> list[list[int]]:
    """The groups of axes that are neighbours both before and after a transpose."""
    runs = itertools.groupby(enumerate(order), lambda pair: pair[1] - pair[0])
    return [[axis for _, axis in run] for _, run in runs]


# Dynamic reshapes


def _sunk_reshape(node: Node) -> Value | None:
    """PyTorch merges the batch axes before a matmul, and splits them after it and its bias. This
    moves the merge past those ops, until it meets the split."""
    if isinstance(node.op, p.Matmul):
        operands = node.operands[:1] if node.results[0].rank == 2 else node.operands
    elif isinstance(node.op, Pointwise):
        operands = node.operands
    elif isinstance(node.op, Rescale | LookUp | Clamp) and node.results[0].rank > 1:
        operands = node.operands[:1]
    else:
        return None
    batch = next(filter(None, map(_merged_batch, operands)), None)
    unmerged = [y for x in operands if batch and (y := _unmerged(x, batch))]
    if len(unmerged) < len(operands):
        return None
    for other in node.operands[len(operands) :]:
        leading = unmerged[0].shape[:-2] if isinstance(node.op, p.Matmul) else ()
        unmerged.append(ops.broadcast(other, (*leading, *other.shape)))
    return ops.reshape(apply(node.op, *unmerged), node.results[0].shape)


def _merged_batch(x: Value) -> Shape | None:
    """The axes that a dynamic reshape has merged into the first of `x`."""
    if not isinstance(x.op, p.Reshape) or is_static(x.shape):
        return None
    old = x.operands[0].shape
    batch, rest = old[: len(old) - x.rank + 1], old[len(old) - x.rank + 1 :]
    is_merge = x.rank < len(old) and x.shape == (sizes.product(batch), *rest)
    return batch if is_merge and len(long_axes(batch)) > 1 else None


def _unmerged(x: Value, batch: Shape) -> Value | None:
    """`x` with these axes in place of its first, if that takes no reshape."""
    if _merged_batch(x) == batch:
        return x.operands[0]
    if isinstance(x.op, p.Broadcast):
        small = x.operands[0]
        if small.rank < x.rank or small.shape[0] == 1:
            return ops.broadcast(small, (*batch, *x.shape[1:]))
    return None
