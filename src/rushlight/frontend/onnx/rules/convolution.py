"""Convolution, its transposed and deformable forms, and `Col2Im`."""

import functools

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, rule
from rushlight.frontend.onnx.rules import windows
from rushlight.frontend.onnx.rules.windows import Ints
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import DType, Shape, Size, Value, apply, sizes
from rushlight.ir.primitives import Convolution
from rushlight.ops.convolution import col2im, input_gradient
from rushlight.ops.indexing import coordinates
from rushlight.ops.sampling import corner_terms
from rushlight.ops.windows import along


def filters(x: Value, weight: Value, group: int, kernel_shape: Ints) -> Value:
    """The weight, with the window that `kernel_shape` says that it has."""
    rank = len(windows.space_of(x))
    if weight.rank != x.rank:
        raise InvalidError("its input and its weight differ in rank")
    if group < 1 or sizes.known_le(1, weight.shape[0] % group):
        raise InvalidError(f"its weight does not divide into {group} groups")
    if not kernel_shape:
        return weight
    return windows.with_space(weight, windows.amounts("kernel_shape", kernel_shape, rank, 1))


def with_channels(x: Value, count: Size) -> Value:
    return ops.shape_cast(x, ops.replaced(x.shape, 1, count))


def biased(x: Value, bias: Value | None) -> Value:
    if bias is None:
        return x
    return ops.add(x, along(ops.convert(ops.shape_cast(bias, x.shape[1:2]), x.dtype), 1 - x.rank))


def convolution_of(
    x: Value,
    weight: Value,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> tuple[Convolution, Shape]:
    """The primitive that these attributes describe, and its result's spatial shape."""
    op, space = windows.placed(x.shape[2:], weight.shape[2:], auto_pad, dilations, pads, strides)
    return Convolution(op.strides, op.dilations, op.before, op.after, group), space


@rule("Conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    weight = filters(x, weight, group, kernel_shape)
    op, space = convolution_of(
        x, weight, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )
    result = apply(op, with_channels(x, weight.shape[1] * group), weight)
    return ops.convert(windows.with_space(biased(result, bias), space), x.dtype)


@rule("ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """A result that is to be longer than the windows reach is extended at its end."""
    weight, rank = filters(x, weight, group, kernel_shape), x.rank - 2
    given = windows.explicit(rank, auto_pad, dilations, pads, strides)
    extras = windows.amounts("output_padding", output_padding, rank, 0)
    reaches = map(windows.reach, weight.shape[2:], given.dilations)
    columns = zip(x.shape[2:], given.strides, reaches, extras, strict=True)
    whole = [(size - 1) * step + reach + extra for size, step, reach, extra in columns]
    if output_shape or auto_pad in windows.SAME:
        space = tuple(size * step for size, step in zip(x.shape[2:], given.strides, strict=True))
        if output_shape:  # Some exporters include the batch and the channels.
            spatial = output_shape[2:] if len(output_shape) == x.rank else output_shape
            space = windows.amounts("output_shape", spatial, rank, 0)
        ends = windows.halves([a - b for a, b in zip(whole, space, strict=True)], auto_pad)
    else:
        ends = given.before, given.after
        space = tuple(n - before - after for n, before, after in zip(whole, *ends, strict=True))
    if any(isinstance(n, int) and n < 0 for n in space):
        raise InvalidError("its pads are longer than its result")
    op = Convolution(given.strides, given.dilations, *ends, group)
    result = input_gradient(op, with_channels(x, weight.shape[0]), weight, space)
    return ops.convert(biased(windows.with_space(result, space), bias), x.dtype)


@rule("DeformConv")
def deform_conv(
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """Samples each window into a column, which a 1×1 convolution then multiplies."""
    weight, rank = filters(x, weight, group, kernel_shape), x.rank - 2
    op, counts = convolution_of(x, weight, dilations=dilations, pads=pads, strides=strides)
    batch, channels, window = x.shape[0], weight.shape[1] * group, weight.shape[2:]
    if offset_group < 1 or sizes.known_le(1, channels % offset_group):
        raise InvalidError(f"its channels do not divide into {offset_group} groups of offsets")
    images, taps = batch * offset_group, sizes.product(window)
    offset = ops.shape_cast(ops.widen(offset), (batch, offset_group * taps * rank, *counts))
    offset, points = ops.reshape(offset, (images, taps, rank, *counts)), []
    for k, tap in enumerate(coordinates(ops.iota((taps, *counts)), window)):
        start = ops.sub(ops.mul(ops.iota(counts, k), op.strides[k]), op.before[k])
        place = ops.convert(ops.add(start, ops.mul(tap, op.dilations[k])), offset.dtype)
        shift = ops.reshape(ops.slice_axis(offset, 2, k, 1), (images, taps, *counts))
        points.append(ops.add(shift, place))
    planes = ops.reshape(
        with_channels(x, channels), (images, channels // offset_group, *x.shape[2:])
    )
    columns = ops.move_axes(functools.reduce(ops.add, corner_terms(planes, points)), [-1], 1)
    if mask:
        mask = ops.shape_cast(ops.widen(mask), (batch, offset_group * taps, *counts))
        columns = ops.mul(columns, ops.reshape(mask, (images, 1, taps, *counts)))
    columns = ops.reshape(columns, (batch, channels * taps, *counts))
    flat = ops.reshape(ops.widen(weight), (weight.shape[0], weight.shape[1] * taps, *[1] * rank))
    return ops.convert(conv(columns, flat, bias, group=group), x.dtype)


@rule("Col2Im")
def columns_to_image(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    node: Context,
) -> Value:
    space, window = (tuple(node.shape(y)) for y in (image_shape, block_shape))
    if x.rank != 3 or len(space) != len(window) or 0 in window:
        raise InvalidError("its input is not of rank 3, or its blocks do not suit its image")
    op, counts = windows.placed(space, window, "NOTSET", dilations, pads, strides)
    window = tuple(sizes.maximum(n, 1) for n in window)
    depth = x.shape[1] // sizes.product(window) * sizes.product(window)
    columns = ops.shape_cast(x, (x.shape[0], depth, sizes.product(counts)))
    columns = ops.convert(columns, DType.i32 if x.dtype is DType.bool else x.dtype.compute)
    patches = ops.reshape(columns, (x.shape[0], depth, *counts))
    return ops.convert(col2im(op, patches, window, space), x.dtype)
