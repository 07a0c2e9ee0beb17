"""Targets that own their memory: what moves, what is overwritten, and that f64 never arrives."""

import copy
import gc
import pickle
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exporting import check_text, export_dynamic
from harness import assert_same, check
from torch import nn
from vendors import install, interpreted

import rushlight
import rushlight.lazy
from rushlight.extend import PRIMITIVES, DeviceTarget, DType
from rushlight.frontend.torch.lazy.single_op import SingleOpRunner
from rushlight.targets import plugins

moved, roles, alive = Counter(), [], weakref.WeakSet()


class Block:
    def __init__(self, array):
        self.hidden = np.array(array)
        alive.add(self)


class Card(DeviceTarget):
    """Has no f64, and overwrites every input that it may."""

    primitives = PRIMITIVES

    def takes(self, node):
        return all(x.dtype is not DType.f64 for x in node.operands + node.results)

    def upload(self, array):
        assert array.flags.c_contiguous and array.dtype != np.float64
        moved["in"] += array.nbytes
        return Block(array)

    def download(self, block):
        moved["out"] += block.hidden.nbytes
        return block.hidden

    def compile(self, graph, weights, aliases):
        roles.append(([graph.inputs[k].shape for k in sorted(weights)], aliases))
        assert all(graph.inputs[k].type == graph.outputs[j].type for k, j in aliases.items())

        def run(*blocks):
            results = [*map(Block, interpreted(graph, *(x.hidden for x in blocks)))]
            for k, j in aliases.items():
                blocks[k].hidden[...], results[j] = results[j].hidden, blocks[k]
            return results

        return run


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    install(monkeypatch, __name__, "Card")
    moved.clear(), roles.clear()
    yield
    rushlight.lazy.mark_step()
    rushlight.lazy.configure(target="cpu", fallback="warn")


def traffic(function, *args):
    moved.clear()
    return function(*args), moved["in"], moved["out"]


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(50, 64), nn.Linear(64, 3)
        self.register_buffer("total", torch.zeros(64))

    def forward(self, ids):
        self.total.add_(self.table(ids).sum(0))
        return self.layer(self.total)


def test_an_executable_keeps_its_weights_and_its_state_on_the_device():
    model, shapes = Remembering().eval().requires_grad_(False), [{0: torch.export.Dim("n")}]
    run = rushlight.export(model, (torch.arange(2),), dynamic_shapes=shapes).compile("card")
    for k, ids in enumerate([torch.arange(3), torch.arange(7), torch.arange(4)]):
        result, sent, received = traffic(run, ids)
        assert_same(result, model(ids))
        assert (sent, received) == (ids.nbytes, result.nbytes + 1) or k == 0  # And one check.
        with pytest.raises(IndexError):  # The state is left as it was.
            run(ids + 49)
    weights, aliases = roles[-1]
    assert sorted(map(np.prod, weights)) == [3, 192, 3200] and len(aliases) == 1
    twins = pickle.loads(pickle.dumps(run)), copy.deepcopy(run), run
    assert_same([twin(ids) for twin in twins], [model(ids)] * 3)
    model.total.zero_()
    assert_same(run.fresh()(ids), model(ids))


def test_frozen_weights_are_sent_again_only_when_they_change():
    model, x = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32)), torch.randn(3, 8)
    options = {"target": "card", "freeze": True, "fallback": "error"}
    compiled = torch.compile(model, backend="rushlight", fullgraph=True, options=options)
    with torch.no_grad():
        for _ in range(2):
            assert traffic(compiled, x)[1] > x.nbytes
            result, sent, _ = traffic(compiled, x)
            assert_same(result, model(x))
            assert sent == x.nbytes
            model[1].bias.add_(1)


def test_loops_fallbacks_and_unbacked_sizes_work_on_buffers():
    def function(x, y):
        _, grown = torch.while_loop(lambda k, _: k < 3, lambda k, z: (k + 1, z * x), (y[0], x))
        y.add_(1)
        return grown[grown > 0], x.t()

    calls = [(torch.randn(n, 3), torch.arange(n)) for n in (4, 6)]
    check(function, *calls, target="card")
    run = rushlight.export(lambda x: torch.linalg.svdvals(x + 1) * 2, calls[0][:1])
    assert_same(
        run.compile("card", "allow")(calls[0][0]), torch.linalg.svdvals(calls[0][0] + 1) * 2
    )


