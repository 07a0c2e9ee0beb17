"""Products of matrices."""

from rushlight import ops
from rushlight.frontend.onnx.registry import rule
from rushlight.ir import DType, Value, sizes
from rushlight.ir.composites import Softmax
from rushlight.ir.pointwise import Convert, Map, Select
from rushlight.ir.primitives import Broadcast


def product(a: Value, b: Value) -> Value:
    """NumPy's `matmul`, in the compute dtype. Against one matrix, a batch is one tall GEMM."""
    if a.rank == 1:
        result = product(ops.unsqueeze(a, 0), b)
        return ops.reshape(result, ops.replaced(result.shape, -min(b.rank, 2)))
    if b.rank == 1:
        return ops.reshape(product(a, ops.unsqueeze(b, 1)), a.shape[:-1])
    a = ops.shape_cast(a, (*a.shape[:-1], b.shape[-2])) if isinstance(b.shape[-2], int) else a
    if b.rank == 2:
        rows = ops.reshape(a, (sizes.product(a.shape[:-1]), a.shape[-1]))
        return ops.reshape(
            ops.matmul(rows, ops.shape_cast(b, (a.shape[-1], b.shape[1]))),
            (*a.shape[:-1], b.shape[1]),
        )
    batch = ops.common_shape(ops.iota((*x.shape[:-2], 1)) for x in (a, b))[:-1]
    b = ops.shape_cast(b, ops.replaced(b.shape, -2, a.shape[-1]))
    return ops.matmul(ops.broadcast(a, (*batch, *a.shape[-2:])), b)


def _softmax_behind(x: Value) -> Value | None:
    """The softmax along the last axis that `x` is, before any rounding to a half type."""
    wide = x.operands[0] if isinstance(x.op, Convert) else x
    return wide if wide.op == Softmax(x.rank - 1) and wide.dtype is x.dtype.compute else None


def _attention(a: Value, b: Value) -> Value | None:
    """`a @ b` in the form that is recognised as attention, if `a` is a softmax. Exporters may have
    zeroed some of its rows, by a mask or where they are NaN; that then follows the product."""
    is_zeroed = isinstance(a.op, Select) and ops.uniform(a.operands[1]) == 0
    rounded = a.operands[2] if is_zeroed else a
    if (weights := _softmax_behind(rounded)) is None:
        return None
    result = product(weights, b := ops.widen(b))
    if not is_zeroed:
        return result
    where = a.operands[0]
    if where.op == Map("ne") and where.operands == (rounded, rounded):
        rows = ops.ne(result, result)  # A softmax's row is all NaN, or has none.
    elif isinstance(where.op, Broadcast) and where.operands[0].shape[-1:] == (1,):
        rows = where.operands[0]
    else:
        return None
    # Zero weights give NaN where a column of `b` is not finite.
    return ops.select(rows, ops.reduce(ops.mul(b, 0), "add", [-2], keep=True), result)


@rule("MatMul")
def matmul(a: Value, b: Value) -> Value:
    is_attention = min(a.rank, b.rank) > 2 and a.dtype is b.dtype and sizes.hint(a.shape[-2]) > 1
    return ops.convert((_attention(a, b) if is_attention else None) or product(a, b), a.dtype)


def _scaled(x: Value, factor: float) -> Value:
    return (
        x if factor == 1 else ops.mul(x if x.dtype.is_float else ops.convert(x, DType.f64), factor)
    )


@rule("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Value:
    left, right = (
        ops.swap_axes(x, -1, -2) if flag else x for x, flag in ((a, trans_a), (b, trans_b))
    )
    result = _scaled(product(left, right), alpha)
    if c is not None and beta != 0:
        bias = _scaled(ops.widen(c), beta)
        dtype = bias.dtype if bias.dtype.is_float else result.dtype
        result = ops.add(
            ops.convert(result, dtype), ops.broadcast(ops.convert(bias, dtype), result.shape)
        )
    return ops.convert(result, a.dtype)
