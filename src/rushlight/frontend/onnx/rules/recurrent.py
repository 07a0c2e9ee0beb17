"""LSTM, GRU and RNN. Each direction is one GEMM for all the inputs, and then a recurrence."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from rushlight import ops
from rushlight.frontend.onnx.registry import MICROSOFT, Context, rule
from rushlight.frontend.onnx.rules.indexing import checked_lengths
from rushlight.frontend.onnx.rules.pointwise import softplus
from rushlight.frontend.onnx.rules.quantisation import centred
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import Size, Value, sizes
from rushlight.ops import add, mul, recurrent, sub
from rushlight.ops.activations import sigmoid
from rushlight.ops.recurrent import linear, split_gates

_Activation: TypeAlias = Callable[[Value], Value]
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (lambda x: ops.maximum(x, 0), ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (sigmoid, ()),
    "affine": (lambda x, a, b: add(mul(x, a), b), (1, 0)),
    "leakyrelu": (lambda x, a: ops.select(ops.lt(x, 0), mul(x, a), x), (0.01,)),
    "thresholdedrelu": (lambda x, a: ops.select(ops.ge(x, a), x, 0), (1,)),
    "scaledtanh": (lambda x, a, b: mul(ops.tanh(mul(x, b)), a), (1, 1)),
    "hardsigmoid": (lambda x, a, b: ops.minimum(ops.maximum(add(mul(x, a), b), 0), 1), (0.2, 0.5)),
    "elu": (lambda x, a: ops.select(ops.lt(x, 0), mul(ops.expm1(x), a), x), (1,)),
    "softsign": (lambda x: ops.div(x, add(ops.absolute(x), 1)), ()),
    "softplus": (softplus, ()),
}
"""Each activation, with the defaults of the alpha and the beta that it takes."""


def _activation(name: str, *supplies: Iterator[float]) -> _Activation:
    if name.lower() not in _ACTIVATIONS:
        raise InvalidError(f"there is no activation {name!r}")
    function, defaults = _ACTIVATIONS[name.lower()]
    settings = [*map(next, supplies, defaults)]
    return lambda x: function(x, *settings)


def _clipped(activation: _Activation, clip: float | None) -> _Activation:
    if clip is None:
        return activation
    return lambda x: activation(ops.minimum(ops.maximum(x, -clip), clip))


def _lstm_step(
    activations: Sequence[_Activation],
    is_coupled: int,
    hidden: Value,
    cell: Value,
    projected: Value,
    weight: Value,
    *peepholes: Value,
) -> list[Value]:
    gate, candidate, squash = activations
    sums = split_gates(add(projected, linear(hidden, weight)), 4)

    def opened(k: int, seen: Value) -> Value:
        peeps = (mul(split_gates(x, 3)[k], seen) for x in peepholes)
        return gate(functools.reduce(add, peeps, sums[k]))

    input_gate = opened(0, cell)
    forget_gate = sub(1, input_gate) if is_coupled else opened(2, cell)
    cell = add(mul(forget_gate, cell), mul(input_gate, candidate(sums[3])))
    return [mul(opened(1, cell), squash(cell)), cell]


def _gru_step(
    activations: Sequence[_Activation],
    resets_late: int,
    hidden: Value,
    projected: Value,
    weight: Value,
    *bias: Value,
) -> list[Value]:
    (gate, candidate), given, width = activations, split_gates(projected, 3), hidden.shape[1]

    def own(x: Value, first: int, count: int) -> list[Value]:
        rows, *rest = (ops.slice_axis(y, 0, first * width, count * width) for y in (weight, *bias))
        return split_gates(functools.reduce(add, rest, linear(x, rows)), count)

    sums = own(hidden, 0, 3 if resets_late else 2)
    update, reset = (gate(add(given[k], sums[k])) for k in (0, 1))
    remembered = mul(reset, sums[2]) if resets_late else own(mul(reset, hidden), 2, 1)[0]
    new = candidate(add(given[2], remembered))
    return [add(new, mul(update, sub(hidden, new)))]


def _rnn_step(activations: Sequence[_Activation], _variant: int, *operands: Value) -> list[Value]:
    return recurrent.elman_step(activations[0], *operands)


_KINDS: dict[Callable[..., list[Value]], tuple[int, list[str]]] = {
    _lstm_step: (4, ["Sigmoid", "Tanh", "Tanh"]),
    _gru_step: (3, ["Sigmoid", "Tanh"]),
    _rnn_step: (1, ["Tanh"]),
}
"""The number of gates of each kind of layer, and its default activations."""


def _layer(
    step: Callable[..., list[Value]],
    x: Value,
    of_input: Value,
    of_hidden: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    node: Context,
) -> list[Value]:
    """As in ONNX Runtime, `clip` spares an LSTM's cell, and an empty sequence ends in zeros."""
    if direction not in _BACKWARDS or layout not in (0, 1):
        raise InvalidError(f"the direction is {direction!r}, and the layout {layout}")
    (gates, defaults), count = _KINDS[step], len(_BACKWARDS[direction])
    supplies = iter(activation_alpha), iter(activation_beta)
    functions: Any = [_activation(name, *supplies) for name in activations or defaults * count]
    if len(functions) < len(defaults) * count:
        raise InvalidError("it has too few activations")
    dtype, width = x.dtype, hidden_size or of_hidden.shape[2]
    x = ops.shape_cast(ops.widen(x), (*x.shape[:2], of_input.shape[2]))
    steps, batch, features = (x := ops.swap_axes(x, 0, layout)).shape
    if lengths is not None and node.state.known(lengths) != [steps] * sizes.hint(batch):
        lengths = checked_lengths(lengths, batch, steps, node)
    else:
        lengths = None

    def part(whole: Value, k: int, *shape: Size) -> Value:
        whole = ops.shape_cast(ops.widen(whole), (count, *shape))
        return ops.reshape(ops.slice_axis(whole, 0, k, 1), shape)

    def one_way(k: int, backwards: bool) -> list[Value]:
        own = functions[k * len(defaults) : (k + 1) * len(defaults)]
        own[:2] = (_clipped(function, clip) for function in own[:2])
        state = [
            part(ops.swap_axes(start, 0, layout), k, batch, width)
            if start
            else ops.full((batch, width), 0, x.dtype)
            for start in (initial_h, initial_c)[: 1 + (step is _lstm_step)]
        ]
        both = split_gates(part(biases, k, 2 * gates * width), 2) if biases else []
        # Within a GRU's reset gate, the second bias cannot be added beforehand.
        early, late = (both[:1], both[1:]) if linear_before_reset else (both, [])
        late += [part(peepholes, k, 3 * width)] if peepholes else []
        outputs, *ends = recurrent.layer(
            functools.partial(step, own, input_forget or linear_before_reset),
            x,
            state,
            [part(of_input, k, gates * width, features), *early],
            [part(of_hidden, k, gates * width, width), *late],
            backwards,
            lengths,
        )
        if lengths is not None:
            ends = [ops.select(ops.unsqueeze(ops.gt(lengths, 0), 1), end, 0) for end in ends]
        return [outputs, *ends]

    ways = zip(*(one_way(*way) for way in enumerate(_BACKWARDS[direction])), strict=True)
    results = (ops.concat([ops.unsqueeze(y, -3) for y in each], -3) for each in ways)
    return [ops.convert(ops.move_axes(y, [-2], 0) if layout else y, dtype) for y in results]


def _dequantised(weight: Value, scale: Value, zero: Value) -> Value:
    """`[directions, inputs, gates]` levels, as LSTM's `[directions, gates, inputs]`."""
    scale, zero = (ops.unsqueeze(x, *range(x.rank, 3)) for x in (scale, zero))
    return mul(centred(ops.swap_axes(weight, 1, 2), zero, scale.dtype), scale)


@rule("DynamicQuantizeLSTM", domain=MICROSOFT)
def quantised_lstm(
    x: Value,
    of_input: Value,
    of_hidden: Value,
    *rest: Any,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    node: Context,
) -> list[Value]:
    """Only the weights are quantised here. ONNX Runtime rounds the input and each state too."""
    *optional, input_scale, input_zero, hidden_scale, hidden_zero = rest
    return _layer(
        _lstm_step,
        x,
        _dequantised(of_input, input_scale, input_zero),
        _dequantised(of_hidden, hidden_scale, hidden_zero),
        *optional,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
        node=node,
    )


rule("LSTM")(functools.partial(_layer, _lstm_step))
rule("GRU")(functools.partial(_layer, _gru_step))
rule("RNN")(functools.partial(_layer, _rnn_step))
