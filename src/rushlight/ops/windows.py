"""What convolution, pooling, padding and resampling share: work along the last, spatial axes."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from rushlight import ops
from rushlight.ir import Shape, Size, Value, sizes
from rushlight.ir.primitives import Windowed
from rushlight.ops import Operand


def per_axis(amounts: Sequence[Size], rank: int) -> Shape:
    """One amount for each spatial axis. A single amount stands for all of them."""
    return tuple(amounts) * (rank if len(amounts) == 1 else 1)


def along(x: Value, axis: int) -> Value:
    """Line the last axis of `x` up with `axis`, counted from the end, of a larger tensor."""
    return ops.reshape(x, (*x.shape, *[1] * (-axis - 1)))


def take(x: Value, axis: int, index: Value) -> Value:
    """Pick along an axis, which the axes of `index` replace. Indices are clamped."""
    axis = ops.axis_of(axis, x.rank)
    return ops.move_axes(ops.gather(x, [axis], [index]), range(index.rank), axis)


def untake(taken: Value, axis: int, index: Value, size: Size) -> Value:
    """The gradient of `take`, along an axis of this size that is counted from the end."""
    end = taken.rank + axis + 1
    start = end - index.rank
    zeros = ops.full((*taken.shape[:start], size, *taken.shape[end:]), 0, taken.dtype)
    return ops.scatter(zeros, [start], [index], ops.move_axes(taken, range(start, end), 0), "add")


def pad_or_crop(
    x: Value, before: Sequence[Size], after: Sequence[Size], fill: Operand = 0
) -> Value:
    """Pad the last axes. A negative amount crops."""
    x = ops.pad(
        x, [sizes.maximum(n, 0) for n in before], [sizes.maximum(n, 0) for n in after], fill
    )
    for axis, (first, last) in enumerate(zip(before, after, strict=True), x.rank - len(before)):
        start, cut = sizes.maximum(-first, 0), sizes.maximum(-last, 0)
        x = ops.slice_axis(x, axis, start, x.shape[axis] - start - cut)
    return x


def spread(x: Value, axis: int, op: Windowed, width: Size, size: Size) -> Value:
    """Dilate one axis of `x`, counted from the end, by the stride of `op`, and pad it with zeros. A
    window of stride 1 then meets, at each of `size` positions, the results which that position fed.
    """
    step, padding, inner = op.strides[axis], op.before[axis], [0] * (-axis - 1)
    length = (x.shape[axis] - 1) * step + 1
    x = ops.update_axis(ops.full(ops.replaced(x.shape, axis, length), 0, x.dtype), x, axis, 0, step)
    before = (width - 1) * op.dilations[axis] - padding
    return pad_or_crop(x, [before, *inner], [size + padding - length, *inner])


class Phases(NamedTuple):
    """Neighbouring phases of a strided window's transpose that read the same elements.

    The phase of a position is its remainder by the stride. Phase `k` of these meets the taps
    `first + k`, `first + k + stride` and so on, which read backwards from `shift` places ahead.
    """

    phases: int
    first: int
    taps: int
    shift: int

    def image(self, x: Value, axis: int, count: Size) -> Value:
        """What `count` windows of stride 1 read along an axis that is counted from the end."""
        before, after = self.taps - 1 - self.shift, count + self.shift - x.shape[axis]
        return pad_or_crop(x, [before, *[0] * (-axis - 1)], [after, *[0] * (-axis - 1)])


def polyphase(op: Windowed, axis: int, width: Size) -> list[Phases] | None:
    """Every phase along an axis, in at most three runs, so that the transpose adds up no zeros.
    None if there is no stride to gain from, or the window is dilated or varies."""
    step, padding = op.strides[axis], op.before[axis]
    if not (isinstance(step, int) and isinstance(padding, int) and isinstance(width, int)):
        return None
    if step == 1 or op.dilations[axis] != 1:
        return None
    starts = sorted({0, -padding % step, (width - padding) % step})
    runs = []
    for start, end in itertools.pairwise([*starts, step]):
        shift, first = divmod(start + padding, step)
        runs.append(Phases(end - start, first, len(range(first, width, step)), shift))
    return runs


def interleave(parts: Sequence[Value], axis: int, size: Size) -> Value:
    """Weaves runs of phases into one axis of this size, which is counted from the end. Each part
    has a further axis for its phases, just after that one."""
    woven = ops.concat(parts, axis)
    *outer, count, step = woven.shape[: woven.rank + axis + 1]
    merged = ops.reshape(woven, (*outer, count * step, *woven.shape[len(outer) + 2 :]))
    return ops.slice_axis(merged, axis, 0, size)


def window_taps(count: Size, width: Size, step: Size, gap: Size, padding: Size) -> Value:
    """`[width, count]`: the position that each tap of each window reads."""
    starts = ops.sub(ops.mul(ops.iota([count]), step), padding)
    return ops.add(ops.mul(ops.iota([width, 1]), gap), starts)


Fold: TypeAlias = Callable[[Value, Size], Value]
"""From a position in a padded axis, and the last in the operand's, to the one that it reads."""


def reflected(position: Value, last: Size) -> Value:
    """The position in `0..last` that reflection padding reads."""
    return ops.sub(last, ops.absolute(ops.sub(last, ops.absolute(position))))


def replicated(position: Value, last: Size) -> Value:
    return ops.minimum(ops.maximum(position, 0), last)


def edge_positions(size: Size, before: Size, after: Size, fold: Fold) -> list[Value]:
    """The positions that a padded axis reads. If neither side crops, they are those before and
    those after the middle, which is quicker to read as a slice."""
    spans = [(-before, before + size + after)]
    if sizes.known_le(0, before) and sizes.known_le(0, after):
        spans = [(-before, before), (size, after)]
    return [fold(ops.add(ops.iota([n]), start), size - 1) for start, n in spans]


def pad_from_edges(x: Value, axis: int, before: Size, after: Size, fold: Fold) -> Value:
    """Pad one axis with copies of its own elements."""
    first, *last = (take(x, axis, at) for at in edge_positions(x.shape[axis], before, after, fold))
    return ops.concat([first, x, *last], axis) if last else first


def unfold(x: Value, axis: int, count: Size, width: Size, step: Size) -> Value:
    """`count` windows along an axis, counted from the front. Each fills a new last axis."""
    return ops.move_axes(take(x, axis, window_taps(count, width, step, 1, 0)), [axis], x.rank)
