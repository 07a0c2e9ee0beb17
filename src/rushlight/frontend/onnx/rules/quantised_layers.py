"""The operator form of quantised models: layers that take levels, and most often give them."""

from rushlight import ops
from rushlight.frontend.onnx.registry import MICROSOFT, Context, rule
from rushlight.frontend.onnx.rules.contraction import product
from rushlight.frontend.onnx.rules.pointwise import converted
from rushlight.frontend.onnx.rules.quantisation import (
    centred,
    parameter,
    quantise_by_range,
    signed_weight,
)
from rushlight.ir import DType, Value
from rushlight.ops.quantisation import nearest_levels


def _by_row(given: Value, node: Context) -> Value:
    """A scale or a zero point of a matmul's left operand. A vector has one for each row."""
    given = parameter(given, node)
    return ops.unsqueeze(given, 1) if given.rank == 1 else given


def _wide(scale: Value, node: Context) -> Value:
    return ops.widen(parameter(scale, node))


def _requantised(sums: Value, factor: Value, scale: Value, zero: Value, node: Context) -> Value:
    """The scales meet each other first, so that each sum is multiplied once."""
    steps = ops.mul(ops.convert(sums, DType.f32), ops.div(factor, _wide(scale, node)))
    offset = ops.convert(parameter(zero, node), DType.f32)
    if zero.dtype.is_float8:
        return converted(ops.add(steps, offset), zero.dtype, saturate=True)
    return nearest_levels(steps, offset, zero.dtype)


@rule("MatMulInteger")
def integer_matmul(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None, *, node: Context
) -> Value:
    b, b_zero = signed_weight(b, b_zero, node)
    return product(
        centred(a, a_zero and _by_row(a_zero, node), DType.i32),
        centred(b, b_zero and parameter(b_zero, node), DType.i32),
    )


@rule("MatMulIntegerToFloat", domain=MICROSOFT)
def scaled_matmul(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
    *,
    node: Context,
) -> Value:
    sums = ops.convert(integer_matmul(a, b, a_zero, b_zero, node=node), DType.f32)
    result = ops.mul(sums, ops.mul(_wide(a_scale, node), _wide(b_scale, node)))
    return ops.convert(ops.add(result, ops.widen(bias)) if bias else result, b_scale.dtype)


@rule("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
    *,
    node: Context,
) -> Value:
    levels, scale, zero = quantise_by_range(ops.widen(a))
    return scaled_matmul(levels, b, scale, b_scale, zero, b_zero, bias, node=node)


@rule("QLinearMatMul")
def quantised_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
    *,
    node: Context,
) -> Value:
    factor = ops.mul(ops.widen(_by_row(a_scale, node)), _wide(b_scale, node))
    if a.dtype.is_float8 or b.dtype.is_float8:
        left = centred(a, _by_row(a_zero, node), DType.f32)
        sums = product(left, centred(b, parameter(b_zero, node), DType.f32))
    else:
        sums = integer_matmul(a, b, a_zero, b_zero, node=node)
    return _requantised(sums, factor, scale, zero, node)
