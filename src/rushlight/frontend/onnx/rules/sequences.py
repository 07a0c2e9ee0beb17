"""Sequences and optionals. Both exist only at export: the Graph holds their tensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, Datum, TensorSequence, axis_in, rule
from rushlight.frontend.onnx.rules import movement
from rushlight.frontend.onnx.tensors import InvalidError, RefusalError
from rushlight.ir import Size, Value, sizes


def _stacks(x: TensorSequence) -> Iterator[Value]:
    return (item if k in x.stacks else ops.unsqueeze(item, 0) for k, item in enumerate(x.items))


def stacked(x: TensorSequence) -> Value | None:
    """The tensors as the rows of one, if they have one type."""
    stacks = [*_stacks(x)]
    return ops.concat(stacks, 0) if len({(y.dtype, y.shape[1:]) for y in stacks}) == 1 else None


def _length(x: TensorSequence) -> Size:
    if x.earlier is not None:
        raise RefusalError("a sequence that is carried by a loop of unknown length")
    return sizes.total(y.shape[0] for y in _stacks(x))


def _listed(x: TensorSequence) -> list[Value]:
    if _length(x) and x.stacks:
        raise RefusalError("a sequence whose length is not a constant")
    return [*x.items] * (not x.stacks)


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
        return TensorSequence((*x.items, item), x.stacks, x.earlier)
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
    _length(x)
    if (x.stacks or node.state.concrete(position) is None) and (rows := stacked(x)):
        return movement.gather(rows, ops.reshape(position, ()), node=node)
    items = _listed(x)
    return items[_position(position, len(items), node)]


@rule("SplitToSequence")
def split(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1, node: Context
) -> TensorSequence:
    """A number of pieces that varies needs them to be equal."""
    whole = x.shape[axis := axis_in(axis, x.rank)]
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
    return TensorSequence((ops.reshape(rows, (whole // each, *shape(each))),), frozenset({0}))


@rule("ConcatFromSequence")
def concat(x: TensorSequence, *, axis: int, new_axis: int = 0) -> Value:
    if _length(x) == 0 and not x.items:
        raise InvalidError("the sequence is empty")
    pieces = []
    for rows in _stacks(x):
        k = axis_in(axis, rows.rank - (not new_axis))
        piece = ops.move_axes(rows, [0], k)
        if not new_axis:
            merged = piece.shape[k] * piece.shape[k + 1]
            piece = ops.reshape(piece, (*piece.shape[:k], merged, *piece.shape[k + 2 :]))
        pieces.append(piece)
    return ops.concat(pieces, k)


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
