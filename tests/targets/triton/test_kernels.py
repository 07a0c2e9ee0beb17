"""Triton kernels in its interpreter, against ours and against eager."""

import copy

import pytest
import torch
from frontend.test_training import ResNet, Transformer
from graphs import RandomGraph
from harness import Compiled, assert_same, check

from rushlight.dump import Dump
from rushlight.pipeline import compile_graph
from rushlight.targets.triton import program


def for_triton(graph, layout):
    return compile_graph(graph, layout, "triton", Dump())


@pytest.mark.parametrize("wide", [False, True], ids=["32-bit indices", "64-bit indices"])
def test_random_graphs_agree_with_the_interpreter(wide, monkeypatch, request):
    monkeypatch.setattr(program, "_SMALL", 0 if wide else program._SMALL)
    for number in range(request.config.getoption("graphs") // (40 if wide else 10)):
        try:
            RandomGraph(seed := 2 * number + wide).check(2, for_triton)
        except Exception as error:
            error.add_note(f"RandomGraph({seed})")
            raise


@pytest.mark.parametrize("kind", [ResNet, Transformer])
def test_small_models_forward_and_backward(kind):
    eager, batch = kind(), [x[:2] for x in kind.batch()]
    ours = copy.deepcopy(eager)
    losses = Compiled(ours, "triton", dynamic=False)(*batch), eager(*batch)
    assert_same(*losses)
    gradients = map(torch.autograd.grad, losses, ([*x.parameters()] for x in (ours, eager)))
    assert_same(*gradients, rtol=1e-4, atol=1e-5)


def test_nans_and_signed_zeros():
    def function(x):
        return x.amax(1), x.amin(0), x.cummax(1).values, x.relu(), 1 / -x, x.argmax(1)

    calls = [torch.randn(3, n).round() for n in (5, 40)]
    for x in calls:
        x[1, 2] = torch.nan
    check(function, *zip(calls), target="triton")


def test_a_bad_index_raises_before_anything_is_written():
    def function(x, index):
        return x.add_(1)[index]

    x = torch.zeros(4)
    with pytest.raises(IndexError):
        Compiled(function, "triton")(x, torch.tensor([1, 4]))
    assert not x.any()


def test_a_minilm_layer_takes_at_most_ten_launches(modules, monkeypatch):
    import transformers

    def launches(layers):
        sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
        config = transformers.BertConfig(vocab_size=9, num_hidden_layers=layers, **sizes)
        model, ids = transformers.BertModel(config).eval(), torch.ones(8, 128, dtype=torch.int64)
        with torch.no_grad():
            Compiled(lambda x: model(x, x).last_hidden_state, "triton", dynamic=False)(ids)
        return len(modules[-1].steps)

    monkeypatch.setattr(program.TritonProgram, "run", lambda *_: None)
    assert launches(3) - launches(2) <= 10
