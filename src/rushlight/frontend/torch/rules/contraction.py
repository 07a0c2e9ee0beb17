"""Matmul, attention and grouped GEMM."""

from typing import Any

from rushlight import ops
from rushlight.frontend.torch.rules.registry import as_result, aten, rule
from rushlight.frontend.torch.trace import attention as fused
from rushlight.frontend.torch.trace import flex
from rushlight.ir import DType, Size, TensorType, Value, make_node, sizes
from rushlight.ir.composites import Attention, AttentionBackward
from rushlight.ir.sparse_attention import SparseAttention, SparseAttentionBackward
from rushlight.ops import Operand
from rushlight.ops.attention import attention_operands, grouped_scores
from rushlight.ops.random import Draws
from rushlight.ops.windows import take


@rule(aten.mm.default, aten.bmm.default)
def mm(left: Value, right: Value) -> Value:
    return ops.convert(ops.matmul(left, right), left.dtype)


@rule(aten.addmm.default, aten.baddbmm.default)
def addmm(bias: Value, left: Value, right: Value, beta: Operand, alpha: Operand) -> Value:
    result = ops.matmul(left, right)
    result = ops.mul(result, ops.as_value(alpha, result.dtype))
    if beta != 0:  # A bias scaled by zero is ignored, NaNs and all.
        factor = ops.as_value(beta, result.dtype)
        scaled = ops.mul(ops.widen(bias), factor)
        known = isinstance(beta, int | float)
        result = ops.add(result, scaled if known else ops.select(ops.eq(factor, 0), 0, scaled))
    return ops.convert(result, left.dtype)


@rule(aten.addbmm.default)
def addbmm(bias: Value, left: Value, right: Value, beta: Operand, alpha: Operand) -> Value:
    batch, rows, depth = left.shape
    left = ops.reshape(ops.swap_axes(left, 0, 1), (rows, batch * depth))
    return addmm(bias, left, ops.reshape(right, (batch * depth, right.shape[2])), beta, alpha)


@rule(aten.mv.default)
def mv(matrix: Value, vector: Value, *, out: TensorType) -> Any:
    if not matrix.dtype.is_float:
        return NotImplemented
    return as_result(ops.matmul(matrix, ops.unsqueeze(vector, 1)), out)


@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(query: Value, key: Value, value: Value, *settings: Any) -> tuple[Value, Value]:
    _dropout, causal, mask, scale = settings
    operands = attention_operands(query, key, value, mask, scale)
    result, log_sums = make_node(Attention(causal), *operands).results
    return ops.convert(result, query.dtype), log_sums


@rule(aten.scaled_dot_product_attention.default)
def attention(query: Value, key: Value, value: Value, *settings: Any, out: TensorType) -> Any:
    mask, dropout, causal, scale, _grouped = settings
    if dropout != 0 or out.rank > 4 or 0 in key.shape:
        return NotImplemented
    query = ops.broadcast(query, (*out.shape[:-1], query.shape[-1]))
    query, key, value = (ops.unsqueeze(x, *range(4 - x.rank)) for x in (query, key, value))
    if key.shape[1] != value.shape[1]:
        return NotImplemented
    result, _ = make_node(
        Attention(causal), *attention_operands(query, key, value, mask, scale)
    ).results
    return as_result(result, out)


def _backward(causal: bool, grad: Value, result: Value, log_sums: Value, *operands: Value) -> Any:
    rows, width = operands[0].shape[:3], operands[2].shape[3]
    grad, result = (ops.shape_cast(x, (*rows, width)) for x in (grad, result))
    given = grad, result, ops.shape_cast(log_sums, rows), *operands
    return make_node(AttentionBackward(causal), *given).results


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def flash_attention_backward(
    grad: Value, query: Value, key: Value, value: Value, *rest: Any
) -> Any:
    result, log_sums, _dropout, causal, mask, scale = rest
    return _backward(
        causal, grad, result, log_sums, *attention_operands(query, key, value, mask, scale)
    )


def _with_dropout(query: Value, key: Value, value: Value, *settings: Any) -> list[Value]:
    mask, seed, dropout, _causal, scale = settings
    operands = attention_operands(query, key, value, mask, scale)
    if seed is None:
        return operands
    shape, dtype = (*query.shape[:3], key.shape[2]), query.dtype.compute
    kept = ops.lt(Draws(lambda: (seed, 0), shape).uniform(DType.f32), 1 - dropout)
    factors = ops.select(kept, ops.as_value(1 / (1 - dropout), dtype), 0)
    return [*operands, *[ops.full(shape, 0, dtype)] * (mask is None), factors]


@rule(fused.FORWARD)
def fused_attention(*args: Any) -> tuple[Value, Value]:
    result, log_sums = make_node(Attention(args[6]), *_with_dropout(*args)).results
    return ops.convert(result, args[0].dtype), log_sums


@rule(fused.BACKWARD)
def fused_attention_backward(grad: Value, result: Value, log_sums: Value, *args: Any) -> Any:
    return _backward(args[6], grad, result, log_sums, *_with_dropout(*args))


