"""Links a graph's object code and calls it, with the GIL released.

    i64 rushlight_run(i64* frame, i8* arena, i64 capacity, parallel, call_extern, observer)

The frame holds the sizes, the number of threads, the addresses of the arguments and then of the
constants, and a spare word for each block of the arena. The result is 0; or the number of a step
that failed, plus one; or, before anything has run, minus the capacity that the arena must have.
If `parallel` is null, it starts threads of its own. The observer, unless it is null, is told of
each step as it is reached.
"""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from rushlight.ir.effects import Check, Extern
from rushlight.ir.sizes import Shape, Symbol
from rushlight.ir.types import Array, TensorType
from rushlight.runtime import arena, threads
from rushlight.runtime.program import array_at, call_extern

ENTRY = "rushlight_run"
_Word, _Pointer = ctypes.c_int64, ctypes.c_void_p
_CallExtern = ctypes.CFUNCTYPE(_Word, ctypes.POINTER(_Word), _Word)
_Observer = ctypes.CFUNCTYPE(None, _Word)
_Entry = ctypes.CFUNCTYPE(_Word, _Pointer, _Pointer, _Word, _Pointer, _Pointer, _Pointer)
_LIBRARIES_A_LINKER = 16
_library_numbers = itertools.count()


@dataclass(frozen=True)
class Operand:
    slot: int
    type: TensorType
    strides: Shape


@dataclass(frozen=True)
class HostCall:
    op: Check | Extern
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]


@dataclass(frozen=True)
class Interface:
    """What the caller of a graph's object code must know."""

    symbols: tuple[Symbol, ...]
    constants: tuple[Array, ...]
    blocks: int
    host_calls: Mapping[int, HostCall]


@dataclass(frozen=True)
class Run:
    """One call's sizes, and the time that each step took."""

    sizes: dict[Symbol, int]
    seconds: list[float]


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    """A linker keeps 9 kB of each library that it has unloaded, so one serves only a few."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps each section apart, and aborts if two lie over 2 GiB from each other.
    return llvm.create_lljit_compiler(use_jit_link=True)


class Linked:
    """The address of a symbol in some object code, which stays loaded for as long as this lives."""

    def __init__(self, code: bytes, name: str) -> None:
        number = next(_library_numbers)
        linker = _linker(number // _LIBRARIES_A_LINKER)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        library = builder.export_symbol(name).link(linker, f"library{number}")
        self.address: int = library[name]
        # The collector takes a cycle apart in any order, and the linker must go last.
        weakref.finalize(self, lambda _: library.close(), linker).atexit = False


class NativeProgram:
    def __init__(self, code: bytes, interface: Interface) -> None:
        self.symbols, self._host_calls = interface.symbols, interface.host_calls
        self.parts = code, interface
        self.log: list[Run] | None = None
        """While this is a list, each call is timed."""
        self._library = Linked(code, ENTRY)
        self._entry = _Entry(self._library.address)
        self._constants = [np.ascontiguousarray(constant) for constant in interface.constants]
        self._tail = [constant.ctypes.data for constant in self._constants] + [0] * interface.blocks
        self._raised = threading.local()
        self._callback = _CallExtern(functools.partial(_call_extern, interface, self._raised))
        self._callback_address = ctypes.cast(self._callback, _Pointer).value

    def _timed(self, sizes: Sequence[int], addresses: Sequence[int], thread_count: int) -> Run:
        starts: dict[int, float] = {}

        def observe(step: int) -> None:
            starts.setdefault(step, time.perf_counter())

        self.run(sizes, addresses, thread_count, _Observer(observe))
        times = [*starts.values(), time.perf_counter()]
        seconds = [end - start for start, end in itertools.pairwise(times)]
        return Run(dict(zip(self.symbols, sizes, strict=True)), seconds)

    def run(
        self,
        sizes: Sequence[int],
        addresses: Sequence[int],
        thread_count: int,
        observer: Any = None,
    ) -> None:
        if self.log is not None and observer is None:
            return self.log.append(self._timed(sizes, addresses, thread_count))
        parallel = threads.team()
        frame = array.array("q", [*sizes, thread_count, *addresses, *self._tail])
        start, memory = frame.buffer_info()[0], arena.borrow()
        try:
            while (
                status := self._entry(
                    start,
                    memory.address,
                    memory.capacity,
                    parallel,
                    self._callback_address,
                    observer,
                )
            ) < 0:
                memory.grow(-status)
        finally:
            arena.give_back(memory)
        if status:
            op = self._host_calls[status - 1].op
            raise op.error(op.message) if isinstance(op, Check) else vars(self._raised).pop("error")


def _call_extern(interface: Interface, raised: threading.local, frame: Any, step: int) -> int:
    try:
        call = interface.host_calls[step]
        assert isinstance(call.op, Extern)
        sizes = {symbol: frame[k] for k, symbol in enumerate(interface.symbols)}
        operands, targets = (
            [array_at(frame[x.slot], x.type, x.strides, sizes) for x in side]
            for side in (call.operands, call.results)
        )
        call_extern(call.op, operands, targets)
    except BaseException as error:  # Nothing may unwind through the native frames.
        raised.error = error
        return 1
    return 0
