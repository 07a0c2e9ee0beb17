"""Recurrences, in which each step needs the one before, and the recurrent layers."""

import functools
from collections.abc import Callable, Sequence

from rushlight import ops
from rushlight.ir import DType, Size, Value, make_node
from rushlight.ir.control import While, region
from rushlight.ops import add, mul, sub
from rushlight.ops.activations import sigmoid

LONGEST_UNROLLED = 32


def recur(
    step: Callable[..., Sequence[Value]],
    state: Sequence[Value],
    series: Sequence[Value],
    fixed: Sequence[Value] = (),
) -> list[Value]:
    """`state = step(*state, *rows, *fixed)`, for the rows of `series` in order. `step` reads
    nothing but its arguments. Returns the history of each part of the state, from its start."""
    count, parts = series[0].shape[0], len(state)
    if isinstance(count, int) and count <= LONGEST_UNROLLED:
        states = [state]
        for k in range(count):
            states.append(step(*states[-1], *(_row(x, k) for x in series), *fixed))
        return [ops.concat([ops.unsqueeze(s[k], 0) for s in states], 0) for k in range(parts)]

    def body(time: Value, *rest: Value) -> list[Value]:
        rows = (ops.gather(x, [0], [time]) for x in rest[: parts + len(series)])
        new, time = step(*rows, *rest[parts + len(series) :]), add(time, 1)
        histories = (ops.scatter(x, [0], [time], row) for x, row in zip(rest, new, strict=False))
        return [time, *histories]

    histories = [ops.broadcast(x, (count + 1, *x.shape)) for x in state]
    operands = [ops.as_value(0, DType.i64), *histories, *series, *fixed]
    more = region(lambda time, *_: [ops.lt(time, count)], operands)
    return list(make_node(While(more, region(body, operands)), *operands).results[1:])


def _row(x: Value, position: Size) -> Value:
    return ops.reshape(ops.slice_axis(x, 0, position, 1), x.shape[1:])


def _earlier(history: Value) -> Value:
    return ops.slice_axis(history, 0, 0, history.shape[0] - 1)


def _later(history: Value) -> Value:
    return ops.slice_axis(history, 0, 1, history.shape[0] - 1)


def last(history: Value) -> Value:
    return _row(history, history.shape[0] - 1)


def _matrix(x: Value) -> Value:
    return ops.reshape(x, (x.shape[0] * x.shape[1], x.shape[2]))


def linear(x: Value, weight: Value) -> Value:
    weight = ops.shape_cast(weight, (weight.shape[0], x.shape[-1]))
    product = ops.matmul(_matrix(x) if x.rank == 3 else x, ops.swap_axes(weight, 0, 1))
    return ops.reshape(product, (*x.shape[:-1], weight.shape[0]))


