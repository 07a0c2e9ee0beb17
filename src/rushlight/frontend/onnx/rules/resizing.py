"""`Resize` and `Upsample`, one axis at a time.

Lengths and coordinates are rounded to float32 as ONNX Runtime rounds them, since they pick
elements, and the specification leaves their precision open.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, axis_in, one_of, rule, unless_empty
from rushlight.frontend.onnx.rules.windows import Ints
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import DType, Size, Value, sizes
from rushlight.ir.primitives import Concat
from rushlight.ops import add, div, mul, sub
from rushlight.ops.resampling import blended, filtered, keys_cubic
from rushlight.ops.windows import along, take

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_FROM_EDGE = ("asymmetric", "tf_half_pixel_for_nn")
_CROP = "tf_crop_and_resize"
_TIE = 1e-6
"""A coordinate that is this close to a half is taken for one that rounding has moved."""
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: _rounded_up_from(x, 0.5 + _TIE),
    "round_prefer_ceil": lambda x: _rounded_up_from(x, 0.5 - _TIE),
    "floor": ops.floor,
    "ceil": lambda x: ops.pointwise("ceil", x),
}
_MOST_NUMERATOR, _MOST_DENOMINATOR = 32, 1 << 12
"""The fractions that a rounded scale may stand for. float32 gives the fraction's own length as long
as the size times the numerator is below 2**22, and beyond that it loses count."""


@dataclass(frozen=True)
class _Axis:
    size: Size
    count: Size
    """The result's size."""
    scale: Value
    greatest_step: Size
    """A whole number that `1 / scale` does not exceed."""
    factor: int | None
    """The scale, if it is known to be whole."""

    def coordinates(self, transformation: str, dtype: DType, roi: Sequence[Value]) -> Value:
        """Where in the operand each element of the result lies."""
        places, scale = ops.convert(ops.iota([self.count]), dtype), ops.convert(self.scale, dtype)
        last, gaps = self.size - 1, sizes.maximum(self.count - 1, 1)
        if transformation == "align_corners":
            return div(mul(places, last), gaps)
        if transformation == _CROP:
            start, end = (ops.convert(x, dtype) for x in roi)
            spread = add(mul(start, last), div(mul(mul(places, sub(end, start)), last), gaps))
            return ops.select(ops.gt(self.count, 1), spread, mul(mul(add(start, end), 0.5), last))
        if transformation == "asymmetric":
            return div(places, scale)
        middles = div(add(places, 0.5), scale)
        if transformation == "tf_half_pixel_for_nn":
            return middles
        if transformation == "half_pixel_symmetric":
            lost = sub(1, div(self.count, mul(scale, self.size)))
            middles = add(mul(mul(lost, 0.5), self.size), middles)
        if transformation == "pytorch_half_pixel":
            return ops.select(ops.gt(self.count, 1), sub(middles, 0.5), 0)
        return sub(middles, 0.5)

    @property
    def is_unchanged(self) -> Value:
        """For an axis whose scale is known only when the graph runs."""
        return ops.and_(ops.eq(self.scale, 1), ops.eq(self.count, self.size))


# The result's sizes


def _scalars(x: Value, node: Context) -> list[Value]:
    """The elements of a vector. Those that a `Concat` takes from constants stay constants."""
    if (known := node.state.concrete(x)) is not None:
        return [ops.constant(np.asarray(n)) for n in known.flat]
    if isinstance(x.op, Concat):
        return [y for piece in x.operands for y in _scalars(piece, node)]
    if x.rank != 1 or not isinstance(count := x.shape[0], int):
        raise InvalidError("its scales or its roi are not a vector of a fixed length")
    return [ops.reshape(ops.slice_axis(x, 0, k, 1), ()) for k in range(count)]


def _scaled_length(size: Size, scale: float) -> Size | None:
    """`floor(size * scale)` with the product rounded to float32, if the size algebra can say it."""
    if isinstance(size, int):
        return math.floor(np.float32(size) * np.float32(scale))
    meant = Fraction(scale).limit_denominator(_MOST_DENOMINATOR)
    # A product that should be whole rounds up to that only if it falls short by under half an ulp.
    is_near = float(np.float32(meant)) == scale and Fraction(scale) >= meant - meant / 2**25
    if meant == scale or (is_near and meant.numerator <= _MOST_NUMERATOR):
        return size * meant.numerator // meant.denominator
    return None


