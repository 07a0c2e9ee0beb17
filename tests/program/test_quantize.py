"""`Program.quantize`, judged against the float model."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from program.test_object_file import output_of
from quantisers import MobileNet
from torch import nn
from torch.export import Dim

import rushlight
from rushlight.errors import InputError, UnsupportedError
from rushlight.ir.quantised import HEADROOM, headroom_sets
from rushlight.passes.quantise import levels
from rushlight.tools.command import main

ERRORS = {"w8": 0.015, "w4": 0.15, "w8a8": 0.03}


class Language(nn.Module):
    """A tied embedding, a weight on the left, one that is computed, and an outlier channel."""

    def __init__(self, words=1000, width=128):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.head.weight = self.embedding.weight
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        nn.utils.parametrizations.weight_norm(self.down)
        self.mixer = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.register_buffer("gain", torch.ones(width).index_fill(0, torch.tensor([5]), 30))

    def forward(self, ids):
        x = self.embedding(ids)
        x = x + self.down(nn.functional.gelu(self.up(x * self.gain)))
        return self.head((self.mixer @ x.mT).mT)


def error(got, wanted):
    return (
        (torch.as_tensor(got).double() - wanted.double()).norm() / wanted.double().norm()
    ).item()


@pytest.fixture
def language():
    model, ids = Language().eval().requires_grad_(False), torch.randint(0, 1000, (2, 40))
    return model, rushlight.export(model, (ids,), dynamic_shapes=[{0: Dim("n"), 1: Dim("m")}])


@pytest.mark.parametrize("scheme", ERRORS)
def test_each_scheme_at_several_sizes_and_from_a_file(scheme, language, tmp_path):
    (model, program), path = language, tmp_path / "model.rush"
    before = str(program)
    small = program.quantize(scheme)
    assert str(program) == before
    (run := small.compile()).save(path)
    for ids in (torch.randint(0, 1000, shape) for shape in ((1, 1), (1, 2), (3, 5), (2, 90))):
        assert 0 < error(run(ids), model(ids)) < ERRORS[scheme]
        assert np.array_equal(rushlight.load(path)(ids.numpy()), run(ids))
    assert error(small.compile("reference")(ids), run(ids)) < ERRORS[scheme] / 10
    weights = sum(x.numel() for x in model.parameters())
    held = run._module.saved().weights  # A panel's padding depends on the processor.
    unpadded = (np.prod((x.packing or x.array).shape) * x.array.itemsize for x in held)
    assert sum(unpadded) < weights * (0.95 if scheme == "w4" else 1.1)
    with pytest.raises(IndexError):
        run(torch.tensor([[1000]]))


@pytest.mark.parametrize("scheme", ["w4", "w8a8"])
def test_a_file_loads_without_pytorch_and_on_another_processor(scheme, language, tmp_path):
    (run := language[1].quantize(scheme).compile()).save(tmp_path / "model.rush")
    np.save(tmp_path / "wanted", run(torch.arange(12).view(2, 6)).numpy())
    script = """
import dataclasses, sys, numpy as np
sys.modules["torch"] = None
import rushlight
from rushlight.targets.cpu import machine
for other in (machine.host(), dataclasses.replace(machine.host(), vector_bytes=16, registers=32)):
    machine.host = lambda: other
    got, wanted = rushlight.load("model.rush")(np.arange(12).reshape(2, 6)), np.load("wanted.npy")
    assert np.linalg.norm(got - wanted) < 3e-3 * np.linalg.norm(wanted)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("scheme", ["w4", "w8a8"])
def test_it_compiles_to_c(scheme, tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 32)).eval(), torch.randn(3, 64)
    small = rushlight.export(model, (x,)).quantize(scheme)
    code = """static float x[3 * 64], y[3 * 32];
      assert(fread(x, 4, 3 * 64, stdin) && !model_run(x, y, NULL, 0, 1));
      fwrite(y, 4, 3 * 32, stdout);"""
    got = np.frombuffer(output_of(small, code, tmp_path, given=x.numpy().tobytes()), np.float32)
    np.testing.assert_allclose(got.reshape(3, 32), small.compile()(x), rtol=1e-6, atol=1e-6)


