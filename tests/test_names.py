"""Users' names stay text in generated code. C and HTML have tests beside their own."""

import pytest
import safetensors.torch
import torch
from exporting import check_text
from harness import assert_same

import rushlight

NAME = "a\"'<b>\né\\"


@pytest.fixture(params=["tl", "é", "in0", "min"])
def exported(request, tmp_path):
    path, scope = tmp_path / f"{NAME}.py", {"NAME": NAME}
    path.write_text(
        "def forward(self, x):\n    return (x @ self.get_submodule(NAME).weight).sum(0)\n"
    )
    exec(compile(path.read_text("utf-8"), path, "exec"), scope)
    model = type(NAME, (torch.nn.Module,), {"forward": scope["forward"]})()
    model.add_module(NAME, torch.nn.Linear(3, 4, bias=False).requires_grad_(False))
    shapes = [{0: torch.export.Dim(request.param)}]
    return model, rushlight.export(model, (torch.randn(5, 4),), dynamic_shapes=shapes)


@pytest.mark.parametrize("target", ["cpu", "triton"])
def test_in_kernels_and_saved_files(exported, target, tmp_path):
    (model, program), x = exported, torch.randn(7, 4)
    run = program.compile(target)
    assert_same(run(x), model(x))
    run.save(tmp_path / "a.rush")
    assert_same(torch.tensor(rushlight.load(tmp_path / "a.rush")(x)), model(x))


def test_in_mlir_and_its_weights(exported, tmp_path):
    model, program = exported
    program.save_mlir(path := tmp_path / "a.mlir", "stablehlo")
    weight = safetensors.torch.load_file(tmp_path / "a.safetensors")[f"{NAME}.weight"]
    text = path.read_text("ascii")
    check_text(text, "stablehlo", lambda x, _: model(x), (torch.randn(7, 4), weight))
