"""Quantised models, half types and float8 stay narrow in each dialect."""

import re

import pytest
import torch
from consumers import consumer, validate_tosa
from exporting import check_export, check_text, run_text
from quantisers import MobileNet, assert_within_a_level, by_pt2e, configured
from torch import nn
from torch.export import Dim

import rushlight

q = torch.ops.quantized_decomposed
INTEGER_PROFILE = "specification_version=1.0 profiles=pro_int level=8k"
PRODUCTS = r"(?:tosa|linalg|stablehlo)\.\w*(?:conv(?!ert)|matmul|dot_general)"


def products_in(text):
    return [line for line in text.splitlines() if re.search(PRODUCTS, line)]


def assert_narrow(text, count, narrow="i8", wide="i32"):
    lines = products_in(text)
    assert len(lines) >= count
    for line in lines:
        types = re.findall(r"tensor<[0-9?x]*x(\w+)>", line.rpartition(" : (")[2])
        assert types[:2] == [narrow] * 2 and types[-1] == wide, line


def on_levels(model):
    """A PT2E model from levels to levels, by its first and last parameters, as in the manual."""
    calls = [x for x in model.graph.nodes if "quantize_per_tensor" in str(x.target)]
    activations = [x for x in calls if x.args[0].op != "get_attr"]
    first, last = activations[0].args[1:], activations[-1].args[1:]

    class OnLevels(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return q.quantize_per_tensor(self.model(q.dequantize_per_tensor(x, *first)), *last)

    return OnLevels(), lambda x: q.quantize_per_tensor(x, *first)


@pytest.mark.parametrize(
    ("name", "is_third_version"),
    [("XNNPACK", False), ("XNNPACK, per tensor", True), ("X86", False)],
)
@torch.no_grad()
def test_pt2e_is_integer_from_end_to_end_in_tosa(name, is_third_version):
    x = torch.randn(2, 3, 20, 20)
    model, quantise = on_levels(by_pt2e(MobileNet(is_third_version).eval(), name, [(x,)]))
    levels = quantise(x)
    text, wanted = rushlight.export(model, (levels,)).to_mlir("tosa"), model(levels)
    validate_tosa(text, INTEGER_PROFILE)
    assert_narrow(text, 7)
    assert "tosa.rescale" in text and ("tosa.table" in text or not is_third_version)
    (got,) = run_text(consumer(text, "tosa"), levels, like=[wanted])
    assert (got.int() - wanted.int()).abs().max() <= 1


@pytest.mark.parametrize("dialect", ["linalg", "stablehlo", "tosa", "torch"])
@torch.no_grad()
def test_pt2e_in_each_dialect(dialect):
    calls = [torch.randn(n, 3, 20, 20) for n in (2, 3)]
    shapes = None if dialect == "torch" else [{0: Dim("batch", max=8)}]
    model = by_pt2e(
        MobileNet().eval(), "XNNPACK", [(x,) for x in calls[: 1 + bool(shapes)]], shapes
    )
    text = rushlight.export(model, (calls[0],), dynamic_shapes=shapes).to_mlir(dialect)
    if dialect == "torch":
        assert '"torch.quantized_decomposed.dequantize_per_channel"(' in text
        assert "torch.operator" not in text
    else:
        assert_narrow(text, 7)
    run = consumer(text, dialect)
    for x in calls[: 1 + bool(shapes)]:
        assert_within_a_level(*run_text(run, x, like=[wanted := model(x)]), wanted)


@pytest.mark.parametrize(
    "scheme", ["w4", pytest.param("w8a8", marks=pytest.mark.slow), "fixed scales"]
)
@torch.no_grad()
def test_our_own_quantisation(dialect, scheme):
    x = torch.randn(2, 3, 20, 20)
    model = nn.Sequential(MobileNet(), nn.ReLU(), nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 32))
    program = rushlight.export(model.eval(), (x,))
    small = program.quantize(*(("w8a8", [(x,)]) if scheme == "fixed scales" else (scheme,)))
    text, wanted = small.to_mlir(dialect), small.compile()(x)
    if scheme != "w4":
        assert_narrow(text, 9)
    assert_within_a_level(*run_text(consumer(text, dialect), x, like=[wanted]), wanted)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_an_integer_matmul_is_one_op(dialect, dtype):
    def operands(rows):
        left = torch.randint(0, 256, (rows, 512)).to(dtype)
        return left, torch.randint(-128, 128, (512, 40), dtype=torch.int8)

    text = check_export(torch._int_mm, operands(24), dialect=dialect)
    assert_narrow(text, 1)
    assert "x512x40xi32" not in text.replace("<1x512x40", "")


@torch.no_grad()
def test_torchaos_dynamic_int8(dialect):
    model, x = (
        configured(nn.Sequential(nn.Linear(64, 32)), "dynamic int8, asymmetric"),
        torch.randn(5, 64),
    )
    text = rushlight.export(model, (x,)).to_mlir(dialect)
    assert_narrow(text, 1)
    assert_within_a_level(*run_text(consumer(text, dialect), x, like=[model(x)]), model(x))


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "f16"), (torch.bfloat16, "bf16")])
@torch.no_grad()
def test_half_types_stay_half_in_tosa(dtype, name):
    layers = nn.Conv2d(4, 8, 3, 2, 1, groups=2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2)
    model = nn.Sequential(*layers, nn.Conv1d(8, 8, 3, groups=8, bias=False)).to(dtype).eval()
    x = torch.randn(2, 4, 16, 16).to(dtype)
    text = rushlight.export(model, (x,)).to_mlir("tosa")
    assert "xf32>" not in text
    assert_narrow(text, 3, name, name)
    rounding = torch.finfo(dtype).eps * model(x).abs().max().item()  # Sums are taken in any order.
    check_text(text, "tosa", model, (x,), rtol=0, atol=rounding)
    text = check_export(lambda a, b: a @ b.mT * a[..., :1] + 1, (x, x + 1), dialect="tosa")
    assert_narrow(text, 1, name, "f32")

    def pointwise(a, b):
        return torch.where(b > 0, (a * b + a[0]).clamp(-1, 6), -(a - 0.5).abs())

    text = check_export(pointwise, (x, x.flip(0)), dialect="tosa")
    assert not re.search(r"tosa\.(add|sub|mul|m..imum|select|abs|negate).*f32", text)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8(dialect, dtype, tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randn(16, 32).to(dtype))

        def forward(self, x):
            scales = torch.tensor(0.5), torch.tensor(3.0)
            return torch._scaled_mm(x.to(dtype), self.weight.t(), *scales, out_dtype=torch.float32)

    model, x = Scaled(), torch.randn(16, 32) * 300
    program = rushlight.export(model, (x,))
    text = program.to_mlir(dialect)
    assert re.search(r"tensor<16x32xf8E\w+>", text)
    check_text(text, dialect, model, (x,), rtol=1e-5, atol=1e-2)
    for _ in range(2):
        program.save_mlir(tmp_path / "model.mlir", dialect)
    assert b'"F8_E' in (tmp_path / "model.safetensors").read_bytes()
