"""The vector maths against float64."""

import functools
import math

import numpy as np
import pytest
import torch
from graphs import compile_for_cpu, graph_of, tensor
from hypothesis import given, settings
from hypothesis import strategies as st

from rushlight import ops
from rushlight.ir import DType
from rushlight.ir.pointwise import FUNCTIONS
from rushlight.ir.sizes import Symbol

ULPS = {
    "exp": 1.1,
    "log": 1.0,
    "tanh": 1.5,
    "erf": 2.0,
    "expm1": 2.0,
    "log1p": 2.0,
    "sin": 2.0,
    "cos": 2.0,
    "tan": 3.5,
}
DOUBLE_ULPS = {
    "exp": 1.5,
    "log": 1.5,
    "tanh": 3.5,
    "expm1": 2.5,
    "log1p": 2.5,
    "sin": 2.5,
    "cos": 2.5,
}
PAIR_ULPS = {"atan2": 3.0, "pow": 0.6, "rem": 0.0}
TINY = float(np.finfo(np.float32).smallest_subnormal)
SPECIAL = [0.0, math.inf, math.nan, TINY, 3 * TINY, 1e-40, 2.0**-126, 3.4028235e38, 1.0]
SEAMS = [math.pi / 4, math.pi, 100 * math.pi, 2.0**20, math.log(2) / 2, 20.0]
SEAMS += [0.625, 1.0, 1.125, 4.0, 10.0, 88.72284, 87.33655, 103.97208, math.sqrt(0.5), math.sqrt(2)]


@functools.cache
def compiled(name, count, dtype):
    operands = [tensor(Symbol("n"), dtype=dtype) for _ in range(count)]
    return compile_for_cpu(graph_of(operands, [ops.pointwise(name, *operands)]))


def check_accuracy(name, *operands, dtype=DType.f32):
    operands = [np.ascontiguousarray(x, dtype.numpy) for x in operands]
    ours, limits = np.empty_like(operands[0]), np.finfo(dtype.numpy)
    addresses = [x.ctypes.data for x in (*operands, ours)]
    compiled(name, len(operands), dtype).run([ours.size], addresses, 1)
    with np.errstate(all="ignore"):
        if dtype is DType.f64:
            exact = getattr(np, name)(operands[0].astype(np.longdouble))
        elif len(operands) == 2:
            exact = FUNCTIONS[name].reference(*(x.astype(np.float64) for x in operands))
        else:
            exact = getattr(torch, name)(torch.from_numpy(*operands).double()).numpy()
        rounded = exact.astype(dtype.numpy)
        special = ~np.isfinite(rounded) | (exact == 0)
        np.testing.assert_array_equal(ours[special], rounded[special])
        numbers = ~np.isnan(rounded)
        np.testing.assert_array_equal(np.signbit(ours[numbers]), np.signbit(rounded[numbers]))
        exponent = np.maximum(np.frexp(exact[~special])[1], limits.minexp + 1)
        errors = np.abs(ours[~special] - exact[~special]) / np.ldexp(
            1.0, exponent - limits.nmant - 1
        )
    bound = (DOUBLE_ULPS if dtype is DType.f64 else ULPS | PAIR_ULPS)[name]
    assert errors.max(initial=0) <= bound, [x[~special][errors.argmax()] for x in operands]


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="long double is only a double")
@pytest.mark.parametrize("name", DOUBLE_ULPS)
def test_doubles(name):
    random = np.random.default_rng(0)
    special = [*SPECIAL, *SEAMS, 5e-324, 1e-310, 709.78, 709.79, 745.1, 745.2, 1.79e308]
    turns = np.arange(1, 100_000) * (math.pi / 2)
    spread = [random.normal(0, scale, 50_000) for scale in (1e-3, 1, 30, 700, 1e6)]
    bits = random.integers(0, 2**63, 50_000).view(np.float64)
    values = np.concatenate([special, turns, bits, 1 + spread[0], *spread])
    check_accuracy(name, np.concatenate([values, -values]), dtype=DType.f64)


@pytest.mark.parametrize("name", PAIR_ULPS)
def test_pairs_of_floats(name):
    random = np.random.default_rng(0)
    special = [sign * x for x in (*SPECIAL, 0.5, 2, 3, 2.0**24 - 1, 2.0**24) for sign in (1, -1)]
    check_accuracy(name, *(x.ravel() for x in np.meshgrid(special, special)))
    check_accuracy(name, *random.integers(0, 2**32, (2, 200_000), np.uint32).view(np.float32))
    for scale in (1, 30, 1e4):
        x, y = random.normal(0, [[scale], [10]], (2, 100_000))
        check_accuracy(name, x, y)
        check_accuracy(name, x, y.round())
        check_accuracy(name, 1 + y / 1e3, x)
        check_accuracy(name, y.astype(np.float32) * x.round(), y)


@pytest.mark.parametrize("name", ULPS)
class TestAccuracy:
    @settings(max_examples=300)
    @given(st.lists(st.floats(width=32) | st.floats(-110, 110, width=32), max_size=40))
    def test_any_floats_in_any_length(self, name, values):
        check_accuracy(name, values)

    def test_special_values(self, name):
        check_accuracy(name, SPECIAL + [-value for value in SPECIAL])

    def test_around_the_seams(self, name):
        bits = np.array(SEAMS, np.float32).view(np.int32)[:, None] + np.arange(-3000, 3000)
        near = bits.astype(np.int32).view(np.float32).ravel()
        check_accuracy(name, np.concatenate([near, -near]))

    def test_across_all_bit_patterns(self, name):
        check_accuracy(name, np.arange(0, 2**32, 1021).astype(np.uint32).view(np.float32))
