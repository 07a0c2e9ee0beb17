"""Attention that is written by hand becomes one kernel, and keeps its own meaning."""

import pytest
import torch
from harness import check

from rushlight.loops.nests import AttentionNest


def hidden(scores, mask):
    return (scores / 3).masked_fill(mask < 0, -torch.inf)


STEPS = {
    "scaled": lambda scores, mask: scores * scores.shape[-1] ** -0.5,
    "hidden": hidden,
    "filled": lambda scores, mask: torch.where(mask > 0, scores, -1e9) + mask[:1],
    "capped": lambda scores, mask: (scores / 5).tanh() * 5 + mask,
}


def calls():
    for batch, queries, keys in ((2, 20, 9), (3, 70, 150)):
        q, k, v = (torch.randn(batch, 2, n, 12) / 2 for n in (queries, keys, keys))
        mask = torch.randn(queries, keys)
        mask[3] = -1  # This query sees no key: eager gives NaNs, or the mean of the values.
        yield q, k, v, mask


def attentions(program):
    return sum(isinstance(step.anchor, AttentionNest) for step in program.steps)


@pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)
def test_any_pointwise_steps(steps, loop_programs):
    check(lambda q, k, v, mask: steps(q @ k.mT, mask).softmax(-1) @ v, *calls(), target="cpu")
    assert attentions(loop_programs[0]) == 1


def test_weights_that_are_read_again_are_kept(loop_programs):
    def function(q, k, v, mask):
        weights = (q @ k.mT + mask).softmax(-1)
        return weights @ v, weights

    check(function, *calls(), target="cpu")
    assert attentions(loop_programs[0]) == 0


def test_a_mask_that_is_known_to_hide_every_score():
    def function(q, k, v):
        position = torch.arange(q.shape[-2])
        far = position[:, None] - position > 64
        return torch.where(far, q @ k.mT, 0.0).softmax(-1) @ v

    check(function, torch.randn(3, 2, 4, 32, 16).unbind(), dynamic=False)
