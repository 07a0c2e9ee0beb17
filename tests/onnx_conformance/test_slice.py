"""A seeded slice of the sweep, and the back end under ONNX's own runner."""

import random
import re
import unittest

import numpy as np
import onnx
import pytest
from onnx.backend.test import BackendTest

from onnx_conformance import ledger
from onnx_conformance.cases import cases_of, is_ordinary, outcome
from rushlight import InputError, onnx_backend

OPS = "argmax", "concat", "gather", "gemm", "reshape", "slice", "softmax", "split"


@pytest.mark.parametrize(
    ("target", "count"),
    [
        ("cpu", 6),
        pytest.param("stablehlo", 5, marks=pytest.mark.slow),
        ("tosa", 3),
        pytest.param("linalg", 5, marks=pytest.mark.slow),
    ],
)
def test_outcomes_are_those_in_the_ledger(target, count):
    known, cases = ledger.read(), cases_of(*OPS)
    names = [x for x in cases if re.match(f"({'|'.join(OPS)})_(?!elem|nd|to)", x)]
    for name in random.Random(target).sample([x for x in names if is_ordinary(cases[x])], count):
        found, expected = outcome(cases[name], target), ledger.expected_kind(known, target, name)
        # The ledger has only a sample of each dialect.
        allowed = {expected} if target == "cpu" else {expected, "pass", "unsupported", "consumer"}
        assert ledger.kind_of(found) in allowed, (name, found)


@pytest.mark.slow
def test_onnxs_own_runner_takes_the_back_end():
    names = "add_bcast|matmul_3d|reshape_negative_dim|reduce_sum_keepdims_random|single_relu_model"
    suite = BackendTest(onnx_backend).include(f"^test_({names})_cpu$").test_suite
    suite.run(result := unittest.TestResult())
    assert not result.errors + result.failures
    assert suite.countTestCases() - len(result.skipped) == 5


def test_a_node_runs_alone_and_its_axes_may_change():
    x = np.arange(6, dtype="f4").reshape(2, 3)
    node = onnx.helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    for axis in range(2):
        results = onnx_backend.run_node(node, [x, np.array([axis])], target="reference")
        np.testing.assert_array_equal(results["y"], x.sum(axis))
    with pytest.raises(InputError, match="not on 'CUDA'"):
        onnx_backend.run_node(node, [x, np.array([0])], "CUDA")
