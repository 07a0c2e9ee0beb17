"""Matrix products, convolution and attention."""

import math
from collections.abc import Sequence
from typing import Any

from rushlight.frontend.rules.registry import aten, rule
from rushlight.ir import ops
from rushlight.ir.composites import Attention
from rushlight.ir.graph import Value, apply, make_node
from rushlight.ir.ops import Operand
from rushlight.ir.primitives import Convolution
from rushlight.ir.sizes import Shape, Size
from rushlight.ir.types import DType, TensorType


@rule(aten.mm.default, aten.bmm.default)
def mm(left: Value, right: Value) -> Value:
    return ops.convert(ops.matmul(left, right), left.dtype)


@rule(aten.addmm.default, aten.baddbmm.default)
def addmm(bias: Value, left: Value, right: Value, beta: Operand, alpha: Operand) -> Value:
    result = ops.matmul(left, right)
    result = ops.mul(result, ops.as_value(alpha, result.dtype))
    if beta != 0:  # A bias scaled by zero is ignored, NaNs and all.
        result = ops.add(result, ops.mul(ops.widen(bias), ops.as_value(beta, result.dtype)))
    return ops.convert(result, left.dtype)


def per_axis(sizes: Sequence[Size], rank: int) -> Shape:
    """One size may stand for all the spatial axes."""
    return tuple(sizes) * (rank if len(sizes) == 1 else 1)


@rule(aten.convolution)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    _output_padding: Sequence[Size],
    groups: Size,
) -> Any:
    if transposed:
        return NotImplemented
    rank = x.rank - 2
    strides, dilations, margin = (per_axis(sizes, rank) for sizes in (stride, dilation, padding))
    result = apply(Convolution(strides, dilations, margin, margin, groups), x, weight)
    if bias is not None:
        result = ops.add(result, ops.reshape(ops.widen(bias), (*bias.shape, *[1] * rank)))
    return ops.convert(result, x.dtype)


def _attention(
    query: Value, key: Value, value: Value, mask: Value | None, causal: bool, scale: float | None
) -> tuple[Value, ...]:
    """Operands of rank 4, in which a batch of one may be broadcast."""
    dtype, (batch, heads, queries, depth) = query.dtype.compute, query.shape
    key = ops.broadcast(key, (batch, *key.shape[1:3], depth))
    value = ops.broadcast(value, (*key.shape[:3], value.shape[3]))
    if scale is None:
        factor = ops.convert(ops.div(1, ops.sqrt(ops.as_value(depth, DType.f64))), dtype)
    else:
        factor = ops.as_value(scale, dtype)
    bias = []
    if mask is not None:
        if mask.dtype is DType.bool:
            mask = ops.select(mask, ops.as_value(0, dtype), -math.inf)
        bias = [ops.broadcast(ops.convert(mask, dtype), (batch, heads, queries, key.shape[2]))]
    return make_node(Attention(causal), query, key, value, factor, *bias).results


@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(
    query: Value,
    key: Value,
    value: Value,
    _dropout: float,
    causal: bool,
    mask: Value | None,
    scale: float | None,
) -> tuple[Value, Value]:
    result, log_sums = _attention(query, key, value, mask, causal, scale)
    return ops.convert(result, query.dtype), log_sums


@rule(aten.scaled_dot_product_attention.default)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    _grouped: bool,
    *,
    out: TensorType,
) -> Any:
    if dropout != 0 or out.rank > 4 or 0 in key.shape:
        return NotImplemented
    query = ops.broadcast(query, (*out.shape[:-1], query.shape[-1]))
    query, key, value = (ops.unsqueeze(x, *range(4 - x.rank)) for x in (query, key, value))
    if key.shape[1] != value.shape[1]:
        return NotImplemented
    result, _ = _attention(query, key, value, mask, causal, scale)
    return ops.reshape(ops.convert(result, out.dtype), out.shape)
