"""Products of matrices."""

from rushlight import ops
from rushlight.frontend.onnx.registry import rule
from rushlight.ir import DType, Value, sizes
from rushlight.ir.composites import Softmax
from rushlight.ir.pointwise import Map, Select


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


def _guarded_softmax(x: Value) -> Value | None:
    """`p`, if `x` is `Where(IsNaN(p), 0, p)` of a softmax, as PyTorch exports its attention."""
    if not isinstance(x.op, Select):
        return None
    is_nan, zero, weights = x.operands
    is_guard = is_nan.op == Map("ne") and is_nan.operands == (weights, weights)
    return (
        weights
        if is_guard and ops.uniform(zero) == 0 and weights.op == Softmax(x.rank - 1)
        else None
    )


@rule("MatMul")
def matmul(a: Value, b: Value) -> Value:
    weights = _guarded_softmax(a) if min(a.rank, b.rank) > 2 else None
    if weights and sizes.hint(a.shape[-2]) > 1:
        # A softmax's row is all NaN or has none, so the guard may follow the product, which is then
        # recognised as attention. Zero weights give NaN where a column of `b` is not finite.
        result = product(weights, b)
        of_zeros = ops.reduce(ops.mul(b, 0), "add", [-2], keep=True)
        return ops.select(ops.ne(result, result), of_zeros, result)
    return ops.convert(product(a, b), a.dtype)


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
