"""A recorded training step as a function of its batch and its learning rate."""

import copy
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from consumers import consumer, validate_tosa
from harness import assert_same
from safetensors import safe_open
from torch import nn
from torch.utils.checkpoint import checkpoint

import rushlight
from rushlight.lazy import mark_step, metrics, pending

RATES = [0.01 * 0.8**k for k in range(10)]
OPTIMISERS = {
    "sgd": lambda weights, rate, _: torch.optim.SGD(weights, rate, weight_decay=0.1),
    "adamw": lambda weights, rate, lazy: torch.optim.AdamW(weights, rate, capturable=lazy),
    "rmsprop": lambda weights, rate, _: torch.optim.RMSprop(weights, rate, momentum=0.5),
}


def network():
    layers = nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 3)
    return nn.Sequential(*layers)


def batch():
    return torch.randn(8, 6), torch.randint(3, (8,))


def train(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


def exported(eager, name):
    model, rate = copy.deepcopy(eager).to("lazy"), torch.tensor(1.0, device="lazy")
    optimizer = OPTIMISERS[name](model.parameters(), rate, True)
    torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda _: 0.5
    )  # Its write to the rate is left out.
    x, y = (tensor.to("lazy") for tensor in batch())
    early, loss = metrics()["early_runs"], train(model, optimizer, x := x * 2, y)
    assert metrics()["early_runs"] == early
    return pending(loss, arguments={"x": x, "y": y, "lr": rate}, model=model, optimizer=optimizer)


def follow(eager, name, step):
    optimizer = OPTIMISERS[name](eager.parameters(), 1.0, False)
    for rate in RATES:
        optimizer.param_groups[0]["lr"], (x, y) = rate, batch()
        assert_same(step(x, y, torch.tensor(rate)), train(eager, optimizer, x, y).detach())


@pytest.mark.parametrize(
    ("name", "dialect"), [("adamw", "stablehlo"), ("sgd", "tosa"), ("rmsprop", "linalg")]
)
def test_one_text_trains_under_a_changing_rate(name, dialect, tmp_path):
    eager = network()
    exported(eager, name).save_mlir(tmp_path / "step.mlir", dialect)
    text = (tmp_path / "step.mlir").read_text("utf-8")
    assert "f64" not in text
    with safe_open(tmp_path / "step.safetensors", "np") as file:
        held = {x: file.get_tensor(x) for x in json.loads(file.metadata()["arguments"])}
    if dialect == "tosa":
        validate_tosa(text)
    run = consumer(text, dialect)

    def step(*args):
        loss, *state = run(*(x.numpy() for x in args), *held.values())
        held.update(zip([*held], state, strict=False))
        return torch.tensor(np.array(loss))

    follow(eager, name, step)
    assert_same({x: torch.tensor(held[x]) for x in eager.state_dict()}, {**eager.state_dict()})
    assert ("optimizer.state.3.bias.exp_avg" in held) == (name == "adamw")


def test_the_step_compiles_to_an_executable_that_trains():
    eager = network()
    run = exported(eager, "adamw").compile()
    assert [x.name for x in run.signature.arguments] == ["x", "y", "lr"]
    follow(eager, "adamw", lambda x, y, rate: run(x, lr=rate, y=y))


def test_a_tensor_that_the_step_updates_is_state_without_a_name():
    total, x = torch.ones(2).to("lazy"), torch.ones(2).to("lazy")
    scaled = total * x
    total.add_(x)
    run = pending(scaled, arguments={"x": x}).compile()
    assert [run(torch.full((2,), 2.0)).tolist() for _ in range(2)] == [[2, 2], [6, 6]]


def test_a_step_that_would_be_right_only_once_is_refused():
    model, (x, y) = network().to("lazy"), (tensor.to("lazy") for tensor in batch())
    for optimizer, message in [
        (torch.optim.Adam(model.parameters()), "capturable=True"),
        (torch.optim.SGD(model.parameters(), momentum=0.9), "makes optimizer.state.*momentum"),
    ]:
        with pytest.raises(rushlight.InputError, match=message):
            pending(train(model, optimizer, x, y), model=model, optimizer=optimizer)
        mark_step()
    assert "momentum_buffer" in pending(
        train(model, optimizer, x, y), model=model, optimizer=optimizer
    ).to_mlir("stablehlo")


def test_a_bad_argument_is_named():
    x = torch.ones(2, 3).to("lazy")
    (values, places), late = x.max(1), x * 2
    result = values + places + late.sum()
    late.fill_(0)
    for arguments, message in [
        ({"lr": 0.1}, "'lr' must be a tensor on the lazy device"),
        ({"x": x[0]}, "'x' is a view"),
        ({"x": x, "y": x}, "'x' and 'y' are one tensor"),
        ({"late": late}, r"'late' is written to at .*test_exporting.py:\d+"),
        ({"values": values}, "'values' also makes another tensor"),
        ([x], "must map names"),
    ]:
        with pytest.raises(rushlight.InputError, match=message):
            pending(result, arguments=arguments)
    with pytest.raises(rushlight.InputError, match="no tensor of the model"):
        pending(result, model=network())


def test_a_step_that_has_partly_run_is_refused():
    mark_step()
    x, unused = torch.ones(3).to("lazy"), torch.ones(3).to("lazy")
    doubled = x * 2
    with pytest.raises(rushlight.InputError, match="do not read the argument 'unused'"):
        pending(doubled, arguments={"x": x, "unused": unused})
    doubled.sum().item()
    with pytest.raises(rushlight.InputError, match=r"run, for item at .*test_exporting.py:\d+"):
        pending(doubled + x, arguments={"x": x})
    with pytest.raises(rushlight.InputError, match="no op of the step"):
        pending(doubled, arguments={"x": x})


def test_a_sum_that_starts_from_zeros_does_so_at_each_call():
    x, total = torch.ones(3).to("lazy"), torch.zeros((), device="lazy")
    total += x.sum()
    run = pending(total, arguments={"x": x}).compile()
    assert [run(torch.ones(3)).item() for _ in range(2)] == [3, 3]


def test_checkpointing_draws_the_same_mask_again():
    x = torch.ones(200).to("lazy").requires_grad_()
    first, second = (checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False) for _ in "ab")
    first.sum().backward()
    first, second, gradient = pending(first, second, x.grad, arguments={"x": x}).compile()(x.cpu())
    assert torch.equal(first * 2, gradient) and not torch.equal(first, second)


def test_each_optimiser_must_be_named():
    model, (x, y) = network().to("lazy"), (tensor.to("lazy") for tensor in batch())
    both = [torch.optim.Adam(model[k].parameters(), capturable=True) for k in (0, 3)]
    loss = train(model, both[0], x, y)
    both[1].step()
    with pytest.raises(rushlight.InputError, match="state that has no name"):
        pending(loss, model=model, optimizer=both[0])
    assert "optimizer.1.state.3.bias.step" in pending(loss, model=model, optimizer=both).to_mlir(
        "torch"
    )
