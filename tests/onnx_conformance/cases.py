"""Loads ONNX's node tests, and judges Rushlight on one."""

import functools
import importlib
import warnings

import consumers
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case import node as node_cases
from onnx.backend.test.loader import load_model_tests

import rushlight
from rushlight import onnx_backend

DIALECTS = "linalg", "linalg-llvm", "stablehlo", "tosa"
_NAMES = "BOOL FLOAT16 BFLOAT16 FLOAT DOUBLE INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
ORDINARY = {*map(TensorProto.DataType.Value, _NAMES.split())}
_KINDS = {
    rushlight.UnsupportedError: "unsupported",
    consumers.ConsumerError: "consumer",
    AssertionError: "wrong",
}


@functools.cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return {x.name.removeprefix("test_"): x for x in load_model_tests(kind="node")}


def cases_of(*modules):
    """Those of some modules of `onnx.backend.test.case.node`. Making them all takes seconds."""
    with warnings.catch_warnings(action="ignore"):
        for name in modules:
            importlib.import_module(f"{node_cases.__name__}.{name}")
    made = {x.name.removeprefix("test_"): x for x in node_cases._NodeTestCases}
    return {name: x for name, x in sorted(made.items()) if name.startswith(modules)}


def is_ordinary(case):
    """Whether its inputs and outputs are tensors of the numeric types that every runtime has."""
    ports = *case.model.graph.input, *case.model.graph.output
    return all(x.type.tensor_type.elem_type in ORDINARY for x in ports)


def as_array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def assert_agrees(ours, expected, case):
    """As ONNX's own runner compares, which is more lenient for bfloat16."""
    if isinstance(expected, list):
        assert len(ours) == len(expected), f"{len(ours)} tensors, not {len(expected)}"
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


def _on_consumer(case, inputs, expected, dialect):
    """The results of the text, in the expected dtypes where MLIR spells an integer signless."""
    inputs, expected = ([np.asarray(as_array(x)) for x in side] for side in (inputs, expected))
    program, is_tosa = rushlight.export(case.model, inputs), dialect == "tosa"
    options = {"level": "8k", "drop_empty": True} if is_tosa else {}
    text = program.to_mlir(dialect.removesuffix("-llvm"), **options)
    arrays = [x for x in inputs if x.size or not is_tosa] + [np.array(1)] * program._snapshot.draws
    try:
        given = iter(consumers.consumer(text, dialect)(*arrays))
    except consumers.ConsumerError:
        if dialect == "stablehlo" and program._snapshot.graph.unbacked_symbols():
            raise consumers.ConsumerError("XLA needs a bound on a size from data") from None
        raise
    results = (next(given) if x.size or not is_tosa else x for x in expected)
    return [
        x.view(y.dtype) if y.dtype.kind in "biu" and x.itemsize == y.itemsize else x
        for x, y in zip(results, expected, strict=True)
    ]


def outcome(case, target="cpu"):
    """Gives "pass", or else one of the ledger's other kinds, with the reason."""
    try:
        prepared = None if target in DIALECTS else onnx_backend.prepare(case.model, target=target)
        for inputs, expected in case.data_sets:
            if prepared:
                results = [*prepared.run([*map(as_array, inputs)])]
            else:
                results = _on_consumer(case, inputs, expected, target)
            assert_agrees(results, [*expected], case)
    except Exception as error:
        kind = next((x for type, x in _KINDS.items() if isinstance(error, type)), "crashed")
        if kind == "wrong" and "Mismatch" in str(error) and _draws(case):
            return "random: it expects the very numbers that NumPy draws"
        if kind == "wrong" and target == "linalg" and _passes_on_llvm(case):
            return "consumer: IREE errs, where MLIR's own passes do not"
        text = " ".join(str(error).split()).split("ONNX model: ")[-1]
        return f"{kind}: {text[:240]}"
    return "pass"


def _draws(case):
    """A Dropout draws only if it is told whether it trains."""
    return any(
        x.op_type.startswith(("Bernoulli", "Multinomial", "Random"))
        or (x.op_type == "Dropout" and x.input[2:])
        for x in case.model.graph.node
    )


def _passes_on_llvm(case):
    return consumers.MLIR_TOOLS.exists() and outcome(case, "linalg-llvm") == "pass"
