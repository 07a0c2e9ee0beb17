"""A processor as data: its features, vector width and cache. One code generator serves them all."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

from rushlight.errors import InputError
from rushlight.ir import DType
from rushlight.support.platform import abi, linking, system
from rushlight.support.platform.abi import Abi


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

    def has(self, feature: str) -> bool:
        """Whether it has a feature, by LLVM's name. A named processor has those in `_FAMILIES`."""
        return f"+{feature}" in self.features.split(",")

    @property
    def converts_float16(self) -> bool:
        """Whether it has float16 conversions. On x86 they are F16C, which came after AVX."""
        return not self.triple.startswith("x86") or self.has("f16c")

    @property
    def abi(self) -> Abi:
        return abi.of(self.triple)


_USUAL_L2_BYTES = 512 << 10
_X86, _ARM = "x86_64", "aarch64"
_AVX2 = "+avx,+avx2,+fma,+f16c"
_AVX512 = _AVX2 + ",+avx512f,+avx512vl,+avx512bw,+avx512dq"
_VNNI, _DOT = _AVX512 + ",+avx512vnni", "+neon,+dotprod"
_FAMILIES = {
    "x86-64-v2": (_X86, "+ssse3", 16, 16, 256 << 10, 128),
    "x86-64-v3 haswell skylake": (_X86, _AVX2, 32, 16, 256 << 10, 32),
    "znver2 znver3": (_X86, _AVX2, 32, 16, 512 << 10, 32),
    "alderlake": (_X86, _AVX2 + ",+avxvnni", 32, 16, 512 << 10, 32),
    "x86-64-v4 skylake-avx512": (_X86, _AVX512, 64, 32, 1 << 20, 8),
    "icelake-server sapphirerapids": (_X86, _VNNI, 64, 32, 1 << 20, 8),
    "znver4 znver5": (_X86, _VNNI + ",+avx512bf16,+sse4a", 64, 32, 1 << 20, 8),
    "cortex-a53 cortex-a72": (_ARM, "+neon", 16, 32, 1 << 18, 128),
    "cortex-a55 cortex-a76 cortex-a78": (_ARM, _DOT, 16, 32, 1 << 18, 128),
    "neoverse-n1": (_ARM, _DOT, 16, 32, 1 << 20, 128),
    "neoverse-n2 neoverse-v1 neoverse-v2": (_ARM, _DOT + ",+i8mm,+bf16,+sve", 16, 32, 1 << 20, 128),
    "apple-m1": (_ARM, _DOT, 16, 32, 3 << 20, 128),
    "apple-m2 apple-m3 apple-m4": (_ARM, _DOT + ",+i8mm,+bf16", 16, 32, 2 << 20, 128),
}
"""Processors by LLVM's names. LLVM cannot be queried about one, and aborts on some unknown ones."""


def named(name: str) -> Machine:
    """A processor, such as "znver3"; or that and a system, such as "znver3-windows"."""
    cpu, _, suffix = name.rpartition("-")
    cpu, wanted = (cpu, abi.ABIS[suffix]) if suffix in abi.ABIS else (name, None)
    family = next((x for names, x in _FAMILIES.items() if cpu in names.split()), None)
    if family is None:
        raise InputError(
            f"unknown cpu {name!r}; those known are {', '.join(' '.join(_FAMILIES).split())}."
            f" A name may end in a system: {', '.join(f'-{x}' for x in abi.ABIS)}"
        )
    architecture, features, *facts = family
    chosen = wanted or _usual_abi(cpu, architecture)
    if architecture not in chosen.triples:
        raise InputError(f"cpu {name!r}: Rushlight writes no {architecture} code for {chosen.name}")
    return Machine(chosen.triples[architecture] + chosen.in_memory, cpu, features, *facts)


def _usual_abi(cpu: str, architecture: str) -> Abi:
    if cpu.startswith("apple-"):
        return abi.MACOS
    return abi.WINDOWS if linking.ABI is abi.WINDOWS and architecture == _X86 else abi.LINUX


@functools.cache
def host() -> Machine:
    triple, features = linking.TRIPLE, llvm.get_host_cpu_features()
    if not triple.startswith("x86"):
        features.update(dict.fromkeys(["neon", *system.arm_features()], True))
    if features.get("avx512vl"):
        vector_bytes, registers, masked = 64, 32, 8
    elif features.get("avx"):
        vector_bytes, registers, masked = 32, 16, 32
    else:
        vector_bytes, registers, masked = 16, 16 if triple.startswith("x86") else 32, 128
    cpu, l2_bytes = llvm.get_host_cpu_name(), system.l2_bytes() or _USUAL_L2_BYTES
    return Machine(triple, cpu, features.flatten(), vector_bytes, registers, l2_bytes, masked)
