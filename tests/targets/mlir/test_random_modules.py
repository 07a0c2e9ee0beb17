"""Each dialect on its consumer, against the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
from consumers import consumer
from graphs import RandomGraph, tensor

from rushlight.ir.binding import bind
from rushlight.ir.interpreter import interpret
from rushlight.ir.pointwise import widened
from rushlight.ir.types import DType
from rushlight.targets.mlir.write import write_mlir

SEEDS = {"linalg": range(12), "stablehlo": range(40), "tosa": range(9, 50)}
"""Fewer for IREE, which is slow to compile."""


@pytest.mark.parametrize(
    "dynamic", [pytest.param(False, marks=pytest.mark.slow), True], ids=["static", "dynamic"]
)
def test_random_graphs_agree_with_the_interpreter(dialect, dynamic):
    ran = 0
    for seed in SEEDS[dialect][dynamic::2]:
        graph = RandomGraph(seed).graph
        graph = replace(graph, inputs=(*graph.inputs, tensor(*graph.symbols, dtype=DType.i32)))
        calls = [dict(zip(graph.symbols, sizes, strict=True)) for sizes in [(8, 13), (9, 5)]]
        values = [x for node in graph.nodes for x in node.operands + node.results]
        if dialect == "tosa" and any(x.dtype is DType.f64 or 0 in x.shape for x in values):
            continue  # TOSA has neither.
        graph = graph if dynamic else bind(graph, calls.pop())
        run, numbers = (
            consumer(write_mlir(graph, dialect), dialect),
            np.random.default_rng(seed),
        )
        for sizes in calls:
            shapes = [bind(x.shape, sizes) for x in graph.inputs]
            arrays = [
                x.dtype.cast(np.asarray(numbers.integers(-3, 5, shape)))
                for x, shape in zip(graph.inputs, shapes, strict=True)
            ]
            expected = interpret(graph, [sizes[symbol] for symbol in graph.symbols], arrays)
            for got, wanted in zip(run(*arrays), expected, strict=True):
                got = widened(got.view(wanted.dtype))
                np.testing.assert_allclose(got, widened(wanted), 1e-5, 1e-5, err_msg=f"seed {seed}")
        ran += 1
    assert ran >= 6
