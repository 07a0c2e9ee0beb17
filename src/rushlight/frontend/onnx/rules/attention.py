"""ONNX's own attention and rotary embedding, and what ONNX Runtime's share with them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnx import TensorProto

from rushlight import ops
from rushlight.frontend.onnx.registry import Context, rule
from rushlight.frontend.onnx.rules.movement import checked
from rushlight.frontend.onnx.tensors import InvalidError
from rushlight.ir import DType, Size, Value, apply, make_node, sizes
from rushlight.ir.composites import Attention, BandedAttention, Softmax
from rushlight.ops import activations
from rushlight.ops.attention import (
    as_bias,
    attention_operands,
    for_each_head,
    grouped_scores,
    scale_of,
)
from rushlight.ops.windows import take


def split_heads(x: Value, heads: Size | None) -> Value:
    """`[batch, length, heads * depth]` as `[batch, heads, length, depth]`, unless it is so."""
    if x.rank == 4:
        return x
    if (
        x.rank != 3
        or not heads
        or sizes.known_le(heads, 0)
        or sizes.known_le(1, x.shape[2] % heads)
    ):
        raise InvalidError(f"{x.type} does not divide into {heads} heads")
    return ops.swap_axes(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def merged_heads(x: Value) -> Value:
    batch, heads, length, depth = x.shape
    return ops.reshape(ops.swap_axes(x, 1, 2), (batch, length, heads * depth))


def appended(past: Value | None, new: Value) -> Value:
    """A cache with more keys or values at its end."""
    if past is None:
        return new
    whole = ops.concat([past, new], -2)
    return ops.shape_cast(whole, ops.replaced(new.shape, -2, whole.shape[-2]))


def per_batch(x: Value, batch: Size) -> Value:
    """An integer for each of the batch, lined up with the scores."""
    return ops.reshape(ops.convert(x, DType.i64), (batch, 1, 1, 1))


def ages(queries: Size, keys: Size, offset: Value | Size) -> Value:
    """How far each key lies behind each query, if the first query is at `offset`."""
    return ops.sub(ops.add(ops.iota([queries, 1]), offset), ops.iota([keys]))


@dataclass(frozen=True)
class Heads:
    """One attention. Its scores are materialised only if something reads one of their stages."""

    query: Value
    key: Value
    value: Value
    scale: float | None = None
    masks: Sequence[Value] = ()
    """Each says which keys are seen, or is added to the scores."""
    offset: Size | None = None
    """If it is causal, the position of the first query among the keys."""
    window: int | None = None
    """If it is causal, the most keys that a query sees."""
    softcap: float = 0
    sinks: Value | None = None
    """For each head, the score of one more key, whose value is zero."""

    def __post_init__(self) -> None:
        if sizes.known_le(1, self.query.shape[1] % self.key.shape[1]):
            raise InvalidError("the query's heads are no multiple of the key's")

    def _bias(self, is_banded: bool) -> Value | None:
        masks, dtype = [*self.masks], self.query.dtype.compute
        if self.offset is not None and not is_banded:
            age = ages(self.query.shape[2], self.key.shape[2], self.offset)
            masks += [ops.ge(age, 0), *([ops.lt(age, self.window)] if self.window else [])]
        flags = [x for x in masks if x.dtype is DType.bool]
        terms = [x for x in masks if x.dtype is not DType.bool]
        terms += [functools.reduce(ops.and_, flags)] if flags else []
        return functools.reduce(ops.add, (as_bias(x, dtype) for x in terms)) if terms else None

    @functools.cached_property
    def _whole_bias(self) -> Value | None:
        return self._bias(is_banded=False)

    @functools.cached_property
    def scores(self) -> Value:
        products = grouped_scores(ops.widen(self.query), ops.widen(self.key))
        return ops.mul(products, scale_of(self.scale, self.query))

    @functools.cached_property
    def capped(self) -> Value:
        if self.softcap <= 0:
            return self.scores
        return ops.mul(ops.tanh(ops.mul(self.scores, 1 / self.softcap)), self.softcap)

    @functools.cached_property
    def biased(self) -> Value:
        bias, scores = self._whole_bias, self.capped
        return ops.add(scores, ops.broadcast(bias, scores.shape)) if bias else scores

    def _finished(self, rows: Value) -> Value:
        """What comes of a plain softmax, with zeros for a query that sees no key, and with the
        sinks' share taken out."""
        if self.sinks:
            peak = ops.reduce(self.biased, "max", [3], keep=True)
            total = ops.reduce(ops.exp(ops.sub(self.biased, peak)), "add", [3], keep=True)
            rows = self._without_sinks(rows, ops.add(peak, ops.log(total)))
        if bias := self._whole_bias:
            is_blind = ops.eq(ops.reduce(bias, "max", [-1], keep=True), -math.inf)
            rows = ops.select(is_blind, 0, rows)
        return rows

    def _without_sinks(self, rows: Value, log_sums: Value) -> Value:
        assert self.sinks is not None
        sinks = ops.unsqueeze(ops.convert(self.sinks, rows.dtype), 1, 2)
        return activations.sigmoid(ops.sub(log_sums, sinks), rows)

    @property
    def weights(self) -> Value:
        return self._finished(apply(Softmax(3), self.biased))

    @property
    def result(self) -> Value:
        """In the compute dtype. With a cap it is the pattern that `passes.attention` fuses."""
        if self.softcap > 0:
            values = for_each_head(ops.widen(self.value), self.query)
            return self._finished(ops.matmul(apply(Softmax(3), self.biased), values))
        op = Attention(causal=self.offset is not None)
        if self.offset is not None and (self.offset != 0 or self.window):
            op = BandedAttention(True, self.offset, self.window)
        bias = self._bias(is_banded=True)
        operands = attention_operands(self.query, self.key, self.value, bias, self.scale)
        rows, log_sums = make_node(op, *operands).results
        return self._without_sinks(rows, ops.unsqueeze(log_sums, 3)) if self.sinks else rows


