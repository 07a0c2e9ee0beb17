"""A small typed builder of LLVM IR text, with structured control flow.

A scalar operand is splatted to match a vector one. Each pure instruction is emitted once (CSE), in
the outermost scope where its operands exist (hoisting), so the text needs few optimisation passes.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class Type:
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def times(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def bits(self) -> int:
        """The width of one lane."""
        return _BITS.get(self.element) or int(self.element[1:])

    @property
    def mangled(self) -> str:
        name = "p0" if self.element == "ptr" else f"{'f' if self.is_float else 'i'}{self.bits}"
        return name if self.lanes == 1 else f"v{self.lanes}{name}"


_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
_BITS = _FLOAT_BITS | {"ptr": 64}
I1, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F16, F32, F64, PTR, VOID = map(Type, ("half", "float", "double", "ptr", "void"))


@dataclass(frozen=True, eq=False, slots=True)
class Register:
    """An SSA value or a constant. The operators are the signed or floating-point ones."""

    builder: Builder
    type: Type
    text: str
    depth: int = 0
    constant: int | float | None = None
    """The value of every lane, if it is known."""

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def _arithmetic(self, name: str, left: Operand, right: Operand) -> Register:
        return self.builder.binary(f"f{name}" if self.type.is_float else name, left, right)

    def __add__(self, other: Operand) -> Register:
        return self._arithmetic("add", self, other)

    def __sub__(self, other: Operand) -> Register:
        return self._arithmetic("sub", self, other)

    def __rsub__(self, other: Operand) -> Register:
        return self._arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> Register:
        return self._arithmetic("mul", self, other)

    def __truediv__(self, other: Operand) -> Register:
        return self.builder.binary("fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> Register:
        return self.builder.binary("fdiv", other, self)

    def __neg__(self) -> Register:
        b = self.builder
        return b.pure(self.type, f"fneg {self}", self) if self.type.is_float else 0 - self

    def __and__(self, other: Operand) -> Register:
        return self.builder.binary("and", self, other)

    def __or__(self, other: Operand) -> Register:
        return self.builder.binary("or", self, other)

    def __xor__(self, other: Operand) -> Register:
        return self.builder.binary("xor", self, other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Register:
        return self.builder.binary("shl", self, other)

    def __rshift__(self, other: Operand) -> Register:
        return self.builder.binary("ashr", self, other)

    def __lt__(self, other: Operand) -> Register:
        return self.builder.compare("olt" if self.type.is_float else "slt", self, other)

    def __gt__(self, other: Operand) -> Register:
        return self.builder.compare("ogt" if self.type.is_float else "sgt", self, other)

    def __le__(self, other: Operand) -> Register:
        return self.builder.compare("ole" if self.type.is_float else "sle", self, other)

    def __ge__(self, other: Operand) -> Register:
        return self.builder.compare("oge" if self.type.is_float else "sge", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a register's value is not known until the code runs")

    def equals(self, other: Operand) -> Register:
        return self.builder.compare("oeq" if self.type.is_float else "eq", self, other)

    def differs(self, other: Operand) -> Register:
        return self.builder.compare("une" if self.type.is_float else "ne", self, other)

    def cast(self, instruction: str, element: Type) -> Register:
        type = element.times(self.type.lanes)
        if type == self.type:
            return self
        return self.builder.pure(type, f"{instruction} {self} to {type}", self)

    def reinterpreted(self, element: Type) -> Register:
        """The same bits, in as many lanes of another type as they fill."""
        type = element.times(self.type.lanes * self.type.bits // element.bits)
        return (
            self
            if type == self.type
            else self.builder.pure(type, f"bitcast {self} to {type}", self)
        )

    def splat(self, lanes: int) -> Register:
        """A scalar in every lane. A vector stays as it is."""
        if self.type.lanes == lanes:
            return self
        assert self.type.lanes == 1
        builder, type = self.builder, self.type.times(lanes)
        if self.constant is not None:
            return builder.constant(type, self.constant)
        first = builder.pure(type, f"insertelement {type} poison, {self}, i32 0", self)
        return builder.shuffle(first, first, [0] * lanes)


Operand: TypeAlias = Register | int | float


@dataclass(frozen=True)
class Variable:
    """A mutable stack slot, which LLVM will keep in a register."""

    address: Register
    type: Type

    def get(self) -> Register:
        return self.address.builder.load(self.type, self.address)

    def set(self, value: Operand) -> None:
        builder = self.address.builder
        builder.store(builder.coerce(value, self.type), self.address)


@dataclass
class _Scope:
    conditional: bool
    lines: list[str] = field(default_factory=list)
    known: dict[str, Register] = field(default_factory=dict)


class Module:
    def __init__(self, converts_float16: bool = True, attributes: str = "") -> None:
        self.attributes = attributes
        """Those of each function, beyond the usual ones."""
        self.converts_float16 = converts_float16
        """Whether the processor can. If not, LLVM would call a C compiler's helpers."""
        self.definitions: dict[str, str] = {}
        """The text of each function, declaration and table, by its name."""
        self.tiles: dict[int, tuple[int, int]] = {}
        """For each step of the program that is a kernel, the tile that it keeps in registers."""

    def __str__(self) -> str:
        return "\n".join(self.definitions.values())

    def table(self, name: str, numbers: Sequence[int]) -> None:
        """Defines a constant array of the numbers' low 32 bits."""
        listed = ", ".join(f"i32 {_literal(I32, number)}" for number in numbers)
        self.definitions[name] = f'@"{name}" = internal constant [{len(numbers)} x i32] [{listed}]'

    def function(self, name: str, result: Type, *parameters: Type, public: bool = False) -> Builder:
        return Builder(self, name, result, parameters, public)


