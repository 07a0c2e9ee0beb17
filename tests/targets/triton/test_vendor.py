"""The choice between the vendor's routines and our kernels, and the answers of both."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled, assert_same, check
from targets.triton.test_attention import routines_of
from torch import nn

import rushlight
from rushlight.frontend.torch.dynamo.backend import backend
from rushlight.ir import sizes
from rushlight.targets import registry
from rushlight.targets.triton import choices, gemm
from rushlight.targets.triton.schedules import Scheduled


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_linear_layer_is_one_call_with_no_copy(dtype, graphs, nothing_is_tiny):
    def linear(x, weight, bias):
        return F.linear(x[:, 1:], weight, bias)

    calls = [
        [torch.randn(x).to(dtype) for x in ((n, 9), (k, 8), (k,))] for n, k in [(5, 7), (3, 4)]
    ]
    check(linear, *calls, target="triton")
    (graph,) = graphs
    assert routines_of(graphs) == ["matmul"] and len(graph.loops.steps) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_products_of_every_form(dtype, graphs, nothing_is_tiny):
    def function(x, y):
        square = (x @ y).tanh()
        scaled = torch.baddbmm(square[0], x[0], y[0], beta=2, alpha=0.5)
        return square @ square.mT, scaled, x[0, 0] @ y[0, 0, :, 0], (x.flip(2) * 2) @ y[:1, :1]

    def operands(*sizes):
        x = (torch.randint(-3, 4, sizes) / 4).to(dtype)
        return x, x.flip(0).mT

    check(function, operands(2, 3, 4, 5), operands(3, 2, 6, 8), target="triton")
    assert routines_of(graphs).count("matmul") >= 4


def test_a_result_that_is_returned_in_another_layout_or_written_to_an_input(nothing_is_tiny):
    def function(x, y, total):
        total.copy_(x @ y)
        return torch.view_as_complex(y.t() @ y[:, :2]), (y @ x).t().contiguous()

    calls = [(torch.randn(n, 3), torch.randn(3, n), torch.zeros(n, n)) for n in (4, 6)]
    check(function, *calls, target="triton")


def test_operands_with_math_bits_or_complex_dtypes(nothing_is_tiny):
    def function(x, y):
        return x.real @ y, x.conj().imag @ y

    calls = [(torch.randn(n, 3, dtype=torch.complex64), -torch.randn(3, n)) for n in (4, 6)]
    check(function, *calls, target="triton")


def test_a_cache_is_updated_in_place_around_the_vendors_calls(graphs, nothing_is_tiny):
    def function(x, weight, cache, position):
        cache.index_copy_(0, position, x @ weight)
        return x @ cache.t()

    args = torch.randn(1, 8), torch.randn(8, 8), torch.randn(300, 8), torch.tensor([5])
    check(function, args, target="triton", dynamic=False)
    assert sum(graphs[0].loops.memory.blocks) < args[2].nbytes / 10


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_forward_and_backward(layout, graphs, nothing_is_tiny):
    layers = (
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.ReLU(),
        nn.ConvTranspose2d(4, 6, 2, 2),
        nn.Conv2d(6, 4, 2, groups=2, bias=False),
    )
    eager = nn.Sequential(*layers).to(memory_format=layout)
    ours = copy.deepcopy(eager)
    compiled = Compiled(ours, "triton")
    for size in 8, 12:
        x = torch.randn(2, 3, size, size + 2).contiguous(memory_format=layout).requires_grad_()
        results = compiled(x), eager(x)
        gradients = [
            torch.autograd.grad(y.sum(), [x, *model.parameters()])
            for y, model in zip(results, (ours, eager), strict=True)
        ]
        assert_same(*results)
        assert_same(*gradients, rtol=1e-5, atol=1e-4)
    assert routines_of(graphs) == ["convolution"] * 3 + ["convolution_backward"] * 3


def test_a_convolutional_network_stays_channels_last(graphs, nothing_is_tiny):
    def function(x, weight):
        for _ in range(3):
            x = F.conv2d(x, weight, padding=1).relu()
        return x

    check(
        function,
        (torch.randn(2, 4, 5, 6), torch.randn(4, 4, 3, 3) / 8),
        target="triton",
        dynamic=False,
    )
    calls = [x for x in graphs[0].loops.steps if hasattr(x, "op")]
    assert [x.arguments[0].strides[1] for x in calls] == [1] * 3 and len(
        graphs[0].module.launches
    ) == 4


def test_scatters_with_no_atomic_or_that_must_be_deterministic(graphs):
    def function(x, index, updates):
        most = x.scatter_reduce(1, index.expand(3, -1), updates, "amax")
        return most, x.short().index_add(1, index, updates.short()), x.index_add(1, index, updates)

    calls = [
        (torch.randn(3, n), torch.randint(n, (k,)), torch.randint(9, (3, k)) * 1.0)
        for n, k in [(7, 300), (4, 9)]
    ]
    check(function, *calls, target="triton")
    assert routines_of(graphs) == ["scatter"] * 2
    torch.use_deterministic_algorithms(True)
    try:
        check(function, *calls, target="triton")
    finally:
        torch.use_deterministic_algorithms(False)
    assert routines_of(graphs[1:]) == ["scatter"] * 3


def own_choices(graph):
    kernels = (x for x in graph.loops.steps if hasattr(x, "nests"))
    return [x.nests[0].origin.op for x in kernels if isinstance(x.nests[0].origin.op, Scheduled)]


def in_mode(function, mode):
    torch.compiler.reset()
    options = {"target": "triton", "fallback": "error"}
    return torch.compile(
        function,
        backend=lambda *x: backend(*x, mode=mode, options=options),
        fullgraph=True,
        dynamic=False,
    )


@pytest.mark.parametrize("winner", ["ours", "the vendor's"])
def test_a_close_choice_is_timed_once_and_cached(
    winner, gpu, graphs, nothing_is_tiny, monkeypatch, tmp_path
):
    trials, timed = [], choices._seconds

    def seconds(graph, *rest):
        trials.append(timed(graph, *rest))
        return 1e-6 if ("vendor_call" in str(graph)) == (winner != "ours") else 2e-6

    def function(x, weight):
        return (torch.relu(x @ weight.t()) @ weight.t()).relu()

    gpu.can_time, args = True, (torch.randn(4, 8), torch.randn(8, 8))
    monkeypatch.setattr(choices, "_seconds", seconds)
    monkeypatch.setenv("RUSHLIGHT_CACHE_DIR", str(tmp_path))
    for _ in range(2):
        monkeypatch.setattr(choices, "TIMES", {})
        assert_same(in_mode(function, None)(*args), function(*args))
    assert len(trials) == 2 and min(trials) > 0
    assert routines_of(graphs[-1:]) == ["matmul"] * 2 * (winner != "ours")
    assert all("ours took 1.0 us" in x.reason for x in own_choices(graphs[-1]))


def test_each_way_that_max_autotune_tries_is_right(gpu, graphs, nothing_is_tiny, monkeypatch):
    def function(x, weight, image):
        heads = x[:, :32].reshape(1, 2, 40, 16).to(x.dtype if x.itemsize == 8 else torch.half)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return x @ weight, F.conv2d(image, image[:, :, :2, :2].repeat(20, 1, 1, 1)), attended

    args = [torch.randint(-2, 3, x) / 4 for x in ((40, 530), (530, 70), (1, 3, 7, 9))]
    gpu.can_time, seen, exact = True, set(), function(*(x.double() for x in args))[2]
    for turn in range(-1, 4):

        def times(site, ways, *_, turn=turn):
            return [float(k != turn % len(ways)) for k in range(len(ways))]

        monkeypatch.setattr(choices, "_times", times)
        *products, attended = in_mode(function, "max-autotune-no-cudagraphs")(*args)
        assert_same(products, [*function(*args)[:2]])
        assert (attended - exact).abs().max() <= 2 * (function(*args)[2] - exact).abs().max()
        seen |= {(type(x), x.tile, "split" in x.reason) for x in own_choices(graphs[-1])}
    assert len(seen) >= 8 and any(is_split for *_, is_split in seen)
    assert {*routines_of(graphs)} == {"matmul", "convolution", "attention"}


def test_trials_can_be_built_for_every_kind_of_site(gpu, nothing_is_tiny, monkeypatch):
    def function(x, mask):
        x = F.conv2d(x, x[:1, :, :1, :1].repeat(2, 1, 1, 1))
        return F.scaled_dot_product_attention(x, x, x, mask) @ x.mT

    monkeypatch.setattr(choices, "_ROUNDS", 1)
    monkeypatch.setattr(choices, "_CALLS", 1)
    monkeypatch.setattr(choices, "TIMES", {})
    gpu.can_time = True
    x, mask = (torch.randn(1, 2, 5, 8) / 2).requires_grad_(), torch.rand(5, 5) > 0.2
    results = in_mode(function, "max-autotune-no-cudagraphs")(x, mask), function(x, mask)
    assert_same(*([y, *torch.autograd.grad(y.sum(), x)] for y in results))
    assert len(choices.TIMES) >= 4


def test_explain_shows_each_choice(gpu, monkeypatch, tmp_path):
    def function(x, weight, index):
        image = F.conv2d(x.view(1, 4, 64, 256), weight[:32, :36].reshape(32, 4, 3, 3))
        heads = x.view(1, 2, 256, 128)
        attended = F.scaled_dot_product_attention(heads, heads, heads)
        return (x @ weight)[index, :4] @ weight[:4, :4], image, attended

    monkeypatch.setitem(registry._FOR_DEVICES, "cpu", "triton")
    args = torch.randn(256, 256), torch.randn(256, 256), torch.arange(3)
    explanation = rushlight.explain(function, args)
    steps = explanation.to_dict()["graphs"][0]["steps"]
    assert {(x["kind"], x["choice"], x["flops"]) for x in steps if x["choice"]} == {
        ("matmul", "the vendor's matmul, since it has nothing to fuse", 2 * 256**3),
        ("matmul", "our own kernel, since it is tiny", 2 * 3 * 4 * 4),
        ("convolution", "the vendor's convolution, since it is large", 2 * 32 * 62 * 254 * 36),
        ("attention", "the vendor's attention, since it is large", 4 * 2 * 256 * 256 * 128),
    }
    explanation.save_html(tmp_path / "page.html")
    assert all(
        "since it is tiny" in x
        for x in (repr(explanation), (tmp_path / "page.html").read_text("utf-8"))
    )


def test_a_deterministic_update_of_a_large_table_is_in_place(graphs):
    def function(table, other, index, updates):
        table.index_add_(1, index, updates)
        other[:, index] = updates

    torch.use_deterministic_algorithms(True)
    try:
        calls = [
            (*torch.randn(2, 32, n), torch.tensor([5, 2, 5]), torch.randn(32, 3)) for n in (900, 7)
        ]
        calls = [[x.clone() for x in args] for args in calls]
        check(function, *calls, target="triton")
    finally:
        torch.use_deterministic_algorithms(False)
    assert routines_of(graphs) == ["scatter"] * 2
    assert sum(map(sizes.hint, graphs[0].loops.memory.blocks)) < calls[0][0].nbytes / 4


def test_a_batch_of_one_is_not_copied_for_its_strides(nothing_is_tiny, monkeypatch):
    def function(x, mask, image):
        return F.scaled_dot_product_attention(x, x, x, mask), F.conv2d(
            image, image[..., :2, :2].repeat(3, 1, 1, 1)
        )

    copies, copy = [], torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *x: copies.append(x[0].shape) or copy(*x))
    image = torch.randn(1, 8, 6, 6).contiguous(memory_format=torch.channels_last)
    args = torch.randn(1, 32, 4, 16).transpose(1, 2), torch.randn(32, 32), image
    assert_same(Compiled(function, "triton", dynamic=False)(*args), function(*args))
    assert not [x for x in copies if len(x) == 4]


def test_tf32_operands_are_rounded_and_not_truncated(gpu, monkeypatch):
    monkeypatch.setattr(gemm, "_WORTH_TF32", 0)
    compiled, x = Compiled(lambda x, y: x @ y, "triton"), torch.full((3, 4), 1 + 3 * 2.0**-12)
    x[1] = torch.nan
    assert_same(compiled(x, torch.eye(4)), x, rtol=0, atol=0)
    monkeypatch.setattr(gpu, "allows_tf32", lambda: (True, False))
    assert_same(compiled(x, torch.eye(4)), x + 2.0**-12, rtol=0, atol=0)
