"""`GridSample`, and pooling over regions of interest."""

import functools
from collections.abc import Callable, Sequence

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, one_of, rule
from rushlight.frontend.onnx.rules import windows
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import DType, Shape, Value, apply
from rushlight.ir.composites import SegmentReduce
from rushlight.ir.primitives import Combiner
from rushlight.ops import add, div, mul, sampling, sub

_MOST_SAMPLES = 1 << 16
"""Along one side of a bin. It keeps the number of all samples within 64 bits."""


@rule("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    """Before opset 20, the modes were called bilinear and bicubic."""
    kernel = one_of("mode", mode.removeprefix("bi"), "linear", "nearest", "cubic")
    padding = one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    if grid.rank != len(windows.space_of(x)) + 2:
        raise InvalidError("its input and its grid differ in rank")
    wide = x.dtype.compute if x.dtype.is_float else DType.f64
    grid = ops.shape_cast(ops.convert(grid, wide), (x.shape[0], *grid.shape[1:-1], x.rank - 2))
    result = sampling.grid_sample(ops.convert(x, wide), grid, kernel, padding, bool(align_corners))
    return ops.convert(result, x.dtype)


def _columns(x: Value, rois: Value, width: int) -> list[Value]:
    """Each column of the regions, as `[regions, 1, 1]`."""
    if x.rank != 4 or rois.rank != 2:
        raise InvalidError("its input is not of rank 4, or its regions are not a matrix")
    rois = ops.shape_cast(ops.widen(rois), (rois.shape[0], width))
    return [ops.unsqueeze(ops.slice_axis(rois, 1, k, 1), 2) for k in range(width)]


def _checked_images(images: Value, x: Value, node: Context) -> Value:
    images = ops.convert(images, DType.i64)
    inside = ops.and_(ops.ge(images, 0), ops.lt(images, x.shape[0]))
    node.check(inside, IndexError, "a region's batch index is out of range")
    return images


def _pooled(
    combiner: Combiner,
    bins: Shape,
    sides: Sequence[Value] | int,
    sample: Callable[[Callable[[Value], Value], Sequence[Value]], Value],
    node: Context,
) -> Value:
    """Combines a grid of samples in each bin, into `[*bins, channels]`. An empty bin gives zero.

    `sides` has the grids' heights and widths, or is one number for all. `sample` takes a function
    that looks up what is known of each sample's bin, and the sample's row and column in its grid.
    """
    if isinstance(sides, int):
        grid = [ops.iota((*bins, sides, sides), k) for k in (-2, -1)]
        return ops.reduce(sample(lambda y: ops.unsqueeze(y, 3, 4), grid), combiner, [3, 4])
    # The samples are listed in one row, so that a large region costs the others nothing.
    for side in sides:
        node.check(ops.le(side, _MOST_SAMPLES), RuntimeError, "a region is too large, or is NaN")
    height, width = (ops.convert(ops.maximum(side, 0), DType.i64) for side in sides)
    counts = ops.broadcast(mul(height, width), bins)
    total = node.define(ops.reduce(counts, "add", range(3)))
    owners = ops.repeat_positions(ops.flatten(counts), total)
    offsets = ops.pad(ops.scan(ops.flatten(counts), "add", 0), [1], [0])

    def of_bin(y: Value) -> Value:
        return ops.gather(ops.flatten(ops.broadcast(y, bins)), [0], [owners])

    place = sub(ops.iota([total]), ops.gather(offsets, [0], [owners]))
    samples = sample(of_bin, [div(place, of_bin(width)), ops.rem(place, of_bin(width))])
    pooled = apply(SegmentReduce(combiner), samples, offsets)
    is_empty = ops.unsqueeze(ops.eq(counts, 0), -1)
    return ops.select(is_empty, 0, ops.reshape(pooled, (*bins, samples.shape[-1])))


@rule("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    node: Context,
) -> Value:
    """As ONNX's tests define it, the mode `max` takes the greatest of the weighted corners, and
    does not interpolate."""
    how = coordinate_transformation_mode or "output_" * (node.opset < 16) + "half_pixel"
    is_shifted = one_of("coordinate_transformation_mode", how, "output_half_pixel", "half_pixel")
    is_max = one_of("mode", mode, "avg", "max")
    left, top, right, bottom = (
        sub(mul(y, spatial_scale), is_shifted / 2) for y in _columns(x, rois, 4)
    )
    bins = rois.shape[0], *windows.amounts("output's sizes", [output_height, output_width], 2, 1)
    if sampling_ratio < 0:
        raise InvalidError("its sampling_ratio is negative")
    images = _checked_images(ops.reshape(batch_indices, top.shape), x, node)
    starts, extents, sides = [], [], []
    for k, (start, end) in enumerate([(top, bottom), (left, right)], 1):
        extent = div(sub(end, start) if is_shifted else ops.maximum(sub(end, start), 1), bins[k])
        starts.append(add(start, mul(ops.convert(ops.iota(bins, k), start.dtype), extent)))
        extents.append(extent)
        fixed = ops.full(extent.shape, sampling_ratio, extent.dtype)
        sides.append(fixed if sampling_ratio else ops.pointwise("ceil", extent))

    def sample(of_bin: Callable[[Value], Value], grid: Sequence[Value]) -> Value:
        points, is_near = [], ops.as_value(True, DType.bool)
        for *known, place, size in zip(starts, extents, sides, grid, x.shape[2:], strict=True):
            start, extent, side = map(of_bin, known)
            point = add(start, div(mul(add(ops.convert(place, start.dtype), 0.5), extent), side))
            is_near = ops.and_(is_near, ops.and_(ops.ge(point, -1), ops.le(point, size)))
            points.append(ops.minimum(ops.maximum(point, 0), size - 1))
        corners = sampling.corner_terms(x, points, of_bin(images))
        value = functools.reduce(ops.maximum if is_max else add, corners)
        return ops.select(ops.unsqueeze(is_near, -1), value, 0)

    pooled = _pooled("max" if is_max else "add", bins, sampling_ratio or sides, sample, node)
    if not is_max:
        pooled = div(pooled, ops.unsqueeze(ops.maximum(mul(sides[0], sides[1]), 1), -1))
    return ops.convert(ops.move_axes(pooled, [-1], 1), x.dtype)


def _round_half_away(x: Value) -> Value:
    whole = ops.pointwise("trunc", x)
    return add(whole, ops.pointwise("trunc", mul(sub(x, whole), 2)))


@rule("MaxRoiPool")
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1, node: Context
) -> Value:
    images, *corners = _columns(x, rois, 5)
    left, top, right, bottom = (_round_half_away(mul(y, spatial_scale)) for y in corners)
    bins = rois.shape[0], *windows.amounts("pooled_shape", pooled_shape, 2, 1)
    images, starts, sides = _checked_images(images, x, node), [], []
    for k, (start, last) in enumerate([(top, bottom), (left, right)], 1):
        extent = div(ops.maximum(add(sub(last, start), 1), 1), bins[k])
        place = ops.convert(ops.iota(bins, k), start.dtype)
        ends = ops.floor(mul(place, extent)), ops.pointwise("ceil", mul(add(place, 1), extent))
        first, end = (ops.minimum(ops.maximum(add(y, start), 0), x.shape[k + 1]) for y in ends)
        starts.append(ops.convert(first, DType.i64))
        sides.append(sub(end, first))

    def sample(of_bin: Callable[[Value], Value], grid: Sequence[Value]) -> Value:
        places = map(add, map(of_bin, starts), grid)
        return ops.widen(ops.gather(x, [0, 2, 3], [of_bin(images), *places]))

    return ops.convert(ops.move_axes(_pooled("max", bins, sides, sample, node), [-1], 1), x.dtype)
