"""Keeps a module's parameters what they are when it moves to or from the lazy device.

Between the CPU and a GPU, PyTorch changes each parameter in place. For other devices it makes a new
one for every name, which unties tied weights and leaves an optimiser with the old ones.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rushlight.frontend.lazy.tensor import LazyTensor, users_attributes


def keeping_parameters(convert: Callable[[], Any], slots: list[tuple[dict[str, Any], str]]) -> Any:
    """`slots` are where the module and all within it hold their parameters and buffers."""
    before = [table[name] for table, name in slots]
    result = convert()
    moved: dict[int, torch.Tensor] = {}
    for old, (table, name) in zip(before, slots, strict=True):
        new = table.get(name)
        if id(old) in moved:
            table[name] = moved[id(old)]
        elif new is not old and LazyTensor in (type(old), type(new)) and new is not None:
            vars(new).update(users_attributes(old))
            if isinstance(old, nn.Parameter):
                # This is refused while an autograd graph or a weak reference holds the parameter.
                with contextlib.suppress(RuntimeError):
                    torch.utils.swap_tensors(old, new)
                    new = old
            table[name] = moved[id(old)] = new
    return result
