"""Lowers PyTorch's fused attention and its gradient, and a recognised softmax and matmul."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from rushlight import ops
from rushlight.ir import Axis, DType, Node, Shape, Size, Value, sizes
from rushlight.ir.composites import Attention, AttentionBackward, BandedAttention, Scores
from rushlight.ir.graph import reachable
from rushlight.ir.pointwise import Convert
from rushlight.loops.builder import NestBuilder, converted, strides_like
from rushlight.loops.contractions import sum_of_products
from rushlight.loops.elements import reshaped_index
from rushlight.loops.expressions import Apply, Buffer, Expression, Literal, Load, Score
from rushlight.loops.nests import (
    AttentionBackwardNest,
    AttentionNest,
    DecodingAttentionNest,
    axes_over,
)

_MANY_QUERIES, _DEEPEST = 512, 1024


def _narrow(x: Value) -> Value:
    """Keys or values before they were widened, since the kernels widen them in registers."""
    is_widened = isinstance(x.op, Convert) and x.operands[0].dtype in (DType.f16, DType.bf16)
    return x.operands[0] if is_widened and x.dtype is DType.f32 else x


def matrices(nests: NestBuilder, x: Value, index: Shape, queries: Axis) -> Load:
    """Keys or values with fixed strides. If many queries will read them, rows that lie far apart
    are copied together, since they would crowd a few sets of the cache."""
    rows, columns = (i for i in index[2:] if isinstance(i, Axis))
    x = _narrow(x) if nests.options.key_block else x
    load = nests.strided(x, index, (rows,), (columns,))
    gap = sizes.substitute(load.offset, {rows: rows + 1}) - load.offset - columns.extent
    is_worth_it = nests.options.gathers_keys and sizes.hint(queries.extent) >= _MANY_QUERIES
    return nests.copy(x).at(index) if is_worth_it and sizes.hint(gap) > 0 else load


def _with_tables(
    nests: NestBuilder, score: Expression, tables: Sequence[Value], index: Shape
) -> tuple[Expression, Expression | None]:
    """A score with any bias added, and dropout's factor if there is one."""
    elements = [nests.elements.read(x, index) for x in tables]
    if tables and ops.uniform(tables[0]) != 0:
        score = Apply(score.dtype, "add", (score, elements[0]))
    return score, elements[1] if elements[1:] else None


def attention(nests: NestBuilder, node: Node, keep_log_sums: bool) -> None:
    assert isinstance(node.op, Attention)
    (query, key, value, scale, *tables), (result, log_sums) = node.operands, node.results
    if query.shape[2] == 1:
        return _decoding_attention(nests, node, keep_log_sums)
    axes, index = axes_over(result.shape, "i")
    (batch, head, *_), (query_axis, value_axis) = index, axes[-2:]
    key_axis, depth_axis = Axis("r0", key.shape[2]), Axis("r1", key.shape[3])
    key_head = head // (query.shape[1] // key.shape[1])
    dtype = result.dtype
    read = nests.elements.read
    queries = read(query, (batch, head, query_axis, depth_axis))
    scaled, score = converted(queries, dtype), cast(Expression, Score(dtype))
    if nests.options.scales_scores:
        score = Apply(dtype, "mul", (score, read(scale, ())))
    else:
        scaled = Apply(dtype, "mul", (scaled, read(scale, ())))
    score, factor = _with_tables(nests, score, tables, (batch, head, query_axis, key_axis))
    # Laid out like the query, the result's heads merge again without a copy.
    strides = strides_like(result.shape, (batch, head, query_axis, depth_axis), queries)
    key_at, value_at = ((batch, key_head, key_axis, axis) for axis in (depth_axis, value_axis))
    nest = AttentionNest(
        axes=axes,
        query_axis=query_axis,
        key_axis=key_axis,
        depth_axis=depth_axis,
        value_axis=value_axis,
        query=scaled,
        key=matrices(nests, key, key_at, query_axis),
        value=matrices(nests, value, value_at, query_axis),
        score=score,
        causal=node.op.causal,
        safe=True,
        write=nests.allocate(result, strides).at(index),
        log_sums=nests.allocate(log_sums).at(index[:3]) if keep_log_sums else None,
        factor=factor,
    )
    if isinstance(op := node.op, BandedAttention):
        nest = replace(nest, offset=op.offset, window=op.window)
    nests.add(nest)


