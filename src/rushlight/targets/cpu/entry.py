"""The one native function that runs a whole graph. `runtime.native` describes how it is called.

It lays out the arena, and then walks a table of steps: its code does not grow with the graph.
"""

from __future__ import annotations

from collections.abc import Sequence

from rushlight.ir import sizes
from rushlight.ir.effects import Check
from rushlight.loops.dependences import buffers_of
from rushlight.loops.expressions import Buffer
from rushlight.loops.nests import HostStep, LoopProgram
from rushlight.runtime.native import ENTRY, HostCall, Interface, Operand
from rushlight.targets.cpu.evaluator import CACHE_LINE
from rushlight.targets.cpu.indices import THREADS
from rushlight.targets.cpu.kernels import KernelFunction, Kernels, frame_reader
from rushlight.targets.cpu.llvm import I8, I32, I64, PTR, VOID, Builder, Module, Register
from rushlight.targets.cpu.machine import Machine

_CHECK, _EXTERN = -1, -2
"""The kinds of step that are not the number of a kernel."""
_FUNCTION, _TASKS, _THREADS, _CLAIM, _PLAN = range(5)
"""The words of a kernel's plan, which depends on the sizes."""
_JOB_PLAN, _FRAME, _SLOTS, _SCRATCH, _SCRATCH_BYTES, _NEXT_TASK, _WORKERS, _JOB = range(8)
"""The words of the job that threads share."""


def generate(program: LoopProgram, machine: Machine) -> tuple[Module, Interface]:
    module, symbols = Module(), (*program.symbols, THREADS)
    given = [*program.arguments, *program.constants]
    slots = {buffer: len(symbols) + k for k, buffer in enumerate(given)}
    first_block = len(symbols) + len(given)
    for buffer, home in program.memory.homes.items():
        slots[buffer] = first_block + home if isinstance(home, int) else slots[home]

    def operands(buffers: Sequence[Buffer]) -> tuple[Operand, ...]:
        return tuple(Operand(slots[b], b.type, b.strides) for b in buffers)

    kernels, numbers = Kernels(module, machine, symbols), dict[KernelFunction, int]()
    table: list[int] = []
    addresses: list[int] = []
    host_calls: dict[int, HostCall] = {}
    for number, step in enumerate(program.steps):
        if isinstance(step, HostStep):
            kind = _CHECK if isinstance(step.op, Check) else _EXTERN
            host_calls[number] = HostCall(step.op, operands(step.operands), operands(step.written))
        else:
            kind = numbers.setdefault(kernels.function_for(step), len(numbers))
        table += [kind, len(addresses)]
        addresses += [slots[buffer] for buffer in buffers_of(step)]
    for name, words in (("steps", table), ("slots", addresses)):
        listed = ", ".join(f"i32 {word}" for word in words)
        module.definitions[name] = f'@"{name}" = internal constant [{len(words)} x i32] [{listed}]'
    _write_worker(module)
    _write_entry(module, program, list(numbers), first_block)
    constants = tuple(program.constants.values())
    return module, Interface(program.symbols, constants, len(program.memory.blocks), host_calls)


def _word(record: Register, k: Register | int) -> Register:
    return record.builder.offset(record, I64, k)


def _write_worker(module: Module) -> None:
    """What each thread runs: it claims tasks until none is left."""
    b = module.function("worker", VOID, PTR)
    (job,) = b.parameters
    plan, frame, slots, scratch = (
        b.load(PTR, _word(job, k)) for k in (_JOB_PLAN, _FRAME, _SLOTS, _SCRATCH)
    )
    tasks, claim = (b.load(I64, _word(plan, k)) for k in (_TASKS, _CLAIM))

    def take(counter: int, amount: Register) -> Register:
        return b.effect(I64, f"atomicrmw add {_word(job, counter)}, {amount} monotonic")

    own = b.offset(
        scratch, I8, take(_WORKERS, b.constant(I64, 1)) * b.load(I64, _word(job, _SCRATCH_BYTES))
    )
    for _ in b.loop(0, tasks):
        first = take(_NEXT_TASK, claim)
        with b.when(first >= tasks):
            b.leave()
        last = b.intrinsic("smin", first + claim, tasks)
        b.call(b.load(PTR, _word(plan, _FUNCTION)), VOID, frame, slots, first, last, own)
    b.finish()


def _write_entry(
    module: Module, program: LoopProgram, functions: Sequence[KernelFunction], first_block: int
) -> None:
    b = module.function(ENTRY, I64, PTR, PTR, I64, PTR, PTR, public=True)
    frame, arena, capacity, parallel, call_extern = b.parameters
    value = frame_reader(frame, (*program.symbols, THREADS)).value

    used = b.constant(I64, 0)
    for k, size in enumerate(program.memory.blocks):
        b.store(b.offset(arena, I8, used), _word(frame, first_block + k))
        used = b.intrinsic("sadd.sat", used, value(sizes.round_up(size, CACHE_LINE)))
    scratch_bytes = b.constant(I64, 0)
    plans = b.allocate(I64, _PLAN * len(functions))
    for k, function in enumerate(functions):
        scratch_bytes = b.intrinsic("smax", scratch_bytes, value(function.scratch_bytes))
        tasks = function.tasks
        words = b.symbol(function.name), *map(value, (tasks.count, tasks.threads, tasks.claim))
        for field, word in enumerate(words):
            b.store(word, _word(plans, k * _PLAN + field))
    needed = b.intrinsic("sadd.sat", used, scratch_bytes * value(THREADS))
    with b.when(needed > capacity):
        b.leave(-needed)

    job, scratch = b.allocate(I64, _JOB), b.offset(arena, I8, used)
    for field, word in ((_FRAME, frame), (_SCRATCH, scratch), (_SCRATCH_BYTES, scratch_bytes)):
        b.store(word, _word(job, field))
    for step in b.loop(0, len(program.steps)):
        kind, first = (
            b.load(I32, b.offset(b.symbol("steps"), I32, step * 2 + k)).cast("sext", I64)
            for k in (0, 1)
        )
        slots = b.offset(b.symbol("slots"), I32, first)
        with b.when(kind.equals(_CHECK)):
            flag = b.load(PTR, _word(frame, b.load(I32, slots).cast("zext", I64)))
            with b.when(b.load(I8, flag).equals(0)):
                b.leave(step + 1)
        with b.when(kind.equals(_EXTERN)), b.when(b.call(call_extern, I64, frame, step).differs(0)):
            b.leave(step + 1)
        with b.when(kind >= 0):
            _launch(b, _word(plans, kind * _PLAN), job, frame, slots, scratch, parallel)
    b.finish(0)


def _launch(
    b: Builder,
    plan: Register,
    job: Register,
    frame: Register,
    slots: Register,
    scratch: Register,
    parallel: Register,
) -> None:
    tasks, threads = (b.load(I64, _word(plan, k)) for k in (_TASKS, _THREADS))
    shared, zero = (threads > 1) & (tasks > 1), b.constant(I64, 0)
    with b.when(shared):
        for field, word in (
            (_JOB_PLAN, plan),
            (_SLOTS, slots),
            (_NEXT_TASK, zero),
            (_WORKERS, zero),
        ):
            b.store(word, _word(job, field))
        b.call(
            parallel, VOID, b.symbol("worker"), job, threads.cast("trunc", I32), b.constant(I32, 0)
        )
    with b.when(~shared & (tasks > 0)):
        b.call(b.load(PTR, _word(plan, _FUNCTION)), VOID, frame, slots, zero, tasks, scratch)
