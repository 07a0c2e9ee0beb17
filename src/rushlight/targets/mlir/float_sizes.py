"""Works out in integers the sizes that a program computes in floats, such as `int(1.15 * n)`.

StableHLO's shape refinement folds no float op, and few integer ones: no shift, `abs` or `negate`.
So this is a soft float of sums, products, quotients and selects. It rounds as IEEE 754 does, which
matters: `1.15 * 100` is below 115. It has no infinities, NaNs or subnormals, which give no size.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from rushlight import ops
from rushlight.ir import DType, Graph, Node, Value, apply, make_node
from rushlight.ir import primitives as p
from rushlight.ir.effects import AsSize
from rushlight.ir.pointwise import Convert, Map
from rushlight.ir.sizes import known_le
from rushlight.passes.rewrite import rewrite
from rushlight.targets.mlir.partial_ops import InDomain

_ZEROS_EXPONENT = -10_000
_LARGEST_DENOMINATOR = 1024


class _Float(NamedTuple):
    """`sign * mantissa * 2**exponent`. The mantissa is zero, or else in `2**52..2**53`."""

    sign: Value
    mantissa: Value
    exponent: Value


class _NotFoldableError(Exception):
    """The number depends on data, or on a function that has no exact form."""


def with_integer_sizes(graph: Graph) -> Graph:
    def rule(node: Node) -> list[Node] | None:
        if not isinstance(node.op, AsSize) or not isinstance((x := node.operands[0]).op, Convert):
            return None
        try:
            return [make_node(node.op, _integer(x.operands[0]))]
        except _NotFoldableError:
            return None

    return rewrite(graph, rule)


def _i64(number: ops.Operand) -> Value:
    return ops.as_value(number, DType.i64)


def _divmod(x: Value, divisor: ops.Operand) -> tuple[Value, Value]:
    return apply(InDomain("div"), x, _i64(divisor)), apply(InDomain("rem"), x, _i64(divisor))


def _power_of_two(exponent: Value) -> Value:
    """The exponent is clamped to `0..62`."""
    rest, power = ops.minimum(ops.maximum(exponent, 0), 62), _i64(1)
    for k in range(6):
        rest, bit = _divmod(rest, 2)
        power = ops.mul(power, ops.select(ops.eq(bit, 1), 2**2**k, 1))
    return power


def _sticky(x: Value, dropped: Value) -> Value:
    """`x` with one more bit, which says whether anything was dropped from its end."""
    return ops.add(ops.mul(x, 2), ops.minimum(dropped, 1))


def _nearest(x: Value, unit: ops.Operand) -> Value:
    """`x / unit`, with ties to even."""
    whole, rest = _divmod(x, unit)
    is_up = ops.gt(ops.add(ops.mul(rest, 2), _divmod(whole, 2)[1]), unit)
    return ops.add(whole, ops.select(is_up, 1, 0))


def _rounded(signed: Value, exponent: Value) -> _Float:
    """The float nearest to `signed * 2**exponent`, where `signed` has at most 62 bits."""
    sign = ops.select(ops.lt(signed, 0), -1, 1)
    x = ops.mul(signed, sign)
    for shift in (32, 16, 8, 4, 2, 1):
        has_room = ops.lt(x, 2 ** (62 - shift))
        x = ops.mul(x, ops.select(has_room, 2**shift, 1))
        exponent = ops.sub(exponent, ops.select(has_room, shift, 0))
    exponent = ops.select(ops.eq(x, 0), _ZEROS_EXPONENT, ops.add(exponent, 9))
    return _Float(sign, _nearest(x, 2**9), exponent)


def _add(a: _Float, b: _Float) -> _Float:
    exponent = ops.maximum(a.exponent, b.exponent)

    def aligned(x: _Float) -> Value:
        unit = _power_of_two(ops.sub(exponent, x.exponent))
        return ops.mul(x.sign, _sticky(*_divmod(ops.mul(x.mantissa, 2**6), unit)))

    return _rounded(ops.add(aligned(a), aligned(b)), ops.sub(exponent, 7))


def _sub(a: _Float, b: _Float) -> _Float:
    return _add(a, b._replace(sign=ops.mul(b.sign, -1)))


def _mul(a: _Float, b: _Float) -> _Float:
    (a_high, a_low), (b_high, b_low) = (_divmod(x.mantissa, 2**27) for x in (a, b))
    carry, low = _divmod(ops.mul(a_low, b_low), 2**27)
    middle = ops.add(ops.add(ops.mul(a_high, b_low), ops.mul(a_low, b_high)), carry)
    carry, middle = _divmod(middle, 2**19)
    high = ops.add(ops.mul(ops.mul(a_high, b_high), 2**8), carry)
    signed = ops.mul(ops.mul(a.sign, b.sign), _sticky(high, ops.add(middle, low)))
    return _rounded(signed, ops.add(ops.add(a.exponent, b.exponent), 27 + 19 - 1))


def _div(a: _Float, b: _Float) -> _Float:
    """Long division, by six digits of nine bits."""
    divisor = ops.maximum(b.mantissa, 1)
    quotient, rest = _divmod(a.mantissa, divisor)
    for _ in range(6):
        digit, rest = _divmod(ops.mul(rest, 2**9), divisor)
        quotient = ops.add(ops.mul(quotient, 2**9), digit)
    signed = ops.mul(ops.mul(a.sign, b.sign), _sticky(quotient, rest))
    return _rounded(signed, ops.sub(ops.sub(a.exponent, b.exponent), 6 * 9 + 1))


def _sqrt(x: _Float) -> _Float:
    """Bit by bit: 28 bits from the mantissa's 56, and 27 more from zeros."""
    half, odd = _divmod(ops.sub(x.exponent, 2 * _ZEROS_EXPONENT), 2)
    left, root, rest = ops.mul(x.mantissa, ops.add(odd, 1)), _i64(0), _i64(0)
    for k in range(27, -28, -1):
        rest = ops.mul(rest, 4)
        if k >= 0:
            pair, left = _divmod(left, 4**k)
            rest = ops.add(rest, pair)
        trial = ops.add(ops.mul(root, 4), 1)
        bit = ops.select(ops.le(trial, rest), 1, 0)
        root, rest = ops.add(ops.mul(root, 2), bit), ops.sub(rest, ops.mul(trial, bit))
    return _rounded(_sticky(root, rest), ops.add(half, _ZEROS_EXPONENT - 27 - 1))


