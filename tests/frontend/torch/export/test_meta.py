"""A model on the meta device gives the text of a loaded one, with its weights as arguments."""

import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from consumers import consumer
from exporting import check_text
from safetensors.torch import load_file
from torch import nn

import rushlight

SHAPES = [{0: torch.export.Dim("n")}]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 8), nn.Linear(8, 7)
        self.head.weight = self.table.weight
        self.register_buffer("offsets", torch.arange(8), persistent=False)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, ids):
        x = self.table(ids) + self.offsets + torch.arange(ids.shape[0], device=ids.device)[:, None]
        x = F.scaled_dot_product_attention(*[x[None, None] / 8] * 3, is_causal=True)
        return self.head(x) + self.calls.add_(1)


def on_meta():
    with torch.device("meta"):
        return Tied().eval()


def partly_loaded():
    model = on_meta()
    model.offsets = torch.arange(8)
    return model


IDS = torch.zeros(3, dtype=torch.int64, device="meta")


@pytest.mark.parametrize(
    ("export", "has_offsets"),
    [
        (lambda: rushlight.export(on_meta(), (IDS,), dynamic_shapes=SHAPES), False),
        (
            lambda: rushlight.export(partly_loaded(), (torch.arange(3),), dynamic_shapes=SHAPES),
            True,
        ),
        (
            lambda: rushlight.export(torch.export.export(on_meta(), (IDS,), dynamic_shapes=SHAPES)),
            False,
        ),
    ],
)
def test_the_text_runs_on_weights_that_come_later(export, has_offsets, tmp_path):
    program, model = export(), Tied()
    program.save_mlir(tmp_path / "model.mlir", "stablehlo")
    assert [*load_file(tmp_path / "model.safetensors")] == ["offsets"] * has_offsets
    text = program.to_mlir("stablehlo")
    names, run = re.findall(r"^// ([\w.]+): ", text, re.MULTILINE), consumer(text, "stablehlo")
    assert names == ["ids", "calls", "table.weight", "head.bias", *["offsets"] * (not has_offsets)]
    held = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    weights = [held[name].detach().numpy().copy() for name in names[1:]]

    def first_call(ids):
        model.calls.zero_()
        return model(ids), model.calls

    calls = (torch.tensor([1, 2]),), (torch.arange(5),)
    check_text(text, "stablehlo", first_call, *calls, run=lambda ids: run(ids, *weights))


def test_the_model_is_left_as_it_was_and_only_mlir_is_written(tmp_path):
    model = on_meta()
    before = [*model.parameters(), *model.buffers()]
    program = rushlight.export(model, (IDS,))
    assert all(x is y for x, y in zip(before, [*model.parameters(), *model.buffers()], strict=True))
    assert "head.bias" in program.to_mlir("torch")
    for source in model, torch.export.export(model, (IDS,)):
        table = [torch.ops.aten.addmm.default]
        assert "head.bias" in rushlight.export_and_import(
            source, IDS.new_zeros(3, device="cpu"), decomposition_table=table
        )
    program.save_mlir(tmp_path / "a.mlirbc", "stablehlo", version="1.9.0")
    assert (tmp_path / "a.mlirbc").read_bytes().startswith(b"ML\xefR")
    for use in (
        program.compile,
        lambda: program.quantize("w8"),
        lambda: program.save_object(tmp_path / "a.o"),
    ):
        with pytest.raises(rushlight.InputError, match="calls was on the meta device"):
            use()


def test_a_model_may_remember_its_device_and_outgrow_the_memory():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(2**20, 2**20)
            self.device, self.scales = self.table.weight.device, [torch.ones(1)]

        def forward(self, ids):
            return self.table(ids + torch.arange(3, device=self.device)) * (self.scales[0] + 1)

    with torch.device("meta"):
        model = Remembering()
    text = rushlight.export(model, (IDS,)).to_mlir("stablehlo")
    assert re.findall(r"^// .*: (.*)", text, re.MULTILINE) == [
        "i64[3]",
        "f32[1048576, 1048576]",
        "f32[1]",
    ]


def test_a_write_to_overlapping_buffers_is_refused_as_on_the_cpu():
    model = nn.Module()
    model.register_buffer("whole", torch.empty(2, 3, device="meta"))
    model.register_buffer("row", model.whole[1])
    model.forward = lambda x: model.row.add_(x) + model.whole.sum()
    with pytest.raises(rushlight.UnsupportedError, match="whose elements overlap"):
        rushlight.export(model, (torch.ones(3),))


@pytest.mark.slow
@pytest.mark.linux
def test_a_llama_of_seven_billion_weights_takes_under_two_gigabytes():
    script = """if True:
        import resource, torch, transformers, rushlight
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False)).eval()
        ids, length = torch.zeros(1, 128, dtype=torch.int64), torch.export.Dim("n", max=2048)
        text = rushlight.export(model, (ids,), dynamic_shapes=[{1: length}]).to_mlir("stablehlo")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        print(model.num_parameters(), text.count("// model.layers."), peak)
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    weights, arguments, peak = map(int, printed.split())
    assert weights > 6.7e9 and arguments == 32 * 9 and peak < 2e9
