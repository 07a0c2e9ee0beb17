"""The losses whose kernels check their operands, which PyTorch's decompositions of them do not."""

from rushlight.frontend.rules.indexing import checked
from rushlight.frontend.rules.registry import Checker, aten, rule
from rushlight.ir import ops
from rushlight.ir.graph import Value
from rushlight.ir.sizes import Size
from rushlight.ir.types import DType

_NONE, _MEAN = 0, 1


def _total(x: Value) -> Value:
    return ops.reduce(x, "add", range(x.rank))


def _targets(
    x: Value, target: Value, weight: Value | None, ignored: Size, check: Checker
) -> tuple[int, Value, Value, Value]:
    """The axis of the classes; then, for each sample, its class, its weight and if it counts."""
    axis = min(x.rank - 1, 1)
    target = ops.reshape(ops.convert(target, DType.i64), ops.replaced(x.shape, axis))
    counted = ops.ne(target, ignored)
    target = ops.select(counted, target, 0)
    target = checked(target, x.shape[axis], check, IndexError, "Target is out of bounds.")
    if weight is None:
        return axis, target, ops.convert(counted, x.dtype.compute), counted
    weights = ops.select(counted, ops.widen(ops.gather(weight, [0], [target])), 0)
    return axis, target, weights, counted


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    x: Value, target: Value, weight: Value | None, reduction: int, ignored: Size, *, check: Checker
) -> tuple[Value, Value]:
    axis, target, weights, counted = _targets(x, target, weight, ignored, check)
    indices = [ops.iota(target.shape, k) for k in range(target.rank)]
    indices.insert(axis, target)
    scores = ops.widen(ops.gather(x, range(x.rank), indices))
    loss, total = ops.select(counted, ops.mul(ops.neg(scores), weights), 0), _total(weights)
    if reduction != _NONE:
        loss = ops.div(_total(loss), total) if reduction == _MEAN else _total(loss)
    elif x.rank > 1:
        total = ops.as_value(0, x.dtype)
    return ops.convert(loss, x.dtype), ops.convert(total, x.dtype)


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: Size,
    total: Value,
    *,
    check: Checker,
) -> Value:
    axis, target, weights, counted = _targets(x, target, weight, ignored, check)
    grad = ops.div(ops.widen(grad), ops.widen(total)) if reduction == _MEAN else ops.widen(grad)
    shares = ops.select(counted, ops.neg(ops.mul(grad, weights)), 0)
    chosen = ops.eq(ops.iota(x.shape, axis), ops.unsqueeze(target, axis))
    return ops.convert(ops.select(chosen, ops.unsqueeze(shares, axis), 0), x.dtype)


@rule(aten.binary_cross_entropy)
def binary_cross_entropy(
    x: Value, target: Value, weight: Value | None, reduction: int, *, check: Checker
) -> Value:
    for name, operand in (("input", x), ("target", target)):
        within = ops.and_(ops.ge(operand, 0), ops.le(operand, 1))
        check(within, RuntimeError, f"all elements of {name} should be between 0 and 1")
    chance, target = ops.widen(x), ops.reshape(ops.widen(target), x.shape)
    hit = ops.maximum(ops.log(chance), -100)
    miss = ops.maximum(ops.pointwise("log1p", ops.neg(chance)), -100)
    loss = ops.sub(ops.mul(ops.sub(target, 1), miss), ops.mul(target, hit))
    if weight is not None:
        loss = ops.mul(loss, ops.convert(weight, loss.dtype))
    if reduction != _NONE:
        loss = ops.mean(loss, range(x.rank)) if reduction == _MEAN else _total(loss)
    return ops.convert(loss, x.dtype)
