"""Lowers matrix products and convolutions.

One that has too little reuse to fill a register tile, such as a depthwise convolution, becomes a
plain reduction.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from rushlight.ir import ops, sizes
from rushlight.ir import primitives as p
from rushlight.ir.graph import Value
from rushlight.ir.shapes import dense_strides, unflatten
from rushlight.ir.sizes import Axis, Shape, Size
from rushlight.loops.builder import NestBuilder, converted, run_stride, strides_like
from rushlight.loops.elements import guarded, within, zero
from rushlight.loops.expressions import Apply, Expression, Load, unconverted
from rushlight.loops.nests import (
    Axes,
    Contraction,
    WinogradNest,
    axes_over,
    count,
    position,
)

FEW_ROWS = 4
"""So few rows use each element of a matrix too little for packing it to pay."""
_MANY_ROWS = 128
"""So many use it enough for turning it to pay."""
_FEWEST_FEATURES, _FEWEST_COLUMNS, _LARGE = 3, 16, 4096
_SMALL_IMAGE, _SHORT_RUN = 512, 16


def _sum_of_products(
    nests: NestBuilder, write: Load, axes: Axes, inner: Axes, *factors: Expression
) -> None:
    product = Apply(write.dtype, "term", tuple(converted(x, write.dtype) for x in factors))
    nests.reduce(write, axes, inner, "add", product)


def panel_width(element: Expression, column: Size, inner: Axes) -> int | None:
    """If an operand lies in whole panels, each of which holds all the depth of a few columns."""
    if not (isinstance(element, Load) and isinstance(column, Axis) and inner and element.index):
        return None
    width, depth = element.buffer.shape[-1], count(inner)
    if not isinstance(width, int) or element.buffer.shape[-2:] != (depth, width):
        return None
    inside = column // width, position(inner), column % width
    dense = element.buffer.strides[-3:] == (depth * width, width, 1)
    elsewhere = all(sizes.symbols(i).isdisjoint((column, *inner)) for i in element.index[:-3])
    return width if dense and elsewhere and element.index[-3:] == inside else None


class _Side(NamedTuple):
    """An operand of a matrix product."""

    value: Value
    at: Shape
    own: Size
    """The result's axis that it alone moves along; 0 if it is a vector."""
    element: Expression

    @property
    def length(self) -> int:
        return sizes.hint(self.own.extent) if isinstance(self.own, Axis) else 1

    def step(self, *axes: Size) -> Size | None:
        element, run = unconverted(self.element), [x for x in axes if isinstance(x, Axis)]
        return run_stride(element, run) if isinstance(element, Load) and run else None


def _streamed_columns(left: _Side, right: _Side, inner: Axes) -> _Side | None:
    """The operand whose panels should stream past the other's rows, if either's should."""
    for side in (right, left):
        if panel_width(side.element, side.own, inner):
            return side
    for side, other in ((right, left), (left, right)):
        is_large = (
            side.length >= _FEWEST_COLUMNS and side.length * sizes.hint(count(inner)) >= _LARGE
        )
        if other.length <= FEW_ROWS and is_large and 1 in (side.step(*inner), side.step(side.own)):
            return side
    both_along_the_sum = left.step(*inner) == right.step(*inner) == 1
    return right if both_along_the_sum and left.length >= _MANY_ROWS and right.length > 1 else None


def matmul(nests: NestBuilder, result: Value) -> None:
    axes, index = axes_over(result.shape, "i")
    inner, (k,) = axes_over(result.operands[0].shape[-1:], "r")
    *batch, m, n = index
    write, dtype = nests.allocate(result).at(index), result.dtype
    left, right = (
        _Side(x, at, own, nests.elements.read(x, at))
        for x, at, own in zip(
            result.operands, ((*batch, m, k), (*batch, k, n)), (m, n), strict=True
        )
    )
    tiled = bool(inner) and dtype.is_float
    columns = _streamed_columns(left, right, inner) if tiled else None
    if not (columns or (tiled and isinstance(m, Axis) and isinstance(n, Axis))):
        return _sum_of_products(nests, write, axes, inner, right.element, left.element)

    def merit(side: _Side) -> tuple[bool, int]:
        """The operand that is not packed must be contiguous along the sum. Best is a large one
        that is; failing that, a small one, since it is copied."""
        contiguous = side.step(*inner) == 1 and isinstance(side.element, Load)
        return contiguous, side.length * (1 if contiguous else -1)

    rows_stay, columns = columns is not None, columns or min(left, right, key=merit)
    rows = left if columns is right else right
    row, factor = rows.own, rows.element
    if not isinstance(row, Axis):
        axes = (*axes, row := Axis("row", 1))
    elif not merit(rows)[0]:
        factor = nests.copy(rows.value, innermost=rows.at.index(k)).at(rows.at)
    elif not rows_stay:
        factor = nests.strided(rows.value, rows.at, (row,), inner)
    assert isinstance(columns.own, Axis)
    nests.steps.append(
        Contraction(
            axes=axes,
            row=row,
            columns=(columns.own,),
            inner=inner,
            left=converted(factor, dtype),
            right=converted(columns.element, dtype),
            rows_stay=rows_stay,
            write=write,
            source=nests.source,
        )
    )


