"""What a server does to one executable."""

import gc
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from exporting import export_dynamic
from harness import assert_same
from systems import resident_bytes

import rushlight
from rushlight.support import files

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    run = rushlight.export(model, (torch.randn(2, 9, 32),), dynamic_shapes=[sizes]).compile()
    run.save(path := tmp_path_factory.mktemp("served") / "a.rush")
    return model.requires_grad_(False), run, rushlight.load(path)


def in_a_child(function):
    process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    process.start()
    process.join(120)
    return process.exitcode


def test_eight_threads_at_different_sizes(served):
    model, *runs = served
    inputs = [torch.randn(1 + k % 5, 2 + k * 7 % 90, 32) for k in range(200)]
    for run in runs:
        with ThreadPoolExecutor(8) as pool:
            results = [*map(torch.as_tensor, pool.map(run, inputs))]
        assert_same(results, [*map(model, inputs)])


@pytest.mark.posix
def test_a_forked_child(served):
    (model, *runs), x = served, torch.randn(4, 70, 32)
    expected = model(x).numpy()

    def agree():
        for run in runs:
            np.testing.assert_allclose(np.asarray(run(x)), expected, rtol=1.3e-6, atol=1e-5)

    agree()
    assert in_a_child(agree) == 0


@pytest.mark.posix
def test_a_kill_during_a_save_leaves_the_old_file(served, tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")

    def save():
        files.os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        served[2].save(path)

    assert in_a_child(save) == -signal.SIGKILL and path.read_bytes() == b"old"


def growth(work, rounds):
    """In the process's memory, over the rounds that follow a fifth as many."""

    def resident():
        gc.collect()
        return resident_bytes()

    for k in range(rounds // 5):
        work(k)
    before = resident()
    for k in range(rounds // 5, rounds // 5 + rounds):
        work(k)
    return resident() - before


@pytest.mark.slow
def test_calls_leak_nothing(served):
    inputs = [torch.randn(1 + k % 3, 2 + k % 7, 32) for k in range(21)]
    for run in served[1:]:
        assert growth(lambda k, run=run: run(inputs[k % 21]), 100_000) < 1 << 20


@pytest.mark.slow
def test_compilations_that_are_dropped_leak_nothing():
    def function(x):
        return (x @ x.T).softmax(1)

    program = export_dynamic(function, (torch.randn(3, 4),))

    def work(k):
        x = torch.randn(2 + k % 31, 2 + k // 31)
        assert_same(program.specialize(x).compile()(x), function(x))

    assert growth(work, 500) < 4 << 20