@pytest.mark.linux
@pytest.mark.parametrize("scheme", ERRORS)
def test_on_the_triton_target(scheme):
    model = nn.Sequential(nn.Conv1d(8, 16, 3, padding=1), nn.Flatten(), nn.Linear(64, 16)).eval()
    calls = [torch.randn(n, 8, 4) for n in (2, 5)]
    small = rushlight.export(model, (calls[0],), dynamic_shapes=[{0: Dim("n")}]).quantize(scheme)
    run, native = small.compile("triton"), small.compile()
    assert all(error(run(x), native(x)) < ERRORS[scheme] / 10 for x in calls)


@pytest.mark.parametrize("is_calibrated", [False, True])
@torch.no_grad()
def test_convolutions(is_calibrated, loop_programs):
    model, calls = MobileNet(True).eval(), [(torch.randn(n, 3, 20, 20),) for n in (2, 8, 1, 3)]
    program = rushlight.export(model, calls[0], dynamic_shapes=[{0: Dim("n")}])
    run = program.quantize("w8a8", iter(calls[:2]) if is_calibrated else None).compile()
    text = str(loop_programs[-1])
    assert text.count("; by ") == text.count("contract(") == 7
    assert ("reduce_min" in text) != is_calibrated
    for args in calls[2:]:
        assert error(run(*args), model(*args)) < 0.03
    assert error(program.quantize("w8").compile()(*args), model(*args)) < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", ERRORS)
@torch.no_grad()
def test_half_types_and_odd_sizes(dtype, scheme):
    model = nn.Sequential(nn.Linear(37, 72), nn.Tanh(), nn.Linear(72, 9)).to(dtype).eval()
    x = torch.randn(3, 4, 37).to(dtype)
    got = rushlight.export(model, (x,)).quantize(scheme).compile()(x)
    assert got.dtype == dtype and error(got, model(x)) < ERRORS[scheme] + 0.01


@pytest.mark.parametrize("scheme", ERRORS)
@pytest.mark.parametrize("size", [1e-12, 1e9])
@torch.no_grad()
def test_weights_of_any_size_with_dead_rows_and_inputs_that_are_not_finite(scheme, size):
    model, x = nn.Linear(64, 32, bias=False).eval(), torch.randn(5, 64)
    model.weight.mul_(size)[3] = 0
    run = rushlight.export(model, (torch.zeros(5, 64),)).quantize(scheme).compile()
    x[0], x[1, 7], x[2, 9] = 0, torch.nan, torch.inf
    got, wanted = run(x), model(x)
    assert not got[0].any() and not got[1:3].isfinite().any()
    assert error(got[3:], wanted[3:]) < ERRORS[scheme]


@torch.no_grad()
def test_state_and_keyword_arguments():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(32, 32)
            self.register_buffer("total", torch.zeros(32))

        def forward(self, x, *, scale=2.0, extra):
            return self.total.add_(self.layer(x * scale + extra).sum(0)).clone()

    model, x, settings = (
        Counting().eval(),
        torch.randn(4, 32),
        {"extra": torch.randn(32), "scale": 3.0},
    )
    program = rushlight.export(model, (x,), settings)
    run = program.quantize("w8a8", [{"x": x, "extra": settings["extra"]}]).compile()
    for _ in range(2):
        assert error(run(x, **settings), model(x, **settings)) < 0.03


def test_the_search_beats_the_extreme_and_the_layer_that_suffers_keeps_8_bits():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(8))

        def forward(self, x):
            return sum(y(x) * (20 if k == 5 else 1) for k, y in enumerate(self.layers))

    model = Sum().eval()
    for layer in model.layers:
        nn.init.normal_(layer.weight)
    reports = rushlight.export(model, (torch.randn(64, 64),)).quantize("w4")._snapshot.layers
    assert [x.name for x in reports if x.weights.startswith("int8")] == ["layers.5.weight"]
    groups = model.layers[0].weight.detach().view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    assert reports[0].weight_error < 0.97 * error(
        (groups / scales).round().clamp(-8, 7) * scales, groups
    )


