"""Quantised ONNX models: their answers, and the kernels that they run on."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models import by_onnx_runtime, by_reference, check, model_of, random_inputs
from onnxruntime import quantization

import rushlight
from rushlight.errors import InputError, UnsupportedError

CALLS = {"b": 1, "n": 1}, {"b": 2, "n": 9}
RANDOM = np.random.default_rng(0)


def levels(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def scales(*shape):
    return RANDOM.uniform(0.01, 0.02, shape).astype(np.float32)


def normal(*shape):
    return (RANDOM.standard_normal(shape) / np.sqrt(np.prod(shape[1:]) or 1)).astype(np.float32)


def nibbles(element_type, *shape):
    low = -8 if element_type == TensorProto.INT4 else 0
    return RANDOM.integers(low, low + 16, shape).astype(
        helper.tensor_dtype_to_np_dtype(element_type)
    )


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """Gives the loop nests of all that the test has compiled, line by line."""
    monkeypatch.setenv("RUSHLIGHT_DUMP", str(tmp_path / "dump"))
    files = lambda: sorted(tmp_path.glob("dump/*/*-tile.txt"))  # noqa: E731
    return lambda: [line for file in files() for line in file.read_text().splitlines()]


def products(lines):
    return [line for line in lines if "contract(" in line]


def assert_all_are_prepacked_integer_gemms(lines, count):
    assert len(products(lines)) == count
    assert all("in panels of" in line and "; by " in line for line in products(lines))


def assert_no_float_matrix(lines, elements):
    buffers = (
        x.split("[")[1].split("]")[0] for x in lines if x.startswith("buffer") and "f32[" in x
    )
    static = (x.split(", ") for x in buffers if x.replace(", ", "").isdigit())
    assert all(np.prod([*map(int, shape)]) < elements for shape in static)


def test_dynamic_quantisation_sums_exactly_on_the_integer_kernels(kernels):
    text = """(float[b, n, 128] x) => (int32[] y, int32[] z, float s, float[] f) {
        q, s, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(q, signed, zero, none)
        z = MatMulInteger(q, unsigned, zero, own)
        f = com.microsoft.MatMulIntegerToFloat(q, unsigned, s, steps, zero, own, steps)
    }"""
    weights = {"signed": levels("i1", 128, 24), "unsigned": levels("u1", 128, 24) // 4 + 96}
    weights["signed"] //= 2  # ONNX Runtime's sums saturate on AVX2 otherwise.
    model = model_of(
        text, none=np.zeros(24, "i1"), own=levels("u1", 24), steps=scales(24), **weights
    )
    check(model, *CALLS, {"x": np.zeros((1, 2, 128), "f"), "b": 1, "n": 2})
    assert_all_are_prepacked_integer_gemms(kernels(), 2)


def test_quantisation_divides_and_rounds_half_to_even():
    text = """(float[n] x) => (int8[n] y, uint16[n] z, float[n] w) {
        y = QuantizeLinear(x, scale, zero)
        z = QuantizeLinear<output_dtype = 4>(x, scale)
        narrow = QuantizeLinear<output_dtype = 22>(x, scale)
        w = DequantizeLinear(narrow, scale)
    }"""
    scale, halves = np.float32(0.0371), np.arange(-200, 200, dtype="f") + 0.5
    model = model_of(text, scale=scale, zero=np.int8(3))
    check(model, {"x": halves * scale, "n": 400}, {"n": 3}, oracle=by_reference)


@pytest.mark.slow
def test_an_embedding_is_gathered_before_it_is_dequantised(kernels):
    text = """(int64[b, n] ids) => (float[] y) {
        whole = DequantizeLinear<axis = 0>(table, steps, zeros)
        y = Gather(whole, ids)
    }"""
    weights = {"table": levels("u1", 200, 64), "steps": scales(200), "zeros": levels("u1", 200)}
    check(model_of(text, **weights), *CALLS)
    assert_no_float_matrix(kernels(), 200 * 64)


@pytest.mark.slow
def test_scales_by_axis_and_by_block():
    text = """(float[n, 5, 7] x) => (float[] y, float[] z, float[] e, float[] m) {
        q = QuantizeLinear(x, five, zeros)
        y = DequantizeLinear<axis = -2>(q, five, zeros)
        t = ReduceMax<keepdims = 1>(x, last)
        a = Abs(t)
        own = Concat<axis = 2>(a, a, a)
        r = QuantizeLinear<axis = 2, block_size = 3, output_dtype = 3>(x, own)
        z = DequantizeLinear<axis = 2, block_size = 3>(r, own)
        f = QuantizeLinear(x, tiny, eight)
        e = DequantizeLinear(f, tiny)
        big = Mul(x, hundreds)
        c = Cast<to = 17, saturate = 0>(big)
        m = Cast<to = 1>(c)
    }"""
    eight = np.zeros((), helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E5M2))
    numbers = {"tiny": np.float32(2e-5), "hundreds": np.float32(400), "last": [2], "eight": eight}
    check(
        model_of(text, five=scales(5), zeros=levels("u1", 5), **numbers),
        *CALLS,
        oracle=by_reference,
    )


def test_four_bit_weights_stay_packed(kernels):
    text = """(float[n, 128] x, int64[n] ids) => (float[] y, float[] z, float[] rows) {
        y = com.microsoft.MatMulNBits<K = 128, N = 48, block_size = 32>(x, bytes, steps, zeros)
        w = DequantizeLinear<axis = 0, block_size = 32>(int4, columns)
        z = MatMul(x, w)
        rows = com.microsoft.GatherBlockQuantized<block_size = 32>(uint4, ids, steps, own)
    }"""
    model = model_of(
        text,
        bytes=levels("u1", 48, 4, 16),
        steps=scales(48, 4),
        zeros=levels("u1", 48, 2),
        int4=nibbles(TensorProto.INT4, 128, 48),
        columns=scales(4, 48),
        uint4=nibbles(TensorProto.UINT4, 48, 128),
        own=nibbles(TensorProto.UINT4, 48, 4),
    )
    check(model, *CALLS, {"n": 3, "ids": np.array([-1, 47, 48])})
    assert_no_float_matrix(kernels(), 128 * 48)
    assert sum("decoded in registers" in line for line in kernels()) == 2
    assert not [line for line in kernels() if line.startswith("buffer in") and "8[48, 128]" in line]


@pytest.mark.slow
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_narrow_weights_with_ragged_blocks(bits):
    settings = f"K = 40, N = 9, block_size = 16, bits = {bits}"
    text = f"""(float[b, n, 40] x, uint8[9, 3, {2 * bits}] given, int32[b, n] ids)
    => (float[] y, float[] z, float[] w, float[] rows, float[] across, float[] v) {{
        y = com.microsoft.MatMulNBits<{settings}>(x, bytes, flat, "", "", bias)
        z = com.microsoft.MatMulNBits<{settings}>(x, bytes, steps, zeros)
        w = com.microsoft.MatMulNBits<{settings}>(x, given, steps, zeros)
        rows = com.microsoft.GatherBlockQuantized<block_size = 16, bits = {bits}>(
            table, ids, steps, zeros)
        across = com.microsoft.GatherBlockQuantized<block_size = 16, quantize_axis = 0>(
            int4, ids, two)
        d = DequantizeLinear(uint4, bias, own)
        v = MatMul(x, d)
    }}"""
    model = model_of(
        text,
        bytes=levels("u1", 9, 3, 2 * bits),
        table=levels("u1", 9, 6 * bits),
        steps=scales(9, 3),
        flat=scales(27),
        zeros=levels("u1", 9, -(-3 * bits // 8)),
        bias=scales(9),
        int4=nibbles(TensorProto.INT4, 20, 21),
        two=scales(2, 21),
        uint4=nibbles(TensorProto.UINT4, 40, 9),
        own=nibbles(TensorProto.UINT4, 9),
    )
    check(model, *CALLS, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_each_layer_of_the_operator_form_is_within_a_level(dtype):
    layers = {
        "QuantizeLinear": "(restored, t, z)",
        "QLinearAdd": "(x, s, z, x, t, z, u, z)",
        "QLinearMul": "(x, s, z, x, t, z, u, z)",
        "QLinearWhere": "(flag, x, s, z, x, t, z, u, z)",
        "QLinearSigmoid": "(x, u, z, fine, z)",
        "QLinearLeakyRelu": "<alpha = 0.3>(x, s, z, t, z)",
        "QLinearConcat": "<axis = 1>(s, z, x, s, z, x, t, z)",
        "QLinearSoftmax": "<opset = 11, axis = 2>(x, u, z, fine, z)",
        "QLinearGlobalAveragePool": "<channels_last = 1>(x, s, z, t, z)",
        "QLinearAveragePool": "<kernel_shape = [3, 2], pads = [1, 0, 1, 1]>(x, s, z, t, z)",
        "QGemm": "<transB = 1, alpha = 0.5>(rows, s, z, w, each, zeros, bias, u, z)",
    }
    nodes = "\n".join(f"y{k} = com.microsoft.{''.join(x)}" for k, x in enumerate(layers.items()))
    nodes = f"restored = com.microsoft.DequantizeLinear(x, s, z) {nodes}"
    outputs = ", ".join(f"{dtype}[] y{k}" for k in range(len(layers)))
    model = model_of(
        f"({dtype}[b, 8, n, 4] x) => ({outputs}) {{ rows = Flatten<axis = 3>(x) {nodes} }}",
        **dict(zip("stu", scales(3) * np.float32([1, 2, 4]), strict=True)),
        z=np.array(7, dtype),
        fine=np.float32(1 / 256),
        flag=np.array([True, False, True, True]),
        w=levels("i1", 6, 4) // 2,
        each=scales(6),
        zeros=np.zeros(6, "i1"),
        bias=levels("i2", 6).astype("i4") // 8,
    )
    run = rushlight.export(model).compile()
    for shape in (1, 8, 3, 4), (2, 8, 9, 4):
        x = levels(dtype, *shape)
        pairs = zip(layers, run(x).values(), by_onnx_runtime(model, {"x": x}), strict=True)
        for name, ours, expected in pairs:
            np.testing.assert_allclose(ours.astype(int), expected.astype(int), 0, 1, err_msg=name)


def small_cnn():
    text = """(float[b, 8, n, 12] x) => (float[b, 16] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, first, bias)
        r = Relu(c)
        d = Conv<pads = [1, 1, 1, 1], group = 16>(r, depthwise, bias)
        g = Sigmoid(d)
        m = Mul(d, g)
        s = Add(m, r)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(s)
        a = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(s)
        both = Concat<axis = 1>(p, a)
        e = Conv(both, last, bias)
        l = LeakyRelu(e)
        o = GlobalAveragePool(l)
        f = Flatten(o)
        y = Gemm<transB = 1>(f, dense, bias)
    }"""
    shapes = {"first": (16, 8, 3, 3), "depthwise": (16, 1, 3, 3), "last": (16, 32, 1, 1)}
    weights = {name: normal(*shape) for name, shape in shapes.items()}
    return model_of(text, dense=normal(16, 16), bias=normal(16) / 4, **weights), 3


def small_transformer():
    text = """(float[b, n, 32] x) => (float[b, n, 32] y) {
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        t = Transpose<perm = [0, 2, 1]>(k)
        s = MatMul(q, t)
        small = Mul(s, scale)
        p = Softmax(small)
        a = MatMul(p, v)
        r = Add(a, x)
        l = LayerNormalization(r, gain, bias)
        u = MatMul(l, up)
        biased = Add(u, bias)
        g = Gelu(biased)
        y = MatMul(g, down)
    }"""
    weights = {name: normal(32, 32) for name in ("wq", "wk", "wv", "up", "down")}
    gain, bias = np.ones(32, "f"), normal(32) / 4
    return model_of(text, scale=np.float32(0.18), gain=gain, bias=bias, **weights), 5


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, model):
        self._items = (random_inputs(model, {"b": 2, "n": 12}, seed) for seed in range(8))

    def get_next(self):
        return next(self._items, None)


@pytest.mark.slow
@pytest.mark.parametrize("make", [small_cnn, small_transformer])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
def test_models_from_onnx_runtimes_quantiser(make, form, weights, tmp_path, kernels):
    (model, layers), path = make(), tmp_path / "quantised.onnx"
    settings = {"weight_type": quantization.QuantType[weights], "reduce_range": weights == "QInt8"}
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, **settings)
    else:
        kinds = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
        layout = quantization.QuantFormat[form]
        quantization.quantize_static(model, path, Calibration(model), layout, **kinds, **settings)
    quantised = onnx.load(path)
    run = rushlight.export(quantised).compile()
    for sizes in {"b": 1, "n": 4}, {"b": 3, "n": 14}:
        inputs = random_inputs(quantised, sizes, seed=99)
        (ours,), (expected,) = run(**inputs).values(), by_onnx_runtime(quantised, inputs)
        # A value that is rounded the other way moves those after it by a level or two of 255.
        assert np.abs(ours - expected).max() <= 3 * np.ptp(expected) / 255
    lines = products(kernels())
    assert sum("in panels of" in line and "; by " in line for line in lines) >= layers
    # A sum whose length has no bound might not fit in 32 bits.
    assert all("; by " in line or "over r0 < n " in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("is_symmetric", [True, False])
def test_models_from_onnx_runtimes_four_bit_quantiser(form, is_symmetric, kernels):
    tool = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    text = "(int64[b, n] ids) => (float[b, n, 96] y) { x = Gather(table, ids) y = MatMul(x, w) }"
    model = model_of(text, table=normal(50, 128), w=normal(128, 96))
    for k, node in enumerate(model.graph.node):
        node.name = f"node{k}"
    layers = ("MatMul",) if form == "QDQ" else ("MatMul", "Gather")
    settings = {"quant_format": quantization.QuantFormat[form], "op_types_to_quantize": layers}
    quantiser = tool.MatMulNBitsQuantizer(
        model, block_size=32, is_symmetric=is_symmetric, **settings
    )
    quantiser.process()
    check(quantiser.model.model, *CALLS)
    assert_no_float_matrix(kernels(), 128 * 96)
    assert any("in panels of" in line for line in products(kernels()))


@pytest.mark.slow
def test_every_gguf_format_decodes_as_the_reference_does():
    from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

    nodes, inputs = [], {}
    for k, (name, number) in enumerate(GGUF_FORMATS.items()):
        elements, size = GGUF_BLOCK_SIZES[number]
        settings = f'format = "{name}", shape = [3, {2 * elements}], output_dtype = 1'
        nodes.append(f"y{k} = DequantizePacked<{settings}>(x{k})")
        inputs[f"x{k}"] = levels("u1", 6 * size)
    takes = ", ".join(f"uint8[{x.size}] {name}" for name, x in inputs.items())
    gives = ", ".join(f"float[] y{k}" for k in range(len(nodes)))
    model = model_of(f"({takes}) => ({gives}) {{ {' '.join(nodes)} }}", opset=29)
    with np.errstate(all="ignore"):
        check(model, inputs, oracle=by_reference, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("node", "error", "message"),
    [
        ("QuantizeLinear<output_dtype = 3>(x, s, w)", InputError, "not the type of the zero point"),
        ("QuantizeLinear(x, s)", InputError, "suits no blocks"),
        (
            "com.microsoft.MatMulNBits<K = 32, N = 3, block_size = 32>(x, w, s)",
            InputError,
            "3 rows",
        ),
        (
            "com.microsoft.MatMulNBits<K = 32, N = 2, block_size = 32, bits = 3>(x, w, s)",
            UnsupportedError,
            "weights of 3 bits",
        ),
    ],
)
def test_bad_layers_are_named(node, error, message):
    text = f"(float[n, 32] x) => (float[] y) {{ y = {node} }}"
    with pytest.raises(error, match=message):
        rushlight.export(model_of(text, s=scales(2, 1), w=levels("u1", 2, 1, 16)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2,), (2, 20)], ids=["by tensor", "by channel"])
def test_a_quantised_lstm_is_the_float_one_of_its_weights(shape):
    generator, stored, restored = np.random.default_rng(0), {}, {}
    for name, depth in (("w", 3), ("r", 5)):
        levels = generator.integers(0, 256, (2, depth, 20), np.uint8)
        scale = generator.uniform(0.002, 0.004, shape).astype(np.float32)
        zero = np.full(shape, 120, np.uint8)
        stored |= {name: levels, f"{name}s": scale, f"{name}z": zero}
        restored[name] = ((levels - np.float32(120)) * scale.reshape(2, 1, -1)).swapaxes(1, 2)
    text = (
        '(float[n, b, 3] x) => (y, h, c) { y, h, c = %s<hidden_size=5, direction="bidirectional">'
    )
    operands = "(x, w, r, , , , , , ws, wz, rs, rz) }"
    model = model_of(text % "com.microsoft.DynamicQuantizeLSTM" + operands, **stored)
    plain = model_of(text % "LSTM" + "(x, w, r) }", **restored)
    calls = {"n": 1, "b": 1}, {"n": 6, "b": 3}
    check(model, *calls, oracle=lambda _, inputs: by_onnx_runtime(plain, inputs))
    check(model, *calls, atol=0.02)  # ONNX Runtime rounds the input and the states to 8 bits.
