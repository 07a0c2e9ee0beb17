"""Evaluates small tensors while the Graph is built, so that shape arithmetic becomes sizes.

`Shape` gives a tensor of `SizeValue`s, and the ordinary rules work on it. This module interprets
what they have built, with sizes for elements. An integer that comes from data stands as a
*tentative* symbol, which becomes an unbacked size only if some shape turns out to need it.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from rushlight.ir import Array, DType, Expr, Node, Size, Symbol, Value, sizes
from rushlight.ir import primitives as p
from rushlight.ir.graph import reachable, sizes_within
from rushlight.ir.interpreter import run_node
from rushlight.ir.pointwise import Convert, Map, Select

MOST_KNOWN, MOST_SYMBOLIC = 4096, 64
"""The elements of a tensor that is evaluated, and of one that holds sizes."""
_UNBACKED_HINT, _FINEST_STEP, _DEEPEST_BOUND = 256, 1 << 8, 16
_SIZE_TYPES = (DType.i64, DType.i32, DType.bool)


class _UnknownError(Exception):
    """The size algebra cannot say what an element is."""


class _Ratio(NamedTuple):
    """A float that comes from sizes. Below 2**24, float32 rounds it as the fraction rounds."""

    top: Size
    bottom: int
    is_exact: bool = True
    """If not, it has been rounded, and can only be made whole."""

    @staticmethod
    def of(x: _Ratio | float) -> _Ratio:
        if isinstance(x, _Ratio) and x.is_exact:
            return x
        if isinstance(x, _Ratio) or not math.isfinite(x) or Fraction(x).denominator > _FINEST_STEP:
            raise _UnknownError
        return _Ratio(*x.as_integer_ratio())


def truncated_quotient(a: Size, b: Size) -> Size:
    """As the Graph divides integers: towards zero, and by one in the place of zero."""
    if isinstance(b, int) and b < 0:
        return -truncated_quotient(a, -b)
    if not sizes.known_le(0, b):
        raise _UnknownError
    b = sizes.maximum(b, 1)
    return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b


def at_most(a: Size, b: Size) -> Size:
    """1 if `a <= b`, and otherwise 0."""
    return (
        1
        if sizes.known_le(a, b)
        else 0
        if sizes.known_le(b + 1, a)
        else sizes.clamp(b - a + 1, 0, 1)
    )


def _equal(a: Size, b: Size) -> Size:
    return sizes.minimum(at_most(a, b), at_most(b, a))


_ON_SIZES: dict[str, Callable[..., Size]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "div": truncated_quotient,
    "rem": lambda a, b: a - truncated_quotient(a, b) * b,
    "min": sizes.minimum,
    "max": sizes.maximum,
    "abs": lambda a: sizes.maximum(a, -a),
    "eq": _equal,
    "ne": lambda a, b: 1 - _equal(a, b),
    "le": at_most,
    "lt": lambda a, b: at_most(a + 1, b),
}
_ON_FLAGS: dict[str, Callable[..., Size]] = _ON_SIZES | {
    "and": sizes.minimum,
    "or": sizes.maximum,
    "xor": _ON_SIZES["ne"],
    "not": lambda a: 1 - a,
}


def _whole(rounding: str, x: _Ratio | float) -> Size:
    top, bottom, _ = x if isinstance(x, _Ratio) else _Ratio.of(x)
    if rounding == "trunc":
        return truncated_quotient(top, bottom)
    return top // bottom if rounding == "floor" else sizes.ceil_divide(top, bottom)


def _on_floats(function: str, *operands: _Ratio | float) -> _Ratio | Size:
    if function in ("floor", "ceil", "trunc"):
        return _Ratio(_whole(function, *operands), 1)
    a, b = _Ratio.of(operands[0]), _Ratio.of(operands[-1])
    left, right = a.top * b.bottom, b.top * a.bottom
    if function in ("eq", "ne", "le", "lt"):
        return _ON_SIZES[function](left, right)
    if function in ("add", "sub", "min", "max"):
        return _Ratio(_ON_SIZES[function](left, right), a.bottom * b.bottom)
    if function == "mul":
        return _Ratio(a.top * b.top, a.bottom * b.bottom)
    if function == "div" and isinstance(right, int) and right > 0:
        return _Ratio(left, right, is_exact=right.bit_count() == 1)
    raise _UnknownError


def _function(name: str, dtype: DType) -> Callable[..., Any]:
    if dtype.is_float:
        return functools.partial(_on_floats, name)
    if name not in (table := _ON_FLAGS if dtype is DType.bool else _ON_SIZES):
        raise _UnknownError
    return table[name]


def _converted(source: DType, target: DType, x: Any) -> Any:
    if source.is_float:
        if target is DType.bool:
            raise _UnknownError
        return _Ratio.of(x) if target.is_float else _whole("trunc", x)
    return _Ratio(x, 1) if target.is_float else 1 - _equal(x, 0) if target is DType.bool else x


def _selected(flag: Size, if_true: Any, if_false: Any) -> Any:
    if isinstance(flag, int):
        return if_true if flag else if_false
    if not isinstance(if_true, int | Expr):
        raise _UnknownError
    return if_false + flag * (if_true - if_false)


def _objects(items: Any, shape: Any) -> Array:
    return np.fromiter(items, object, math.prod(shape)).reshape(shape)


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    return _objects(map(function, *(x.flat for x in arrays)), arrays[0].shape)


def _symbolically(node: Node, arrays: list[Array]) -> Array:
    """The result of a node, some of whose operands hold sizes."""
    op, (result,), dtype = node.op, node.results, node.operands[0].dtype
    if any(x.dtype not in (*_SIZE_TYPES, DType.f32, DType.f64) for x in (*node.operands, result)):
        raise _UnknownError
    boxed = [(x.astype(np.int64) if x.dtype == bool else x).astype(object) for x in arrays]
    match op:
        case Map(name):
            return _each(_function(name, dtype), *boxed)
        case Select():
            return _each(_selected, *boxed)
        case Convert(target):
            return _each(functools.partial(_converted, dtype, target), *boxed)
        case p.Reduce(combiner, axes) if arrays[0].size:
            last = range(-len(axes), 0)
            rows = np.moveaxis(boxed[0], axes, last).reshape(p.ints([result.type.count, -1]))
            combine = _function(combiner, dtype)
            return _objects((functools.reduce(combine, row) for row in rows), result.shape)
        case p.Gather() | p.Scatter(combiner=None):
            data = 1 + isinstance(op, p.Scatter)
            if any(x.dtype == object for x in arrays[data:]):
                raise _UnknownError
            return np.asarray(op.evaluate(*boxed[:data], *arrays[data:]), object)
        case p.Movement():
            return np.asarray(op.evaluate(*boxed), object)
    raise _UnknownError


def _count(x: Value) -> float:
    return math.prod(p.ints(x.shape)) if all(isinstance(n, int) for n in x.shape) else math.inf


def _keeps_sign(source: DType, target: DType) -> bool:
    return source.is_float or target.holds(source)


def _least(x: Value, depth: int = _DEEPEST_BOUND) -> float:
    """A lower bound on a tensor's elements, so that a length that was clipped is known to be."""
    if isinstance(x.op, p.Constant):
        return float(x.op.array.min()) if x.op.array.size else 0
    if x.dtype.kind in "bu" or x.op in (Map("exp"), Map("abs")) or isinstance(x.op, p.Iota):
        return 0
    if isinstance(x.op, p.SizeValue):
        return sizes.bounds(x.op.size)[0]
    below = (_least(y, depth - 1) for y in x.operands)
    match x.op if depth else None:
        case Map("max"):
            return max(below)
        case Map("min") | p.Concat() | p.Pad():
            return min(below)
        case p.Gather() | p.Reduce("min" | "max") | p.Reshape() | p.Broadcast() | p.ShapeCast():
            return next(below)
        case p.Slice() | p.Transpose():
            return next(below)
        case Map("add" | "mul" | "div" | "sqrt") if x.dtype.is_float:
            return 0 if all(bound >= 0 for bound in below) else -math.inf
        case Convert() if not (x.dtype.is_float or _keeps_sign(x.operands[0].dtype, x.dtype)):
            return -math.inf
        case p.Scan("add") | p.Reduce("add") | Convert() | Map("floor" | "ceil" | "round"):
            bound = next(below)
            may_be_empty = not sizes.known_le(1, x.operands[0].type.count)
            return (
                min(math.floor(bound), 0 if may_be_empty else 1)
                if 0 <= bound < math.inf
                else -math.inf
            )
    return -math.inf


