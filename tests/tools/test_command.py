import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from click.testing import CliRunner
from systems import LINUX

import rushlight
from rushlight.tools.command import main


class Model(torch.nn.Module):
    def forward(self, x, index):
        return {"picked": x.softmax(1)[index]}


def run(*words, code=0):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, args = tmp_path_factory.mktemp("command"), (torch.randn(4, 3), torch.arange(2))
    shapes = {0: torch.export.Dim("rows")}, None
    torch.export.save(torch.export.export(Model(), args, dynamic_shapes=shapes), folder / "a.pt2")
    run("compile", str(folder / "a.pt2"), "-o", str(folder / "a.rush"))
    np.save(folder / "x.npy", np.arange(21, dtype=np.float32).reshape(7, 3) % 4)
    np.savez(folder / "index.npz", index=np.array([6, 1]))
    safetensors.numpy.save_file({"index": np.array([7, 1])}, folder / "far.safetensors")
    (folder / "junk.npy").write_bytes(b"junk")
    return folder


@pytest.fixture(autouse=True)
def within(folder, monkeypatch):
    monkeypatch.chdir(folder)


def test_compile_run_and_bench():
    printed = run("run", "a.rush", "x.npy", "index.npz", "-o", "out.safetensors", "--json")
    assert json.loads(printed)["results"] == {
        "output.picked": {"dtype": "float32", "shape": [2, 3]}
    }
    expected = Model()(torch.tensor(np.load("x.npy")), [6, 1])["picked"]
    found = safetensors.numpy.load_file("out.safetensors")["output.picked"]
    torch.testing.assert_close(torch.tensor(found), expected)
    timed = json.loads(run("bench", "a.rush", "x.npy", "index.npz", "--seconds", "0", "--json"))
    assert timed["calls"] == 3 and 0 < timed["least_ms"] <= timed["median_ms"]


def test_verify():
    np.save("index.npy", np.array([6, 1]))
    assert json.loads(run("verify", "a.pt2", "x.npy", "index.npy", "--json")) == {"checked": 2}


def test_export_and_opt(folder):
    run("export", "a.pt2", "-d", "stablehlo", "-o", "a.mlir")
    assert "stablehlo.exponential" in (folder / "a.mlir").read_text("utf-8")
    run("export", "a.pt2", "-d", "graph", "-o", "a.txt")
    assert run("opt", "a.txt") == (folder / "a.txt").read_text("utf-8")
    assert "softmax(" in run("opt", "a.txt") and "softmax(" not in run(
        "opt", "a.txt", "-p", "expand"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run a.rush x.npy", "index is missing"),
        ("run a.rush gone.npy", "cannot read gone.npy: No such file"),
        ("run a.rush junk.npy", "no .npy file of numbers"),
        ("run a.rush x.npy x.npy", "index has the dtype f32"),
        ("run a.rush x.npy far.safetensors", "out of"),
        ("run a.pt2", "no saved executable"),
        ("compile gone.pt2 -o b.rush", "cannot read gone.pt2"),
        ("opt a.rush", "it is not text"),
        ("opt junk.npy", "line 1: expected a primitive"),
    ],
)
def test_a_mistake_gets_one_line(words, message):
    (line,) = run(*words.split(), code=1).splitlines()
    assert line.startswith("rushlight: ") and message in line


def test_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("RUSHLIGHT_CACHE_DIR", str(tmp_path))
    run("compile", "a.pt2", "-o", "b.rush")
    counts = (json.loads(run("cache", "--json", *x))["entries"] for x in ([], ["--clear"], []))
    assert [*map(bool, counts)] == [True, False, False]


def test_explain_and_an_object_file(folder):
    facts = json.loads(run("explain", "a.pt2", "--html", "a.html", "--json"))
    assert "reduction" in [step["kind"] for step in facts["graphs"][0]["steps"]]
    assert "softmax" in (folder / "a.html").read_text("utf-8")
    run("compile", "a.pt2", "-o", "arm.o", "--cpu", "neoverse-n1")
    assert (folder / "arm.o").read_bytes()[18] == 183  # ELF's number for aarch64.
    assert "arm_run(" in (folder / "arm.h").read_text("utf-8")


def test_doctor_tries_every_way_in_and_every_target():
    report = json.loads(run("doctor", "--json"))
    checks = report["checks"]
    assert {"torch.compile", "lazy tensors", "cpu", "iree", "triton target"} < checks.keys()
    assert LINUX or checks.pop("triton target").startswith("not tried")
    assert set(checks.values()) == {"ok"} and "omp" in report["threads"]


@pytest.mark.slow
def test_bad_files_get_one_line_and_a_custom_op_can_be_imported(folder):
    (folder / "my_ops.py").write_text(
        "import torch\n"
        "op = torch.library.custom_op('mine::op', torch.sin, mutates_args=(),"
        " schema='(Tensor x) -> Tensor')\n"
        "op.register_fake(torch.empty_like)\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x): return op(x)\n"
        "torch.export.save(torch.export.export(Model(), (torch.ones(2),)), 'custom.pt2')\n"
    )
    script = "from rushlight.tools.command import main\n"
    for words in (
        "compile junk.npy -o b",
        "compile custom.pt2 -o b",
        "export custom.pt2 -d linalg -o b --import my_ops",
    ):
        script += f"try: main({words.split()})\nexcept SystemExit: pass\n"
    subprocess.run([sys.executable, "my_ops.py"], check=True)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    junk, custom = [
        x for x in done.stderr.splitlines() if "arning" not in x and "frombuffer" not in x
    ]
    assert "not a .pt2 file" in junk and "needs the op mine.op" in custom
    assert '@"mine.op"' in (folder / "b").read_text("utf-8")


def test_odd_tensor_files():
    np.save("text.npy", np.array(["a"]))
    assert "has the dtype <U1" in run("verify", "a.pt2", "text.npy", code=1)
    rushlight.export(lambda x: x * 2, (x := torch.ones(2).bfloat16(),)).compile().save("half.rush")
    safetensors.torch.save_file({"x": x * torch.tensor([1, torch.inf]).to(x)}, "half.safetensors")
    printed = json.loads(run("run", "half.rush", "half.safetensors", "--json"))
    assert printed["results"]["output"]["values"] == [2, "Infinity"]
