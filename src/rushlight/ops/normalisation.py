"""Log-softmax and the normalisation layers. They compute in the dtype of `x`."""

from rushlight import ops
from rushlight.ir import Size, Value, make_node
from rushlight.ir.composites import MeanVar


def log_softmax(x: Value, axis: int) -> Value:
    shifted = ops.sub(x, ops.reduce(x, "max", [axis], keep=True))
    return ops.sub(shifted, ops.log(ops.reduce(ops.exp(shifted), "add", [axis], keep=True)))


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is not None:
        x = ops.mul(x, ops.convert(weight, x.dtype))
    return x if bias is None else ops.add(x, ops.convert(bias, x.dtype))


def reciprocal_deviation(variance: Value, eps: float) -> Value:
    return ops.div(1, ops.sqrt(ops.add(variance, eps)))


def layer_norm(
    x: Value, rank: int, weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    """Over the last `rank` axes. Also gives the mean and the reciprocal deviation."""
    axes = tuple(range(x.rank - rank, x.rank))
    mean, variance = (ops.unsqueeze(m, *axes) for m in make_node(MeanVar(axes), x).results)
    scale = reciprocal_deviation(variance, eps)
    return [_affine(ops.mul(ops.sub(x, mean), scale), weight, bias), mean, scale]


def rms_norm(x: Value, rank: int, eps: float) -> tuple[Value, Value]:
    """Over the last `rank` axes, with no weight. Also gives the reciprocal root mean square."""
    power = ops.mean(ops.mul(x, x), range(x.rank - rank, x.rank), keep=True)
    return ops.mul(x, scale := reciprocal_deviation(power, eps)), scale


def group_norm(
    x: Value, groups: Size, weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    batch, channels, *space = x.shape
    grouped = ops.reshape(x, (batch, groups, channels // groups, *space))
    axes, per_channel = tuple(range(2, grouped.rank)), (*grouped.shape[1:3], *[1] * len(space))
    mean, variance = make_node(MeanVar(axes), grouped).results
    scale = reciprocal_deviation(variance, eps)
    normal = ops.mul(ops.sub(grouped, ops.unsqueeze(mean, *axes)), ops.unsqueeze(scale, *axes))
    weight, bias = (p and ops.reshape(p, per_channel) for p in (weight, bias))
    return [ops.reshape(_affine(normal, weight, bias), x.shape), mean, scale]


def batch_norm(
    x: Value, mean: Value, scale: Value, weight: Value | None, bias: Value | None
) -> Value:
    """`scale` is the reciprocal deviation. As in eager, each channel takes one multiply-add."""
    scale, others = _affine(scale, weight, None), (0, *range(2, x.rank))
    shift = _affine(ops.neg(ops.mul(mean, scale)), None, bias)
    return _affine(x, ops.unsqueeze(scale, *others), ops.unsqueeze(shift, *others))
