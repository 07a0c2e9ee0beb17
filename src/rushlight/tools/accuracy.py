"""Tolerances: whether a result is as near to eager's as the contract asks, judged by float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.trace.calls import map_leaves
from rushlight.tools.rounding import is_rounding


def widened(tree: Any) -> Any:
    """A tree with its float tensors, and its float dtypes, as float64."""

    def wide(x: Any) -> Any:
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            return x.double()
        return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

    return map_leaves(wide, tree)


class InFloat64(compat.TorchDispatchMode):
    """Runs every op in float64, since a graph's casts and factories would bring narrower floats."""

    def __torch_dispatch__(
        self, op: compat.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if op is compat.aten._assert_tensor_metadata.default:
            return None
        args, kwargs = widened((args, kwargs or {}))
        results = op(*args, **kwargs)
        return results if op.is_view else widened(results)


def difference(got: Any, wanted: Any, exact: Callable[[], Any]) -> str | None:
    """How `got` differs from `wanted`, if it does. `exact` gives the float64 result on demand."""
    if not isinstance(wanted, torch.Tensor | float):
        return None if got == wanted else f"{got!r} is not {wanted!r}"
    got, wanted = torch.as_tensor(got), torch.as_tensor(wanted)
    try:
        torch.testing.assert_close(got, wanted, equal_nan=True)
        return None
    except AssertionError as error:
        found = " ".join(str(error).split()[:60]).rstrip(".")
    finite = wanted.isfinite()
    if not wanted.is_floating_point() or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return found
    if not torch.equal(got[~finite].nan_to_num(), wanted[~finite].nan_to_num()):
        return found
    try:
        truth = torch.as_tensor(exact(), dtype=torch.float64)[finite]
    except (RuntimeError, IndexError):  # Not every op takes float64.
        return f"{found}. There is no answer in float64 to tell whether that is rounding"
    ours, eagers = ((x[finite].double() - truth).abs().max() for x in (got, wanted))
    return None if is_rounding(float(ours), float(eagers), float(truth.abs().max())) else found
