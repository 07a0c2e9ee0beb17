"""Indexing, Einsum, recurrent layers, random ops and the classical ops, against other runtimes."""

import numpy as np
import pytest
from onnx import helper
from onnx_models import by_reference, check, model_of

import rushlight

slow = pytest.mark.slow


def test_gathers_and_scatters():
    model = model_of(
        """(float[n, m] x, int64[n, 2] i, int32[2, m] j, float[n, 2] u, float[n] v) => (
            float[n, 2] a, float[2, m] b, float[n] c, float[n, m] d, float[n, m] e, float[n, m] f,
            float[n, 2] g) {
        back = Sub(i, two)
        a = GatherElements<axis=-1>(x, back)
        b = GatherElements(x, j)
        c = GatherND(x, back)
        d = ScatterElements<axis=1, reduction="add">(x, back, u)
        e = ScatterND<reduction="max">(x, i, v)
        row = Slice(x, first, second)
        f = ScatterND(x, place, row)
        tuples = Unsqueeze(i, third)
        g = GatherND<batch_dims=1>(x, tuples)
    }""",
        two=2,
        first=[0],
        second=[1],
        third=[2],
        place=[[-1]],
    )
    run = check(model, {"n": 3, "m": 4}, {"n": 9, "m": 3}).compile()
    x, j = np.ones((3, 4), "f"), np.zeros((2, 4), "i4")
    with pytest.raises(IndexError, match="out of range"):
        run(x, np.full((3, 2), 3), j, x[:, :2], x[0, :3])


@slow
def test_sizes_that_depend_on_data():
    model = model_of("""(float[n, m] x, int64[n, 2] i, bool[m] keep, int64[1] k) => (
            int64[2, p] a, float[n, q] b, int64[r, 2] c, int64[r] d, int64[n] e, int64[r] f,
            int64[s] g, int64[t] h, float[k, m] top, int64[k, m] at) {
        a = NonZero(i)
        b = Compress<axis=1>(x, keep)
        c, d, e, f = Unique<axis=0>(i)
        g, unused, h = Unique<sorted=0>(i)
        top, at = TopK<axis=0, largest=0>(x, k)
    }""")
    check(model, {"n": 30, "m": 5, "k": np.array([4])}, {"n": 3, "m": 8, "k": np.array([3])})


@slow
def test_masks_and_reversal():
    model = model_of(
        """(float[n, m] x, int64[n] i, int64 k) => (
            float[m, n] a, float[n, m] b, float[n, m] c, int32[n, m] d, float[n, m] e) {
        depth = Shape<start=1>(x)
        back = Sub(i, k)
        a = OneHot<axis=0>(back, depth, values)
        b = Trilu(x, k)
        c = Trilu<upper=0>(x)
        d = EyeLike<k=-1, dtype=6>(x)
        e = ReverseSequence<batch_axis=0, time_axis=1>(x, i)
    }""",
        values=np.float32([-1, 2]),
    )
    check(model, {"n": 7, "m": 4, "k": np.array(2)}, {"n": 3, "m": 9})


@slow
def test_tensor_scatter():
    model = model_of(
        """(float[b, 2, n, 3] cache, float[b, 2, m, 3] new, int64[b] at) => (
            float[b, 2, n, 3] x, float[b, 2, n, 3] y) {
        x = TensorScatter(cache, new, at)
        late = Mul(at, three)
        y = TensorScatter<mode="circular">(cache, new, late)
    }""",
        opset=24,
        three=3,
    )
    check(model, {"b": 2, "n": 5, "m": 3}, {"b": 3, "n": 4, "m": 1}, oracle=by_reference)


@slow
def test_einsum_and_det():
    products = {
        "bij,bjk->bik": "x, y",
        "...ij,...jk": "x, y",
        "bij,bjk,bik->b": "x, y, x",
        "bij,bkk->kjbi": "x, y",
        "bij,cjk->c": "x, y",
        "bij,bij->bji": "x, x",
    }
    nodes = (f'z{k} = Einsum<equation="{x}">({y})' for k, (x, y) in enumerate(products.items()))
    model = model_of(f"""(float[b, n, 4] x, float[b, 4, 4] y, float[1, n, n] s) => (
            {", ".join(f"z{k}" for k in range(len(products)))}, spread, d, e) {{
        {" ".join(nodes)}
        spread = Einsum<equation="...ii,...ij->...j">(s, x)
        d = Det(y)
        e = Det(s)
    }}""")
    check(model, {"b": 2, "n": 3}, {"b": 5, "n": 7}, oracle=by_reference, rtol=1e-4, atol=1e-4)


def test_einsum_makes_no_outer_product():
    model = model_of("""(float[64, 65] a, float[66, 67] b, float[65, 66] c) => (float[64, 67] y) {
        y = Einsum<equation="ij,kl,jk->il">(a, b, c)
    }""")
    assert str(rushlight.export(model)).count("matmul(") == 2


