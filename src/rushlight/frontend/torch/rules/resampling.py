"""`interpolate`, one axis at a time. Coordinates round as eager's do, since they pick elements."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rushlight import ops
from rushlight.frontend.torch.rules.registry import aten, rule
from rushlight.ir import DType, Size, TensorType, Value, sizes
from rushlight.ops import add, mul, sub
from rushlight.ops.resampling import Taps, blended, filtered, keys_cubic
from rushlight.ops.windows import along, take, untake


@dataclass(frozen=True)
class _Resampling:
    size: Size
    count: Size
    """The result's size."""
    factor: float | None
    dtype: DType
    """The dtype of the coordinates."""

    def has_ratio(self, ratio: int) -> Value:
        return ops.eq(ops.as_value(self.count - ratio * self.size, DType.i64), 0)

    def places(self) -> Value:
        return ops.convert(ops.iota([self.count]), self.dtype)

    def step(self, align_corners: bool = False) -> Value:
        """How far apart in the operand the result's elements lie."""
        if align_corners:
            gaps = ops.as_value(self.count - 1, self.dtype)
            return ops.select(ops.gt(gaps, 0), ops.div(self.size - 1, gaps), 0)
        if self.factor is not None and self.factor > 0:
            return ops.as_value(1 / self.factor, self.dtype)
        return ops.div(ops.as_value(self.size, self.dtype), self.count)

    def greatest_step(self, align_corners: bool) -> Size:
        """A whole number that `step` does not exceed."""
        if align_corners:
            return sizes.ceil_divide(self.size, sizes.maximum(self.count - 1, 1))
        if self.factor is not None and self.factor > 0:
            return math.ceil(1 / self.factor)
        return sizes.ceil_divide(self.size, self.count)

    def centres(self, align_corners: bool) -> Value:
        """Where in the operand each element of the result has its centre."""
        if align_corners:
            return mul(self.places(), self.step(align_corners))
        # Eager's multiply-add is fused, and so rounds once.
        middles, step = (ops.convert(x, DType.f64) for x in (add(self.places(), 0.5), self.step()))
        return ops.convert(sub(mul(middles, step), 0.5), self.dtype)

    def split(self, centres: Value) -> tuple[Value, Value]:
        """The element before each centre, and how far beyond it the centre lies."""
        whole = ops.minimum(ops.floor(centres), self.size - 1)
        return ops.convert(whole, DType.i64), ops.minimum(sub(centres, whole), 1)


def _axes(
    x: Value | TensorType, out: Value | TensorType, factors: Sequence[Any], dtype: DType
) -> dict[int, _Resampling]:
    """The spatial axes, innermost first. `factors` is one optional list, or a number per axis."""
    if isinstance(factors[0], list | tuple):
        factors = factors[0]
    factors = [*factors] * (x.rank - 2 if len(factors) == 1 else 1)
    return {
        k: _Resampling(x.shape[k], out.shape[k], factors[k], dtype)
        for k in range(-1, 1 - x.rank, -1)
    }


def _in_order(
    axes: dict[int, _Resampling], backwards: bool = False
) -> list[tuple[int, _Resampling]]:
    """Work along the last axis is the slowest, so it comes where the image is smallest."""
    grows = sizes.hint(axes[-1].count) >= sizes.hint(axes[-1].size)
    return [*axes.items()][:: -1 if grows == backwards else 1]


def _in_pixel_kernel(x: Value, out: TensorType, channels_last: bool) -> Value:
    """Whether eager uses its kernel that copies whole pixels, and has its own rounding."""
    deep = ops.gt(ops.as_value(x.shape[1] if channels_last and x.rank > 3 else 0, DType.i64), 3)
    if x.rank != 4:
        return deep
    return ops.or_(deep, ops.le(ops.as_value(out.shape[2] + out.shape[3], DType.i64), 128))


