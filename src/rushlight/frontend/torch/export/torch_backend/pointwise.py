"""Factories, pointwise ops and random numbers, in the ops of the back-end contract."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.compat import OpOverload
from rushlight.frontend.torch.export.torch_backend.registry import decomposes, widened

aten = compat.aten


def filled(shape: Any, value: Any, dtype: torch.dtype) -> Tensor:
    return as_tensor(value, dtype).expand(shape)


def as_tensor(x: Any, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype)


@decomposes("full")
def _full(shape: Any, value: Any, dtype: Any, *_: Any) -> Tensor:
    return filled(shape, value, dtype or torch.result_type(value, value))


@decomposes("zeros ones empty.memory_format", with_op=True)
def _constant(op: OpOverload, shape: Any, dtype: Any, *_: Any) -> Tensor:
    return filled(shape, int(op is aten.ones.default), dtype or torch.get_default_dtype())


@decomposes("empty_strided empty_permuted")
def _empty(shape: Any, _layout: Any, dtype: Any, *_: Any) -> Tensor:
    return torch.zeros(shape, dtype=dtype)


@decomposes("zeros_like ones_like empty_like zero", with_op=True)
def _constant_like(op: OpOverload, x: Tensor, dtype: Any = None, *_: Any) -> Tensor:
    return filled(x.shape, int(op is aten.ones_like.default), dtype or x.dtype)


@decomposes("full_like fill.Scalar fill.Tensor")
def _full_like(x: Tensor, value: Any, dtype: Any = None, *_: Any) -> Tensor:
    return filled(x.shape, value, dtype or x.dtype)


@decomposes("new_zeros new_ones new_empty", with_op=True)
def _new(op: OpOverload, x: Tensor, shape: Any, dtype: Any, *_: Any) -> Tensor:
    return filled(shape, int(op is aten.new_ones.default), dtype or x.dtype)


@decomposes("new_full")
def _new_full(x: Tensor, shape: Any, value: Any, dtype: Any, *_: Any) -> Tensor:
    return filled(shape, value, dtype or x.dtype)


@decomposes("new_empty_strided")
def _new_empty_strided(x: Tensor, shape: Any, _strides: Any, dtype: Any, *_: Any) -> Tensor:
    return filled(shape, 0, dtype or x.dtype)


@decomposes("arange arange.start arange.start_step")
def _arange(*args: Any) -> Any:
    *bounds, dtype = args[:-3]
    start, end, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    if not any(isinstance(x, float) for x in bounds):
        return aten.arange.start_step(start, end, step, dtype=torch.int64)
    if not all(isinstance(x, int | float) for x in bounds):
        return aten.arange.start_step(start, end, step, dtype=dtype or torch.get_default_dtype())
    if dtype and not dtype.is_floating_point:
        return aten.arange.start_step(int(start), int(end), int(step), dtype=torch.int64)
    wide = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
    return aten.arange.start_step(0, math.ceil((end - start) / step), dtype=wide) * step + start


_TAKES_NUMBERS = """
    add.Tensor add.Scalar sub.Tensor sub.Scalar mul.Tensor mul.Scalar div.Tensor div.Scalar
    eq.Tensor eq.Scalar ne.Tensor ne.Scalar lt.Tensor lt.Scalar le.Tensor le.Scalar
    gt.Tensor gt.Scalar ge.Tensor ge.Scalar
"""
_TAKES_TENSORS = """
    atan2 maximum minimum div.Tensor_mode div.Scalar_mode pow.Tensor_Tensor pow.Scalar
    remainder.Tensor remainder.Scalar remainder.Scalar_Tensor
    bitwise_and.Tensor bitwise_and.Scalar bitwise_or.Tensor bitwise_or.Scalar bitwise_xor.Tensor
    bitwise_xor.Scalar bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar
    bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar
