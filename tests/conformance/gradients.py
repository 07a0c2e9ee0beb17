"""A sample's gradients, as a function of its tensors."""

import torch
from torch.utils._pytree import tree_leaves


class Gradients:
    """`wanted` says which of the tensors to differentiate by."""

    def __init__(self, forward, wanted):
        self.forward, self._wanted, self.__globals__ = forward, wanted, forward.__globals__

    def leaves(self, tensors):
        return [x.detach().requires_grad_(y) for x, y in zip(tensors, self._wanted, strict=True)]

    @staticmethod
    def of(results, leaves):
        """An input that the results do not depend on has a gradient of zeros."""
        outputs = [x for x in tree_leaves(results) if getattr(x, "requires_grad", False)]
        outputs = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in outputs]
        weights = [(torch.arange(x.numel()) * 7 % 11 - 4).view(x.shape).to(x) / 4 for x in outputs]
        inputs = [x for x in leaves if x.requires_grad]
        settings = {"materialize_grads": True, "retain_graph": False}
        return torch.autograd.grad(outputs, inputs, weights, **settings)

    @torch.enable_grad()
    def __call__(self, *tensors):
        leaves = self.leaves(tensors)
        return self.of(self.forward(*leaves), leaves)


def of_all(functions, forward):
    """One backward pass for a batch of samples, whose forward pass is `forward(groups)`."""

    @torch.enable_grad()
    def run(groups):
        groups = [f.leaves(group) for f, group in zip(functions, groups, strict=True)]
        found = iter(Gradients.of(forward(groups), tree_leaves(groups)))
        return [[next(found) for x in group if x.requires_grad] for group in groups]

    return run
