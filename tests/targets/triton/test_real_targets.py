"""Kernels compiled for real GPUs: they fit, spill nothing and use tensor cores."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from gpus import compiled_for_cuda, fake_cuda
from harness import Compiled
from targets.triton.ahead import AMD, NVIDIA, SHARED_BYTES, binaries_of, without_interpreter
from targets.triton.test_vendor import in_mode

from rushlight.ir.effects import Check
from rushlight.targets.triton import choices, vendor

pytestmark = pytest.mark.usefixtures("unrun")
HALF = torch.bfloat16


def assert_fit(binaries, may_spill=False):
    """ptxas may choose to spill a word or two of a tiny kernel, to fit one more program."""
    assert binaries
    for x in binaries:
        room = SHARED_BYTES["hip" if x.architecture == AMD[0][1] else "cuda"]
        assert x.shared_bytes <= room and not x.flushes_subnormals, x
        assert x.spilled_bytes <= 16 * may_spill, x


def launches(graph):
    """Our kernels and the vendor's calls. A check is no launch: its kernel has been counted."""
    calls = [x for x in graph.loops.steps if not isinstance(getattr(x, "op", None), Check | None)]
    return len(graph.module.launches) + len(calls)


@pytest.fixture
def all_is_tiny(monkeypatch):
    monkeypatch.setattr(vendor, "TINY", 1 << 62)


@pytest.mark.parametrize(
    "gpu", [NVIDIA[1], pytest.param(AMD[0], marks=pytest.mark.slow)], ids=["cuda", "hip"]
)
def test_each_kind_of_kernel(gpu, graphs):
    def function(x, index):
        half = x.bfloat16()
        return (
            F.scaled_dot_product_attention(half, half, half, is_causal=True),
            F.layer_norm(F.conv2d(x, x[..., :3, :3]).tanh(), [x.shape[3] - 2]),
            F.scaled_dot_product_attention(*[x.repeat(1, 1, 4, 8).floor()] * 3),
            x.cumsum(2).index_add(2, index, x[:, :, : len(index)]),
            torch.bucketize(x, x[0, 0, 0]) // index[0],
            x.topk(3).indices,
            half.view(torch.int16).neg().view(HALF) + torch.rand_like(half),
        )

    Compiled(function, "triton")(torch.randn(4, 3, 20, 16), torch.arange(5))
    assert_fit(binaries_of(graphs, [gpu]), may_spill=True)


def attend(dtype, width, kind, mode=None):
    def function(*operands):
        given = mask if kind != "causal" else None
        return F.scaled_dot_product_attention(
            *operands, given, 0.1 * (kind == "dropout"), kind == "causal"
        )

    mask = torch.ones(2, 1, 512, 512, dtype=torch.bool)
    operands = (torch.empty(2, 512, 4, width, dtype=dtype).transpose(1, 2) for _ in range(3))
    result = in_mode(function, mode)(*(x.requires_grad_() for x in operands))
    result.backward(torch.empty_like(result))


def slow(*args):
    return pytest.param(*args, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("dtype", "width", "kind"),
    [
        (HALF, 128, "causal"),
        (torch.float16, 64, "dropout"),
        *(slow(HALF, n, kind) for n in (32, 80, 128, 256) for kind in ("masked", "dropout")),
        *(slow(HALF, n, "causal") for n in (32, 64, 96, 256)),
    ],
    ids=str,
)
def test_half_attention_is_pipelined_on_tensor_cores(dtype, width, kind, graphs, all_is_tiny):
    attend(dtype, width, kind)
    assert_fit(binaries := binaries_of(graphs))
    products = [x for x in binaries if x.products]
    assert len(products) >= 3 * len(NVIDIA)
    for x in products:
        assert x.products >= 2 and x.tensor_core_ops and not x.products_off_tensor_cores, x
        assert x.keeps_its_stages and (x.asynchronous_copies or width > 128), x


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [32, 64, 128])
def test_wide_attention_fits(dtype, width, graphs, all_is_tiny):
    for kind in "causal", "dropout":
        attend(dtype, width, kind)
    assert_fit(binaries := binaries_of(graphs), may_spill=dtype is torch.float64)
    assert dtype is torch.float64 or not any(x.products_off_tensor_cores for x in binaries)


@pytest.mark.slow
@pytest.mark.parametrize("turn", range(7))
def test_every_tile_that_max_autotune_tries_fits(turn, gpu, graphs, monkeypatch):
    def times(site, ways, *_):
        return [float(k != min(turn, len(ways) - 1 - bool(site.vendor))) for k in range(len(ways))]

    def products(x, image):
        return F.gelu(F.linear(x, x, x[0])) + x, F.conv2d(
            image, image[..., :3, :3], padding=1
        ).relu()

    gpu.can_time = True
    monkeypatch.setattr(choices, "_times", times)
    for dtype in HALF, torch.float32, torch.float64:
        args = torch.empty(2048, 2048, dtype=dtype), torch.empty(64, 64, 28, 28, dtype=dtype)
        in_mode(products, "max-autotune-no-cudagraphs")(*args)
    for width, kind in [(64, "causal"), (128, "causal"), (128, "dropout")] * (turn < 3):
        attend(HALF, width, kind, "max-autotune-no-cudagraphs")
    assert_fit(binaries_of(graphs))


