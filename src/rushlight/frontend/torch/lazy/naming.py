"""The names of an exported step's tensors: its arguments, its model's and its optimiser's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from rushlight.errors import InputError
from rushlight.frontend.torch.lazy.tape import Cell, Place
from rushlight.frontend.torch.lazy.tensor import LazyTensor

Names: TypeAlias = dict[Place, list[str]]
"""For each whole tensor, its names. One of which only views are named has none."""


def argument_places(arguments: Mapping[str, Any]) -> dict[str, Place]:
    if not isinstance(arguments, Mapping) or not all(isinstance(x, str) for x in arguments):
        raise InputError("arguments must map names to lazy tensors")
    names: dict[Place, str] = {}
    for name, x in arguments.items():
        if not isinstance(x, LazyTensor):
            raise InputError(
                f"the argument {name!r} must be a tensor on the lazy device; a number that varies,"
                ' such as a learning rate, can be torch.tensor(0.01, device="lazy")'
            )
        if x._place.parent:
            raise InputError(f"the argument {name!r} is a view: name its base, or use a clone")
        if (other := names.setdefault(x._place, name)) != name:
            raise InputError(f"the arguments {other!r} and {name!r} are one tensor")
    return {name: place for place, name in names.items()}


def weight_names(model: Any, optimisers: Sequence[Any]) -> Names:
    if not isinstance(model, torch.nn.Module | None):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    listings = [] if model is None else [model.named_parameters, model.named_buffers]
    tensors = [*itertools.chain(*(listing(remove_duplicate=False) for listing in listings))]
    known = {id(x): name for name, x in reversed(tensors)}
    for k, optimizer in enumerate(optimisers):
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"optimizer must be PyTorch's, not {type(optimizer).__name__}")
        prefix = f"optimizer.{k}" if optimisers[1:] else "optimizer"
        tensors += [(f"{prefix}.{name}", x) for name, x in _optimiser_tensors(optimizer, known)]
    names: Names = {}
    for name, x in tensors:
        if isinstance(x, LazyTensor):
            names.setdefault(x._place.root, []).extend([] if x._place.parent else [name])
    if (listings or optimisers) and not names:
        raise InputError("no tensor of the model or of the optimiser is on the lazy device")
    return names


def optimised_cells(optimisers: Sequence[torch.optim.Optimizer]) -> set[Cell]:
    groups = (group for optimizer in optimisers for group in optimizer.param_groups)
    return {x._place.cell for group in groups for x in group["params"] if isinstance(x, LazyTensor)}


def _optimiser_tensors(
    optimizer: torch.optim.Optimizer, known: Mapping[int, str]
) -> Iterator[tuple[str, Any]]:
    """The names are those of `state_dict`, with a parameter's own name for its number."""
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    for k, parameter in enumerate(parameters):
        if id(parameter) not in known:
            yield f"params.{k}", parameter
    for k, parameter in enumerate(parameters):
        for key, x in optimizer.state.get(parameter, {}).items():
            if key == "step" and not isinstance(x, LazyTensor) and _counts_steps(optimizer):
                remedy = ": make it with capturable=True" * ("capturable" in optimizer.defaults)
                raise InputError(
                    f"{type(optimizer).__name__} counts its steps on the CPU, so the program would"
                    f" be right for this step alone{remedy}"
                )
            yield f"state.{known.get(id(parameter), k)}.{key}", x
    for k, group in enumerate(optimizer.param_groups):
        for key in optimizer.defaults:  # A scheduler's own entries are no part of the step.
            yield f"param_groups.{k}.{key}", group.get(key)


def _counts_steps(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the count changes the update. These keep one that does not."""
    if isinstance(optimizer, torch.optim.Adagrad):
        return any(group["lr_decay"] for group in optimizer.param_groups)
    return not isinstance(optimizer, torch.optim.RMSprop | torch.optim.Adadelta | torch.optim.Rprop)
