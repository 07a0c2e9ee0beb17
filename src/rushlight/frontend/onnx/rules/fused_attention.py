"""ONNX Runtime's attention ops, and its rotary embedding."""

import itertools
from collections.abc import Sequence

from rushlight import ops
from rushlight.frontend.onnx.known import at_most
from rushlight.frontend.onnx.registry import MICROSOFT, Context, rule
from rushlight.frontend.onnx.rules.attention import (
    Heads,
    ages,
    appended,
    caches,
    merged_heads,
    per_batch,
    rotary_embedding,
    rotated,
    rows_at,
    split_heads,
)
from rushlight.frontend.onnx.rules.contraction import product
from rushlight.frontend.onnx.rules.fused_layers import simplified_layer_norm
from rushlight.frontend.onnx.rules.quantised_layers import scaled_matmul
from rushlight.frontend.onnx.tensors import InvalidError, RefusalError
from rushlight.ir import DType, Size, Value, sizes
from rushlight.ops.windows import take


def _refuse(**features: object) -> None:
    for name, is_used in features.items():
        if is_used:
            raise RefusalError(name)


def _pieces(x: Value, widths: Sequence[Size], axis: int = -1) -> list[Value]:
    x = ops.shape_cast(x, ops.replaced(x.shape, axis, sizes.total(widths)))
    starts = itertools.accumulate(widths, initial=0)
    return [ops.slice_axis(x, axis, start, n) for start, n in zip(starts, widths, strict=False)]


def _unstacked(x: Value, count: int, axis: int) -> list[Value]:
    return [ops.reshape(y, ops.replaced(x.shape, axis)) for y in _pieces(x, [1] * count, axis)]


def _padding_bias(mask: Value, query: Value, keys: Size, fill: float, node: Context) -> Value:
    """A mask is 0 at padding. Or it is a vector of where each row's keys end; and if it is twice as
    long as the batch, of where they start too."""
    if mask.rank not in (1, 2, 3):
        raise RefusalError(f"a mask of rank {mask.rank}")
    if mask.rank > 1:
        is_seen = ops.unsqueeze(ops.gt(mask, 0), *range(1, 5 - mask.rank))
    else:
        batch, (length,), key = query.shape[0], mask.shape, ops.iota([keys])
        has_starts = ops.eq(length, 2 * batch)
        fits = ops.or_(ops.or_(ops.eq(length, batch), has_starts), ops.eq(length, 3 * batch + 2))
        node.check(fits, RuntimeError, "the mask's length does not suit the batch")
        is_seen = ops.lt(key, per_batch(take(mask, 0, ops.iota([batch])), batch))
        if length != batch:
            starts = per_batch(take(mask, 0, ops.add(ops.iota([batch]), batch)), batch)
            is_seen = ops.and_(is_seen, ops.ge(key, ops.select(has_starts, starts, 0)))
    return ops.select(is_seen, ops.as_value(0, query.dtype.compute), fill)


def _self_attention(
    projections: Sequence[Value],
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    settings: tuple[int, int, float, float],
    node: Context,
) -> list[Value]:
    """The result; and if the keys and the values are alike, both with their past in one tensor."""
    count, is_causal, scale, fill = settings
    (query, key, value), present = (split_heads(x, count) for x in projections), []
    if past or any(node.outputs[1:]):
        present = [appended(past, ops.concat([ops.unsqueeze(x, 0) for x in (key, value)], 0))]
    if past:
        key, value = _unstacked(present[0], 2, 0)
    masks = [_padding_bias(mask, query, key.shape[2], fill, node)] if mask else []
    offset = key.shape[2] - query.shape[2] if is_causal else None
    heads = Heads(query, key, value, scale or None, masks + ([bias] if bias else []), offset)
    return [merged_heads(ops.convert(heads.result, query.dtype)), *present]


