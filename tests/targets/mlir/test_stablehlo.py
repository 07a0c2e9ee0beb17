"""Scans, updates in place, sizes computed in floats and portable artifacts, on XLA."""

import math
import random
import re
import sys

import jax
import numpy as np
import pytest
import torch
import xla_devices
from exporting import check_export, check_text
from harness import assert_same
from torch.export import Dim
from torch.nn import functional

import rushlight
from rushlight.ir import Graph, Symbol
from rushlight.ir.primitives import SizeValue
from rushlight.ir.sizes import evaluate
from rushlight.ops.formulas import Formulas
from rushlight.targets.mlir.float_sizes import with_integer_sizes


def test_a_scan_of_static_length_is_one_op():
    def function(x):
        return x.cumsum(1), x.cumprod(1), x.cummax(1).values, (x > 0).cumsum(1)

    calls = [(torch.randn(n, 37, 3),) for n in (2, 5)]
    calls[1][0][0, 9] = math.nan
    program = rushlight.export(function, calls[0], dynamic_shapes=[{0: Dim("n")}])
    text = program.to_mlir("stablehlo")
    assert text.count("stablehlo.reduce_window") == 4 and "while" not in text
    check_text(text, "stablehlo", function, *calls)


@pytest.mark.parametrize(
    "shape", [(1_000_000,), pytest.param((2, 100_000, 3), marks=pytest.mark.slow)]
)
def test_xla_takes_a_long_scan_in_short_windows(shape):
    x, axis = torch.randint(9, shape), len(shape) // 2
    text = rushlight.export(lambda x: x.cumsum(axis), (x,)).to_mlir("stablehlo")
    hlo = xla_devices.compiled(text).hlo_modules()[0].to_string()
    windows = re.findall(r"window=\{size=([\dx]+)", hlo)
    assert max(math.prod(map(int, x.split("x"))) for x in windows) <= 128
    check_text(text, "stablehlo", lambda x: x.cumsum(axis), (x,))


@pytest.mark.parametrize(("tokens", "op"), [(1, "dynamic_update_slice"), (3, "scatter")])
def test_a_donated_cache_is_written_in_place(tokens, op):
    def function(cache, positions, keys):
        cache.index_copy_(2, positions, keys)

    args = torch.randn(2, 4, 512, 8), torch.arange(tokens) + 5, torch.randn(2, 4, tokens, 8)
    text = rushlight.export(function, args).to_mlir("stablehlo", donate=True)
    assert f'"stablehlo.{op}"(%0,' in text and not re.search("transpose.*512", text)
    executable = xla_devices.compiled(text)
    given = [jax.numpy.array(x.numpy()).block_until_ready() for x in args]
    address = given[0].unsafe_buffer_pointer()
    (cache,) = executable.execute(given)
    assert cache.unsafe_buffer_pointer() == address and given[0].is_deleted()
    if tokens == 1:
        assert executable.get_compiled_memory_stats().temp_size_in_bytes < args[0].nbytes // 8
    function(*args)
    assert_same(torch.tensor(np.asarray(cache)), args[0])


def test_attention_reads_a_cache_as_it_lies():
    args = torch.randn(2, 4, 1, 8), torch.randn(2, 4, 50, 8), torch.randn(2, 4, 50, 8)
    text = check_export(functional.scaled_dot_product_attention, args, dialect="stablehlo")
    assert "transpose" not in text


def test_one_update_at_any_place():
    def function(x, row, column, values):
        return x.index_put((row, column), values), x.index_put((row[0],), values[0])

    def call(n, row):
        return torch.randn(n, 5, 3), torch.tensor([row]), torch.tensor([-2]), torch.randn(1, 3)

    shapes = [{0: Dim("n", min=1)}, None, None, None]
    text = rushlight.export(function, call(4, 1), dynamic_shapes=shapes).to_mlir("stablehlo")
    assert "scatter" not in text
    check_text(text, "stablehlo", function, call(4, -1), call(9, 6))