def _floor(coordinates: Value) -> Value:
    return ops.convert(ops.floor(ops.convert(coordinates, DType.f32)), DType.i64)


def _nearest(axis: _Resampling, by_pixel: Value) -> Value:
    index = _floor(mul(axis.places(), axis.step()))
    for ratio in (1, 2):  # The pixel kernel ignores the factor when the sizes have these ratios.
        plain = ops.div(ops.iota([axis.count]), ratio)
        index = ops.select(ops.and_(by_pixel, axis.has_ratio(ratio)), plain, index)
    return index


def _nearest_exact(axis: _Resampling, by_pixel: Value) -> Value:
    direct = _floor(mul(add(axis.places(), 0.5), axis.step()))
    return ops.select(by_pixel, direct, _floor(add(ops.maximum(axis.centres(False), 0), 0.5)))


def _linear(axis: _Resampling, align_corners: bool) -> Taps:
    same = axis.has_ratio(1)
    centres = ops.select(same, axis.places(), ops.maximum(axis.centres(align_corners), 0))
    first, beyond = axis.split(centres)
    return [(first, sub(1, beyond)), (ops.select(same, first, add(first, 1)), beyond)]


def _cubic(axis: _Resampling, align_corners: bool) -> Taps:
    first, beyond = axis.split(axis.centres(align_corners))
    short = sub(1, beyond)
    distances = add(beyond, 1), beyond, short, add(short, 1)
    return [
        (add(first, k), keys_cubic(distance, -0.75)) for k, distance in enumerate(distances, -1)
    ]


def _lanczos(distance: Value) -> Value:
    """Lanczos' kernel, for distances up to 3."""
    angle = mul(distance, math.pi)
    waves = mul(ops.pointwise("sin", angle), ops.pointwise("sin", ops.div(angle, 3)))
    return ops.select(ops.eq(distance, 0), 1, ops.div(mul(waves, 3), mul(angle, angle)))


_FILTERS: dict[int, Callable[[Value], Value]] = {
    1: lambda distance: sub(1, distance),
    2: lambda distance: keys_cubic(distance, -0.5),
    3: _lanczos,
}
"""The antialiasing kernels, by the distance that each reaches."""


def _antialias_taps(axis: _Resampling, align_corners: bool, reach: int) -> tuple[Value, Value]:
    """`[width, count]` positions and weights, of a kernel that widens as the image shrinks."""
    step = axis.step(align_corners)
    stretch, centres = ops.maximum(step, 1), mul(add(axis.places(), 0.5), step)
    first = ops.maximum(ops.floor(add(sub(centres, mul(stretch, reach)), 0.5)), 0)
    offsets = ops.iota([2 * reach * axis.greatest_step(align_corners) + 1, 1])
    places = add(ops.convert(offsets, axis.dtype), first)
    distances = ops.div(ops.absolute(add(sub(places, centres), 0.5)), stretch)
    within = ops.and_(ops.lt(distances, reach), ops.lt(places, axis.size))
    weights = ops.select(within, _FILTERS[reach](distances), 0)
    total = ops.reduce(weights, "add", [0])
    weights = ops.select(ops.eq(total, 0), weights, ops.div(weights, total))
    same = axis.has_ratio(1)  # Eager leaves such an axis as it is, whatever the factor.
    places = ops.select(same, axis.places(), places)
    return places, ops.select(same, ops.convert(ops.eq(offsets, 0), axis.dtype), weights)


def _overloads(names: Sequence[str]) -> list[Any]:
    return [getattr(getattr(aten, name), form) for name in names for form in ("default", "vec")]


def _backwards(names: Sequence[str]) -> list[Any]:
    return [getattr(aten, f"{name}_backward").default for name in names]