def decodes(node: Node) -> bool:
    """Whether an attention has one query, and sizes that suit a `DecodingAttentionNest`."""
    query, key, value, *_ = node.operands
    fixed = query.shape[1] // key.shape[1], query.shape[3], value.shape[3]
    is_small = all(isinstance(n, int) and 0 < n <= _DEEPEST for n in fixed) and 1 not in fixed[1:]
    return query.shape[2] == 1 and is_small and key.shape[2] not in (0, 1)


def _visible(op: Attention, keys: Size) -> tuple[Size, Size]:
    """The first key that a lone query sees, and how many."""
    offset, window = (op.offset, op.window) if isinstance(op, BandedAttention) else (0, None)
    end = sizes.clamp(offset + 1, 0, keys) if op.causal else keys
    first = 0 if window is None else sizes.clamp(offset + 1 - window, 0, end)
    return first, sizes.maximum(end - first, 0)


def _decoding_attention(nests: NestBuilder, node: Node, keep_log_sums: bool) -> None:
    """Flash-decoding: each block of keys gives a partial result, and small nests join those."""
    assert isinstance(node.op, Attention)
    (query, key, value, scale, *bias), (result, log_sums) = node.operands, node.results
    (batches, heads, _, width), dtype, read = result.shape, result.dtype, nests.elements.read
    (first, seen), block = _visible(node.op, key.shape[2]), nests.options.key_block
    sharing, blocks = heads // key.shape[1], sizes.ceil_divide(seen, block)
    outer, (batch, key_head) = axes_over(key.shape[:2], "i")
    own = Axis("block", blocks), Axis("head", sharing), Axis("i3", width)
    (block_axis, member, value_axis), head = own, key_head * sharing + own[1]
    key_axis, depth_axis = Axis("r0", key.shape[2]), Axis("r1", key.shape[3])
    parts = nests.temporary(dtype, (batches, heads, blocks, width))
    peaks, sums = (nests.temporary(dtype, parts.shape[:3]) for _ in range(2))
    queries = converted(read(query, (batch, head, 0, depth_axis)), dtype)
    keys, values = (
        nests.strided(_narrow(x), (batch, key_head, key_axis, axis), (key_axis,), (axis,))
        for x, axis in ((key, depth_axis), (value, value_axis))
    )
    nest = DecodingAttentionNest(
        axes=(*outer, *own),
        head_axis=member,
        block_axis=block_axis,
        key_axis=key_axis,
        depth_axis=depth_axis,
        value_axis=value_axis,
        first=first,
        count=seen,
        block=block,
        query=Apply(dtype, "mul", (queries, read(scale, ()))),
        key=keys,
        value=values,
        score=_with_tables(nests, Score(dtype), bias, (batch, head, 0, key_axis))[0],
        write=parts.at((batch, head, block_axis, value_axis)),
        peaks=peaks.at((batch, head, block_axis)),
        sums=sums.at((batch, head, block_axis)),
    )
    nests.add(nest)
    _join(nests, (parts, peaks, sums), result, log_sums if keep_log_sums else None)


def _join(
    nests: NestBuilder, partial: Sequence[Buffer], result: Value, log_sums: Value | None
) -> None:
    (parts, peaks, sums), dtype = partial, result.dtype
    (rows, row), (along, (block,)) = (
        axes_over(peaks.shape[:2], "i"),
        axes_over(peaks.shape[2:], "r"),
    )
    peak, total = (nests.temporary(dtype, peaks.shape[:2]).at(row) for _ in range(2))

    def apply(function: str, *operands: Expression) -> Expression:
        return Apply(dtype, function, operands)

    def unless(x: Expression, special: float, instead: float) -> Expression:
        is_special = Apply(DType.bool, "eq", (x, Literal(dtype, special)))
        return apply("select", is_special, Literal(dtype, instead), x)

    nests.reduce(peak, rows, along, "max", peaks.at((*row, block)))
    shift, divisor = unless(peak, -math.inf, 0.0), unless(total, 0.0, 1.0)
    weight = nests.temporary(dtype, peaks.shape).at((*row, block))
    nests.write((*rows, *along), weight, apply("exp", apply("sub", peaks.at((*row, block)), shift)))
    nests.reduce(total, rows, along, "add", apply("mul", weight, sums.at((*row, block))))
    column = Axis("i3", parts.shape[3])
    share = apply("mul", apply("div", weight, divisor), parts.at((*row, block, column)))
    nests.reduce(nests.allocate(result).at((*row, 0, column)), (*rows, column), along, "add", share)
    if log_sums:
        logged = apply("add", shift, apply("log", divisor))
        nests.write(rows, nests.allocate(log_sums).at((*row, 0)), logged)


