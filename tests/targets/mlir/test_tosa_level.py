"""TOSA at level 8k, on its validator and reference model: what is made to fit, and what cannot."""

import json
import random

import numpy as np
import pytest
import safetensors
import torch
import torch.nn.functional as F
from consumers import ConsumerError, consumer, tosa_target, validate_tosa
from exporting import check_export, check_text, export_dynamic, run_without_empty_tensors
from harness import assert_same
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import rushlight
from rushlight import ops
from rushlight.ir import DType, Graph, TensorType, Value
from rushlight.ir.interpreter import interpret
from rushlight.targets.mlir.write import write_mlir

slow = pytest.mark.slow


def randn(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


def check_8k(function, *calls, **tolerances):
    program = (export_dynamic if calls[1:] else rushlight.export)(function, calls[0])
    text = program.to_mlir("tosa", level="8k")
    check_text(text, "tosa", function, *calls, **tolerances)
    return text


# Ranks


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
def test_every_kind_of_op_folds_a_high_rank(dynamic):
    weight = torch.randn(2, 1, 2, 1, 2, 1, 2, 3)

    def function(x):
        y = x.view(-1, 3, 2, 2, 2, 2, 2, 3)
        results = [
            y.permute(7, 5, 3, 1, 6, 4, 2, 0),
            y.flip(0, 1, 2, 3, 5, 6, 7),
            y[:, 1:, :1, :, 1:, :, :1, ::2],
            F.pad(y, (1, 0, 0, 1) * 3 + (1, 1), value=2.0),
            y.sum((0, 2, 4, 6)) + y.amax((1, 3, 5, 7)).sum(),
            y[:, :1] * weight.transpose(0, 7).transpose(0, 7).flip(0).sum(0, keepdim=True),
            y[:, :1, :, :1, :, :1, :, :1].expand(-1, 2, -1, 3, -1, 2, -1, 3),
            torch.cat([y, -y], 3).argmax(3),
            y.softmax(4) @ y.mT,
            y.cumsum(1).tril(),
            y.sort(1).values,
        ]
        return [x.flatten() for x in results]

    check_8k(function, *[randn((n, 288)) for n in (2, 3)][: 1 + dynamic])


@slow
def test_any_transpose_folds():
    numbers = random.Random(0)
    shapes = [[numbers.choice([1, 2, 2, 3]) for _ in range(rank)] for rank in [*range(7, 13)] * 3]
    orders = [numbers.sample(range(len(shape)), len(shape)) for shape in shapes]

    def function(*xs):
        return [x.view(s).permute(k).flatten() for x, s, k in zip(xs, shapes, orders, strict=True)]

    check_8k(function, randn(*(int(np.prod(shape)) for shape in shapes)))


def test_pools_in_three_dimensions():
    def function(x):
        return F.avg_pool3d(x, 2, 1, 1), *F.max_pool3d(x, 3, 2, return_indices=True)

    check_8k(function, randn((2, 3, 5, 6, 7)))


# Windows, lists and nesting


@slow
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv1d(2, 3, 3, dilation=4096, padding=4096),
        lambda: nn.Conv1d(2, 2, 2, dilation=9000, groups=2),
        lambda: nn.Conv1d(2, 1, 8200, stride=3000),
        lambda: nn.Conv1d(2, 3, 3, stride=8500, padding=1),
        lambda: nn.Conv1d(2, 3, 3, stride=50, padding=8200),
        lambda: nn.Conv1d(2, 3, 3, dilation=4096, dtype=torch.bfloat16),
        lambda: nn.MaxPool2d((1, 9000), (1, 4000), padding=(0, 100)),
        lambda: nn.MaxPool2d((1, 2), (1, 8300)),
        lambda: nn.AvgPool2d((1, 8500)),
    ],
)
def test_a_window_beyond_the_level_is_split(layer):
    dtype = next(iter((layer := layer()).parameters()), torch.ones(1)).dtype
    calls = [(torch.randn(2, 2, n, dtype=dtype),) for n in (17500, 33000)]
    tolerances = {
        "atol": 1e-2 if dtype is torch.bfloat16 else 1e-4,
        "rtol": 1e-2 * (dtype.itemsize < 4),
    }
    text = check_8k(layer, calls[0], **tolerances)
    assert "conv2d" in text or "pool2d" in text
    check_8k(layer, *calls, **tolerances)


def test_a_long_concatenation():
    check_8k(lambda x: torch.stack([x, -x] * 70, 1), randn((2, 3)))


@slow
def test_branches_and_loops_with_many_tensors_or_high_ranks():
    weights = [torch.randn(3) / 9 for _ in range(70)]

    def function(x, rows):
        def body(count, y):
            return count + 1, (y * sum(weights)).sin()

        start = torch.zeros((), dtype=torch.int32), x.view(1, 2, 1, 2, 1, 2, 3)
        _, y = torch.while_loop(lambda count, _: count < 3, body, start)
        many = torch.cond(
            x.sum() > 0,
            lambda y: [rows * 2, *(y + w for w in weights)],
            lambda y: [rows + 1, *(y * w for w in weights)],
            (y,),
        )
        return [x.flatten() for x in many]

    calls = [(sign * torch.rand(24), torch.randn(n, 2)) for sign, n in ((1, 3), (-1, 5))]
    shapes = [None, {0: Dim("n")}]
    text = rushlight.export(function, calls[0], dynamic_shapes=shapes).to_mlir("tosa", level="8k")
    check_text(text, "tosa", function, *calls)


