import runpy
import shlex
from pathlib import Path

import pytest
import torch
from exporting import export_dynamic
from torch._dynamo.exc import BackendCompilerFailed

import rushlight
from rushlight.errors import InternalError
from rushlight.frontend.torch.rules import RULES
from rushlight.targets.cpu.kernels import accumulators, functions
from rushlight.targets.mlir.stablehlo import StableHlo


def long_function(x):
    for k in range(12):
        x = x.sin() * 2 + (x.amax(0) if k == 7 else x.flip(0))
    return x.erf()


def broken(*_):
    raise KeyError("planted")


@pytest.mark.parametrize(
    ("plant", "dialect", "culprit"),
    [
        (lambda patch: patch.setitem(RULES, torch.ops.aten.erf.default, broken), None, "aten.erf"),
        (lambda patch: patch.setattr(accumulators, "identity", broken), None, "= reduce("),
        (lambda patch: patch.setattr(StableHlo, "transpose", broken), "stablehlo", "transpose("),
    ],
    ids=["a rule", "the CPU target", "a dialect"],
)
def test_a_bug_leaves_a_small_script_that_replays_it(
    plant, dialect, culprit, monkeypatch, tmp_path
):
    monkeypatch.setenv("RUSHLIGHT_DUMP", str(tmp_path))
    with monkeypatch.context() as patch:
        plant(patch)
        with pytest.raises(InternalError, match=r"(?s)planted.*To replay it") as caught:
            program = export_dynamic(lambda x: long_function(x).T, (torch.randn(3, 5),))
            program.to_mlir(dialect) if dialect else program.compile()
        _, script = shlex.split(str(caught.value).splitlines()[-1])
        text = Path(script).read_text("utf-8")
        assert culprit in text and "sin" not in text.replace(script, "")
        with pytest.raises((KeyError, BackendCompilerFailed), match="planted"):
            runpy.run_path(script)
    torch.compiler.reset()
    runpy.run_path(script)  # Once the bug is gone, it passes.


def test_a_script_holds_a_targets_own_primitives(monkeypatch, tmp_path):
    monkeypatch.setenv("RUSHLIGHT_DUMP", str(tmp_path))
    monkeypatch.setattr(functions, "winograd_kernel", broken)
    program = rushlight.export(torch.nn.Conv2d(32, 32, 3, padding=1), (torch.ones(1, 32, 16, 16),))
    with pytest.raises(InternalError, match="To replay it") as caught:
        program.compile()
    with pytest.raises(KeyError, match="planted"):
        runpy.run_path(shlex.split(str(caught.value).splitlines()[-1])[1])
