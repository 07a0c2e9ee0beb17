"""Models from Hugging Face, each compiled once and compared with ONNX Runtime at several sizes."""

import numpy as np
import onnx
import pytest
from onnx_files import FILES
from onnx_models import by_onnx_runtime

import rushlight

pytestmark = pytest.mark.pretrained


def distance(ours, theirs):
    assert ours.shape == theirs.shape
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def feeds(name, model):
    _, make, sizes = FILES[name]
    names = [x.name for x in model.graph.input]
    return [dict(zip(names, make(*size), strict=True)) for size in sizes]


@pytest.mark.parametrize("name", ["minilm", "piper"])
def test_a_float_model(name):
    model = onnx.load(path := FILES[name][0]())
    run = rushlight.export(path).compile()
    for feed in feeds(name, model):
        assert distance(*run(**feed).values(), *by_onnx_runtime(model, feed)) < 1e-4


def test_the_quantised_minilm_is_as_near_to_the_float_one_as_in_onnx_runtime():
    """One level that rounds the other way moves a later layer's scale, and so all its levels. So
    ONNX Runtime differs as much from itself, with its optimiser off, as from Rushlight."""
    model, exact = (
        onnx.load(path := FILES["minilm-quantised"][0]()),
        onnx.load(FILES["minilm"][0]()),
    )
    run = rushlight.export(path).compile()
    for feed in feeds("minilm-quantised", model):
        (theirs,), (floats,) = (by_onnx_runtime(x, feed) for x in (model, exact))
        assert distance(*run(**feed).values(), floats) < 1.25 * distance(theirs, floats)


def test_kokoro_on_both_sides_of_its_phases():
    """Its vocoder reads the phase of bins that hold only rounding errors, which no two runtimes
    share. So it is compared up to that spectrum, and then from ONNX Runtime's spectrum on."""
    model = onnx.load(FILES["kokoro"][0]())
    calls, whole = feeds("kokoro", model), rushlight.export(model).compile()
    (stft,) = (x for x in model.graph.node if x.op_type == "STFT")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(name := stft.output[0]))
    expected = [by_onnx_runtime(model, feed) for feed in calls]
    stft.output[0] = model.graph.output[1].name = "ours"
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, 1, [1, "frames", 11, 2]))
    cut = rushlight.export(model).compile()
    for feed, (waveform, spectrum) in zip(calls, expected, strict=True):
        ours = cut(**feed, **{name: spectrum})
        assert distance(ours["waveform"], waveform) < 1e-3
        assert distance(ours["ours"], spectrum) < 0.02  # Of the sine of a phase of many thousands.
        (alone,) = whole(**feed).values()
        assert alone.shape == waveform.shape and np.isfinite(alone).all()