@rule("Attention", domain=MICROSOFT)
def projecting_attention(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
    node: Context,
) -> list[Value]:
    """`past_length` and `rotary_embedding_dim` matter only to what is refused."""
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    widths: Sequence[Size] = qkv_hidden_sizes
    if len(widths := widths or [weight.shape[-1] // 3] * 3) != 3:
        raise InvalidError("qkv_hidden_sizes is not three sizes")
    whole = product(x, weight)
    whole = ops.convert(ops.add(whole, ops.widen(bias)) if bias else whole, x.dtype)
    settings = num_heads, unidirectional, scale, mask_filter_value
    return _self_attention(_pieces(whole, widths), mask, past, attention_bias, settings, node)


@rule("QAttention", domain=MICROSOFT)
def quantised_attention(
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000,
    past_present_share_buffer: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
    node: Context,
) -> list[Value]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    whole = scaled_matmul(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias, node=node)
    projections = _pieces(whole, [weight.shape[-1] // 3] * 3)
    settings = num_heads, unidirectional, scale, mask_filter_value
    return _self_attention(projections, mask, past, None, settings, node)


@rule("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
    node: Context,
) -> list[Value]:
    _refuse(past_sequence_length=past_length, cache_indirection=beams)
    given = [x for x in (query, key, value) if x]
    if (packed := given[-1]).rank == 5:  # It holds what is left out too.
        parts = _unstacked(packed, 4 - len(given), 3)
        given[-1:] = (merged_heads(ops.swap_axes(x, 1, 2)) for x in parts)
    if len(given) != 3:
        raise InvalidError("it lacks keys or values")
    if bias:  # Keys and values that come in heads have had theirs.
        widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in given]
        pairs = zip(given, _pieces(bias, widths), strict=True)
        given = [ops.add(x, own) if x.rank == 3 else x for x, own in pairs]
    query, key, value = (split_heads(x, num_heads) for x in given)
    offset, queries = past_key.shape[2] if past_key else 0, query.shape[2]
    if key.shape[2] != queries:  # A lone query sees every key.
        offset += key.shape[2] * at_most(queries, 1)
    key, value = caches(key, value, past_key, past_value)
    masks = [_padding_bias(mask, query, key.shape[2], mask_filter_value, node)] if mask else []
    masks += [attention_bias] if attention_bias else []
    heads = Heads(query, key, value, scale or None, masks, offset if unidirectional else None)
    scores = [ops.convert(heads.biased, query.dtype)] if any(node.outputs[3:]) else []
    return [merged_heads(ops.convert(heads.result, query.dtype)), key, value, *scores]


def _written(past: Value | None, new: Value, starts: Value, length: Size) -> Value:
    """A cache of this length, with each row's new keys or values from its own start. What follows
    them is zeros: an unused part of the past may hold NaNs, which a mask would not hide."""
    batch, heads, count, depth = new.shape
    kept = ops.full((batch, heads, length, depth), 0, new.dtype)
    if past:
        room = ops.slice_axis(kept, 2, 0, length - past.shape[2])
        longer = ops.shape_cast(appended(past, room), kept.shape)
        kept = ops.select(ops.lt(ops.iota([length, 1]), starts), longer, 0)
    places = ops.add(ops.reshape(starts, (batch, 1)), ops.iota([count]))
    return ops.scatter(kept, [0, 2], [ops.iota([batch, 1]), places], ops.swap_axes(new, 1, 2))


def _tables(cos: Value, sin: Value, positions: Value, node: Context) -> tuple[Value, Value]:
    node.check(ops.ge(positions, 0), IndexError, "a position is negative")
    return rows_at(cos, sin, positions, node)


@rule("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    lasts: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    attention_bias: Value | None = None,
    sinks: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_gain: Value | None = None,
    key_gain: Value | None = None,
    counts: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0,
    v_quant_type: str = "NONE",
    node: Context,
) -> list[Value]:
    """`lasts` has the position of each row's last key, and `counts` how many of its queries are not
    padding. The past may be a longer buffer than any row needs; the present is as long."""
    _refuse(sliding_window_cache=sliding_window_cache)
    if {k_quant_type, v_quant_type} != {"NONE"} or key_scale or value_scale:
        raise RefusalError("a quantised cache")
    if min(num_heads, kv_num_heads) < 1 or (do_rotary and not (cos and sin)):
        raise InvalidError("it has no heads, or do_rotary lacks its tables")
    if bool(key) != bool(value) or bool(past_key) != bool(past_value):
        raise InvalidError("it has keys without values, or values without keys")
    counts_of_heads = num_heads, kv_num_heads, kv_num_heads
    depth = query.shape[-1] // sum(counts_of_heads)
    parts = (
        [query, key, value]
        if key and value
        else _pieces(query, [n * depth for n in counts_of_heads])
    )
    query, key, value = map(split_heads, parts, counts_of_heads)
    (batch, _, queries, _), (total,) = query.shape, node.shape(total_length)
    key, value = (ops.shape_cast(x, (batch, x.shape[1], *query.shape[2:])) for x in (key, value))
    length, ends = (
        sizes.maximum(total, past_key.shape[2] if past_key else 0),
        ops.add(per_batch(lasts, batch), 1),
    )
    starts = ops.sub(ends, per_batch(counts, batch) if counts else ops.minimum(ends, queries))
    latest = (length if counts else total) - queries
    fits = ops.and_(ops.and_(ops.ge(starts, 0), ops.le(starts, latest)), ops.gt(ends, 0))
    fits = ops.and_(fits, ops.le(starts, past_key.shape[2] if past_key else 0))
    node.check(fits, RuntimeError, "seqlens_k does not suit total_sequence_length and the past")
    if query_gain and key_gain:
        query, key = (
            simplified_layer_norm(x, gain, epsilon=epsilon or qk_norm_epsilon)[0]
            for x, gain, epsilon in (
                (query, query_gain, q_norm_epsilon),
                (key, key_gain, k_norm_epsilon),
            )
        )
    elif query_gain or key_gain:
        raise InvalidError("it has only one of q_norm_weight and k_norm_weight")
    if do_rotary and cos and sin:
        if positions is None:
            positions = ops.add(ops.reshape(starts, (batch, 1)), ops.iota([queries]))
            positions = ops.minimum(positions, ops.reshape(ops.sub(ends, 1), (batch, 1)))
        tables, width = _tables(cos, sin, positions, node), 2 * cos.shape[1]
        query, key = (rotated(x, *tables, rotary_interleaved, width) for x in (query, key))
    key, value = (
        _written(past_key, key, starts, length),
        _written(past_value, value, starts, length),
    )
    age, masks = ages(queries, total, starts), [ops.lt(ops.iota([total]), ends)]
    masks += [ops.ge(age, 0)] * bool(causal)
    masks += [ops.lt(age, local_window_size)] * (local_window_size >= 0)
    masks += [ops.slice_axis(attention_bias, 3, 0, total)] if attention_bias else []
    if smooth_softmax == 1 and not sinks:
        sinks = ops.full([num_heads], 0, DType.f32)
    keys, values = (ops.slice_axis(x, 2, 0, total) for x in (key, value))
    # No row starts later than this, so the kernel may skip the keys beyond such a band.
    band = latest if causal else None
    heads = Heads(query, keys, values, scale or None, masks, band, None, softcap, sinks)
    outputs = [merged_heads(ops.convert(heads.result, query.dtype)), key, value]
    if any(node.outputs[3:]):
        _refuse(**{"the scores before the softmax": qk_output != 2})
        outputs.append(ops.convert(heads.weights, query.dtype))
    return outputs


@rule("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_from(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    node: Context,
) -> Value:
    """A lone position is that of the first token."""
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if positions.rank < 2:
        positions = ops.add(ops.reshape(positions, (1, 1)), ops.iota([x.shape[-2]]))
    return rotary_embedding(
        x,
        *_tables(cos, sin, positions, node),
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // (2 * cos.shape[1]),
        rotary_embedding_dim=rotary_embedding_dim,
        node=node,
    )