def caches(
    key: Value, value: Value, past_key: Value | None, past_value: Value | None
) -> tuple[Value, Value]:
    if (past_key is None) != (past_value is None):
        raise InvalidError("it has only one of the past keys and the past values")
    return appended(past_key, key), appended(past_value, value)


@rule("Attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
    node: Context,
) -> list[Value]:
    """The softmax is in float32 or wider, whatever `softmax_precision` says."""
    if min(left_window_size, right_window_size) < -1 or qk_matmul_output_mode not in range(4):
        raise InvalidError("a window's size is below -1, or qk_matmul_output_mode is unknown")
    if lengths and past_key:
        raise InvalidError("it has both nonpad_kv_seqlen and past keys")
    dtype, is_flat, query = query.dtype, query.rank == 3, split_heads(query, q_num_heads)
    key, value = (split_heads(x, kv_num_heads) for x in (key, value))
    key, value = caches(key, value, past_key, past_value)
    (batch, _, queries, _), keys, masks = query.shape, key.shape[2], []
    if mask:
        mask = mask if mask.dtype is DType.bool else ops.convert(mask, dtype.compute)
        if mask.rank and not (node.opset < 24 and mask.shape[-1] == 1):
            hidden = False if mask.dtype is DType.bool else -math.inf
            mask = ops.pad(mask, [0], [keys - mask.shape[-1]], hidden)
        masks.append(mask)
    offset: Value | Size = past_key.shape[2] if past_key else 0
    if lengths:
        masks.append(ops.lt(ops.iota([keys]), ends := per_batch(lengths, batch)))
        offset = ops.sub(ends, queries)
    ahead, band, window = 0 if is_causal else right_window_size, None, None
    if ahead >= 0 and not isinstance(offset, Value):
        band, window = (
            offset + ahead,
            left_window_size + 1 + ahead if left_window_size >= 0 else None,
        )
    else:
        age = ages(queries, keys, offset)
        masks += [ops.ge(age, -ahead)] * (ahead >= 0)
        masks += [ops.le(age, left_window_size)] * (left_window_size >= 0)
    common = dtype if value.dtype is dtype else dtype.compute
    common = DType.f64 if softmax_precision == TensorProto.DOUBLE else common
    q, k, v = (ops.convert(x, common) for x in (query, key, value))
    heads = Heads(q, k, v, scale, masks, band, window, softcap)
    result = ops.convert(heads.result, dtype)
    outputs = [merged_heads(result) if is_flat else result, key, value]
    if any(node.outputs[3:]):
        stage = ("scores", "capped", "biased", "weights")[qk_matmul_output_mode]
        outputs.append(ops.convert(getattr(heads, stage), dtype))
    return outputs


def rotated(x: Value, cos: Value, sin: Value, interleaved: int, width: Size = 0) -> Value:
    """Rotates pairs among the first `width` of each head's depth. The tables are `[batch, length,
    width / 2]`."""
    depth, wide = x.shape[3], ops.widen(x)
    half = (width := width or depth) // 2
    if sizes.known_le(1, width % 2) or sizes.known_le(depth + 1, width):
        raise InvalidError(f"a head of depth {depth} has no {width} elements to rotate in pairs")
    shape = (*x.shape[:3], half)
    cos, sin = (ops.unsqueeze(ops.convert(table, wide.dtype), -3) for table in (cos, sin))
    cos, sin = (ops.shape_cast(table, (*table.shape[:-1], half)) for table in (cos, sin))
    cos, sin = ops.broadcast(cos, shape), ops.broadcast(sin, shape)
    step, second = (2, 1) if interleaved else (1, half)
    a, b = (ops.slice_axis(wide, 3, start, half, step) for start in (0, second))
    pieces = [ops.sub(ops.mul(a, cos), ops.mul(b, sin)), ops.add(ops.mul(a, sin), ops.mul(b, cos))]
    if interleaved:
        pairs = ops.concat([ops.unsqueeze(piece, 4) for piece in pieces], 4)
        pieces = [ops.reshape(pairs, (*x.shape[:3], 2 * half))]
    whole = ops.concat([*pieces, ops.slice_axis(wide, 3, 2 * half, depth - 2 * half)], 3)
    return ops.convert(ops.shape_cast(whole, x.shape), x.dtype)


def rows_at(cos: Value, sin: Value, positions: Value, node: Context) -> tuple[Value, Value]:
    index = checked(positions, cos.shape[0], node)
    return take(cos, 0, index), take(ops.shape_cast(sin, cos.shape), 0, index)


@rule("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: Size = 0,
    rotary_embedding_dim: int = 0,
    node: Context,
) -> Value:
    if positions:
        cos, sin = rows_at(cos, sin, positions, node)
    result = rotated(split_heads(x, num_heads), cos, sin, interleaved, rotary_embedding_dim)
    return merged_heads(result) if x.rank == 3 else result
