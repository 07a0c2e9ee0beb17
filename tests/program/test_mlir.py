"""`save_mlir`, and whole models in each dialect."""

import json

import pytest
import safetensors
import safetensors.torch
import torch
import transformers
from consumers import consumer, iree, validate_tosa
from exporting import check_text
from torch import nn
from torch.export import Dim

import rushlight

BATCH, LENGTH = Dim("batch"), Dim("length", max=64)


def saved(program, folder, dialect):
    """The text, and the further arguments that it takes."""
    program.save_mlir(folder / "model.mlir", dialect)
    with safetensors.safe_open(folder / "model.safetensors", "np") as file:
        names = json.loads(file.metadata()["arguments"])
        return (folder / "model.mlir").read_text("utf-8"), {
            name: file.get_tensor(name) for name in names
        }


def test_state_comes_before_weights_which_keep_their_names(dialect, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.unused = (nn.Linear(3, 3) for _ in range(3))
            self.second.weight = self.first.weight
            self.register_buffer("total", torch.ones(3))

        def forward(self, x):
            self.total += x
            return self.second(self.first(self.total))

    model, x = Model().requires_grad_(False), torch.randn(3)
    text, held = saved(rushlight.export(model, (x,)), tmp_path, dialect)
    assert list(held) == ["total", "first.weight", "first.bias", "second.bias"]
    results = consumer(text, dialect)(x.numpy(), *held.values())
    torch.testing.assert_close([*map(torch.tensor, results)], [model(x), model.total])


def test_a_failed_save_leaves_the_old_files(tmp_path):
    path, program = tmp_path / "a.mlir", rushlight.export(nn.Linear(2, 2), (torch.ones(2),))
    path.write_text("old")
    (tmp_path / "a.safetensors").mkdir()
    for target in (path, tmp_path / "missing" / "a.mlir", tmp_path / "b.safetensors"):
        with pytest.raises(rushlight.InputError, match=target.stem):
            program.save_mlir(target, "linalg")
    assert path.read_text("utf-8") == "old" and len(list(tmp_path.iterdir())) == 2


def test_only_rushlights_own_weights_are_replaced(tmp_path):
    program, weights = (
        rushlight.export(nn.Linear(2, 2), (torch.ones(2),)),
        tmp_path / "a.safetensors",
    )
    released = {"format": "pt", "arguments": '["w"]', "tied": "{}"}
    for name, metadata in [("w", None), ("w", {"format": "pt"}), ("other", released)]:
        safetensors.torch.save_file({name: torch.ones(1)}, weights, metadata)
        before = weights.read_bytes()
        with pytest.raises(rushlight.InputError, match="which Rushlight did not write"):
            program.save_mlir(tmp_path / "a.mlir", "linalg")
        assert [x.read_bytes() for x in tmp_path.iterdir()] == [before]
    safetensors.torch.save_file({"w": torch.ones(1)}, weights, released)
    program.save_mlir(tmp_path / "a.mlir", "linalg")
    assert safetensors.torch.load_file(weights).keys() == {"weight", "bias"}
    with pytest.raises(rushlight.InputError, match="another name"):
        program.save_mlir(tmp_path / "b.SAFETENSORS", "linalg")


@pytest.mark.filterwarnings("error::rushlight.program.mlir.StaleTextWarning")
def test_texts_of_one_stem_share_only_the_same_weights(tmp_path):
    first, second = (rushlight.export(nn.BatchNorm1d(2).eval(), (torch.ones(2, 2),)) for _ in "ab")
    other = rushlight.export(nn.Linear(2, 2), (torch.ones(2),))
    retrained = rushlight.export(nn.Linear(2, 2), (torch.ones(2),))

    def texts(stem="m"):
        with safetensors.safe_open(tmp_path / f"{stem}.safetensors", "np") as file:
            return json.loads(file.metadata()["texts"])

    def refuses(program, name, owner):
        before = {x: x.read_bytes() for x in tmp_path.iterdir()}
        with pytest.raises(rushlight.InputError, match=f"other weights, for .*{owner}.*Choose"):
            program.save_mlir(tmp_path / name, "tosa")
        assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before

    first.save_mlir(tmp_path / "m.linalg", "linalg")
    refuses(other, "m.tosa", "m.linalg")
    second.save_mlir(tmp_path / "m.tosa", "tosa")
    assert texts() == ["m.linalg", "m.tosa"]
    with pytest.warns(UserWarning, match=r"m\.tosa.*again") as caught:
        other.save_mlir(tmp_path / "m.linalg", "linalg")
    assert texts() == ["m.linalg"] and caught[-1].filename == __file__
    other.save_mlir(tmp_path / "m.tosa", "tosa")
    refuses(retrained, "m", "m.tosa")
    (tmp_path / "m.tosa").unlink()
    retrained.save_mlir(tmp_path / "m.linalg", "linalg")
    for suffix in ("linalg", "safetensors"):
        (tmp_path / f"m.{suffix}").rename(tmp_path / f"n.{suffix}")
    refuses(other, "n.v2", "n.linalg")
    (tmp_path / "n.linalg").unlink()
    other.save_mlir(tmp_path / "n.v2", "linalg")
    assert texts("n") == ["n.v2"]


def test_a_buffer_with_the_name_that_safetensors_reserves(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            return x * self.get_buffer("__metadata__") + self.get_buffer("__metadata___")

    model, x = Model(), torch.randn(3)
    for name in ("__metadata__", "__metadata___"):
        model.register_buffer(name, torch.randn(3))
    text, held = saved(rushlight.export(model, (x,)), tmp_path, "stablehlo")
    (result,) = consumer(text, "stablehlo")(x.numpy(), *held.values())
    torch.testing.assert_close(torch.tensor(result), model(x))
    with safetensors.safe_open(tmp_path / "model.safetensors", "pt") as file:
        stored = json.loads(file.metadata()["tied"])["__metadata__"]
        assert stored in text and file.get_tensor(stored).equal(model.get_buffer("__metadata__"))


def encoder_calls():
    for batch, length in [(2, 16), (1, 23)]:
        mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        yield {"input_ids": torch.randint(1000, (batch, length)), "attention_mask": mask.long()}


def load(kind, pretrained):
    """A model, two calls of it, and the sizes that vary."""
    small = {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "vocab_size": 1000,
    }
    auto, name, config = {
        "minilm": (
            "AutoModel",
            "sentence-transformers/all-MiniLM-L6-v2",
            transformers.BertConfig(intermediate_size=40, **small),
        ),
        "resnet": (
            "AutoModelForImageClassification",
            "microsoft/resnet-50",
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
        ),
        "gpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", transformers.GPT2Config(**small)),
    }[kind]
    maker = getattr(transformers, auto)
    model = (maker.from_pretrained(name) if pretrained else maker.from_config(config)).eval()
    if kind == "minilm":
        calls = list(encoder_calls())
        return model, calls, {name: {0: BATCH, 1: LENGTH} for name in calls[0]}
    if kind == "resnet":
        side = 224 if pretrained else 32
        calls = [{"pixel_values": torch.randn(n, 3, side, side)} for n in (2, 1)]
        return model, calls, {"pixel_values": {0: BATCH}}
    calls = [{"input_ids": torch.randint(1000, (1, n)), "use_cache": False} for n in (8, 13)]
    return model, calls, {"input_ids": {1: LENGTH}, "use_cache": None}


@pytest.mark.parametrize(
    "kind", ["minilm", *(pytest.param(x, marks=pytest.mark.slow) for x in ("resnet", "gpt2"))]
)
@pytest.mark.parametrize("pretrained", [False, pytest.param(True, marks=pytest.mark.pretrained)])
@torch.no_grad()
def test_models_match_eager_on_real_consumers(kind, pretrained, tmp_path):
    model, calls, shapes = load(kind, pretrained)
    program = rushlight.export(model, (), calls[0], dynamic_shapes=shapes)

    def check(run, held, call):
        arrays = [x.numpy() for x in call.values() if isinstance(x, torch.Tensor)]
        ours, eager = torch.tensor(run(*arrays, *held)[0]), model(**call)[0]
        assert ours.shape == eager.shape
        assert (ours - eager).abs().max() <= 1e-4 * eager.abs().max()

    for dialect in ("linalg", "stablehlo"):
        text, held = saved(program, tmp_path, dialect)
        assert len(text) < 2_000_000
        run = consumer(text, dialect)
        for call in calls:
            check(run, held.values(), call)
    text, _ = saved(program, tmp_path, "tosa")
    assert len(text) < 2_000_000
    validate_tosa(text)
    text, held = saved(program.specialize(**calls[1]), tmp_path, "tosa")
    validate_tosa(text)
    check(iree(text, "tosa"), held.values(), calls[1])
    if not pretrained:
        check(consumer(program.specialize(**calls[1]).to_mlir("torch"), "torch"), [], calls[1])


def test_the_torch_dialect_of_a_weight_that_only_gives_its_sizes():
    model = torch.nn.Linear(3, 3)
    program = rushlight.export(lambda x: x + torch.zeros_like(model.bias), (torch.ones(3),))
    assert '"torch.aten.zeros"' in program.to_mlir("torch")


def test_texts_share_bfloat16_weights_only_if_they_are_equal(tmp_path):
    model, x = torch.nn.Linear(3, 3).bfloat16(), torch.ones(3).bfloat16()
    for name in "m.linalg", "m.stablehlo":
        rushlight.export(model, (x,)).save_mlir(tmp_path / name, name[2:])
    model.weight.data += 1
    with pytest.raises(rushlight.InputError, match="holds other weights"):
        rushlight.export(model, (x,)).save_mlir(tmp_path / "m.torch", "torch")


def test_an_in_place_op_is_kept_in_its_functional_form():
    def function(x):
        return torch.ops.aten.relu6_((x * 9).relu_())

    x = torch.randn(5)
    text = rushlight.export(function, (x,), keep=["aten.relu_", "aten.relu6_"]).to_mlir("stablehlo")
    assert 'name = "aten.relu"' in text and 'name = "aten.relu6"' in text
    check_text(text, "stablehlo", function, (x,))