def test_refinement_folds_sizes_that_are_computed_in_floats():
    def function(x):
        return [functional.interpolate(x, scale_factor=scale) for scale in (1.15, 1.7)]

    assert int(1.15 * 100) == 114 and int(1.15 * 20) == 23
    check_export(function, *[(torch.randn(2, 2, n),) for n in (20, 100)], dialect="stablehlo")


FORMULAS = [
    *(f"int({scale} * n)" for scale in (1.15, 1.7, 0.6, 0.1, 1 / 3, 0.29, 1e-3, 2**0.5, 517.3)),
    "math.ceil(n * 1.1)",
    "math.floor(n / 0.7)",
    "math.floor(n * 0.35 + 0.5)",
    "round(n * 0.3 - 7.5)",
    "math.ceil(100.1 - n * 0.1)",
    "math.floor(-1.1 * n * 0.7)",
    "int(math.sqrt(n))",
    "int(math.sqrt(n * 0.01) * 10)",
    "int(max(n / 3, 7.7) * 3 + min(n * 0.1, 20.0))",
    # These show the last bits of a product, a quotient, a sum and a root.
    *(f"int(({x}) * {2.0**45})" for x in ("n * 1e-6", "1.3 / (n + 1)", "n * 1e-6 - 0.7")),
    f"int(math.sqrt(n) * {2.0**44})",
]


def test_sizes_in_integers_are_those_of_pythons_floats():
    formulas, draws = Formulas({"n": (n := Symbol("n"))}), random.Random(0)
    for text in FORMULAS:
        formulas.size(text)
    graph = with_integer_sizes(Graph.of([n], [], [], formulas.definitions))
    graph = Graph.of([n], [], [node.operands[0] for node in graph.effects])
    assert not any(x.dtype.is_float for node in graph.nodes for x in node.results)
    sizes = [draws.randrange(10 ** draws.randint(1, 7)) * k for k in (1, 10) for _ in range(900)]
    sizes += [*range(300), 2**31 - 1]
    values = {}
    for node in graph.nodes:  # For all the sizes at once.
        values[node.results[0]] = (
            np.array([evaluate(node.op.size, {n: size}) for size in sizes])
            if isinstance(node.op, SizeValue)
            else node.op.evaluate(*(np.broadcast_to(values[x], len(sizes)) for x in node.operands))
        )
    for text, output in zip(FORMULAS, graph.outputs, strict=True):
        assert values[output].tolist() == [*map(eval(f"lambda n: {text}"), sizes)], text


@pytest.fixture(scope="module")
def tangent():
    layer, x = torch.nn.Linear(4, 3).requires_grad_(False), torch.randn(2, 4)
    return rushlight.export(lambda x: layer(x).tan(), (x,)), layer, x


def test_a_portable_artifact_runs(tangent, tmp_path):
    program, layer, x = tangent
    program.save_mlir(path := tmp_path / "a.mlirbc", "stablehlo", version="1.9.0")
    inline = program.to_mlir("stablehlo", version="1.9.0", mesh={"x": 1})
    for artifact, args in (inline, [x]), (path.read_bytes(), [x, layer.weight, layer.bias]):
        assert b"StableHLO_v1.9.0" in artifact[:30]
        (result,) = xla_devices.compiled(artifact).execute(
            [jax.device_put(x.numpy()) for x in args]
        )
        assert_same(torch.tensor(np.asarray(result)), layer(x).tan())


def test_versions_that_cannot_be_written_are_refused(tangent, tmp_path, monkeypatch):
    program = tangent[0]
    for version in ("99.0.0", "0.1.0", "1.9", "latest", ""):
        with pytest.raises(rushlight.InputError, match=r"unknown StableHLO version.* 0\.9\.0 to"):
            program.to_mlir("stablehlo", version=version)
    old = r"1\.0\.0 is too old.*stablehlo\.tan.*aten\.tan.*test_stablehlo\.py"
    with pytest.raises(rushlight.UnsupportedError, match=old):
        program.save_mlir(tmp_path / "a.mlirbc", "stablehlo", version="1.0.0")
    assert not list(tmp_path.iterdir())
    for name in ("jaxlib.mlir.ir", "mlir.ir"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(rushlight.UnsupportedError, match="install jax"):
        program.to_mlir("stablehlo", version="1.9.0")