"""
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "ne": "xor"}


@decomposes(_TAKES_NUMBERS + _TAKES_TENSORS, with_op=True)
def _binary(op: OpOverload, x: Any, y: Any, setting: Any = None) -> Any:
    """Both operands get one dtype, since the back ends promote in their own ways."""
    name, dtype = op.overloadpacket.__name__, torch.result_type(x, y)
    is_true_division = name == "div" and setting is None
    if (is_true_division or name == "atan2") and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    if dtype is torch.bool:
        if name in _ON_BOOLS and setting in (None, 1):
            logical = getattr(torch, f"logical_{_ON_BOOLS[name]}")
            return logical(as_tensor(x, dtype), as_tensor(y, dtype))
        dtype = dtype if name.startswith("bitwise") else torch.int32
    is_rounded = isinstance(y, Tensor) and y.dtype is dtype
    if name in ("mul", "div") and dtype.is_floating_point and not is_rounded:
        dtype = torch.promote_types(dtype, torch.float32)  # Eager does not round a factor.
    takes_number = f"{name}.Scalar" in _TAKES_NUMBERS and (name != "div" or is_true_division)
    if isinstance(y, Tensor) or not takes_number:
        y = as_tensor(y, dtype)
    if name == "pow":  # torch-mlir folds constants to the shape of the base.
        x, y = torch.broadcast_tensors(as_tensor(x, dtype), y)
    keywords = {} if setting is None else {"rounding_mode" if name == "div" else "alpha": setting}
    return getattr(torch, name)(as_tensor(x, dtype), y, **keywords)


@decomposes("__lshift__.Scalar __lshift__.Tensor __rshift__.Scalar __rshift__.Tensor", with_op=True)
def _shift(op: OpOverload, x: Tensor, y: Any) -> Tensor:
    return (torch.bitwise_left_shift if "lshift" in op.name() else torch.bitwise_right_shift)(x, y)


@decomposes("rsub.Tensor")
def _rsub(x: Tensor, y: Any, alpha: Any) -> Tensor:
    return torch.sub(as_tensor(y, torch.result_type(x, y)), x, alpha=alpha)


@decomposes("floor_divide floor_divide.Scalar")
def _floor_divide(x: Tensor, y: Any) -> Tensor:
    return torch.div(x, y, rounding_mode="floor")


@decomposes("fmod.Tensor fmod.Scalar")
def _fmod(x: Tensor, y: Any) -> Tensor:
    """Of magnitudes, the two kinds of remainder are the same."""
    dtype = torch.result_type(x, y)
    x, y = x.to(dtype), as_tensor(y, dtype)
    magnitude = x.abs() % y.abs()
    return torch.where(x < 0, -magnitude, magnitude)


@decomposes("pow.Tensor_Scalar")
def _pow(x: Tensor, exponent: Any) -> Tensor:
    x = x.to(torch.result_type(x, exponent))
    if x.is_floating_point() or not isinstance(exponent, int):
        return x.pow(exponent)
    result = torch.ones_like(x)
    for bit in f"{exponent:b}":  # The back ends would go by way of floats.
        result = result * result * x if bit == "1" else result * result
    return result


@decomposes("where.self")
def _where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    dtype = torch.result_type(x, y)
    return torch.where(condition.bool(), x.to(dtype), y.to(dtype))


@decomposes("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, as_tensor(value, x.dtype), x)


@decomposes("clamp clamp.Tensor clamp_min clamp_min.Tensor")
def _clamp(x: Tensor, low: Any, high: Any = None) -> Tensor:
    bounds = [bound for bound in (low, high) if bound is not None]
    for bound in bounds:
        x = x.to(torch.result_type(x, bound))
    if x.is_floating_point() and all(isinstance(bound, int | float) for bound in bounds):
        return x.clamp(low, high)
    x = x if low is None else x.maximum(as_tensor(low, x.dtype))
    return x if high is None else x.minimum(as_tensor(high, x.dtype))


@decomposes("clamp_max clamp_max.Tensor")
def _clamp_max(x: Tensor, high: Any) -> Tensor:
    return _clamp(x, None, high)


@decomposes("fmax fmin", with_op=True)
def _fmax(op: OpOverload, x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x > y if op is aten.fmax.default else x < y) | y.isnan(), x, y)


@decomposes("isnan")
def _isnan(x: Tensor) -> Tensor:
    return x != x


@decomposes("isinf")
def _isinf(x: Tensor) -> Tensor:
    return x.abs() == math.inf if x.is_floating_point() else filled(x.shape, False, torch.bool)


@decomposes("floor ceil round trunc", with_op=True)
def _to_integer(op: OpOverload, x: Tensor) -> Any:
    if not x.is_floating_point():
        return x
    return torch.where(x < 0, x.ceil(), x.floor()) if op is aten.trunc.default else NotImplemented


@decomposes("round.decimals", wide=True)
def _round(x: Tensor, decimals: int) -> Tensor:
    scale: float = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@decomposes("frac")
def _frac(x: Tensor) -> Tensor:
    return x - x.trunc()


@decomposes("sign sgn")
def _sign(x: Tensor) -> Tensor:
    return x if x.dtype is torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@decomposes("signbit")
def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | ((x == 0) & (x.reciprocal() < 0)) if x.is_floating_point() else x < 0


@decomposes("copysign.Tensor copysign.Scalar")
def _copysign(x: Tensor, y: Any) -> Tensor:
    is_negative = (y if isinstance(y, Tensor) else as_tensor(y, torch.float32)).signbit()
    magnitude = (x * 1.0).abs()
    return torch.where(is_negative, -magnitude, magnitude)


@decomposes("exp2", wide=True)
def _exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


@decomposes("erfc", wide=True)
def _erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)` cancels in the tail, where Laplace's continued fraction converges quickly."""
    far = fraction = (x * 1.0).clamp(1.5, 30)
    for k in range(96 if x.dtype is torch.float64 else 24, 0, -1):
        fraction = far + (k / 2) / fraction
    return torch.where(x > 1.5, (-far * far).exp() / (fraction * math.sqrt(math.pi)), 1 - x.erf())