@pytest.mark.parametrize("spread", [1, 1e-3])
def test_levels_that_claim_headroom_have_it(spread):
    weight = (1 + spread * np.random.default_rng(0).standard_normal((300, 64))).astype(np.float32)
    encoded = levels.by_channel(weight * np.resize([1, -1], (300, 1)).astype("f4"), 1, True)
    sets = headroom_sets(encoded.levels.astype(int))
    assert encoded.has_headroom
    assert all(
        HEADROOM - 8 < np.maximum(sets * sign, 0).sum((-3, -1)).max() <= HEADROOM
        for sign in (1, -1)
    )


def test_skip(language):
    def names(skip):
        return {
            x.name.partition(".")[0] for x in language[1].quantize("w8", skip=skip)._snapshot.layers
        }

    assert names(()) == {"embedding", "up", "down", "mixer"}
    assert names("head") == names(["*.weight"]) | {"up", "down"} == {"up", "down", "mixer"}
    assert names(["u?.weight", "down", "mix*"]) == {"embedding"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("int8",), "unknown scheme 'int8'; the schemes are w8, w4, w8a8"),
        (("w8", None, ["haed"]), "'haed', which matches no weight's name"),
        (("w8", None, [3]), "which are strings"),
        (("w8a8", []), "the calibration is empty"),
        (("w8a8", 5), "must be an iterable"),
        (("w8a8", [torch.zeros(2, 3).long()]), "must be a tuple of arguments, not Tensor"),
        (("w8a8", [(torch.zeros(2, 3),)]), "ids has the dtype f32"),
    ],
)
def test_bad_arguments(arguments, message, language):
    with pytest.raises(InputError, match=message):
        language[1].quantize(*arguments)


def test_what_cannot_be_done_is_said(language):
    with pytest.raises(InputError, match="nothing to quantise"):
        rushlight.export(torch.sin, (torch.ones(3),)).quantize("w8")
    with pytest.raises(InputError, match="nothing to quantise"):
        language[1].quantize("w4").quantize("w8")
    with pytest.raises(UnsupportedError, match="PT2E"):
        language[1].quantize("w8").to_mlir("torch")
    with pytest.raises(InputError, match="weight a NaN, an infinity"):
        x = torch.ones(2, 16)
        rushlight.export(nn.Linear(16, 16), (x,)).quantize("w8a8", [(x * torch.nan,)])


def test_verify_and_explain_give_the_error_by_layer(language, tmp_path):
    (model, program), ids = language, torch.randint(0, 1000, (2, 9))
    verdict = rushlight.verify(model, (ids,), quantize="w8a8")
    assert verdict and 0 < verdict.error < ERRORS["w8a8"]
    assert all(0 < x.weight_error < 0.02 and 0 < x.input_error < 0.02 for x in verdict.layers)
    explanation = rushlight.explain(program.quantize("w4"), (ids,))
    explanation.save_html(page := tmp_path / "page.html")
    for text in (str(verdict), str(explanation), page.read_text("utf-8")):
        assert "up.weight" in text and "Their error" in text
    assert len(explanation.to_dict()["layers"]) == len(verdict.layers) == 4


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 32)).eval(), torch.randn(50, 64)
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    np.save("x.npy", x.numpy())

    def said(line, code=0):
        result = CliRunner().invoke(main, line.split())
        assert result.exit_code == code, result.output
        return result.output

    said("compile model.pt2 -o small.rush --quantize w8a8 --calibration x.npy --skip 1")
    assert 0 < error(rushlight.load("small.rush")(x), model(x).detach()) < 0.03
    said("export model.pt2 -d graph -o graph.txt --quantize w8a8")
    assert said("opt graph.txt").count("integer_matmul") == 2
    assert "integer_matmul" not in said("opt graph.txt -p expand")
    layers = json.loads(said("verify model.pt2 x.npy --quantize w4 --json"))["layers"]
    assert [x["name"] for x in layers] == ["0.weight", "1.weight"]
    assert "int8 by channel" in said("explain model.pt2 --quantize w8")
    assert "go with --quantize" in said("compile model.pt2 -o small.rush --skip 1", 2)
    assert "x.npy" in said("compile model.pt2 -o x.npy --quantize w8a8 --calibration x.npy", 1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.given, self.carried = nn.Linear(32, 32), nn.Linear(32, 32)
        self.register_buffer("state", torch.zeros(4, 32))

    def forward(self, x):
        return self.state.copy_((self.given(x) + self.carried(self.state)).tanh()).clone()


@pytest.mark.parametrize(("count", "scaled"), [(1, "run time"), (20, "fixed")])
def test_a_calibration_carries_state_and_fixes_no_scale_from_zeros(count, scaled):
    model, samples = Recurrent().eval().requires_grad_(False), torch.randn(20, 1, 4, 32)
    small = rushlight.export(model, (*samples[0],)).quantize("w8a8", map(tuple, samples[:count]))
    assert [x.inputs for x in small._snapshot.layers] == ["fixed", scaled]
    run = small.compile()
    assert all(error(run(x), model(x)) < 0.02 for x in samples[0] * torch.ones(3, 1, 1))


def test_only_sums_and_pools_share_a_convolutions_levels():
    first, skipped, x = nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3), torch.randn(1, 8, 9, 9) * 2

    def model(x):
        return first(y := x.exp()), y.log(), skipped(y)

    small = rushlight.export(model, (x,)).quantize("w8a8", [(x,)], skip=["skipped"])
    torch.testing.assert_close(small.compile()(x)[1:], model(x)[1:], atol=1e-4, rtol=1e-4)