def _extreme(is_max: bool, a: _Float, b: _Float) -> _Float:
    is_less = ops.lt(_sub(a, b).sign, 0)
    pairs = zip(b, a, strict=True) if is_max else zip(a, b, strict=True)
    return _Float(*(ops.select(is_less, *pair) for pair in pairs))


_FUNCTIONS: dict[str, Callable[..., _Float]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": _div,
    "sqrt": _sqrt,
    "min": functools.partial(_extreme, False),
    "max": functools.partial(_extreme, True),
}
_ROUNDINGS = ("trunc", "floor", "ceil", "round")


def _float(x: Value) -> _Float:
    match x.op if x.dtype is DType.f64 else None:
        case p.Constant(array=array) if math.isfinite(number := array.item()):
            fraction, exponent = math.frexp(abs(number))
            exponent = exponent - 53 if number else _ZEROS_EXPONENT
            return _Float(*map(_i64, (-1 if number < 0 else 1, int(fraction * 2**53), exponent)))
        case Convert() if isinstance(x.operands[0].op, p.SizeValue):
            return _rounded(x.operands[0], _i64(0))
        case Map("pow") if ops.uniform(x.operands[1]) == 0.5:
            return _sqrt(_float(x.operands[0]))
        case Map(function) if function in _FUNCTIONS:
            return _FUNCTIONS[function](*map(_float, x.operands))
        case Map(function) if function in _ROUNDINGS:
            return _rounded(_integer(x), _i64(0))
    raise _NotFoldableError


def _integer(x: Value) -> Value:
    """An f64 as an i64, rounded as `x` says, or else towards zero."""
    how = "trunc"
    if isinstance(x.op, Map) and x.op.function in _ROUNDINGS:
        how, x = x.op.function, x.operands[0]
    if how in ("trunc", "floor") and (short := _scaled_size(x)):
        return short
    sign, mantissa, exponent = _float(x)
    scaled, unit = ops.mul(mantissa, _power_of_two(exponent)), _power_of_two(ops.mul(exponent, -1))
    whole, rest = _divmod(scaled, unit)
    if how == "round":
        whole = _nearest(scaled, unit)
    elif how != "trunc":
        is_away = ops.eq(sign, 1 if how == "ceil" else -1)
        whole = ops.add(whole, ops.select(is_away, ops.minimum(rest, 1), 0))
    return ops.mul(sign, whole)


def _scaled_size(x: Value) -> Value | None:
    """`floor(1.7 * n)` as `17*n // 10`, which is far shorter. They can differ only where the
    quotient is whole, and only if the float is too small by more than a product rounds away."""
    if x.op != Map("mul") or x.dtype is not DType.f64:
        return None
    for factor, other in (x.operands, x.operands[::-1]):
        scale, source = ops.uniform(factor), other.operands[0] if other.operands else other
        if not isinstance(other.op, Convert) or not isinstance(source.op, p.SizeValue):
            continue
        if scale is not None and 0 < scale < 2**10 and known_le(0, size := source.op.size):
            ratio = (exact := Fraction(scale)).limit_denominator(_LARGEST_DENOMINATOR)
            if -ratio / 2**54 <= exact - ratio <= ratio / 2**53:
                return _i64(size * ratio.numerator // ratio.denominator)
    return None
