"""Interpolation at arbitrary points, over any number of spatial axes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rushlight import ops
from rushlight.ir import Size, Value
from rushlight.ops import Operand, add, mul, sub
from rushlight.ops.polynomials import polynomial

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_KERNELS: dict[int, dict[int, Sequence[float]]] = {
    _NEAREST: {0: [1]},
    _LINEAR: {0: [1, -1], 1: [0, 1]},
    _CUBIC: {
        -1: [0, -0.75, 1.5, -0.75],
        0: [1, 0, -2.25, 1.25],
        1: [0, 0.75, 1.5, -1.25],
        2: [0, 0, -0.75, 0.75],
    },
}
"""Each neighbour's weight, as a polynomial in how far the point lies beyond neighbour 0."""


@dataclass(frozen=True)
class Tap:
    """An element that each point reads along one axis."""

    place: Value
    inside: Value
    weight: Value
    slope: Value
    """The derivative of the weight with respect to the grid's coordinate."""


def _padded(
    place: Value, size: Size, padding: int, corners: bool, nan_goes_last: bool
) -> tuple[Value, Value]:
    """The position in the image that the padding mode maps `place` to, and its derivative."""
    slope = ops.as_value(1, place.dtype)
    if padding == _REFLECTION:
        edge, span = (0, size - 1) if corners else (-0.5, size)
        away = sub(place, edge)
        extra = ops.rem(ops.absolute(away), span)
        flipped = ops.eq(ops.rem(ops.floor(ops.div(ops.absolute(away), span)), 2), 1)
        place = add(ops.select(flipped, sub(span, extra), extra), edge)
        slope = ops.select(ops.xor(flipped, ops.lt(away, 0)), -1, slope)
    if padding != _ZEROS:
        slope = ops.select(ops.and_(ops.gt(place, 0), ops.lt(place, size - 1)), slope, 0)
        place = ops.select(ops.ne(place, place), size - 1 if nan_goes_last else 0, place)
        place = ops.minimum(ops.maximum(place, 0), size - 1)
    return place, slope


def _taps(grid: Value, axis: int, size: Size, *settings: Any) -> Iterator[Tap]:
    mode, padding, corners = settings
    rank = grid.rank - 2
    padded = functools.partial(
        _padded, size=size, padding=padding, corners=corners, nan_goes_last=rank == 3
    )
    coordinate = ops.reshape(ops.slice_axis(grid, -1, rank - 1 - axis, 1), grid.shape[:-1])
    scale = mul(ops.as_value(size - 1 if corners else size, grid.dtype), 0.5)
    point = sub(mul(add(coordinate, 1), scale), 0 if corners else 0.5)
    if mode != _CUBIC:  # A cubic's neighbours are padded one by one.
        point, slope = padded(point)
        scale = mul(scale, slope)
    return _taps_at(point, size, mode, scale, lambda place: padded(place)[0])


def _taps_at(
    point: Value,
    size: Size,
    mode: int,
    scale: Operand = 1,
    pad: Callable[[Value], Value] | None = None,
) -> Iterator[Tap]:
    """`scale` is the derivative of the point, and `pad` moves a cubic's neighbours inside."""
    first = ops.pointwise("round" if mode == _NEAREST else "floor", point)
    beyond = sub(point, first)

    def at_point(coefficients: Sequence[float]) -> Value:
        return ops.broadcast(polynomial(beyond, coefficients), beyond.shape)

    for offset, kernel in _KERNELS[mode].items():
        place = pad(add(first, offset)) if pad and mode == _CUBIC else add(first, offset)
        inside = ops.and_(ops.ge(place, 0), ops.lt(place, size))
        slope = at_point([power * c for power, c in enumerate(kernel)][1:] or [0])
        yield Tap(ops.select(inside, place, 0), inside, at_point(kernel), mul(slope, scale))


def neighbours(x: Value, grid: Value, *settings: Any) -> Iterable[tuple[Tap, ...]]:
    grid = ops.widen(grid)
    return itertools.product(*(_taps(grid, k, n, *settings) for k, n in enumerate(x.shape[2:])))


def address(taps: Sequence[Tap], image: Value | None = None) -> tuple[list[int], list[Value]]:
    """A gather's axes and indices. Each point reads its `image`, by default that of its row."""
    indices = [image or ops.iota(taps[0].place.shape), *(tap.place for tap in taps)]
    return [0, *range(2, 2 + len(taps))], indices


def if_inside(x: Value, taps: Sequence[Tap]) -> Value:
    inside = functools.reduce(ops.and_, (tap.inside for tap in taps))
    return ops.select(ops.unsqueeze(inside, -1), x, 0)


def weighted(x: Value, factors: Iterable[Value]) -> Value:
    return mul(x, ops.unsqueeze(functools.reduce(mul, factors), -1))


def corner_terms(x: Value, points: Sequence[Value], image: Value | None = None) -> list[Value]:
    """The weighted corners, each `[*points, channels]`, that add up to a linear interpolation.
    The points are in pixels, with zeros outside. `image` is as for `address`."""
    taps = (_taps_at(point, size, _LINEAR) for point, size in zip(points, x.shape[2:], strict=True))
    return [_term(x, corner, image) for corner in itertools.product(*taps)]


def _term(x: Value, taps: Sequence[Tap], image: Value | None = None) -> Value:
    seen = if_inside(ops.widen(ops.gather(x, *address(taps, image))), taps)
    return weighted(seen, (tap.weight for tap in taps))


def grid_sample(x: Value, grid: Value, *settings: Any) -> Value:
    """The settings are the mode, the padding and `align_corners`, as PyTorch numbers them."""
    terms = []
    for taps in neighbours(x, grid, *settings):
        term = _term(x, taps)
        # At a coordinate that is not finite, eager gives NaN in an image and zero in a volume.
        terms.append(term if len(taps) == 2 else if_inside(term, taps))
    return ops.convert(ops.move_axes(functools.reduce(add, terms), [-1], 1), x.dtype)
