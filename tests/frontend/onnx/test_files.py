"""Bad files, external data, old opsets, and names that are not identifiers."""

import html.parser
import json
import pickle
import shutil
import subprocess

import numpy as np
import onnx
import pytest
import safetensors.numpy
from consumers import consumer
from fuzzing import onnx_files
from onnx import TensorProto, helper, numpy_helper
from onnx_models import assert_same, model_of

import rushlight
from rushlight import InputError, UnsupportedError
from rushlight.ir.parse import parse_graph

RANDOM = np.random.default_rng(0)
WEIGHT, X = RANDOM.standard_normal((32, 32), "f4"), RANDOM.standard_normal((3, 32), "f4")
POINTER = "version https://git-lfs.github.com/spec/v1\n"


def linear():
    return model_of("(float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=WEIGHT)


def assert_is_linear(source):
    assert_same(rushlight.export(source).compile("reference")(X)["y"], X @ WEIGHT)


def refusal(source, kind=InputError):
    with pytest.raises(kind) as caught:
        rushlight.export(source)
    (line,) = str(caught.value).splitlines()
    return line


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "an empty file"),
        (POINTER.encode(), "git lfs pull"),
        (b"<!doctype html><title>Not found</title>", "damaged or cut short, or is no ONNX model"),
        (linear().SerializeToString()[:2000], "cut short"),
        (linear().SerializeToString()[:2], "cut short"),
        (linear().SerializeToString().replace(b"MatMul", b"Mat\xff\xfel"), "not UTF-8"),
    ],
    ids=range(6),
)
def test_a_bad_file_gets_one_line(content, message, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content)
    assert message in refusal(path) and str(path) in refusal(path)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "folder").mkdir()
    onnx.save(
        linear(), path := tmp_path / "folder/a.onnx", save_as_external_data=True, location="w"
    )
    return path


def relocate(path, **entries):
    model = onnx.load(path, load_external_data=False)
    del (listed := model.graph.initializer[0].external_data)[:]
    listed.extend(onnx.StringStringEntryProto(key=k, value=str(x)) for k, x in entries.items())
    path.write_bytes(model.SerializeToString())
    return path


def link(path, target):
    try:
        path.symlink_to(target)
    except OSError:
        pytest.skip("this user may not make links")


def test_external_data_loads_from_another_working_folder_or_a_subfolder(path, monkeypatch):
    monkeypatch.chdir(path.parents[1])
    assert_is_linear("folder/a.onnx")
    (path.parent / "data").mkdir()
    (path.parent / "data/w").write_bytes(b"pad" + WEIGHT.tobytes() + b"more")
    assert_is_linear(relocate(path, location="./data/w", offset=3))


def test_the_layout_of_the_hugging_face_cache_loads(path, tmp_path):
    blobs = path.parent.rename(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshots/0123/onnx").mkdir(parents=True)
    for name, digest in ("a.onnx", "1111"), ("w", "2222"):
        (blobs / name).rename(blobs / digest)
        link(snapshot / name, f"../../../blobs/{digest}")
    assert_is_linear(snapshot / "a.onnx")


def test_a_link_to_a_model_finds_the_data_beside_the_model(path, tmp_path):
    link(tmp_path / "latest.onnx", path)
    assert_is_linear(tmp_path / "latest.onnx")


def test_external_data_outside_the_folder_is_refused(path, tmp_path):
    outside = shutil.copy(path.with_name("w"), tmp_path / "outside")
    for location in ("../outside", "..\\outside", outside, "C:outside"):
        assert "within the model's folder" in refusal(relocate(path, location=location))
    link(path.with_name("file"), outside)
    link(path.with_name("up"), tmp_path)
    for location in ("file", "up/outside"):
        assert "leads out of the model's folder" in refusal(relocate(path, location=location))


def test_bad_external_data_gets_one_line(path):
    path.with_name("pointer").write_text(POINTER)
    for entries, message in [
        ({"location": "gone"}, "'gone', the external data of 'w', cannot be read: "),
        ({"location": "w", "offset": 1}, "is cut short: it has 4,096 bytes of 4,097"),
        ({"location": "pointer"}, "git lfs pull"),
        ({"location": "."}, "no ordinary file"),
        ({"location": "w", "length": 12}, "does not suit 4,096 bytes"),
        ({"location": "w", "offset": "x"}, "an offset or a length"),
        ({"location": "w\0"}, "no file's name"),
        ({}, "no file's name"),
    ]:
        assert message in refusal(relocate(path, **entries))


def test_a_proto_needs_its_external_data_loaded(path):
    assert "Pass the model's path" in refusal(onnx.load(path, load_external_data=False))
    assert_is_linear(onnx.load(path))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y) y = Neg(a)", "nothing gives a value to"),
        ("y = Neg(x) y = Abs(x)", "'y' is given a value more than once"),
        ("y = Neg(x, x)", "has input size 2"),
        ("y = Softmax<axis = 1.5>(x)", "Mismatched attribute type"),
        ("y = Concat(x, x)", "Required attribute 'axis' is missing"),
    ],
)
def test_a_broken_graph_gets_one_line(body, message):
    assert message in refusal(model_of(f"(float[2] x) => (y) {{ {body} }}"))


def test_a_function_may_not_call_itself():
    text = """(float[2] x) => (y) { y = com.microsoft.F(x) }
        <domain: "com.microsoft"> F (a) => (b) { b = com.microsoft.F(a) }"""
    assert "'F' calls itself" in refusal(model_of(text))


