"""Lowers block-sparse attention and its gradient to the nests of the dense ones."""

from __future__ import annotations

import math

from rushlight.ir import Axis, DType, Node, Shape, Value
from rushlight.ir.sparse_attention import BlockSparse
from rushlight.loops.attention import Backward, matrices
from rushlight.loops.builder import NestBuilder, converted, strides_like
from rushlight.loops.expressions import Apply, Literal
from rushlight.loops.inlining import fused_scores
from rushlight.loops.nests import AttentionNest, Blocks, axes_over


def _blocks(nests: NestBuilder, op: BlockSparse, visible: Value, index: Shape) -> Blocks:
    batch, head, query, key = index
    place = batch, head, query // op.rows, key // op.columns
    return Blocks(op.rows, op.columns, nests.stored(visible).at(place))


def sparse_attention(nests: NestBuilder, op: BlockSparse, node: Node, keep_log_sums: bool) -> None:
    (scores, value, visible), (result, log_sums) = node.operands, node.results
    product, read = fused_scores(scores), nests.elements.read
    assert product is not None
    (query, key), (axes, index) = product.operands, axes_over(result.shape, "i")
    (batch, head, *_), (query_axis, value_axis) = index, axes[-2:]
    key_axis, depth_axis = Axis("r0", key.shape[3]), Axis("r1", key.shape[2])
    query_at, score_at = ((batch, head, query_axis, axis) for axis in (depth_axis, key_axis))
    value_at = batch, head // (scores.shape[1] // value.shape[1]), key_axis, value_axis
    strides = strides_like(result.shape, query_at, read(query, query_at))
    nest = AttentionNest(
        axes=axes,
        query_axis=query_axis,
        key_axis=key_axis,
        depth_axis=depth_axis,
        value_axis=value_axis,
        query=converted(read(query, query_at), result.dtype),
        key=nests.strided(key, (batch, head, depth_axis, key_axis), (key_axis,), (depth_axis,)),
        value=matrices(nests, value, value_at, query_axis),
        score=read(scores, score_at),
        causal=False,
        safe=True,
        write=nests.allocate(result, strides).at(index),
        log_sums=nests.allocate(log_sums).at(index[:3]) if keep_log_sums else None,
        blocks=_blocks(nests, op, visible, score_at),
    )
    nests.add(nest)


def sparse_attention_backward(nests: NestBuilder, op: BlockSparse, node: Node) -> None:
    scores, slopes, query, key, value, grad, log_sums, expected, visible = node.operands
    loops, read, dtype = Backward(nests, query, key, value), nests.elements.read, scores.dtype
    log_sum = read(log_sums, loops.row)
    is_blind = Apply(DType.bool, "eq", (log_sum, Literal(dtype, -math.inf)))
    loops.add(
        grad,
        node.results,
        score=read(scores, loops.score_at),
        causal=False,
        scale=read(slopes, loops.score_at),
        log_sums=Apply(dtype, "select", (is_blind, Literal(dtype, 0.0), log_sum)),
        expected=read(expected, loops.row),
        blocks=_blocks(nests, op, visible, loops.score_at),
    )
