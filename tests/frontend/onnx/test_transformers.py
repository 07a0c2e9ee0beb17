"""Attention, rotary embedding, and the layers that ONNX Runtime's optimiser fuses."""

import re

import numpy as np
import pytest
from onnx_models import by_reference, check, model_of

import rushlight
from rushlight.errors import InputError, UnsupportedError

RANDOM = np.random.default_rng(0)
ANGLES = np.arange(64)[:, None] * 0.7 ** np.arange(4)
TABLES = {"cos": np.cos(ANGLES).astype("f"), "sin": np.sin(ANGLES).astype("f")}


def normal(*shape):
    return (RANDOM.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32)


def model_with(inputs, nodes, opset=21, **weights):
    """Each name that a node gives is a float output, unless it starts with an underscore."""
    results = (
        x for left in re.findall(r"^\s*([\w, \"]+) = ", nodes, re.M) for x in left.split(", ")
    )
    outputs = ", ".join(f"float[] {x}" for x in results if x[0] not in '_"')
    body = nodes.replace("ms.", "com.microsoft.")
    return model_of(f"({inputs}) => ({outputs}) {{ {body} }}", opset, **weights)


@pytest.fixture
def square_buffers(tmp_path, monkeypatch):
    """Gives the float buffers that have scores for each of four heads."""
    monkeypatch.setenv("RUSHLIGHT_DUMP", str(tmp_path))
    pattern = r"buffer tmp\d+: f32\[b, 4, n, [^\]]*[npt][^\]]*\]"
    return lambda: [
        x for f in tmp_path.glob("*/*-tile.txt") for x in re.findall(pattern, f.read_text())
    ]


@pytest.mark.slow
def test_norms_activations_and_matmuls():
    nodes = """
        _embedded, _lengths, summed = ms.EmbedLayerNormalization(
            ids, ids, words, places, words, g, c, ids)
        lengths = Cast<to = 1>(_lengths)
        skip, "", "", total = ms.SkipLayerNormalization<epsilon = 0.01>(x, _embedded, g, c, c)
        simple, "", "", again = ms.SkipSimplifiedLayerNormalization(x, skip, g, c)
        rms = SimplifiedLayerNormalization<epsilon = 0.1>(x, g)
        _exact = ms.Gelu(x)
        _biased = ms.BiasGelu(_exact, c)
        _fast = ms.FastGelu(_biased, c)
        quick = ms.QuickGelu<alpha = 1.5>(_fast)
        product = ms.FusedMatMul<alpha = 0.5, transB = 1>(x, x)
        batched = ms.FusedMatMul<transA = 1, transBatchA = 1, transBatchB = 1>(x, x)
    """
    weights = {"words": normal(3, 16), "places": normal(9, 16), "g": normal(16), "c": normal(16)}
    model = model_with("float[b, n, 16] x, int32[b, n] ids", nodes, **weights)
    check(model, {"b": 1, "n": 1}, {"b": 3, "n": 9})


def cache_call(batch, count, past, totals, total=None):
    lasts, total = np.array(totals, "i") - 1, np.array(total or max(totals), "i")
    return {"b": batch, "n": count, "p": past, "t": int(total), "lasts": lasts, "total": total}


CACHE = "float[b, 2, p, 16] pk, float[b, 2, p, 16] pv, int32[b] lasts"
SEPARATE = f"float[b, n, 64] q, float[b, n, 32] k, float[b, n, 32] v, {CACHE}"
HEADS = "num_heads = 4, kv_num_heads = 2"
STEPS = (
    cache_call(2, 9, 0, [9, 9]),
    cache_call(2, 1, 9, [10, 7]),
    cache_call(1, 11, 20, [31]),
    cache_call(1, 1, 0, [1]),
    cache_call(2, 1, 16, [5, 8]),
)


