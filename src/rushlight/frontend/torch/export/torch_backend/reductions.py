"""Reductions, sorting and normalisation, in the ops of the back-end contract."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import OpOverload
from rushlight.frontend.torch.export.torch_backend.registry import (
    along,
    axes_of,
    decomposes,
    widened,
)

aten = compat.aten


def _accumulated(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """The operand in the dtype that eager sums it in."""
    converted: Tensor = widened(x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)))
    return converted


def _count(x: Tensor, dims: Any) -> Any:
    return math.prod(x.shape[axis] for axis in axes_of(x, dims))


@decomposes("sum.dim_IntList")
def _sum(x: Tensor, dims: Any, keep: bool, dtype: Any) -> Tensor:
    x = _accumulated(x, dtype)
    return x.sum(axes_of(x, dims), keep) if x.dim() else x


@decomposes("sum prod mean", with_op=True)
def _of_all(op: OpOverload, x: Tensor, dtype: Any) -> Any:
    if op is aten.prod.default:
        return x.flatten().prod(0, dtype=dtype)
    return (_sum if op is aten.sum.default else _mean)(x, None, False, dtype)


@decomposes("mean.dim")
def _mean(x: Tensor, dims: Any, keep: bool, dtype: Any) -> Tensor:
    mean: Tensor = _sum(x, dims, keep, dtype) / _count(x, dims)
    return mean


@decomposes("prod.dim_int")
def _prod(x: Tensor, dim: int, keep: bool, dtype: Any) -> Tensor:
    x = _accumulated(x, dtype)
    return x.prod(dim % x.dim(), keep) if x.dim() else x


@decomposes("cumsum cumprod", with_op=True)
def _scan(op: OpOverload, x: Tensor, dim: int, dtype: Any) -> Any:
    x = _accumulated(x, dtype)
    return op(x, dim % x.dim()) if x.dim() else x


@decomposes("logcumsumexp _logcumsumexp", wide=True)
def _logcumsumexp(x: Tensor, dim: int) -> Any:
    """A scan by doubling: one shift by the largest element would lose the first sums."""
    size = x.shape[dim] if x.dim() else 1
    if not isinstance(size, int):
        return NotImplemented
    for step in (2**k for k in range(max(size - 1, 0).bit_length())):
        later = x.narrow(dim, step, size - step).logaddexp(x.narrow(dim, 0, size - step))
        x = torch.cat([x.narrow(dim, 0, step), later], dim)
    return x


@decomposes("max.dim min.dim", with_op=True)
def _extreme_with_index(op: OpOverload, x: Tensor, dim: int, keep: bool) -> Any:
    if not x.dim():
        return x, torch.zeros_like(x, dtype=torch.int64)
    return tuple(op(x.int() if x.dtype is torch.bool else x, dim % x.dim(), keep))


@decomposes("amax amin max min", with_op=True)
def _extreme(op: OpOverload, x: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
    for axis in reversed(axes_of(x, dims)):
        x = (x.max if "max" in op.name() else x.min)(axis, keep)[0]
    return x


@decomposes("argmax argmin", with_op=True)
def _index_of_extreme(op: OpOverload, x: Tensor, dim: int | None, keep: bool) -> Tensor:
    extreme = torch.max if op is aten.argmax.default else torch.min
    if dim is None:
        return extreme(x.flatten(), 0)[1].reshape([1] * x.dim() * keep)
    return extreme(x, dim, keep)[1]


@decomposes("any any.dim any.dims all all.dim all.dims _is_all_true _is_any_true", with_op=True)
def _any(op: OpOverload, x: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
    if dims == []:
        return x != 0
    if "any" in op.name():
        return (x != 0).sum(axes_of(x, dims), keep) != 0
    return (x == 0).sum(axes_of(x, dims), keep) == 0


def _moments(x: Tensor, dims: Any, correction: Any = 0) -> tuple[Tensor, Tensor]:
    """The variance and the mean, with the reduced axes kept."""
    mean = x.mean(dims, True)
    deviation, count = x - mean, torch.scalar_tensor(_count(x, dims), dtype=x.dtype)
    if isinstance(number := _count(x, dims), int):
        return (deviation * deviation).sum(dims, True) / max(number - correction, 0), mean
    return (deviation * deviation).sum(dims, True) / (count - correction).clamp(min=0), mean


@decomposes(
    "var.correction std.correction var_mean.correction std_mean.correction", wide=True, with_op=True
)
def _variance(op: OpOverload, x: Tensor, dims: Any, correction: Any, keep: bool) -> Any:
    axes = axes_of(x, dims)
    moments = _moments(x, axes, 1 if correction is None else correction)
    spread, mean = (moment if keep else moment.squeeze(axes) for moment in moments)
    spread = spread.sqrt() if "std" in op.name() else spread
    return (spread, mean) if "mean" in op.name() else spread


@decomposes("_softmax _log_softmax _safe_softmax", wide=True, with_op=True)
def _softmax(op: OpOverload, x: Tensor, dim: int, setting: Any) -> Tensor:
    x = widened(x.to(setting)) if isinstance(setting, torch.dtype) else x
    largest = x.amax(dim, True)
    shifted = x - largest
    powers = shifted.exp()
    total = powers.sum(dim, True)
    if op is aten._log_softmax.default:
        return shifted - total.log()
    if op is aten._softmax.default:
        return powers / total
    return (powers / total).masked_fill(largest == -math.inf, 0)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, axis: int = -1) -> Tensor:
    x = x if weight is None else x * along(weight, axis, x.dim())
    return x if bias is None else x + along(bias, axis, x.dim())


@decomposes("native_layer_norm", wide=True)
def _layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    variance, mean = _moments(x, [*range(x.dim() - len(shape), x.dim())])
    scale = (variance + eps).rsqrt()
    return _affine((x - mean) * scale, weight, bias), mean, scale


@decomposes("native_group_norm", wide=True)
def _group_norm(x: Tensor, weight: Any, bias: Any, *settings: Any) -> Any:
    *_, groups, eps = settings
    grouped = x.unflatten(1, (groups, x.shape[1] // groups))
    variance, mean = _moments(grouped, [*range(2, grouped.dim())])
    scale = (variance + eps).rsqrt()
    normalised = ((grouped - mean) * scale).flatten(1, 2)
    return _affine(normalised, weight, bias, 1), mean.flatten(1), scale.flatten(1)


@decomposes("native_batch_norm", wide=True)
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    training, _momentum, eps = settings
    if training:
        variance, mean = (m.flatten() for m in _moments(x, [0, *range(2, x.dim())]))
    scale = (variance + eps).rsqrt()
    normalised = (x - along(mean, 1, x.dim())) * along(scale, 1, x.dim())
    saved = (mean, scale) if training else (x.new_zeros(0), x.new_zeros(0))
    return _affine(normalised, weight, bias, 1), *saved


@decomposes("batch_norm")
def _whole_batch_norm(*args: Any) -> Any:
    return NotImplemented if args[5] else aten.native_batch_norm(*args[:8])[0]


@decomposes("_native_batch_norm_legit_no_training")
def _batch_norm_for_inference(*args: Any) -> Any:
    return aten.native_batch_norm(*args[:5], False, *args[5:])


@decomposes("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(*args: Any) -> Any:
    return aten.native_batch_norm(*args[:3], None, None, *args[3:])


@decomposes("sort sort.stable")
def _sort(x: Tensor, *settings: Any) -> Any:
    """The back ends' sort is stable."""
    dim, descending = settings[-2:]
    if not x.dim():
        return x, torch.zeros_like(x, dtype=torch.int64)
    return tuple(aten.sort.default(x.int() if x.dtype is torch.bool else x, dim, descending))


