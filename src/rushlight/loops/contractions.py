"""Lowers matrix products, convolutions and attention.

One that has too little reuse to fill a register tile, such as a matrix-vector product or a
depthwise convolution, becomes a plain reduction.
"""

from __future__ import annotations

from rushlight.ir import primitives as p
from rushlight.ir import sizes
from rushlight.ir.composites import ArgReduce, Attention, MeanVar, Softmax, Sort
from rushlight.ir.control import Call
from rushlight.ir.graph import Node, Value
from rushlight.ir.sizes import Axis, Shape, Size
from rushlight.ir.types import DType
from rushlight.loops.builder import NestBuilder, converted, run_stride, strides_like
from rushlight.loops.elements import guarded, within, zero
from rushlight.loops.expressions import Apply, Expression, Load
from rushlight.loops.nests import AttentionNest, Axes, Contraction, axes_over

_FEWEST_ROWS = 3


def _sum_of_products(
    nests: NestBuilder, write: Load, axes: Axes, inner: Axes, *factors: Expression
) -> None:
    product = Apply(write.dtype, "term", tuple(converted(x, write.dtype) for x in factors))
    nests.reduce(write, axes, inner, "add", product)


def matmul(nests: NestBuilder, result: Value) -> None:
    left, right = result.operands
    axes, index = axes_over(result.shape, "i")
    inner, (k,) = axes_over(left.shape[-1:], "r")
    *batch, m, n = index
    write = nests.allocate(result).at(index)
    sides = [(right, (*batch, k, n), n), (left, (*batch, m, k), m)]
    if not (isinstance(m, Axis) and isinstance(n, Axis) and inner and result.dtype.is_float):
        factors = (nests.elements.read(x, at) for x, at, _ in sides)
        return _sum_of_products(nests, write, axes, inner, *factors)

    def merit(side: tuple[Value, Shape, Size]) -> tuple[bool, int]:
        """The operand that is not packed must be contiguous along the sum. Best is a large one
        that is; failing that, a small one, since it is copied."""
        element, row = nests.elements.read(*side[:2]), side[2]
        assert isinstance(row, Axis)
        step = run_stride(element, inner) if isinstance(element, Load) else None
        return step == 1, sizes.hint(row.extent) * (1 if step == 1 else -1)

    best, (y, other_at, column) = sorted(sides, key=merit, reverse=True)
    x, at, row = best
    assert isinstance(row, Axis) and isinstance(column, Axis)
    if merit(best)[0]:
        strided = nests.strided(x, at, (row,), inner)
    else:
        strided = nests.copy(x, innermost=at.index(k)).at(at)
    other = converted(nests.elements.read(y, other_at), result.dtype)
    nests.steps.append(
        Contraction(
            axes=axes,
            row=row,
            columns=(column,),
            inner=inner,
            strided=strided,
            other=other,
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


def convolution(nests: NestBuilder, op: p.Convolution, result: Value) -> None:
    x, weight = result.operands
    batch, features, *space = result.shape
    per_group = features // op.groups
    axes, (image, group, row, *place) = axes_over((batch, op.groups, per_group, *space), "i")
    inner, (channel, *taps) = axes_over(weight.shape[1:], "r")
    feature, leading = group * per_group + row, (image, group * weight.shape[1] + channel)
    pixel = tap(nests, op, x, leading, tuple(place), tuple(taps), zero(x.dtype))
    columns, at = tuple(i for i in place if isinstance(i, Axis)), (feature, channel, *taps)
    tiled = columns and inner and result.dtype.is_float and sizes.hint(per_group) >= _FEWEST_ROWS
    if not (tiled and isinstance(row, Axis)):
        # Vectors will run along the result's innermost axis, which should be the image's too.
        index = (image, feature, *place)
        strides = strides_like(result.shape, index, pixel)
        by_channel = strides[1] == 1 and columns
        factor = (
            nests.copy(weight, innermost=0).at(at)
            if by_channel
            else nests.elements.read(weight, at)
        )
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
            strided=strided,
            other=other,
            write=write,
            source=nests.source,
        )
    )


def claims(node: Node) -> bool:
    """Whether a node is lowered as it is. An attention must have the sizes that its nest needs."""
    if isinstance(node.op, Attention):
        return all(size not in (0, 1) for x in node.operands[:3] for size in x.shape[2:])
    if isinstance(node.op, Sort):
        return node.operands[0].dtype is DType.i64 and not node.op.descending
    return not isinstance(node.op, ArgReduce | MeanVar | Softmax | Call)


def attention(nests: NestBuilder, node: Node, keep_log_sums: bool) -> None:
    assert isinstance(node.op, Attention)
    (query, key, value, scale, *bias), (result, log_sums) = node.operands, node.results
    axes, index = axes_over(result.shape, "i")
    (batch, head, *_), (query_axis, value_axis) = index, axes[-2:]
    key_axis, depth_axis = Axis("r0", key.shape[2]), Axis("r1", key.shape[3])
    shared = head // (query.shape[1] // key.shape[1])
    queries = nests.elements.read(query, (batch, head, query_axis, depth_axis))
    # Laid out like the query, the result's heads merge again without a copy.
    strides = strides_like(result.shape, (batch, head, query_axis, depth_axis), queries)
    nest = AttentionNest(
        axes=axes,
        query_axis=query_axis,
        key_axis=key_axis,
        depth_axis=depth_axis,
        value_axis=value_axis,
        query=converted(queries, result.dtype),
        key=nests.strided(key, (batch, shared, key_axis, depth_axis), (key_axis,), (depth_axis,)),
        value=nests.strided(
            value, (batch, shared, key_axis, value_axis), (key_axis,), (value_axis,)
        ),
        scale=nests.elements.read(scale, ()),
        bias=nests.elements.read(bias[0], (batch, head, query_axis, key_axis)) if bias else None,
        causal=node.op.causal,
        write=nests.allocate(result, strides).at(index),
        log_sums=nests.allocate(log_sums).at(index[:3]) if keep_log_sums else None,
        source=nests.source,
    )
    nests.steps.append(nest)
