"""When steps are compiled and run, and what becomes of those that fail."""

import re
import signal
import sys

import pytest
import torch
from consumers import consumer
from exporting import run_text
from harness import assert_same

import rushlight
from rushlight import lazy
from rushlight.errors import FallbackWarning, InternalError
from rushlight.frontend.torch.lazy import plans
from rushlight.frontend.torch.lazy.fitting import Fit
from rushlight.frontend.torch.lazy.runner import RUNNER
from rushlight.frontend.torch.lazy.steps import CompiledStep
from rushlight.frontend.torch.rules import RULES
from rushlight.frontend.torch.trace import recorder


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def test_only_live_tensors_are_computed(loop_programs):
    x = torch.randn(7, 13).to("lazy")
    x.erf(), torch.linalg.svd(x)
    kept = x.tanh().exp()
    lazy.mark_step()
    (program,) = loop_programs
    assert "erf" not in str(program) and len(program.arguments) == 2
    assert_same(kept.cpu(), x.cpu().tanh().exp())


def test_changing_floats_never_recompile_and_changing_integers_once(since):
    ours, theirs = torch.ones(11, 3).to("lazy"), torch.ones(11, 3)
    for k in range(2, 9):
        for x in (ours, theirs):
            x.mul_(1 / k).addcmul_(x.flip(0), x.cos(), value=0.1 * k).lerp_(x.sin(), k / 9)
            x[k] += k
        lazy.mark_step()
    assert_same(ours.cpu(), theirs)
    assert (since("compilations"), since("cache_hits")) == (2, 5)


def test_floats_share_an_input_for_as_long_as_they_are_equal(since, loop_programs):
    ours, theirs = ([torch.ones(3, 29).to(on) for _ in range(9)] for on in ("lazy", "cpu"))
    for last, rest, compilations in [
        (0.5, 0.5, 1),
        (3.0, 3.0, 1),
        (2.0, 3.0, 2),
        (-0.0, 0.0, 2),
    ]:
        for tensors in (ours, theirs):
            for x in tensors:
                x.mul_(last if x is tensors[-1] else rest)
        lazy.mark_step()
        assert since("compilations") == compilations
        assert_same([x.cpu() for x in ours], theirs)
    assert [len(x.arguments) for x in loop_programs] == [9 + 1, 9 + 9]


def test_floats_that_differ_only_in_the_sign_of_zero_share_no_input():
    x = torch.ones(31).to("lazy")
    for last in (0.0, -0.0):
        products = [x * factor for factor in (*[0.0] * 8, last)]
        assert products[-1].cpu().signbit().all() == (repr(last) == "-0.0")


def test_adam_over_many_parameters_is_one_step_and_compiles_once(since):
    def trained(device):
        torch.manual_seed(0)
        weights = [torch.randn(2 + k % 3).to(device) for k in range(600)]
        optimiser = torch.optim.Adam(weights, 0.1)
        for _ in range(2):
            for x in weights:
                x.grad = torch.randn(x.shape).to(device)
            optimiser.step()
            lazy.mark_step()
        return [x.cpu() for x in weights]

    lazy.configure(target="reference")
    assert_same(trained("lazy"), trained("cpu"))
    assert since("compilations") == 1 and not since("early_runs")


def test_zeros_that_are_written_to_start_afresh_and_keep_their_last_value():
    x, index = torch.ones(3, 37).to("lazy").T, torch.tensor([99]).to("lazy")
    for _ in range(2):
        totals, untouched = torch.zeros_like(x), torch.zeros_like(x)
        before = totals + 5
        totals[1:].add_(x[1:])
        assert [y.sum().item() for y in (totals, untouched, before)] == [108, 0, 555]
        assert totals.cpu().stride() == (1, 37)
    totals = torch.zeros_like(x).add_(2).add_(x[index])
    with pytest.raises(IndexError):
        lazy.mark_step()
    assert totals.cpu().unique().tolist() == [2]


def test_sizes_that_keep_changing_become_symbolic(since):
    def function(x):
        rows, length = x.shape
        steps = torch.arange(length - 1, device=x.device)
        pairs = (x[:, 1:, None] * x[:, None, :-1] + steps).reshape(rows, (length - 1) ** 2)
        return pairs.view(-1).cumsum(0) / pairs.numel(), x.new_ones(rows * length + 1)

    for rows, length in [(3, 5), (3, 8), (3, 9), (4, 6), (7, 12), (2, 4), (5, 30), (1, 2)]:
        x = torch.rand(rows, length)
        assert_same([y.cpu() for y in function(x.to("lazy"))], list(function(x)))
    assert since("compilations") <= 5


