"""What a GPU does otherwise than the host, on a device that simulates one."""

import copy
import pickle
import weakref

import pytest
import torch
from gpus import compiled_for_cuda, fake_cuda
from harness import Compiled, assert_same, check
from onnx_models import model_of
from targets.triton.test_attention import routines_of
from targets.triton.test_vendor import in_mode
from torch import nn

import rushlight
from rushlight import lazy

pytestmark = pytest.mark.usefixtures("gpu")


def lookup(x, first, second):
    return x[first] + x[:2][second]


def test_a_bad_index_is_raised_by_the_next_call_and_only_once(gpu):
    compiled, x, good = Compiled(lookup, "triton"), torch.arange(4.0), torch.tensor([1, 0])
    compiled(x, torch.tensor([1, 4]), torch.tensor([0, 2]))
    assert gpu.waits == 0
    gpu.catch_up()
    with pytest.raises(IndexError, match="test_device"):
        compiled(x, good, good.clone())
    gpu.catch_up()
    assert compiled(x, good, good.clone()).tolist() == [2, 0]


def test_lanes_beyond_the_end_raise_no_alarm(gpu):
    compiled = Compiled(lambda x, index: x[index - 9], "triton")
    for n in 5, 300:
        assert compiled(torch.arange(3.0), torch.full((n,), 10)).tolist() == [1] * n
    gpu.raise_errors(wait=True)


def test_a_wait_for_a_size_raises_what_went_wrong_before_it(gpu):
    compiled = Compiled(lambda x, index: x[index].nonzero(), "triton")
    with pytest.raises(IndexError):
        compiled(torch.ones(3), torch.tensor([0, 7]))


def test_control_flow_and_sizes_that_depend_on_data(gpu, nothing_is_tiny):
    def function(x):
        def body(k, y):
            return k + 1, (y @ x.t() @ x).tanh()

        start = torch.zeros((), dtype=torch.int64), x.clone()
        y = torch.while_loop(lambda k, y: k < 2, body, start)[1]
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))[x > 0]

    check(function, (torch.rand(3, 4) - 0.2,), (torch.rand(5, 2) - 0.8,), target="triton")


@torch.library.custom_op("gpu_tests::shifted", mutates_args=())
def shifted(x: torch.Tensor, amount: int) -> torch.Tensor:
    return x.roll(amount, 0)


shifted.register_fake(lambda x, amount: torch.empty_like(x))


def test_an_op_with_no_rule_costs_that_op_alone(gpu, graphs):
    def function(x):
        spectrum = torch.fft.fft(shifted(x.t() * 2, x.shape[0] - 1))
        return torch.fft.ifft(spectrum.conj()).real + 1

    check(function, (torch.randn(3, 4),), (torch.randn(6, 5),), target="triton", fallback="allow")
    assert len(graphs) == 1 and graphs[0].module.launches and gpu.waits == 0


def test_tensors_on_the_cpu_in_a_graph_on_a_gpu(gpu):
    def function(x, scale, index, counter):
        counter += 1
        picked = x[torch.arange(2)] * scale + x[index].sum()
        return picked, index[1:], (index + counter).flip(0)

    def arguments(n, device):
        return (
            torch.randn(n, 3, device=device),
            torch.tensor(2.0),
            torch.arange(n - 1),
            torch.ones(1, dtype=torch.int64),
        )

    with fake_cuda():
        run = compiled_for_cuda(function, *arguments(5, "cuda"), dynamic=False)
    ours = arguments(5, "cpu")
    theirs = x, scale, index, counter = copy.deepcopy(ours)
    x, scale, index, counter = ours
    results = run(counter, x, scale, index)
    assert_same((tuple(results), ours), (function(*theirs), theirs))
    assert results[1].data_ptr() == index[1:].data_ptr() and gpu.waits == 1


def test_random_ops_draw_their_seed_on_the_device(graphs):
    compiled = Compiled(lambda x: x + torch.rand_like(x), "triton")
    first, second = compiled(torch.zeros(9)), compiled(torch.zeros(9))
    torch.manual_seed(0)
    assert torch.equal(compiled(torch.zeros(9)), first) and not torch.equal(first, second)
    (launch,) = graphs[0].module.launches[:1]
    assert "seed" in [x.name for x in launch.buffers] and len(graphs) == 1


