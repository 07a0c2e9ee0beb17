"""PyTorch programs in each dialect, run by its consumer."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from consumers import iree, tosa_target, validate_tosa
from exporting import check_export, check_text, export_dynamic
from torch import nn
from torch.export import Dim

import rushlight

SPECIALS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, -3.5, 7.0, 1e-4, math.inf, -math.inf, math.nan]


def randn(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


@pytest.fixture(params=["linalg", "stablehlo", "tosa", "torch"])
def any_dialect(request):
    return request.param


def test_pixel_shuffle(any_dialect):
    def function(x):
        shuffled = F.pixel_shuffle(x, 2)
        return shuffled, F.pixel_unshuffle(shuffled * 2, 2)

    if any_dialect == "torch":  # IREE's own lowering of pixel_unshuffle wants static sizes.
        function = lambda x: F.pixel_shuffle(x, 2)  # noqa: E731
    check_export(function, randn((2, 8, 3, 5)), randn((3, 12, 4, 2)), dialect=any_dialect)


def test_slice_scatter_with_a_step_and_no_end(any_dialect):
    def function(x, rows):
        return torch.slice_scatter(x, rows, dim=1, start=1, step=2)

    calls = randn((3, 7, 4), (3, 3, 4)), randn((2, 10, 5), (2, 5, 5))
    check_export(function, *calls, dialect=any_dialect)


def test_bucketize_in_all_four_settings(dialect):
    def function(x, boundaries):
        return [
            torch.bucketize(x, boundaries, right=right, out_int32=narrow)
            for right in (False, True)
            for narrow in (False, True)
        ]

    def call(shape, count):
        x = torch.randint(-6, 6, shape).float()
        x[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
        return x, torch.randint(-4, 4, (count,)).float().sort().values

    check_export(function, call((3, 7), 5), call((4, 9), 16), dialect=dialect)


def test_views_that_merge_and_split_dynamic_axes(dialect):
    def function(x):
        a, b, c = x.shape
        rows = x.view(a * b, c) + torch.arange(a * b).unsqueeze(1)
        return rows, rows.view(b, a, c), rows.view(c, -1), x.transpose(0, 2).reshape(-1)

    check_export(function, randn((3, 4, 7)), randn((5, 7, 2)), dialect=dialect)


def test_functions_of_one_float(dialect):
    names = """abs neg floor ceil trunc round sqrt rsqrt exp expm1 log log1p tanh erf sin cos
        atan asin sigmoid sign reciprocal isnan isinf relu"""

    def function(x):
        return [x.tanh().tan(), *(getattr(torch, name)(x) for name in names.split())]

    calls = [(torch.cat([torch.tensor(SPECIALS), 2 * torch.randn(n)]),) for n in (40, 99)]
    check_export(function, *calls, dialect=dialect)


def test_functions_of_two_floats(dialect):
    names = "add sub mul div maximum minimum pow atan2 fmod remainder floor_divide eq ne lt ge"

    def function(a, b):
        return [getattr(torch, name)(a[:, None], b) for name in names.split()]

    values = torch.tensor([x for x in SPECIALS if x != 1e-4] + [3.0])
    check_export(function, (values, values.clone()), dialect=dialect)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_integers_wrap_and_divide_as_in_eager(dialect, dtype):
    def function(a, b):
        a, safe = a[:, None], torch.where((b == 0) | (b == -1), 3, b)
        wrapped = a * b, a + b, -a, ~a, a & b, a << (b & 7), a >> (b & 7), torch.maximum(a, b)
        divided = a // safe, a % safe, torch.fmod(a, safe)
        return *wrapped, *divided, a < b, a.float(), a.long(), a.bool(), b.amax(), b.cumsum(0)

    most = torch.iinfo(dtype).max
    values = torch.tensor([0, 1, -1, 2, -7, 7, 100, -100, most, -most]).to(dtype)
    check_export(function, (values, values.flip(0)), dialect=dialect)


def test_conversions_of_floats(dialect):
    def function(x):
        return (
            x.int(),
            x.long(),
            (x * 2**33).long(),
            x.abs().to(torch.uint8),
            x.bool(),
            x.half().float(),
        )

    check_export(
        function, (torch.tensor([0.0, 0.7, -0.7, 1.5, -2.5, 100.9, -254.3]),), dialect=dialect
    )


def test_convolution_and_pooling(dialect):
    net = nn.Sequential(
        nn.Conv2d(4, 6, 3, stride=2, padding=1),
        nn.Conv2d(6, 6, (2, 3), dilation=(2, 1), padding=2, groups=2),
        nn.Conv2d(6, 6, 3, padding=1, groups=6),
        nn.MaxPool2d(3, 2, padding=1),
        nn.ConvTranspose2d(6, 3, 3, stride=2),
        nn.AvgPool2d(2, padding=1),
        nn.Flatten(2),
        nn.Conv1d(3, 2, 3),
    )
    check_export(net, randn((2, 4, 13, 12)), randn((3, 4, 18, 19)), dialect=dialect)
    check_export(net[4], randn((2, 6, 4, 5)), dialect=dialect)


def test_a_transposed_convolution_whose_phases_share_convolutions(dialect):
    layer = nn.ConvTranspose1d(4, 6, 11, stride=5, padding=3, groups=2)
    check_export(layer, randn((2, 4, 7)), randn((3, 4, 12)), dialect=dialect)
    check_export(nn.ConvTranspose2d(4, 3, 2, stride=2), randn((2, 4, 5, 6)), dialect=dialect)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_3d_convolution_copies_no_patches(dtype):
    net = nn.Conv3d(4, 6, (2, 3, 2), (1, 2, 1), 1, (2, 1, 3), groups=2, bias=False, dtype=dtype)
    calls = [(torch.randn(shape, dtype=dtype),) for shape in [(2, 4, 5, 7, 6), (3, 4, 8, 10, 9)]]
    for chosen in (calls, calls[:1]):
        text = check_export(net, *chosen, dialect="linalg")
        assert "matmul" not in text and "tensor.extract " not in text


def test_indexing_and_scans(dialect):
    def function(x, rows, updates):
        written = x.index_put((rows,), updates, accumulate=True)
        return x[rows], written, x.index_copy(0, rows[:1], updates[:1]), x.cumsum(1), x.argmax(1)

    def call(count, picks, width):
        return torch.randn(count, width), torch.randint(count, (picks,)), torch.randn(picks, width)

    check_export(function, call(5, 7, 3), call(9, 4, 6), dialect=dialect)


def test_a_long_range_of_positions(dialect):
    calls = [(torch.zeros(n, dtype=torch.int32),) for n in (70_001, 300)]
    check_export(lambda x: x + torch.arange(x.shape[0]), *calls, dialect=dialect)


def test_sizes_that_divide_with_pythons_signs(dialect):
    def function(x):
        n = x.shape[0]
        return x + (3 - n) // 4 + (3 - n) % 5, F.pad(x, (0, -n % 8 + 1)), n * 2

    check_export(function, randn((13,)), randn((18,)), dialect=dialect)


def test_a_write_to_an_argument_is_returned(any_dialect):
    def function(cache, new):
        cache[:, 1] = new
        return cache.sum(1)

    calls = randn((2, 3, 4), (2, 4)), randn((3, 5, 2), (3, 2))
    check_export(function, *calls, dialect=any_dialect, mutated=[0])


def test_a_size_worked_out_in_floats():
    def function(x):
        return F.interpolate(x, scale_factor=1.15)

    calls = randn((2, 3, 20)), randn((3, 2, 47))
    check_export(function, *calls, dialect="linalg")
    with pytest.raises(rushlight.UnsupportedError, match="TOSA"):
        export_dynamic(function, calls[0]).to_mlir("tosa")


def test_an_integer_argument_that_varies():
    def function(x, n):
        return x[:n] * n

    shapes = {"x": None, "n": Dim.DYNAMIC}
    program = rushlight.export(function, (torch.randn(9), 4), dynamic_shapes=shapes)
    check_text(
        program.to_mlir("linalg"), "linalg", function, (torch.randn(9), 4), (torch.randn(9), 7)
    )


def test_linalg_checks_the_guards():
    shapes = [{0: Dim("n", max=8)}]
    run = iree(
        rushlight.export(torch.nn.ReLU(), randn(4), dynamic_shapes=shapes).to_mlir("linalg"),
        "linalg",
    )
    with pytest.raises(RuntimeError, match="n <= 8"):
        run(torch.randn(9).numpy())


def small_network():
    layers = nn.Conv2d(3, 4, 3), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 5)
    return nn.Sequential(*layers, nn.LayerNorm(5), nn.Softmax(1))


def test_only_upstream_dialects_appear(dialect):
    allowed = {"linalg": "arith cf func linalg math scf tensor"}.get(dialect, f"func {dialect}")
    program = rushlight.export(small_network(), randn((2, 3, 6, 6)), dynamic_shapes=[{0: Dim("b")}])
    text = program.to_mlir(dialect)
    used = set(re.findall(r'^ *(?:%[^=]* = )?"?([a-z_]+)\.[a-z_]', text, re.MULTILINE))
    assert dialect in used and used <= set(allowed.split())
    if dialect == "linalg":
        assert all(
            f"linalg.{x}" in text for x in ("matmul", "conv_2d_nchw_fchw", "pooling_nchw_max")
        )


def test_a_static_program_is_tosa_1_0_and_runs_on_iree():
    def function(image, rows):
        scores = net(image)
        return scores[rows], scores.var(1), scores.argmax(1).int(), scores.tril()

    net, args = (
        small_network(),
        (torch.randn(2, 3, 6, 6), torch.tensor([1, 0, 1], dtype=torch.int32)),
    )
    text = rushlight.export(function, args).to_mlir("tosa")
    assert tosa_target(text) == "specification_version=1.0 profiles=pro_int,pro_fp level=8k"
    validate_tosa(text)
    check_text(text, "tosa", function, args, run=iree(text, "tosa"))


def test_dynamic_tosa_has_shape_ops_only_where_needed_so_iree_runs_it():
    def function(image, bias):
        return (net(image) + bias[:, None, None]).softmax(1).mean(-1, keepdim=True)

    net = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    ).eval()
    calls = randn((2, 3, 6, 6), (4,)), randn((5, 3, 6, 6), (4,))
    text = rushlight.export(function, calls[0], dynamic_shapes=[{0: Dim("b")}, None]).to_mlir(
        "tosa"
    )
    validate_tosa(text)
    check_text(text, "tosa", function, *calls, run=iree(text, "tosa"))


def test_what_tosa_lacks_is_refused_with_its_op_and_line():
    def function(x):
        return x.view(torch.int32) + 1

    with pytest.raises(
        rushlight.UnsupportedError, match=r"aten\.view\.dtype, at .*test_dialects\.py:\d+"
    ):
        rushlight.export(function, randn(3)).to_mlir("tosa")
    for refused in (lambda x: x.double(), lambda x: (x.double() + 1e-12).float(), lambda x: x[:0]):
        with pytest.raises(rushlight.UnsupportedError, match=r"TOSA has no (f64|empty)"):
            rushlight.export(refused, randn(3)).to_mlir("tosa")


def test_ops_with_no_rule_are_all_named(dialect):
    def function(x):
        y = torch.linalg.matrix_exp(x)
        return torch.linalg.eigvalsh(y)

    with pytest.raises(
        rushlight.UnsupportedError, match=r"(?s)matrix_exp.*test_dialects.*eigh.*test_dialects"
    ):
        rushlight.export(function, randn((3, 3))).to_mlir(dialect)


def test_kept_ops_stay_recognisable(dialect):
    def function(x):
        rows = F.gelu(layer(x), approximate="tanh")
        return F.layer_norm(F.gelu(rows, approximate="tanh"), [5]).flatten(0, 1).cumsum(0)

    layer, calls = nn.Linear(4, 5), [randn((2, 3, 4)), randn((3, 6, 4))]
    keep = [
        "aten.gelu",
        "aten.linear",
        torch.ops.aten.layer_norm.default,
        "aten.flatten.using_ints",
        "aten.cumsum",
    ]
    shapes = [{0: Dim("a"), 1: Dim("b")}]
    text = rushlight.export(function, calls[0], dynamic_shapes=shapes, keep=keep).to_mlir(dialect)
    marker = 'name = "aten.{}"' if dialect == "stablehlo" else 'func.call @"aten.{}.'
    assert [text.count(marker.format(op)) for op in ("gelu", "linear", "layer_norm")] == [2, 1, 1]
    assert text.count('func.func private @"aten.gelu') == 1
    assert dialect != "stablehlo" or '"approximate" = "tanh"' in text
    check_text(text, dialect, function, *calls)


def test_ops_carry_their_source_lines_and_odd_names_stay_text(any_dialect, tmp_path):
    path = tmp_path / 'a "b" \\ é.py'
    path.write_text("def function(given):\n    return next(iter(given.values())).exp()\n")
    scope, key = {}, 'x"\n) %0 <é>'
    exec(compile(path.read_text("utf-8"), path, "exec"), scope)
    text = check_export(scope["function"], ({key: torch.randn(3)},), dialect=any_dialect)
    assert text.isascii() and r'a \22b\22 \5C \C3\A9.py":2:0' in text


def test_linalg_checks_how_sizes_relate():
    n = Dim("n")
    program = rushlight.export(
        lambda a, b: a.sum() + b, randn(6, 3), dynamic_shapes=[{0: 2 * n}, {0: n}]
    )
    run = iree(program.to_mlir("linalg"), "linalg")
    assert run(torch.ones(4).numpy(), torch.ones(2).numpy())[0].tolist() == [5, 5]
    with pytest.raises(RuntimeError, match=r"a.shape\[0\] == 2\*n"):
        run(torch.ones(5).numpy(), torch.ones(2).numpy())


def test_tosa_is_exact_where_a_result_is_rounded_or_wide():
    def function(x, wide):
        squares = (torch.arange(x.shape[2]) ** 2).float()
        picked = F.interpolate(x, size=x.shape[2] // 2), (squares / 41 * 1).long()
        return (
            picked,
            squares.sqrt().floor(),
            wide.float(),
            wide[[1, 0]],
            wide[2:] + x.shape[2] * 10**9,
        )

    wide = torch.tensor([2**63 - 1, -(2**63), -5, 2**31])
    calls = [(torch.randn(2, 3, n), wide) for n in (82, 110)]
    check_export(function, *calls, dialect="tosa")


def test_random_ops_are_not_merged_in_the_torch_dialect():
    program = rushlight.export(lambda x: torch.rand_like(x) - torch.rand_like(x), randn(3))
    assert program.to_mlir("torch").count('"torch.aten.rand_like"(') == 2


def test_scatters_in_a_row_need_no_loop_over_their_updates_in_linalg():
    def function(ids, table, offsets):
        return F.embedding_bag(ids, table * 1, offsets, max_norm=1.0, norm_type=1.0, mode="max")

    calls = [(torch.randint(5, (n,)), torch.randn(5, 4), torch.tensor([0, 3])) for n in (6, 9)]
    assert "insert_slice" not in check_export(function, *calls, dialect="linalg")
