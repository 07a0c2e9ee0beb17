"""The transpose and the gradients of a convolution, each as forward convolutions."""

from dataclasses import replace

from rushlight import ops
from rushlight.ir import Shape, Size, Value, apply, sizes
from rushlight.ir.primitives import Convolution, Windowed
from rushlight.ops.windows import (
    Phases,
    interleave,
    pad_or_crop,
    polyphase,
    spread,
    untake,
    window_taps,
)

_MOSTLY_ZEROS = 2
"""From this many products for each that counts, a convolution of the spread input does not pay."""


def _swap_within_groups(x: Value, groups: Size) -> Value:
    """`[groups * a, b, ...]` as `[groups * b, a, ...]`."""
    both, b, *space = x.shape
    grouped = ops.reshape(x, (groups, both // groups, b, *space))
    return ops.reshape(ops.swap_axes(grouped, 1, 2), (groups * b, both // groups, *space))


def cropped(x: Value, space: Shape) -> Value:
    for axis, size in enumerate(space, 2):
        x = ops.slice_axis(x, axis, 0, size)
    return x


def input_gradient(op: Convolution, x: Value, weight: Value, space: Shape) -> Value:
    """The transposed convolution: from `x`, the gradient of the result of `op`, to the gradient of
    its input, whose spatial shape is `space`."""
    weight, zeros = _swap_within_groups(weight, op.groups), 1.0
    for axis, size in enumerate(space, -len(space)):
        step = 1 if polyphase(op, axis, weight.shape[axis]) is None else op.strides[axis]
        if isinstance(size, int):
            zeros *= size / max(sizes.hint(x.shape[axis] * step), 1)
        else:  # The border, which counts for much in a small image, is nothing in a large one.
            zeros *= sizes.hint(op.strides[axis]) / sizes.hint(step)
    if zeros >= _MOSTLY_ZEROS and x.dtype.is_float:
        return _overlap_added(op, x, weight, space)
    return _transposed(op, x, weight, space, -len(space))


def _overlap_added(op: Convolution, x: Value, weight: Value, space: Shape) -> Value:
    """Each element of `x` times the whole window, added into place: a GEMM, and then col2im."""
    features, channels, *window = weight.shape
    taps = ops.move_axes(weight, [1], weight.rank - 1)
    taps = ops.reshape(taps, (features * sizes.product(window), channels, *[1] * len(space)))
    ones, none = (1,) * len(space), (0,) * len(space)
    patches = apply(Convolution(ones, ones, none, none, op.groups), x, taps)
    return col2im(op, patches, tuple(window), space)


def col2im(op: Windowed, patches: Value, window: Shape, space: Shape) -> Value:
    """Adds `[batch, features * taps, *counts]` patches into their places in an image."""
    batch, depth, *counts = patches.shape
    features = depth // sizes.product(window)
    image, done = patches, batch * features
    for k, size in enumerate(space):
        # The other axes are merged, since TOSA has at most six.
        later_taps, later = sizes.product(window[k + 1 :]), sizes.product(counts[k + 1 :])
        image = ops.reshape(image, (done, window[k], later_taps, counts[k], later))
        places = window_taps(counts[k], window[k], op.strides[k], op.dilations[k], 0)
        reach = (counts[k] - 1) * op.strides[k] + (window[k] - 1) * op.dilations[k] + 1
        padded = sizes.maximum(reach, op.before[k] + size)
        image = untake(ops.swap_axes(image, 2, 3), -3, places, padded)
        image, done = ops.slice_axis(image, 1, op.before[k], size), done * size
    return ops.reshape(image, (batch, features, *space))


def _transposed(op: Convolution, x: Value, weight: Value, space: Shape, axis: int) -> Value:
    """The sub-pixel form, from this axis on. The phases that read the same elements of `x` become
    further features of one convolution, which multiplies none of the zeros between them."""
    if axis == 0:
        none = (0,) * len(space)
        return apply(replace(op, strides=(1,) * len(space), before=none, after=none), x, weight)
    width, size, step = weight.shape[axis], space[axis], op.strides[axis]
    if (runs := polyphase(op, axis, width)) is None:
        x = spread(x, axis, op, width, size)
        return _transposed(op, x, ops.reverse(weight, [axis]), space, axis + 1)
    count, parts = sizes.ceil_divide(size, step), list[Value | None]()
    for run in runs:
        if not run.taps:
            parts.append(None)
            continue
        part = _transposed(
            op, run.image(x, axis, count), _filters(weight, axis, step, run), space, axis + 1
        )
        part = ops.reshape(part, ops.replaced(part.shape, 1, weight.shape[0], run.phases))
        part = ops.reverse(part, [2] * (run.phases > 1))
        parts.append(ops.move_axes(part, [2], part.rank + axis))
    like = next(filter(None, parts))
    zeros = (ops.full(ops.replaced(like.shape, axis, run.phases), 0, like.dtype) for run in runs)
    return interleave([part or zero for part, zero in zip(parts, zeros, strict=True)], axis, size)


def _filters(weight: Value, axis: int, step: Size, run: Phases) -> Value:
    """A filter for each feature and each of these phases. Taps and phases are in reverse."""
    # The whole weight is reversed, since IREE cannot compile a reversal of its slice.
    weight, inner = ops.reverse(weight, [axis]), [0] * (-axis - 1)
    start = weight.shape[axis] - run.first - (run.taps - 1) * step - run.phases
    end = start + run.taps * step
    cut = pad_or_crop(weight, [-start, *inner], [end - weight.shape[axis], *inner])
    split = ops.reshape(cut, ops.replaced(cut.shape, axis, run.taps, step))
    taps = ops.move_axes(ops.slice_axis(split, axis, 0, run.phases), [axis], 1)
    return ops.reshape(taps, (weight.shape[0] * run.phases, *taps.shape[2:]))


def weight_gradient(op: Convolution, x: Value, grad: Value, window: Shape) -> Value:
    """A convolution of `x` with `grad` as the filter, in which batch and channels swap roles."""
    columns = zip(grad.shape[2:], op.strides, window, op.dilations, strict=True)
    read = tuple((count - 1) * step + (width - 1) * gap + 1 for count, step, width, gap in columns)
    x, none = cropped(ops.pad(x, op.before, op.after), read), (0,) * len(window)
    images = ops.swap_axes(_swap_within_groups(ops.swap_axes(x, 0, 1), op.groups), 0, 1)
    swapped = Convolution(op.dilations, op.strides, none, none, op.groups)
    return ops.swap_axes(apply(swapped, images, ops.swap_axes(grad, 0, 1)), 0, 1)
