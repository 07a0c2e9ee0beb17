"""Ops that read a shape, or make a tensor from one."""

from typing import Any

import numpy as np

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, rule
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import Array, DType, Size, Value, sizes


@rule("Constant")
def constant(
    *,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    node: Context,
) -> Value:
    """The importer reads a constant that is a tensor, as it reads an initializer."""
    given = (
        (value_int, np.int64),
        (value_ints, np.int64),
        (value_float, np.float32),
        (value_floats, np.float32),
    )
    (array,) = (np.asarray(x, dtype) for x, dtype in given if x is not None)
    return node.state.constant(array, node.outputs[0])


@rule("Shape", takes_narrow=True)
def shape(x: Value, *, start: int = 0, end: int | None = None, node: Context) -> Value:
    return node.tensor_of(x.shape[start:end])


@rule("Size", takes_narrow=True)
def size(x: Value, *, node: Context) -> Value:
    return node.tensor_of([x.type.count], ())


@rule("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None, node: Context) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return ops.broadcast(ops.constant(fill), node.shape(shape))


@rule("Range")
def arange(
    start: Value, limit: Value, delta: Value, *, stash_type: int = 1, node: Context
) -> Value:
    dtype, (start, limit, delta) = (
        start.dtype,
        (ops.widen(ops.reshape(x, ())) for x in (start, limit, delta)),
    )
    count = _count(start, limit, delta, node)
    steps = ops.mul(ops.convert(ops.iota([count]), start.dtype), delta)
    return ops.convert(ops.add(steps, start), dtype)


def _count(start: Value, limit: Value, delta: Value, node: Context) -> Size:
    node.check(ops.ne(delta, 0), RuntimeError, "the step of a range is zero")
    step = node.state.concrete(delta)
    if step is not None and step == 0:
        raise InvalidError("the step is zero")
    if step is not None and not delta.dtype.is_float:
        (first,), (last,) = node.sizes(start), node.sizes(limit)
        return sizes.maximum(
            sizes.ceil_divide((last - first) * int(np.sign(step)), abs(int(step))), 0
        )
    if not delta.dtype.is_float:
        start, limit, delta = (ops.convert(x, DType.i64) for x in (start, limit, delta))
        rounding = ops.sub(delta, ops.select(ops.lt(delta, 0), -1, 1))
        count = ops.div(ops.add(ops.sub(limit, start), rounding), delta)
    else:
        count = ops.convert(ops.pointwise("ceil", ops.div(ops.sub(limit, start), delta)), DType.i64)
    known = node.state.known(count := ops.maximum(count, 0))
    return known[0] if known else node.define(count)
