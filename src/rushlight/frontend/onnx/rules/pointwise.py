"""Elementwise ops. A half type is computed in float32, and rounded once."""

import functools
import math
from collections.abc import Callable

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, rule
from rushlight.frontend.onnx.tensors import InvalidError, dtype_of
from rushlight.ir import DType, Value
from rushlight.ir.pointwise import Map
from rushlight.ir.primitives import Movement
from rushlight.ops import activations, elementary

_LARGEST_FLOAT8 = {
    DType.f8e4m3fn: 448,
    DType.f8e4m3fnuz: 240,
    DType.f8e5m2: 57344,
    DType.f8e5m2fnuz: 57344,
}


def widened(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: ops.convert(function(ops.widen(x)), x.dtype)


def _primitive(name: str) -> Callable[..., Value]:
    return lambda *operands: ops.pointwise(name, *operands)


def _sign(x: Value) -> Value:
    return ops.select(ops.ne(x, x), x, elementary.sign(x))


def softplus(x: Value) -> Value:
    return ops.add(ops.maximum(x, 0), ops.log1p(ops.exp(ops.neg(ops.absolute(x)))))


_PRIMITIVES = "Abs Add Ceil Cos Exp Expm1 Floor Log1p Mul Neg Round Sin Sqrt Sub Tan Tanh"
for _name in _PRIMITIVES.split():
    rule(_name, broadcasts=True)(_primitive(_name.lower()))
for _name in ("And", "Or", "Xor", "Not"):
    rule(_name, f"Bitwise{_name}", broadcasts=True)(_primitive(_name.lower()))
for _name in ("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Sinh"):
    rule(_name)(widened(getattr(elementary, _name.lower())))
for _name, _function in {
    "Equal": ops.eq,
    "Less": ops.lt,
    "LessOrEqual": ops.le,
    "Greater": ops.gt,
    "GreaterOrEqual": ops.ge,
    "Sign": widened(_sign),
    "Reciprocal": lambda x: ops.div(1, x),
    "Relu": lambda x: ops.maximum(x, 0),
    "Sigmoid": widened(activations.sigmoid),
    "Softplus": widened(softplus),
    "Mish": widened(lambda x: ops.mul(x, ops.tanh(softplus(x)))),
    "IsNaN": lambda x: ops.ne(*[ops.widen(x) if x.dtype.is_float8 else x] * 2),
    "Max": lambda *xs: functools.reduce(ops.maximum, xs),
    "Min": lambda *xs: functools.reduce(ops.minimum, xs),
}.items():
    rule(_name, broadcasts=True)(_function)  # type: ignore[type-var]


def _is_spectrum(x: Value) -> bool:
    while x.node and x.node.source and x.node.source.op not in ("DFT", "STFT"):
        if not isinstance(x.op, Movement):
            return False
        x = x.operands[0]
    return bool(x.node and x.node.source)


@rule("Atan")
def atan(x: Value) -> Value:
    """Exporters write a spectrum's phase as `atan(imaginary / real)`. In an empty bin both are
    rounding errors, so any angle is right; but ours may be exact zeros, whose NaN would spread."""
    if x.op == Map("div") and all(map(_is_spectrum, x.operands)):
        x = ops.select(ops.and_(*(ops.eq(part, 0) for part in x.operands)), 0, x)
    return ops.pointwise("atan2", x, 1)


@rule("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    """A phase on the negative axis is then turned by +π if `imaginary > 0`, and else by -π. In a
    real signal's first and last bins, where that part is exactly 0, the source model had +π."""
    is_turn = (a.op, b.op) == (Map("add"), Map("sub")) and a.operands[0] is b.operands[0]
    if is_turn and a.operands[0].op == Map("atan2") and condition.op == Map("lt"):
        zero, imaginary = condition.operands
        if ops.uniform(zero) == 0 and _is_spectrum(imaginary):
            condition = ops.le(zero, imaginary)
    return ops.select(condition, a, b)


@rule("Erf")
def erf(x: Value) -> Value:
    return (
        ops.erf(x) if x.dtype.is_float else ops.convert(ops.erf(ops.convert(x, DType.f32)), x.dtype)
    )


@rule("Sum", broadcasts=True)
def total(*terms: Value) -> Value:
    return ops.convert(functools.reduce(ops.add, map(ops.widen, terms)), terms[0].dtype)


@rule("Mean", broadcasts=True)
def mean(*terms: Value) -> Value:
    return ops.convert(ops.div(total(*map(ops.widen, terms)), len(terms)), terms[0].dtype)


def _check_divisor(divisor: Value, node: Context) -> None:
    if not divisor.dtype.is_float:
        node.check(ops.ne(divisor, 0), ZeroDivisionError, "integer division by zero")


@rule("Div", broadcasts=True)
def div(a: Value, b: Value, *, node: Context) -> Value:
    _check_divisor(b, node)
    if b.op == Map("sqrt") and b.shape[-1:] == (1,) != a.shape[-1:] and b.dtype is b.dtype.compute:
        return ops.mul(a, ops.div(1, b))  # A norm that is written out, as the fused op does it.
    return ops.div(a, b)


@rule("Mod", broadcasts=True)
def mod(a: Value, b: Value, *, fmod: int = 0, node: Context) -> Value:
    _check_divisor(b, node)
    rest = ops.rem(a, b)
    if fmod or a.dtype.kind == "u":
        return rest
    result = ops.select(elementary.signs_differ(rest, b), ops.add(rest, b), rest)
    return elementary.copysign(result, b) if a.dtype.is_float else result


@rule("Pow", broadcasts=True)
def power(x: Value, y: Value) -> Value:
    if not (x.dtype.is_float or y.dtype.is_float):
        if (known := ops.uniform(y)) is not None and 0 <= known < 64:
            result = elementary.whole_power(x, int(known))
        else:
            result = elementary.integer_power(ops.convert(x, DType.i64), ops.convert(y, DType.i64))
    else:
        wide, known = (
            ops.convert(x, x.dtype.compute if x.dtype.is_float else DType.f64),
            ops.uniform(y),
        )
        result = elementary.float_power(wide, y if known is None else known)
        if known in (0.5, -0.5):  # A square root would give NaN, where C's `pow` does not.
            result = ops.select(ops.eq(wide, -math.inf), math.inf**known, result)
    return ops.broadcast(ops.convert(result, x.dtype), ops.common_shape([x, y]))


@rule("BitShift", broadcasts=True)
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    if direction not in ("LEFT", "RIGHT"):
        raise InvalidError(f"the direction is {direction!r}")
    return ops.pointwise(f"shift_{direction.lower()}", x, y)


@rule("Clip")
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    for bound, choose in ((min, ops.maximum), (max, ops.minimum)):
        x = x if bound is None else choose(x, ops.convert(ops.reshape(bound, ()), x.dtype))
    return x


@rule("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    ends = [
        end
        for end, wanted in zip(x.dtype.limits, (detect_negative, detect_positive), strict=True)
        if wanted
    ]
    tests = (ops.eq(ops.widen(x), end) for end in ends)
    return functools.reduce(ops.or_, tests, ops.full(x.shape, False, DType.bool))


@rule("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return activations.gelu(x, approximate)


@rule("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.select(ops.lt(x, 0), widened(lambda y: ops.mul(y, alpha))(x), x)


@rule("PRelu", broadcasts=True)
def prelu(x: Value, slope: Value) -> Value:
    return ops.select(ops.lt(x, 0), ops.mul(x, ops.broadcast(slope, x.shape)), x)


@rule("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`round_mode` is only for a type that Rushlight lacks."""
    return converted(x, dtype_of(to), saturate)


@rule("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, like.dtype, saturate)


def converted(x: Value, dtype: DType, saturate: int) -> Value:
    """The Graph converts to float8 as PyTorch does, which saturates in float8_e4m3fn alone."""
    if not dtype.is_float8 or x.dtype is dtype:
        return ops.convert(x, dtype)
    x, largest = ops.convert(x, DType.f32), _LARGEST_FLOAT8[dtype]
    if saturate:
        x = ops.minimum(ops.maximum(x, -largest), largest)
    elif dtype is DType.f8e4m3fn:  # Its numbers are 32 apart there, and the tie rounds down.
        x = ops.select(ops.gt(ops.absolute(x), largest + 16), math.nan, x)
    return ops.convert(x, dtype)


@rule("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype, x = dtype_of(to), ops.convert(x, DType.u8) if x.dtype is DType.bool else x
    return ops.ne(x, 0) if dtype is DType.bool else ops.bitcast(x, dtype)
