"""`export(...).compile()`: calling it, and what it refuses."""

import collections
import copy
import functools
import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
from exporting import export_dynamic
from harness import assert_same
from torch import nn
from torch.export import Dim

import rushlight
from rushlight import InputError

Pair = collections.namedtuple("Pair", "low high")


def test_nested_and_keyword_arguments_and_results(target):
    def function(x, parts, *, scale=1.0, label="a"):
        y = (x + parts["b"][0] - parts["b"][1]) * scale + parts["a"]
        return {"pair": Pair(y.amin(), y.amax()), "rest": [y, None, label, x.shape[0] * 2]}

    def call(n):
        return torch.randn(n, 3), {"a": torch.randn(3), "b": [torch.randn(n, 3), torch.randn(n, 1)]}

    n = Dim("n")
    shapes = {"x": {0: n}, "parts": {"a": None, "b": [{0: n}, {0: n}]}, "scale": None}
    program = rushlight.export(function, call(4), {"scale": 0.5}, dynamic_shapes=shapes)
    run = program.compile(target)
    for size in (4, 1, 9):
        x, parts = call(size)
        expected = function(x, parts, scale=0.5)
        assert_same(run(x, parts, scale=0.5), expected)
        assert_same(run(scale=0.5, parts=dict(reversed(parts.items())), x=x), expected)


@pytest.fixture(scope="module")
def product():
    def function(left, right, flag=True):
        return left @ right.view(2, -1, 5).sum(0)

    rows, depth = Dim("rows", min=3, max=8), Dim("depth")
    shapes = {"left": {0: rows, 1: depth}, "right": {0: 2 * depth}, "flag": None}
    args = torch.randn(4, 3), torch.randn(6, 5), True
    return rushlight.export(function, args, dynamic_shapes=shapes).compile()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(4, 3).double(), torch.ones(6, 5), True), "left has the dtype f64"),
        ((torch.ones(4, 3), torch.ones(6, 5, 1), True), "right has the shape .* rank 2"),
        ((torch.ones(2, 3), torch.ones(6, 5), True), r"left.shape\[0\] is 2.* at least 3"),
        ((torch.ones(9, 3), torch.ones(6, 5), True), r"left.shape\[0\] is 9.* at most 8"),
        ((torch.ones(4, 3), torch.ones(8, 5), True), r"right.shape\[0\] is 8, but must be 6.*left"),
        ((torch.ones(4, 3), torch.ones(6, 4), True), r"right.shape\[1\] is 4, but must be 5"),
        ((torch.ones(4, 3), torch.ones(6, 5), False), "flag is False.* exported for True"),
        ((torch.ones(4, 3), 6, True), "right must be a tensor, not int"),
        ((torch.ones(4, 3), [torch.ones(6, 5)], True), "right must be a tensor, not list"),
        ((torch.ones(4, 3, device="meta"), torch.ones(6, 5), True), "left must be .* on the CPU"),
        (
            (torch.ones(4, 3), torch.ones(6, 5).cfloat(), True),
            "right has the dtype complex64",
        ),
        ((torch.ones(4, 3),), "right is missing"),
        ((torch.ones(4, 3), torch.ones(6, 5), True, 1), "3 arguments by position, not 4"),
    ],
)
def test_a_bad_argument_is_named(product, args, message):
    with pytest.raises(InputError, match=message):
        product(*args)


def test_any_strides_are_taken(product):
    right = torch.randn(5, 20)[:, 3:15:2].t()
    for left in (
        torch.randn(3, 4).t(),
        torch.randn(1, 3).expand(5, 3),
        nn.Parameter(torch.randn(4, 3)),
    ):
        assert_same(product(left, right, True), left.detach() @ right.reshape(2, -1, 5).sum(0))