def nested_branches(x, depth, innermost):
    if depth == 0:
        return innermost(x)
    deeper = lambda y: nested_branches(y, depth - 1, innermost)  # noqa: E731
    return torch.cond(x.sum() > depth, lambda y: y * depth, deeper, (x,))


@slow
def test_branches_nested_too_deep_become_selects():
    def function(x):
        return nested_branches(x, 7, torch.neg)

    text = rushlight.export(function, randn(2)).to_mlir("tosa", level="8k")
    assert text.count("tosa.cond_if") == 5
    check_text(text, "tosa", function, *((torch.full((2,), x),) for x in (0.1, 0.7, 1.2, 9.0)))


# What cannot fit


def test_all_that_cannot_fit_is_named_in_one_error():
    def function(high, x):
        folded = high.flatten().exp()
        return folded, (x[:, None] * x).sum(0)

    program = rushlight.export(function, randn((2,) * 7, 2**15))
    with pytest.raises(rushlight.UnsupportedError, match="level 8k") as caught:
        program.to_mlir("tosa", level="8k")
    caught.match(r"the argument high: .* rank 7, and MAX_RANK is 6")
    caught.match(r"aten\.(flatten|view).*, at .*test_tosa_level\.py:\d+: .*MAX_RANK")
    caught.match(r"aten\.mul.*, at .*test_tosa_level\.py:\d+: .* 4294967296 bytes.*MAX_LOG2_SIZE")
    assert "exp" not in str(caught.value).replace("export", "")

    text = program.to_mlir("tosa")
    assert text == program.to_mlir("tosa", level="none")
    validate_tosa(text, tosa_target(text).replace("8k", "none"))
    with pytest.raises(ConsumerError, match="level check"):
        validate_tosa(text)
    with pytest.raises(rushlight.InputError, match="unknown level '8K'"):
        program.to_mlir("tosa", level="8K")


@slow
def test_a_loop_nested_too_deep_is_refused():
    def loop(x):
        return torch.while_loop(lambda y: y.sum() < 9, lambda y: (y + 1,), (x,))[0]

    fits, too_deep = (
        rushlight.export(lambda x, n=n: nested_branches(x, n, loop), randn(2)) for n in (4, 5)
    )
    validate_tosa(fits.to_mlir("tosa", level="8k"))
    with pytest.raises(rushlight.UnsupportedError, match=r"while_loop.*MAX_NESTING"):
        too_deep.to_mlir("tosa", level="8k")
    with pytest.raises(ConsumerError, match="MAX_NESTING"):
        validate_tosa(too_deep.to_mlir("tosa"))


def test_a_kept_op_is_checked_too():
    def function(x):
        return F.gelu(x.view((2,) * 7)).flatten()

    program = rushlight.export(function, randn(128), keep=["aten.gelu"])
    with pytest.raises(rushlight.UnsupportedError, match=r"aten\.gelu.*MAX_RANK"):
        program.to_mlir("tosa", level="8k")


# Empty tensors


class WithEmptyTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.none, self.some = nn.Parameter(torch.ones(0, 3)), nn.Parameter(torch.randn(3))
        self.register_buffer("seen", torch.ones(0))
        self.register_buffer("total", torch.ones(3))

    def forward(self, past, x):
        self.seen.add_(1)
        self.total.add_(x.sum(0))
        return past * 2, torch.cat([past, self.none, x]) * self.some, past.sum(0)


def test_empty_tensors_are_left_out_of_the_signature_and_the_weights(tmp_path):
    model, args = WithEmptyTensors().eval(), randn((0, 3), (2, 3))
    program = rushlight.export(model, args, dynamic_shapes=[None, {0: Dim("n")}])
    with pytest.raises(rushlight.UnsupportedError, match=r"no empty tensors.*drop_empty"):
        program.to_mlir("tosa")
    program.save_mlir(tmp_path / "m.mlir", "tosa", level="8k", drop_empty=True)
    with safetensors.safe_open(tmp_path / "m.safetensors", "pt") as file:
        held = {x: file.get_tensor(x) for x in json.loads(file.metadata()["arguments"])}
        assert [*held] == ["total", "some"] and {*file.keys()} == {*held}
    args = randn((0, 3), (5, 3))
    with torch.no_grad():
        wanted = [*model(*args), model.total]
    texts = (tmp_path / "m.mlir").read_text("utf-8"), program.to_mlir("tosa", drop_empty=True)
    for text, further in zip(texts, ([*held.values()], [held["total"]]), strict=True):
        run = consumer(text, "tosa")
        assert_same(run_without_empty_tensors(run, args, further, like=wanted), wanted)