def _train(model, device, batches, loss_of):
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(batches))

    def work(batch):
        loss = loss_of(model, *(x.to(device) for x in batch))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        rushlight.lazy.mark_step()
        return loss.detach().cpu()

    return zip(*(traffic(work, batch) for batch in batches), strict=True)


def _classify(model, ids, labels):
    return F.cross_entropy(model(ids), labels)


def test_lazy_training_moves_only_the_batch_the_scalars_and_the_loss():
    rushlight.lazy.configure(target="card", fallback="error")
    eager = nn.Sequential(nn.Embedding(90, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 5))
    model = copy.deepcopy(eager).to("lazy")
    batches = [(torch.randint(90, (n,)), torch.randint(5, (n,))) for n in (8, 8, 8, 6, 9, 7)]
    losses, sent, received = _train(model, "lazy", batches, _classify)
    assert_same(losses, next(_train(eager, "cpu", batches, _classify)))
    assert max(sent[1:]) < 16 * 9 + 4 * 7 * 5 + 64 and max(received) < 4 + 4
    assert max(len(weights) for weights, _ in roles) == 5 and len(roles[-1][1]) == 3 * 5

    values, _, received = traffic(lambda: [x.cpu() for x in model.parameters()])
    assert_same(values, [*eager.parameters()])
    assert received == sum(x.nbytes for x in values)
    assert traffic(lambda: model(batches[0][0].to("lazy")).cpu())[1] == batches[0][0].nbytes


def test_a_lazy_step_that_fails_has_overwritten_nothing():
    rushlight.lazy.configure(target="card", fallback="error")
    table = torch.arange(4.0).to("lazy").add_(1)
    rushlight.lazy.mark_step()
    table.mul_(table[torch.tensor([9]).to("lazy")])
    with pytest.raises(IndexError):
        rushlight.lazy.mark_step()
    assert (table * 2).tolist() == [2, 4, 6, 8]


def test_lazy_tensors_are_right_wherever_they_were_last_written():
    def program(x, change):
        x = x.t().add(1)
        kept, pairs = x.clone(), torch.complex(x, x)
        change("card")
        x.copy_(torch.arange(6.0).view(3, 2))
        picked = x.nonzero(), x[1].tolist()
        x[1:].mul_(2)
        change("card")
        x.t()[0].copy_(torch.ones(3))
        change("cpu")
        x.add_(kept)
        change("card")
        return x * 1, kept, pairs * pairs, picked

    def change(target):
        rushlight.lazy.mark_step()
        rushlight.lazy.configure(target=target)

    change("card")
    x = torch.randn(2, 3)
    *tensors, (places, row) = program(x.to("lazy"), change)
    assert_same([*(y.cpu() for y in tensors), (places.cpu(), row)], [*program(x, lambda _: None)])


def test_single_ops_run_on_buffers_as_verify_needs():
    runner, x, aten = SingleOpRunner(), torch.randn(3), torch.ops.aten
    doubled = runner.run(aten.add.Tensor, (x, x), {}, "card")
    assert_same(doubled, x * 2)
    assert_same(runner.run(aten.add_.Tensor, (doubled, x), {}, "card"), x * 3)


def test_a_buffer_is_dropped_with_its_tensor():
    rushlight.lazy.configure(target="card")
    gc.collect()
    before, x = len(alive), torch.ones(3).to("lazy") * 2
    rushlight.lazy.mark_step()
    assert len(alive) == before + 1
    del x
    assert len(alive) == before


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).to("lazy:1"),
        lambda: torch.ones(2, device="lazy:1"),
        lambda: torch.ones(2).to("lazy").to("lazy:1"),
        lambda: nn.Linear(2, 2).to("lazy:1"),
    ],
)
def test_there_is_no_second_lazy_device(make):
    with pytest.raises(rushlight.InputError, match="no lazy:1"):
        make()


def _with_hidden_doubles(x):
    image = x[None, None]
    return (
        x.var(1) + torch.arange(0.5, 3.5)[:, None] / x.shape[1] ** 0.5,
        F.interpolate(image, scale_factor=2.0),
        F.interpolate(image, (9, 11), mode="bilinear"),
        x.abs().log10().add(x, alpha=0.1),
        F.scaled_dot_product_attention(image, image, image),
    )


