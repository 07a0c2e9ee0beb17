"""What code must obey on each system. LLVM takes the calling convention, the stack probes and the
object format from the triple."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources


@dataclass(frozen=True, eq=False)
class Abi:
    name: str
    triples: Mapping[str, str]
    """The triple of an object file, for each architecture that the system is supported on."""
    monotonic_clock: int
    """The first argument of `clock_gettime`."""
    link_advice: str
    """What a C program that calls an object file must be linked with."""
    object_attributes: str = ""
    """LLVM's attributes for each function of an object file, for the system's stack walkers."""
    in_memory: str = ""
    """The end of the triple of code that is linked into this process."""
    adapters: str = ""
    """The file of LLVM IR that defines POSIX's functions for threads and time, if they lack."""

    def function(self, posix_name: str) -> str:
        """The symbol of a POSIX function, or of its adapter."""
        return f"{self.name}.{posix_name}" if self.adapters else posix_name

    def adapter_text(self, in_object_file: bool) -> str:
        text = resources.files(__package__).joinpath(self.adapters).read_text("ascii")
        linkage, more = ("internal", self.object_attributes) if in_object_file else ("", "")
        return text.replace("LINKAGE", linkage).replace("ATTRIBUTES", f"nounwind {more}")


LINUX = Abi(
    "linux",
    {"x86_64": "x86_64-unknown-linux-gnu", "aarch64": "aarch64-unknown-linux-gnu"},
    monotonic_clock=1,
    link_advice="Link with -lm -lpthread.",
)
MACOS = Abi(
    "macos",
    {"aarch64": "arm64-apple-macosx12.0.0"},
    monotonic_clock=8,  # CLOCK_UPTIME_RAW, since CLOCK_MONOTONIC has only microseconds.
    link_advice="It needs only libSystem.",
    object_attributes='"frame-pointer"="non-leaf"',
)
WINDOWS = Abi(
    "windows",
    {"x86_64": "x86_64-pc-windows-msvc"},
    monotonic_clock=0,
    link_advice="It needs only the C runtime and kernel32.",
    object_attributes="uwtable",
    in_memory="-elf",  # Windows' calling convention, in the format that LLVM's MCJIT links best.
    adapters="windows.ll",
)
ABIS = {x.name: x for x in (LINUX, MACOS, WINDOWS)}


def of(triple: str) -> Abi:
    return WINDOWS if "-windows" in triple else MACOS if "-apple" in triple else LINUX


def for_the_linker(triple: str) -> str:
    """IR to add to each module. MCJIT reserves memory before it knows of the GOT entries that its
    stubs need, so a section that is counted and never loaded keeps room for them."""
    is_for_mcjit = triple.endswith(WINDOWS.in_memory)
    return '\n@room = private global [1024 x i8] zeroinitializer, section ".room"' * is_for_mcjit
