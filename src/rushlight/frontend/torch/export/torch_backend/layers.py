"""Matrix products, attention, convolution, pooling and resampling, in the contract's ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import OpOverload
from rushlight.frontend.torch.export.torch_backend.pointwise import as_tensor
from rushlight.frontend.torch.export.torch_backend.registry import along, decomposes, is_static

aten = compat.aten


@decomposes("addmm baddbmm addbmm", wide=True, with_op=True)
def _addmm(op: OpOverload, bias: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Any:
    product = left.mm(right) if left.dim() == 2 else left.bmm(right)
    product = product.sum(0) if op is aten.addbmm.default else product
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product.add(bias, alpha=beta)


@decomposes("mv")
def _mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix.mm(vector[:, None]).squeeze(1)


@decomposes("_int_mm")
def _int_mm(left: Tensor, right: Tensor) -> Tensor:
    return left.int().mm(right.int())


@decomposes("_trilinear", wide=True)
def _trilinear(*args: Any) -> Tensor:
    factors = []
    for x, axes in zip(args[:3], args[3:6], strict=True):
        for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes):
            x = x.unsqueeze(axis)
        factors.append(x)
    letters = "abcdefghijklmnopqrstuvwxyz"[: factors[0].dim()]
    summed = {letters[axis] for axis in args[6]}
    kept = "".join(letter for letter in letters if letter not in summed)
    return torch.einsum(f"{letters},{letters},{letters}->{kept}", *factors)


@decomposes("_weight_norm_interface", wide=True)
def _weight_norm(direction: Tensor, length: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(direction.dim()) if axis != dim % direction.dim()]
    norm = (direction * direction).sum(others, True).sqrt() if others else direction.abs()
    return direction * (length / norm), norm


def _scores(query: Tensor, key: Tensor, mask: Any, causal: bool, scale: Any) -> Tensor:
    if scale is None:
        width = query.shape[-1]
        scale = width**-0.5 if isinstance(width, int) else as_tensor(width, query.dtype).rsqrt()
    scores: Tensor = query @ _for_each_head(key, query).mT * scale
    if causal:
        is_later = torch.arange(key.shape[-2]) > torch.arange(query.shape[-2])[:, None]
        scores = scores.masked_fill(is_later, -math.inf)
    if mask is None:
        return scores
    return scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values that groups of the queries' heads share."""
    times = query.shape[-3] // x.shape[-3] if min(x.dim(), query.dim()) > 2 else 1
    if isinstance(times, int) and (times <= 1 or is_static(x.shape[-3], 1)):
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], times, *x.shape[-2:]).flatten(-4, -3)


