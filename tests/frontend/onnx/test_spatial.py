"""ONNX's convolutions, pools, padding, resizing, normalisation and Fourier transforms."""

import itertools

import numpy as np
import pytest
from onnx_models import by_onnx_runtime, by_reference, check, model_of, random_inputs

import rushlight

slow = pytest.mark.slow
IMAGE = "float[n, 4, h, w] x"
IMAGES = {"n": 1, "h": 9, "w": 12}, {"n": 2, "h": 14, "w": 11}


def each(inputs, calls, opset=21, before="", **weights):
    """A model with an output for each call. Python's lists become float32 or int64."""
    for name, x in weights.items():
        weights[name] = np.float32(x) if np.asarray(x).dtype == np.float64 else x
    lines = "\n".join(f"y{k} = {call}" for k, call in enumerate(calls))
    model = model_of(f"({inputs}) => () {{ {before}\n{lines} }}", opset, **weights)
    for k in range(len(calls)):
        model.graph.output.add(name=f"y{k}")
    return model


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape) / 4


def test_an_image_network():
    calls = [
        'Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w3, b)',
        "ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 1], output_padding = [1, 0]>(x, w3, b)",
        "MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1], ceil_mode = 1>(x)",
        "BatchNormalization(x, b, b, b, v)",
        "GlobalAveragePool(x)",
        'Pad<mode = "reflect">(x, pads)',
        'Resize<mode = "linear">(x, , scales)',
    ]
    weights = {"w3": normal(4, 4, 3, 3), "b": normal(4), "v": abs(normal(4))}
    model = each(IMAGE, calls, pads=[0, 0, 2, -1, 0, 0, 1, 3], scales=[1, 1, 2, 0.6], **weights)
    check(model, *IMAGES)


