"""Work is cut for as many threads as a call has, and the answer does not depend on how many."""

import pytest
import torch
from harness import assert_same
from torch import nn

import rushlight
from rushlight.ir import sizes
from rushlight.runtime import native
from rushlight.runtime.threads import services
from rushlight.targets.cpu import entry
from rushlight.targets.cpu.codegen.indices import THREADS


@pytest.fixture
def divisions(monkeypatch):
    """For a number of threads: the tasks and the threads of each kernel that has been compiled."""
    written, write = [], entry.write_kernel
    monkeypatch.setattr(entry, "write_kernel", lambda *x: written.append(write(*x)) or written[-1])
    return lambda threads: [
        [sizes.evaluate(n, {THREADS: threads}) for n in (x.tasks.count, x.tasks.threads)]
        for x in written
    ]


def transposed(x):
    return x.mT.sigmoid().contiguous()


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda: nn.Linear(384, 384), (512, 384)),
        (lambda: nn.Conv2d(128, 128, 3, padding=1), (1, 128, 28, 28)),
        (lambda: nn.Conv2d(512, 128, 1), (1, 512, 28, 28)),
        (lambda: transposed, (20_000, 32)),
    ],
    ids=["linear", "winograd", "pointwise convolution", "transpose"],
)
@torch.no_grad()
def test_a_large_kernel_has_tasks_for_a_large_machine(model, shape, divisions):
    rushlight.export(model(), (torch.randn(shape),)).compile()
    assert any(threads == 64 and tasks >= 32 for tasks, threads in divisions(64))


def test_a_small_kernel_wakes_only_the_threads_that_it_is_worth(divisions):
    rushlight.export(torch.neg, (torch.ones(100_000),)).compile()
    assert divisions(2)[-1][1] == 2 and 2 < divisions(64)[-1][1] < 16


@torch.no_grad()
def test_one_artifact_on_any_number_of_threads(monkeypatch):
    convolution = nn.Conv2d(32, 64, 3, padding=1)
    layer = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True).eval()

    def network(x):
        return transposed(layer(convolution(x).flatten(2).mT))

    inputs = [torch.randn(n, 32, 18, 18) for n in (2, 5)]
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    run = rushlight.export(network, (inputs[0],), dynamic_shapes=shapes).compile()
    for threads in (1, 3, 13, 64):
        monkeypatch.setattr(native.threads, "services", lambda _, n=threads: services(n))
        for x in inputs:
            assert_same(run(x), network(x))