def tap(
    nests: NestBuilder,
    op: p.Windowed,
    x: Value,
    leading: Shape,
    place: Shape,
    taps: Shape,
    fill: Expression,
) -> Expression:
    """The element of `x` at offset `taps` within the window at `place`, or the padding."""
    columns = zip(place, op.strides, taps, op.dilations, op.before, strict=True)
    at = [i * step + k * gap - before for i, step, k, gap, before in columns]
    margins = within(at, x.shape[len(leading) :])
    # A side without padding is never left, whether or not the algebra can prove it.
    amounts = [amount for pair in zip(op.before, op.after, strict=True) for amount in pair]
    margins = [margin for margin, amount in zip(margins, amounts, strict=True) if amount != 0]
    return guarded(margins, lambda: nests.elements.read(x, (*leading, *at)), lambda: fill)


def _is_innermost(element: Expression, axis: Size) -> bool:
    element = unconverted(element)
    return isinstance(element, Load) and isinstance(axis, Axis) and run_stride(element, [axis]) == 1


def channels_last(nests: NestBuilder, op: p.Convolution, x: Value) -> tuple[p.Convolution, Value]:
    """The same convolution of an image in memory whose channels are neighbours.

    Few channels are copied with their padding, so that a row of the window is one run.
    """
    index = axes_over(x.shape, "i")[1]
    few = sizes.hint(x.shape[1]) < _SHORT_RUN
    if not few and _is_innermost(nests.elements.read(x, index), index[1]):
        return op, x
    if few:
        none = (0,) * len(op.before)
        op, x = replace(op, before=none, after=none), ops.pad(x, op.before, op.after)
    copy = Value(x.type)
    nests.elements.buffers[copy] = nests.copy(x, innermost=1)
    return op, copy


def _over_pixels(nests: NestBuilder, op: p.Convolution, result: Value) -> bool:
    """If the weight lies in panels, lowers a product whose rows are pixels, channels last."""
    x, weight, *transformed = result.operands
    (batch, features, *space), dtype = result.shape, result.dtype
    per_group, pixels = features // op.groups, sizes.product(space)
    # The pixels of small images are rows of one product, which reads the weight once for them all.
    together = sizes.hint(pixels) < _SMALL_IMAGE and result not in nests.placed
    images = batch if together else 1
    outer, (image, group) = axes_over((1 if together else batch, op.groups), "i")
    row, column = Axis("pixel", images * pixels), Axis("feature", per_group)
    inner, (*taps, channel) = axes_over((*weight.shape[2:], weight.shape[1]), "r")
    feature = group * per_group + column
    right = nests.elements.read(weight, (feature, channel, *taps))
    if not panel_width(right, column, inner):
        return False
    further, *place = unflatten(row, (images, *space))
    op, x = channels_last(nests, op, x)
    leading = image + further, group * weight.shape[1] + channel
    left = tap(nests, op, x, leading, tuple(place), tuple(taps), zero(x.dtype))
    strides = dense_strides(result.shape, [0, *range(2, result.rank), 1])
    if transformed:  # Its kernel writes channels last, whatever the caller wants.
        nests.placed.pop(result, None)
    nest = Contraction(
        axes=(*outer, row, column),
        row=row,
        columns=(column,),
        inner=inner,
        left=converted(left, dtype),
        right=converted(right, dtype),
        rows_stay=True,
        write=nests.allocate(result, strides).at((leading[0], feature, *place)),
        source=nests.source,
    )
    if transformed:
        axes = tuple(Axis(f"w{k}", n) for k, n in enumerate((images, *x.shape[2:], x.shape[1])))
        pixel = nests.elements.read(x, (image + axes[0], axes[3], *axes[1:3]))
        depth = Axis("point", transformed[0].shape[0])
        points = nests.elements.read(transformed[0], (depth, column))
        if isinstance(pixel, Load) and isinstance(points, Load):
            nest = WinogradNest(
                **vars(nest),
                pixels=(images, *space),
                image=pixel,
                image_axes=axes,
                before=op.before,
                transformed=points,
                transformed_depth=depth,
            )
    nests.steps.append(nest)
    return True


def convolution(nests: NestBuilder, op: p.Convolution, result: Value) -> None:
    if _over_pixels(nests, op, result):
        return None
    x, weight, *_ = result.operands
    batch, features, *space = result.shape
    per_group = features // op.groups
    axes, (image, group, row, *place) = axes_over((batch, op.groups, per_group, *space), "i")
    inner, (channel, *taps) = axes_over(weight.shape[1:], "r")
    feature, leading = group * per_group + row, (image, group * weight.shape[1] + channel)
    pixel = tap(nests, op, x, leading, tuple(place), tuple(taps), zero(x.dtype))
    columns, at = tuple(i for i in place if isinstance(i, Axis)), (feature, channel, *taps)
    tiled = (
        columns and inner and result.dtype.is_float and sizes.hint(per_group) >= _FEWEST_FEATURES
    )
    if not (tiled and isinstance(row, Axis)):
        # Vectors will run along the result's innermost axis, which should be the image's too.
        index = (image, feature, *place)
        strides = strides_like(result.shape, index, pixel)
        factor = nests.elements.read(weight, at)
        if strides[1] == 1 and columns and not _is_innermost(factor, group):
            factor = nests.copy(weight, innermost=0).at(at)
        write = nests.allocate(result, strides).at(index)
        return _sum_of_products(nests, write, axes, inner, pixel, factor)
    write = nests.allocate(result).at((image, feature, *place))
    strided, other = nests.strided(weight, at, (row,), inner), converted(pixel, result.dtype)
    nests.steps.append(
        Contraction(
            axes=axes,
            row=row,
            columns=columns,
            inner=inner,
            left=converted(strided, result.dtype),
            right=other,
            rows_stay=False,
            write=write,
            source=nests.source,
        )
    )
