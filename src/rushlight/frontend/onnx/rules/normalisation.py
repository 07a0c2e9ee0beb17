"""The normalisation layers. They compute in float32 or wider, whatever `stash_type` says."""

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, axis_in, rule
from rushlight.frontend.onnx.rules.pooling import lp_norm
from rushlight.frontend.onnx.tensors import InvalidError, dtype_of
from rushlight.ir import Size, Value, make_node, sizes
from rushlight.ir.composites import MeanVar
from rushlight.ops import normalisation
from rushlight.ops.pooling import sliding_sums


@rule("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    rank = x.rank - axis_in(axis, x.rank)
    result, *statistics = normalisation.layer_norm(ops.widen(x), rank, scale, bias, epsilon)
    return [
        ops.convert(result, x.dtype),
        *(ops.convert(y, dtype_of(stash_type)) for y in statistics),
    ]


@rule("RMSNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    normal, _ = normalisation.rms_norm(ops.widen(x), x.rank - axis_in(axis, x.rank), epsilon)
    return ops.mul(ops.convert(normal, scale.dtype), ops.broadcast(scale, x.shape))


def _with_channels(x: Value, parameter: Value) -> Value:
    """`x`, with the parameter's count of channels if that is a number."""
    if x.rank < 2 or parameter.rank != 1:
        raise InvalidError("its input has no channels, or its scale is not a vector")
    (count,) = parameter.shape
    return ops.shape_cast(x, ops.replaced(x.shape, 1, count)) if isinstance(count, int) else x


@rule("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    node: Context,
) -> list[Value]:
    """Before opset 14, a node is in training if it has the further outputs."""
    wide, running = ops.widen(x), (mean, variance)
    if x.rank == 1 or not spatial:
        wide = ops.reshape(wide, (x.shape[0], sizes.product(x.shape[1:])))
    wide = _with_channels(wide, ops.flatten(scale))
    scale, bias, mean, variance = (
        ops.convert(ops.reshape(y, wide.shape[1:2]), wide.dtype) for y in (scale, bias, *running)
    )
    statistics = []
    if training_mode or (node.opset < 14 and any(node.outputs[1:])):
        olds, news = (mean, variance), make_node(MeanVar((0, *range(2, wide.rank))), wide).results
        mean, variance = news
        pairs = zip(olds, news, strict=True)
        mixed = [ops.add(ops.mul(old, momentum), ops.mul(new, 1 - momentum)) for old, new in pairs]
        statistics = [
            ops.reshape(ops.convert(y, like.dtype), like.shape)
            for y, like in zip([*mixed, *news], running * 2, strict=True)
        ]
    elif any(node.outputs[1:]):
        raise InvalidError("it has the outputs of training, and no training_mode")
    deviation = normalisation.reciprocal_deviation(variance, epsilon)
    result = ops.convert(normalisation.batch_norm(wide, mean, deviation, scale, bias), x.dtype)
    return [result if result.rank == x.rank else ops.reshape(result, x.shape), *statistics]


def _by_groups(x: Value, groups: Size, scale: Value, bias: Value, epsilon: float) -> Value:
    result, *_ = normalisation.group_norm(ops.widen(x), groups, scale, bias, epsilon)
    return ops.convert(result, x.dtype)


@rule("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    x = _with_channels(x, scale)
    return x if x.shape[1] == 0 else _by_groups(x, x.shape[1], scale, bias, epsilon)


@rule("GroupNormalization")
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Context,
) -> Value:
    """Before opset 21, the scale and the bias are for each group, and not for each channel."""
    if x.rank < 2 or num_groups < 1 or sizes.known_le(1, x.shape[1] % num_groups):
        raise InvalidError(f"its channels do not divide into {num_groups} groups")
    if node.opset >= 21:
        return _by_groups(_with_channels(x, scale), num_groups, scale, bias, epsilon)
    grid = num_groups, x.shape[1] // num_groups
    scale, bias = (ops.broadcast(ops.reshape(y, (num_groups, 1)), grid) for y in (scale, bias))
    return _by_groups(x, num_groups, scale, bias, epsilon)


@rule("LpNormalization")
def lp_normalise(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    axes = [axis_in(axis, x.rank)]
    norms = lp_norm(x, p, lambda powers: ops.reduce(powers, "add", axes, keep=True))
    return ops.convert(ops.select(ops.eq(norms, 0), 0, ops.div(ops.widen(x), norms)), x.dtype)


@rule("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Value:
    if x.rank < 2 or size < 1:
        raise InvalidError("its input has no channels, or its size is not positive")
    wide, inner = ops.widen(x), [0] * (x.rank - 2)
    squares = ops.pad(ops.mul(wide, wide), [(size - 1) // 2, *inner], [size // 2, *inner])
    base = ops.add(ops.mul(sliding_sums(squares, 1 - x.rank, size), alpha / size), bias)
    return ops.convert(ops.mul(wide, ops.power(base, -beta)), x.dtype)
