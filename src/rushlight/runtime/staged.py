"""Runs a graph in which data decides a size, or what runs next, as a series of compiled pieces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from rushlight.ir import Node, Shape, Size, SourceLocation, Symbol, Value
from rushlight.ir.effects import Extern
from rushlight.ir.shapes import dense_strides
from rushlight.ir.sizes import evaluate
from rushlight.runtime.buffers import BufferDevice
from rushlight.runtime.compiled import Allocate, CompiledGraph, check_preconditions
from rushlight.runtime.devices import Address, Device


@dataclass
class Frame:
    """One call's sizes, and where its values lie."""

    sizes: dict[Symbol, int]
    addresses: dict[Value, Address]
    threads: int
    device: Device
    _owned: dict[Value, object] = field(default_factory=dict)

    def allocate(self, values: Sequence[Value]) -> list[int]:
        counts = (evaluate(x.type.count, self.sizes) * x.dtype.bytes for x in values)
        blocks = [*map(self.device.allocate, counts)]
        self._owned.update(zip(values, blocks, strict=True))
        return [address for address, _ in blocks]

    def free(self, values: Sequence[Value]) -> None:
        for value in values:
            if self._owned.pop(value, None) is not None:
                del self.addresses[value]  # On a GPU, an address keeps its memory alive.

    def of(self, values: Sequence[Value]) -> list[int]:
        return [self.addresses[value] for value in values]

    def number(self, value: Value, address: int | None = None) -> int:
        at = self.addresses[value] if address is None else address
        return self.device.read_scalar(at, value.type)


@dataclass(frozen=True)
class Code:
    """A compiled piece or region, whose preconditions are checked only if it comes to run."""

    program: CompiledGraph
    preconditions: Mapping[Size, Node]

    def check(self, frame: Frame) -> None:
        check_preconditions(self.preconditions, frame.sizes)

    def run(self, frame: Frame, addresses: Sequence[int]) -> None:
        self.program.run([frame.sizes[s] for s in self.program.symbols], addresses, frame.threads)


@dataclass(frozen=True)
class Compute:
    code: Code
    reads: Sequence[Value]
    makes: Sequence[Value]

    def run(self, frame: Frame) -> None:
        self.code.check(frame)
        made = frame.allocate(self.makes)
        self.code.run(frame, frame.of(self.reads) + made)
        frame.addresses.update(zip(self.makes, made, strict=True))


@dataclass(frozen=True)
class ExternCall:
    op: Extern
    reads: Sequence[tuple[Value, Shape]]
    """Each operand, with its strides."""
    makes: Sequence[Value]

    def run(self, frame: Frame) -> None:
        frame.addresses.update(zip(self.makes, frame.allocate(self.makes), strict=True))
        sides = self.reads, [(x, dense_strides(x.shape)) for x in self.makes]
        operands, results = ([(frame.addresses[x], x.type, y) for x, y in side] for side in sides)
        frame.device.call_extern(self.op, operands, results, frame.sizes)


@dataclass(frozen=True)
class Share:
    """Gives each of the caller's tensors one buffer, so that it is sent once for all the pieces."""

    device: BufferDevice
    reads: Sequence[tuple[Value, Shape]]

    def run(self, frame: Frame) -> None:
        for x, strides in self.reads:
            frame.addresses[x] = self.device.at(frame.addresses[x], x.type, strides, frame.sizes)


@dataclass(frozen=True)
class Define:
    symbol: Symbol
    value: Value
    source: SourceLocation | None

    def run(self, frame: Frame) -> None:
        symbol, number = self.symbol, frame.number(self.value)
        if not symbol.low <= number <= symbol.high:
            where = f" at {self.source}" if self.source else ""
            raise RuntimeError(
                f"the program needs the number{where} to lie in {symbol.low}..{symbol.high},"
                f" but it is {number}"
            )
        frame.sizes[symbol] = number


@dataclass(frozen=True)
class Branch:
    condition: Value
    then: Compute
    otherwise: Compute

    def run(self, frame: Frame) -> None:
        (self.then if frame.number(self.condition) else self.otherwise).run(frame)


@dataclass(frozen=True)
class Loop:
    """`start` copies the carried values, which the body then updates in place."""

    start: Compute
    condition: Code
    flag: Value
    body: Code
    fixed: Sequence[Value]

    def run(self, frame: Frame) -> None:
        self.start.run(frame)
        state, flag = frame.of([*self.start.makes, *self.fixed]), frame.allocate([self.flag])
        self.condition.check(frame)
        while True:
            self.condition.run(frame, state + flag)
            if not frame.number(self.flag, flag[0]):
                break
            self.body.check(frame)
            self.body.run(frame, state)


Stage: TypeAlias = Compute | ExternCall | Share | Define | Branch | Loop


@dataclass(frozen=True)
class StagedGraph(CompiledGraph):
    symbols: tuple[Symbol, ...]
    inputs: Sequence[Value]
    steps: Sequence[tuple[Stage, Sequence[Value]]]
    """Each with the values that nothing reads after it."""
    last: Code
    last_reads: Sequence[Value]
    device: Device
    unbacked: tuple[Symbol, ...] = ()

    def run(self, sizes: Sequence[int], addresses: Sequence[int], thread_count: int) -> None:
        count = len(self.inputs)
        self.run_allocating(sizes, addresses[:count], thread_count, lambda _: addresses[count:])

    def run_allocating(
        self, sizes: Sequence[int], inputs: Sequence[int], thread_count: int, allocate: Allocate
    ) -> None:
        bound = dict(zip(self.symbols, sizes, strict=True))
        frame = Frame(bound, dict(zip(self.inputs, inputs, strict=True)), thread_count, self.device)
        for step, dead in self.steps:
            step.run(frame)
            frame.free(dead)
        self.last.check(frame)
        self.last.run(frame, [*frame.of(self.last_reads), *allocate(frame.sizes)])
