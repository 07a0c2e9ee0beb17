"""Dynamic TOSA that has no shape operators, on IREE and on the reference model."""

import pytest
import torch
import torch.nn.functional as F
from consumers import iree
from exporting import check_export, check_text
from torch import nn
from torch.export import Dim

import rushlight


def check_without_shape_ops(function, shape):
    """The names in `shape` are dynamic axes."""
    sizes = {"b": 2, "s": 7, "w": 4}, {"b": 5, "s": 3, "w": 6}
    calls = [(torch.randn([known.get(n, n) for n in shape]),) for known in sizes]
    axes = {k: Dim(n) for k, n in enumerate(shape) if isinstance(n, str)}
    text = rushlight.export(function, calls[0], dynamic_shapes=[axes]).to_mlir("tosa", level="8k")
    assert "tosa.dim" not in text
    check_text(text, "tosa", function, *calls)
    check_text(text, "tosa", function, *calls, run=iree(text, "tosa"))


def test_a_linear_layer_on_two_dynamic_axes():
    check_without_shape_ops(nn.Linear(8, 3), ("b", "s", 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [("s", 8), ("b", "s", 8), (1, "s", 8), ("b", 4, 8), ("b", 2, "s", 8), (1, 2, "s", 8)],
    ids=str,
)
def test_linear_layers_norms_and_attention(shape):
    mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8, bias=False))

    def function(x):
        y = x + mlp(x)
        attended = (y @ x.mT).softmax(-1) @ F.scaled_dot_product_attention(x, y, y)
        return torch.cat([attended, x], -2).transpose(0, -1), y.argmax(-1)

    check_without_shape_ops(function, shape)


@pytest.mark.slow
def test_means_and_broadcasts_along_dynamic_axes():
    token = torch.randn(1, 1, 8)

    def function(x):
        joined = torch.cat([token.expand(x.shape[0], 1, 8), x], 1)
        means = x.mean(1, keepdim=True).expand_as(x), x.var((0, 1)), x.mean()
        return joined, *means, torch.ones_like(x), F.pad(x, (1, 2, 300, 0))

    check_without_shape_ops(function, ("b", "s", 8))


@pytest.mark.slow
def test_global_pooling_of_a_dynamic_image():
    net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 2, 1))
    check_without_shape_ops(net, ("b", 3, "s", "w"))


def test_a_module_that_needs_shape_ops_copies_no_size_from_data():
    calls = [(torch.randn(shape),) for shape in [(2, 3), (4, 5)]]
    assert "reduce_any" not in check_export(lambda x: x.mean(1), *calls, dialect="tosa")


def test_a_long_static_padding_in_a_dynamic_module():
    fixed, calls = torch.randn(3), [(torch.randn(n),) for n in (2, 5)]
    check_export(lambda x: (F.pad(fixed, (300, 1)), F.pad(x, (0, 256))), *calls, dialect="tosa")


@pytest.mark.slow
def test_a_quantised_model_keeps_its_batch_axes():
    net, x = nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 8)), torch.randn(2, 3, 32)
    program = rushlight.export(net, (x,), dynamic_shapes=[{0: Dim("b"), 1: Dim("s")}])
    small = program.quantize("w8a8", [(x,)])
    text = small.to_mlir("tosa", level="8k")
    assert "tosa.dim" not in text and "tosa.rescale" in text
    # A requantised value may differ by one level.
    check_text(text, "tosa", small.compile(), (x,), (x[:, :2].repeat(2, 1, 1),), atol=1e-2, rtol=0)