def layers(x, weight, index, total):
    total += 1
    return torch.softmax((x @ weight)[index], 1) + torch.rand(1) * 0


def layer_arguments():
    return torch.randn(4, 3), torch.randn(3, 5), torch.tensor([3, 1]), torch.zeros(2)


def test_reduce_overhead_replays_and_overwrites_no_result(gpu, nothing_is_tiny):
    compiled, (_, weight, index, total) = in_mode(layers, "reduce-overhead"), layer_arguments()
    inputs = torch.randn(12, 4, 3)
    results = [compiled(x, weight, index, total) for x in inputs]
    assert_same(results, [layers(x, weight, index, torch.zeros(2)) for x in inputs])
    assert total.tolist() == [12, 12] and (gpu.recordings, gpu.waits) == (1, 0) and gpu.replays >= 6


def test_a_replay_follows_changed_weights_new_seeds_and_bad_indices(gpu):
    def function(x, weight, index):
        return (x * weight).sum(0)[index], torch.rand(3)

    compiled, args = (
        in_mode(function, "reduce-overhead"),
        [torch.randn(2, 4), torch.randn(4), torch.tensor([1])],
    )
    draws = []
    for turn in range(24):
        args[1] = args[1].add_(1).clone() if turn == 12 else args[1].add_(1)
        got, drawn = compiled(*args)
        assert_same(got, function(*args)[0])
        draws.append(drawn[0].item())
    assert len({*draws}) == 24 and gpu.replays >= 8
    args[2] += 9
    compiled(*args)
    with pytest.raises(IndexError):
        gpu.raise_errors(wait=True)