def test_the_rules_bring_no_f64_to_a_target_or_to_mlir(dialect):
    calls = [(torch.randn(n, n + 1),) for n in (4, 7)]
    if dialect == "linalg":
        check(_with_hidden_doubles, *calls, target="card")
    assert "f64" not in rushlight.export(_with_hidden_doubles, calls[0]).to_mlir(dialect)


def test_without_f64_discrete_results_are_still_eagers():
    def function(x, y, z):
        return (
            (x < x.shape[0] * 0.3).sum(),
            F.interpolate(y[None, None, :2], 41, mode="nearest-exact"),
            F.interpolate(y[None, None], 5000, mode="linear"),
            z.log10().floor(),
        )

    args = torch.arange(50.0), torch.randn(3001), torch.tensor([9999999.0, 999.0, 3e38])
    program = export_dynamic(function, args)
    assert_same(program.compile("card")(*args), function(*args))
    check_text(program.to_mlir("stablehlo"), "stablehlo", function, args)
    assert "f64" not in rushlight.export(lambda x: x[x > 0].var(), args[:1]).to_mlir("linalg")


def test_a_float_that_is_returned_is_worked_out_on_the_host():
    options = {"target": "card", "fallback": "error"}
    compiled = torch.compile(lambda x, a: (x * a, a * 2), backend="rushlight", options=options)
    for a in (0.1, 0.2, 0.3):
        assert_same(compiled(torch.ones(2), a), (torch.ones(2) * a, a * 2))


def test_a_programs_own_f64_stays():
    x = torch.tensor([2.0**24, 1, 1])
    program = rushlight.export(lambda x: x.double().sum().float(), (x,))
    assert "f64" in program.to_mlir("linalg")
    with pytest.raises(rushlight.UnsupportedError, match="f64"):
        program.compile("card")


def test_without_f64_logarithms_are_exact_and_deviations_do_not_overflow():
    def function(twos, tens, x):
        return twos.log2(), tens.log10(), x.std(1), *torch.var_mean(x[2:], 1, keepdim=True)

    twos = torch.cat([2.0 ** torch.arange(-126, 128), torch.tensor([0, -1, torch.inf])])
    args = twos, (10.0 ** torch.arange(-37, 39).double()).float(), torch.randn(4, 500)
    args[2].mul_(torch.tensor([[1e30], [1e-30], [1e18], [1]]))
    results, wanted = rushlight.export(function, args).compile("card")(*args), function(*args)
    assert_same(results[:2], wanted[:2], rtol=0, atol=0)
    assert_same(results[2:], wanted[2:], rtol=1e-5, atol=0)


@pytest.mark.slow
def test_a_lazy_bert_trains_in_the_memory_of_the_example(monkeypatch):
    from transformers import BertConfig, BertForSequenceClassification

    def counted(method, key):
        def transfer(self, x):
            result = method(self, x)
            moved[key] += (x if key == "in" else result).nbytes
            return result

        return transfer

    def loss_of(model, ids, labels):
        return model(ids, labels=labels).loss

    example = type(plugins._loaded("iree"))
    monkeypatch.setattr(example, "upload", counted(example.upload, "in"))
    monkeypatch.setattr(example, "download", counted(example.download, "out"))
    rushlight.lazy.configure(target="iree", fallback="error")
    sizes = {"hidden_size": 128, "intermediate_size": 512, "vocab_size": 4000}
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = BertConfig(num_hidden_layers=2, num_attention_heads=4, **sizes, **rates)
    eager = BertForSequenceClassification(config)
    model = copy.deepcopy(eager).to("lazy")
    batches = [(torch.randint(4000, (4, 32)), torch.randint(2, (4,))) for _ in range(20)]
    losses, sent, received = _train(model, "lazy", batches, loss_of)
    assert_same(losses, next(_train(eager, "cpu", batches, loss_of)))
    print(sum(x.nbytes for x in eager.parameters()), sent, received)
    assert max(sent[1:]) < sum(x.nbytes for x in batches[0]) + 100 and max(received) < 4 + 10
