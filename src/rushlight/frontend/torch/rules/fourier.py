"""The three ops behind `torch.fft`, and the windows that go with `stft`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from rushlight import ops
from rushlight.frontend.torch.rules.registry import aten, rule
from rushlight.ir import DType, Size, TensorType, Value, sizes
from rushlight.ir.fourier import Fourier
from rushlight.ops.bessel import bessel_i
from rushlight.ops.complex import Pair
from rushlight.ops.fourier import transform

_BY_ROOT, _BY_COUNT = 1, 2


def _complex(x: Value, axes: Sequence[int], is_inverse: bool) -> Value:
    for axis in sorted(axes, reverse=True):
        x = transform(Fourier(x.shape[axis], False, is_inverse), x, axis)
    return x


def _scaled(x: Value, lengths: Sequence[Size], normalisation: int) -> Value:
    """The operand is scaled, and not the result, since that fuses into the transform."""
    if normalisation not in (_BY_ROOT, _BY_COUNT):
        return x
    count = ops.as_value(sizes.product(lengths), DType.f64)
    factor = ops.div(1, ops.sqrt(count) if normalisation == _BY_ROOT else count)
    return ops.mul(x, ops.convert(factor, x.dtype))


@rule(aten._fft_c2c.default, for_complex=True)
def fft(x: Value, axes: Sequence[int], normalisation: int, forward: bool) -> Value:
    axes = [ops.axis_of(axis, x.rank - 1) for axis in axes]
    return _complex(_scaled(x, [x.shape[k] for k in axes], normalisation), axes, not forward)


@rule(aten._fft_r2c.default, for_complex=True)
def rfft(x: Value, axes: Sequence[int], normalisation: int, is_one_sided: bool) -> Value:
    *others, last = axes = [ops.axis_of(axis, x.rank) for axis in axes]
    x = _scaled(x, [x.shape[k] for k in axes], normalisation)
    if not is_one_sided:
        return _complex(Pair(x, ops.full(x.shape, 0, x.dtype)).joined(), axes, False)
    return _complex(transform(Fourier(x.shape[last], True, False), x, last), others, False)


@rule(aten._fft_c2r.default, for_complex=True)
def irfft(x: Value, axes: Sequence[int], normalisation: int, length: Size) -> Value:
    *others, last = (ops.axis_of(axis, x.rank - 1) for axis in axes)
    x = ops.slice_axis(x, last, 0, length // 2 + 1)
    x = _complex(_scaled(x, [length, *(x.shape[k] for k in others)], normalisation), others, True)
    return transform(Fourier(length, True, True), x, last)


def _window(shape: Callable[..., Value], length: Size, *args: Any, out: TensorType) -> Value:
    """`shape` takes the position, from 0 to 1, and the window's own settings. The last four
    arguments are those of every factory."""
    is_periodic, *settings = args[:-4] or [True]
    wide = out.dtype.compute
    span = ops.as_value(sizes.maximum(length - (not is_periodic), 1), wide)
    values = shape(ops.div(ops.convert(ops.iota(out.shape), wide), span), *settings)
    is_lone = ops.eq(ops.as_value(length, DType.i64), 1)
    return ops.convert(ops.select(is_lone, 1, values), out.dtype)


def _hamming(x: Value, alpha: float = 0.54, beta: float = 0.46) -> Value:
    return ops.sub(alpha, ops.mul(ops.cos(ops.mul(x, math.tau)), beta))


def _blackman(x: Value) -> Value:
    return ops.add(_hamming(x, 0.42, 0.5), ops.mul(ops.cos(ops.mul(x, 2 * math.tau)), 0.08))


def _kaiser(x: Value, beta: float = 12.0) -> Value:
    height = ops.mul(ops.sqrt(ops.mul(ops.mul(x, ops.sub(1, x)), 4)), beta)
    return ops.div(*(bessel_i(y, order=0) for y in (height, ops.as_value(beta, x.dtype))))


_WINDOWS: dict[Any, Callable[..., Value]] = {
    aten.hann_window: functools.partial(_hamming, alpha=0.5, beta=0.5),
    aten.hamming_window: _hamming,
    aten.blackman_window: _blackman,
    aten.bartlett_window: lambda x: ops.mul(ops.minimum(x, ops.sub(1, x)), 2),
    aten.kaiser_window: _kaiser,
}
for _op, _shape in _WINDOWS.items():
    rule(_op)(functools.partial(_window, _shape))


@rule(aten.fft_fftfreq, aten.fft_rfftfreq)
def frequencies(length: Size, spacing: float, *_: Any, call: Any, out: TensorType) -> Value:
    k = ops.iota(out.shape)
    if call.op.overloadpacket is aten.fft_fftfreq:
        k = ops.select(ops.lt(k, (length + 1) // 2), k, ops.sub(k, length))
    step = ops.div(1, ops.mul(ops.as_value(length, DType.f64), spacing))
    wide = out.dtype.compute
    return ops.convert(ops.mul(ops.convert(k, wide), ops.convert(step, wide)), out.dtype)
