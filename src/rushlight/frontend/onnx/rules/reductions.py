"""Reductions, scans and the softmaxes."""

from collections.abc import Callable, Sequence

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, axis_in, rule
from rushlight.frontend.onnx.rules.movement import flatten
from rushlight.ir import DType, Value, apply
from rushlight.ir.composites import ArgReduce, Softmax
from rushlight.ir.pointwise import Convert, Map
from rushlight.ir.primitives import Broadcast, Combiner, Reduce, Reshape, identity

_Reducer = Callable[[Value, Sequence[int]], Value]


def _by(combiner: Combiner) -> _Reducer:
    def reduce(x: Value, axes: Sequence[int]) -> Value:
        on_flags: Combiner = "or" if combiner == "max" else "and"
        return ops.reduce(x, on_flags if x.dtype is DType.bool else combiner, axes)

    return reduce


_sum = _by("add")


def _as_float(x: Value) -> Value:
    return x if x.dtype.is_float else ops.convert(x, DType.f64)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    peak = ops.reduce(x := _as_float(x), "max", axes)
    peak = ops.select(ops.lt(ops.absolute(peak), float("inf")), peak, 0)
    return ops.add(ops.log(_sum(ops.exp(ops.sub(x, ops.unsqueeze(peak, *axes))), axes)), peak)


def _reduction(reducer: _Reducer) -> Callable[..., Value]:
    def reduce(
        x: Value,
        axes: Value | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
        node: Context,
    ) -> Value:
        chosen = sorted({axis_in(k, x.rank) for k in node.ints(axes)}) if axes else []
        chosen = chosen if chosen or noop_with_empty_axes else [*range(x.rank)]
        result = ops.convert(reducer(ops.widen(x), chosen), x.dtype)
        return ops.unsqueeze(result, *chosen) if keepdims else result

    return reduce


_REDUCERS: dict[str, _Reducer] = {
    "Sum": _sum,
    "Prod": _by("mul"),
    "Max": _by("max"),
    "Min": _by("min"),
    "Mean": ops.mean,
    "L1": lambda x, axes: _sum(ops.absolute(x), axes),
    "L2": lambda x, axes: ops.sqrt(_sum(ops.mul(_as_float(x), _as_float(x)), axes)),
    "SumSquare": lambda x, axes: _sum(ops.mul(x, x), axes),
    "LogSum": lambda x, axes: ops.log(_sum(_as_float(x), axes)),
    "LogSumExp": _log_sum_exp,
}
for _name, _reducer in _REDUCERS.items():
    rule(f"Reduce{_name}")(_reduction(_reducer))


def _position_of(greatest: bool) -> Callable[..., Value]:
    def position(
        x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        axis = axis_in(axis, x.rank)
        found = apply(ArgReduce(axis, greatest), ops.reverse(x, [axis] * select_last_index))
        found = ops.sub(x.shape[axis] - 1, found) if select_last_index else found
        return ops.unsqueeze(found, axis) if keepdims else found

    return position


rule("ArgMax")(_position_of(greatest=True))
rule("ArgMin")(_position_of(greatest=False))


def _cumulative(combiner: Combiner) -> Callable[..., Value]:
    def scan(
        x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0, node: Context
    ) -> Value:
        k = axis_in(node.ints(axis)[0], x.rank)
        result = ops.scan(ops.reverse(ops.widen(x), [k] * reverse), combiner, k)
        if exclusive:
            before, none = ops.replaced([0] * x.rank, k, 1), [0] * x.rank
            padded = ops.pad(result, before, none, identity(combiner, result.dtype))
            result = ops.slice_axis(padded, k, 0, x.shape[k])
        return ops.convert(ops.reverse(result, [k] * reverse), x.dtype)

    return scan


rule("CumSum")(_cumulative("add"))
rule("CumProd")(_cumulative("mul"))


def _log_of_exponentials(shifted: Value, axes: Sequence[int]) -> Value:
    """`log(sum(exp(shifted)))` where the greatest is 0. ONNX asks that a result near 0 keep its
    digits, so the 1 that the greatest gives is left out of the sum."""
    is_peak = ops.eq(shifted, 0)
    ties = ops.sub(_sum(ops.convert(is_peak, shifted.dtype), axes), 1)
    return ops.log1p(ops.add(_sum(ops.select(is_peak, 0, ops.exp(shifted)), axes), ties))


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = ops.sub(x, ops.reduce(x, "max", [axis], keep=True))
    return ops.sub(shifted, ops.unsqueeze(_log_of_exponentials(shifted, [axis]), axis))


def _reduction_behind(x: Value, combiner: Combiner) -> tuple[Value, tuple[int, ...]] | None:
    """The operand and the axes, if `x` is what the rule of a reduction with `keepdims` builds."""
    inner = x.operands[0] if isinstance(x.op, Reshape) else x
    inner = inner.operands[0] if inner.op == Convert(x.dtype) else inner
    if not (isinstance(op := inner.op, Reduce) and op.combiner == combiner):
        return None
    (wide,), is_kept = inner.operands, x.shape == ops.unsqueeze(inner, *op.axes).shape
    operand = wide.operands[0] if isinstance(wide.op, Convert) and wide.dtype != x.dtype else wide
    return (operand, op.axes) if is_kept and operand.dtype is x.dtype else None


@rule("Log")
def log(x: Value) -> Value:
    """A log-softmax that is written out is recognised here."""
    powers, axes = _reduction_behind(x, "add") or (x, ())
    if axes and powers.op == Map("exp") and (shifted := powers.operands[0]).op == Map("sub"):
        scores, peak = shifted.operands
        if isinstance(peak.op, Broadcast) and _reduction_behind(peak.operands[0], "max") == (
            scores,
            axes,
        ):
            result = _log_of_exponentials(ops.widen(shifted), axes)
            return ops.reshape(ops.convert(result, x.dtype), x.shape)
    return ops.log(x)


def _hardmax(x: Value, axis: int) -> Value:
    return ops.eq(ops.iota(x.shape, axis), ops.unsqueeze(apply(ArgReduce(axis, True), x), axis))


def _along_an_axis(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def normalise(x: Value, *, axis: int | None = None, node: Context) -> Value:
        """Before opset 13, all the axes from `axis` on count as one."""
        is_old = node.opset < 13
        axis = axis_in((1 if is_old else -1) if axis is None else axis, x.rank)
        rows, axis = (flatten(x, axis=axis), 1) if is_old and axis < x.rank - 1 else (x, axis)
        return ops.reshape(ops.convert(function(ops.widen(rows), axis), x.dtype), x.shape)

    return normalise


rule("Softmax")(_along_an_axis(lambda x, axis: apply(Softmax(axis), x)))
rule("LogSoftmax")(_along_an_axis(_log_softmax))
rule("Hardmax")(_along_an_axis(_hardmax))