@pytest.mark.parametrize("least", [0, 1, 3])
def test_a_file_admits_the_sizes_that_its_dims_do(least, tmp_path):
    class Model(nn.Linear):
        def forward(self, x, y):
            return super().forward(x).relu().sum(0) * y

    model, rows = Model(6, 2), Dim("rows", min=least, max=64)
    args, shapes = (torch.ones(4, 6), torch.ones(8, 2)), [{0: rows}, {0: 2 * rows}]
    torch.export.save(torch.export.export(model, args, dynamic_shapes=shapes), tmp_path / "a.pt2")
    run = rushlight.export(tmp_path / "a.pt2").compile()
    for count in (0, 1, 2, 5):
        args = torch.randn(count, 6), torch.randn(2 * count, 2)
        if count >= least:
            assert_same(run(*args), model(*args).detach())
        else:
            with pytest.raises(InputError, match=f"at least {least}"):
                run(*args)


def test_guards_that_are_only_text_survive_a_file(tmp_path):
    class Model(nn.Module):
        def forward(self, y):
            return y * 2 if y.shape[0] % 4 == 0 else y

    exported = torch.export.export(Model(), (torch.ones(8),), dynamic_shapes=[{0: Dim.AUTO}])
    torch.export.save(exported, tmp_path / "model.pt2")
    for source in (exported, tmp_path / "model.pt2", str(tmp_path / "model.pt2")):
        run = rushlight.export(source).compile()
        assert_same(run(torch.ones(12)), torch.full((12,), 2.0))
        with pytest.raises(InputError, match=r"% 4 == 0, but y.shape\[0\] is 10"):
            run(torch.ones(10))


def test_a_size_of_one_is_right_or_refused():
    for function in (lambda x: x.squeeze(0), lambda x: x[-2:], lambda x: x[1]):
        run = export_dynamic(function, (torch.randn(5, 3),)).compile()
        with pytest.raises(InputError, match=r"x.shape\[0\] is 1"):
            run(torch.randn(1, 3))
    run = export_dynamic(lambda x: x.softmax(0) + x.t().sum(1), (torch.randn(5, 3),)).compile()
    for x in (torch.randn(1, 3), torch.randn(0, 2), torch.randn(4, 1)):
        assert_same(run(x), x.softmax(0) + x.t().sum(1))


def test_sizes_that_need_floats_and_integers_that_vary(target):
    def function(x, n):
        return F.interpolate(x, scale_factor=1.15)[..., :n], x.shape[2] / 4, n > x.shape[2]

    shapes = {"x": {2: Dim.DYNAMIC}, "n": Dim.DYNAMIC}
    program = rushlight.export(function, (torch.randn(2, 3, 20), 5), dynamic_shapes=shapes)
    run = program.compile(target)
    for args in ((torch.randn(2, 3, 20), 7), (torch.randn(2, 3, 47), 50)):
        assert_same(run(*args), function(*args))
    assert_same(program.specialize(*args).compile(target)(*args), function(*args))


def test_specialize_fixes_the_sizes():
    program = export_dynamic(lambda x: x.flatten().cumsum(0), (torch.randn(2, 3),))
    x = torch.randn(4, 1)
    fixed = program.specialize(x)
    assert "size " in str(program) and "size " not in str(fixed) and "f32[4, 1]" in str(fixed)
    assert_same(fixed.compile()(x), x.flatten().cumsum(0))
    with pytest.raises(InputError, match=r"x.shape\[0\] is 2, but must be 4"):
        fixed.compile()(torch.randn(2, 1))