def test_grouped_queries_follow_a_cache_of_any_length(square_buffers, tmp_path):
    nodes = f"""
        _length = Shape(mask)
        _total = Cast<to = 6>(_length)
        y, keys, values = ms.GroupQueryAttention<{HEADS}, do_rotary = 1, local_window_size = 5>(
            q, k, v, pk, pv, lasts, _total, cos, sin)
    """
    angles = np.tile(ANGLES, 2)
    tables = {"cos": np.cos(angles).astype("f"), "sin": np.sin(angles).astype("f")}
    check(model_with(f"{SEPARATE}, float[t] mask", nodes, **tables), *STEPS)
    assert not square_buffers()
    assert "decoding_attention(" in next(tmp_path.glob("*/*-tile.txt")).read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "operands"),
    [
        ("softcap = 2.0, scale = 0.4", ""),
        ("smooth_softmax = 1, softcap = 1.5", ""),
        ("local_window_size = 3", ', "", "", "", bias, sinks'),
        ("do_rotary = 1, rotary_interleaved = 1", ", cos, sin"),
        ("do_rotary = 1", ", cos, sin, positions"),
        ("causal = 0", ""),
    ],
)
def test_grouped_queries_in_one_tensor(settings, operands, square_buffers):
    inputs = (
        f"float[b, n, 128] qkv, {CACHE}, int32 total, float[b, 1, n, t] bias, int64[b, n] positions"
    )
    nodes = f"""y, keys, values = ms.GroupQueryAttention<{HEADS}, {settings}>(
        qkv, "", "", pk, pv, lasts, total{operands})"""
    tables = {name: np.tile(x, 2) for name, x in TABLES.items()}
    calls = [x | {"positions": np.tile(np.arange(x["n"]) + 2, (x["b"], 1))} for x in STEPS]
    check(model_with(inputs, nodes, sinks=normal(4), **tables), *calls)
    assert "smooth" in settings or not square_buffers()


@pytest.mark.slow
def test_a_cache_is_checked_and_its_unused_part_is_not_read():
    nodes = f"y = ms.GroupQueryAttention<{HEADS}>(q, k, v, pk, pv, lasts, total)"
    run = rushlight.export(model_with(f"{SEPARATE}, int32 total", nodes)).compile()
    past = np.ones((2, 2, 8, 16), "f")
    past[0, :, 2:], past[1, :, 5:] = np.nan, np.nan
    given = normal(2, 1, 64), normal(2, 1, 32), np.ones((2, 1, 32), "f"), past, past
    np.testing.assert_allclose(run(*given, np.array([2, 5], "i"), np.array(6, "i"))["y"], 1, 1e-6)
    for lasts, total in ([2, 6], 6), ([2, 9], 10), ([-1, 5], 6):
        with pytest.raises(RuntimeError, match="seqlens_k does not suit"):
            run(*given, np.array(lasts, "i"), np.array(total, "i"))


@pytest.mark.slow
def test_attention_with_its_own_projections(square_buffers):
    inputs = """float[b, n, 16] x, int32[b] ends, int32[m] spans, int32[b, n] flags,
        int32[b, n, n] square, float[b, 1, n, n] bias, float[2, b, 4, p, 8] past"""
    nodes = """
        by_ends = ms.Attention<num_heads = 4>(x, w, c, ends)
        by_spans = ms.Attention<num_heads = 4, scale = 0.3>(x, w, c, spans)
        by_flags = ms.Attention<num_heads = 4, mask_filter_value = -3.0>(x, w, c, flags, "", bias)
        by_square = ms.Attention<num_heads = 4, qkv_hidden_sizes = [24, 24, 48]>(x, w, c, square)
        causal, present = ms.Attention<num_heads = 4, unidirectional = 1>(x, w, c, "", past)
    """
    model = model_with(inputs, nodes, w=normal(16, 96), c=normal(96))
    short = {"b": 1, "n": 1, "m": 2, "p": 5, "ends": np.int32([1]), "spans": np.int32([1, 0])}
    long = {
        "b": 2,
        "n": 9,
        "m": 4,
        "p": 0,
        "ends": np.int32([9, 4]),
        "spans": np.int32([9, 7, 2, 0]),
    }
    for call in short, long:
        batch, count = call["b"], call["n"]
        call["flags"] = RANDOM.integers(0, 2, (batch, count), "i")
        call["square"] = np.tile(np.tri(count, dtype="i"), (batch, 1, 1))
    check(model, short, long, long | {"p": 3})
    assert not square_buffers()


