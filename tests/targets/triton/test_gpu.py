"""On a real GPU: `make test-gpu`."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from frontend.test_training import ResNet, Transformer, compiled
from fuzzing.programs import generate
from harness import assert_same
from torch.utils._pytree import tree_map

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or os.environ["TRITON_INTERPRET"] == "1",
    reason="it needs a GPU, and TRITON_INTERPRET=0",
)


@pytest.mark.parametrize("seed", range(100))
def test_random_programs(seed):
    program = next(x for x in map(generate, range(seed * 9, seed * 9 + 9)) if "> 0]" not in str(x))
    torch.compiler.reset()
    ours = compiled(program.function(), dynamic=program.is_dynamic)
    for call in range(1 + program.is_dynamic):
        expected = program.function()(*program.arguments(call))
        args = [x.cuda() for x in program.arguments(call)]
        with torch.device("cuda"):
            assert_same(tree_map(torch.Tensor.cpu, ours(*args)), expected)


@pytest.mark.parametrize("kind", [ResNet, Transformer])
def test_small_models_forward_and_backward(kind):
    eager, batch = kind(), kind.batch()
    ours = copy.deepcopy(eager).cuda()
    losses = compiled(ours)(*(x.cuda() for x in batch)).cpu(), eager(*batch)
    assert_same(*losses)
    gradients = map(torch.autograd.grad, losses, ([*x.parameters()] for x in (ours, eager)))
    assert_same(*gradients, rtol=1e-4, atol=1e-5, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_products_in_other_dtypes(dtype):
    def function(x):
        return x @ x.mT, F.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = torch.randint(-2, 3, (2, 3, 70, 64)).to(dtype) / 4
    expected = [y.to(dtype) for y in function(x.double())]
    assert_same(list(compiled(function)(x.cuda())), expected, check_device=False)


def test_the_callers_stream_and_a_bad_index():
    run, x = compiled(lambda x, index: x[index] * 2), torch.arange(4.0, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert run(x, torch.tensor([3, 1], device="cuda")).tolist() == [6, 2]
    with pytest.raises(IndexError):
        run(x, torch.tensor([3, 4], device="cuda"))


def test_dividends_that_count_up_from_below_zero():
    def function(x):
        counts = torch.arange(1024, device=x.device) - 512
        return x + counts % 16, x + counts.div(16, rounding_mode="trunc"), (x + 1e-40).ceil()

    x = torch.zeros(1024, device="cuda")
    assert_same(compiled(function)(x), function(x))


def test_more_elements_than_32_bits_count():
    x = torch.zeros(2**31 + 5, dtype=torch.int8, device="cuda")
    x[-1] = 3
    assert compiled(lambda x: x + 1)(x)[-2:].tolist() == [1, 4]
