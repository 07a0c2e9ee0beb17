"""The operator form of quantised models: layers that take levels, and most often give them."""

from collections.abc import Callable, Sequence
from functools import partial

from rushlight import ops
from rushlight.frontend.onnx.registry import MICROSOFT, Context, axis_in, rule
from rushlight.frontend.onnx.rules import convolution, pooling
from rushlight.frontend.onnx.rules.contraction import product
from rushlight.frontend.onnx.rules.fused_layers import embed_layer_norm
from rushlight.frontend.onnx.rules.movement import flatten
from rushlight.frontend.onnx.rules.pointwise import converted, leaky_relu
from rushlight.frontend.onnx.rules.quantisation import (
    centred,
    dequantise,
    lined_up,
    parameter,
    quantise,
    quantise_by_range,
    signed_weight,
)
from rushlight.frontend.onnx.rules.windows import Ints
from rushlight.frontend.onnx.tensors import ELEMENT_TYPES, InvalidError
from rushlight.ir import DType, Value, apply
from rushlight.ir.composites import Softmax
from rushlight.ops import activations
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


@rule("QGemm", domain=MICROSOFT)
def quantised_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
    node: Context,
) -> Value:
    b, b_zero = signed_weight(b, b_zero, node)
    left, right = ops.swap_axes(a, 0, bool(trans_a)), ops.swap_axes(b, 0, bool(trans_b))
    sums = integer_matmul(left, right, a_zero, b_zero, node=node)
    sums = ops.add(sums, ops.broadcast(bias, sums.shape)) if bias else sums
    factor = ops.mul(ops.mul(_wide(a_scale, node), alpha), _wide(b_scale, node))
    if scale is None:
        return ops.mul(ops.convert(sums, DType.f32), factor)
    return _requantised(sums, factor, scale, zero or ops.as_value(0, a.dtype), node)


@rule("ConvInteger")
def integer_conv(
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    node: Context,
) -> Value:
    weight, weight_zero = signed_weight(weight, weight_zero, node)
    return convolution.conv(
        centred(x, x_zero and ops.reshape(x_zero, ()), DType.i32),
        centred(weight, weight_zero and lined_up(weight_zero, weight, 0, 0, node), DType.i32),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )


@rule("QLinearConv")
def quantised_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    node: Context,
) -> Value:
    sums = integer_conv(
        x,
        weight,
        x_zero,
        weight_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
        node=node,
    )
    factor = ops.mul(_wide(x_scale, node), lined_up(weight_scale, sums, 1, 0, node))
    return _requantised(convolution.biased(sums, bias), factor, scale, zero, node)


# Each of ONNX Runtime's other layers is its float op, between a dequantisation and a quantisation.


def _restored(x: Value, scale: Value, zero: Value | None, node: Context) -> Value:
    return dequantise(x, scale, zero, node=node)


def _levels(x: Value, scale: Value, zero: Value | None, like: Value, node: Context) -> Value:
    return quantise(x, scale, zero, output_dtype=ELEMENT_TYPES[(zero or like).dtype], node=node)


def _binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def layer(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
        *,
        node: Context,
    ) -> Value:
        result = function(_restored(a, a_scale, a_zero, node), _restored(b, b_scale, b_zero, node))
        return _levels(result, scale, zero, a, node)

    return layer


rule("QLinearAdd", domain=MICROSOFT)(_binary(ops.add))
rule("QLinearMul", domain=MICROSOFT)(_binary(ops.mul))


@rule("QLinearWhere", domain=MICROSOFT)
def quantised_where(condition: Value, *operands: Value | None, node: Context) -> Value:
    return _binary(lambda a, b: ops.select(condition, a, b))(*operands, node=node)


def _unary(
    function: Callable[[Value], Value], operands: Sequence[Value | None], node: Context
) -> Value:
    x, x_scale, x_zero, scale, zero = [*operands, *[None] * 5][:5]
    if not (x and x_scale and scale):
        raise InvalidError("it lacks its input or a scale")
    return _levels(function(_restored(x, x_scale, x_zero, node)), scale, zero, x, node)


@rule("QLinearSigmoid", domain=MICROSOFT)
def quantised_sigmoid(*operands: Value | None, node: Context) -> Value:
    return _unary(activations.sigmoid, operands, node)


@rule("QLinearLeakyRelu", domain=MICROSOFT)
def quantised_leaky_relu(*operands: Value | None, alpha: float = 0.01, node: Context) -> Value:
    return _unary(lambda x: leaky_relu(x, alpha=alpha), operands, node)


@rule("QLinearSoftmax", domain=MICROSOFT)
def quantised_softmax(*operands: Value | None, opset: int, axis: int = -1, node: Context) -> Value:
    def softmax(x: Value) -> Value:
        rows, along = (flatten(x, axis=axis), 1) if opset < 13 else (x, axis_in(axis, x.rank))
        return ops.reshape(apply(Softmax(along), rows), x.shape)

    return _unary(softmax, operands, node)


def _pooled(pool: Callable[[Value], Value], channels_last: int, x: Value) -> Value:
    if not channels_last:
        return pool(x)
    return ops.move_axes(pool(ops.move_axes(x, [-1], 1)), [1], x.rank - 1)


@rule("QLinearGlobalAveragePool", domain=MICROSOFT)
def quantised_global_pool(*operands: Value | None, channels_last: int = 0, node: Context) -> Value:
    return _unary(partial(_pooled, pooling.global_average_pool, channels_last), operands, node)


@rule("QLinearAveragePool", domain=MICROSOFT)
def quantised_average_pool(
    *operands: Value | None,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
    node: Context,
) -> Value:
    pool = partial(
        pooling.average_pool,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _unary(partial(_pooled, pool, channels_last), operands, node)


@rule("QLinearConcat", domain=MICROSOFT)
def quantised_concat(scale: Value, zero: Value, *pieces: Value, axis: int, node: Context) -> Value:
    if not pieces or len(pieces) % 3:
        raise InvalidError("its inputs are not each a tensor, a scale and a zero point")
    triples = zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True)
    levels = [_levels(_restored(*each, node), scale, zero, zero, node) for each in triples]
    return ops.concat(levels, axis_in(axis, pieces[0].rank))


@rule("QEmbedLayerNormalization", domain=MICROSOFT)
def quantised_embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    *operands: Value | None,
    epsilon: float = 1e-12,
    node: Context,
) -> list[Value]:
    """Its operands are three tables, the norm's scale and shift, and the mask; then the five
    tensors' scales; and then their zero points."""
    given = [*operands, *[None] * 16]
    words, places, segments, scale, shift = (
        x and x_scale and _restored(x, x_scale, zero, node)
        for x, x_scale, zero in zip(given[:5], given[6:11], given[11:16], strict=True)
    )
    if not (words and places and scale and shift):
        raise InvalidError("it lacks a table, a weight or a scale")
    tables = words, places, segments
    return embed_layer_norm(
        ids, segment_ids, *tables, scale, shift, given[5], epsilon=epsilon, node=node
    )[:2]