@decomposes("topk")
def _topk(x: Tensor, count: Any, dim: int, largest: bool, _sorted: bool) -> Any:
    return [y.narrow(dim, 0, count) if x.dim() else y for y in x.sort(dim, largest)]


@decomposes("kthvalue")
def _kthvalue(x: Tensor, k: Any, dim: int, keep: bool) -> Any:
    picked = [y.narrow(dim, k - 1, 1) if x.dim() else y for y in x.sort(dim)]
    return picked if keep else [y.squeeze(dim) for y in picked]


@decomposes("bucketize.Tensor")
def _bucketize(x: Tensor, boundaries: Tensor, _int32: bool, right: bool) -> Tensor:
    """A binary search, with enough steps for any length if that is dynamic."""
    size, below = boundaries.shape[0], torch.zeros_like(x, dtype=torch.int64)
    for k in reversed(range(size.bit_length() if isinstance(size, int) else 32)):
        further = below + 2**k
        boundary = boundaries[(further - 1).clamp(max=size - 1).flatten()].reshape(x.shape)
        is_beyond = (boundary > x if right else boundary >= x) | (further > size)
        below = torch.where(is_beyond, below, further)
    return below


@decomposes("nll_loss_forward nll_loss2d_forward", wide=True)
def _nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    axis, is_ignored = int(x.dim() > 1), target == ignored
    classes = target.long().masked_fill(is_ignored, 0).reshape(x.shape[:axis] + x.shape[axis + 1 :])
    losses = -x.gather(axis, classes.unsqueeze(axis)).squeeze(axis)
    weights = torch.ones_like(losses) if weight is None else weight[classes[None]].squeeze(0)
    losses, weights = (y.masked_fill(is_ignored, 0) for y in (losses * weights, weights))
    if reduction == 0 and axis:
        return losses, x.new_zeros(())
    return losses.sum() / weights.sum() if reduction == 1 else losses.sum(), weights.sum()
