"""What eager PyTorch makes of a sample, and whether another answer is as good."""

import copy
import functools
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

_UNINITIALISED = ("empty", "new_empty", "resize_")
_ANY_OF_EQUALS = ("topk", "kthvalue", "median", "nanmedian", "mode")
"""Which of several equal elements these give the position of is not specified."""


class WrongAnswerError(Exception):
    pass


def copies(tensors):
    """These keep strides, offsets and overlaps."""
    return copy.deepcopy([x.detach() for x in tensors])


def _widened(x):
    return x.cdouble() if x.is_complex() else x.double() if x.is_floating_point() else x


@dataclass
class Expected:
    name: str
    function: object
    tensors: list
    results: list
    afterwards: list
    """The tensors once the call has written to them."""
    is_random: bool

    @staticmethod
    def of(name, function, tensors):
        given, state = copies(tensors), torch.get_rng_state()
        results = tree_leaves(function(*given))
        is_random = not torch.equal(state, torch.get_rng_state())
        return Expected(name, function, tensors, results, given, is_random)

    @functools.cached_property
    def _in_float64(self):
        wide = [_widened(x) for x in copies(self.tensors)]
        function = self.function
        if isinstance(module := function.__globals__["function"], torch.nn.Module):
            scope = function.__globals__ | {"function": copy.deepcopy(module).double()}
            function = type(function)(function.__code__, scope)
        return tree_leaves(function(*wide)) + wide

    def check(self, results, afterwards=None):
        ours = [*tree_leaves(results), *(afterwards or ())]
        theirs = self.results + (self.afterwards if afterwards else [])
        if len(ours) != len(theirs):
            raise WrongAnswerError(f"{len(ours)} results, not {len(theirs)}")
        for k, (got, wanted) in enumerate(zip(ours, theirs, strict=True)):
            try:
                self._check_one(k, got, wanted)
            except (AssertionError, TypeError) as error:
                raise WrongAnswerError(f"result {k}: {' '.join(str(error).split())}") from None

    def _check_one(self, k, got, wanted):
        if not isinstance(wanted, torch.Tensor | float | complex):
            assert got == wanted, f"{got} is not {wanted}"
            return
        got, wanted = torch.as_tensor(got), torch.as_tensor(wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
            f"{got.dtype}{list(got.shape)} is not {wanted.dtype}{list(wanted.shape)}"
        )
        if self.is_random or self.name.startswith(_UNINITIALISED):
            return  # The tests of the random rules look at their distributions.
        if self.name in _ANY_OF_EQUALS and k == 1 and self._has_equal_elements():
            return
        if self.name in ("sort", "argsort") and self._orders_alike(got, wanted):
            return
        try:
            torch.testing.assert_close(got, wanted, equal_nan=True)
        except AssertionError:
            is_float = wanted.is_floating_point() or wanted.is_complex()
            if not (is_float and self._is_accurate(k, got, wanted)):
                raise

    def _has_equal_elements(self):
        return self.tensors[0].unique().numel() < self.tensors[0].numel()

    def _orders_alike(self, got, wanted):
        """Eager's sort of a long row is not stable. Ours is, so it must be what `stable` gives."""
        x = self.tensors[0]
        stable = (x.argsort(descending=way, stable=True) for way in (False, True))
        is_row = x.dim() == 1 and x.is_floating_point() and wanted.dtype is torch.int64
        return is_row and any(torch.equal(got, y) and torch.equal(x[y], x[wanted]) for y in stable)

    def _is_accurate(self, k, got, wanted):
        """Against float64, within 8 times eager's error or 1e-6 of the largest output."""
        finite = wanted.isfinite()
        if not torch.equal(got[~finite].nan_to_num(), wanted[~finite].nan_to_num()):
            return False
        try:
            exact = _widened(torch.as_tensor(self._in_float64[k])[finite])
        except (RuntimeError, IndexError):
            return False
        ours, eagers = ((_widened(x[finite]) - exact).abs().max() for x in (got, wanted))
        return bool(ours <= max(8 * eagers, 1e-6 * exact.abs().max()))