def test_float32_products_use_tf32_as_pytorchs_settings_say(graphs, all_is_tiny):
    def function(x):
        return x @ x, F.conv2d(x, x[..., :2, :2])

    Compiled(function, "triton", dynamic=False)(torch.empty(16, 16, 32, 32))
    for tf32 in (False, True), (True, False):
        binaries = binaries_of(graphs, NVIDIA[:1], tf32)
        assert [bool(x.tensor_core_ops) for x in binaries if x.products] == [*tf32]


def test_launches_go_straight_to_the_binaries():
    script = Path(__file__).with_name("mock_driver.py")
    subprocess.run([sys.executable, script], env=without_interpreter(), check=True)


# Each has the sizes of its default configuration, which are those of a published model.
def text():
    ids = torch.zeros(4, 256, dtype=torch.int64, device="cuda")
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def pair():
    return text() | {"decoder_input_ids": torch.zeros(4, 64, dtype=torch.int64, device="cuda")}


def image():
    return {"pixel_values": torch.empty(8, 3, 224, 224, dtype=HALF, device="cuda")}


def speech():
    features = torch.empty(4, 80, 3000, dtype=HALF, device="cuda")
    return {"input_features": features, "decoder_input_ids": pair()["decoder_input_ids"]}


LAYER = {"num_hidden_layers": 1}
DECODER = LAYER | {"use_cache": False}
ARCHITECTURES = {
    "llama": (DECODER | {"num_key_value_heads": 8}, text),
    "gemma2": (DECODER, text),
    "mixtral": (DECODER | {"experts_implementation": "grouped_mm"}, text),
    "gpt2": (DECODER, text),
    "bert": (LAYER, text),
    "t5": (DECODER | {"num_decoder_layers": 1}, pair),
    "whisper": (DECODER | {"decoder_layers": 1}, speech),
    "vit": (LAYER, image),
    "resnet": ({"depths": [1, 1], "hidden_sizes": [256, 512]}, image),
    "convnext": ({"num_stages": 2, "depths": [1, 1], "hidden_sizes": [96, 192]}, image),
}


def compile_on_fake_cuda(name, settings, inputs):
    config = transformers.AutoConfig.for_model(name, **settings)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=HALF).eval()
    with fake_cuda():
        for module in model.modules():
            for table in module._parameters, module._buffers:
                for key, x in ((key, x) for key, x in table.items() if x is not None):
                    table[key] = torch.empty(x.shape, dtype=x.dtype, device="cuda")
        given = inputs()
        compiled_for_cuda(lambda: model(**given).last_hidden_state, dynamic=False)


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (k % 2)) for k, x in enumerate(ARCHITECTURES)],
)
def test_a_model_on_fake_cuda_never_waits_and_never_spills(name, graphs):
    compile_on_fake_cuda(name, *ARCHITECTURES[name])
    (graph,) = graphs  # A size or a branch that the host must read would cut it in pieces.
    assert graph.device.name == "cuda:0" and not (
        graph.device.is_synchronous or graph.calls_externs
    )
    assert_fit(binaries := binaries_of(graphs))
    assert not any(x.products_off_tensor_cores for x in binaries if "attention" in x.name)


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_llama_layer_takes_at_most_fifteen_launches(is_masked, graphs):
    def inputs():
        return text() if is_masked else {"input_ids": text()["input_ids"]}

    for layers in 1, 2:
        settings = ARCHITECTURES["llama"][0] | {"num_hidden_layers": layers}
        compile_on_fake_cuda("llama", settings, inputs)
    assert launches(graphs[1]) - launches(graphs[0]) <= 15


@pytest.mark.pretrained
def test_every_kernel_of_the_benchmarks_models(graphs):
    import workloads

    _compile_workloads(workloads, graphs)


@pytest.mark.slow
def test_every_kernel_of_the_gpu_benchmark(graphs):
    import gpu_models

    _compile_workloads(gpu_models, graphs)


def _compile_workloads(workloads, graphs):
    for workload in map(workloads.load, workloads.WORKLOADS):
        with torch.no_grad():
            Compiled(workload.function, "triton", dynamic=False)(*workload.args)
    assert len(graphs) == len(workloads.WORKLOADS)
    assert_fit(binaries_of(graphs, NVIDIA + AMD))
