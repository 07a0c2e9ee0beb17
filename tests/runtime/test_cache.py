"""The cache on disk, and frozen weights, which must not get into it."""

import os

import pytest
import torch
from harness import Compiled, assert_same
from systems import WINDOWS, let_others_write
from torch import nn

import rushlight
from rushlight.runtime import cache, threads
from rushlight.support.platform import system


@pytest.fixture
def folder(tmp_path, monkeypatch):
    threads.services(2)  # On Windows, the runtime has code of its own to keep.
    monkeypatch.setenv("RUSHLIGHT_CACHE_DIR", str(tmp_path))
    return tmp_path / f"code-{system.user()}"


def looking_up(x, ids):
    table = x + torch.tensor([*range(20)])[: x.shape[0], None]
    return torch.linalg.svdvals(table[ids] @ table[ids].t() + torch.eye(ids.shape[0]))


def test_a_hit_has_its_constants_checks_and_extern_calls(folder, loop_programs):
    for _ in range(2):
        compiled = Compiled(looking_up, fallback="allow")
        for args in [(torch.randn(n, 3) / 9, torch.tensor([0, 1] * (n - 2))) for n in (4, 5)]:
            assert_same(compiled(*args), looking_up(*args), rtol=1e-4, atol=1e-4)
        with pytest.raises(IndexError):
            compiled(args[0], args[1] + 4)
    assert len(loop_programs) == len(list(folder.iterdir())) == 1
    assert WINDOWS or folder.stat().st_mode & 0o777 == 0o700


def test_graphs_that_differ_only_in_a_long_constant_do_not_share_an_entry(folder):
    for last in (1.0, 2.0):
        result = Compiled(lambda x, last=last: x + torch.tensor([0.0] * 19 + [last]), dynamic=False)
        assert result(torch.zeros(20))[-1] == last


@pytest.mark.parametrize("harm", ["empty", "cut", "flipped", "shared folder"])
def test_harm_costs_a_compilation_and_nothing_else(folder, loop_programs, harm):
    x = torch.randn(5)
    Compiled(lambda x: x.exp())(x)
    (entry,) = folder.iterdir()
    data = entry.read_bytes()
    damaged = {"empty": b"", "cut": data[:-9], "flipped": data[:-1] + bytes([data[-1] ^ 1])}
    entry.write_bytes(damaged.get(harm, data))
    if harm == "shared folder":
        let_others_write(folder)
    assert_same(Compiled(lambda x: x.exp())(x), x.exp())
    assert len(loop_programs) == 2


def test_the_entries_unused_for_longest_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(folder / key, (age, age))
    assert cache.read("a") == bytes(1000)
    cache.write("d", bytes(1000))
    assert sorted(path.name for path in folder.iterdir()) == ["a", "c", "d"]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8))
        self.mixer = nn.Parameter(torch.randn(6, 7))
        self.layers[1].running_var.uniform_(1, 2)

    def forward(self, x):
        return self.layers(x) @ self.mixer + self.mixer.exp().sum(0)


@torch.no_grad()
def test_frozen_weights_are_those_of_each_instance(folder, loop_programs):
    models, x = [Network().eval() for _ in range(3)], torch.randn(2, 3, 8)
    for fresh_process in (False, True):
        torch.compiler.reset()
        options = {"freeze": True, "fallback": "error"}
        for model in [*models, models[0]][fresh_process:]:
            compiled = torch.compile(model, backend="rushlight", fullgraph=True, options=options)
            assert_same(compiled(x), model(x))
    _once, each_call = loop_programs
    assert "exp" not in str(each_call) and "sqrt" not in str(each_call)
    for model in models:
        assert_same(rushlight.export(model, (x,)).compile()(x), model(x))


@torch.no_grad()
def test_only_parameters_and_buffers_are_frozen_and_loading_a_checkpoint_shows():
    model = torch.nn.Linear(32, 32)
    model.memory, x = torch.randn(32, 32), torch.randn(4, 32)
    compiled = torch.compile(
        lambda x: model(x) @ model.memory,
        backend="rushlight",
        fullgraph=True,
        options={"freeze": True, "fallback": "error"},
    )
    for change in (
        lambda: None,
        lambda: model.memory.numpy().fill(0.5),
        lambda: model.load_state_dict(torch.nn.Linear(32, 32).state_dict()),
    ):
        change()
        assert_same(compiled(x), model(x) @ model.memory)


def frozen(model):
    torch.compiler.reset()
    options = {"freeze": True, "fallback": "error"}
    return torch.compile(model, backend="rushlight", fullgraph=True, options=options)


@pytest.mark.parametrize("order", [(True,), (False, True), (True, False)])
def test_weights_made_in_inference_mode_never_go_stale(order):
    compiled, x = frozen(lambda model, x: model(x)), torch.randn(8, 64)
    for inference in order:
        with torch.inference_mode(inference):
            model = nn.Linear(64, 64)
        with torch.inference_mode():
            for _ in range(2):
                assert_same(compiled(model, x), model(x))
                model.load_state_dict(nn.Linear(64, 64).state_dict())


@torch.no_grad()
def test_frozen_weights_follow_new_memory_and_running_statistics():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)).eval(), torch.randn(8, 32)
    other = nn.BatchNorm1d(32)

    def function(x):
        return model(x) * other.running_var.rsqrt()[1:].mean()

    compiled = frozen(function)

    def replace_twice():  # The second tensor is likely to get the address of the original.
        for _ in range(2):
            model[0].weight.data = torch.randn(32, 32) / 8

    for change in (lambda: None, lambda: model.train()(x + 3), lambda: other(x * 3), replace_twice):
        change()
        model.eval()
        assert_same(compiled(x), function(x))
