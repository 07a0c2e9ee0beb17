"""The layers that ONNX Runtime's optimiser fuses in transformers, other than attention."""

import functools

from rushlight import ops
from rushlight.frontend.onnx.registry import MICROSOFT, Context, axis_in, rule
from rushlight.frontend.onnx.rules.contraction import product
from rushlight.frontend.onnx.rules.movement import checked
from rushlight.frontend.onnx.tensors import InvalidError, dtype_of
from rushlight.ir import DType, Value
from rushlight.ops import activations, normalisation
from rushlight.ops.windows import take


def _total(first: Value, *terms: Value | None) -> Value:
    """In the compute dtype, and in the shape of the first."""
    given = (ops.broadcast(ops.widen(x), first.shape) for x in terms if x)
    return functools.reduce(ops.add, given, ops.widen(first))


@rule("Gelu", "BiasGelu", domain=MICROSOFT)
def gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.convert(activations.gelu(_total(x, bias), "none"), x.dtype)


@rule("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.convert(activations.gelu(_total(x, bias), "tanh"), x.dtype)


@rule("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    wide = ops.widen(x)
    return ops.convert(activations.sigmoid(ops.mul(wide, alpha), wide), x.dtype)


@rule("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Value:
    def arranged(x: Value, has_rows_first: int, is_transposed: int) -> Value:
        x = ops.move_axes(x, [0], x.rank - 2) if has_rows_first and x.rank > 2 else x
        return ops.swap_axes(x, -1, -2) if is_transposed and x.rank > 1 else x

    result = product(arranged(a, trans_batch_a, trans_a), arranged(b, trans_batch_b, trans_b))
    return ops.convert(ops.mul(result, alpha), a.dtype)


@rule("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    normal, factor = normalisation.rms_norm(ops.widen(x), x.rank - axis_in(axis, x.rank), epsilon)
    result = ops.mul(normal, ops.broadcast(ops.convert(scale, normal.dtype), x.shape))
    return [ops.convert(result, scale.dtype), ops.convert(factor, dtype_of(stash_type))]


@rule("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _total(x, skip, bias)
    result, *statistics = normalisation.layer_norm(total, 1, scale, shift, epsilon)
    return [ops.convert(result, x.dtype), *statistics, ops.convert(total, x.dtype)]


@rule("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    """It takes no mean away, and gives zeros for one."""
    result, factor = simplified_layer_norm(total := _total(x, skip, bias), scale, epsilon=epsilon)
    return [result, ops.full(factor.shape, 0, factor.dtype), factor, ops.convert(total, x.dtype)]


@rule("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
    node: Context,
) -> list[Value]:
    """`mask_index_type` says only whether the second output, each row's length, is there."""
    if ids.rank != 2 or bool(segment_ids) != bool(segments):
        raise InvalidError("its ids are no matrix, or it has segments' ids or embeddings alone")

    def rows(table: Value, index: Value) -> Value:
        node.check(ops.ge(index, 0), IndexError, "an index is out of range")
        return take(table, 0, checked(index, table.shape[0], node))

    total = _total(
        rows(words, ids),
        rows(places, positions or ops.iota(ids.shape[1:])),
        segments and segment_ids and rows(segments, segment_ids),
    )
    result, *_ = normalisation.layer_norm(total, 1, scale, shift, epsilon)
    is_word = (
        ops.eq(ops.shape_cast(mask, ids.shape), 1) if mask else ops.full(ids.shape, 0, DType.i32)
    )
    lengths = ops.reduce(ops.convert(is_word, DType.i32), "add", [1])
    return [ops.convert(result, words.dtype), lengths, ops.convert(total, words.dtype)]
