"""`output_type="torch"`, as the real torch-mlir package's back ends lower it."""

import io
import re
import tempfile

import pytest
import torch
import torch.nn.functional as F
import torch_mlir_package
import transformers
from exporting import check_text, run_text
from frontend.torch.dynamo.test_architectures import ARCHITECTURES
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch_mlir_package import TO_LINALG, optimised, through_linalg

import rushlight
from rushlight import fx

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:these ops stay outside")]

VALUES_CHECKED = ("roberta", "gemma2", "t5", "swin", "mobilenet_v1", "wav2vec2")


def within_contract(function, *args, **settings):
    text = str(rushlight.export_and_import(function, *args, output_type="torch", **settings))
    passes = (
        "torch-verify-backend-contract-no-decompositions,func.func(torch-decompose-complex-ops)"
    )
    before, after = (
        set(re.findall(r"torch\.aten\.[\w.]+", x)) for x in (text, optimised(text, passes))
    )
    assert after <= before
    return text


class LastHiddenState(nn.Module):
    def __init__(self, name):
        super().__init__()
        settings, inputs = ARCHITECTURES[name]
        config = transformers.AutoConfig.for_model(name, **settings)
        self.model, self.given = transformers.AutoModel.from_config(config), inputs()

    def forward(self, *tensors):
        return self.model(**dict(zip(self.given, tensors, strict=True))).last_hidden_state


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "mixtral"])
@torch.no_grad()
def test_architecture(name, dynamic):
    model = LastHiddenState(name).eval()
    calls = [tuple(model.given.values())]
    shapes = [tuple(dict.fromkeys(range(1 + (x.dim() == 2)), Dim.AUTO) for x in calls[0])]
    text = within_contract(model, *calls[0], dynamic_shapes=shapes if dynamic else None)
    if dynamic:
        longer = (torch.cat([x, x[:, :2]], 1) if x.dim() == 2 else x for x in calls[0])
        calls.append([torch.cat([x, x[:1]]) for x in longer])
    else:
        for backend in ("tosa", "stablehlo"):
            optimised(text, f"torch-backend-to-{backend}-backend-pipeline")
    if name not in VALUES_CHECKED:
        optimised(text, TO_LINALG)
        return
    run = through_linalg(text)
    for args in calls:
        (answer,) = run_text(run, *args, like=[expected := model(*args)])
        assert (answer - expected).abs().max() <= 1e-4 * expected.abs().max()


def test_mixtral_is_beyond_torch_mlir_too(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # It leaves a reproducer there.
    model = LastHiddenState("mixtral").eval()
    with pytest.warns(UserWarning, match="transformers.grouped_mm_fallback"):
        rushlight.export_and_import(model, *model.given.values(), output_type="torch")
    with torch_mlir_package.importable(), pytest.raises(Exception, match="Torch Backend IR failed"):
        from torch_mlir import fx as theirs

        settings = {"output_type": "linalg-on-tensors", "experimental_support_mutation": True}
        theirs.export_and_import(model, *model.given.values(), **settings)


def pooling(x):
    return (
        F.max_pool2d(x, 2),
        F.avg_pool2d(x, 3, 2, 1),
        F.adaptive_avg_pool2d(x, 1),
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.interpolate(x, size=(5, 7), mode="nearest"),
        F.conv_transpose2d(x, torch.arange(16.0).view(4, 1, 2, 2), stride=2, groups=2),
        F.pad(x, (1, -1, 2, 0), "reflect"),
    )


def indexing(x):
    places = torch.tensor([-1, 0, 2])
    written = x.clone()
    written[:, places, :, 1] = x[0, 0, :, 0]
    written[x[:, :, 0, 0] > 0] = x[0, 0]
    return (
        written,
        x[:, places, :, places],
        x[-1].roll(2, -1),
        x.triu(1),
        x[x > 0],
        x.repeat(2, 1, 1, 2),
    )


def reductions(x):
    return (
        F.group_norm(x, 2),
        x.log_softmax(2),
        x.var((0, 2)),
        x.amax((1, 3)),
        x.argmin(),
        x.cumsum(2),
        (x > 2).any(0),
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
        F.cross_entropy(x, x.argmax(1), ignore_index=1),
    )


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("function", [pooling, indexing, reductions])
def test_ops_beyond_the_architectures(function, dynamic):
    calls = [(torch.randn(n, 4, height, 6),) for n, height in ((2, 8), (3, 10))[: 1 + dynamic]]
    shapes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}] if dynamic else None
    text = within_contract(function, *calls[0], dynamic_shapes=shapes)
    check_text(text, "torch", function, *calls, run=through_linalg(text))


def test_the_graph_of_a_backward_pass():
    def gradients(x, kernel, weight, labels):
        weights = [y.detach().requires_grad_() for y in (x, kernel, weight)]
        with torch.enable_grad():
            features = F.max_pool2d(F.conv2d(*weights[:2], stride=2, padding=1, groups=2).relu(), 2)
            logits = F.linear(F.gelu(F.layer_norm(features.flatten(1), [16])), weights[2])
            return torch.autograd.grad(F.cross_entropy(logits, labels), weights)

    args = (
        torch.randn(3, 2, 8, 8),
        torch.randn(4, 1, 3, 3),
        torch.randn(5, 16),
        torch.tensor([0, 4, 2]),
    )
    text = str(fx.stateless_fx_import(make_fx(gradients)(*args), "torch"))
    check_text(text, "torch", gradients, args, run=through_linalg(text))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_the_graphs_of_aot_autograd(dynamic):
    lowered = []

    def compiler(graph, _examples):
        lowered.append(optimised(str(fx.stateless_fx_import(graph, "torch")), TO_LINALG))
        return make_boxed_func(graph)

    torch.compiler.reset()
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    compiled = torch.compile(model, backend=aot_autograd(fw_compiler=compiler), dynamic=dynamic)
    compiled(torch.randn(3, 5, 4)).sum().backward()
    assert len(lowered) == 2


def test_a_legal_op_stays_whole():
    text = rushlight.export_and_import(
        nn.Linear(2, 2), torch.ones(1, 2), output_type="torch", backend_legal_ops=["aten.addmm"]
    )
    assert "torch.aten.addmm" in text


def test_torch_mlirs_own_bindings_come_first():
    model, x = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 2)), torch.ones(1, 1, 4, 4)
    with torch_mlir_package.importable():
        from torch_mlir import compiler_utils, ir

        for output_type in compiler_utils.OutputType:
            module = fx.export_and_import(model, x, output_type=output_type)
            assert isinstance(module, ir.Module) and module.operation.verify()
        for home in (fx, rushlight):
            module = home.export_and_import(model, x, output_type="torch")
            compiler_utils.run_pipeline_with_repro_report(
                module, f"builtin.module({TO_LINALG})", ""
            )
            module.operation.write_bytecode(io.BytesIO())
            assert "linalg.matmul" in str(module) and "torch.aten" not in str(module)
