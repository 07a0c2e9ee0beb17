"""Damages ONNX models at random. Each must compile, or be refused with a clear error.

`python -m fuzzing.onnx_files [COUNT]` damages ONNX's own node tests, as well as the models here.
"""

import functools
import random
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import onnx
from isolation import Crash, isolated
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx_models import model_of

import rushlight
from rushlight.frontend.onnx.structure import bodies_of, tensors_of

NUMBERS = [0, 1, -1, 2, -2, 3, 7, -9, 64, 1 << 31, 1 << 40, (1 << 63) - 1, -(1 << 63)]


@functools.cache
def small_models():
    matrix, ints = np.ones((4, 4), "f4"), np.array
    return [
        model_of(
            """(float[n, 3, 4] x) => (y, z) {
                a = MatMul(x, w) b = Transpose<perm = [0, 2, 1]>(a) c = Softmax<axis = -1>(b)
                s = Shape(x) first = Slice(s, zero, one) t = Concat<axis = 0>(first, rest)
                y = Reshape(c, t) z = ReduceMean<keepdims = 0>(c, one) }""",
            w=matrix, zero=ints([0]), one=ints([1]), rest=ints([-1, 2]),
        ),
        model_of(
            """(int64[n] ids, float[n, 4] x) => (p, q) {
                a = Gather(w, ids) b = Add(a, x) c = LayerNormalization(b, gain)
                d = Gemm<transB = 1>(c, w, gain) e = Cast<to = 10>(d)
                p, q = Split<axis = 1>(e, parts) }""",
            w=matrix, gain=matrix[0], parts=ints([1, 3]),
        ),
        model_of(
            """(float[n, 1] x, bool[4] mask) => (y) {
                a = Expand(x, shape) b = com.microsoft.Scaled<by = 2.0>(a) y = Where(mask, b, x) }
                <domain: "com.microsoft", opset_import: ["" : 21]> Scaled <by> (a) => (b) {
                k = Constant<value_float: float = @by>() b = Mul(a, k) }""",
            shape=ints([1, 4]),
        ),
        model_of(
            "(float[n, 4, 2] x) => (float[n, 4, 2] y) { y = Add<broadcast = 1, axis = 1>(x, w) }",
            opset=6, w=matrix[0],
        ),
    ]  # fmt: skip


def _change_attribute(model, node, rng):
    if not node.attribute:
        return
    x, values = rng.choice(node.attribute), [rng.choice(NUMBERS) for _ in range(rng.randint(1, 4))]
    if x.ints and rng.random() < 0.5:
        x.ints[rng.randrange(len(x.ints))] = values[0]
        return
    kinds = {AttributeProto.INT: values[0], AttributeProto.INTS: values, AttributeProto.STRING: "?"}
    kinds[AttributeProto.FLOAT] = rng.choice([0.0, -1.0, np.nan, np.inf])
    value = kinds[x.type if x.type in kinds and rng.random() < 0.9 else rng.choice([*kinds])]
    x.CopyFrom(helper.make_attribute(x.name, value))


def _drop_attribute(model, node, rng):
    if node.attribute:
        del node.attribute[rng.randrange(len(node.attribute))]


def _rewire(model, node, rng):
    """This makes cycles, among other things."""
    names = [x for body in bodies_of(model) for y in body.node for x in (*y.input, *y.output)]
    side = rng.choice([node.input, node.input, node.output])
    k = rng.randint(0, len(side))
    side[k : k + 1] = rng.choice([[], [""], [rng.choice(names)], [rng.choice(names)]])


def _change_op(model, node, rng):
    """This makes a function call itself, among other things."""
    other = rng.choice([x for body in bodies_of(model) for x in body.node])
    node.op_type, node.domain = other.op_type, other.domain


def _change_input(model, node, rng):
    if not model.graph.input:
        return
    tensor = rng.choice(model.graph.input).type.tensor_type
    dims = tensor.shape.dim
    match rng.randrange(5):
        case 0:
            tensor.elem_type = rng.randrange(26)
        case 1:
            dims.extend([onnx.TensorShapeProto.Dimension(dim_value=1)] * rng.choice([1, 1, 2, 70]))
        case 2:
            del dims[rng.randint(0, len(dims)) :]
        case 3 if dims:
            rng.choice(dims).dim_param = rng.choice(["n", "m", "n + 1"])
        case 4 if dims:
            rng.choice(dims).dim_value = rng.choice(NUMBERS)


def _change_tensor(model, node, rng):
    if not (tensors := [*tensors_of(model)]):
        return
    tensor = rng.choice(tensors)
    match rng.randrange(5):
        case 0:
            tensor.data_type = rng.randrange(26)
        case 1:
            tensor.dims[: rng.randrange(2)] = [rng.choice(NUMBERS)]
        case 2:
            tensor.data_location = TensorProto.EXTERNAL
        case _:
            values = [rng.choice(NUMBERS) for _ in range(rng.randrange(4))]
            tensor.CopyFrom(numpy_helper.from_array(np.array(values, np.int64), tensor.name))


def _change_opset(model, node, rng):
    rng.choice(model.opset_import).version = rng.choice([*NUMBERS, *range(1, 25)])


_CHANGES = [_drop_attribute, _change_op, _change_opset]
_CHANGES += [_change_attribute, _rewire, _change_input, _change_input, _change_tensor] * 2


def damaged(original, rng):
    """The bytes of a file."""
    (model := onnx.ModelProto()).CopyFrom(original)
    if rng.random() < 0.15:
        data = bytearray(model.SerializeToString())
        for k in rng.choices(range(len(data)), k=rng.randint(1, 3)):
            data[k : k + 1] = rng.randbytes(rng.choice([0, 1, 1, 1, 2]))
        return bytes(data)
    for change in rng.choices(_CHANGES, k=rng.choice([1, 1, 2])):
        change(model, rng.choice([x for body in bodies_of(model) for x in body.node]), rng)
    return model.SerializeToString()


def check(seed, models, folder):
    rng = random.Random(seed)
    (path := Path(folder) / f"{seed}.onnx").write_bytes(damaged(rng.choice(models), rng))
    try:
        rushlight.export(path).compile("reference")
    except rushlight.InputError as error:
        assert str(error).isprintable()
    except rushlight.UnsupportedError:
        pass
    path.unlink()


def main(count=5000):
    from onnx_conformance.cases import all_cases, is_ordinary

    cases = [x.model for k, x in all_cases().items() if is_ordinary(x) and "expanded" not in k]
    models, folder = cases + small_models() * (len(cases) // 16), tempfile.mkdtemp()

    def failure(seed):
        try:
            return check(seed, models, folder)
        except Exception as error:
            frame = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
            return f"{' '.join(repr(error).split())[:300]} in {frame.name}"

    outcomes = isolated(failure, range(int(count)), 1, timeout=20, jobs_per_worker=1000)
    failures = 0
    for seed, found in outcomes:
        if found:
            failures += 1
            print(f"{folder}/{seed}.onnx: {found.reason if isinstance(found, Crash) else found}")
    sys.exit(f"{failures} of {count} failed" if failures else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
