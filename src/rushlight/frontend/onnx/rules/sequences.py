"""Sequences and optionals. Both exist only at export: the Graph holds their tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, Datum, Span, TensorSequence, axis_in, rule
from rushlight.frontend.onnx.rules import movement
from rushlight.frontend.onnx.tensors import InvalidError, RefusalError
from rushlight.ir import DType, Size, Value, sizes


def as_span(item: Value | Span) -> Span:
    return item if isinstance(item, Span) else Span(ops.unsqueeze(item, 0))


def item_shape(span: Span) -> tuple[Size, ...]:
    """Tensors of different lengths have the sum of those."""
    return span.joined.shape[span.lengths is None :]


def _rows(span: Span, node: Context) -> Value:
    x, lengths, axis = span
    if lengths is None:
        return x
    count = lengths.shape[0]
    each = x.shape[axis] // sizes.maximum(count, 1)
    node.check(ops.eq(lengths, each), RuntimeError, "the tensors of a sequence differ in shape")
    x = ops.slice_axis(x, axis, 0, count * each)
    return ops.move_axes(ops.reshape(x, ops.replaced(x.shape, axis, count, each)), [axis], 0)


def _along(span: Span, axis: int, node: Context) -> tuple[Value, Value]:
    if span.lengths is not None and span.axis == axis:
        return span.joined, span.lengths
    x = ops.move_axes(_rows(span, node), [0], axis)
    count, each = x.shape[axis : axis + 2]
    merged = ops.reshape(x, (*x.shape[:axis], count * each, *x.shape[axis + 2 :]))
    return merged, ops.full([count], each, DType.i64)


def joined(items: Sequence[Value | Span], axis: int | None, node: Context) -> Span:
    """One span of all the tensors, which are joined along an axis or else stacked."""
    if axis is None:
        return Span(ops.concat([_rows(as_span(x), node) for x in items], 0))
    pieces, lengths = zip(*(_along(as_span(x), axis, node) for x in items), strict=True)
    return Span(ops.concat(pieces, axis), ops.concat(lengths, 0), axis)


def _length(x: TensorSequence) -> Size:
    if x.earlier is not None:
        raise RefusalError("a sequence that is carried by a loop of unknown length")
    return sizes.total((y.lengths or y.joined).shape[0] for y in map(as_span, x.items))


def _listed(x: TensorSequence) -> list[Value]:
    if _length(x) != len(items := [y for y in x.items if isinstance(y, Value)]):
        raise RefusalError("a sequence whose length is not a constant")
    return items


def _position(given: Value, length: int, node: Context, may_end: bool = False) -> int:
    (position,) = node.ints(given)
    if not -length <= position < length + may_end:
        raise InvalidError(f"a sequence of {length} has no position {position}")
    return position + length * (position < 0)


@rule("SequenceEmpty")
def empty(*, dtype: int | None = None) -> TensorSequence:
    """The first tensor to be inserted has the same `dtype`."""
    return TensorSequence(())


@rule("SequenceConstruct")
def construct(*items: Value) -> TensorSequence:
    return TensorSequence(items)


@rule("SequenceLength")
def length(x: TensorSequence, *, node: Context) -> Value:
    return node.tensor_of([_length(x)], ())


@rule("SequenceInsert")
def insert(
    x: TensorSequence, item: Value, position: Value | None = None, *, node: Context
) -> TensorSequence:
    if position is None:
        return TensorSequence((*x.items, item), x.earlier)
    items = _listed(x)
    items.insert(_position(position, len(items), node, may_end=True), item)
    return TensorSequence((*items,))


@rule("SequenceErase")
def erase(x: TensorSequence, position: Value | None = None, *, node: Context) -> TensorSequence:
    items = _listed(x)
    del items[_position(position or node.tensor_of([-1]), len(items), node)]
    return TensorSequence((*items,))


@rule("SequenceAt")
def at(x: TensorSequence, position: Value, *, node: Context) -> Value:
    is_uniform = _length(x) != 0 and len({item_shape(as_span(y)) for y in x.items}) == 1
    if x.has_spans or (is_uniform and node.state.concrete(position) is None):
        rows = joined(x.items, None, node).joined
        return movement.gather(rows, ops.reshape(position, ()), node=node)
    items = _listed(x)
    return items[_position(position, len(items), node)]


@rule("SplitToSequence")
def split(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1, node: Context
) -> TensorSequence:
    """A number of pieces that varies needs them to be equal."""
    whole = x.shape[axis := axis_in(axis, x.rank)]
    if split is not None and split.rank == 1 and not isinstance(count := split.shape[0], int):
        if (same := ops.uniform(split)) is None:
            raise RefusalError("a number of pieces that varies, and lengths that may differ")
        split, whole = node.tensor_of([int(same)], ()), count * int(same)
        x = ops.shape_cast(x, ops.replaced(x.shape, axis, whole))
    if split is not None and split.rank:
        return TensorSequence((*movement.split(x, split, axis=axis, node=node),))
    (each,) = node.ints(split) if split else [1]
    if each < 1:
        raise InvalidError(f"it cannot make pieces of {each}")

    def shape(n: Size) -> tuple[Size, ...]:
        return ops.replaced(x.shape, axis, *[n] * bool(split or keepdims))

    if isinstance(whole, int):
        spans = ((start, min(each, whole - start)) for start in range(0, whole, each))
        pieces = (ops.reshape(ops.slice_axis(x, axis, *span), shape(span[1])) for span in spans)
        return TensorSequence((*pieces,))
    if whole % each != 0:
        raise RefusalError("a number of pieces that varies, the last of which may be smaller")
    rows = ops.move_axes(
        ops.reshape(x, ops.replaced(x.shape, axis, whole // each, each)), [axis], 0
    )
    return TensorSequence((Span(ops.reshape(rows, (whole // each, *shape(each)))),))


@rule("ConcatFromSequence")
def concat(x: TensorSequence, *, axis: int, new_axis: int = 0, node: Context) -> Value:
    if _length(x) == 0 and not x.items:
        raise InvalidError("the sequence is empty")
    axis = axis_in(axis, len(item_shape(as_span(x.items[0]))) + bool(new_axis))
    if new_axis:
        return ops.move_axes(joined(x.items, None, node).joined, [0], axis)
    return joined(x.items, axis, node).joined


@rule("Optional")
def optional(x: Datum = None, *, type: Any = None) -> list[Datum]:
    return [x]


@rule("OptionalHasElement")
def has_element(x: Datum = None, *, node: Context) -> Value:
    return node.state.constant(np.asarray(x is not None))


@rule("OptionalGetElement")
def get_element(x: Datum) -> list[Datum]:
    if x is None:
        raise InvalidError("the optional is empty")
    return [x]
