"""Long calls pause, so that signal handlers run and their exceptions arrive as themselves."""

import signal

import numpy as np
import pytest
import torch
from exporting import export_dynamic
from graphs import compile_for_cpu, graph_of, row_major, tensor
from harness import Compiled, assert_same
from systems import SPARE_SIGNAL

import rushlight
from rushlight import lazy, ops
from rushlight.frontend.torch.rules import RULES
from rushlight.frontend.torch.trace.recorder import Recorder
from rushlight.ir.sizes import Symbol
from rushlight.runtime import native

N = Symbol("n", 1, hint=300)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """The code pauses wherever it can."""
    monkeypatch.setattr(native, "_PATIENCE_NANOSECONDS", 1)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_kernel_pauses_halfway_and_goes_on(threads):
    x = tensor(N, N)
    program = compile_for_cpu(graph_of([x], [ops.matmul(ops.matmul(x, x), x)]))
    for n in (301, 700):
        x = np.random.default_rng(n).integers(-2, 3, (n, n)).astype(np.float32)
        result = np.full_like(x, np.nan)
        call = program.run_pausing([n], [x.ctypes.data, result.ctypes.data], threads)
        unwritten = [np.isnan(result).mean() for _ in call]
        assert np.array_equal(result, x @ x @ x)
    assert unwritten and (threads > 1 or any(0 < share < 1 for share in unwritten))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_kernel_that_writes_to_an_input_does_not_pause_halfway(threads):
    x = tensor(N)
    graph = graph_of([x], [ops.exp(x), ops.add(x, 1)])
    program = compile_for_cpu(graph, row_major(graph, mutated=[0]))
    x, result = np.zeros((2, 1 << 22), np.float32)
    for _ in program.run_pausing([x.size], [x.ctypes.data, result.ctypes.data], threads):
        assert x.min() == x.max()
    assert x.min() == x.max() == result.min() == 1


@pytest.fixture
def signalling(monkeypatch):
    """Has a signal with this handler arrive at the first pause. Gives a list of the later ones."""
    rest, number = native.NativeGraph._rest, SPARE_SIGNAL
    inherited = signal.getsignal(number)

    def arrange(handler):
        pauses = []

        def interrupted(*args):
            for _ in rest(*args):
                pauses.append(None)
                if len(pauses) == 1:
                    signal.raise_signal(number)
                yield

        signal.signal(number, handler)
        monkeypatch.setattr(native.NativeGraph, "_rest", interrupted)
        return pauses

    yield arrange
    signal.signal(number, inherited)


def raising(error):
    def handler(*_):
        raise error

    return handler


def long(x):
    for _ in range(3):
        x = (x @ x).tanh()
    return x


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, SystemExit])
def test_a_handlers_exception_stops_a_call(error, signalling, tmp_path):
    def with_extern(x):
        return torch.linalg.matrix_exp(long(x) / len(x))

    x = torch.randn(200, 200) / 15
    run = export_dynamic(long, (x,)).compile()
    run.save(tmp_path / "a")
    ways = run, rushlight.load(tmp_path / "a"), Compiled(with_extern, fallback="allow")
    for call, function in zip(ways, (long, long, with_extern), strict=True):
        pauses = signalling(raising(error))
        with pytest.raises(error):
            call(x)
        assert len(pauses) == 1
        assert_same(torch.as_tensor(call(x)), function(x))


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("writes", [False, True])
def test_an_interrupted_lazy_step_stops_and_later_runs_once(error, writes, signalling):
    lazy.configure(target="cpu", fallback="error")
    x = torch.randn(150 + writes, 150 + writes) / 15
    ours = x.to("lazy")
    results = [long(y.add_(0.01) if writes else y) for y in (ours, x)]
    pauses = signalling(raising(error))
    with pytest.raises(error):
        lazy.mark_step()
    assert len(pauses) == 1
    assert_same([(results[0] + ours).cpu(), ours.cpu()], [results[1] + x, x])


def test_a_handler_may_read_lazy_tensors(signalling):
    lazy.configure(target="cpu", fallback="error")
    x, saved = torch.randn(140, 140) / 15, []
    ours = x.to("lazy")
    results = [long(y.add_(0.01)) for y in (ours, x)]
    signalling(lambda *_: saved.append(ours.cpu()))
    assert_same([results[0].cpu(), ours.cpu(), *saved], [results[1], x, x])


def test_a_handlers_exception_passes_through_the_compiler(monkeypatch):
    def once(*_):
        signal.signal(SPARE_SIGNAL, signal.SIG_IGN)
        raise TimeoutError

    inherited = signal.signal(SPARE_SIGNAL, once)
    try:
        op = torch.ops.aten.tan.default
        monkeypatch.setitem(RULES, op, lambda *_: signal.raise_signal(SPARE_SIGNAL))
        with pytest.raises(TimeoutError):
            rushlight.export(torch.tan, (torch.ones(3),))
    finally:
        signal.signal(SPARE_SIGNAL, inherited)


def test_handlers_wait_until_pytorchs_modes_are_switched_off(signalling, monkeypatch):
    def handler(*_):
        raise TimeoutError(type(torch.ones(1)).__name__)

    fake_tensor = Recorder._fake_tensor
    signalling(handler)
    monkeypatch.setattr(
        Recorder, "_fake_tensor", lambda *x: signal.raise_signal(SPARE_SIGNAL) or fake_tensor(*x)
    )
    for trace in (torch.ones(3, 29).to("lazy").tan, lambda: export_dynamic(long, (torch.eye(3),))):
        with pytest.raises(TimeoutError, match=r"^Tensor$"):
            trace()
