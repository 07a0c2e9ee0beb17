"""Dropout within a checkpoint, as a function of a seed, so that the backward pass draws it again.

The op's own kernel gives the same mask as its rule, in case only one of the passes is compiled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from rushlight.frontend.torch import compat
from rushlight.ir import DType
from rushlight.ops.random import GOLDEN, MIXING, PRECISION

_LIBRARY = torch.library.Library("rushlight", "FRAGMENT")
_LIBRARY.define("uniform(Tensor seed, SymInt[] shape) -> Tensor")
UNIFORM = torch.ops.rushlight.uniform.default


def _hashed(start: Any, counter: Any) -> Any:
    """`ops.random`'s hash, in PyTorch's signed integers."""

    def signed(number: int) -> int:
        return number - (number >> 63 << 64)

    bits = start + counter * signed(GOLDEN)
    for shift, factor in MIXING:
        bits = (bits ^ _high(bits, shift)) * signed(factor)
    return bits


def _high(bits: Any, dropped: int) -> Any:
    return (bits >> dropped) & ((1 << 64 - dropped) - 1)


def uniform(seed: Tensor, shape: Sequence[int]) -> Tensor:
    positions, bits = torch.arange(math.prod(shape), device=seed.device), PRECISION[DType.f32]
    draws: Tensor = _high(_hashed(_hashed(seed, 0), positions.view(shape)), 64 - bits)
    return draws.float() * 2.0**-bits


_LIBRARY.impl(UNIFORM, uniform, "CompositeExplicitAutograd")
torch.library.register_fake(
    UNIFORM, lambda seed, shape: seed.new_empty(shape, dtype=torch.float32), lib=_LIBRARY
)


def _dropout(x: Tensor, probability: float, is_training: bool | None) -> Any:
    if is_training is False or not x.is_floating_point() or probability == 1:
        return NotImplemented
    kept = UNIFORM(torch.randint(1 << 62, (), device=x.device), x.shape) < 1 - probability
    return torch.ops.aten.native_dropout_backward(x, kept, 1 / (1 - probability)), kept


def _region(module: fx.GraphModule, _name: str, *operands: Any) -> Any:
    return module(*operands)


def for_checkpoints(module: fx.GraphModule) -> dict[Any, Callable[..., Any]]:
    """Readies a graph from Dynamo that has a checkpoint, and gives its decompositions.

    Its nested compile regions are inlined, since PyTorch would recompute them with new draws.
    """
    names = {node: getattr(node.target, "__name__", "") for node in compat.all_nodes(module)}
    if "tag_activation_checkpoint" not in names.values():
        return {}
    for node in (node for node, name in names.items() if name == "invoke_subgraph"):
        node.target = _region
        cast(fx.GraphModule, node.graph.owning_module).recompile()
    return {torch.ops.aten.native_dropout.default: _dropout}