class Decoder(nn.Module):
    """Has a tied weight, a non-persistent buffer, a constant, and a cache that it writes to."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 4), nn.Linear(4, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("cache", torch.zeros(8, 4))
        self.register_buffer("length", torch.tensor(0))
        self.register_buffer("decay", torch.rand(8, 1), persistent=False)
        self.offset = torch.randn(4)

    def forward(self, ids):
        self.cache[self.length + torch.arange(ids.shape[0])] = self.embed(ids)
        self.length += ids.shape[0]
        return self.head((self.cache * self.decay).sum(0) + self.offset), self.cache


@pytest.mark.parametrize("functional", [False, True])
@torch.no_grad()
def test_each_conversation_has_its_own_cache(target, functional):
    model, shapes = Decoder(), [{0: Dim("n", max=8)}]
    source = torch.export.export(model, (torch.tensor([1, 2]),), dynamic_shapes=shapes)
    first = rushlight.export(source.run_decompositions() if functional else source).compile(target)
    models = [copy.deepcopy(model), copy.deepcopy(model)]
    model.embed.weight.zero_()  # The program is a snapshot.
    prompt = torch.tensor([3, 1, 4])
    assert_same(first(prompt), models[0](prompt))
    runs = [first, first.fresh()]
    for k, ids in [(1, [5, 9]), (0, [2]), (1, [6]), (0, [5, 3])]:
        results = runs[k](torch.tensor(ids))
        assert_same(results, models[k](torch.tensor(ids)))
        results[1].zero_()  # The cache that was returned is a copy.
    assert runs[0]._module.weights is runs[1]._module.weights
    assert sum(x.type.shape == (11, 4) for x in runs[0]._module.weights) == 1


def test_writes_to_arguments_and_views_of_them(target):
    def function(x, y):
        x[0] += y
        doubled = y * 2
        return x, x.t()[1:], doubled, doubled[1:], doubled

    run = export_dynamic(function, (torch.randn(3, 4), torch.randn(4))).compile(target)
    for x in (torch.randn(5, 6), torch.randn(6, 5).t()):
        y, theirs, version = torch.randn(6), x.clone(), x._version
        results = run(x, y)
        assert_same((results, x), (function(theirs, y), theirs))
        assert results[0] is x and x._version > version and results[2] is results[4]
        assert results[3].data_ptr() == results[2][1:].data_ptr()
    with pytest.raises(InputError, match="writes to x, but it overlaps y"):
        run(x, x[1])
    with pytest.raises(InputError, match="writes to x, but its elements overlap"):
        run(y.expand(5, 6), torch.randn(6))


def test_a_write_that_depends_on_the_layout_is_refused_for_another():
    def function(x):
        return x.contiguous().add_(1)

    run = rushlight.export(function, (torch.zeros(3, 3),)).compile()
    x = torch.zeros(3, 3)
    assert_same((run(x), x), (torch.ones(3, 3), torch.ones(3, 3)))
    with pytest.raises(InputError, match="exported for the strides"):
        run(x.t())


def test_one_tensor_as_two_examples_stays_two_arguments():
    x = torch.randn(3)
    assert_same(rushlight.export(lambda a, b: a - b, (x, x)).compile()(x, 2 * x), -x)


def test_regions_without_gradients_and_with_autocast():
    class Model(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                x = x + 1
            with torch.autocast("cpu", torch.bfloat16):
                y = super().forward(x)
            return y, y.float() @ self.weight

    model, x = Model(4, 3), torch.randint(-3, 3, (2, 4)).float()
    assert_same(rushlight.export(model, (x,)).compile()(x), model(x))


def test_a_bad_index_raises_and_an_op_with_no_rule_falls_back_only_if_asked():
    run = rushlight.export(
        nn.Embedding(3, 2), (torch.tensor([1]),), keep=["aten.embedding"]
    ).compile()
    with pytest.raises(IndexError):
        run(torch.tensor([3]))
    x = torch.randn(3, 3)
    program = rushlight.export(lambda x: x.matrix_exp() + 1, (x,))
    with pytest.raises(rushlight.UnsupportedError, match=r"matrix_exp.*test_executable\.py"):
        program.compile()
    assert_same(program.compile(fallback="allow")(x), x.matrix_exp() + 1)


def test_a_write_that_would_lose_its_fraction_is_refused_as_in_eager():
    def halve(x):
        return x.mul_(0.5)

    for way in (
        lambda x: rushlight.export(halve, (x,)),
        torch.compile(halve, backend="rushlight", fullgraph=True),
    ):
        with pytest.raises(RuntimeError, match=r"(?i)float.* to .*(int64|long)"):
            way(torch.arange(3))


def test_bad_requests_are_named(tmp_path):
    (tmp_path / "text.pt2").write_text("no zip")
    program = rushlight.export(nn.ReLU(), (torch.ones(1),))
    program.compile().save(tmp_path / "a.rush")
    for request, message in [
        (lambda: rushlight.export(3), "not int"),
        (lambda: rushlight.export(nn.ReLU(), torch.ones(1)), "args must be a tuple"),
        (lambda: rushlight.export(tmp_path / "missing.pt2"), "cannot read .*missing.pt2"),
        (lambda: rushlight.export(tmp_path / "text.pt2"), "text.pt2 is not a .pt2"),
        (lambda: rushlight.export(tmp_path / "a.rush"), "a.rush is not a .pt2"),
        (lambda: rushlight.export(nn.ReLU(), (torch.ones(1),), keep=["aten.gellu"]), "gellu"),
        (lambda: rushlight.export(nn.ReLU(), (torch.ones(1),), keep=["aten.normal_"]), "in place"),
        (
            lambda: rushlight.export(
                torch.export.export(nn.ReLU(), (torch.ones(1),)), (torch.ones(2),)
            ),
            "must be 1",
        ),
        (lambda: program.to_mlir("llvm"), "unknown dialect 'llvm'"),
        (lambda: program.compile("tpu"), "tpu"),
    ]:
        with pytest.raises(InputError, match=message):
            request()


def test_a_buffer_that_is_given_a_new_tensor_keeps_its_old_value_for_those_who_hold_it():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(2))
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            old, self.last = self.last, x * 1
            self.total.copy_(self.total + x)
            return old, self.total

    model = Delay()
    run = rushlight.export(model, (torch.ones(2),)).compile()
    for x in torch.randn(3, 2):
        run = copy.deepcopy(run)
        assert_same(run(x), model(x))


class Doubler:
    def __call__(self, x):
        return x * 2


@pytest.mark.parametrize("source", [torch.relu, functools.partial(torch.mul, other=3), Doubler()])
def test_any_callable_can_be_exported_with_dynamic_sizes(source):
    shapes = [{0: torch.export.Dim("n")}]
    run = rushlight.export(source, (torch.randn(4),), dynamic_shapes=shapes).compile()
    for x in torch.randn(4), torch.randn(9):
        torch.testing.assert_close(run(x), source(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.max(),
        lambda x: x.min(-1),
        lambda x: x.argmax(2),
        lambda x: x.median(2),
        lambda x: x[x > 9].max(),
        lambda x: x[x > 9].min(0),
        lambda x: torch.nn.functional.pad(x, (1, 1), mode="replicate"),
        lambda x: torch.nn.functional.adaptive_avg_pool1d(x, 2),
        lambda x: torch.nn.functional.interpolate(x, size=4),
    ],
)
def test_an_axis_that_eager_refuses_to_have_empty(function, target):
    auto = torch.export.Dim.AUTO
    run = rushlight.export(function, (torch.randn(2, 3, 5),), dynamic_shapes=[{0: auto, 2: auto}])
    run = run.compile(target)
    for x in (torch.randn(4, 3, 7) + 10, torch.randn(3, 3, 2) + 20):
        assert_same(run(x), function(x))
    with pytest.raises((IndexError, RuntimeError)) as eagers:
        function(torch.randn(4, 3, 0))
    with pytest.raises((eagers.type, rushlight.InputError)):
        run(torch.randn(4, 3, 0))


@pytest.mark.linux
def test_empty_tensors_in_tritons_interpreter():
    def function(table, ids):
        return table[ids]

    run = export_dynamic(function, (torch.randn(5, 7), torch.tensor([0, 1, 2]))).compile("triton")
    for args in [(torch.randn(n, 9), torch.zeros(n, dtype=torch.long)) for n in (3, 0)]:
        assert_same(run(*args), function(*args))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.nn.functional.pad(x, (1, 1), "reflect"),
        lambda x: torch.nn.functional.pad(x, (2, 0), "circular"),
        lambda x: torch.nn.functional.conv1d(x, x.new_ones(1, 3, 2)),
        lambda x: torch.nn.functional.max_pool2d(x, 2),
        lambda x: x.unfold(2, 2, 1).sum(),
    ],
)
def test_an_axis_that_is_too_short_for_eager(function):
    program = rushlight.export(
        function, (torch.randn(2, 3, 8),), dynamic_shapes=[{2: torch.export.Dim.AUTO}]
    )
    assert "requires" in program.to_mlir("linalg")
    run = program.compile()
    for x in (torch.randn(2, 3, 6), torch.randn(2, 3, 9)):
        assert_same(run(x), function(x))
    with pytest.raises(RuntimeError):
        function(torch.randn(2, 3, 1))
    with pytest.raises(rushlight.InputError, match="requires"):
        run(torch.randn(2, 3, 1))


def test_the_median_of_nothing_is_nan(target):
    def function(x):
        return x[x > 9].median(), x[x > 9].nanmedian()

    run = export_dynamic(function, (torch.randn(5),)).compile(target)
    for x in (torch.randn(7), torch.randn(4) + 20):
        assert_same(run(x), function(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_a_dtype_that_only_eagers_kernel_refuses(dtype):
    with pytest.raises(rushlight.InputError, match="same dtype"):
        rushlight.export(torch.nn.Linear(4, 3), (torch.ones(2, 4, dtype=dtype),))


def test_a_pickles_out_of_band_buffers_outlive_the_executable():
    model, x, buffers = torch.nn.Linear(256, 256).requires_grad_(False), torch.randn(2, 256), []
    data = pickle.dumps(rushlight.export(model, (x,)).compile(), 5, buffer_callback=buffers.append)
    gc.collect()
    _in_freed_memory = [torch.full([1 << k], 7.0) for k in range(6, 20)]
    assert_same(pickle.loads(data, buffers=buffers)(x), model(x))


def test_a_complex_view_at_an_odd_offset_raises_as_eager_does():
    run = rushlight.export(lambda x: torch.view_as_complex(x), (torch.zeros(2, 2),)).compile()
    assert run(torch.arange(6.0)[2:].view(2, 2)).tolist() == [2 + 3j, 4 + 5j]
    with pytest.raises(RuntimeError, match="storage offset 1"):
        run(torch.arange(5.0)[1:].view(2, 2))


def test_a_write_through_a_copy_for_layout_counts_once(tmp_path):
    run = rushlight.export(lambda x: x.add_(1).sum(), (torch.zeros(2, 3),)).compile()
    run.save(tmp_path / "a.rush")
    for call in run, rushlight.load(tmp_path / "a.rush"):
        call(x := torch.zeros(3, 2).T)
        assert x._version == 1 and x.eq(1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_loaded_view_of_a_result_with_gaps(dtype, tmp_path):
    def function(x):
        y = torch.empty_strided((3, 4), (8, 2), dtype=dtype).copy_(x)
        return y, y[1:]

    x = torch.randn(3, 4, dtype=dtype)
    rushlight.export(function, (x,)).compile().save(tmp_path / "a.rush")
    assert_same(tuple(map(torch.tensor, rushlight.load(tmp_path / "a.rush")(x))), function(x))


def test_the_signature_names_what_it_takes_and_gives(tmp_path):
    def model(x, pair, scale):
        return {"twice": x.repeat(2, 1) * scale, "waves": pair[0] * 1j, "n": x.shape[0], "no": None}

    args = torch.ones(3, 4, dtype=torch.bfloat16), [torch.ones(5)], 2.5
    run = rushlight.export(model, args, dynamic_shapes=({0: Dim("n")}, [None], None)).compile()
    run.save(tmp_path / "a.rush")
    assert run.signature == rushlight.load(tmp_path / "a.rush").signature
    assert run.signature.arguments[0] == ("x", "bfloat16", ("n", 4))
    assert str(run.signature) == (
        "(x: bfloat16[n, 4], pair[0]: float32[5], scale: float) -> (result['twice']: bfloat16[2*n,"
        " 4], result['waves']: complex64[5], result['n']: int, result['no']: NoneType)"
    )