@pytest.mark.slow
def test_multi_head_attention_and_rotary_embedding():
    inputs = """float[b, n, 32] x, float[b, m, 32] other, float[b, 4, p, 8] past, int32[b, m] flags,
        float[b, 1, n, m] bias, float[b, 4, m, 8] heads, int64[b, n] positions, int64[1] start"""
    nodes = """
        cross, "", "", scores = ms.MultiHeadAttention<num_heads = 4>(x, other, other, c, "", bias)
        padded = ms.MultiHeadAttention<num_heads = 4>(x, other, other, "", flags)
        ready = ms.MultiHeadAttention<num_heads = 4, scale = 0.2>(x, heads, heads)
        causal, keys, values = ms.MultiHeadAttention<num_heads = 4, unidirectional = 1>(
            x, x, x, c, "", "", past, past)
        halves = ms.RotaryEmbedding(x, positions, cos, sin)
        pairs = ms.RotaryEmbedding<interleaved = 1>(heads, start, cos, sin)
        partly = ms.RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 8>(x, start, cos, sin)
    """
    calls = [{"b": 1, "n": 1, "m": 3, "p": 4}, {"b": 2, "n": 9, "m": 12, "p": 0}]
    for call in calls:
        call["flags"] = (np.arange(call["m"]) < 2 + np.arange(call["b"])[:, None]).astype("i")
    check(model_with(inputs, nodes, c=normal(96), **TABLES), *calls, calls[1] | {"p": 6})


@pytest.mark.slow
def test_the_standard_attention(square_buffers):
    inputs = """float[b, 4, n, 8] q, float[b, n, 2, 8] rows, float[b, 2, p, 8] past,
        bool[b, 1, n, m] mask, int64[b] lengths, int64[b, n] positions"""
    nodes = """
        k = Transpose<perm = [0, 2, 1, 3]>(rows)
        rotated = RotaryEmbedding<interleaved = 1>(q, cos, sin, positions)
        banded, keys, values = Attention<is_causal = 1, left_window_size = 4>(
            rotated, k, k, "", past, past)
        capped = Attention<softcap = 2.0, is_causal = 1>(q, k, k, mask)
        around = Attention<left_window_size = 1, right_window_size = 2>(q, k, k, mask)
        padded = Attention<is_causal = 1>(q, k, k, "", "", "", lengths)
    """
    calls = {"b": 1, "n": 1, "p": 7, "m": 1}, {"b": 2, "n": 40, "p": 0, "m": 33}
    check(
        model_with(inputs, nodes, 25, **TABLES), *calls, calls[1] | {"p": 150}, oracle=by_reference
    )
    assert not square_buffers()


@pytest.mark.parametrize(
    ("node", "error", "message"),
    [
        ("Attention<q_num_heads = 5, kv_num_heads = 5>(x, x, x)", InputError, "into 5 heads"),
        ("ms.Attention<num_heads = 2, do_rotary = 1>(x, w)", UnsupportedError, "with do_rotary"),
        ("ms.MultiHeadAttention<num_heads = 2>(x, x)", InputError, "lacks keys or values"),
    ],
)
def test_bad_attention_is_named(node, error, message):
    with pytest.raises(error, match=message):
        rushlight.export(model_with("float[b, n, 16] x", f"y = {node}", 23, w=normal(16, 48)))
