"""What a user of `torch.compile` meets: options, errors, fallbacks and dumps."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled, assert_same, check
from torch import nn

import rushlight
from rushlight.errors import FallbackWarning, InternalError
from rushlight.frontend.torch.rules import RULES

log = []


@torch.library.custom_op("rushlight_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    if x.isnan().any():
        raise ValueError("no NaNs, please")
    return x * 3


@torch.library.custom_op("rushlight_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor, amount: int) -> None:
    log.append(amount)
    x.add_(amount)


@torch.library.custom_op("rushlight_tests::liar", mutates_args=())
def liar(x: torch.Tensor) -> torch.Tensor:
    return x[1:].clone()


@torch.library.custom_op("rushlight_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
for op in (triple, liar):
    op.register_fake(torch.empty_like)


def two_unsupported(x):
    y = triple(x + 1)
    return torch.linalg.matrix_exp(y @ y.T / 100).relu()


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(k for k, line in enumerate(lines) if text in line)}"


def compile_with(function, **settings):
    torch.compiler.reset()
    return torch.compile(function, backend="rushlight", fullgraph=True, **settings)


def assert_names_both(message):
    (first,) = [line for line in message.splitlines() if "triple" in line]
    (second,) = [line for line in message.splitlines() if "matrix_exp" in line]
    assert first.endswith(line_of(two_unsupported, "triple"))
    assert second.endswith(line_of(two_unsupported, "matrix_exp"))


def test_one_error_names_every_unsupported_op_and_its_line():
    with pytest.raises(rushlight.UnsupportedError) as caught:
        compile_with(two_unsupported, options={"fallback": "error"})(torch.randn(3, 4))
    assert_names_both(str(caught.value))


def test_by_default_one_warning_names_them_and_pytorch_runs_them():
    compiled, x = compile_with(two_unsupported), torch.randn(3, 4)
    with pytest.warns(FallbackWarning) as caught:
        for _ in range(2):
            assert_same(compiled(x), two_unsupported(x))
    (warning,) = [w for w in caught if w.category is FallbackWarning]
    assert_names_both(str(warning.message))


def test_allowed_fallbacks_are_silent_and_dynamic():
    check(two_unsupported, (torch.randn(3, 4),), (torch.randn(6, 2),), fallback="allow")


def test_extern_calls_with_effects_run_in_order(target):
    def function(x):
        y = x * 2
        bump(y[1], x.shape[0])
        bump(x.clone(), 7)
        bump(x, 1)
        return y + x

    log.clear()
    check(function, (torch.randn(3, 4),), (torch.randn(5, 2),), target=target, fallback="allow")
    assert log == [3, 7, 1] * 2 + [5, 7, 1] * 2


def test_random_extern_calls_are_not_merged(target):
    compiled = Compiled(lambda x: (torch.poisson(x), torch.poisson(x)), target, fallback="allow")
    first, second = compiled(torch.full((200,), 50.0))
    assert not torch.equal(first, second)


def test_an_extern_calls_exception_reaches_the_caller(target):
    compiled = Compiled(lambda x: triple(x + 1) * 2, target, fallback="allow")
    with pytest.raises(ValueError, match="no NaNs"):
        compiled(torch.tensor([1.0, torch.nan]))
    assert compiled(torch.ones(3)).tolist() == [12.0] * 3


def test_an_extern_result_of_the_wrong_size_is_refused(target):
    with pytest.raises(rushlight.RushlightError, match="liar"):
        Compiled(lambda x: liar(x) + 1, target, fallback="allow")(torch.ones(4))


def beyond_the_graph(x):
    blocks = torch.ops.rushlight_tests.positives(x)
    return triple(blocks), x.to(torch.float8_e8m0fnu).float()


def test_what_the_graph_cannot_hold_is_named_too():
    x = torch.randn(9)
    with pytest.raises(rushlight.UnsupportedError) as caught:
        compile_with(beyond_the_graph, options={"fallback": "error"})(x)
    assert line_of(beyond_the_graph, "positives") in str(caught.value)
    assert all(word in str(caught.value) for word in ("depends on data", "float8", "triple"))
    with pytest.warns(FallbackWarning, match="whole graph"):
        assert_same(compile_with(beyond_the_graph)(x), beyond_the_graph(x))


def test_a_rule_that_crashes_never_falls_through(monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.sin.default, lambda *_: 1 / 0)
    with pytest.raises(Exception, match=r"rule for aten\.sin") as caught:
        compile_with(lambda x: x.sin(), options={"fallback": "allow"})(torch.ones(2))
    assert isinstance(caught.value.inner_exception, InternalError)


@pytest.mark.parametrize("bad", [10, -1, 2**40])
def test_an_embedding_index_out_of_range_raises_as_in_eager(bad, target):
    table, ids = nn.Embedding(10, 5).requires_grad_(False), torch.randint(10, (3, 20))
    compiled, wrong = Compiled(lambda ids: table(ids)[:, 0] * 2, target), ids.clone()
    wrong[2, 19] = bad
    for function in (table, compiled):
        with pytest.raises(IndexError, match="index out of range in self"):
            function(wrong)
    assert_same(compiled(ids[:2, :7].clone()), table(ids)[:2, 0] * 2)
    assert compiled.compilations == 1


def test_sizes_that_pytorchs_guards_let_through_are_refused(target):
    def function(x, update):
        return torch.slice_scatter(x, update, dim=0, start=1, step=2)

    compiled, x = Compiled(function, target), torch.zeros(9, 5)
    assert compiled(x, torch.ones(4, 5)).sum() == 20
    for shape in [(4000, 5), (3, 5), (4, 7)]:
        with pytest.raises(rushlight.InputError, match=line_of(function, "slice_scatter")):
            compiled(x, torch.ones(shape))
    with pytest.raises(rushlight.InputError, match=line_of(function, "slice_scatter")):
        Compiled(function, target, dynamic=False)(x, torch.ones(5, 5))


def test_a_bad_index_leaves_the_input_as_it_was(target):
    def function(cache, slots):
        cache[slots] = 1.0

    cache = torch.zeros(40, 3)
    with pytest.raises(IndexError):
        Compiled(function, target)(cache, torch.tensor([1, 40]))
    assert not cache.any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"fallbak": "error"}}, "unknown option 'fallbak'"),
        ({"options": {"target": "gpu"}}, "'target' takes .* not 'gpu'"),
        ({"mode": "fastest"}, "unknown mode 'fastest'"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(rushlight.InputError, match=message):
        compile_with(lambda x: x + 1, **settings)(torch.ones(2))


@pytest.mark.parametrize("settings", [{"mode": "max-autotune"}, {"options": {"freeze": True}}])
def test_accepted_settings(settings):
    assert compile_with(lambda x: x + 1, **settings)(torch.ones(2)).tolist() == [2, 2]


def test_weights_are_never_stale(target):
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.Linear(18, 7)).eval()
    compiled, x = Compiled(lambda x: model(x), target), torch.randn(2, 3, 20)
    changes = [
        lambda: None,
        lambda: model[2].weight.data.mul_(-2),
        lambda: setattr(model[0].weight, "data", torch.randn(8, 3, 3)),
        lambda: model[1].running_var.numpy().fill(4),
    ]
    with torch.no_grad():
        for change in changes:
            change()
            assert_same(compiled(x), model(x))
    assert compiled.compilations == 1


def test_changing_numbers_do_not_recompile():
    def function(x, scale, count):
        return x * scale + count, x / x.shape[0] ** 0.5, x[:count], x.shape[0] * count

    check(function, (torch.randn(6), 0.3, 2), (torch.randn(9), -2.5, 5))


def test_sizes_that_come_from_floats():
    def function(x):
        return torch.arange(int(x.shape[0] * 1.15)) + x.sum(), x[: int(x.shape[0] * 0.5)]

    check(function, (torch.randn(20),), (torch.randn(7),), (torch.randn(100),))


def test_autocast_and_grad_mode_inside_the_graph():
    def function(x, weight):
        with torch.autocast("cpu"):
            low = F.linear(x, weight)
        with torch.enable_grad():
            return low, F.linear(x, weight)

    calls = [(torch.randint(9, (m, 6)).float(), torch.randint(9, (4, 6)).float()) for m in (3, 8)]
    check(function, *calls)


def test_inference_mode():
    def function(x):
        return x.mul_(2).reshape(-1).softmax(0)

    with torch.inference_mode():
        check(function, (torch.randn(3, 4),), (torch.randn(5, 2),))


def test_gradients_flow_through_aot_autograd(target):
    model = nn.Sequential(nn.Linear(6, 9), nn.SiLU(), nn.Linear(9, 2))
    compiled = Compiled(lambda x: model(x).square().sum(), target)
    for batch in (4, 11):
        x = torch.randn(batch, 6)
        ours, eager = compiled(x), model(x).square().sum()
        assert_same(ours, eager)
        assert_same(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in (ours, eager)))


def test_every_stage_is_dumped_with_its_time(tmp_path, monkeypatch):
    monkeypatch.setenv("RUSHLIGHT_DUMP", str(tmp_path / "a folder"))
    compile_with(lambda x: x.softmax(0))(torch.ones(5))
    (folder,) = (tmp_path / "a folder").iterdir()
    stages = [
        "fx",
        "aten",
        "graph",
        "simplify",
        "expand",
        "lower",
        "fuse",
        "tile",
        "memory",
        "llvm",
        "object",
    ]
    stems = [f"{k:02}-{stage}" for k, stage in enumerate(stages)]
    assert sorted(path.stem for path in folder.iterdir()) == [*stems, "times"]
    assert [
        line.split()[0] for line in (folder / "times.txt").read_text("utf-8").splitlines()
    ] == stems
    assert "softmax(%0" in (folder / "02-graph.txt").read_text("utf-8")


def test_a_dump_folder_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RUSHLIGHT_DUMP", str(tmp_path / "file"))
    with pytest.raises(rushlight.InputError, match="RUSHLIGHT_DUMP"):
        compile_with(lambda x: x + 1)(torch.ones(2))


def test_the_demo_runs_with_no_compiler_and_no_import(tmp_path):
    demo = Path(__file__).parents[4] / "examples" / "demo.py"
    assert "import rushlight" not in demo.read_text("utf-8")
    environment = {k: v for k, v in os.environ.items() if k not in ("CC", "CXX")}
    environment |= {"PATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, demo], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "matches eager" in done.stdout


def test_python_integers_do_not_wrap():
    def function(x, seed):
        return x + (seed * 6364136223846793005 + 1) % 1000003

    check(function, (torch.ones(3), 12345), (torch.ones(5), 987654321))


def test_a_failed_call_leaves_no_half_done_work_in_an_input(target):
    def function(x, table, ids):
        draft = x.clone()
        draft[0] = 7
        picked = table[ids + draft[0].long()]
        x.copy_(draft)
        return picked

    x = torch.zeros(40)
    with pytest.raises(IndexError):
        Compiled(function, target)(x, torch.ones(3), torch.tensor([1, 9]))
    assert not x.any()


def test_pythons_integers_at_their_edges(target):
    def function(x, n, m):
        return x + n % m, x + max(n * m, 1) % 7, x * (1 / (n * m)), torch.arange(x.shape[0]) + n < n

    calls = [(torch.ones(8), -7, -3), (torch.ones(9), -5 * 10**9, -7 * 10**9)]
    check(function, *calls, (torch.ones(8), 2**63 - 3, -2), target=target, atol=0, rtol=1e-6)
    check(lambda x, n, m: x + n % m, calls[0], (torch.ones(4), -(2**63), -1), target=target)
    compiled = Compiled(lambda x: x + 10 // (x.shape[0] - 4), target)
    assert compiled(torch.zeros(6)).tolist() == [5] * 6
    with pytest.raises(ZeroDivisionError):
        compiled(torch.zeros(4))