class Builder:
    """Writes one function. `finish` adds it to the module."""

    def __init__(
        self, module: Module, name: str, result: Type, parameters: Sequence[Type], public: bool
    ) -> None:
        self.module, self.name = module, name
        self.parameters = [Register(self, type, f"%p{k}") for k, type in enumerate(parameters)]
        signature = ", ".join(map(str, self.parameters))
        self._head = f'define {"" if public else "internal "}{result} @"{name}"({signature})'
        self._result = result
        self._scopes = [_Scope(conditional=True)]
        self._allocations: list[str] = []
        self._names = 0

    def finish(self, result: Operand | None = None) -> Register:
        self.leave(result)
        body = "\n".join([*self._allocations, *self._scopes[0].lines, "unreachable"])
        attributes = f'nounwind noinline "min-legal-vector-width"="512" {self.module.attributes}'
        self.module.definitions[self.name] = f"{self._head} {attributes} {{\n{body}\n}}"
        return self.symbol(self.name)

    # Emitting

    def _fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def do(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def effect(self, type: Type, text: str) -> Register:
        """An instruction that must run here, and each time."""
        result = Register(self, type, self._fresh("%v"), len(self._scopes) - 1)
        self.do(f"{result.text} = {text}")
        return result

    def pure(self, type: Type, text: str, *operands: Register, may_fault: bool = False) -> Register:
        """An instruction with no effect. One that may fault is not moved out of a condition."""
        depth = max((operand.depth for operand in operands), default=0)
        for scope in self._scopes[depth:]:
            if text in scope.known:
                return scope.known[text]
        if may_fault:
            depth = max(depth, *(k for k, scope in enumerate(self._scopes) if scope.conditional))
        result = Register(self, type, self._fresh("%v"), depth)
        self._scopes[depth].lines.append(f"{result.text} = {text}")
        self._scopes[depth].known[text] = result
        return result

    def opaque_cast(self, instruction: str, x: Register, element: Type) -> Register:
        """A cast that stays where it is written, since it is too slow to hoist out of a branch."""
        type = element.times(x.type.lanes)
        return self.effect(type, f"{instruction} {x} to {type}")

    def pinned(self, x: Register) -> Register:
        """The same vector, which must be in an x86 register here. That keeps LLVM from reordering
        the work before and after it. An empty text needs no assembler."""
        return self.effect(x.type, f'call {x.type} asm sideeffect "", "=x,0"({x})')

    # Values

    def constant(self, type: Type, value: int | float) -> Register:
        text = _literal(type, value)
        text = text if type.lanes == 1 else f"splat ({type.element} {text})"
        return Register(self, type, text, constant=value)

    def vector(self, element: Type, values: Sequence[int]) -> Register:
        if len(values) == 1:
            return self.constant(element, values[0])
        lanes = ", ".join(f"{element} {_literal(element, value)}" for value in values)
        return Register(self, element.times(len(values)), f"<{lanes}>")

    def symbol(self, name: str) -> Register:
        return Register(self, PTR, f'@"{name}"')

    def null(self) -> Register:
        return Register(self, PTR, "null")

    def coerce(self, value: Operand, type: Type) -> Register:
        if isinstance(value, Register):
            return value.splat(type.lanes)
        return self.constant(type, value)

    def _matched(self, *operands: Operand, lanes: int = 1) -> list[Register]:
        types = [operand.type for operand in operands if isinstance(operand, Register)]
        type = types[0].times(max(lanes, *(type.lanes for type in types)))
        return [self.coerce(operand, type) for operand in operands]

    def binary(self, instruction: str, left: Operand, right: Operand) -> Register:
        a, b = self._matched(left, right)
        if (instruction, b.constant) in (("add", 0), ("sub", 0), ("mul", 1)):
            return a
        if instruction == "mul" and a.constant is not None and b.constant is not None:
            return self.constant(a.type, a.constant * b.constant)
        return self.pure(a.type, f"{instruction} {a}, {b.text}", a, b)

    def compare(self, predicate: str, left: Operand, right: Operand) -> Register:
        a, b = self._matched(left, right)
        instruction = "fcmp" if a.type.is_float else "icmp"
        return self.pure(I1.times(a.type.lanes), f"{instruction} {predicate} {a}, {b.text}", a, b)

    def select(self, condition: Register, if_true: Operand, if_false: Operand) -> Register:
        a, b = self._matched(if_true, if_false, lanes=condition.type.lanes)
        return self.pure(a.type, f"select {condition}, {a}, {b}", condition, a, b)

    def shuffle(self, first: Register, second: Register, picks: Sequence[int]) -> Register:
        """Lanes of the two vectors, which are numbered as one."""
        if len(picks) == 1:
            k, lanes = picks[0], first.type.lanes
            return self.lane(first, k) if k < lanes else self.lane(second, k - lanes)
        text = f"shufflevector {first}, {second}, {self.vector(I32, picks)}"
        return self.pure(first.type.times(len(picks)), text, first, second)

    def lane(self, vector: Register, k: int) -> Register:
        if vector.type.lanes == 1:
            return vector
        return self.pure(vector.type.times(1), f"extractelement {vector}, i32 {k}", vector)

    def from_lanes(self, scalars: Sequence[Register]) -> Register:
        if len(scalars) == 1:
            return scalars[0]
        type = scalars[0].type.times(len(scalars))
        result = Register(self, type, "poison")
        for k, scalar in enumerate(scalars):
            result = self.pure(type, f"insertelement {result}, {scalar}, i32 {k}", result, scalar)
        return result

    def any(self, mask: Register) -> Register:
        if mask.type.lanes == 1:
            return mask
        text = self.invocation(f"llvm.vector.reduce.or.{mask.type.mangled}", I1, mask)
        return self.pure(I1, text, mask)

    def bits(self, mask: Register) -> Register:
        """A mask as an i64, with its first lane in the lowest bit."""
        packed = Type(f"i{mask.type.lanes}")
        return self.pure(packed, f"bitcast {mask} to {packed}", mask).cast("zext", I64)

    # Calls

    def invocation(self, name: str, result: Type, *arguments: Register) -> str:
        """The text of a call to a function, which is declared unless the module defines it."""
        types = ", ".join(str(argument.type) for argument in arguments)
        self.module.definitions.setdefault(name, f'declare {result} @"{name}"({types})')
        return f'call {result} @"{name}"({", ".join(map(str, arguments))})'

    def call(self, function: Register, result: Type, *arguments: Register) -> Register:
        text = f"call {result} {function.text}({', '.join(map(str, arguments))})"
        if result == VOID:
            self.do(text)
            return Register(self, VOID, "")
        return self.effect(result, text)

    def intrinsic(self, name: str, *operands: Operand) -> Register:
        """An intrinsic such as `fabs` or `smin`, whose operands and result have one type."""
        arguments = self._matched(*operands)
        type = arguments[0].type
        text = self.invocation(f"llvm.{name}.{type.mangled}", type, *arguments)
        return self.pure(type, text, *arguments)

    def leading_zeros(self, x: Register) -> Register:
        return self.pure(I64, self.invocation("llvm.ctlz.i64", I64, x, self.constant(I1, 0)), x)

    def multiply_add(self, a: Operand, b: Operand, c: Operand) -> Register:
        return self.intrinsic("fmuladd", a, b, c)

    # Memory

    def offset(self, pointer: Register, element: Type, index: Operand) -> Register:
        """A pointer moved by some elements; a vector of pointers if `index` is a vector."""
        steps = index if isinstance(index, Register) else self.constant(I64, index)
        if steps.constant == 0 and steps.type.lanes == 1:
            return pointer
        text = f"getelementptr {element}, {pointer}, {steps}"
        return self.pure(PTR.times(steps.type.lanes), text, pointer, steps)

    def read(
        self, type: Type, text: str, operands: Sequence[Register], unchanging: bool
    ) -> Register:
        """An instruction that reads memory. A read of `unchanging` memory is hoisted and shared."""
        if unchanging:
            return self.pure(type, text, *operands, may_fault=True)
        return self.effect(type, text)

    def load(self, type: Type, pointer: Register, unchanging: bool = False) -> Register:
        return self.read(type, f"load {type}, {pointer}, align 1", [pointer], unchanging)

    def store(self, value: Register, pointer: Register) -> None:
        self.do(f"store {value}, {pointer}, align 1")

    def prefetch(self, pointer: Register, level: int = 1) -> None:
        read, keep, data = (self.constant(I32, flag) for flag in (0, 4 - level, 1))
        self.do(self.invocation("llvm.prefetch.p0", VOID, pointer, read, keep, data))

    def allocate(self, type: Type, count: int = 1) -> Register:
        """Memory on the stack, for the whole of the call."""
        address = Register(self, PTR, self._fresh("%m"))
        self._allocations.append(f"{address.text} = alloca [{count} x {type}]")
        return address

    def variable(self, type: Type, initial: Operand | None = None) -> Variable:
        variable = Variable(self.allocate(type), type)
        if initial is not None:
            variable.set(initial)
        return variable

    # Control

    @contextlib.contextmanager
    def _scope(self, conditional: bool) -> Iterator[None]:
        self._scopes.append(_Scope(conditional))
        yield
        inner = self._scopes.pop()
        self._scopes[-1].lines += inner.lines

    @contextlib.contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        then, after = self._fresh("then"), self._fresh("after")
        with self._scope(conditional=True):
            self.do(f"br {condition}, label %{then}, label %{after}\n{then}:")
            yield
            self.do(f"br label %{after}\n{after}:")

    def leave(self, result: Operand | None = None) -> None:
        returned = "void" if result is None else self.coerce(result, self._result)
        self.do(f"ret {returned}\n{self._fresh('dead')}:")

    def loop(
        self, start: Operand, stop: Operand, step: int = 1, never_empty: bool = False
    ) -> Iterator[Register]:
        """Yields the counter once: the body of the Python loop writes that of the generated one."""
        first, end = self.coerce(start, I64), self.coerce(stop, I64)
        with contextlib.nullcontext() if never_empty else self.when(first < end):
            counter = self.variable(I64, first)
            body = self._fresh("loop")
            after = self._fresh("after")
            with self._scope(conditional=False):
                self.do(f"br label %{body}\n{body}:")
                current = counter.get()
                yield current
                following = self.binary("add nsw", current, step)
                counter.set(following)
                self.do(f"br {following < end}, label %{body}, label %{after}\n{after}:")

    def forever(self) -> Iterator[tuple[Register, Callable[[Register], None]]]:
        """Like `loop`. Yields the counter, and a function that breaks out on a condition."""
        end = self._fresh("end")

        def stop(condition: Register) -> None:
            with self.when(condition):
                self.do(f"br label %{end}\n{self._fresh('dead')}:")

        for turn in self.loop(0, (1 << 63) - 1, never_empty=True):
            yield turn, stop
        self.do(f"br label %{end}\n{end}:")


def _literal(type: Type, value: int | float) -> str:
    if not type.is_float:
        half = 1 << (type.bits - 1)
        return str((int(value) + half) % (2 * half) - half)
    if type.element == "float":
        (value,) = struct.unpack("f", struct.pack("f", value))
    return f"0x{struct.pack('>d', value).hex()}"