@decomposes("scaled_dot_product_attention", wide=True)
def _attention(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
    mask, dropout, causal, scale, _grouped = settings
    scores = _scores(query, key, mask, causal, scale)
    weights = scores.softmax(-1) if mask is None else aten._safe_softmax(scores, -1)
    return F.dropout(weights, dropout) @ _for_each_head(value, query)


@decomposes("_scaled_dot_product_flash_attention_for_cpu", wide=True)
def _flash_attention(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Any:
    _dropout, causal, mask, scale = settings
    scores = _scores(query, key, mask, causal, scale)
    total = scores.logsumexp(-1)
    mixed = aten._safe_softmax(scores, -1) @ _for_each_head(value, query)
    return mixed, total.masked_fill(total == -math.inf, 0)


@decomposes("_scaled_dot_product_flash_attention_for_cpu_backward", wide=True)
def _flash_attention_backward(grad: Tensor, query: Tensor, key: Tensor, *rest: Any) -> Any:
    value, mixed, total, _dropout, causal, mask, scale = rest
    scale = as_tensor(query.shape[-1], query.dtype).rsqrt() if scale is None else scale
    weights = (_scores(query, key, mask, causal, scale) - total[..., None]).exp()
    slopes = grad @ _for_each_head(value, query).mT - (grad * mixed).sum(-1, True)
    slopes = slopes * weights * scale
    shared = (
        x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (slopes.mT @ query, weights.mT @ grad)
    )
    return slopes @ _for_each_head(key, query), *shared


def _each(setting: Sequence[Any] | int, rank: int) -> list[Any]:
    """A setting for each spatial axis, where ATen lets one stand for all."""
    given = [setting] if isinstance(setting, int) else [*setting]
    return given * rank if len(given) == 1 else given


@decomposes("convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Any:
    *steps, transposed, extra, groups = settings
    stride, padding, dilation, extra = (_each(s, x.dim() - 2) for s in (*steps, extra))
    if not transposed:
        return aten.convolution(x, weight, bias, stride, padding, dilation, False, extra, groups)
    # The back ends refuse or misplace some of a transposed one's paddings and groups.
    amounts = []
    for axis in range(x.dim() - 1, 1, -1):
        k = axis - 2
        if stride[k] > 1:
            spread = F.pad(
                x.unsqueeze(axis + 1), [0, 0] * (x.dim() - 1 - axis) + [0, stride[k] - 1]
            )
            x = spread.flatten(axis, axis + 1)
        reach = dilation[k] * (weight.shape[axis] - 1) - padding[k]
        amounts += [reach, reach + extra[k] - (stride[k] - 1)]
    spatial, ones = [*range(2, x.dim())], [1] * (x.dim() - 2)
    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(spatial)
    zeros = [0] * len(ones)
    return aten.convolution(
        F.pad(x, amounts), weight, bias, ones, zeros, dilation, False, zeros, groups
    )


@decomposes("convolution_backward")
def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _sizes: Any, *rest: Any) -> Any:
    *steps, transposed, _extra, groups, wanted = rest
    stride, padding, dilation = (_each(s, x.dim() - 2) for s in steps)
    spatial, zeros = range(2, x.dim()), [0] * (x.dim() - 2)

    def cropped(y: Tensor, like: Tensor) -> Tensor:
        for axis in spatial:
            y = y.narrow(axis, 0, like.shape[axis])
        return y

    def for_input() -> Tensor:
        extra = [step - 1 for step in stride] if not transposed else zeros
        settings = stride, padding, dilation, not transposed, extra, groups
        return cropped(aten.convolution(grad, weight, None, *settings), x)

    def for_weight() -> Tensor:
        """The batch is what this convolution sums over."""
        image, kernel = (grad, x) if transposed else (x, grad)
        image = torch.unflatten(image, 1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        settings = dilation, padding, stride, False, zeros, groups
        sums = aten.convolution(image, kernel.transpose(0, 1), None, *settings)
        return cropped(sums, weight).transpose(0, 1)

    def for_bias() -> Tensor:
        return grad.sum([0, *spatial])

    makers = for_input, for_weight, for_bias
    return [make() if is_wanted else None for make, is_wanted in zip(makers, wanted, strict=True)]


def _on_a_batch(op: OpOverload, rank: int, x: Tensor, *settings: Any) -> Any:
    if x.dim() == rank + 2:
        return op(x, *settings)
    results = op(x[None], *settings)
    return results.squeeze(0) if isinstance(results, Tensor) else [y.squeeze(0) for y in results]


@decomposes("max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d", with_op=True)
def _pool(op: OpOverload, x: Tensor, kernel: Any, stride: Any, *rest: Any) -> Any:
    rank = 2 if "2d" in op.name() else 3
    settings = (
        _each(s, rank) if isinstance(s, list) else s for s in (kernel, stride or kernel, *rest)
    )
    return _on_a_batch(op, rank, x, *settings)


@decomposes("max_pool1d")
def _max_pool1d(
    x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Any:
    given = zip((1, 1, 0, 1), (kernel, stride or kernel, padding, dilation), strict=True)
    settings = ([first, *_each(setting, 1)] for first, setting in given)
    return aten.max_pool2d_with_indices(x.unsqueeze(-2), *settings, ceil)[0].squeeze(-2)


@decomposes(
    "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d",
    with_op=True,
)
def _adaptive_pool(op: OpOverload, x: Tensor, sizes: Sequence[Any]) -> Any:
    """Where the windows are all alike, it is a plain pool, which more back ends take."""
    rank, given = len(sizes), x.shape[-len(sizes) :]
    pairs = [*zip(given, sizes, strict=True)]
    if not all(isinstance(b, int) and b and is_static(a % b, 0) for a, b in pairs):
        return _on_a_batch(op, rank, x, sizes)
    if "avg" in op.name() and all(size == 1 for size in sizes):
        return x.mean([*range(-rank, 0)], True)
    if not all(isinstance(size, int) for size in given):
        return _on_a_batch(op, rank, x, sizes)
    name = f"avg_pool{rank}d" if "avg" in op.name() else f"max_pool{rank}d_with_indices"
    return getattr(aten, name)(x, [a // b for a, b in pairs])


def _scattered_in_planes(
    shape: Any, rank: int, places: Tensor, values: Tensor, add: bool
) -> Tensor:
    planes = values.new_zeros(*shape[:-rank], math.prod(shape[-rank:]))
    scatter = planes.scatter_add if add else planes.scatter
    return scatter(-1, places.flatten(-rank), values.flatten(-rank)).reshape(shape)


@decomposes(
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward"
    " adaptive_max_pool2d_backward adaptive_max_pool3d_backward",
    with_op=True,
)
def _max_pool_backward(op: OpOverload, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return _scattered_in_planes(x.shape, 2 if "2d" in op.name() else 3, rest[-1], grad, True)


@decomposes("max_unpool2d max_unpool3d")
def _max_unpool(x: Tensor, places: Tensor, sizes: Sequence[Any], *_: Any) -> Tensor:
    return _scattered_in_planes([*x.shape[: -len(sizes)], *sizes], len(sizes), places, x, False)


def _ratio(size: Any, new_size: Any, factor: float | None, dtype: torch.dtype) -> Tensor:
    """How far apart the output's samples lie in the input, rounded as eager rounds it."""
    if factor:
        return as_tensor(1 / factor, dtype)
    return as_tensor(size, dtype) / as_tensor(new_size, dtype)


def _sizes_and_factors(op: OpOverload, x: Tensor, sizes: Any, factors: Any) -> Any:
    if op.name().endswith(".vec"):
        factors = factors[0] or [None] * len(sizes)
        pairs = zip(x.shape[2:], factors, strict=True)
        sizes = sizes or [n * int(k) if k == int(k) else torch.sym_int(n * k) for n, k in pairs]
    return zip(range(2, x.dim()), sizes, factors, strict=True)


def _all_ranks(*stems: str) -> str:
    return " ".join(f"{stem} {stem}.vec" for stem in stems)


@decomposes(
    _all_ranks(
        *(f"{x}{k}d" for x in ("upsample_nearest", "_upsample_nearest_exact") for k in "123")
    ),
    with_op=True,
)
def _nearest(op: OpOverload, x: Tensor, sizes: Any, *factors: Any) -> Tensor:
    for axis, size, factor in _sizes_and_factors(op, x, sizes, factors):
        old, steps = x.shape[axis], torch.arange(size)
        ratio = _ratio(old, size, factor, torch.float32)
        places = ((steps + 0.5 if "exact" in op.name() else steps) * ratio).long()
        if "exact" not in op.name() and (is_static(size - old, 0) or is_static(size - 2 * old, 0)):
            places = steps // (size // old)  # Eager then takes no notice of the factor.
        x = x.index_select(axis, places.clamp(max=old - 1))
    return x


def _cubic_weights(t: Tensor) -> list[Tensor]:
    """Keys's kernel with a = -0.75, at the four samples around an offset `t`."""
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]
    far = [((-0.75 * d + 3.75) * d - 6) * d + 3 for d in (t + 1, 2 - t)]
    return [far[0], *near, far[1]]


@decomposes(
    _all_ranks(*(f"upsample_{x}" for x in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"))),
    wide=True,
    with_op=True,
)
def _interpolate(op: OpOverload, x: Tensor, sizes: Any, corners: bool, *factors: Any) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    is_cubic = "cubic" in op.name()
    for axis, size, factor in _sizes_and_factors(op, x, sizes, factors):
        old, steps = x.shape[axis], torch.arange(size, dtype=x.dtype)
        if is_static(size - old, 0) and not (is_cubic and factor):
            continue
        if corners:
            places = steps * _ratio(old - 1, torch.sym_max(size - 1, 1), None, x.dtype)
        else:
            places = (steps + 0.5) * _ratio(old, size, factor, x.dtype) - 0.5
        places = places if is_cubic else places.clamp(min=0)
        first = places.floor().long().clamp(max=old - 1)
        t = (places - first).clamp(0, 1)
        taps = enumerate(_cubic_weights(t), -1) if is_cubic else enumerate([1 - t, t])
        terms = [
            x.index_select(axis, (first + k).clamp(0, old - 1)) * along(weight, axis, x.dim())
            for k, weight in taps
        ]
        x = sum(terms[1:], terms[0])
    return x
