"""Other packages' targets: the example on IREE, and small ones that stress the contract."""

import contextlib
import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from graphs import RandomGraph
from harness import assert_same, check
from torch import nn
from vendors import install, interpreted

import rushlight
import rushlight.lazy
from rushlight.extend import PRIMITIVES, Target, name_of
from rushlight.pipeline import compile_graph
from rushlight.support.dump import Dump
from rushlight.targets import plugins
from rushlight.targets.registry import find

CALLS = [(torch.randn(2, rows, 8),) for rows in (5, 12)]
graphs = []


class Small(Target):
    """Runs on the interpreter, with few primitives."""

    primitives = PRIMITIVES - {"attention", "convolution", "erf", "mean_var", "scan", "softmax"}

    def compile(self, graph):
        graphs.append(graph)
        return functools.partial(interpreted, graph)


class Adder(Small):
    primitives = ("add",)


class Misspelt(Small):
    primitives = ("plus",)


class Liar(Small):
    def compile(self, graph):
        return lambda x: [x[1:]]


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    install(monkeypatch, __name__, "Small", "Adder", "Misspelt", "Liar", "Missing", "CALLS")
    graphs.clear()


@pytest.fixture
def lazily_on_iree():
    rushlight.lazy.configure(target="iree", fallback="error")
    yield
    rushlight.lazy.configure(target="cpu", fallback="warn")


def block(x):
    y = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    return F.gelu(F.layer_norm(y, [8])).cumsum(2) / x.shape[1], x.transpose(1, 2)


def test_a_target_gets_only_the_primitives_that_it_declares_with_symbolic_sizes():
    check(block, *CALLS, target="small")
    (graph,) = graphs
    assert {name_of(node.op) for node in graph.walk()} <= Small.primitives and graph.symbols


@pytest.mark.parametrize("name", ["small", "iree"])
def test_writes_branches_and_errors_are_dealt_with_for_a_target(name):
    def function(x, ids):
        x.mul_(2)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x[ids]])

    check(
        function,
        (torch.ones(4), torch.tensor([3, 0])),
        (-torch.ones(7), torch.tensor([6, 1, 1])),
        target=name,
    )
    run = rushlight.export(function, (torch.ones(4), torch.tensor([3, 0]))).compile(name)
    with pytest.raises(IndexError):
        run(torch.ones(4), torch.tensor([4, 0]))


def test_a_target_is_not_asked_for_mere_views():
    check(lambda x: x.transpose(0, 2)[1:], *CALLS, target="small")
    assert not graphs


def test_random_ops_differ_from_call_to_call_without_compiling_again():
    run = rushlight.export(torch.rand_like, (torch.ones(50),)).compile("small")
    assert not torch.equal(run(torch.ones(50)), run(torch.ones(50))) and len(graphs) == 1


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("adder", rushlight.UnsupportedError, r"'adder':\n.*test_plugins.py:\d+: it needs mul"),
        ("misspelt", rushlight.InputError, "'plus', which is no primitive"),
        ("liar", rushlight.RushlightError, r"'liar' returned \('float32', \(2,\)\), not"),
        ("missing", rushlight.InputError, "cannot be loaded from vendor:Missing"),
        ("calls", rushlight.InputError, "cannot be loaded"),
        ("absent", rushlight.InputError, "'iree'.* not 'absent'"),
    ],
)
def test_a_target_at_fault_is_named(name, error, message):
    with pytest.raises(error, match=message):
        rushlight.export(lambda x: x * x, (torch.ones(3),)).compile(name)(torch.ones(3))


def test_the_example_serves_torch_compile_and_verify():
    check(block, *CALLS, target="iree")
    assert rushlight.verify(nn.Sequential(nn.Linear(8, 3), nn.Tanh()), CALLS[0], "iree")


def test_the_example_trains_lazily(lazily_on_iree):
    eager = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))
    models = {"cpu": eager, "lazy": copy.deepcopy(eager).to("lazy")}
    x, labels, losses = torch.randn(10, 8), torch.randint(3, (10,)), {}
    for device, model in models.items():
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(4):
            optimiser.zero_grad()
            loss = F.cross_entropy(model(x.to(device)), labels.to(device))
            loss.backward()
            optimiser.step()
            rushlight.lazy.mark_step()
            losses.setdefault(device, []).append(loss.detach().cpu())
    assert_same(losses["lazy"], losses["cpu"])
    assert losses["lazy"][-1] < losses["lazy"][0]


def test_the_example_runs_op_by_op(lazily_on_iree, monkeypatch):
    example, compiled = type(plugins._loaded("iree")), []
    compile = example.compile
    monkeypatch.setattr(example, "compile", lambda *args: compiled.append(1) or compile(*args))
    with rushlight.lazy.op_by_op():
        result = (CALLS[0][0].to("lazy") * 3).tanh().sum(1).cpu()
    assert_same(result, (CALLS[0][0] * 3).tanh().sum(1))
    assert len(compiled) == 3


@pytest.mark.parametrize(("lacking", "fewest_compiled"), [(1, 30), (6, 10)])
def test_whatever_a_target_lacks_is_expanded_rightly_or_refused(
    lacking, fewest_compiled, monkeypatch
):
    compiled = 0
    for seed in range(60):
        lost = random.Random(seed).sample(sorted(PRIMITIVES), lacking)
        monkeypatch.setattr(Small, "primitives", PRIMITIVES - {*lost})
        with contextlib.suppress(rushlight.UnsupportedError):
            RandomGraph(seed).check(2, lambda *args: compile_graph(*args, find("small"), Dump()))
            compiled += 1
    assert compiled >= fewest_compiled


def test_a_sum_in_other_primitives_may_be_of_nothing(monkeypatch):
    monkeypatch.setattr(Small, "primitives", PRIMITIVES - {"reduce"})
    shapes = [{1: torch.export.Dim("n", min=0)}]
    run = rushlight.export(lambda x: x.sum(1), CALLS[0], dynamic_shapes=shapes).compile("small")
    for x in torch.randn(2, 0, 8), torch.randn(2, 3, 8):
        assert_same(run(x), x.sum(1))


def test_a_power_that_a_target_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(Small, "primitives", PRIMITIVES - {"pow"})
    with pytest.raises(rushlight.UnsupportedError, match="it needs pow"):
        rushlight.export(lambda x: x**x, CALLS[0]).compile("small")
