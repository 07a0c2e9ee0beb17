"""A seeded slice of the sweeps, which `make conformance` runs whole."""

import random

import pytest
import torch

from conformance import entries, ledger
from conformance.cases import Case, run_case


@pytest.mark.parametrize(
    ("sweep", "count"),
    [
        pytest.param("cpu static float32", 10, marks=pytest.mark.slow),
        ("cpu dynamic float32", 6),
        ("cpu static int64", 6),
        ("cpu-gradients static float32", 4),
        ("lazy dynamic float32", 6),
        ("lazy-gradients static float32", 6),
        ("stablehlo dynamic float32", 4),
        ("tosa static float32", 4),
    ],
)
def test_outcomes_are_those_in_the_ledger(sweep, count):
    known, settings = ledger.read_ledger(), sweep.split()
    names = entries.names(getattr(torch, settings[2]), Case(*settings, "").has_gradients)
    names = [x for x in names if settings[0] == "cpu" or x not in known["cpu static float32"]]
    for name in random.Random(sweep).sample(names, count):
        case = Case(*settings, name)
        outcome, expected = run_case(case, most_samples=3), ledger.expected_kind(known, case)
        # A few samples of an entry in the ledger may well pass.
        assert outcome.kind in (expected, "pass", "untraceable"), (case, outcome)
        assert outcome.kind == "pass" or expected != "pass", (case, outcome)