def split_gates(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [ops.slice_axis(x, -1, k * width, width) for k in range(count)]


def lstm_gates(sums: Value) -> list[Value]:
    """An LSTM's input, forget, cell and output gates, after their activations."""
    parts = split_gates(sums, 4)
    input_gate, forget_gate, output_gate = (sigmoid(parts[k]) for k in (0, 1, 3))
    return [input_gate, forget_gate, ops.tanh(parts[2]), output_gate]


def lstm_cell(gates: Sequence[Value], cell: Value) -> list[Value]:
    """The next hidden and cell state."""
    input_gate, forget_gate, cell_gate, output_gate = gates
    cell = add(mul(forget_gate, cell), mul(input_gate, cell_gate))
    return [mul(output_gate, ops.tanh(cell)), cell]


def lstm_cell_backward(
    of_hidden: Value, of_cell: Value, gates: Sequence[Value], before: Value, after: Value
) -> list[Value]:
    """The gradients of the gates' sums and of the cell state `before` the step."""
    (input_gate, forget_gate, cell_gate, output_gate), squashed = gates, ops.tanh(after)
    of_cell = add(of_cell, mul(mul(of_hidden, output_gate), sub(1, mul(squashed, squashed))))
    parts = [
        mul(mul(of_cell, cell_gate), mul(input_gate, sub(1, input_gate))),
        mul(mul(of_cell, before), mul(forget_gate, sub(1, forget_gate))),
        mul(mul(of_cell, input_gate), sub(1, mul(cell_gate, cell_gate))),
        mul(mul(of_hidden, squashed), mul(output_gate, sub(1, output_gate))),
    ]
    return [ops.concat(parts, 1), mul(of_cell, forget_gate)]


def gru_cell(hidden: Value, given: Value, own: Value) -> tuple[Value, list[Value]]:
    """The next hidden state, and what `gru_cell_backward` needs. `given` and `own` are the input
    and the hidden state, projected onto the reset, update and new gates."""
    of_input, of_hidden = split_gates(given, 3), split_gates(own, 3)
    reset, update = (sigmoid(add(of_input[k], of_hidden[k])) for k in (0, 1))
    new = ops.tanh(add(of_input[2], mul(reset, of_hidden[2])))
    return add(new, mul(update, sub(hidden, new))), [reset, update, new, hidden, of_hidden[2]]


def gru_cell_backward(grad: Value, saved: Sequence[Value]) -> list[Value]:
    """The gradients of `given`, `own` and `hidden`."""
    reset, update, new, hidden, own_new = saved
    of_new = mul(mul(grad, sub(1, update)), sub(1, mul(new, new)))
    of_reset = mul(mul(of_new, own_new), mul(reset, sub(1, reset)))
    of_update = mul(mul(grad, sub(hidden, new)), mul(update, sub(1, update)))
    of_sums = (ops.concat([of_reset, of_update, x], 1) for x in (of_new, mul(of_new, reset)))
    return [*of_sums, mul(grad, update)]


def _lstm_operands(
    tensors: Sequence[Value], backwards: bool, has_biases: bool
) -> tuple[Value, ...]:
    """The input in step order, its projection onto the gates, both weights, and the state."""
    x, of_input, of_hidden, *biases, hidden, cell = map(ops.widen, tensors)
    width = of_hidden.shape[1]
    x = ops.reverse(x, [0] * backwards)
    of_input = ops.shape_cast(of_input, (4 * width, x.shape[2]))
    projected = add(linear(x, of_input), add(*biases) if has_biases else 0)
    state = (ops.reshape(part, (x.shape[1], width)) for part in (hidden, cell))
    return x, projected, of_input, ops.shape_cast(of_hidden, (4 * width, width)), *state


def lstm_step(
    hidden: Value, cell: Value, projected: Value, weight: Value, *shrink: Value
) -> list[Value]:
    """`shrink` is the weight, if there is one, that projects the new hidden state."""
    hidden, cell = lstm_cell(lstm_gates(add(projected, linear(hidden, weight))), cell)
    return [functools.reduce(linear, shrink, hidden), cell]


def gru_step(hidden: Value, projected: Value, weight: Value, *bias: Value) -> list[Value]:
    sums = functools.reduce(add, bias, linear(hidden, weight))
    shape = hidden.shape[0], 3 * hidden.shape[1]
    return [gru_cell(hidden, ops.shape_cast(projected, shape), ops.shape_cast(sums, shape))[0]]


def layer(
    step: Callable[..., Sequence[Value]],
    x: Value,
    state: Sequence[Value],
    projection: Sequence[Value],
    fixed: Sequence[Value],
    backwards: bool,
    lengths: Value | None = None,
) -> list[Value]:
    """The outputs for a `[time, batch, features]` input, and then each part of the last state.

    `projection` is a weight and any biases, which are applied to all the steps' inputs at once.
    Beyond its own length, a sequence keeps its state, and its outputs are zero.
    """
    weight, *biases = projection
    projected = functools.reduce(add, biases, linear(ops.reverse(x, [0] * backwards), weight))
    if lengths is None:
        histories = recur(step, state, [projected], fixed)
        return [ops.reverse(_later(histories[0]), [0] * backwards), *map(last, histories)]

    def masked(*given: Value) -> list[Value]:
        old, (is_live, *rest) = given[: len(state)], given[len(state) :]
        return [ops.select(is_live, *pair) for pair in zip(step(*old, *rest), old, strict=True)]

    live = ops.lt(ops.iota((*x.shape[:2], 1)), ops.unsqueeze(lengths, 1))
    histories = recur(masked, state, [ops.reverse(live, [0] * backwards), projected], fixed)
    outputs = ops.reverse(_later(histories[0]), [0] * backwards)
    return [ops.select(live, outputs, 0), *map(last, histories)]


def elman_step(
    activation: Callable[[Value], Value], hidden: Value, projected: Value, weight: Value
) -> list[Value]:
    return [activation(add(projected, linear(hidden, weight)))]


def lstm(operands: Sequence[Value], backwards: bool, has_biases: bool) -> list[Value]:
    """The outputs and the last hidden and cell state. `operands` are the `[time, batch, features]`
    input, the input and hidden weights, their two biases, and the first hidden and cell state."""
    _, projected, _, weight, *state = _lstm_operands(operands, backwards, has_biases)
    hiddens, cells = recur(lstm_step, state, [projected], [weight])
    return [ops.reverse(_later(hiddens), [0] * backwards), last(hiddens), last(cells)]


def _lstm_step_back(of_hidden: Value, of_cell: Value, _of_sums: Value, *rest: Value) -> list[Value]:
    grad, sums, before, after, weight = rest
    gates = lstm_gates(sums)
    of_sums, of_cell = lstm_cell_backward(add(of_hidden, grad), of_cell, gates, before, after)
    return [ops.matmul(of_sums, weight), of_cell, of_sums]


def lstm_backward(
    operands: Sequence[Value], grads: Sequence[Value | None], backwards: bool, has_biases: bool
) -> list[Value]:
    """The gradients of `lstm`'s operands from those of its results. The states are recomputed."""
    x, projected, of_input, weight, *state = _lstm_operands(operands, backwards, has_biases)
    hiddens, cells = recur(lstm_step, state, [projected], [weight])
    hiddens, sums = _earlier(hiddens), add(projected, linear(_earlier(hiddens), weight))
    grad, *ends = (
        ops.reshape(ops.widen(given), like.shape) if given else ops.full(like.shape, 0, x.dtype)
        for given, like in zip(grads, [hiddens, *state], strict=True)
    )
    series = ops.reverse(grad, [0] * backwards), sums, _earlier(cells), _later(cells)
    start = [*ends, ops.full(sums.shape[1:], 0, x.dtype)]
    *of_state, of_sums = recur(
        _lstm_step_back, start, [ops.reverse(part, [0]) for part in series], [weight]
    )
    of_sums = _matrix(ops.reverse(_later(of_sums), [0]))
    of_x = ops.reverse(ops.reshape(ops.matmul(of_sums, of_input), x.shape), [0] * backwards)
    of_weights = [ops.matmul(ops.swap_axes(of_sums, 0, 1), _matrix(read)) for read in (x, hiddens)]
    of_bias = ops.reduce(of_sums, "add", [0])
    return [of_x, *of_weights, of_bias, of_bias, *map(last, of_state)]
