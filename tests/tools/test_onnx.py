"""The command, `verify` and `explain` on ONNX models."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx_models import assert_same, by_onnx_runtime, model_of

import rushlight
from rushlight import InputError, UnsupportedError, ops
from rushlight.frontend.onnx import registry
from rushlight.loops import fuse
from rushlight.tools import ceilings
from rushlight.tools.command import main
from rushlight.tools.explain import measure
from rushlight.tools.onnx_calls import StandInWarning

RANDOM = np.random.default_rng(0)
INPUTS = {"input.1": RANDOM.standard_normal((5, 64), "f4"), "rows": np.array([4, 0, 2])}


def encoder():
    model = model_of(
        """(float[n, 64] "input.1", int64[m] rows) => (float[m, 64] picked) {
            product = MatMul("input.1", weight)
            bent = Tanh(product)
            picked = Gather(bent, rows)
        }""",
        weight=np.random.default_rng(1).standard_normal((64, 64), "f4") / 8,
    )
    for node in model.graph.node:
        node.name = f"/encoder/{node.op_type}"
    return model


def run(line, code=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(encoder(), "a.onnx", save_as_external_data=True, location="a.data")
    np.savez("inputs.npz", **INPUTS)
    np.savez("ordered.npz", *INPUTS.values())


@pytest.fixture
def unmeasured_roofline(monkeypatch):
    monkeypatch.setattr(measure, "_limit", measure._limit.__wrapped__)
    for name in ("flops", "bandwidth"):
        monkeypatch.setattr(ceilings, name, lambda _: 1e9)


def test_compile_run_and_bench():
    run("compile a.onnx -o a.rush")
    for inputs in ("inputs.npz", "ordered.npz"):
        run(f"run a.rush {inputs} -o out.npz")
        assert_same([np.load("out.npz")["output.picked"]], by_onnx_runtime(encoder(), INPUTS))
    assert json.loads(run("bench a.rush inputs.npz --seconds 0 --json").stdout)["calls"] == 3
    signature = "(input.1: float32[n, 64], rows: int64[m]) -> (picked: float32[m, 64])"
    assert str(rushlight.load("a.rush").signature) == signature


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("compile a.onnx -o a.data", 1, "it is the input"),
        ("compile gone.onnx -o a.onnx", 1, "it holds an ONNX model"),
        ("compile gone.onnx -o b", 1, "cannot read gone.onnx: No such file"),
        ("export a.onnx -d linalg -o b --keep aten.gelu", 1, "an ONNX model has none"),
        ("export a.onnx -d torch -o b", 3, "an ONNX model has none: choose linalg"),
        ("run a.onnx", 1, "rushlight compile a.onnx -o"),
        ("verify a.onnx inputs.npz ordered.npz", 1, "input.1 is given twice"),
    ],
)
def test_a_mistake_gets_one_line(line, code, message):
    (said,) = run(line, code).output.splitlines()
    assert said.startswith("rushlight: ") and message in said


def test_a_check_that_fails_in_the_model_is_no_bug():
    text = "(float[3] x, int64[1] shape) => (y) { y = Expand(x, shape) }"
    onnx.save(model_of(text), "b.onnx")
    np.savez("b.npz", np.ones(3, "f4"), np.array([2]))
    assert "cannot expand" in run("verify b.onnx b.npz --target reference", 1).output


def test_verify_with_quantisation():
    line = "verify a.onnx inputs.npz --quantize w8a8 --calibration ordered.npz --json"
    report = json.loads(run(line).stdout)
    assert report["checked"] == 3 and 0 < report["relative_error"] < 0.05
    assert [(x["name"], x["inputs"]) for x in report["layers"]] == [("weight", "fixed")]


def test_verify_takes_a_proto_or_its_program_and_makes_up_inputs():
    model = encoder()
    program = rushlight.export(model)
    model.graph.node[1].op_type = "Neg"  # The program is a snapshot.
    with pytest.warns(StandInWarning, match=r"x: f32\[1, 64\]") as caught:
        assert rushlight.verify(model_of("(float[n, 64] x) => (y) { y = Neg(x) }"), (), "reference")
    assert caught[0].filename == __file__
    verdict = rushlight.verify(program, kwargs=INPUTS, target="reference")
    assert "agree with ONNX's reference evaluator's, and so did 3 ops" in str(verdict)
    with pytest.raises(InputError, match="fails on made-up ones: an index is out of range"):
        rushlight.verify(program, target="reference")


def test_verify_refuses_a_program_whose_file_has_changed():
    program = rushlight.export("a.onnx")
    onnx.save(encoder(), "a.onnx")
    with pytest.raises(InputError, match=r"a.onnx has changed"):
        rushlight.verify(program, kwargs=INPUTS)


def test_verify_names_the_node_whose_rule_is_wrong(monkeypatch):
    monkeypatch.setitem(registry._TABLE, ("", "Tanh"), [])
    registry.rule("Tanh")(lambda x: ops.mul(ops.tanh(x), 1.001))
    verdict = rushlight.verify("a.onnx", (*INPUTS.values(),), "reference")
    assert (verdict.op, verdict.line) == ("Tanh", "<node '/encoder/Tanh'>")
    assert verdict.stage == "the op's rule" and "'bent' has" in verdict.difference


@pytest.mark.slow
def test_verify_blames_fusion(monkeypatch):
    model = model_of("(float[64, 64] x) => (a, b) { a = Tanh(x) t = Transpose(a) b = Add(a, t) }")
    monkeypatch.setattr(fuse, "_is_legal", lambda *_: True)
    verdict = rushlight.verify(model, (RANDOM.standard_normal((64, 64), "f4"),))
    assert (verdict.op, verdict.stage) == (None, "fusion or the memory plan")


def test_verify_allows_for_the_evaluators_old_ops():
    text = """(float[2, 3, 4] x) => (y, z) {
        a = BatchNormalization<momentum = 0.9>(x, v, v, v, v)
        y = Softmax(a)
        z = DequantizeLinear(levels, scale) }"""
    weights = {"v": np.float32([1, 2, 3]), "levels": np.int8([1, 2]), "scale": np.float32(0.5)}
    x = RANDOM.standard_normal((2, 3, 4), "f4")
    verdict = rushlight.verify(model_of(text, 11, **weights), (x,), "reference")
    assert verdict and verdict.checked == 3


def test_verify_says_what_the_evaluator_lacks(monkeypatch):
    monkeypatch.setitem(registry._TABLE, (registry.MICROSOFT, "Gelu"), [])
    registry.rule("Gelu", domain=registry.MICROSOFT)(lambda x: x)
    model = model_of("(float[2] x) => (y) { y = com.microsoft.Gelu(x) }")
    with pytest.raises(UnsupportedError, match=r"lacks these ops:\n  com.microsoft.Gelu \(opset 1"):
        rushlight.verify(model, (np.ones(2, "f4"),))


def test_explain_names_the_nodes(unmeasured_roofline):
    printed = run("explain a.onnx inputs.npz --html a.html").stdout
    assert "<node '/encoder/MatMul'>  MatMul" in printed and ":0" not in printed
    with open("a.html") as page:
        assert "&lt;node &#x27;/encoder/Tanh&#x27;&gt;" in page.read()
    small = rushlight.export(encoder()).quantize("w8")
    assert rushlight.explain(small, (*INPUTS.values(),)).to_dict()["layers"][0]["name"] == "weight"


def without_pytorch(*lines):
    script = "import sys\nfrom rushlight.tools.command import main\n"
    script += "".join(f"assert not main({x.split()}, standalone_mode=False)\n" for x in lines)
    subprocess.run([sys.executable, "-c", f"{script}assert 'torch' not in sys.modules"], check=True)


def test_export_compile_save_and_load_import_no_pytorch():
    without_pytorch(
        "export a.onnx -d linalg -o a.mlir", "compile a.onnx -o a.rush", "run a.rush inputs.npz"
    )


@pytest.mark.slow
def test_no_other_command_imports_pytorch():
    quantised = "--quantize w8a8 --calibration inputs.npz"
    without_pytorch(
        *(f"export a.onnx -d {x} -o {x}.txt --inline-weights" for x in ("stablehlo", "tosa")),
        "export a.onnx -d graph -o a.txt --quantize w4",
        "opt a.txt",
        "compile a.onnx -o a.o",
        f"compile a.onnx -o a.rush {quantised}",
        "bench a.rush inputs.npz --seconds 0",
        f"explain a.onnx inputs.npz --html a.html {quantised}",
        f"verify a.onnx inputs.npz {quantised}",
    )
