"""Memory for a call's intermediate buffers. It is reused, since fresh pages are slow to touch."""

import itertools
from collections.abc import Sequence

import numpy as np

from rushlight.ir import Array, TensorType
from rushlight.ir.sizes import evaluate

_ALIGNMENT = 4096
ALWAYS_FRESH_BYTES = 32 << 20
"""malloc never reuses a block of this size."""


class Arena:
    __slots__ = ("_memory", "address", "capacity")

    def __init__(self) -> None:
        self.address = self.capacity = 0
        self._memory: object = None

    def grow(self, capacity: int) -> None:
        """Raises MemoryError if there is no room. The contents are lost."""
        self.address, self.capacity, self._memory = 0, 0, None
        memory = np.empty(min(capacity + _ALIGNMENT, np.iinfo(np.intp).max), np.uint8)
        self.address = -(-memory.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        self.capacity, self._memory = capacity, memory


_idle: list[Arena] = []


def borrow() -> Arena:
    """An arena that no other call is using. All compiled graphs share the idle ones."""
    try:
        return _idle.pop()
    except IndexError:
        return Arena()


give_back = _idle.append
release = _idle.clear


def aligned(types: Sequence[TensorType]) -> list[Array]:
    """New memory for tensors of fixed sizes, each on a cache line.

    It is one block of the host's, for which NumPy asks for huge pages, which are quicker to touch.
    """
    lengths = [evaluate(type.count, {}) * type.dtype.bytes for type in types]
    starts = [0, *itertools.accumulate(length + -length % 64 for length in lengths)]
    memory = np.empty(starts[-1] + 64, np.uint8)
    memory = memory[-memory.ctypes.data % 64 :]
    pieces = zip(starts, lengths, types, strict=False)
    return [
        memory[start : start + n]
        .view(type.dtype.numpy)
        .reshape([evaluate(x, {}) for x in type.shape])
        for start, n, type in pieces
    ]
