"""Collectives and shardings in StableHLO, on several of XLA's host devices."""

import json
import re

import numpy as np
import pytest
import safetensors
import torch
import torch.distributed as dist
import transformers
import xla_devices
from harness import assert_same
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.export import Dim
from torch.testing._internal.distributed.fake_pg import FakeStore
from xla_devices import DEVICES

import rushlight


@pytest.fixture(scope="module")
def devices():
    with xla_devices.host_devices() as process:
        yield lambda function, *args: process.submit(function, *args).result()


@pytest.fixture
def world():
    """Not rank 0, whose place in every group is the first."""
    dist.init_process_group("fake", rank=1, world_size=DEVICES, store=FakeStore())
    yield dist.group.WORLD
    dist.destroy_process_group()


def on_replicas(devices, text, xs):
    ranks = devices(xla_devices.on_replicas, text, [[x.numpy()] for x in xs])
    return [[*map(torch.tensor, results)] for results in ranks]


def test_collectives_have_their_replica_groups(devices, world):
    mesh = init_device_mesh("cpu", (2, 2))

    def function(x):
        dist.all_reduce(total := x * 2)
        dist.all_gather(pieces := [torch.empty_like(x) for _ in range(DEVICES)], x)
        return [
            total,
            pieces[2],
            torch.ops._c10d_functional.all_reduce_(x + 1, "product", world.group_name),
            collectives.all_reduce(x, "avg", (mesh, 0)),
            *collectives.all_reduce_coalesced([x, x.long()], "max", (mesh, 1)),
            collectives.all_reduce(x.int(), "bxor", (mesh, 1)),
            collectives.reduce_scatter_tensor(x.int(), "bor", 0, (mesh, 0)),
            collectives.all_gather_tensor(x, 1, (mesh, 0)),
            collectives.reduce_scatter_tensor(x, "sum", 0, (mesh, 1)),
            collectives.all_to_all_single(x, None, None, world),
            collectives.permute_tensor(x.flatten(), [1, 2, 3, 0], world),
            collectives.broadcast(x * 0, 1, (mesh, 0)).signbit(),
            collectives.broadcast(x > 0, 2, world),
            collectives.broadcast(x, 3, world),
        ]

    def expected(xs, rank):
        row, column = xs[rank // 2 * 2 :][:2], xs[rank % 2 :: 2]
        return [
            xs.sum(0) * 2,
            xs[2],
            (xs + 1).prod(0),
            column.mean(0),
            row.amax(0),
            row.long().amax(0),
            row[0].int() ^ row[1].int(),
            (column[0].int() | column[1].int()).chunk(2)[rank // 2],
            torch.cat([*column], 1),
            row.sum(0).chunk(2)[rank % 2],
            torch.cat([x.chunk(DEVICES)[rank] for x in xs]),
            xs[rank - 1].flatten(),
            column[1] < 0,
            xs[2] > 0,
            xs[3],
        ]

    xs = torch.randn(DEVICES, 8, 3) * 5
    text = rushlight.export(function, (xs[0],)).to_mlir("stablehlo")
    assert "custom_call" not in text
    assert_same(on_replicas(devices, text, xs), [expected(xs, k) for k in range(DEVICES)])


@pytest.mark.slow
def test_collectives_of_dynamic_sizes(devices, world):
    def function(x):
        gathered = collectives.all_gather_tensor(x, 0, world)
        scattered = collectives.reduce_scatter_tensor(gathered, "sum", 0, world)
        return gathered, scattered, collectives.all_to_all_single(gathered, None, None, world)

    shapes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    text = rushlight.export(function, (torch.ones(5, 3),), dynamic_shapes=shapes).to_mlir(
        "stablehlo"
    )
    for xs in torch.randn(DEVICES, 2, 3), torch.randn(DEVICES, 7, 5):
        expected = [[xs.flatten(0, 1), x * DEVICES, x.repeat(DEVICES, 1)] for x in xs]
        assert_same(on_replicas(devices, text, xs), expected)


def test_collectives_that_differ_between_ranks_are_refused_by_name(world):
    irregular = dist.new_group([1, 2])

    def function(x):
        uneven = collectives.all_to_all_single(x, [2, 2, 2, 2], [1, 3, 2, 2], world)
        swapped = collectives.permute_tensor(x, [1, 0, 3, 2], world)
        return uneven, swapped, collectives.all_reduce(x, "sum", irregular)

    program = rushlight.export(function, (torch.ones(8),))
    with pytest.raises(rushlight.UnsupportedError) as caught:
        program.to_mlir("stablehlo")
    _, uneven, swapped, group = str(caught.value).splitlines()
    assert re.search(r"all_to_all_single.*test_devices.py.*\[1, 3, 2, 2\]", uneven)
    assert "rotation" in swapped and re.search(r"all_reduce.*\[1, 2\]", group)
    assert "_c10d_functional.all_reduce" in program.to_mlir("linalg")


TENSOR_PARALLEL = {
    "*.[qkv]_proj.weight": ("model", None),
    "*.o_proj.weight": (None, "model"),
    "*.gate_proj.weight": ("model", None),
    "*.up_proj.weight": ("model", None),
    "*.down_proj.weight": (None, "model"),
}


def test_a_llama_is_partitioned_over_two_devices(devices, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 88, "vocab_size": 50, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (2, 7))
    program = rushlight.export(model, (ids,), {"use_cache": False})
    options = {"mesh": {"model": 2}, "shardings": TENSOR_PARALLEL}
    program.save_mlir(path := tmp_path / "llama.mlir", "stablehlo", **options)
    with safetensors.safe_open(tmp_path / "llama.safetensors", "np") as file:
        names = json.loads(file.metadata()["arguments"])
        weights = [*map(file.get_tensor, names)]
    split = [(None, "model") if re.search("(o|down)_proj", x) else ("model",) for x in names]
    specs = [spec if "_proj" in name else () for name, spec in zip(names, split, strict=True)]
    inline = program.to_mlir("stablehlo", **options), [], []
    for text, further, layouts in inline, (path.read_text("utf-8"), weights, specs):
        given = text, options["mesh"], [ids.numpy(), *further], [(), *layouts]
        (logits,), hlo = devices(xla_devices.on_mesh, *given)
        assert_same([*map(torch.tensor, logits)], [model(ids).logits.detach()] * 2)
        # Each device has half of each MLP, and each layer ends its two blocks with a sum.
        assert re.search(r"f32\[(14|2,7),44\]", hlo) and not re.search(r"\[(14|2,7),88\]", hlo)
        assert len(re.findall(r" all-reduce(-start)?\(", hlo)) == 4 and "all-gather" not in hlo


@pytest.mark.parametrize(
    "spec", [("b", None), (None, "a"), ("b", "a"), (("b", "a"), None), (None, None)], ids=str
)
def test_a_mutated_argument_keeps_the_layout_that_jax_gives_it(devices, spec):
    def function(xs):
        return xs[0].mul_(2).cumsum(0)

    shapes, mesh = [[{0: Dim("n")}]], {"a": 2, "b": 2}
    program = rushlight.export(function, ([torch.ones(4, 6)],), dynamic_shapes=shapes)
    text = program.to_mlir("stablehlo", mesh=mesh, shardings={"xs[0]": spec}, donate=True)
    assert ("requires n % " in text) == (spec[0] is not None)
    x = np.arange(48, dtype=np.float32).reshape(8, 6)
    (totals, parts), _ = devices(xla_devices.on_mesh, text, mesh, [x], [spec])
    for (a, b), total, part in zip(np.ndindex(2, 2), totals, parts, strict=True):
        places = {None: (1, 0), "a": (2, a), "b": (2, b), ("b", "a"): (4, 2 * b + a)}
        (rows, row), (columns, column) = map(places.get, spec)
        assert np.array_equal(part, np.hsplit(np.vsplit(2 * x, rows)[row], columns)[column])
        assert np.array_equal(total, 2 * x.cumsum(0))


@pytest.fixture(scope="module")
def linear():
    return rushlight.export(torch.nn.Linear(4, 3), (torch.ones(2, 4),))


@pytest.mark.parametrize(
    ("shardings", "message"),
    [
        ({"*.kernel": ("x", None)}, "matches no argument or weight; they are input, weight, bias"),
        ({"weight": ("x",)}, r"weight: it is for rank 1, and the shape is \[3, 4\]"),
        ({"weight": (None, "y")}, "'y', which is not an axis of the mesh"),
        ({"w*": ("x", None)}, "2 devices do not divide axis 0, whose size is 3"),
        ({"input": ("x", "x")}, "uses the mesh axis 'x' twice"),
        ({"bias": "x"}, "must be a tuple"),
        ({"w*": (None, None), "weight": (None, "x")}, r"'w\*' never applies: 'weight' shards"),
        ({0: ()}, "patterns of names"),
    ],
)
def test_bad_shardings_are_refused(linear, shardings, message):
    with pytest.raises(rushlight.InputError, match=message):
        linear.to_mlir("stablehlo", mesh={"x": 2}, shardings=shardings)


def test_bad_meshes_are_refused(linear):
    for dialect, options, message in [
        ("stablehlo", {"shardings": {"bias": (None,)}}, "need a mesh"),
        ("stablehlo", {"mesh": {"x": 0}}, "positive integers"),
        ("stablehlo", {"mesh": 2}, "takes a Mapping"),
        ("linalg", {"mesh": {"x": 2}}, "for stablehlo alone"),
    ]:
        with pytest.raises(rushlight.InputError, match=message):
            linear.to_mlir(dialect, **options)
