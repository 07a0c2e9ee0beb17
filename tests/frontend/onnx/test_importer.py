"""Shape arithmetic, symbols, functions, and the ops that every model has."""

import numpy as np
import onnx
import pytest
from onnx_models import assert_same, by_onnx_runtime, by_reference, check, model_of

import rushlight
from rushlight.frontend.onnx.functions import has_body
from rushlight.frontend.onnx.registry import rule_for
from rushlight.loops.nests import AttentionNest


def outputs_of(inputs, *expressions, opset=21, prelude="", **weights):
    """A model with an output for each expression."""
    nodes = " ".join(f"y{k} = {x}" for k, x in enumerate(expressions))
    names = ", ".join(f"y{k}" for k in range(len(expressions)))
    return model_of(f"({inputs}) => ({names}) {{ {prelude} {nodes} }}", opset, **weights)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_pointwise_ops():
    unary = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal"
    unary += " Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh Mish Gelu Elu Selu"
    unary += " Celu HardSigmoid HardSwish LeakyRelu ThresholdedRelu Shrink IsNaN IsInf Identity"
    binary = "Add Sub Mul Div Pow Max Min Sum Mean PRelu Equal Less LessOrEqual Greater Mod<fmod=1>"
    model = outputs_of(
        "float[n, 5] x, float[5] w, int32[n, 1] k, uint8[n] u",
        *(f"{op}(x)" for op in unary.split()),
        *(f"{op}(x, w)" for op in [*binary.split(), "GreaterOrEqual"]),
        *(f"{op}(k, odd)" for op in ("Div", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor")),
        *(f"{op}(p, q)" for op in ("And", "Or", "Xor")),
        *(
            "Not(p)",
            "BitwiseNot(k)",
            "Where(p, x, w)",
            "Pow(x, k)",
            "Pow(odd, k)",
            "Clip(x, , top)",
        ),
        *('BitShift<direction="LEFT">(u, u)', "Cast<to=6>(x)", "CastLike(k, x)"),
        prelude="p = Less(x, w) q = Cast<to=9>(k)",
        odd=np.array([-3, 2, 5], np.int32),
        top=np.float32(0.5),
    )
    check(model, {"n": 1}, {"n": 37}, rtol=1e-4)


def test_movement_reductions_and_products():
    reductions = "Sum Prod Max Min Mean L1 L2 SumSquare LogSumExp"
    model = outputs_of(
        "float[n, m, 4] x, int64[n] k",
        *(f"Reduce{op}<keepdims={k % 2}>(x, one)" for k, op in enumerate(reductions.split())),
        *(f"{op}<axis=1>(x)" for op in ("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "Flatten")),
        *("ArgMin<select_last_index=1>(k)", "CumSum<exclusive=1, reverse=1>(x, axis)", "Size(x)"),
        *("Slice(x, minus, never, one, back)", "Slice(x, back, far, one)", "Tile(x, times)"),
        *(
            "Gather<axis=2>(x, k)",
            "Gather<axis=1>(x, minus)",
            "Transpose(x)",
            "Concat<axis=1>(x, x)",
        ),
        *("MatMul(x, w)", "MatMul(x, v)", "MatMul(x, t)", "Gemm<transB=1, alpha=0.5>(a, w, v)"),
        *("Identity(a)", "Identity(right)", "LayerNormalization(x, v, v)", "Squeeze(u, one)"),
        prelude="""t = Transpose<perm=[0, 2, 1]>(x) a = Reshape(x, rows) u = Unsqueeze(x, one)
            left, right = Split<axis=1, num_outputs=2>(x)""",
        one=[1],
        axis=1,
        minus=[-1],
        back=[-2],
        never=[-(2**63)],
        far=[2**62],
        times=[2, 1, 3],
        rows=[-1, 4],
        w=floats(4, 4),
        v=floats(4),
    )
    check(model, {"n": 1, "m": 2}, {"n": 3, "m": 9})


def test_shape_arithmetic_becomes_sizes():
    model = outputs_of(
        "float[batch, length, 6] x",
        *(
            "Reshape(x, heads)",
            "Expand(row, wide)",
            "Slice(x, zero, half, one)",
            "Range(o, n, step)",
        ),
        "ConstantOfShape(third)",
        prelude="""s = Shape(x) n = Gather(s, step) l = Unsqueeze(n, zero) b = Slice(s, zero, one)
            heads = Concat<axis=0>(b, l, two, any) asked = Concat<axis=0>(b, any, l)
            is_any = Equal(asked, any) wide = Where(is_any, one, asked) half = Div(l, two)
            f = Cast<to=1>(l) g = Div(f, three) c = Ceil(g) third = Cast<to=7>(c)""",
        zero=[0],
        one=[1],
        two=[2],
        any=[-1],
        o=0,
        step=1,
        three=np.float32(3),
        row=floats(1, 5, 1),
    )
    text = str(check(model, {"batch": 1, "length": 1}, {"batch": 3, "length": 7}))
    assert "as_size" not in text and "size_value" not in text
    assert "f32[batch, length, 2, 3]" in text and "f32[(length + 2) // 3]" in text


def test_an_input_that_decides_a_shape_is_an_unbacked_size():
    model = outputs_of(
        "float[n, 6] x, int64[2] shape, int64[1] end",
        *("Reshape(x, shape)", "Slice(x, zero, end)", "ConstantOfShape(count)"),
        prelude="count = Abs(end)",
        zero=[0],
    )
    calls = [(2, [3, 4], 1), (4, [-1, 8], -1), (5, [0, -1], 9)]
    check(model, *({"n": n, "shape": np.array(s), "end": np.array([e])} for n, s, e in calls))
    with pytest.raises(rushlight.InputError, match="do not fit"):
        rushlight.export(model).compile()(floats(2, 6), np.array([5, 5]), np.array([1]))


def test_an_input_that_decides_axes_needs_an_example_and_must_keep_to_it():
    model = outputs_of("float[n, 3] x, int64[1] axes", "ReduceSum<keepdims=0>(x, axes)")
    with pytest.raises(rushlight.UnsupportedError, match="comes from axes"):
        rushlight.export(model)
    run = rushlight.export(model, kwargs={"axes": np.array([1])}).compile()
    assert_same(run(floats(4, 3), np.array([1]))["y0"], floats(4, 3).sum(1))
    with pytest.raises(RuntimeError, match=r"exported for axes = \[1\]"):
        run(floats(4, 3), np.array([0]))


def test_dimensions_that_must_be_equal_become_one_and_a_cache_may_be_empty():
    model = outputs_of(
        "float[a, n] x, float[b, n] y, float[a, past] cache",
        "Add(x, y)",
        "Concat<axis=1>(cache, x)",
    )
    program = check(model, {"a": 2, "b": 2, "n": 3, "past": 0}, {"a": 1, "b": 1, "n": 2, "past": 4})
    assert [x.shape for x in program.compile().signature.arguments][:2] == [("a", "n")] * 2


def test_dynamic_shapes_fixes_a_dimension_or_gives_its_range():
    model = outputs_of("float[batch, length] x", "Relu(x)")
    run = rushlight.export(model, dynamic_shapes={"batch": 2, "length": (0, 8)}).compile()
    assert run(floats(2, 0))["y0"].shape == (2, 0)
    with pytest.raises(rushlight.InputError, match="at most 8"):
        run(floats(2, 9))
    with pytest.raises(rushlight.InputError, match="names 'size'"):
        rushlight.export(model, dynamic_shapes={"size": 2})


def test_attributes_of_old_opsets_that_later_became_inputs():
    model = outputs_of(
        "float[n, 3, 4] x",
        *("Slice<starts=[1], ends=[3], axes=[2]>(x)", "Clip<min=-0.5, max=0.25>(x)", "Softmax(x)"),
        *("ReduceSum<axes=[0, 2]>(x)", "Unsqueeze<axes=[1]>(x)"),
        opset=9,
    )
    check(model, {"n": 1}, {"n": 5})


def test_a_models_own_functions_take_their_attributes():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "mine" : 1]>
        model (float[n] x) => (y, z) { y = mine.leak<slope=0.5>(x) z = mine.leak(x) }
        <domain: "mine", opset_import: ["" : 21]>
        leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
    """)
    check(model, {"n": 2}, {"n": 9})


def test_a_half_power_of_minus_infinity():
    model = outputs_of("float[n] x", "Pow(x, half)", half=np.float32(0.5))
    check(model, {"n": 3, "x": np.array([-np.inf, -1, 4], np.float32)})


def test_bad_indices_and_divisors_raise():
    model = outputs_of("float[n] x, int64[2] k", "Gather(x, k)", "Div(k, k)")
    run = rushlight.export(model).compile()
    assert_same([*run(floats(3), np.array([-3, 2])).values()], [floats(3)[[0, 2]], np.ones(2, int)])
    with pytest.raises(IndexError, match="y0"):
        run(floats(3), np.array([3, 1]))
    with pytest.raises(ZeroDivisionError, match="y1"):
        run(floats(3), np.array([0, 1]))


def test_a_log_probability_near_zero_keeps_its_digits_when_written_out_too():
    prelude = "m = ReduceMax(x, one) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, one) l = Log(s)"
    model = outputs_of("float[n, 3] x", "LogSoftmax(x)", "Sub(d, l)", prelude=prelude, one=[1])
    x = np.array([[0, -20, -20], [5, 5, -np.inf]], np.float32)
    for found in rushlight.export(model).compile()(x).values():
        assert_same(found, by_reference(model, {"x": x})[0], atol=0)


def test_layers_that_are_written_out_make_the_kernels_of_the_fused_ops(loop_programs):
    attention = """q = MatMul(x, w) t = Transpose<perm=[0, 1, 3, 2]>(q) s = MatMul(q, t)
        d = Div(s, two) p = Softmax(d) a = MatMul(p, q) h = MatMul(a, w)"""
    written = """m = ReduceMean(h, last) c = Sub(h, m) c2 = Pow(c, two) v = ReduceMean(c2, last)
        ve = Add(v, eps) r = Sqrt(ve) z = Div(c, r) g = Mul(z, gain)
        e = Div(g, root) f = Erf(e) f1 = Add(f, unit) gf = Mul(g, f1) y = Div(gf, two)"""
    scalars = {"two": 2, "eps": 1e-5, "root": 2**0.5, "unit": 1}
    weights = {k: np.float32(x) for k, x in scalars.items()} | {"last": [-1], "gain": floats(16)}
    kernels = []
    for layers in (written, "g = LayerNormalization(h, gain) y = Gelu(g)"):
        text = f"(float[b, 2, n, 16] x) => (y) {{ {attention} {layers} }}"
        model = model_of(text, w=floats(16, 16) / 4, **weights)
        check(model, {"b": 1, "n": 9}, {"b": 2, "n": 40}, oracle=by_onnx_runtime, atol=1e-4)
        kernels.append([type(x.nests[0]) for x in loop_programs[-1].steps])
    assert kernels[0] == kernels[1] and AttentionNest in kernels[0]


def test_attention_with_pytorchs_guard_against_nan_is_recognised(loop_programs):
    text = """(float[2, n, 8] q, float[2, 8, n] k, float[2, n, 8] v, float[n, n] mask) => (y) {
        s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) bad = IsNaN(p) w = Where(bad, zero, p)
        y = MatMul(w, v) }"""
    mask, values = floats(9, 9), floats(2, 9, 8)
    mask[3], mask[4, 0], values[1, 2, 5] = -np.inf, np.nan, np.inf
    check(model_of(text, zero=np.float32(0)), {"n": 20}, {"n": 9, "mask": mask, "v": values})
    assert any(isinstance(x.nests[0], AttentionNest) for x in loop_programs[-1].steps)


def test_the_phase_of_a_negative_constant_is_plus_pi():
    text = """(float[n, 4, 1] x) => (y) {
        f = DFT(x) re = Gather<axis=2>(f, o) im = Gather<axis=2>(f, l) q = Div(im, re) a = Atan(q)
        up = Add(a, pi) down = Sub(a, pi) above = Greater(im, zero) left = Less(re, zero)
        turned = Where(above, up, down) y = Where(left, turned, a) }"""
    run = rushlight.export(
        model_of(text, o=0, l=1, zero=np.float32(0), pi=np.float32(np.pi))
    ).compile()
    x = np.array([[-1, -1, -1, -1], [0, 1, 2, 4]], np.float32)
    assert_same(run(x[..., None])["y"], np.angle(np.fft.fft(x) + 0j).astype(np.float32))


def test_the_phase_of_an_empty_bin_is_no_nan():
    prelude = "f = DFT(x) re = Gather<axis=2>(f, o) im = Gather<axis=2>(f, l) q = Div(im, re)"
    model = outputs_of(
        "float[n, 4, 1] x", "Atan(q)", "Atan(r)", prelude=f"{prelude} r = Div(x, x)", o=0, l=1
    )
    run = rushlight.export(model).compile()
    phases, others = run(np.array([[1, 1, 1, 1], [0, 1, 2, 4]], np.float32)[..., None]).values()
    assert_same(phases, np.arctan(np.array([[0] * 4, [0, -1.5, 0, 1.5]], np.float32)))
    assert np.isnan(others[1, 0, 0])


def test_depth_and_space_trade_places():
    model = outputs_of(
        "float[n, 8, h, w] x",
        *(f'DepthToSpace<blocksize=2, mode="{mode}">(x)' for mode in ("DCR", "CRD")),
        "SpaceToDepth<blocksize=2>(x)",
        opset=11,
    )
    check(model, {"n": 1, "h": 2, "w": 2}, {"n": 2, "h": 4, "w": 6})


def test_an_op_that_the_newest_opset_has_is_served_in_every_older_one():
    """ONNX's node tests have only the newest, in which an op may have become a function."""

    def is_served(name, opset):
        schema = onnx.defs.get_schema(name, opset)
        return bool(rule_for("", name, opset)) or has_body(schema)

    newest = onnx.defs.onnx_opset_version()
    older = (x for x in onnx.defs.get_all_schemas_with_history() if not (x.domain or x.deprecated))
    assert not [
        (x.name, x.since_version)
        for x in older
        if is_served(x.name, newest) and not is_served(x.name, max(x.since_version, 7))
    ]


def test_attention_in_float16_with_rows_masked_is_recognised(loop_programs):
    text = """(float16[2, n, 8] q, float16[2, 8, n] k, float16[2, n, 8] v, bool[n, 1] rows) => (y) {
        s = MatMul(q, k) p = Softmax(s) w = Where(rows, zero, p) y = MatMul(w, v) }"""
    model = model_of(text, zero=np.float16(0))
    check(model, {"n": 20}, {"n": 9}, oracle=by_reference, rtol=4e-3, atol=4e-3)
    assert any(isinstance(x.nests[0], AttentionNest) for x in loop_programs[-1].steps)
