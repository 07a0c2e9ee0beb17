"""What a collective does, for the targets that have collectives of their own.

One process is traced, and the program is taken to be SPMD: every other rank does the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from rushlight.ir.effects import CustomOp

Groups: TypeAlias = tuple[tuple[int, ...], ...]
"""Replica groups: each of the world's ranks is in one, and they are all of one size."""
Kind: TypeAlias = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "rotate"
]


@dataclass(frozen=True)
class Exchange:
    """What happens to each tensor. Tensors are split and joined along their first axis."""

    kind: Kind
    groups: Groups
    reduction: str = ""
    """A combiner, or "xor" or "mean"."""
    peer: int = 0
    """A broadcast's source within its group, or how far along its group a rotation sends."""


@dataclass(frozen=True)
class Collective(CustomOp):
    exchange: Exchange | str
    """The exchange, or else why the call is not one."""


def replica_groups(group: Sequence[int], world: int) -> Groups | None:
    """The shifted copies of a group that tile the world, as along an axis of a device mesh."""
    offsets, left, groups = [rank - min(group) for rank in group], set(range(world)), []
    for first in range(world):
        if first in left:
            groups.append(tuple(first + offset for offset in offsets))
            if not left.issuperset(groups[-1]):
                return None
            left.difference_update(groups[-1])
    return tuple(groups) if tuple(group) in groups else None
