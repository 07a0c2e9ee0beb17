"""Memory for a call's intermediate buffers. It is reused, since fresh pages are slow to touch."""

import numpy as np

from rushlight.ir.sizes import evaluate
from rushlight.ir.types import Array, TensorType

_ALIGNMENT = 4096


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


def aligned(type: TensorType) -> Array:
    """New memory for a tensor of fixed size, which starts on a cache line."""
    size = evaluate(type.count, {}) * type.dtype.bytes
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]
