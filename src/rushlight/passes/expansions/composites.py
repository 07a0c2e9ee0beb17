"""Expands softmax, mean and variance, argmax, repeats, segments and attention."""

import functools
import math
from collections.abc import Sequence

from rushlight import ops
from rushlight.ir import DType, Size, Value, make_node
from rushlight.ir.composites import Attention, AttentionBackward, BandedAttention
from rushlight.ir.primitives import Combiner, identity
from rushlight.ir.sparse_attention import BlockSparse
from rushlight.ops.windows import take


def softmax(x: Value, axis: int) -> Value:
    powers = ops.exp(ops.sub(x, ops.reduce(x, "max", [axis], keep=True)))
    return ops.mul(powers, ops.div(1, ops.reduce(powers, "add", [axis], keep=True)))


def mean_var(x: Value, axes: Sequence[int]) -> Sequence[Value]:
    # Two passes: the difference of two mean squares would cancel when the mean is large.
    mean = ops.mean(x, axes)
    centred = ops.sub(x, ops.unsqueeze(mean, *axes))
    return mean, ops.mean(ops.mul(centred, centred), axes)


def arg_reduce(x: Value, axis: int, greatest: bool) -> Value:
    wins = ops.eq(x, ops.reduce(x, "max" if greatest else "min", [axis], keep=True))
    if x.dtype.is_float:
        wins = ops.or_(wins, ops.ne(x, x))
    return ops.reduce(ops.select(wins, ops.iota(x.shape, axis), x.shape[axis]), "min", [axis])


def repeat_positions(counts: Value, total: Size) -> Value:
    if counts.dtype is not DType.bool:
        counts = ops.minimum(ops.maximum(counts, 0), total)
    ends = ops.scan(ops.convert(counts, DType.i64), "add", 0)
    return ops.search_sorted(ends, ops.iota([total]))


def segment_reduce(combiner: Combiner, x: Value, offsets: Value) -> Value:
    """A scatter, with a spare row at each end for what lies outside every segment."""
    count, fill = offsets.shape[0] - 1, identity(combiner, x.dtype)
    segments = ops.search_sorted(offsets, ops.iota(x.shape[:1]))
    rows = ops.scatter(
        ops.full((count + 2, *x.shape[1:]), fill, x.dtype), [0], [segments], x, combiner
    )
    return ops.slice_axis(rows, 0, 1, count)


def _stacked(x: Value, key: Value) -> Value:
    """The rows of all the heads that share a key, as those of one matrix."""
    (batch, heads, queries, width), shared = x.shape, key.shape[1]
    return ops.reshape(x, (batch, shared, heads // shared * queries, width))


def _against(x: Value, key: Value) -> Value:
    """The product of each row of `x` with each of its head's keys."""
    products = ops.matmul(_stacked(x, key), ops.swap_axes(key, 2, 3))
    return ops.reshape(products, (*x.shape[:3], key.shape[2]))


def _scores(causal: bool, query: Value, key: Value, scale: Value, *bias: Value) -> Value:
    scores = ops.mul(_against(query, key), scale)
    if causal:
        visible = ops.le(ops.iota([key.shape[2]]), ops.iota([query.shape[2], 1]))
        scores = ops.select(visible, scores, -math.inf)
    return functools.reduce(ops.add, bias, scores)


def attention(
    causal: bool, query: Value, key: Value, value: Value, *rest: Value
) -> Sequence[Value]:
    return _mixed(_scores(causal, query, key, *rest[:2]), value, *rest[2:])[:2]


def _mixed(scores: Value, value: Value, *factors: Value) -> Sequence[Value]:
    """Attention's two results, and whether each query sees no key."""
    peak = ops.reduce(scores, "max", [3], keep=True)
    peak = ops.select(ops.eq(peak, -math.inf), 0, peak)
    powers = ops.exp(ops.sub(scores, peak))
    sums = ops.reduce(powers, "add", [3], keep=True)
    sums, rows = ops.select(is_blind := ops.eq(sums, 0), 1, sums), scores.shape[:3]
    kept = functools.reduce(ops.mul, factors, powers)
    mixed = ops.matmul(_stacked(kept, value), ops.widen(value))
    mixed = ops.div(ops.reshape(mixed, (*rows, value.shape[3])), sums)
    return mixed, *(ops.reshape(x, rows) for x in (ops.add(peak, ops.log(sums)), is_blind))


def _hidden(op: BlockSparse, scores: Value, visible: Value) -> Value:
    for axis, side in ((2, op.rows), (3, op.columns)):
        visible = take(visible, axis, ops.div(ops.iota([scores.shape[axis]]), side))
    return ops.select(visible, scores, -math.inf)


def sparse_attention(op: BlockSparse, scores: Value, value: Value, visible: Value) -> list[Value]:
    mixed, log_sums, is_blind = _mixed(_hidden(op, scores, visible), value)
    return [mixed, ops.select(is_blind, -math.inf, log_sums)]


def sparse_attention_backward(op: BlockSparse, *operands: Value) -> Sequence[Value]:
    scores, slopes, query, key, value, grad, log_sums, expected, visible = map(ops.widen, operands)
    shift = ops.select(ops.eq(log_sums, -math.inf), 0, log_sums)
    weights = ops.exp(ops.sub(_hidden(op, scores, visible), ops.unsqueeze(shift, 3)))
    excess = ops.sub(_against(grad, value), ops.unsqueeze(expected, 3))
    return _gradients(ops.mul(ops.mul(weights, excess), slopes), weights, query, key, grad)


def banded_attention(op: BandedAttention, *operands: Value) -> Sequence[Value]:
    query, key, value, scale, *bias = operands
    ages = ops.sub(ops.add(ops.iota([query.shape[2], 1]), op.offset), ops.iota([key.shape[2]]))
    seen = (
        ops.ge(ages, 0) if op.window is None else ops.and_(ops.ge(ages, 0), ops.lt(ages, op.window))
    )
    table = bias[0] if bias else ops.full((*query.shape[:3], key.shape[2]), 0, scale.dtype)
    bias = [ops.select(seen, table, -math.inf)]
    return make_node(Attention(False), query, key, value, scale, *bias).results


def attention_backward(causal: bool, *operands: Value) -> Sequence[Value]:
    grad, result, log_sums, query, key, value, scale, *tables = operands
    if grad.dtype is not grad.dtype.compute:
        wide = make_node(AttentionBackward(causal), *map(ops.widen, operands)).results
        return [ops.convert(x, grad.dtype) for x in wide]
    scores = _scores(causal, query, key, scale, *tables[:1])
    weights = ops.exp(ops.sub(scores, ops.unsqueeze(log_sums, 3)))
    of_weights, kept = (
        functools.reduce(ops.mul, tables[1:], x) for x in (_against(grad, value), weights)
    )
    excess = ops.sub(of_weights, ops.reduce(ops.mul(grad, result), "add", [3], keep=True))
    return _gradients(ops.mul(ops.mul(weights, excess), scale), kept, query, key, grad)


def _gradients(
    of_scores: Value, kept: Value, query: Value, key: Value, grad: Value
) -> Sequence[Value]:
    of_scores = _stacked(of_scores, key)
    return (
        ops.reshape(ops.matmul(of_scores, key), query.shape),
        ops.matmul(ops.swap_axes(of_scores, 2, 3), _stacked(query, key)),
        ops.matmul(ops.swap_axes(_stacked(kept, key), 2, 3), _stacked(grad, key)),
    )