def test_one_error_lists_every_missing_op():
    model = model_of("""(float[2] x, bool c) => (z) {
        [first] a = com.microsoft.One(x)
        [second] b = com.microsoft.Two(a)
        z = If(c) <then_branch = yes () => (p) { [inner] p = com.microsoft.Three(b) },
                   else_branch = no () => (q) { [other] q = Four(x) }> }""")
    with pytest.raises(UnsupportedError) as caught:
        rushlight.export(model)
    assert {*str(caught.value).split("\n  ")} >= {
        "com.microsoft.One (opset 1), at <node 'first'>",
        "com.microsoft.Two (opset 1), at <node 'second'>",
        "com.microsoft.Three (opset 1), at <node 'inner'>",
        "Four (opset 21), at <node 'other'>",
    }


@pytest.mark.parametrize("rows", [3, "n"])
def test_an_old_opset_is_converted(rows):
    text = f"""(float[{rows}, 8, 4] x) => (float[{rows}, 32] y) {{
        a = Add<broadcast = 1, axis = 1>(x, bias)
        b = PRelu<consumed_inputs = [0, 0]>(a, bias)
        c = Reshape<shape = [0, 32]>(b)
        d = Gemm<broadcast = 1, transB = 1>(c, w, row)
        y = Dropout<is_test = 1>(d) }}"""
    model = model_of(text, opset=4, w=WEIGHT, bias=(bias := WEIGHT[0, :8]), row=WEIGHT[1])
    before, a = model.SerializeToString(), X + bias.repeat(4)
    result = rushlight.export(model).compile("reference")(X.reshape(3, 8, 4))["y"]
    assert_same(result, np.where(a < 0, a * bias.repeat(4), a) @ WEIGHT.T + WEIGHT[1])
    assert model.SerializeToString() == before


def test_a_program_specialises_pickles_and_runs_on_triton_and_leaves_the_proto_alone():
    before = (model := linear()).SerializeToString()
    program = rushlight.export(model)
    run = pickle.loads(pickle.dumps(program.specialize(x=X).compile()))
    assert str(run.signature) == "(x: float32[3, 32]) -> (y: float32[3, 32])"
    assert_same(run(X)["y"], X @ WEIGHT)
    assert rushlight.verify(program, (X,), "reference")
    assert model.SerializeToString() == before
    pytest.importorskip("triton")
    assert_same(program.compile("triton")(X)["y"], X @ WEIGHT)


ODD = "\"'\n\r*/ /* \\ <script>é\u2028../%s{}\0??/"


def oddly_named():
    x, other, weight, y, z = (f"{word}{ODD}" for word in ("", "\n", "w", "y", "y "))
    inputs = [helper.make_tensor_value_info(k, TensorProto.FLOAT, [ODD, 32]) for k in (x, other)]
    nodes = [
        helper.make_node("MatMul", [x, weight], [y], ODD),
        helper.make_node("Cast", [other], ["index"], ODD * 2, to=TensorProto.INT64),
        helper.make_node("Gather", [weight, "index"], [z], ODD * 3),
    ]
    outputs = map(helper.make_empty_tensor_value_info, (y, z))
    graph = helper.make_graph(
        nodes, ODD, inputs, outputs, [numpy_helper.from_array(WEIGHT, weight)]
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return model, {x: X, other: X}, {y: X @ WEIGHT, z: WEIGHT[X.astype(int)]}


def test_names_stay_text_in_the_graph_and_in_files(tmp_path):
    model, inputs, expected = oddly_named()
    program = rushlight.export(model)
    assert str(parse_graph(str(program))) == str(program)
    program.compile().save(tmp_path / "a.rush")
    results = rushlight.load(tmp_path / "a.rush")(**inputs)
    assert [*results] == [*expected]
    assert_same([*results.values()], [*expected.values()])
    program.save_mlir(tmp_path / "a.mlir", "linalg")
    assert [*safetensors.numpy.load_file(tmp_path / "a.safetensors")] == [f"w{ODD}"]
    assert {x.name for x in tmp_path.iterdir()} == {"a.rush", "a.mlir", "a.safetensors"}


@pytest.mark.slow
def test_names_stay_text_in_mlir(dialect):
    model, inputs, expected = oddly_named()
    text = rushlight.export(model).to_mlir(dialect)
    assert_same(consumer(text, dialect)(*inputs.values()), [*expected.values()])


@pytest.mark.slow
def test_names_stay_text_in_c_triton_and_html(tmp_path):
    model, inputs, expected = oddly_named()
    (program := rushlight.export(model)).save_object(tmp_path / "a.o")
    flags = "-fsyntax-only", "-Wall", "-Werror", "-std=c99", "-xc"
    subprocess.run(["cc", *flags, tmp_path / "a.h"], check=True)
    assert_same([*program.compile("triton")(**inputs).values()], [*expected.values()])
    explanation = rushlight.explain(program, (*inputs.values(),))
    explanation.save_html(tmp_path / "a.html")
    tags, parser = [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed((tmp_path / "a.html").read_text())
    assert "table" in tags and "script" not in tags
    assert str(explanation).replace("\n", "").isprintable() and json.dumps(explanation.to_dict())


def test_a_damaged_model_compiles_or_is_refused(tmp_path):
    for seed in range(120):
        onnx_files.check(seed, onnx_files.small_models(), tmp_path)