class Backward:
    """The loops of an attention's gradient, which the dense and the sparse kind share."""

    def __init__(self, nests: NestBuilder, query: Value, key: Value, value: Value) -> None:
        self._nests, self._operands = nests, (query, key, value)
        sharing = query.shape[1] // key.shape[1]
        self._heads, (batch, key_head) = axes_over(key.shape[:2], "i")
        self._sharing, (member,) = axes_over([sharing], "h")
        lengths = query.shape[2], key.shape[2], key.shape[3], value.shape[3]
        self._axes = [Axis(f"r{k}", n) for k, n in enumerate(lengths)]
        self.row = batch, key_head * sharing + member, self._axes[0]
        self.score_at, self._key_row = (*self.row, self._axes[1]), (batch, key_head, self._axes[1])

    def add(self, grad: Value, gradients: Sequence[Value], **fields: Any) -> None:
        """`fields` are the nest's that say how the weights are worked out."""
        nests, (query, key, value), read = self._nests, self._operands, self._nests.elements.read
        (query_axis, key_axis, depth_axis, value_axis), key_row = self._axes, self._key_row
        places = (*self.row, depth_axis), (*key_row, depth_axis), (*key_row, value_axis)
        writes = []
        for x, gradient, at in zip(self._operands, gradients, places, strict=True):
            index = axes_over(x.shape, "i")[1]  # Each gradient is laid out like its operand.
            strides = strides_like(x.shape, index, read(x, index))
            writes.append(nests.allocate(gradient, strides).at(at))
        nest = AttentionBackwardNest(
            axes=self._heads,
            sharing=self._sharing,
            query_axis=query_axis,
            key_axis=key_axis,
            depth_axis=depth_axis,
            value_axis=value_axis,
            query=read(query, places[0]),
            key=matrices(nests, key, places[1], query_axis),
            value=matrices(nests, value, places[2], query_axis),
            grad=read(grad, (*self.row, value_axis)),
            write=writes[0],
            of_key=writes[1],
            of_value=writes[2],
            **fields,
        )
        nests.add(nest)


def attention_backward(nests: NestBuilder, node: Node) -> None:
    assert isinstance(node.op, AttentionBackward)
    grad, result, log_sums, query, key, value, scale, *tables = node.operands
    loops, read, dtype = Backward(nests, query, key, value), nests.elements.read, scale.dtype
    scaled = Apply(dtype, "mul", (Score(dtype), read(scale, ())))
    score, factor = _with_tables(nests, scaled, tables, loops.score_at)
    (rows, at), (along, (k,)) = axes_over(log_sums.shape, "i"), axes_over(value.shape[3:], "r")
    expected = nests.temporary(dtype, log_sums.shape)
    sum_of_products(
        nests, expected.at(at), rows, along, *(read(x, (*at, k)) for x in (grad, result))
    )
    loops.add(
        grad,
        node.results,
        score=score,
        causal=node.op.causal,
        scale=read(scale, ()),
        log_sums=read(log_sums, loops.row),
        expected=expected.at(loops.row),
        factor=factor,
    )


def softmax_matmul(nests: NestBuilder, result: Value) -> None:
    scores, value = result.operands
    inlined = reachable(
        [scores.node], stop=lambda node: not nests.elements.buffers.keys().isdisjoint(node.results)
    )
    (scores_node,) = (node for node in inlined if isinstance(node.op, Scores))
    query, key = scores_node.operands
    axes, index = axes_over(result.shape, "i")
    batch, (query_axis, value_axis) = index[:-2], axes[-2:]
    depth_axis, key_axis = Axis("r1", key.shape[-2]), Axis("r0", key.shape[-1])
    head = reshaped_index(batch, result.shape[:-2], query.shape[:-2])
    nest = AttentionNest(
        axes=axes,
        query_axis=query_axis,
        key_axis=key_axis,
        depth_axis=depth_axis,
        value_axis=value_axis,
        query=converted(nests.elements.read(query, (*head, query_axis, depth_axis)), result.dtype),
        key=nests.strided(key, (*head, depth_axis, key_axis), (key_axis,), (depth_axis,)),
        value=nests.strided(value, (*batch, key_axis, value_axis), (key_axis,), (value_axis,)),
        score=nests.elements.read(scores, (*batch, query_axis, key_axis)),
        causal=False,
        safe=False,
        write=nests.allocate(result).at(index),
        log_sums=None,
    )
    nests.add(nest)