def test_empty_tensors_within_a_program_vanish():
    def function(x):
        none = x[:0] * 2
        joined = torch.cond(
            x.sum() > 0, lambda a, b: torch.cat([a, b]), lambda a, b: a.sum() - b, (none, x)
        )
        return (
            joined,
            none.T @ none,
            none.softmax(0).prod(0),
            F.gelu(F.batch_norm(none, x[0], x[1])).sum(0),
        )

    text = rushlight.export(function, randn((2, 3)), keep=["aten.gelu"]).to_mlir("tosa")
    check_text(text, "tosa", function, (torch.rand(2, 3),), (-torch.rand(2, 3),))


# Random ops, and 64-bit types


def test_random_ops_follow_the_seed_and_have_their_distributions():
    def function(x):
        inner = torch.cond(x.sum() > 0, torch.rand_like, torch.zeros_like, (x,))
        return F.dropout(x, 0.25), torch.randn_like(x), torch.randint(3, 10, x.shape), inner

    x = torch.ones(4000)
    run = consumer(rushlight.export(function, (x,)).to_mlir("tosa", level="8k"), "tosa")
    first, again, other = (run(x.numpy(), np.int64(seed)) for seed in (2**62 + 1, 2**62 + 1, 7))
    for a, b, c in zip(first, again, other, strict=True):
        assert (a == b).all() and (a != c).mean() > 0.3
    dropped, normal, whole, uniform = first
    assert abs((dropped == 0).mean() - 0.25) < 0.03 and abs(uniform.mean() - 0.5) < 0.03
    assert abs(normal.mean()) < 0.06 and abs(normal.std() - 1) < 0.06
    assert {*whole} == {*range(3, 10)}


def test_u64_gives_the_interpreters_bits():
    inputs = [Value(TensorType(DType.i64, shape)) for shape in ((9, 1), (9,))]
    a, b = (ops.convert(x, DType.u64) for x in inputs)
    results = ops.rem(a, b), ops.pointwise("shift_right", ops.add(ops.mul(a, b), 2**64 - 3), 7)
    graph = Graph.of((), inputs, [ops.convert(x, DType.i64) for x in results])
    values = np.array([0, 1, -1, 7, -7, 2**63 - 1, -(2**63), 2**62 + 5, 12345678901234])
    arrays = [values[:, None], values]
    got = consumer(write_mlir(graph, "tosa"), "tosa")(*arrays)
    np.testing.assert_array_equal(got, interpret(graph, [], arrays))


def test_an_integer_argument_that_is_only_a_value():
    def function(x, n):
        return x * n + (2 * n + 1) // 3

    shapes = {"x": None, "n": Dim.DYNAMIC}
    text = rushlight.export(function, (torch.randn(3), 4), dynamic_shapes=shapes).to_mlir("tosa")
    check_text(text, "tosa", function, (torch.randn(3), 4), (torch.randn(3), 11))


@slow
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_upsampling_needs_no_f64(mode):
    def function(x):
        return F.interpolate(x, scale_factor=2, mode=mode), F.interpolate(x, (7, 9), mode=mode)

    calls = randn((2, 3, 4, 5)), randn((3, 2, 6, 3))
    check_8k(function, calls[0])
    check_export(function, *calls, dialect="tosa")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Sequential(nn.Embedding(11, 6, padding_idx=0), nn.LayerNorm(6), nn.GELU())
        self.image = nn.Sequential(
            nn.Conv2d(3, 4, 3, stride=2, padding=1),
            nn.BatchNorm2d(4, track_running_stats=False),
            nn.ReLU(),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(4, 4, 3, groups=4),
            nn.MaxPool2d(2),
            nn.GroupNorm(2, 4),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
        self.head = nn.Linear(10, 5)

    def forward(self, words, image):
        return self.head(torch.cat([self.words(words).mean(1), self.image(image)], 1))


@slow
def test_steps_of_sgd_follow_eager():
    model = Classifier()

    def loss(weights, words, image, labels):
        scores = torch.func.functional_call(model, weights, (words, image))
        return F.cross_entropy(scores, labels, label_smoothing=0.1)

    def step(weights, rate, *batch):
        gradients = torch.func.grad(loss)(weights, *batch)
        return {name: x - rate * gradients[name] for name, x in weights.items()}

    def arguments(weights, rate):
        batch = torch.randint(11, (4, 7)), torch.randn(4, 3, 8, 8), torch.randint(5, (4,))
        return weights, torch.tensor(rate), *batch

    first = arguments({name: x.detach() for name, x in model.named_parameters()}, 0.1)
    traced = make_fx(step)(*first)
    text = rushlight.export(traced, first).to_mlir("tosa", level="8k")
    check_text(text, "tosa", step, first, arguments(step(*first), 0.05))


def test_an_fft_too_long_for_a_table_of_roots_needs_no_f64():
    program = rushlight.export(lambda x: torch.fft.rfft(x).abs(), randn(2**21))
    validate_tosa(program.to_mlir("tosa", level="8k"))
