"""How a kernel's work is cut into tasks, which the thread pool's workers claim in chunks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rushlight.ir import Shape, Size, sizes
from rushlight.ir.pointwise import FUNCTIONS
from rushlight.ir.shapes import unflatten
from rushlight.loops.expressions import Apply, Expression, Search, walk
from rushlight.targets.cpu.codegen.indices import THREADS, Indices
from rushlight.targets.cpu.codegen.llvm import I64, Register

_WORTH_A_THREAD = 1 << 15
"""Less work, in operations on single elements, takes less time than handing it to a thread."""
_CHUNK_WORK = 1 << 17
_TASKS_A_THREAD = 4
_SEARCH_WORK, COSTLY_WORK = 50, 12


def work_of(roots: Iterable[Expression]) -> int:
    """The work of evaluating some expressions at one point."""

    def work(node: Expression) -> int:
        if isinstance(node, Apply) and node.function in FUNCTIONS:
            return COSTLY_WORK if FUNCTIONS[node.function].costly else 1
        return _SEARCH_WORK if isinstance(node, Search) else 1

    return sum(map(work, walk(roots)))


def threads_for(work: Size) -> Size:
    """How many threads share this much work."""
    return sizes.minimum(sizes.maximum(work // _WORTH_A_THREAD, 1), THREADS)


def tasks_to_balance(threads: Size) -> Size:
    """Enough tasks for stealing to even out cores of unequal speed. Two threads need few: they
    lose less by an odd task than by small ones."""
    return _TASKS_A_THREAD * (threads - 2)


class Tasks:
    """The tasks of a kernel, whose function is called with a range of them. `over` defines them."""

    def __init__(self, indices: Indices, first: Register, last: Register, tag: Register) -> None:
        self._indices, self._first, self._last, self._tag = indices, first, last, tag
        self.count: Size = 1
        self.threads: Size = 1
        self.chunk: Size = 1
        """How many tasks a worker claims at a time."""
        self.current: Size = 0

    def over(self, grid: Shape, work: Size) -> Iterator[Shape]:
        """Yields a task's place in the grid."""
        self.count, self.threads = sizes.product(grid), threads_for(work)
        self.chunk = sizes.maximum(self.count // sizes.maximum(work // _CHUNK_WORK, 1), 1)
        indices = self._indices
        for task in indices.builder.loop(self._first, self._last, never_empty=True):
            self.current = indices.bind(task)
            yield tuple(
                0 if extent == 1 else indices.bind(indices.value(at), extent)
                for at, extent in zip(unflatten(self.current, grid), grid, strict=True)
            )

    def unless_cached(self, number: Size) -> Iterator[None]:
        """Runs the body unless this worker's last task left block `number` in its scratch."""
        b, wanted = self._indices.builder, self._indices.value(number)
        with b.when(b.load(I64, self._tag).differs(wanted)):
            b.store(wanted, self._tag)
            yield