def recurrent(op, gates, settings, extras="", directions=2, steps="n"):
    shapes = {"w": (gates * 6, 5), "r": (gates * 6, 6), "bias": (gates * 12,), "p": (18,)}
    draw = np.random.default_rng(0).standard_normal
    state = f"float[{directions}, b, 6]"
    return model_of(
        f"""(float[{steps}, b, 5] x, int32[b] lengths, {state} h, {state} c)
                => (y, last{", cell" * (op == "LSTM")}) {{
            y, last{", cell" * (op == "LSTM")} = {op}<hidden_size=6, {settings}>(x, w, r{extras})
        }}""",
        **{name: draw((directions, *shape)).astype("f") / 2 for name, shape in shapes.items()},
    )


BOTH = 'direction="bidirectional"'
ODD = (
    'activations=["HardSigmoid", "Elu", "Softsign", "Sigmoid", "ScaledTanh", "LeakyRelu"],'
    " activation_alpha=[0.3, 0.8, 0.9, 0.1], activation_beta=[0.4, 1.2]"
)
LAYERS = [
    ("LSTM", 4, BOTH, ", bias"),
    ("LSTM", 4, f"{BOTH}, clip=0.8, {ODD}", ", bias, lengths, h, c, p"),
    ("LSTM", 4, 'direction="reverse", input_forget=1', "", 1, 4),
    ("GRU", 3, f"{BOTH}, linear_before_reset=1", ", bias, lengths, h"),
    ("GRU", 3, "clip=0.5", ', bias, "", h', 1),
    ("RNN", 1, f'{BOTH}, activations=["Softsign", "Tanh"]', ", bias, lengths, h"),
]


@pytest.mark.parametrize(
    "layer", [("LSTM", 4, "layout=0", ", bias", 1), *(pytest.param(x, marks=slow) for x in LAYERS)]
)
def test_recurrent_layers(layer):
    calls = {"n": 40, "b": 3, "lengths": np.int32([40, 0, 17])}, {"n": 2, "b": 1}
    check(recurrent(*layer), *calls, atol=1e-4)


@slow
def test_random_ops_have_their_distributions():
    model = model_of(
        """(float[n] x, bool training) => (a, b, c, d, e, kept, f, fixed) {
        a = RandomNormalLike<mean=1.0, scale=2.0>(x)
        b = RandomUniformLike<low=-1.0, high=5.0, dtype=11>(x)
        c = RandomNormal<shape=[100, 200]>()
        d = Multinomial<sample_size=20000>(logits)
        e, kept = Dropout(x, ratio, training)
        f = Bernoulli(x)
        fixed = RandomUniform<shape=[20000], seed=1.5>()
    }""",
        logits=np.log(np.float32([[1, 3]])) + 100,
        ratio=np.float32(0.25),
    )
    run, x = rushlight.export(model).compile(), np.full(20000, 0.75, "f")
    first, second = run(x, np.array(True)), run(x[:9], np.array(False))
    coin = 0.75, 0.433
    expected = (1, 2), (2, 3**0.5), (0, 1), coin, coin, coin, coin, (0.5, 12**-0.5)
    np.testing.assert_allclose([(y.mean(), y.std()) for y in first.values()], expected, atol=0.08)
    np.testing.assert_array_equal(first["e"], first["kept"])
    np.testing.assert_array_equal(second["e"], x[:9])
    assert (first["fixed"] == second["fixed"]).all()
    assert (first["c"] != second["c"]).any()


@slow
def test_optimisers_and_preprocessors():
    training = "ai.onnx.preview.training"
    model = model_of(
        f"""(float[n, 3] x, float[n, 3] g, int64 t, int64[m] i)
            => (a, b, c, d, e, f, h, j, k, l, p) {{
        s = Abs(g)
        a, b = {training}.Adagrad<decay_factor=0.1, norm_coefficient=0.1>(rate, t, x, g, s)
        c, d, e = {training}.Adam<alpha=0.9, beta=0.5, epsilon=0.01>(rate, t, x, g, x, s)
        f, h = {training}.Momentum<alpha=0.9, beta=0.5, mode="nesterov", norm_coefficient=0.1>(
            rate, t, x, g, s)
        j = ai.onnx.ml.Binarizer<threshold=0.5>(x)
        k = ai.onnx.ml.ArrayFeatureExtractor(x, i)
        l = ai.onnx.ml.Scaler<offset=[1.0, 2.0, 3.0], scale=[2.0, 0.5, 1.0]>(x)
        p = ai.onnx.ml.Normalizer<norm="L2">(x)
    }}""",
        rate=np.float32(0.1),
    )
    model.opset_import.extend(helper.make_opsetid(name, 1) for name in (training, "ai.onnx.ml"))
    calls = {"n": 2, "m": 4, "t": np.array(0)}, {"n": 5, "m": 1, "t": np.array(3)}
    check(model, *calls, oracle=lambda *x: [y.astype("f") for y in by_reference(*x)])