def test_a_loop_that_marks_no_step_is_cut_into_equal_pieces(since):
    x, longest = torch.zeros(2, dtype=torch.int64, device="lazy"), 0
    for _ in range(1400):
        x = (x + 3).bitwise_xor(1).abs()
        longest = max(longest, len(RUNNER.tape))
    assert longest < 1100 and since("early_runs") == {"a long tape": 4}
    assert since("compilations") <= 2 and x.tolist() == [2800] * 2


def test_a_shape_error_is_raised_at_its_line():
    x = torch.ones(2, 3, device="lazy")
    for mistake, message in [
        (lambda: x @ x, "cannot be multiplied"),
        (lambda: x + x.T, "must match"),
        (lambda: x.view(4), "invalid for input"),
        (lambda: x[:1].expand(2, 3).add_(1), "single memory location"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            mistake()
    assert x.sum().item() == 6


def test_an_error_at_run_time_leaves_the_other_tensors_usable():
    x, index = torch.arange(3.0).to("lazy"), torch.tensor([7]).to("lazy")
    where = next_line()
    bad = x[index] + 1
    good = x * 2
    assert good.tolist() == [0, 2, 4]
    with pytest.raises(IndexError) as caught:
        lazy.mark_step()
    assert where in caught.value.__notes__[0]
    for use in (bad.cpu, bad.sin):
        with pytest.raises(IndexError):
            use()

    x.mul_(10).add_(x[index])
    good.add_(1)
    with pytest.raises(IndexError):
        lazy.mark_step()
    assert (x.tolist(), good.tolist()) == ([0, 1, 2], [1, 3, 5])


def test_no_fallback_is_hidden(since):
    x = torch.randn(3, 3)
    on_device, where = x.to("lazy"), re.escape(next_line())
    results = on_device.matrix_exp(), torch.linalg.svd(on_device).S, on_device + 1
    with pytest.raises(rushlight.UnsupportedError, match=rf"(?s)matrix_exp.*{where}.*svd.*{where}"):
        lazy.mark_step()
    assert_same(results[2].cpu(), x + 1)

    lazy.configure(fallback="warn")
    with pytest.warns(FallbackWarning, match="matrix_exp") as warned:
        for _ in range(2):
            assert_same((on_device * 2).matrix_exp().cpu(), (x * 2).matrix_exp())
    assert len(warned) == 1 and since("fallbacks") == {"aten.linalg_matrix_exp.default": 2}
    with pytest.warns(FallbackWarning, match="poisson"):
        torch.manual_seed(1)
        drawn = torch.poisson(on_device.abs())
    torch.manual_seed(1)
    assert_same(drawn.cpu(), torch.poisson(x.abs()))
    with pytest.raises(rushlight.InputError, match="'fallback' takes"):
        lazy.configure(fallback="never")


def test_op_by_op(since):
    lazy.configure(fallback="allow")
    x = torch.arange(4.0).to("lazy")
    with lazy.op_by_op():
        y = (x * 3).view(2, 2).sin()
        assert since("compilations") + since("cache_hits") == 2 and not RUNNER.tape
        with pytest.raises(IndexError):
            x[torch.tensor([9])]
        with pytest.warns(FallbackWarning, match="matrix_exp"):
            y.matrix_exp()
    assert_same(y.cpu(), (torch.arange(4.0) * 3).view(2, 2).sin())


def test_a_pending_training_step_runs_on_iree():
    def step(device):
        torch.manual_seed(0)
        layers = torch.nn.Conv2d(2, 3, 3), torch.nn.ReLU(), torch.nn.Flatten()
        model = torch.nn.Sequential(*layers, torch.nn.Linear(27, 4)).to(device)
        optimiser = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
        x, labels = torch.randn(5, 2, 5, 5).to(device), torch.randint(4, (5,)).to(device)
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        return [loss.detach(), *(x.detach() for x in model.parameters())]

    ours, expected = step("lazy"), step("cpu")
    program = lazy.pending(*ours)
    assert_same(run_text(consumer(program.to_mlir("linalg"), "linalg"), like=expected), expected)
    assert_same(list(program.compile()()), expected)
    assert "torch.aten.convolution" in program.to_mlir("torch")
    assert_same([x.cpu() for x in ours], expected)
    with pytest.raises(rushlight.InputError, match="not a tensor on cpu"):
        lazy.pending(expected[0])


@pytest.fixture
def interruptible():
    """A shell's background job starts with Ctrl-C ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.parametrize("during", ["__init__", "run"])
def test_an_interrupted_step_runs_once(during, monkeypatch, interruptible):
    x, method = torch.zeros(len(during), 9).to("lazy").add_(1), getattr(CompiledStep, during)

    def built(*args):
        method(*args)
        signal.raise_signal(signal.SIGINT)

    def ran(*args):
        yield from method(*args)
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CompiledStep, during, ran if during == "run" else built)
        lazy.mark_step()
    assert x.cpu().unique().tolist() == [1]


def test_an_optimiser_outlives_an_error_in_its_first_step():
    lazy.configure(target="reference")
    table = torch.nn.Embedding(3, 2).to("lazy")
    optimiser, first = torch.optim.Adam(table.parameters(), 0.1), table.weight.detach().cpu()

    def step(index):
        optimiser.zero_grad()
        table(torch.tensor([index]).to("lazy")).square().sum().backward()
        optimiser.step()
        lazy.mark_step()

    with pytest.raises(IndexError):
        step(7)
    step(1)
    assert (table.weight.cpu() != first).any(1).tolist() == [False, True, False]


def test_an_integer_that_has_become_symbolic_may_be_zero():
    bias, x = torch.full((2, 2), torch.inf), torch.ones(2, 2)
    for beta in (3, -2, 0):
        ours = torch.addmm(bias.to("lazy"), *[x.to("lazy")] * 2, beta=beta)
        assert_same(ours.cpu(), torch.addmm(bias, x, x, beta=beta))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: torch._foreach_copy_([w], [w + 1]),
        lambda w: torch.ops.aten._foreach_neg.out([w], out=[w]),
        lambda w: torch._foreach_zero_([w[1:]]),
        lambda w: torch.optim.SGD([w], lr=0.25, foreach=True).step(),
        lambda w: torch.optim.Adam([w], foreach=True).step(),
    ],
)
def test_autograd_sees_a_foreach_write(write):
    w = torch.ones(3).to("lazy").requires_grad_()
    loss = (w * w).sum()
    loss.backward(retain_graph=True)
    with torch.no_grad():
        write(w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("error", [RuntimeError, TypeError])
def test_a_bug_in_a_symbolic_step_is_not_hidden_by_a_static_one(error, monkeypatch):
    def failing(*_):
        raise error("a planted bug")

    def step(rows):
        return torch.ones(rows, 11).to("lazy").cosh().flip(1).cpu()

    step(3)
    monkeypatch.setattr(Fit, "_symbol", failing)
    with pytest.raises(error, match="a planted bug"):
        step(4 + (error is TypeError)), lazy.mark_step()


@pytest.mark.parametrize("place", [(plans, "close_trace"), (recorder, "in_schema_order")])
def test_a_bug_in_planning_an_op_is_no_fallback(place, monkeypatch):
    lazy.configure(fallback="allow")
    x = torch.ones(3, 19, len(place[1])).to("lazy")
    monkeypatch.setattr(*place, None)
    with pytest.raises(TypeError, match="not callable"):
        x.erfc()


def test_a_rule_that_crashes_on_a_changing_float_is_a_bug(monkeypatch, tmp_path):
    monkeypatch.setenv("RUSHLIGHT_DUMP", str(tmp_path))
    op = torch.ops.aten.add.Tensor
    rule = RULES[op]
    monkeypatch.setitem(RULES, op, lambda context, args: float(args[1]) and rule(context, args))
    with pytest.raises(InternalError, match="the rule for"):
        torch.ones(3, 23).to("lazy") + 0.5


def test_versions_are_bumped_where_eager_bumps_them():
    def versions(device):
        mean, variance, x = (torch.ones(*shape).to(device) for shape in [(3,), (3,), (2, 3, 4)])
        with torch.inference_mode():
            torch.nn.functional.instance_norm(x, mean, variance)
        torch.nn.RReLU()(x.requires_grad_()).sum().backward()
        return [y._version > before for y, before in [(mean, uploaded), (x, uploaded)]]

    uploaded = 0
    expected = versions("cpu")
    uploaded = torch.ones(1).to("lazy")._version
    assert versions("lazy") == expected == [True, False]


def test_fused_adam_follows_eager_with_a_schedule_and_fused_sgd_names_the_remedy(since):
    def trained(device, make):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 3).to(device)
        optimiser = make(model.parameters(), 0.1, fused=True)
        for _ in range(5):
            optimiser.param_groups[0]["lr"] *= 0.9
            model(torch.randn(5, 4).to(device)).square().sum().backward()
            optimiser.step()
            optimiser.zero_grad()
            lazy.mark_step()
        return model.weight.cpu()

    assert_same(trained("lazy", torch.optim.AdamW), trained("cpu", torch.optim.AdamW))
    assert since("compilations") <= 2
    with pytest.raises(rushlight.UnsupportedError, match="leave out fused=True"):
        trained("lazy", torch.optim.SGD)


def test_an_out_form_that_dynamo_cannot_trace():
    x = torch.ones(4, 5).to("lazy")
    assert torch.ops.aten.normal.out(x, 7, 0.01, out=x.clone()).round().cpu().eq(7).all()
