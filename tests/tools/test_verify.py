import torch

import rushlight
from rushlight.frontend.rules import RULES
from rushlight.ir import ops
from rushlight.loops import fuse
from rushlight.targets.cpu import totals


def hundred_ops(x):
    for k in range(33):
        x = (x * 1.5).sin() + x.flip(0) if k != 20 else x.erf()
    return (-x.abs() - 1).amax(0)


def test_a_right_model_agrees_and_is_left_as_it_was():
    model = torch.nn.Sequential(
        torch.nn.Conv1d(3, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.ReLU(True)
    )
    verdict = rushlight.verify(model, (torch.randn(2, 3, 9),))
    assert verdict and verdict.checked == 4 and model[1].num_batches_tracked == 0


def test_a_wrong_rule_is_found_with_its_line(monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.erf.default, lambda _, args: ops.tanh(*args))
    verdict = rushlight.verify(hundred_ops, (torch.randn(3, 5),))
    assert not verdict and (verdict.op, verdict.stage) == ("aten.erf.default", "the op's rule")
    assert verdict.line == f"{__file__}:{hundred_ops.__code__.co_firstlineno + 2}"


def test_wrong_code_and_wrong_fusion_are_told_from_a_wrong_rule(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(totals, "identity", lambda *_: 0)
        verdict = rushlight.verify(lambda x: (-x.abs() - 1).amax(0), (torch.randn(3, 5),))
    assert (verdict.op, verdict.stage) == ("aten.amax.default", "the cpu target's code for it")
    monkeypatch.setattr(fuse, "_is_legal", lambda *_: True)
    verdict = rushlight.verify(lambda x: (y := x.exp()) + y.flip(0), (torch.randn(40),))
    assert (verdict.op, verdict.stage) == (None, "fusion or the memory plan")
