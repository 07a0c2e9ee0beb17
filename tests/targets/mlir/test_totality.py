"""Empty axes, bad indices and integers out of range leave each dialect's text well defined."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from consumers import ConsumerError, consumer, in_subprocess, iree, tosa_target
from exporting import check_export, check_text, export_dynamic, run_text
from graphs import tensor
from harness import assert_same
from torch import randn
from torch.export import Dim

import rushlight
from rushlight import ops
from rushlight.ir.graph import Graph
from rushlight.ir.sizes import Symbol
from rushlight.ir.types import DType
from rushlight.targets.mlir.write import write_mlir

WIDE = 2**20
"""A row so long that reading or writing one that is not there kills the process."""
beyond_tosa = pytest.mark.parametrize("dialect", ["linalg", "stablehlo"])
"""TOSA has no empty tensors, no f64 and no u64."""


def indices(count):
    return torch.randint(3, (count,))


@beyond_tosa
def test_a_gather_from_an_empty_axis_gives_zeros(dialect):
    def function(w, i):
        return w[i].sum(), w[i], w[:, i], w[i, i]

    example = randn(5, 7), indices(4)
    with in_subprocess(export_dynamic(function, example).to_mlir(dialect), dialect) as run:
        check_text(None, dialect, function, example, run=run)
        for rows, columns in (0, WIDE), (WIDE, 0):
            got = run(np.ones((rows, columns), np.float32), np.array([0, 2]))
            shapes = [(), (2, columns), (rows, 2), (2,)]
            assert [x.shape for x in got] == shapes
            assert not any(x.any() for x in got)


@beyond_tosa
def test_padding_an_empty_axis_is_refused_or_gives_zeros(dialect):
    """Eager refuses it, and only linalg can check a requirement."""

    def function(w):
        return F.pad(w, (2, 1), "replicate")

    example, empty = (randn(5, 7),), np.ones((WIDE, 0), np.float32)
    with in_subprocess(export_dynamic(function, example).to_mlir(dialect), dialect) as run:
        check_text(None, dialect, function, example, (randn(3, 9),), run=run)
        assert run(np.ones((0, WIDE), np.float32))[0].shape == (0, WIDE + 3)
        if dialect == "linalg":
            with pytest.raises(RuntimeError, match=r">= 1 for aten\.replication_pad1d"):
                run(empty)
        else:
            np.testing.assert_array_equal(run(empty)[0], np.zeros((WIDE, 3), np.float32))


@beyond_tosa
def test_a_scatter_into_an_empty_axis_writes_nothing(dialect):
    def function(x, rows, updates):
        return x.index_add(0, rows, updates), x.index_copy(0, rows, updates)

    example = randn(9, 2), torch.randperm(7), randn(7, 2)
    text = export_dynamic(function, example).to_mlir(dialect)
    with in_subprocess(text, dialect) as run:
        got = run(np.ones((0, WIDE), np.float32), np.array([0, 2]), np.ones((2, WIDE), np.float32))
        assert [x.shape for x in got] == [(0, WIDE)] * 2
        calls = [(randn(5, 3), torch.randperm(n), randn(n, 3)) for n in (4, 0)]
        check_text(text, dialect, function, *calls, run=run)


@beyond_tosa
def test_sorts_searches_and_scans_take_empty_axes(dialect):
    def function(x, needles):
        ordered = x.sort(1).values
        return ordered, torch.searchsorted(ordered, needles), x.cumsum(1)

    calls = [(randn(rows, n), randn(rows, 4)) for rows, n in [(3, 5), (3, 0), (0, 5)]]
    check_export(function, *calls, dialect=dialect)


@beyond_tosa
def test_an_axis_that_cannot_be_empty_is_not_guarded(dialect):
    def text(least):
        shapes = [{0: Dim("n", min=least)}, None]
        program = rushlight.export(
            lambda w, i: w[i], (randn(5, 7), indices(4)), dynamic_shapes=shapes
        )
        return program.to_mlir(dialect)

    guard = "scf.if" if dialect == "linalg" else "stablehlo.concatenate"
    assert guard in text(0) and guard not in text(1)


def test_iree_runs_a_stablehlo_gather_from_an_empty_axis():
    shapes = [{0: Dim("n")}, None]
    program = rushlight.export(lambda w, i: w[i], (randn(5, 4), indices(2)), dynamic_shapes=shapes)
    run = iree(program.to_mlir("stablehlo"), "stablehlo")
    for rows, expected in (3, 1), (0, 0):
        (got,) = run(np.ones((rows, 4), np.float32), np.array([0, 2]))
        assert got.tolist() == [[expected] * 4] * 2


def test_tosas_tools_refuse_an_empty_table():
    example = randn(5, 7), indices(4)
    run = consumer(export_dynamic(lambda w, i: w[i].sum(), example).to_mlir("tosa"), "tosa")
    with pytest.raises(ConsumerError):
        run(np.ones((0, 7), np.float32), np.array([0, 2]))


@beyond_tosa
def test_a_size_divided_by_an_empty_axis_is_divided_by_one(dialect):
    a, b = Symbol("a"), Symbol("b")
    x, y = tensor(a), tensor(b)
    graph = Graph.of([a, b], [x, y], [ops.iota([a // b]), ops.as_value(a % b, DType.i64)])
    with in_subprocess(write_mlir(graph, dialect), dialect) as run:
        for count, expected in (2, [[0, 1], 1]), (0, [[0, 1, 2, 3, 4], 0]):
            got = run(np.ones(5, np.float32), np.ones(count, np.float32))
            assert [x.tolist() for x in got] == expected


def test_linalg_checks_slices_that_data_or_a_branch_decides():
    def function(x, y, row, count, flag):
        count = count.item()
        torch._check(count >= 0)
        torch._check(count <= x.shape[0])
        written = x.clone()
        written[:count] = 1
        first = torch.cond(flag, lambda y: y[0] * 2, lambda y: y.sum(0), [y])
        return written, x[row.item()], first

    def call(rows, *numbers):
        return randn(5, 8), randn(rows, 6), *map(torch.tensor, numbers)

    text = export_dynamic(function, call(5, 1, 2, True)).to_mlir("linalg")
    with in_subprocess(text, "linalg") as run:
        for bad in (
            call(5, 2**40, 2, True),
            call(5, -6, 2, True),
            call(5, 1, 2**30, True),
            call(5, 1, -1, True),
            call(0, 1, 2, True),
        ):
            with pytest.raises(RuntimeError, match=r"FAILED_PRECONDITION.* >= 0"):
                run(*(x.numpy() for x in bad))
        check_text(text, "linalg", function, call(6, -5, 5, True), run=run)
        assert run(*(x.numpy() for x in call(0, 1, 0, False)))[2].tolist() == [0] * 6


def test_linalg_checks_the_range_of_an_integer_argument():
    program = rushlight.export(
        lambda x, n: x.narrow(0, n, 2) * 2, (randn(9), 3), dynamic_shapes=[None, Dim.DYNAMIC]
    )
    run, x = iree(program.to_mlir("linalg"), "linalg"), np.arange(9, dtype=np.float32)
    assert run(x, np.array(7))[0].tolist() == [14, 16]
    with pytest.raises(RuntimeError, match="<= 7"):
        run(x, np.array(8))


FLOATS = [math.nan, math.inf, -math.inf, 1e30, -1e30, 2.0**63, -(2.0**63), 2.0**31, -(2.0**31)]
FLOATS += [2.0**31 - 128, 2.0**63 - 2.0**39, 3e9, -3e9, 300.5, -300.5, 2.5, -0.5]


def whole(number, bits):
    """What x86 makes of a float, in a signed integer of this width."""
    least = -(2 ** (bits - 1))
    return int(number) if abs(number) < -least else least


@pytest.mark.parametrize("source", [torch.float32, torch.float16], ids=str)
def test_a_float_out_of_range_becomes_the_least_integer(dialect, source):
    widths = {torch.int32: 32, torch.int64: 64, torch.int16: 32, torch.uint8: 32, torch.uint32: 64}
    x, table = torch.tensor(FLOATS).to(source), randn(4)

    def function(x, table):
        return *(x.to(dtype) for dtype in widths), table[x.long().clamp(0, 3)]

    expected = [
        torch.tensor([whole(number, bits) for number in x.tolist()]).to(dtype)
        for dtype, bits in widths.items()
    ]
    expected.append(table[expected[1].clamp(0, 3)])
    run = consumer(rushlight.export(function, (x, table)).to_mlir(dialect), dialect)
    assert_same(run_text(run, x, table, like=expected), expected)


@beyond_tosa
def test_doubles_reach_the_whole_range_of_uint64(dialect):
    numbers = [0.5, 2.0**63, 2.0**64 - 2048, -5.0, math.nan, math.inf]
    x = torch.tensor(numbers, dtype=torch.float64)
    run = consumer(rushlight.export(lambda x: x.to(torch.uint64), (x,)).to_mlir(dialect), dialect)
    (got,) = run(x.numpy())
    assert got.view(np.uint64).tolist() == [0, 2**63, 2**64 - 2048, 2**64 - 5, 2**63, 2**63]


def test_a_nan_that_survives_a_clamp_picks_a_row_of_the_table(dialect):
    x, table = torch.tensor([math.nan, 2.5, math.inf, -7]), randn(9, 3)
    text = rushlight.export(lambda x, w: w[x.clamp(0, 4).long()], (x, table)).to_mlir(dialect)
    assert dialect != "tosa" or "int64" not in tosa_target(text)
    # TOSA's reference model takes a cast of NaN in its stride, but IREE makes poison of it.
    for run in [consumer(text, dialect)] + ([iree(text, dialect)] if dialect == "tosa" else []):
        assert_same(run_text(run, x, table, like=[table]), [table[[0, 2, 4, 0]]])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integers_at_their_limits(dialect, dtype):
    def function(a, b):
        a = a[:, None]
        quotient = torch.div(a, b, rounding_mode="trunc")
        sums = b.sum(dtype=dtype), (a ^ b).sum(0, dtype=dtype), b.cumsum(0, dtype=dtype)
        return quotient, a.fmod(b), a // b, a + b, a - b, a * b, -a, a.abs(), a << b, a >> b, *sums

    least, most, bits = torch.iinfo(dtype).min, torch.iinfo(dtype).max, torch.iinfo(dtype).bits
    x = torch.tensor([most, most - 1, least, least + 1, least, 0, 1, -1, -7, bits], dtype=dtype)
    # Eager raises on a zero divisor, and may trap on the least integer over -1.
    traps = (x == 0) | ((x[:, None] == least) & (x == -1))
    a, divisor = x[:, None], torch.where(traps, 1, x)
    expected = [torch.div(a, divisor, rounding_mode="trunc"), a.fmod(divisor), a // divisor]
    expected += [a + x, a - x, a * x, -a, a.abs(), a << x, a >> x]
    expected += [x.sum(dtype=dtype), (a ^ x).sum(0, dtype=dtype), x.cumsum(0, dtype=dtype)]
    text = rushlight.export(function, (x, x.clone())).to_mlir(dialect)
    assert_same(run_text(consumer(text, dialect), x, x, like=expected), expected)


def test_a_tosa_sum_of_any_length_wraps_around():
    calls = [(torch.full((n,), 2**31 - 3, dtype=torch.int32),) for n in (5, 70)]
    check_export(
        lambda x: (x.sum(dtype=torch.int32), (x.long() << 32).sum()), *calls, dialect="tosa"
    )


def test_tosa_adds_nothing_to_sums_that_cannot_overflow():
    def function(mask):
        return (mask.sum(1) + torch.arange(3) - 1).int()

    text = check_export(function, (torch.rand(3, 5) < 0.5,), dialect="tosa")
    assert not re.search("tosa.bitwise", text)