@decomposes("hypot", wide=True)
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = x.abs().maximum(y.abs()), x.abs().minimum(y.abs())
    length = torch.where(large == 0, 0, large * ((small / large) ** 2 + 1).sqrt())
    return torch.where(x.isinf() | y.isinf(), math.inf, length)


@decomposes("gelu", wide=True)
def _gelu(x: Tensor, approximate: str) -> Any:
    """torch-mlir's own constant for the approximation has only a few right digits."""
    if approximate == "none":
        return NotImplemented
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())


@decomposes("silu", wide=True)
def _silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def _uniform(shape: Any, dtype: Any = None) -> Tensor:
    wide = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
    drawn: Tensor = aten.uniform.default(filled(shape, 0, wide), 0.0, 1.0)
    return drawn


@decomposes("rand")
def _rand(shape: Any, dtype: Any, *_: Any) -> Tensor:
    """Rounding to a half type must not give 1."""
    dtype = dtype or torch.get_default_dtype()
    return _uniform(shape, dtype).clamp(max=1 - torch.finfo(dtype).eps / 2)


@decomposes("randn")
def _randn(shape: Any, dtype: Any, *_: Any) -> Tensor:
    """The Box-Muller transform."""
    angle = 2 * math.pi * _uniform(shape, dtype)
    return (-2 * (-_rand(shape, angle.dtype)).log1p()).sqrt() * angle.cos()


@decomposes("rand_like randn_like", with_op=True)
def _random_like(op: OpOverload, x: Tensor, dtype: Any, *_: Any) -> Tensor:
    return (_rand if op is aten.rand_like.default else _randn)(x.shape, dtype or x.dtype)


@decomposes("normal_functional")
def _normal(x: Tensor, mean: float, deviation: float, _generator: Any) -> Tensor:
    return _randn(x.shape, x.dtype) * deviation + mean


@decomposes("randint randint.low")
def _randint(*args: Any) -> Tensor:
    low, high, shape = (0, *args)[-7:-4]
    steps: Tensor = (_uniform(shape, torch.float64) * (high - low)).long() + low
    return steps


@decomposes("randint_like randint_like.low_dtype")
def _randint_like(x: Tensor, *args: Any) -> Tensor:
    low, high = (0, *args)[-7:-5]
    return torch.randint(low, high, x.shape)


@decomposes("bernoulli bernoulli.p bernoulli.Tensor")
def _bernoulli(x: Tensor, *rest: Any) -> Tensor:
    is_drawn: Tensor = _rand(x.shape, torch.float32) < (rest[0] if len(rest) > 1 else x)
    return is_drawn


@decomposes("exponential")
def _exponential(x: Tensor, rate: float, _generator: Any) -> Tensor:
    return (-_rand(x.shape, widened(x).dtype)).log1p() / -rate


@decomposes("rrelu_with_noise_functional", wide=True)
def _rrelu(x: Tensor, noise: Tensor, low: Any, high: Any, training: bool, _generator: Any) -> Any:
    if not training:
        return torch.where(x > 0, x, x * ((low + high) / 2)), noise
    slopes = torch.where(x <= 0, _uniform(x.shape, x.dtype) * (high - low) + low, 1)
    return x * slopes, slopes


@decomposes("native_dropout", wide=True)
def _dropout(x: Tensor, probability: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, filled(x.shape, True, torch.bool)
    kept = _rand(x.shape, torch.float32) >= probability
    return x * kept * (1 / (1 - probability) if probability < 1 else 0), kept
