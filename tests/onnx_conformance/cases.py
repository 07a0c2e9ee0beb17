"""Loads ONNX's node tests, and judges Rushlight on one."""

import functools
import warnings

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import rushlight
from rushlight import onnx_backend

_NAMES = "BOOL FLOAT16 BFLOAT16 FLOAT DOUBLE INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
ORDINARY = {*map(TensorProto.DataType.Value, _NAMES.split())}


@functools.cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return {x.name.removeprefix("test_"): x for x in load_model_tests(kind="node")}


def is_ordinary(case):
    """Whether its inputs and outputs are tensors of the numeric types that every runtime has."""
    ports = *case.model.graph.input, *case.model.graph.output
    return all(x.type.tensor_type.elem_type in ORDINARY for x in ports)


def as_array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def assert_agrees(ours, expected, case):
    """As ONNX's own runner compares, which is more lenient for bfloat16."""
    if isinstance(expected, list):
        for pair in zip(ours, expected, strict=True):
            assert_agrees(*pair, case)
        return
    expected, rtol = np.asarray(as_array(expected)), case.rtol
    assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape), (
        f"{ours.dtype}{ours.shape}, not {expected.dtype}{expected.shape}"
    )
    if expected.dtype.kind in "biu":
        return np.testing.assert_array_equal(ours, expected)
    rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
    np.testing.assert_allclose(ours.astype(float), expected.astype(float), rtol, case.atol)


def outcome(name, target="cpu"):
    """ "pass"; or "unsupported", "wrong" or "crashed", with the reason."""
    case = all_cases()[name]
    try:
        prepared = onnx_backend.prepare(case.model, target=target)
        for inputs, expected in case.data_sets:
            assert_agrees([*prepared.run([*map(as_array, inputs)])], [*expected], case)
    except Exception as error:
        kinds = {rushlight.UnsupportedError: "unsupported", AssertionError: "wrong"}
        kind = next((x for type, x in kinds.items() if isinstance(error, type)), "crashed")
        text = " ".join(str(error).split()).split("ONNX model: ")[-1]
        return f"{kind}: {text[:240]}"
    return "pass"
