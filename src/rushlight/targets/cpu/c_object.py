"""C export: an object file with a graph's code, its weights and its header's functions."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rushlight.errors import UnsupportedError
from rushlight.ir import Array
from rushlight.ir.effects import Check
from rushlight.loops.program import LoopProgram
from rushlight.runtime.native import ENTRY, ControlWord
from rushlight.runtime.object_code import Interface
from rushlight.targets.cpu.c_header import Api, header
from rushlight.targets.cpu.c_services import SERVICES, write_services
from rushlight.targets.cpu.codegen.assemble import assemble
from rushlight.targets.cpu.codegen.llvm import (
    I1,
    I8,
    I32,
    I64,
    PTR,
    VOID,
    Builder,
    Module,
    Register,
    Type,
)
from rushlight.targets.cpu.entry import generate
from rushlight.targets.cpu.kernels.functions import frame_reader
from rushlight.targets.cpu.machine import Machine
from rushlight.targets.cpu.thread_pool import TICKET_BYTES, word

_ALIGNMENT = 64
_MOST_DATA_BYTES = 15 << 27
"""A program's code and data must lie within 2 GiB of each other."""
_MOST_THREADS = 1024
_MARK = hashlib.sha512(b"The weights follow.").digest()


def standalone(
    program: LoopProgram, machine: Machine, api: Api, weights: Sequence[Array]
) -> tuple[bytearray, str]:
    """The object file and its header.

    LLVM is slow to read large constants, so it is given zeros, which are filled in afterwards.
    It must be told so, or it would fold the loads of them.
    """
    machine = replace(machine, triple=machine.triple.removesuffix(machine.abi.in_memory))
    module, interface = generate(program, machine, for_object_file=True)
    write_services(module, machine.abi)
    arrays = [*api.state, *weights, *interface.constants]
    starts = [0, *itertools.accumulate(x.nbytes + -x.nbytes % _ALIGNMENT for x in arrays)]
    if starts[-1] > _MOST_DATA_BYTES:
        raise UnsupportedError(
            f"the weights take {starts[-1]:,} bytes, and an object file holds {_MOST_DATA_BYTES:,}"
        )
    mark, zeros = f"[{len(_MARK)} x i8]", f"[{starts[-1]} x i8]"
    module.definitions["data"] = (
        f'@"data" = internal externally_initialized constant <{{{mark}, {zeros}}}>'
        f" <{{{mark} {_string(_MARK)}, {zeros} zeroinitializer}}>, align {_ALIGNMENT}"
    )
    _Functions(module, interface, api, starts).write()
    code = bytearray(assemble(module, machine))
    if starts[-1]:
        memory = np.frombuffer(code, np.uint8)[code.index(_MARK) + len(_MARK) :]
        for start, array in zip(starts, arrays, strict=False):
            memory[start : start + array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
    return code, header(api, machine, starts[len(api.state)])


def _string(data: bytes) -> str:
    return 'c"' + "".join(f"\\{byte:02X}" for byte in data) + '"'


class _Functions:
    """Emits the header's functions. `starts` locates the state, weights and constants."""

    def __init__(self, module: Module, interface: Interface, api: Api, starts: list[int]) -> None:
        self._module, self._interface, self._api, self._starts = module, interface, api, starts
        self._sizes = [PTR] * bool(api.sizes)
        addresses = interface.arguments + len(interface.constants) + interface.blocks
        self._control = len(interface.symbols) + 1 + addresses

    def write(self) -> None:
        self._workspace_bytes()
        self._run()
        if self._api.shaped:
            self._output_shapes()
        if self._api.state:
            self._reset()

    def _function(self, name: str, result: Type, *parameters: Type) -> Builder:
        return self._module.function(f"{self._api.prefix}_{name}", result, *parameters, public=True)

    def _text(self, b: Builder, text: str) -> Register:
        name, data = f"text{len(self._module.definitions)}", text.encode(errors="replace") + b"\0"
        definition = f'@"{name}" = private constant [{len(data)} x i8] {_string(data)}'
        self._module.definitions[name] = definition
        return b.symbol(name)

    def _data(self, b: Builder, start: int) -> Register:
        return b.offset(b.symbol("data"), I8, len(_MARK) + start)

    def _check_sizes(self, b: Builder, refusal: Register | None = None) -> None:
        """Where a guard fails, returns `refusal`, or else a message that names the guard."""
        indices = frame_reader(b.parameters[0], tuple(self._api.sizes))
        for constraint, meaning in self._api.guards.items():
            with b.when(indices.value(constraint) < 0):
                message = f"the sizes must have {meaning}"
                b.leave(self._text(b, message) if refusal is None else refusal)

    def _frame(self, b: Builder, threads: Register, addresses: Sequence[Register]) -> Register:
        """Builds the call frame that `runtime.native` describes."""
        interface, api = self._interface, self._api
        sizes = frame_reader(b.parameters[0], tuple(api.sizes))
        count = b.intrinsic("smin", b.intrinsic("smax", threads, 1), _MOST_THREADS)
        words = [*map(sizes.value, interface.symbols), count.cast("zext", I64), *addresses]
        frame = b.allocate(I64, self._control + ControlWord.WORDS)
        for k in range(ControlWord.WORDS):
            b.store(b.constant(I64, 0), word(frame, self._control + k))
        b.store(b.symbol(SERVICES), word(frame, self._control + ControlWord.SERVICES))
        for k, content in enumerate(words):
            b.store(content, word(frame, k))
        return frame

    def _enter(self, frame: Register, arena: Register, capacity: Register) -> Register:
        b = frame.builder
        b.store(arena, word(frame, self._control + ControlWord.ARENA))
        b.store(capacity, word(frame, self._control + ControlWord.CAPACITY))
        return b.call(b.symbol(ENTRY), I64, frame)

    def _needed(self, frame: Register) -> Register:
        """The size of the workspace in bytes, with room to align it."""
        b = frame.builder
        status = self._enter(frame, b.null(), b.constant(I64, 0))
        return b.intrinsic("sadd.sat", -status, TICKET_BYTES)

    def _workspace_bytes(self) -> None:
        b = self._function("workspace_bytes", I64, *self._sizes, I32)
        self._check_sizes(b, b.constant(I64, -1))
        b.finish(self._needed(self._frame(b, b.parameters[-1], [])))

    def _run(self) -> None:
        api, starts, first = self._api, self._starts, len(self._sizes)
        pointers = [PTR] * (len(api.inputs) + len(api.outputs) + bool(api.state))
        b = self._function("run", PTR, *self._sizes, *pointers, PTR, I64, I32)
        *given, workspace, capacity, threads = b.parameters[first:]
        inputs, outputs = given[: len(api.inputs)], given[len(api.inputs) :][: len(api.outputs)]
        held = [self._data(b, start) for start in starts[:-1]]
        held[: len(api.state)] = [b.offset(given[-1], I8, n) for n in starts[: len(api.state)]]
        constants = len(held) - len(self._interface.constants)
        self._check_sizes(b)
        frame = self._frame(b, threads, [*inputs, *held[:constants], *outputs, *held[constants:]])
        needed, is_ours = self._needed(frame), workspace.equals(b.null())
        with b.when(~is_ours & (capacity < needed)):
            b.leave(self._text(b, "the workspace is too small"))
        memory = b.variable(PTR, workspace)
        with b.when(is_ours):
            memory.set(b.effect(PTR, b.invocation("malloc", PTR, needed)))
        start = memory.get()
        with b.when(start.equals(b.null())):
            b.leave(self._text(b, "there is no memory for the workspace"))
        arena = b.offset(start, I8, -start.cast("ptrtoint", I64) & TICKET_BYTES - 1)
        status = self._enter(frame, arena, needed - TICKET_BYTES)
        with b.when(is_ours):
            b.do(b.invocation("free", VOID, start))
        for step, call in self._interface.host_calls.items():
            assert isinstance(call.op, Check)
            with b.when(status.equals(step + 1)):
                b.leave(self._text(b, call.op.message))
        b.finish(b.null())

    def _output_shapes(self) -> None:
        b = self._function("output_shapes", VOID, PTR, PTR)
        sizes = frame_reader(b.parameters[0], tuple(self._api.sizes))
        for k, size in enumerate(n for x in self._api.shaped for n in x.type.shape):
            b.store(sizes.value(size), word(b.parameters[1], k))
        b.finish()

    def _reset(self) -> None:
        b = self._function("reset", VOID, PTR)
        length = b.constant(I64, self._starts[len(self._api.state)])
        operands = b.parameters[0], self._data(b, 0), length, b.constant(I1, 0)
        b.do(b.invocation("llvm.memcpy.p0.p0.i64", VOID, *operands))
        b.finish()
