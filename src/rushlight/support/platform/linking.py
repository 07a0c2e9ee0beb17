"""Links object code into this process, with LLVM's JITLink, or with MCJIT where llvmlite lacks it.

Both fill writable pages and then make them executable, so no page is ever both. That is what
macOS requires on Apple silicon.
"""

from __future__ import annotations

import functools
import itertools
import mmap
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from rushlight.support.platform import abi, system

ABI = abi.of(llvm.get_process_triple())
TRIPLE = llvm.get_process_triple() + ABI.in_memory
"""What code must be compiled for, to be linked here."""

_MATHEMATICS = "atan2 ceil cos erf floor fma fmod nearbyint pow rint sin sqrt tan trunc"
C_FUNCTIONS = (
    "memcpy",
    "memmove",
    "memset",
    *(x + f for x in _MATHEMATICS.split() for f in ("", "f")),
)
"""All that generated code may call by name, besides the stack probe of Windows."""
_LIBRARIES_A_LINKER = 16
_LINKERS_OWN_BYTES = 64 << 20
_library_numbers = itertools.count()


class NoRoomForCodeError(MemoryError):
    """The system has no memory for compiled code. Linking may work later."""


def target_machine() -> llvm.TargetMachine:
    """One that compiles quickly, for any processor of this one's architecture."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(TRIPLE)
    return target.create_target_machine(opt=0, reloc="pic", codemodel="small")


def _require_room_for(code: bytes) -> None:
    try:
        mmap.mmap(-1, len(code) + _LINKERS_OWN_BYTES).close()
    except (OSError, MemoryError):
        raise NoRoomForCodeError("there is no memory for the compiled code") from None


@functools.lru_cache(1)
def _jitlink(generation: int) -> Any:
    """A linker keeps 9 kB of each library that it has unloaded, so one serves only a few."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # ORC's older linker maps each section apart, and aborts if two lie over 2 GiB from each other.
    return llvm.create_lljit_compiler(use_jit_link=True)


@functools.cache
def _c_functions() -> dict[str, int]:
    """Left to search, LLVM would take them from whichever of Windows' C runtimes it met first."""
    return {name: system.c_function(name) for name in (*C_FUNCTIONS, "__chkstk")}


class Linked:
    """The addresses of functions in object code, which stays loaded for as long as this lives."""

    def __init__(
        self, code: bytes, names: Sequence[str], imports: Mapping[str, int] | None = None
    ) -> None:
        link = self._by_mcjit if ABI is abi.WINDOWS else self._by_jitlink
        self.addresses = link(code, names, imports or {})

    def _by_jitlink(
        self, code: bytes, names: Sequence[str], imports: Mapping[str, int]
    ) -> list[int]:
        number = next(_library_numbers)
        linker = _jitlink(number // _LIBRARIES_A_LINKER)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol, address in imports.items():
            builder.import_symbol(symbol, address)
        for name in names:
            builder.export_symbol(name)
        try:
            library = builder.link(linker, f"library{number}")
        except RuntimeError:
            _require_room_for(code)  # LLVM gives the cause on standard error alone.
            raise
        # The collector takes a cycle apart in any order, and the linker must go last.
        weakref.finalize(self, lambda _: library.close(), linker).atexit = False
        return [library[name] for name in names]

    def _by_mcjit(self, code: bytes, names: Sequence[str], imports: Mapping[str, int]) -> list[int]:
        _require_room_for(code)  # MCJIT would end the process.
        for symbol, address in {**_c_functions(), **imports}.items():
            llvm.add_symbol(symbol, address)
        empty = llvm.parse_assembly(f'target triple = "{TRIPLE}"')
        # llvmlite's own memory manager keeps the sections in one block, within each other's reach.
        engine = llvm.create_mcjit_compiler(empty, target_machine(), use_lmm=True)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        # The module holds its LLVM context, which must outlive the engine.
        weakref.finalize(self, lambda _: engine.close(), empty).atexit = False
        return [engine.get_function_address(name) for name in names]
