"""The lazy device's tape, which holds the ops recorded and not yet run, and the memory that they
will run on. `Recording.cache_key` is the cache key under which steps.py finds compiled code."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.lazy.plans import Layout, Plan
from rushlight.frontend.torch.tensors import strided_view, to_array
from rushlight.frontend.torch.trace.calls import Meta
from rushlight.ir import Array, SourceLocation
from rushlight.runtime.buffers import Buffer

FIRST_LIMIT, _LAST_LIMIT = 1 << 10, 1 << 15
_LONGEST_SWEEP_TURN = 64


class Owner:
    """Keeps a cell live. Only the user's tensors hold it, so it dies with the last of them."""

    __slots__ = ("__weakref__",)


class Cell:
    """The memory that a tensor shares with its views."""

    __slots__ = ("buffer", "data", "error", "is_weight", "met_in", "owner", "read_in", "written_in")

    def __init__(self, owner: Owner, data: torch.Tensor | None, step: int = -1) -> None:
        self.owner = weakref.ref(owner)
        self.data = data
        """The dense value before the tape. None until the op that makes it has run, and while only
        `buffer` has it."""
        self.buffer: Buffer | None = None
        """The same value, in the memory of another package's target."""
        self.is_weight = False
        self.error: BaseException | None = None
        self.read_in = self.written_in = step
        """The numbers of the last tapes that read the cell and that changed it."""
        self.met_in = -1
        """That of the first tape since `mark_step` that ran early, and took the cell or made it."""

    def is_live(self) -> bool:
        return self.owner() is not None

    @property
    def has_value(self) -> bool:
        return self.data is not None or self.buffer is not None


class Place:
    """The whole of a cell, or the view that a plan makes of another place."""

    __slots__ = ("cell", "depth", "layout", "offset", "parent", "plan")

    def __init__(
        self, cell: Cell, layout: Layout, parent: Place | None = None, plan: Plan | None = None
    ) -> None:
        self.cell, self.layout, self.parent = cell, layout, parent
        self.plan = plan
        self.depth: int = parent.depth + 1 if parent else 0
        self.offset: Any = plan.offset if plan else 0
        if parent and parent.offset:
            self.offset += parent.offset * parent.meta.dtype.itemsize // layout.meta.dtype.itemsize

    @property
    def meta(self) -> Meta:
        return self.layout.meta

    @property
    def root(self) -> Place:
        return self.parent.root if self.parent else self

    def within(self, root: Place) -> Place:
        """This view, taken of the cell of `root` instead."""
        if self.parent is None:
            return root
        return Place(root.cell, self.layout, self.parent.within(root), self.plan)

    def real(self) -> torch.Tensor:
        """The place as an ordinary tensor, which shares the cell's data."""
        if self.cell.data is None:
            assert self.cell.buffer is not None
            root: Any = self.root.meta
            data = compat.empty_strided(root.shape, root.strides, root.dtype)
            to_array(data)[...] = self.cell.buffer.on_host()
            self.cell.data = data
        x: Any = self.meta  # Its sizes are integers once it has data.
        return strided_view(self.cell.data, x.dtype, x.shape, x.strides, self.offset, x.math_bits)


@dataclass(eq=False, slots=True)
class Entry:
    plan: Plan
    operands: Sequence[Place]
    made: Sequence[Place]
    floats: Sequence[float]
    seed: int | None
    line: tuple[str, int]

    @property
    def changed(self) -> Sequence[Place]:
        changed = list(self.made)
        for k in self.plan.written:
            changed.append(self.operands[k].root)
        return changed

    @property
    def source(self) -> SourceLocation:
        return SourceLocation(*self.line, str(self.plan.template.op).removesuffix(".default"))