def _picking(name: str, pick: Callable[[_Resampling, Value], Value]) -> None:
    names = [f"{name}{rank}d" for rank in (1, 2, 3)]

    @rule(*_backwards(names))
    def gradient(grad: Value, _size: Any, _shape: Any, *factors: Any, out: TensorType) -> Value:
        grad, by_pixel = ops.widen(grad), ops.as_value(True, DType.bool)
        for k, axis in _in_order(_axes(out, grad, factors, DType.f32), backwards=True):
            grad = untake(grad, k, pick(axis, by_pixel), axis.size)
        return ops.convert(grad, out.dtype)

    @rule(*_overloads(names))
    def resample(
        x: Value, _size: Any, *factors: Any, out: TensorType, channels_last: bool
    ) -> Value:
        by_pixel = _in_pixel_kernel(x, out, channels_last)
        single = _axes(x, out, factors, DType.f32)
        for k, axis in _in_order(_axes(x, out, factors, _coordinate_dtype(x))):
            index = ops.select(by_pixel, pick(single[k], by_pixel), pick(axis, by_pixel))
            x = take(x, k, index)
        return x


def _coordinate_dtype(x: Value) -> DType:
    return DType.f64 if x.dtype is DType.f64 else DType.f32


def _blending(names: Sequence[str], taps: Callable[[_Resampling, bool], Taps]) -> None:
    @rule(*_backwards(names))
    def gradient(
        grad: Value, _size: Any, _shape: Any, align_corners: bool, *factors: Any, out: TensorType
    ) -> Value:
        grad = ops.widen(grad)
        for k, axis in _in_order(_axes(out, grad, factors, grad.dtype), backwards=True):
            sums = ops.full(ops.replaced(grad.shape, k, axis.size), 0, grad.dtype)
            for at, weights in taps(axis, align_corners):
                shares = ops.move_axes(mul(grad, along(weights, k)), [k], 0)
                sums = ops.scatter(sums, [k], [at], shares, "add")
            grad = sums
        return ops.convert(grad, out.dtype)

    def blend(x: Value, k: int, axis: _Resampling, align_corners: bool) -> Value:
        return blended(x, k, taps(axis, align_corners))

    rule(*_overloads(names))(functools.partial(_axis_by_axis, blend))


def _antialiased(x: Value, k: int, axis: _Resampling, align_corners: bool, reach: int) -> Value:
    return filtered(x, k, *_antialias_taps(axis, align_corners, reach))


def _antialiased_gradient(reach: int, grad: Value, *settings: Any, out: TensorType) -> Value:
    _size, _shape, align_corners, *factors = settings
    grad = ops.widen(grad)
    for k, axis in _in_order(_axes(out, grad, factors, grad.dtype), backwards=True):
        places, weights = _antialias_taps(axis, align_corners, reach)
        shares = mul(ops.unsqueeze(grad, k - 1), along(weights, k))
        shares = ops.select(along(ops.eq(weights, 0), k), 0, shares)
        places = ops.convert(ops.minimum(places, axis.size - 1), DType.i64)
        grad = untake(shares, k, places, axis.size)
    return ops.convert(grad, out.dtype)


def _axis_by_axis(resample: Callable[..., Value], x: Value, *settings: Any, out: TensorType) -> Any:
    _size, align_corners, *factors = settings
    if not x.dtype.is_float:
        return NotImplemented
    x = ops.widen(x)
    for k, axis in _in_order(_axes(x, out, factors, x.dtype)):
        x = resample(x, k, axis, align_corners)
    return ops.convert(x, out.dtype)


for _reach, _kind in enumerate(("bilinear", "bicubic", "lanczos"), 1):
    _name, _filter = f"_upsample_{_kind}2d_aa", functools.partial(_antialiased, reach=_reach)
    rule(*_overloads([_name]))(functools.partial(_axis_by_axis, _filter))
    rule(*_backwards([_name]))(functools.partial(_antialiased_gradient, _reach))
_picking("upsample_nearest", _nearest)
_picking("_upsample_nearest_exact", _nearest_exact)
_blending(["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"], _linear)
_blending(["upsample_bicubic2d"], _cubic)
