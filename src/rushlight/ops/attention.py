"""The operands of attention, and its scores. Tensors are `[batch, heads, length, depth]`."""

import math

from rushlight import ops
from rushlight.ir import DType, Value


def scale_of(scale: float | None, query: Value) -> Value:
    if scale is not None:
        return ops.as_value(scale, query.dtype.compute)
    root = ops.sqrt(ops.as_value(query.shape[-1], DType.f64))
    return ops.convert(ops.div(1, root), query.dtype.compute)


def as_bias(mask: Value, dtype: DType) -> Value:
    if mask.dtype is DType.bool:
        return ops.select(mask, ops.as_value(0, dtype), -math.inf)
    return ops.convert(mask, dtype)


def attention_operands(
    query: Value, key: Value, value: Value, mask: Value | None, scale: float | None
) -> list[Value]:
    """Those of an `Attention`. A batch of one is broadcast."""
    dtype, (batch, heads, queries, depth) = query.dtype.compute, query.shape
    key = ops.broadcast(key, (batch, *key.shape[1:3], depth))
    value = ops.broadcast(value, (*key.shape[:3], value.shape[3]))
    scores = batch, heads, queries, key.shape[2]
    bias = [] if mask is None else [ops.broadcast(as_bias(mask, dtype), scores)]
    return [query, key, value, scale_of(scale, query), *bias]


def for_each_head(x: Value, query: Value) -> Value:
    """Keys or values, repeated for the query's heads that share them."""
    (batch, heads, *_), (_, shared, *matrix) = query.shape, x.shape
    repeated = ops.broadcast(ops.unsqueeze(x, 2), (batch, shared, heads // shared, *matrix))
    return ops.reshape(repeated, (batch, heads, *matrix))


def grouped_scores(query: Value, key: Value) -> Value:
    return ops.matmul(query, ops.swap_axes(for_each_head(key, query), 2, 3))
