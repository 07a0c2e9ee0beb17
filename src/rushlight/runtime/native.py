"""Links a graph's object code and calls it, with the GIL released.

    i64 rushlight_run(i64* frame)

The frame holds the sizes, the number of threads, the addresses of the arguments and then of the
constants, a spare word for each block of the arena, and the words of `ControlWord`.

The code never calls Python, since an exception could not unwind through it. It returns, and a
further call with the same frame goes on from there. The result is:

- 0 at the end;
- a step's number plus one, at a check that fails, an extern call or a turnover of memory;
- `PAUSED` when it has run for a while, so that Python can run its signal handlers;
- or, before anything has run, minus the capacity that the arena must have.
"""

from __future__ import annotations

import array
import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from struct import Struct
from typing import Any

import numpy as np

from rushlight.ir import Symbol
from rushlight.ir.effects import Check, Turnover
from rushlight.runtime import arena, threads
from rushlight.runtime.compiled import CompiledGraph, Outputs
from rushlight.runtime.devices import HOST
from rushlight.runtime.object_code import HostCall, Interface, pack
from rushlight.support.platform.linking import Linked

ENTRY = "rushlight_run"
PAUSED = 1 << 62
_PATIENCE_NANOSECONDS = 200_000_000
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64)
"""It declares no parameter, since converting one would take longer than the call."""


class ControlWord(IntEnum):
    """The last words of the frame. With zeros up to the arena, a call starts afresh and never
    pauses."""

    STEP = 0
    """The step to go on from."""
    TASKS_DONE = 1
    """How many of that step's tasks have been done."""
    PATIENCE = 2
    """The nanoseconds after which the code pauses."""
    TIMES = 3
    """The address of the words for timing, if any: when the current step began, its number, and
    then for each step the nanoseconds spent in it and how often it has run."""
    ARENA = 4
    CAPACITY = 5
    SERVICES = 6
    """The address of a table of `threads.Service`. The code names no function of the system's."""
    WORDS = 7


@dataclass(frozen=True)
class Run:
    """One call's sizes, the time that each step took, and how often it ran."""

    sizes: dict[Symbol, int]
    seconds: list[float]
    turns: list[int]


class NativeGraph(CompiledGraph):
    def __init__(self, code: bytes, interface: Interface) -> None:
        self.symbols, self._host_calls = interface.symbols, interface.host_calls
        self.parts = code, interface
        self.log: list[Run] | None = None
        """While this is a list, each call is timed."""
        ops = (call.op for call in interface.host_calls.values())
        self._allocated_late = {k for op in ops if isinstance(op, Turnover) for k in op.needed}
        self._library = Linked(code, [ENTRY])
        self._entry = _Entry(*self._library.addresses)
        self._constants = [np.ascontiguousarray(constant) for constant in interface.constants]
        tail = [constant.ctypes.data for constant in self._constants] + [0] * interface.blocks
        tail += [
            _PATIENCE_NANOSECONDS * (k == ControlWord.PATIENCE) for k in range(ControlWord.ARENA)
        ]
        given = len(self.symbols) + 1 + interface.arguments
        self._tail = array.array("q", tail).tobytes()
        layout = Struct(f"{given}q{len(self._tail)}s{ControlWord.WORDS - ControlWord.ARENA}q")
        self._pack = layout.pack
        self._frame = (ctypes.c_int64 * (layout.size // 8)).from_buffer_copy

    def object_code(self) -> bytes:
        return pack(*self.parts)

    def run(self, sizes: Sequence[int], addresses: Sequence[int], thread_count: int) -> None:
        """Most calls end at their first return, and those need no generator."""
        count, services = threads.services(thread_count)
        memory = arena.borrow()
        try:
            control = self._tail, memory.address, memory.capacity, services
            frame = self._frame(self._pack(*sizes, count, *addresses, *control))
            if (status := self._entry(frame) if self.log is None else None) != 0:
                for _ in self._rest(frame, memory, thread_count, status):
                    pass
        finally:
            arena.give_back(memory)

    def run_lean(
        self, sizes: Sequence[int], inputs: list[Any], outputs: Outputs, thread_count: int
    ) -> list[Any]:
        count, first = len(inputs), len(sizes) + 1
        fresh: list[Any] = [None] * len(outputs.allocators)
        addresses = [*map(outputs.address, inputs), *[0] * len(fresh)]
        frame = self._frame(self._pack(*sizes, thread_count, *addresses, self._tail, 0, 0, 0))

        def turn_over(op: Turnover) -> None:
            for k in op.freed:
                inputs[k] = None
            for k in op.needed:
                fresh[k - count] = tensor = outputs.allocators[k - count]()
                frame[first + k] = outputs.address(tensor)

        turn_over(Turnover((), tuple({*range(count, len(addresses))} - self._allocated_late)))
        memory = arena.borrow()
        try:
            for op in self._rest(frame, memory, thread_count):
                if op is not None:
                    turn_over(op)
        finally:
            arena.give_back(memory)
        return fresh

    def run_pausing(
        self, sizes: Sequence[int], addresses: Sequence[int], thread_count: int
    ) -> Iterator[None]:
        """Yields at each pause and after each extern call, where no input is half written."""
        frame = self._frame(self._pack(*sizes, thread_count, *addresses, self._tail, 0, 0, 0))
        memory = arena.borrow()
        try:
            yield from (None for _ in self._rest(frame, memory, thread_count))
        finally:
            arena.give_back(memory)

    def _rest(
        self, frame: Any, memory: arena.Arena, thread_count: int, status: int | None = None
    ) -> Iterator[Turnover | None]:
        """Goes on from what the code has returned; or starts it, if it has not been called yet."""
        log = self.log if status is None else None
        if log is not None:
            times = array.array("q", [0, 0] * (self.parts[1].steps + 2))
            frame[ControlWord.TIMES - ControlWord.WORDS] = times.buffer_info()[0]
        while status != 0:
            if status == PAUSED:
                yield None
            elif status and status < 0:
                memory.grow(-status)
            elif status:
                self._on_host(call := self._host_calls[status - 1], frame)
                frame[ControlWord.STEP - ControlWord.WORDS] = status
                yield call.op if isinstance(call.op, Turnover) else None
            # An extern op may have forked, and the child has other threads.
            frame[len(self.symbols)], services = threads.services(thread_count)
            frame[ControlWord.ARENA - ControlWord.WORDS :] = (
                memory.address,
                memory.capacity,
                services,
            )
            status = self._entry(frame)
        if log is not None:
            times[2 * times[1] + 2] += threads.now() - times[0]
            seconds, turns = [x / 1e9 for x in times[2:-2:2]], [*times[3:-2:2]]
            log.append(Run(dict(zip(self.symbols, frame, strict=False)), seconds, turns))

    def _on_host(self, call: HostCall, frame: Sequence[int]) -> None:
        if isinstance(call.op, Check):
            raise call.op.error(call.op.message)
        if isinstance(call.op, Turnover):
            return
        sizes = dict(zip(self.symbols, frame, strict=False))
        sides = (
            [(frame[x.slot], x.type, x.strides) for x in y] for y in (call.operands, call.results)
        )
        HOST.call_extern(call.op, next(sides), next(sides), sizes)
