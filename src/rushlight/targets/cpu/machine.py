"""What the generators need to know of a processor. It is data, so that they all share one."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from rushlight.ir.types import DType


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    """How many vector registers there are."""
    l2_bytes: int
    narrowest_masked: int
    """The fewest bits that an element can have for a masked load or store to be one instruction."""

    def lanes(self, dtype: DType = DType.f32) -> int:
        return self.vector_bytes // dtype.bytes

    @property
    def tile(self) -> tuple[int, int]:
        """The rows, and the vectors in each, that a matrix product keeps in registers."""
        return 6, self.registers // 8


def _l2_bytes() -> int:
    try:
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip()
        return int(text[:-1]) << {"K": 10, "M": 20}[text[-1]]
    except (OSError, ValueError, LookupError):
        return 512 << 10


@functools.cache
def host() -> Machine:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if features.get("avx512vl"):
        vector_bytes, registers, masked = 64, 32, 8
    elif features.get("avx"):
        vector_bytes, registers, masked = 32, 16, 32
    else:
        vector_bytes, registers, masked = 16, 16 if triple.startswith("x86") else 32, 128
    cpu = llvm.get_host_cpu_name()
    return Machine(triple, cpu, features.flatten(), vector_bytes, registers, _l2_bytes(), masked)
