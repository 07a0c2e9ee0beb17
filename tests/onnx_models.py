"""Small ONNX models from text, run by Rushlight at two sizes against an independent answer."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import rushlight


def model_of(text, opset=21, **weights):
    """`text` is a graph in ONNX's own syntax, without its name, and `weights` are initializers:

    (float[n, 4] x) => (float[n, 4] y) { y = Add(x, bias) }
    """
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} model {text}")
    tensors = (numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    model.graph.initializer.extend(tensors)
    return model


def random_inputs(model, sizes, seed=0):
    """Normal floats, and integers from 0 to 2. `sizes` has each named dimension."""
    generator, inputs = np.random.default_rng(seed), {}
    for x in model.graph.input:
        dtype = helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type)
        shape = [
            sizes[n.dim_param] if n.dim_param else n.dim_value for n in x.type.tensor_type.shape.dim
        ]
        is_whole = dtype.kind in "biu"
        drawn = generator.integers(0, 3, shape) if is_whole else generator.standard_normal(shape)
        inputs[x.name] = np.asarray(drawn).astype(dtype)
    return inputs


def by_onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def by_reference(model, inputs):
    return ReferenceEvaluator(model).run(None, inputs)


def assert_same(ours, expected, rtol=1e-5, atol=1e-5):
    if isinstance(expected, list):
        for pair in zip(ours, expected, strict=True):
            assert_same(*pair, rtol, atol)
    elif expected.dtype.kind in "biu":
        np.testing.assert_array_equal(ours, expected, strict=True)
    else:
        np.testing.assert_allclose(ours, expected, rtol, atol, strict=True)


def check(model, *calls, oracle=by_onnx_runtime, **tolerances):
    """Compiles once. Each call is a dict of dimensions' sizes and of any inputs that are not to be
    random. Gives the program."""
    program = rushlight.export(model)
    run, names = program.compile(), [x.name for x in model.graph.input]
    for seed, call in enumerate(calls):
        inputs = random_inputs(model, call, seed) | {x: call[x] for x in names if x in call}
        assert_same([*run(**inputs).values()], oracle(model, inputs), **tolerances)
    return program
