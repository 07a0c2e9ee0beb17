import contextlib

import pytest
import torch
from exporting import export_dynamic
from harness import Compiled, assert_same
from reported_programs import CASES

import rushlight


def built(case):
    torch.manual_seed(0)
    return case()


def assert_as_good(actual, case, call):
    """Eager's answer, or one that is closer to float64's than eager's is."""
    function, calls = built(case)
    expected = function(*calls[call]), calls[call]
    try:
        assert_same(actual, expected)
    except AssertionError:
        exact = function(*(x.double() for x in built(case)[1][call]))
        for ours, eager, wanted in zip(actual[0], expected[0], exact, strict=True):
            assert ((ours - wanted).abs() <= (eager - wanted).abs().max()).all()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@torch.no_grad()
def test_through_compile(case):
    function, calls = built(case)
    compiled = Compiled(function)
    for k, args in enumerate(calls):
        assert_as_good((compiled(*args), args), case, k)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@torch.no_grad()
def test_through_export(case):
    function, calls = built(case)
    run = export_dynamic(function, built(case)[1][0]).compile()
    assert_as_good((run(*calls[0]), calls[0]), case, 0)
    with contextlib.suppress(rushlight.InputError):
        return assert_as_good((run(*calls[1]), calls[1]), case, 1)
    # It may refuse the second call only if PyTorch's own exported module does.
    module = torch.nn.Module()
    module.forward = function
    first, second = built(case)[1]
    shapes = [(torch.export.Dim.AUTO,) * x.dim() for x in first]
    with pytest.raises((AssertionError, RuntimeError), match=r"Guard failed|Expected input"):
        torch.export.export(module, first, dynamic_shapes=shapes).module()(*second)
