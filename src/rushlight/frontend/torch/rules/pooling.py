"""Pooling over one to three axes, and its gradients."""

import functools
from collections.abc import Callable
from typing import Any

from rushlight.frontend.torch.rules.indexing import checked
from rushlight.frontend.torch.rules.registry import Checker, aten, rule
from rushlight.ir import Shape, Size, TensorType, Value, sizes
from rushlight.ir.primitives import Combiner, ReduceWindow
from rushlight.ops import pooling
from rushlight.ops.windows import per_axis


def _windows(combiner: Combiner, space: Shape, counts: Shape, *settings: Any) -> ReduceWindow:
    """The windows that give PyTorch's result size, `counts`, which settles what `ceil` adds."""
    window, stride, padding, dilation, ceil = settings
    window, strides, dilations, before = (
        per_axis(setting, len(space)) for setting in (window, stride or window, dilation, padding)
    )
    op = ReduceWindow(strides, dilations, before, before, window, combiner)
    return pooling.covering(op, space, counts) if ceil else op


def _max_pool(rank: int, x: Value, *settings: Any, out: TensorType) -> tuple[Value, Value]:
    counts = out.shape[-rank:]
    return pooling.max_pool(_windows("max", x.shape[-rank:], counts, *settings), x, counts)


def _max_pool_backward(rank: int, grad: Value, x: Value, *settings: Any) -> Value:
    return pooling.unpool(rank, grad, settings[-1], x.shape, "add")


def _max_unpool(
    rank: int, x: Value, positions: Value, *_: Any, out: TensorType, check: Checker
) -> Value:
    area = sizes.product(out.shape[-rank:])
    positions = checked(positions, area, check, RuntimeError, "Found an invalid max index")
    return pooling.unpool(rank, x, positions, out.shape, None)


def _averaging(space: Shape, counts: Shape, *settings: Any) -> tuple[ReduceWindow, Value | Size]:
    """The windows to sum, and what to divide the sums by."""
    window, stride, padding, ceil, count_padding, divisor = settings
    op = _windows("add", space, counts, window, stride, padding, [1], ceil)
    if divisor is not None:
        return op, divisor
    if not ceil and (count_padding or all(padding == 0 for padding in op.before)):
        return op, sizes.product(op.window)
    counted = op.before if count_padding else (0,) * len(space)
    return op, pooling.divisors(op, space, counts, counted, counted)


def _avg_pool(rank: int, x: Value, *settings: Any, out: TensorType) -> Value:
    return pooling.avg_pool(*_averaging(x.shape[-rank:], out.shape[-rank:], *settings), x)


def _avg_pool_backward(rank: int, grad: Value, x: Value, *settings: Any) -> Value:
    op, divisor = _averaging(x.shape[-rank:], grad.shape[-rank:], *settings)
    return pooling.avg_pool_backward(op, divisor, grad, x)


def _to_result_size(pool: Callable[[Value, Shape], Any]) -> Callable[..., Any]:
    return lambda rank, x, _counts, *, out: pool(x, out.shape[-rank:])


def _fractional_max_pool(rank: int, x: Value, window: Shape, *rest: Any, out: TensorType) -> Any:
    return pooling.fractional_max_pool(x, out.shape[-rank:], window, samples=rest[-1])


_FAMILIES: dict[str, Any] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _to_result_size(pooling.adaptive_max_pool),
    "adaptive_max_pool{}d_backward": _max_pool_backward,
    "fractional_max_pool{}d": _fractional_max_pool,
    "fractional_max_pool{}d_backward": _max_pool_backward,
    "max_unpool{}d": _max_unpool,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _to_result_size(pooling.adaptive_avg_pool),
    "_adaptive_avg_pool{}d_backward": pooling.adaptive_avg_pool_backward,
}
for _name, _function in _FAMILIES.items():
    for _rank in (2, 3):
        rule(getattr(aten, _name.format(_rank)))(functools.partial(_function, _rank))
rule(aten.max_pool1d.default)(lambda *args, out: _max_pool(1, *args, out=out)[0])