@slow
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions(rank):
    def of(*numbers):
        return [*numbers[:rank]]

    both = [
        f"pads = {of(1, 0, 2) + of(2, 1, 0)}, dilations = {of(2, 1, 1)}",
        f'auto_pad = "SAME_LOWER", strides = {of(2, 3, 1)}',
        f'auto_pad = "SAME_UPPER", strides = {of(3, 2, 2)}',
        f'auto_pad = "VALID", strides = {of(2, 1, 2)}, kernel_shape = {of(3, 4, 2)}',
    ]
    calls = [f"{op}<{x}>(x, full, b)" for op in ("Conv", "ConvTranspose") for x in both]
    calls += [
        f"{op}<group = {group}, strides = {of(2, 2, 2)}, pads = {of(1, 1, 1) * 2}>(x, w{group})"
        for op, group in itertools.product(("Conv", "ConvTranspose"), (2, 4))
    ]
    window = of(3, 4, 2)
    weights = {f"w{group}": normal(4, 4 // group, *window) for group in (2, 4)}
    inputs = f"float[n, c, {', '.join(of('h', 'w', 'd'))}] x"
    model = each(inputs, calls, full=normal(4, 4, *window), b=normal(4), **weights)
    check(model, *(x | {"c": 4, "d": x["n"] + 4} for x in IMAGES))


@slow
def test_a_transposed_convolution_to_a_given_shape():
    calls = [
        f'ConvTranspose<strides = [3, 3], output_shape = [15, 17], auto_pad = "{how}">(x, w3)'
        for how in ("NOTSET", "SAME_UPPER", "SAME_LOWER")
    ]
    model = each(IMAGE, calls, w3=normal(4, 2, 3, 3))
    check(model, {"n": 1, "h": 5, "w": 6}, {"n": 2, "h": 6, "w": 7})


@slow
def test_pools():
    placements = [
        "strides = [2, 3], pads = [1, 0, 2, 1]",
        "strides = [3, 2], pads = [1, 1, 2, 0], ceil_mode = 1",
        "strides = [2, 2], dilations = [2, 3], pads = [1, 1, 1, 1], ceil_mode = 1",
        'strides = [2, 2], auto_pad = "SAME_LOWER"',
        'auto_pad = "SAME_UPPER"',
    ]
    kinds = "MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1, ", "LpPool<p = 3, "
    calls = [f"{op}kernel_shape = [3, 2], {x}>(x)" for op in kinds for x in placements]
    disputed = f"{kinds[2]}kernel_shape = [3, 2], {placements[2]}>(x)"
    with pytest.raises(rushlight.UnsupportedError, match="dilated windows that overhang"):
        rushlight.export(each(IMAGE, [calls.pop(calls.index(disputed))]))
    calls += ["GlobalMaxPool(x)", "GlobalLpPool(x)", "GlobalLpPool<p = 1>(x)"]
    calls += ["Identity(rows)", "Identity(columns)"]
    calls += ["MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(peaks, rows, shape)"]
    before = """
        shape = Shape(x)
        peaks, rows = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        unused, columns = MaxPool<kernel_shape = [3, 2], pads = [1, 1, 1, 1], storage_order = 1>(x)
    """
    check(each(IMAGE, calls, before=before), *IMAGES)


@slow
def test_padding():
    modes = "constant", "reflect", "edge", "wrap"
    calls = [f'Pad<mode = "{x}">(x, {pads}, fill, axes)' for x in modes for pads in ("p", "sized")]
    before = "s = Shape<start = 2>(x) half = Div(s, two) sized = Concat<axis = 0>(half, given)"
    weights = {"p": [2, -1, -3, 4], "two": [2], "axes": [-1, 2], "fill": 1.5}
    model = each(f"{IMAGE}, int64[2] given", calls, before=before, **weights)
    check(model, IMAGES[0] | {"given": np.int64([3, 0])}, IMAGES[1] | {"given": np.int64([-2, 1])})
    longer = each(IMAGE, [f'Pad<mode = "{x}">(x, p)' for x in modes], p=[0, 1, 40, 0, 0, 2, 0, 37])
    widths = (0, 0), (1, 2), (40, 0), (0, 37)
    check(longer, *IMAGES, oracle=lambda _, given: [np.pad(given["x"], widths, x) for x in modes])


@slow
@pytest.mark.parametrize(
    "how",
    [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    ],
)
def test_resizing(how):
    modes = [
        f'nearest_mode = "{x}"'
        for x in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    ]
    modes += ['mode = "linear"', 'mode = "cubic", exclude_outside = 1, cubic_coeff_a = -0.5']
    start = (
        f'Resize<coordinate_transformation_mode = "{how}", axes = [2, 3], extrapolation_value = 7.0'
    )
    calls = [f"{start}, {x}>(x, roi, {to})" for x in modes for to in ("scales", ", counts")]
    weights = {"roi": [0.13, -0.21, 0.87, 1.07], "scales": [3.0, 0.75], "counts": [1, 17]}
    check(each(IMAGE, calls, **weights), *IMAGES)


@slow
def test_resizing_with_antialiasing_and_aspect_policies():
    calls = [
        f'Resize<mode = "{mode}", antialias = 1, exclude_outside = {outside}>(x, , scales)'
        for mode, outside in itertools.product(("linear", "cubic"), (0, 1))
    ]
    start = 'Resize<mode = "linear", antialias = 1, axes = [3, 2]'
    calls += [
        f'{start}, keep_aspect_ratio_policy = "{x}">(x, , , counts)'
        for x in ("stretch", "not_larger", "not_smaller")
    ]
    model = each(IMAGE, calls, scales=[1, 1, 0.3, 1.5], counts=[4, 7])
    check(model, *IMAGES, oracle=by_reference)


@slow
def test_scales_and_sizes_that_come_from_data():
    calls = ['Resize<mode = "linear">(x, , scales)', "Resize(x, , all)", "Resize(x, , , counts)"]
    before = """
        scales = Concat<axis = 0>(ones, given) all = Abs(scales)
        outer = Shape<end = 2>(x) counts = Concat<axis = 0>(outer, wanted)
    """
    model = each(f"{IMAGE}, float[2] given, int64[2] wanted", calls, before=before, ones=[1.0, 1.0])
    first = {"given": np.float32([2, 0.7]), "wanted": np.int64([3, 20])}
    second = {"given": np.float32([0.4, 1]), "wanted": np.int64([14, 1])}
    run = check(model, IMAGES[0] | first, IMAGES[1] | second).compile()
    inputs = random_inputs(model, IMAGES[1]) | second
    inputs["x"][1] = np.nan
    assert all(np.isfinite(y[0]).all() for y in run(**inputs).values())
    with pytest.raises(RuntimeError, match="a scale is not a positive number"):
        run(**random_inputs(model, IMAGES[0]) | first | {"given": np.float32([1, -1])})


def test_resized_lengths_are_those_of_onnx_runtime():
    scales = [2, 300, 1 / 300, 1 / 3, 2 / 3, 0.1, 0.7, 0.9, 1.3, 1.2345, 147 / 160, 1 / 41]
    weights = {f"s{k}": [float(scale)] for k, scale in enumerate(scales)}
    before = "\n".join(f"r{k} = Resize(x, , s{k})" for k in range(len(scales)))
    calls = [f"Shape(r{k})" for k in range(len(scales))]
    model = each("float[n] x", calls, before=before, **weights)
    run = rushlight.export(model).compile(target="reference")
    for n in (10, 30, 41, 70, 82, 90, 299, 300, 2100, 12_300):
        x = np.zeros(n, np.float32)
        np.testing.assert_array_equal([*run(x).values()], by_onnx_runtime(model, {"x": x}))


def test_usual_scales_give_exact_sizes_and_whole_ones_no_gather():
    calls = ["Resize(x, , up)", "Resize(y0, , down)", "Resize(x, , down)"]
    text = str(rushlight.export(each("float[n] x", calls, up=[300.0], down=[1 / 300])))
    assert "as_size" not in text
    assert "gather" not in str(rushlight.export(each("float[n] x", calls[:1], up=[3.0])))


@slow
@pytest.mark.parametrize(
    ("opset", "calls"),
    [
        (7, ["Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)", "BatchNormalization(x, v, v, v, v)"]),
        (
            9,
            [
                'Upsample<mode = "linear">(x, up)',
                "Pad<pads = [0, 0, 1, 2, 0, 0, 3, -1], value = 2.0>(x)",
            ],
        ),
        (10, ["Resize(x, both)", 'Resize<mode = "linear">(x, both)']),
        (
            11,
            ['Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, e, e, to)'],
        ),
    ],
)
def test_older_opsets(opset, calls):
    weights = {"up": [1, 1, 2, 1.5], "both": [1, 1, 0.6, 2.5], "to": [2, 4, 5, 30]}
    check(each(IMAGE, calls, opset, v=abs(normal(4)), e=np.float32([]), **weights), *IMAGES)


@slow
def test_normalisation():
    before = "y, mean, variance = BatchNormalization<training_mode = 1>(x, s, b, m, v)"
    calls = ["Identity(y)", "Identity(mean)", "Identity(variance)"]
    calls += ["InstanceNormalization(x, s, b)", "GroupNormalization<num_groups = 2>(x, s, b)"]
    calls += ["LpNormalization<axis = 1, p = 1>(x)", "LpNormalization(x)"]
    calls += ["LRN<size = 3, alpha = 0.5>(x)", "RMSNormalization<axis = 2>(x, one)"]
    weights = {
        "s": normal(4) + 1,
        "b": normal(4),
        "v": abs(normal(4)),
        "m": normal(4),
        "one": [1.5],
    }
    check(each(IMAGE, calls, 23, before, **weights), *IMAGES)
    by_group = each(IMAGE, ["GroupNormalization<num_groups = 2>(x, s, s)"], 18, s=normal(2))
    check(by_group, *IMAGES, oracle=by_reference)


@slow
def test_fourier_transforms():
    calls = ["STFT(x, step, window, length)", "STFT<onesided = 0>(z, step, , length)"]
    calls += ["DFT<onesided = 1>(x, length)", "DFT<inverse = 1>(z, long)", "DFT(x, , first)"]
    calls += ["DFT<inverse = 1, onesided = 1>(z, long)", "DFT<inverse = 1>(x, step)"]
    weights = {"step": 5, "window": normal(20), "length": 20, "long": 128, "first": 0}
    model = each("float[n, t, 1] x, float[n, t, 2] z", calls, **weights)
    program = check(model, {"n": 1, "t": 64}, {"n": 3, "t": 101}, oracle=by_reference, atol=2e-5)
    with pytest.raises((RuntimeError, rushlight.InputError)):
        program.compile()(**random_inputs(model, {"n": 1, "t": 19}))


@slow
def test_mel_weights():
    inputs = "int64 bands, int64 length, float top"
    model = each(inputs, ["MelWeightMatrix(bands, length, rate, low, top)"], rate=16_000, low=20.0)
    calls = (
        {
            "bands": np.asarray(bands),
            "length": np.asarray(length),
            "top": np.asarray(top, np.float32),
        }
        for bands, length, top in ((80, 400, 8000), (13, 63, 5000))
    )
    check(model, *calls)


@slow
def test_grid_sampling():
    calls = [
        f'GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {k % 2}>(x, grid)'
        for k, (mode, padding) in enumerate(
            itertools.product(("linear", "nearest"), ("zeros", "border", "reflection"))
        )
    ]
    check(
        each(f"{IMAGE}, float[n, w, 5, 2] grid", [*calls, 'GridSample<mode = "cubic">(x, grid)']),
        *IMAGES,
    )
    line = each("float[n, 2, w] x, float[n, h, 1] grid", ["GridSample(x, grid)"])
    check(line, *IMAGES, oracle=by_reference)


@slow
def test_deformable_convolution_and_columns():
    inputs = f"{IMAGE}, float[n, 24, p, q] offset, float[n, 12, p, q] mask, float[n, 12, l] columns"
    placement = "strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 2]"
    calls = [
        f"DeformConv<{placement}, group = 2, offset_group = 2>(x, w2, offset, b, mask)",
        f"Col2Im<{placement}>(columns, space, block)",
    ]
    weights = {"w2": normal(6, 2, 3, 2), "b": normal(6), "block": [3, 2]}
    model = each(inputs, calls, 22, "space = Shape<start = 2>(x)", **weights)
    check(model, IMAGES[0] | {"p": 4, "q": 12, "l": 48}, IMAGES[1] | {"p": 7, "q": 11, "l": 77})


@slow
def test_regions_of_interest():
    calls = [
        f'RoiAlign<output_height = 3, output_width = 2, spatial_scale = 0.5, mode = "{mode}", '
        f'sampling_ratio = {ratio}, coordinate_transformation_mode = "{how}">(x, rois, images)'
        for mode in ("avg", "max")
        for ratio, how in ((0, "half_pixel"), (2, "half_pixel"), (0, "output_half_pixel"))
    ]
    calls += ["MaxRoiPool<pooled_shape = [3, 2], spatial_scale = 0.5>(x, both)"]
    before = "a = Cast<to = 1>(images) b = Unsqueeze(a, one) both = Concat<axis = 1>(b, rois)"
    model = each(f"{IMAGE}, float[r, 4] rois, int64[r] images", calls, before=before, one=[1])
    generator = np.random.default_rng(0)
    first, second = (
        sizes
        | {"r": r, "images": np.arange(r) % sizes["n"]}
        | {"rois": np.float32(np.sort(generator.uniform(-6, 34, (r, 2, 2)), 1).reshape(r, 4))}
        for sizes, r in zip(IMAGES, (3, 20), strict=True)
    )
    run = check(model, first, second).compile()
    inputs = random_inputs(model, first) | {"rois": first["rois"]}
    with pytest.raises(IndexError, match="batch index is out of range"):
        run(**inputs | {"images": np.int64([0, 1, 0])})
    with pytest.raises(RuntimeError, match="too large"):
        run(**inputs | {"images": first["images"], "rois": np.float32([[0, 0, 1e30, 1]] * 3)})


def detections(n, classes, count, most, threshold):
    generator = np.random.default_rng(count)
    middles, sides = (
        generator.uniform(0, 640, (n, count, 2)),
        generator.uniform(0, 200, (n, count, 2)),
    )
    return {
        "n": n, "c": classes, "k": count,
        "boxes": np.float32(np.concatenate([middles, sides], 2)),
        "scores": np.float32(generator.random((n, classes, count)).round(3)),
        "most": np.int64([most]),
        "threshold": np.float32([threshold]),
    }  # fmt: skip


@slow
@pytest.mark.parametrize(("centred", "threshold"), [(1, ", threshold"), (0, "")])
def test_non_max_suppression(centred, threshold):
    inputs = "float[n, k, 4] boxes, float[n, c, k] scores, int64[1] most, float[1] threshold"
    call = f"NonMaxSuppression<center_point_box = {centred}>(boxes, scores, most, iou{threshold})"
    cases = (
        (1, 80, 8400, 100, 0.9),
        (2, 3, 500, 2**62, 0.1),
        (2, 2, 9, 0, 0),
        (1, 4, 30, 1, 2),
        (1, 2, 1, 5, 0),
    )
    check(each(inputs, [call], iou=[0.45]), *(detections(*x) for x in cases))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ('Conv<auto_pad = "SAME">(x, w3)', "auto_pad is 'SAME'"),
        ("Conv<strides = [0, 1]>(x, w3)", "strides must be 2 numbers from 1 up"),
        ("Conv<group = 3>(x, w3)", "3 groups"),
        ("Conv<kernel_shape = [2, 2]>(x, w3)", "do not fit"),
        ("MaxPool<kernel_shape = [2]>(x)", "kernel_shape must be 2 numbers"),
        ("Pad(x, three)", "3 pads"),
        ("Resize(x)", "either scales or sizes"),
        ("Resize(x, , zero)", "not a positive number"),
        ("Resize(x, , , three)", "3 scales or sizes for 4 axes"),
        ("DFT(w3)", "1 or 2 elements"),
    ],
)
def test_an_invalid_node_is_named(call, message):
    model = each(IMAGE, [call], w3=normal(4, 4, 3, 3), three=[1, 1, 1], zero=[1, 1, 0.0, 1])
    with pytest.raises(rushlight.InputError, match=message):
        rushlight.export(model)