def test_calls_within_the_users_own_recording_launch_as_usual(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "queue", lambda: None)
    compiled, args = in_mode(layers, "reduce-overhead"), layer_arguments()
    for _ in range(8):
        assert_same(compiled(*args), layers(*args))
    assert gpu.recordings == gpu.waits == 0


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_a_backward_pass_frees_each_saved_tensor_before_it_makes_the_last_gradient(
    name, monkeypatch
):
    from rushlight.frontend.torch.adapter import TorchAdapter
    from rushlight.loops import memory

    def function(x, *weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x.sum()

    alive, saved, allocator = [], [], TorchAdapter.allocator

    def watched(self, geometry):
        make = allocator(self, geometry)
        return lambda: alive.append(sum(x() is not None for x in saved)) or make()

    monkeypatch.setattr(memory, "_LEAST_FREED_BYTES", 1)
    monkeypatch.setattr(TorchAdapter, "allocator", watched)
    args = torch.randn(16, 4), *(torch.randn(4, 4, requires_grad=True) for _ in range(6))
    compiled = Compiled(function, name, dynamic=False)
    for _ in range(3):  # Later calls take a shorter way through AOTAutograd.
        loss = compiled(*args)
        given = {x.data_ptr() for x in args}
        saved[:] = [
            weakref.ref(x.untyped_storage())
            for x in loss.grad_fn.saved_tensors
            if x.data_ptr() not in given
        ]
        alive.clear()
        assert_same(
            torch.autograd.grad(loss, args[1:]), torch.autograd.grad(function(*args), args[1:])
        )
        assert len(saved) >= 6 and alive[0] >= 5 and alive[-1] <= 2


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(9, 8), nn.Linear(8, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids, out):
        self.calls += 1
        out.add_(1)
        return self.linear(self.table(ids)).float().softmax(-1) * self.calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_executable_keeps_its_weights_and_state_on_the_device(
    dtype, gpu, graphs, nothing_is_tiny, tmp_path
):
    model, ids = Counting().eval(), torch.randint(9, (6,))
    model.table.to(dtype), model.linear.to(dtype)
    program = rushlight.export(
        model, (ids, torch.zeros(2)), dynamic_shapes=[{0: torch.export.Dim("n")}, {}]
    )
    run, eager = program.compile(device="cuda"), copy.deepcopy(model)
    uploads = gpu.uploads
    for args in (ids, torch.zeros(2)), (ids[::2], torch.ones(4)[::2]):
        theirs = copy.deepcopy(args)
        assert_same((run(*args), args), (eager(*theirs).detach(), theirs))
    assert (gpu.uploads, gpu.waits) == (uploads, 0)
    (product,) = (x for x in graphs[-1].loops.steps if "matmul" in str(getattr(x, "op", "")))
    assert len(product.arguments) == 3
    run.save(tmp_path / "model.rush")
    first = model(ids, torch.zeros(2)).detach()
    assert_same(
        torch.from_numpy(rushlight.load(tmp_path / "model.rush")(ids, torch.zeros(2))), first
    )
    assert_same(run.fresh()(ids, torch.zeros(2)), first)
    assert_same(copy.deepcopy(run)(ids, torch.zeros(2)), first * 3)
    with pytest.raises(rushlight.InputError, match=r"ids must be a dense .* on meta"):
        run(ids.to("meta"), torch.zeros(2))


def test_an_onnx_model_takes_the_devices_tensors(gpu):
    weight = torch.randn(4, 3)
    model = model_of("(float[n, 4] x) => (y) { p = MatMul(x, w) y = Softmax(p) }", w=weight.numpy())
    run = rushlight.export(model).compile(device="cuda")
    for x in (torch.randn(2, 4), torch.randn(5, 4)):
        assert_same(run(x=x)["y"], (x @ weight).softmax(1))
    assert run._module.device is gpu


def test_an_executable_runs_where_its_examples_lay(gpu):
    def function(x):
        return x.sin() + torch.arange(3, device=x.device)

    with fake_cuda():
        program = rushlight.export(function, (torch.empty(3, device="cuda"),))
    x = torch.randn(3)
    assert_same((run := program.compile())(x), function(x))
    assert run._module.device is gpu and gpu.name == "cuda:0"
    assert_same(pickle.loads(pickle.dumps(program.compile("cpu")))(x), function(x))


@pytest.mark.parametrize("device", ["gpu", "cuda:x", 0, "meta"])
def test_an_unknown_device_is_refused(device):
    with pytest.raises(rushlight.InputError, match="the device must be"):
        rushlight.export(torch.sin, (torch.ones(2),)).compile(device=device)
    with pytest.raises(rushlight.InputError, match="the device must be"):
        lazy.configure(device=device)


@pytest.fixture
def lazy_gpu(gpu):
    lazy.configure(device="cuda", fallback="error")
    yield gpu
    lazy.mark_step()
    lazy.configure(device="cpu", fallback="warn")


def test_a_lazy_training_loop_stays_on_the_device(lazy_gpu, graphs, nothing_is_tiny):
    def train(model, device):
        optimiser, losses = torch.optim.Adam(model.parameters(), 0.01), []
        for x, y in batches:
            optimiser.zero_grad()
            losses.append(nn.functional.cross_entropy(model(x.to(device)), y.to(device)))
            losses[-1].backward()
            optimiser.step()
            lazy.mark_step()
        return losses

    batches = [(torch.randn(6, 2, 4, 4), torch.randint(3, (6,))) for _ in range(4)]
    eager = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))
    ours = copy.deepcopy(eager).to("lazy")
    losses = train(ours, "lazy")
    assert lazy_gpu.waits == 0 and {*routines_of(graphs)} == {
        "matmul",
        "convolution",
        "convolution_backward",
    }
    assert_same([x.cpu() for x in losses], train(eager, "cpu"))
    assert_same([x.cpu() for x in ours.parameters()], [*eager.parameters()])


def test_a_lazy_steps_bad_index_is_raised_by_the_next_read(lazy_gpu):
    x = torch.arange(3.0).to("lazy")
    picked = x[torch.tensor([5])]
    x += 1
    lazy.mark_step()
    with pytest.raises(IndexError):
        picked.item()
    assert x.tolist() == [1, 2, 3]
