"""Fourier transforms, and the mel filter bank. A signal's last axis holds its one or two parts."""

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, axis_in, rule
from rushlight.frontend.onnx.tensors import InvalidError, RefusalError, dtype_of
from rushlight.ir import DType, Size, Value, sizes
from rushlight.ir.fourier import Fourier
from rushlight.ops import add, div, mul, sub
from rushlight.ops.fourier import transform
from rushlight.ops.windows import along, pad_or_crop, take, unfold

_MEL_KNEE = 700
"""The frequency, in hertz, at which the mel scale turns from linear to logarithmic."""


def _positive(x: Value, name: str, node: Context) -> Size:
    (size,) = node.sizes(ops.reshape(x, [1]))
    if sizes.known_le(size, 0):
        raise InvalidError(f"its {name} is {size}, which is not positive")
    if not sizes.known_le(1, size):
        node.check(ops.gt(size, 0), RuntimeError, f"{name} is not positive")
    return sizes.maximum(size, 1)


def _with_length(x: Value, axis: int, length: Size) -> Value:
    """Cut, or padded with zeros, at the end of an axis."""
    none = [0] * (x.rank - axis)
    fitted = pad_or_crop(x, none, [length - x.shape[axis], *none[1:]])
    return ops.shape_cast(fitted, ops.replaced(x.shape, axis, length))


def _transformed(x: Value, axis: int, length: Size, inverse: bool, onesided: bool) -> Value:
    if not isinstance(parts := x.shape[-1], int):
        raise RefusalError("a signal that may be either real or complex")
    if parts not in (1, 2):
        raise InvalidError(f"the last axis of a signal has 1 or 2 elements, and not {parts}")
    if parts == 2 and onesided and not inverse:
        raise InvalidError("a complex signal has no one-sided transform")
    x = div(x, length) if inverse else x
    if parts == 2 or (onesided and inverse):
        op = Fourier(length, onesided, inverse)
        x = ops.pad(_with_length(x, axis, op.sides[0][0]), [0], [2 - parts])
        return ops.unsqueeze(transform(op, x, axis), *[-1] * onesided)
    x = _with_length(ops.reshape(x, x.shape[:-1]), axis, length)
    half = transform(Fourier(length, True, False), x, axis)
    if onesided:
        return half
    # The rest of a real signal's spectrum is the conjugate of the first half, as is its inverse's.
    bins = ops.iota([length])
    whole = take(half, axis, ops.minimum(bins, sub(length, bins)))
    is_conjugate = along((ops.le if inverse else ops.gt)(bins, length // 2), axis - half.rank)
    return ops.select(ops.and_(is_conjugate, ops.eq(ops.iota([2]), 1)), ops.neg(whole), whole)


@rule("DFT")
def dft(
    x: Value,
    dft_length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    node: Context,
) -> Value:
    (given,) = node.ints(axis) if axis else [1 if node.opset < 20 else -2]
    if (k := axis_in(given, x.rank)) == x.rank - 1:
        raise InvalidError("its axis is the one that holds the real and imaginary parts")
    length = 2 * (x.shape[k] - 1) if inverse and onesided else x.shape[k]
    length = _positive(dft_length, "dft_length", node) if dft_length else length
    return ops.convert(
        _transformed(ops.widen(x), k, length, bool(inverse), bool(onesided)), x.dtype
    )


@rule("STFT")
def stft(
    x: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
    node: Context,
) -> Value:
    """PyTorch's exporter writes a real signal without its last axis, which ONNX Runtime accepts."""
    if x.rank not in (2, 3) or (window and window.rank != 1):
        raise InvalidError("its signal is not of rank 3, or its window is not a vector")
    x, step = ops.unsqueeze(x, *range(x.rank, 3)), _positive(frame_step, "frame_step", node)
    length = window.shape[0] if window else x.shape[1]
    if frame_length and not (window and isinstance(length, int)):
        length = _positive(frame_length, "frame_length", node)
    elif frame_length:
        is_same = ops.eq(ops.convert(frame_length, DType.i64), length)
        node.check(is_same, RuntimeError, "frame_length is not the window's length")
    node.check(ops.le(length, x.shape[1]), RuntimeError, "the signal is shorter than a frame")
    frames = unfold(ops.widen(x), 1, (x.shape[1] - length) // step + 1, length, step)
    if window:
        frames = mul(frames, ops.widen(ops.shape_cast(window, [length])))
    spectra = _transformed(ops.swap_axes(frames, 2, 3), 2, length, False, bool(onesided))
    return ops.convert(spectra, x.dtype)


@rule("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lower_edge_hertz: Value,
    upper_edge_hertz: Value,
    *,
    output_datatype: int = 1,
    node: Context,
) -> Value:
    """Triangles whose corners are evenly spaced in mels, and rounded down to whole bins."""
    (bands,), length = node.shape(num_mel_bins), _positive(dft_length, "dft_length", node)
    rate, *edges = (
        ops.convert(ops.reshape(x, ()), DType.f64)
        for x in (sample_rate, lower_edge_hertz, upper_edge_hertz)
    )

    def bin_of(hertz: Value) -> Value:
        return ops.floor(div(mul(hertz, length + 1), rate))

    for edge in map(bin_of, edges):
        is_heard = ops.and_(ops.ge(edge, 0), ops.le(edge, length // 2))
        node.check(is_heard, RuntimeError, "an edge of the mel bands lies outside the spectrum")
    low, high = (ops.log1p(div(x, _MEL_KNEE)) for x in edges)
    mels = add(
        mul(ops.convert(ops.iota([bands + 2]), DType.f64), div(sub(high, low), bands + 2)), low
    )
    corners = bin_of(mul(ops.expm1(mels), _MEL_KNEE))
    left, peak, right = (ops.slice_axis(corners, 0, k, bands) for k in range(3))
    bins = ops.convert(ops.iota([length // 2 + 1, 1]), DType.f64)
    rising, falling = div(sub(bins, left), sub(peak, left)), div(sub(right, bins), sub(right, peak))
    slopes = ops.maximum(ops.select(ops.lt(bins, peak), rising, falling), 0)
    return ops.convert(ops.select(ops.eq(bins, peak), 1, slopes), dtype_of(output_datatype))
