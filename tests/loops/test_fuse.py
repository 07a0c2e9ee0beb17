import pytest
import torch
import torch.nn.functional as F
from harness import check

PAIRS = [(torch.randn(shape), torch.randn(shape)) for shape in [(9, 5, 37), (4, 11, 130)]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: F.layer_norm(x + y, x.shape[-1:], y[0, 0], y[1, 0]),
        lambda x, y: (x * y).softmax(-1),
        lambda x, y: (x * y).softmax(1),
        lambda x, y: (x - y).log_softmax(-1).argmax(-1),
        lambda x, y: (h := F.silu(x) * y) * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x, y: ((x + y).flatten(0, 1).softmax(-1), (x + y).tanh()),
        lambda x, y: (x.sin() + y, x * 2, y - x),
        lambda x, y: (x.sum(-1), x.amax(-1), (x * y).mean(-1)),
    ],
    ids=[
        "layer-norm",
        "softmax",
        "outer-softmax",
        "argmax",
        "rms-norm",
        "through-view",
        "siblings",
        "sibling-reductions",
    ],
)
def test_one_kernel_and_no_intermediate_memory(function, loop_programs):
    check(function, *PAIRS, target="cpu")
    (program,) = loop_programs
    assert len(program.steps) == 1
    assert program.memory.blocks == ()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (h := (x + y).exp()) + h.flip(1),
        lambda x, y: (h := x * y) - h.sum(-1, keepdim=True) - h.sum(0),
        lambda x, y: torch.searchsorted(x.abs().cumsum(-1), y),
    ],
    ids=["another-point", "crossing-reductions", "whole-buffer"],
)
def test_a_read_of_other_points_waits_for_the_producer(function, loop_programs):
    check(function, *PAIRS, target="cpu")
    assert len(loop_programs[0].steps) > 1


def test_a_chain_longer_than_the_recursion_limit():
    def function(x):
        for _ in range(600):
            x = -x + 1
        return x

    check(function, (torch.randn(5),), target="cpu", dynamic=False)
