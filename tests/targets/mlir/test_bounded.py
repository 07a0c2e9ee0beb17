"""`bounded=True`: XLA compiles one executable, without refinement, for every admitted size."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
import xla_devices
from exporting import check_text
from graphs import RandomGraph, tensor
from torch.export import Dim
from torch.nn import functional

import rushlight
from rushlight.ir import DType, Symbol
from rushlight.ir.binding import bind
from rushlight.ir.interpreter import interpret
from rushlight.ir.pointwise import widened
from rushlight.targets.mlir.options import EntryPoint, MlirOptions
from rushlight.targets.mlir.write import write_mlir

ROWS, COLUMNS = Dim.DYNAMIC(max=7), Dim.DYNAMIC(max=10)


def check(function, *calls, shapes=({0: ROWS, 1: COLUMNS},), keep=(), **settings):
    program = rushlight.export(function, calls[0], dynamic_shapes=shapes, keep=keep)
    text = program.to_mlir("stablehlo", bounded=True)
    check_text(text, "stablehlo", function, *calls, run=xla_devices.bounded(text), **settings)
    return text


def matrices():
    return [(torch.randn(shape),) for shape in [(4, 6), (7, 10), (3, 5)]]


def test_movement():
    def function(x):
        written = x.clone()
        written[1:, -2:] = x[:-1, :2]
        joined = torch.cat([x, x.flip(0, 1), x[:, 1::2]], 1)
        return (
            x.flatten(),
            x.T.reshape(x.shape),
            joined,
            functional.pad(x, (1, 2), value=3),
            written,
        )

    text = check(function, *matrices())
    assert "@main(%0: tensor<?x?xf32, #stablehlo.bounds<7, 10>>" in text


@pytest.mark.slow
def test_padding_reaches_no_result():
    def function(x):
        image, order = x[None, None], x.argsort(1, descending=True)
        windows = functional.conv2d(image, image[..., :2, :2], padding=1)
        sums = torch.zeros(x.shape[1]).index_add(0, order[:, 0], x[:, 1])
        pooled = functional.max_pool2d(image, 2, padding=1)
        return x.softmax(1) @ x.T, x.var(), x.argmax(0), x.cumsum(1), order, windows, pooled, sums

    assert "while" not in check(function, *matrices())


@pytest.mark.slow
def test_sizes_that_depend_on_data():
    def function(x):
        picked = x[x > 0]
        return (x > 1).nonzero(), picked, picked.sum(), *x.round().unique(return_counts=True)

    check(function, *matrices(), (-torch.ones(2, 2),))


def test_a_mask_is_bounded_by_its_length():
    text = check(lambda x: x.masked_select(x > 0), *matrices()[:1], shapes=None)
    assert "-> (tensor<?xf32, #stablehlo.bounds<24>>)" in text


@pytest.mark.slow
def test_a_size_from_a_float_or_from_an_integer_argument():
    def function(x, n):
        return functional.interpolate(x[None], scale_factor=1.15), x[:, :n].sum(1)

    calls = [(x, n) for (x,), n in zip(matrices(), (3, 8, 2), strict=True)]
    check(function, *calls, shapes=({0: ROWS, 1: COLUMNS}, COLUMNS))


@pytest.mark.slow
def test_control_flow_and_kept_ops():
    def function(x):
        start = torch.tensor(0), x.softmax(0)
        _, y = torch.while_loop(lambda k, y: k < 2, lambda k, y: (k + 1, y + y.sum()), start)
        return torch.cond(x.sum() > 0, lambda y: y.flip(0), lambda y: y - y.mean(), (y,))

    assert "stablehlo.composite" in check(function, *matrices(), keep=["aten.softmax"])


@pytest.mark.slow
def test_a_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 88, "vocab_size": 50, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=4, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    check(model, *[(torch.randint(50, shape),) for shape in [(2, 6), (7, 10), (3, 2)]])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(120))
def test_random_graphs_agree_with_the_interpreter(seed):
    graph, numbers = RandomGraph(seed).graph, np.random.default_rng(seed)
    limited = {x: Symbol(x.name, x.low, 13, x.hint) for x in graph.symbols}
    graph = replace(graph, inputs=(*graph.inputs, tensor(*graph.symbols, dtype=DType.i32)))
    graph = replace(bind(graph, limited), symbols=(*limited.values(),))
    entry = EntryPoint.numbered(len(graph.inputs), options=MlirOptions(bounded=True))
    run = xla_devices.bounded(write_mlir(graph, "stablehlo", entry))
    for sizes in (8, 13), (9, 5):
        values = dict(zip(graph.symbols, sizes, strict=True))
        draws = (numbers.integers(-3, 5, bind(x.shape, values)) for x in graph.inputs)
        arrays = [x.dtype.cast(np.asarray(y)) for x, y in zip(graph.inputs, draws, strict=True)]
        for got, wanted in zip(run(*arrays), interpret(graph, sizes, arrays), strict=True):
            np.testing.assert_allclose(widened(got.view(wanted.dtype)), widened(wanted), 1e-5, 1e-5)


def test_a_size_with_no_bound_is_refused():
    def export(function, **settings):
        program = rushlight.export(function, (torch.tensor([1, 2, 3]),), **settings)
        return program.to_mlir("stablehlo", bounded=True)

    with pytest.raises(rushlight.InputError, match=r"x\.shape\[0\]: give its Dim a max"):
        export(lambda x: x + 1, dynamic_shapes=[{0: Dim("n")}])
    with pytest.raises(
        rushlight.InputError, match=r"repeat_interleave.*test_bounded.*check a bound"
    ):
        export(lambda x: torch.repeat_interleave(x))

    def stated(x):
        y = torch.repeat_interleave(x)
        torch._check(y.shape[0] <= 9)
        return y

    check(stated, (torch.tensor([1, 2, 3]),), (torch.tensor([4, 0, 5]),), shapes=None)