class Recording:
    """The part of a tape that the wanted cells need, after dead code elimination."""

    def __init__(
        self,
        tape: Sequence[Entry],
        is_wanted: Callable[[Cell], bool],
        also: Sequence[Place] = (),
        takes_zeros: Callable[[Place], bool] = lambda _: False,
    ) -> None:
        """`also` are places that should be among its nodes, even if no entry reads them.

        A wanted tensor that starts as `zeros_like` and is then written to is an input, if it
        `takes_zeros` for it. An optimiser makes its state so, and its first step is then like the
        rest.
        """
        self.entries, wanted = _needed(tape, is_wanted)
        self.zeros: dict[Place, None] = {}
        """The inputs that have no data yet, and start as zeros."""
        self.inputs: list[Place] = []
        self.nodes: list[Entry | Place] = []
        """Each input, view and entry, in order of use."""
        self._numbers: dict[Place, int] = {}
        self._key: list[Plan | Layout | int] = []
        numbers, key = self._numbers, self._key
        for entry in self.entries:
            if (
                entry.plan.makes_zeros
                and takes_zeros(entry.made[0])
                and wanted.get(entry.made[0], entry) is not entry
            ):
                self.zeros[entry.made[0]] = None
                continue
            for place in entry.operands:
                key.append(numbers[place] if place in numbers else self._number(place))
            key.append(entry.plan)
            self.nodes.append(entry)
            for place in entry.made:
                numbers[place] = len(numbers)
        for place in also:
            if place not in numbers:
                self._number(place)
        self.ending = tuple(map(numbers.__getitem__, wanted))
        self.outputs = [x for x in wanted if not x.cell.has_value and x not in self.zeros]
        self.updated = [x for x in wanted if x.cell.has_value]

    @functools.cached_property
    def floats(self) -> Array:
        return np.array([x for entry in self.entries for x in entry.floats], np.float64)

    @property
    def has_effects(self) -> bool:
        """Whether running the recording does more than make new tensors."""
        return bool(self.updated) or any(entry.plan.must_run for entry in self.entries)

    def _number(self, place: Place) -> int:
        """Add an input or a view that no earlier node reads."""
        numbers, parent = self._numbers, place.parent
        if parent and place.plan:
            self._key += numbers[parent] if parent in numbers else self._number(parent), place.plan
        else:
            self._key.append(place.layout)
            self.inputs.append(place)
        self.nodes.append(place)
        numbers[place] = number = len(numbers)
        return number

    def reads(self, node: Entry | Place) -> tuple[int, ...]:
        """The numbers of the places that a node reads."""
        places = node.operands if isinstance(node, Entry) else [node.parent] if node.parent else []
        return tuple(map(self._numbers.__getitem__, places))

    def cache_key(self) -> tuple[Any, ...]:
        """The cache key, which is equal for recordings that differ only in data, floats and seeds.

        It lists the nodes in postfix form: each plan follows the numbers of the places it reads.
        """
        return *self._key, self.ending


def _needed(
    tape: Sequence[Entry], is_wanted: Callable[[Cell], bool]
) -> tuple[list[Entry], dict[Place, Entry]]:
    """The entries that the wanted cells need, and the last to change each of those cells."""
    entries, wanted, needed = list[Entry](), dict[Place, Entry](), set[Cell]()
    for entry in reversed(tape):
        kept = entry.plan.must_run
        for place in entry.changed if entry.plan.written else entry.made:
            if is_wanted(place.cell):
                kept = True
                wanted.setdefault(place, entry)
            elif place.cell in needed:
                kept = True
        if kept:
            entries.append(entry)
            for place in entry.operands:
                needed.add(place.cell)
    return entries[::-1], wanted


def next_cut(tape: Sequence[Entry]) -> tuple[int, bool]:
    """At what length a long tape should next be looked at, and whether it should then be run.

    A loop is cut after a whole number of turns, so that each piece is the same step.
    """
    plans, length = [entry.plan.form for entry in reversed(tape)], len(tape)
    borders = [0] * (length + 1)
    for end in range(1, length):
        border = borders[end]
        while border and plans[border] is not plans[end]:
            border = borders[border]
        borders[end + 1] = border + (plans[border] is plans[end])
    tail = length * 3 // 4
    period = tail - borders[tail]
    # The layers of a model repeat too, so a short tape must repeat often to be taken for a loop.
    repeats = length // period * length >= _LAST_LIMIT
    if repeats and (length >= _LAST_LIMIT or not _is_sweep(tape, period)):
        return length + -length % period, True
    return 2 * length, False


def _is_sweep(tape: Sequence[Entry], period: int) -> bool:
    """Whether a loop goes over existing tensors of several sizes, as an optimiser's does.

    Such a loop ends by itself, and its pieces would differ in their sizes, so each would compile.
    """
    half = len(tape) // 2
    pairs = zip(tape[half:], tape[half + period :], strict=False)
    if period > _LONGEST_SWEEP_TURN or all(x.plan is y.plan for x, y in pairs):
        return False
    early, late = (
        {x.cell for e in part for x in e.operands} for part in (tape[:half], tape[half:])
    )
    visited = sum(cell.has_value and cell.is_live() for cell in late - early)
    return 2 * visited >= half // period