def test_each_use_of_a_weight_has_its_own_fixed_scale():
    layer, args = nn.Linear(64, 64, bias=False), (torch.randn(8, 64), torch.randn(8, 64) / 1000)
    small = rushlight.export(lambda x, y: (layer(x), layer(y)), args).quantize("w8a8", [args])
    for got, x in zip(small.compile()(*args), args, strict=True):
        assert 0 < error(got, layer(x)) < ERRORS["w8a8"]


@pytest.mark.parametrize("scheme", ERRORS)
def test_a_matrix_times_a_vector_with_rows_of_very_different_sizes(scheme):
    layer, x = nn.Linear(128, 64).requires_grad_(False), torch.randn(128)
    layer.weight[:16] *= 1e-7
    got = rushlight.export(lambda x: layer.weight @ x, (x,)).quantize(scheme).compile()(x)
    for rows in (slice(16), slice(16, None)):
        assert 0 < error(got[rows], layer.weight[rows] @ x) < ERRORS[scheme]


def test_a_bad_item_of_a_calibration_is_named():
    program = rushlight.export(nn.Linear(32, 32), (x := torch.randn(4, 32),))
    with pytest.raises(InputError, match=r"in item 1 of the calibration, input.shape\[0\] is 3"):
        program.quantize("w8a8", [(x,), (x[:3],)], skip=None)


@pytest.mark.parametrize("convolves", [False, True])
def test_a_weights_zero_point_may_lie_beyond_its_levels(convolves):
    def model(x, weight, zero):
        x, weight = x.float(), (weight.float() - zero) * 1e-3
        return nn.functional.conv1d(x[..., None], weight.T[..., None]) if convolves else x @ weight

    x, weight = torch.full((4, 4096), 120, dtype=torch.int8), torch.ones(4096, 24, dtype=torch.int8)
    args = x, weight, torch.full((24,), 5000, dtype=torch.int32)
    got = rushlight.export(model, args).compile()(*args)
    torch.testing.assert_close(got, torch.full_like(got, 120 * 4096 * -4.999))


def test_four_bits_meet_one_row_with_a_floats_precision():
    layer = nn.Linear(288, 1600, bias=False).requires_grad_(False)
    program = rushlight.export(layer, (torch.randn(1, 288),)).quantize("w4")
    run, exact = program.compile(), program.compile("reference")
    spread = torch.randn(1, 288) * (torch.randn(1, 288) * 4).exp()
    for x in (spread, spread * 1e-25, spread * 1e25, spread.relu(), torch.ones(1, 288)):
        assert (run(x) - exact(x)).abs().max() < 1e-6 * exact(x).abs().max()
    assert not run(torch.zeros(1, 288)).any()
    for bad in (torch.nan, torch.inf):
        assert not run(spread.index_fill(1, torch.tensor([77]), bad)).isfinite().any()