class Knowledge:
    """What is known of small tensors: an array of numbers, or of objects if some are sizes."""

    def __init__(self) -> None:
        self._arrays: dict[Value, Array | None] = {}
        self._numbers = itertools.count()
        self.tentative: dict[Symbol, tuple[Value, int]] = {}
        """The tensor, and the position in it, that each tentative symbol stands for."""

    def tell(self, x: Value, array: Array) -> None:
        self._arrays[x] = array

    def forget_guesses(self) -> None:
        """For when an input has become known, and so what follows from it may be."""
        self._arrays = {
            x: a for x, a in self._arrays.items() if a is not None and a.dtype != object
        }

    def symbol(
        self, least: float = 0, most: float = math.inf, hint: int = _UNBACKED_HINT
    ) -> Symbol:
        low, high = (n if math.isinf(n) else int(n) for n in (least, most))
        return Symbol(f"_u{next(self._numbers)}", low, high, int(min(max(hint, low), high)))

    def of(self, x: Value) -> Array | None:
        def is_settled(node: Node) -> bool:
            return all(y in self._arrays or _count(y) > MOST_KNOWN for y in node.results)

        for node in reachable([x.node], is_settled):
            arrays = self._evaluated(node)
            for k, result in enumerate(node.results):
                self._arrays[result] = arrays[k] if arrays else self._guessed(result)
        return self._array(x)

    def _array(self, x: Value) -> Array | None:
        if x not in self._arrays:
            self._arrays[x] = self._guessed(x)
        return self._arrays[x] if _count(x) <= MOST_KNOWN else None

    def _guessed(self, x: Value) -> Array | None:
        if x.dtype not in _SIZE_TYPES or (count := _count(x)) > MOST_SYMBOLIC:
            return None
        ends = _least(x), 1 if x.dtype is DType.bool else math.inf
        symbols = [self.symbol(*ends) for _ in range(int(count))]
        self.tentative.update((symbol, (x, k)) for k, symbol in enumerate(symbols))
        return _objects(symbols, x.shape) if count else np.zeros(p.ints(x.shape), x.dtype.numpy)

    def _evaluated(self, node: Node) -> list[Array] | None:
        if isinstance(node.op, p.SizeValue):
            size = node.op.size
            return [_objects([size], ()) if isinstance(size, Expr) else np.asarray(size, np.int64)]
        arrays = [x for x in map(self._array, node.operands) if x is not None]
        is_static = next(sizes_within(tuple(node.op.attributes().values())), None) is None
        if len(arrays) < len(node.operands) or not is_static or node.op.regions():
            return None
        if all(x.dtype != object for x in arrays):
            return run_node(node, arrays, {})
        if len(node.results) > 1 or _count(node.results[0]) > MOST_SYMBOLIC:
            return None
        narrows = node.op == Convert(DType.i32) and node.operands[0].dtype is DType.i64
        if narrows and any(n in self.tentative for n in arrays[0].flat):
            return None  # Data may wrap, where a size would not.
        try:
            return [_settled(_symbolically(node, arrays), node.results[0].dtype)]
        except _UnknownError:
            return None


def _settled(array: Array, dtype: DType) -> Array:
    """An array of objects, as one of numbers if no size is left in it."""
    items = [
        x.top / x.bottom if isinstance(x, _Ratio) and isinstance(x.top, int) else x
        for x in array.flat
    ]
    if not all(sizes.fits_64_bits(x) for x in items if isinstance(x, Expr)):
        raise _UnknownError
    if any(isinstance(x, Expr | _Ratio) for x in items):
        return array
    if not dtype.is_float:
        items = [(x + 2**63) % 2**64 - 2**63 for x in items]
    return dtype.cast(np.asarray(items, float if dtype.is_float else np.int64)).reshape(array.shape)
