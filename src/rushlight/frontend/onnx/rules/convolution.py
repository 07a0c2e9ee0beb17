"""Convolution and its transpose."""

from rushlight import ops
from rushlight.frontend.onnx.registry import rule
from rushlight.frontend.onnx.rules import windows
from rushlight.frontend.onnx.rules.windows import Ints
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import Shape, Size, Value, apply, sizes
from rushlight.ir.primitives import Convolution
from rushlight.ops.convolution import input_gradient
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
