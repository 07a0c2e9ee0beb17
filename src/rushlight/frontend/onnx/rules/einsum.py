"""Einsum, as a series of matmuls, and Det."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from rushlight import ops
from rushlight.frontend.onnx.registry import rule
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import Size, Value, sizes
from rushlight.ir.primitives import without
from rushlight.ops import linalg


class _Factor(NamedTuple):
    value: Value
    labels: list[str]

    def summed(self, kept: set[str]) -> "_Factor":
        if not (axes := [k for k, label in enumerate(self.labels) if label not in kept]):
            return self
        total = ops.reduce(ops.widen(self.value), "add", axes)
        return _Factor(total, [label for label in self.labels if label in kept])

    def ordered(self, labels: Sequence[str]) -> Value:
        return ops.transpose(self.value, [*map(self.labels.index, labels)])


def _labels(term: str, hidden: int) -> list[str]:
    """The axes that an ellipsis hides are numbered from the last, as broadcasting aligns them."""
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term):
        raise InvalidError(f"{term!r} is no term of an equation")
    before, dots, after = term.partition("...")
    return [*before, *(str(k) for k in reversed(range(hidden)) if dots), *after]


def _parsed(equation: str, operands: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [x.rank - len(term.replace(".", "")) for x, term in zip(operands, terms, strict=False)]
    inputs = [*map(_labels, terms, hidden)]
    if len(terms) != len(operands) or [*map(len, inputs)] != [x.rank for x in operands]:
        raise InvalidError(f"the equation {equation!r} does not fit the operands")
    once = sorted(label for label in left if label.isalpha() and left.count(label) == 1)
    output = _labels(right if arrow else "..." + "".join(once), max(hidden))
    if len({*output}) < len(output) or not {*output} <= {*itertools.chain(*inputs)}:
        raise InvalidError(f"the equation {equation!r} has a bad output")
    return inputs, output


def _factor(x: Value, labels: list[str], extents: dict[str, Size]) -> _Factor:
    """Without the axes that broadcast, and with a diagonal for each label that is repeated."""
    axes = [k for k, label in enumerate(labels) if x.shape[k] == 1 != extents[label]]
    labels = [label for k, label in enumerate(labels) if k not in axes]
    x = ops.shape_cast(ops.reshape(x, without(x.shape, axes)), [extents[y] for y in labels])
    for label in dict.fromkeys(labels):
        if len(axes := [k for k, other in enumerate(labels) if other == label]) > 1:
            x = ops.gather(x, axes, [ops.iota([extents[label]])] * len(axes))
            labels = [label, *(other for other in labels if other != label)]
    return _Factor(x, labels)


def _contracted(a: _Factor, b: _Factor, kept: set[str], extents: dict[str, Size]) -> _Factor:
    a, b = a.summed(kept | {*b.labels}), b.summed(kept | {*a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = ([x for x in shared if (x in kept) == side] for side in (True, False))
    rows, columns = ([x for x in factor.labels if x not in shared] for factor in (a, b))

    def matrices(x: _Factor, *groups: list[str]) -> Value:
        merged = (sizes.product(extents[label] for label in group) for group in groups)
        value = x.ordered([*batch, *itertools.chain(*groups)])
        is_wide = not inner or a.value.dtype is not b.value.dtype
        shape = (*(extents[label] for label in batch), *merged)
        return ops.reshape(ops.widen(value) if is_wide else value, shape)

    product = (ops.matmul if inner else ops.mul)(
        matrices(a, rows, inner), matrices(b, inner, columns)
    )
    labels = batch + rows + columns
    return _Factor(ops.reshape(product, [extents[label] for label in labels]), labels)


@rule("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    """Each step contracts the two factors whose product is the smallest."""
    inputs, output = _parsed(equation, operands)
    extents: dict[str, Size] = {}
    for x, labels in zip(operands, inputs, strict=True):
        extents |= {y: n for y, n in zip(labels, x.shape, strict=True) if extents.get(y, 1) == 1}
    factors = [_factor(x, labels, extents) for x, labels in zip(operands, inputs, strict=True)]

    def kept(pair: Sequence[int]) -> set[str]:
        return {*output, *(y for k, x in enumerate(factors) if k not in pair for y in x.labels)}

    def cost(pair: Sequence[int]) -> tuple[bool, int]:
        first, second = ({*factors[k].labels} for k in pair)
        count = sizes.product(extents[label] for label in (first | second) & kept(pair))
        return first.isdisjoint(second), sizes.hint(count)

    while len(factors) > 1:
        first, second = pair = min(itertools.combinations(range(len(factors)), 2), key=cost)
        factors[first] = _contracted(factors[first], factors[second], kept(pair), extents)
        del factors[second]
    return ops.convert(factors[0].summed({*output}).ordered(output), operands[0].dtype)


@rule("Det")
def determinant(x: Value) -> Value:
    both, swaps = linalg.lu_factor(ops.shape_cast(ops.widen(x), (*x.shape[:-1], x.shape[-2])))
    pivots = ops.reduce(linalg.diagonal(both), "mul", [-1])
    return ops.convert(ops.mul(linalg.sign_of_swaps(swaps, both.dtype), pivots), x.dtype)