def _by_scale(size: Size, scale: Value, node: Context) -> _Axis:
    scale = ops.convert(scale, DType.f32)
    count, factor, step = None, None, None
    if (known := node.state.concrete(scale)) is None:
        is_valid = ops.and_(ops.gt(scale, 0), ops.lt(scale, math.inf))
        node.check(is_valid, RuntimeError, "a scale is not a positive number")
    elif not 0 < (number := float(known)) < math.inf:
        raise InvalidError(f"a scale is {number}, which is not a positive number")
    else:
        count, step = _scaled_length(size, number), math.ceil(1 / number)
        factor = int(number) if number.is_integer() else None
    if factor:
        count = size * factor
    elif count is None:
        count = node.define(ops.convert(mul(scale, size), DType.i64))
    return _Axis(
        size, count, scale, step or sizes.ceil_divide(size, sizes.maximum(count, 1)), factor
    )


def _by_sizes(space: Sequence[Size], wanted: Sequence[Size], policy: str) -> list[_Axis]:
    pairs = [(sizes.maximum(size, 1), count) for size, count in zip(space, wanted, strict=True)]
    scales = [div(ops.as_value(count, DType.f32), size) for size, count in pairs]
    steps = [sizes.ceil_divide(size, sizes.maximum(count, 1)) for size, count in pairs]
    if policy == "stretch":
        ratios = map(sizes.divide_exactly, wanted, space)
        factors = [n if isinstance(n, int) and n > 0 else None for n in ratios]
        return [*map(_Axis, space, wanted, scales, steps, factors)]
    shrinks = policy == "not_larger"
    scale = functools.reduce(ops.minimum if shrinks else ops.maximum, scales)
    step = functools.reduce(sizes.maximum if shrinks else sizes.minimum, steps)
    rounded = ([(2 * n * count + size) // (2 * size) for size, count in pairs] for n in space)
    counts = (functools.reduce(sizes.minimum if shrinks else sizes.maximum, x) for x in rounded)
    return [_Axis(n, count, scale, step, None) for n, count in zip(space, counts, strict=True)]


# Interpolation


def _rounded_up_from(x: Value, fraction: float) -> Value:
    whole = ops.floor(x)
    return ops.select(ops.ge(sub(x, whole), fraction), add(whole, 1), whole)


def _repeated(x: Value, k: int, times: int) -> Value:
    copies = ops.broadcast(ops.unsqueeze(x, k), ops.replaced(x.shape, k, x.shape[k], times))
    return ops.reshape(copies, ops.replaced(x.shape, k, x.shape[k] * times))


@dataclass(frozen=True)
class _Filter:
    """Linear interpolation, which reaches one element each way, or cubic, which reaches two."""

    reach: int
    cubic_a: float
    antialias: bool
    exclude_outside: bool

    def _weights(self, axis: _Axis, places: Value, distances: Value) -> Value:
        weights = sub(1, distances) if self.reach == 1 else keys_cubic(distances, self.cubic_a)
        if not self.exclude_outside:
            return weights
        return ops.select(ops.and_(ops.ge(places, 0), ops.lt(places, axis.size)), weights, 0)

    def __call__(self, x: Value, k: int, axis: _Axis, at: Value) -> Value:
        if self.antialias and axis.greatest_step != 1:
            return self._antialiased(x, k, axis, at)
        if self.reach == 1:
            at = ops.minimum(ops.maximum(at, 0), axis.size - 1)
        first, offsets = ops.floor(at), range(1 - self.reach, 1 + self.reach)
        places = [add(ops.convert(first, DType.i64), n) for n in offsets]
        distances = [ops.absolute(sub(sub(at, first), n)) for n in offsets]
        weights = [self._weights(axis, *tap) for tap in zip(places, distances, strict=True)]
        if self.exclude_outside:
            total = functools.reduce(add, weights)
            weights = [div(weight, total) for weight in weights]
        # A point on an element reads no other, so no NaN spreads along an unchanged axis.
        places = [ops.select(ops.eq(at, first), places[self.reach - 1], place) for place in places]
        return blended(x, k, [*zip(places, weights, strict=True)])

    def _antialiased(self, x: Value, k: int, axis: _Axis, at: Value) -> Value:
        """The kernel widens as the image shrinks."""
        half = self.reach * sizes.maximum(axis.greatest_step, 1)
        places = add(ops.convert(ops.floor(at), DType.i64), sub(ops.iota([2 * half, 1]), half - 1))
        shrinkage = ops.minimum(ops.convert(axis.scale, at.dtype), 1)
        distances = mul(ops.absolute(sub(ops.convert(places, at.dtype), at)), shrinkage)
        weights = ops.select(
            ops.lt(distances, self.reach), self._weights(axis, places, distances), 0
        )
        return filtered(x, k, places, div(weights, ops.reduce(weights, "add", [0])))


def _in_order(axes: dict[int, _Axis]) -> list[tuple[int, _Axis]]:
    """Work along the later axes is the slower, so it comes where the image is smallest."""
    shrinks = {k: sizes.hint(axis.count) < sizes.hint(axis.size) for k, axis in axes.items()}
    return sorted(axes.items(), key=lambda x: (0, x[0]) if shrinks[x[0]] else (1, -x[0]))


def _rounded_to(x: Value, dtype: DType) -> Value:
    if x.dtype.is_float and not dtype.is_float:
        x = ops.minimum(ops.maximum(ops.pointwise("round", x), dtype.limits[0]), dtype.limits[1])
    return ops.convert(x, dtype)


def _axes(
    x: Value,
    chosen: Sequence[int],
    scales: Value | None,
    counts: Value | None,
    policy: str,
    node: Context,
) -> dict[int, _Axis]:
    one_of("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    if (given := scales or counts) is None or (scales and counts):
        raise InvalidError("it needs either scales or sizes")
    if len({*chosen}) < len(chosen):
        raise InvalidError("an axis is given twice")
    if sizes.known_different(given.type.count, len(chosen)):
        raise InvalidError(f"it has {given.type.count} scales or sizes for {len(chosen)} axes")
    given, space = ops.reshape(given, [len(chosen)]), [x.shape[k] for k in chosen]
    if counts:
        return dict(zip(chosen, _by_sizes(space, node.shape(given), policy), strict=True))
    columns = zip(chosen, space, _scalars(given, node), strict=True)
    return {k: _by_scale(size, scale, node) for k, size, scale in columns}


@rule("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    counts: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    node: Context,
) -> Value:
    how, dtype = coordinate_transformation_mode, x.dtype
    one_of("coordinate_transformation_mode", how, *_CENTRED, *_FROM_EDGE, "align_corners", _CROP)
    one_of("nearest_mode", nearest_mode, *_ROUNDINGS)
    reach = one_of("mode", mode, "nearest", "linear", "cubic")
    blend = _Filter(reach, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    chosen = [axis_in(k, x.rank) - x.rank for k in axes or range(x.rank)]
    resized = _axes(
        x, chosen, unless_empty(scales), unless_empty(counts), keep_aspect_ratio_policy, node
    )
    ends = _scalars(roi, node) if roi and how == _CROP else []
    if how == _CROP and len(ends) != 2 * len(chosen):
        raise InvalidError(f"its roi has {len(ends)} numbers for {len(chosen)} axes")
    wide = dtype.compute if dtype.is_float else DType.f32 if dtype.bytes < 4 else DType.f64
    x, precision = (ops.convert(x, wide), wide) if reach else (x, DType.f32)
    repeats = (
        how in (_FROM_EDGE if nearest_mode == "floor" else _CENTRED) and nearest_mode != "ceil"
    )
    beyond = ops.as_value(False, DType.bool)
    for k, axis in _in_order(resized):
        span = ends[chosen.index(k) :: len(chosen)]
        if axis.factor == 1 and [*map(ops.uniform, span)] in ([], [0, 1]):
            continue
        if axis.factor and repeats and not reach:
            x = _repeated(x, k, axis.factor)
            continue
        if not sizes.known_le(1, axis.size):
            has_source = ops.or_(ops.gt(axis.size, 0), ops.eq(axis.count, 0))
            node.check(has_source, RuntimeError, "an empty axis cannot be made longer")
        at = axis.coordinates(how, precision, span)
        if span:
            beyond = ops.or_(beyond, along(ops.or_(ops.lt(at, 0), ops.gt(at, axis.size - 1)), k))
        elif how == "tf_half_pixel_for_nn":
            at = ops.select(axis.is_unchanged, ops.convert(ops.iota(at.shape), precision), at)
        x = blend(x, k, axis, at) if reach else take(x, k, _ROUNDINGS[nearest_mode](at))
    return _rounded_to(ops.select(beyond, extrapolation_value, x) if ends else x, dtype)


@rule("Upsample")
@rule("Resize", until=10)
def upsample(x: Value, scales: Value, *, mode: str = "nearest", node: Context) -> Value:
    """The first definition does not say which element is nearest. ONNX Runtime takes the one before
    along an axis that grows, and the one after along one that shrinks."""
    if one_of("mode", mode, "nearest", "linear", "bilinear"):
        return resize(
            x, None, scales, mode="linear", coordinate_transformation_mode="asymmetric", node=node
        )
    for k, axis in _in_order(_axes(x, range(-x.rank, 0), scales, None, "stretch", node)):
        if axis.factor:
            x = _repeated(x, k, axis.factor)
        else:
            at = axis.coordinates("asymmetric", DType.f32, ())
            x = take(x, k, ops.select(ops.lt(axis.scale, 1), _ROUNDINGS["ceil"](at), at))
    return x
