"""How a kernel's work is cut into tasks, which threads claim in runs."""

from __future__ import annotations

from collections.abc import Iterator

from rushlight.ir import sizes
from rushlight.ir.shapes import unflatten
from rushlight.ir.sizes import Shape, Size
from rushlight.targets.cpu.indices import THREADS, Indices
from rushlight.targets.cpu.llvm import Register

_WORTH_SHARING = 1 << 17
"""Less work, in operations on single elements, takes less time than waking the other threads."""
_CLAIMS_PER_THREAD = 4


def sharers(work: Size) -> Size:
    """How many threads share this much work: one, or all. OpenMP pays dearly to resize its team."""
    return 1 + (THREADS - 1) * sizes.clamp(work // _WORTH_SHARING, 0, 1)


class Tasks:
    """A kernel's function is handed a run of tasks. `over` says what they are."""

    def __init__(self, indices: Indices, first: Register, last: Register) -> None:
        self._indices, self._first, self._last = indices, first, last
        self.count: Size = 1
        self.threads: Size = 1
        self.claim: Size = 1
        """How many tasks a thread takes at a time."""

    def over(self, grid: Shape, work: Size, even: bool) -> Iterator[Shape]:
        """Yields a task's place in the grid. `even` tasks are large, and are claimed singly."""
        self.count, self.threads = sizes.product(grid), sharers(work)
        self.claim = 1 if even else sizes.maximum(self.count // (THREADS * _CLAIMS_PER_THREAD), 1)
        indices = self._indices
        for task in indices.builder.loop(self._first, self._last, never_empty=True):
            place = unflatten(indices.bind(task), grid)
            yield tuple(
                0 if extent == 1 else indices.bind(indices.value(at), extent)
                for at, extent in zip(place, grid, strict=True)
            )