rule(flex.SCORES)(grouped_scores)


def _visible(scores: Value, visible: Value, rows: int, columns: int) -> Value:
    blocks = map(sizes.ceil_divide, scores.shape[2:], (rows, columns))
    return ops.broadcast(visible, (*scores.shape[:2], *blocks))


@rule(flex.FORWARD)
def sparse_attention(scores: Value, value: Value, *blocks: Any) -> Any:
    value = ops.shape_cast(
        value, (scores.shape[0], value.shape[1], scores.shape[3], value.shape[3])
    )
    return make_node(SparseAttention(*blocks[1:]), scores, value, _visible(scores, *blocks)).results


@rule(flex.BACKWARD)
def sparse_attention_backward(*args: Any) -> Any:
    op, visible = SparseAttentionBackward(*args[-2:]), _visible(args[0], *args[-3:])
    return make_node(op, *args[:-3], visible).results


# Grouped GEMM, as in a mixture of experts: each run of rows has a matrix of its own. The runs'
# lengths depend on data, so each is cut into blocks of equal height, whose number has a bound that
# does not. The work is then one batched GEMM.


_HEIGHTS = (128, 96, 64, 48, 32, 16)
"""Taller blocks read each matrix less often, and hold more padding."""


class _Blocks:
    """The blocks of `count` rows whose runs end at `ends`. Rows after the last run have none."""

    def __init__(self, count: Size, ends: Value) -> None:
        (groups,), self._count = ends.shape, count
        third_of_a_run = sizes.hint(count) // max(3 * sizes.hint(groups), 1)
        self._height = height = next(x for x in _HEIGHTS if x <= max(third_of_a_run, _HEIGHTS[-1]))
        most = sizes.minimum(count, (count + groups * (height - 1)) // height)
        self._ends = ends = ops.convert(ends, DType.i64)
        self._starts = ops.slice_axis(ops.pad(ends, [1], [0]), 0, 0, groups)
        counts = ops.div(ops.add(ops.sub(ends, self._starts), height - 1), height)
        so_far = ops.scan(counts, "add", 0)
        self._firsts = ops.sub(so_far, counts)
        self.groups = ops.search_sorted(so_far, ops.iota([most]))
        """The group that each block belongs to."""

    def of(self, x: Value) -> Value:
        """`[rows, columns]` as `[blocks, height, columns]`, with zeros where a run falls short."""
        within = ops.sub(ops.iota(self.groups.shape), take(self._firsts, 0, self.groups))
        tops = ops.add(take(self._starts, 0, self.groups), ops.mul(within, self._height))
        rows = ops.add(ops.unsqueeze(tops, 1), ops.iota([self._height]))
        inside = ops.lt(rows, ops.unsqueeze(take(self._ends, 0, self.groups), 1))
        return ops.select(ops.unsqueeze(inside, 2), take(x, 0, rows), 0)

    def rows_of(self, blocks: Value) -> Value:
        rows = ops.iota([self._count])
        groups = ops.search_sorted(self._ends, rows)
        within = ops.sub(rows, take(self._starts, 0, groups))
        block = ops.add(take(self._firsts, 0, groups), ops.div(within, self._height))
        found = ops.gather(blocks, [0, 1], [block, ops.rem(within, self._height)])
        return ops.select(ops.unsqueeze(ops.lt(groups, self._ends.shape[0]), 1), found, 0)


@rule("transformers::grouped_mm_fallback")
def by_rows(x: Value, matrices: Value, ends: Value) -> Value:
    blocks = _Blocks(x.shape[0], ends)
    products = ops.matmul(blocks.of(x), take(matrices, 0, blocks.groups))
    return blocks.rows_of(ops.convert(products, x.dtype))


def _over_rows(left: Value, right: Value, ends: Value) -> Value:
    """For each run, the sum of its rows' outer products."""
    blocks = _Blocks(left.shape[0], ends)
    products = ops.matmul(ops.swap_axes(blocks.of(left), 1, 2), blocks.of(right))
    zeros = ops.full((*ends.shape, *products.shape[1:]), 0, products.dtype)
    return ops.convert(ops.scatter(zeros, [0], [blocks.groups], products, "add"), left.dtype)


@rule("transformers::grouped_mm_fallback_backward")
def gradients(x: Value, matrices: Value, ends: Value, grad: Value) -> list[Value]:
    return [by_rows(grad, ops.swap_axes(matrices, 1, 2), ends), _over_rows(x, grad, ends)]


@rule(aten._grouped_mm.default)
def grouped_mm(
    left: Value, right: Value, ends: Value | None, bias: Value | None, _: Any, *, out: TensorType
) -> Any:
    def transposed(x: Value) -> Value:
        return ops.swap_axes(x, -1, -2)

    if bias is not None or out.dtype is not left.dtype:
        return NotImplemented
    if ends is None:
        return ops.convert(ops.matmul(left, right), out.dtype)
    if left.rank == 3:
        return transposed(by_rows(transposed(right), transposed(left), ends))
    return (
        by_rows(left, right, ends) if right.rank == 3 else _over_rows(transposed(left), right, ends)
    )
