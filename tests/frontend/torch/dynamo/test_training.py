"""Whole training runs follow eager's, lazily and through `torch.compile`, and in two processes."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same
from torch import nn

from rushlight import lazy


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()

        def unit(channels, features, window, stride):
            convolution = nn.Conv2d(channels, features, window, stride, window // 2, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(features))

        self.stem = nn.Sequential(unit(3, 8, 3, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(unit(8, 16, 3, 2), nn.ReLU(), unit(16, 16, 3, 1))
        self.shortcut, self.head = unit(8, 16, 1, 2), nn.Linear(16, 5)

    def forward(self, x, labels):
        x = self.stem(x)
        x = F.adaptive_avg_pool2d((self.block(x) + self.shortcut(x)).relu_(), 1)
        return F.cross_entropy(self.head(x.flatten(1)), labels)

    @staticmethod
    def batch():
        return torch.randn(6, 3, 16, 16), torch.randint(5, (6,))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(30, 16), nn.Embedding(64, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
        self.head = nn.Linear(16, 30, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        length = ids.shape[1] - 1
        x = self.embed(ids[:, :-1]) + self.positions(torch.arange(length, device=ids.device))
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=ids.device)
        logits = self.head(self.layer(x, mask, is_causal=True))
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    @staticmethod
    def batch(length=12):
        return (torch.randint(30, (4, length)),)


OPTIMISERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.02, momentum=0.9, weight_decay=1e-3),
    "adamw": lambda weights: torch.optim.AdamW(weights, 3e-3),
}


def train(model, forward, optimiser, batches, device="cpu"):
    """The losses, and how many lazy compilations there had been after each step."""
    optimiser = OPTIMISERS[optimiser](model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [7, 13], 0.5)
    losses, start, compilations = [], lazy.metrics()["compilations"], []
    for batch in batches:
        loss = forward(*(x.to(device) for x in batch))
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimiser.step()
        schedule.step()
        lazy.mark_step()
        losses.append(loss.item())
        compilations.append(lazy.metrics()["compilations"] - start)
    return losses, compilations


def compiled(model, **settings):
    options = {"fallback": "error"}
    return torch.compile(model, backend="rushlight", fullgraph=True, options=options, **settings)


@pytest.mark.parametrize(
    ("kind", "optimiser"),
    [
        (Transformer, "adamw"),
        pytest.param(ResNet, "sgd", marks=pytest.mark.slow),
        pytest.param(ResNet, "adamw", marks=pytest.mark.slow),
        pytest.param(Transformer, "sgd", marks=pytest.mark.slow),
    ],
)
def test_twenty_steps_follow_eager(kind, optimiser):
    lazy.configure(target="cpu", fallback="error")
    torch.compiler.reset()
    first, batches = kind(), [kind.batch() for _ in range(20)]
    eager, on_device, traced = (copy.deepcopy(first) for _ in range(3))
    expected, _ = train(eager, eager, optimiser, batches)
    losses, compilations = train(on_device.to("lazy"), on_device, optimiser, batches, "lazy")
    assert losses == pytest.approx(expected, abs=1e-3) and compilations[2] == compilations[-1]
    losses, _ = train(traced, compiled(traced), optimiser, batches)
    assert losses == pytest.approx(expected, abs=1e-3)
    for model in (on_device.cpu(), traced):
        assert_same(list(model.buffers()), list(eager.buffers()), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_thirty_lengths_take_few_compilations():
    lazy.configure(target="cpu", fallback="error")
    eager, batches = Transformer(), [Transformer.batch(n + 4) for n in torch.randperm(30).tolist()]
    model = copy.deepcopy(eager).to("lazy")
    losses, compilations = train(model, model, "sgd", batches, "lazy")
    assert losses == pytest.approx(train(eager, eager, "sgd", batches)[0], abs=1e-3)
    assert compilations[-1] <= 5


def test_dropout_masks_the_gradient_as_it_does_the_result():
    for run, device in ((F.dropout, "lazy"), (compiled(lambda x: F.dropout(x)), "cpu")):
        x = torch.ones(4000, device=device, requires_grad=True)
        y = run(x)
        y.sum().backward()
        assert torch.equal(x.grad, y) and abs(y.mean().item() - 1) < 0.1


def test_bfloat16_autocast():
    eager, batch = Transformer(), Transformer.batch()
    exact, ours = copy.deepcopy(eager).double(), copy.deepcopy(eager)
    for model in (eager, compiled(ours), exact):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(*batch)
        loss.backward()
    for a, b, c in zip(ours.parameters(), eager.parameters(), exact.parameters(), strict=True):
        assert a.grad.dtype is torch.float32
        assert 0 < (a.grad - c.grad).abs().max() <= 8 * (b.grad - c.grad).abs().max()


def in_each_process(rank, store):
    import torch.distributed as dist
    from torch.distributed import _functional_collectives as collectives

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    layers = nn.Linear(8, 600), nn.GELU(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 2)
    first, world = nn.Sequential(*layers), dist.group.WORLD
    torch.manual_seed(rank)
    batches, models = [(torch.randn(5, 8),) for _ in range(4)], []
    for compiles in (False, True):
        models.append(nn.parallel.DistributedDataParallel(copy.deepcopy(first), bucket_cap_mb=1))
        options = {"backend": "rushlight", "options": {"fallback": "error"}}
        run = torch.compile(models[-1], **options) if compiles else models[-1]
        train(models[-1], lambda x, run=run: run(x).square().mean(), "sgd", batches)
    assert_same(*(list(model.parameters()) for model in models))

    def exchange(x):
        total = collectives.all_reduce(x * 2, "sum", world)
        largest = collectives.all_reduce(x.sin(), "max", world)
        gathered = collectives.all_gather_tensor(largest + rank, 0, world)
        dist.all_reduce(x)
        return gathered + 1, collectives.reduce_scatter_tensor(total, "sum", 0, world) + 1, x + 1

    for rows in (4, 6):
        x = torch.randn(rows, 3)
        assert_same(compiled(exchange, dynamic=True)(x.clone()), exchange(x))
    dist.destroy_process_group()


@pytest.mark.linux
@pytest.mark.slow
def test_two_processes_train_as_in_eager_and_call_collectives_in_order(tmp_path):
    paths = os.pathsep.join(sys.path)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    command = [sys.executable, __file__, str(tmp_path / "store")]
    processes = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    in_each_process(int(sys.argv[2]), sys.argv[1])
