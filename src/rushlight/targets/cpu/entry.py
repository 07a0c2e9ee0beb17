"""The native entry point, which runs a whole graph. `runtime.native` describes how it is called.

It lays out the arena, and then walks a table of steps: its code does not grow with the graph.
"""

from __future__ import annotations

from collections.abc import Sequence

from rushlight.ir import Shape, sizes
from rushlight.ir.effects import Check, Extern, Turnover
from rushlight.ir.limits import MOST_BYTES
from rushlight.loops.dependences import buffers_of
from rushlight.loops.expressions import Buffer
from rushlight.loops.nests import HostStep, Jump
from rushlight.loops.program import LoopProgram
from rushlight.runtime.native import ENTRY, PAUSED, ControlWord
from rushlight.runtime.object_code import HostCall, HostOperand, Interface
from rushlight.runtime.threads import Service
from rushlight.targets.cpu import thread_pool
from rushlight.targets.cpu.codegen.evaluator import CACHE_LINE
from rushlight.targets.cpu.codegen.indices import THREADS, Indices
from rushlight.targets.cpu.codegen.llvm import I8, I32, I64, PTR, VOID, Builder, Module, Register
from rushlight.targets.cpu.kernels.functions import KernelFunction, frame_reader, write_kernel
from rushlight.targets.cpu.kernels.sharing import groups
from rushlight.targets.cpu.machine import Machine
from rushlight.targets.cpu.thread_pool import Job, KernelPlan, word

_HOPELESS = 1 << 62
"""The arena capacity that the entry point asks for when a buffer is beyond the limit."""


def generate(
    program: LoopProgram, machine: Machine, for_object_file: bool = False
) -> tuple[Module, Interface]:
    """For this process; or for an object file, whose own functions call the entry point."""
    attributes = machine.abi.object_attributes if for_object_file else ""
    module, symbols = Module(machine.converts_float16, attributes), (*program.symbols, THREADS)
    given = [*program.arguments, *program.constants]
    slots = {buffer: len(symbols) + k for k, buffer in enumerate(given)}
    first_block = len(symbols) + len(given)
    for buffer, home in program.memory.homes.items():
        slots[buffer] = first_block + home if isinstance(home, int) else slots[home]

    def operands(buffers: Sequence[Buffer]) -> tuple[HostOperand, ...]:
        return tuple(HostOperand(slots[b], b.type, b.strides) for b in buffers)

    alike = [*groups([step for step in program.steps if not isinstance(step, HostStep)])]
    functions = [
        write_kernel(module, machine, symbols, x, f"kernel{k}") for k, x in enumerate(alike)
    ]
    calls = {step: (k, words) for k, x in enumerate(alike) for step, words in x.words.items()}
    table: list[int] = []
    addresses: list[int] = []
    host_calls: dict[int, HostCall] = {}
    inputs = {slots[buffer] for buffer in program.arguments[: program.input_count]}
    for number, step in enumerate(program.steps):
        detail = int(inputs.isdisjoint(slots.get(buffer) for buffer in step.written))
        words: list[int] = []
        if not isinstance(step, HostStep):
            kind, words = calls[step]
            module.tiles[number] = functions[kind].tile
        elif isinstance(step.op, Jump):
            kind = thread_pool.JUMP_UNLESS if step.operands else thread_pool.JUMP
            detail = number + step.op.distance
        else:
            assert isinstance(step.op, Check | Extern | Turnover)
            kind = thread_pool.CHECK if isinstance(step.op, Check) else thread_pool.EXTERN
            host_calls[number] = HostCall(step.op, operands(step.operands), operands(step.written))
        table += [kind, len(addresses), detail]
        addresses += [slots[buffer] for buffer in buffers_of(step)]
        addresses += [half for x in words for half in (x, x >> 32)]
    module.table("steps", table)
    module.table("slots", addresses)
    thread_pool.write_functions(module, machine, len(program.steps))
    entry = module.function(ENTRY, I64, PTR, public=not for_object_file)
    _write_entry(entry, program, functions, first_block)
    constants = tuple(program.constants.values())
    counts = len(program.arguments), len(program.memory.blocks), len(program.steps)
    return module, Interface(program.symbols, constants, *counts, host_calls)


def _lay_out(indices: Indices, blocks: Shape, arena: Register, addresses: Register) -> Register:
    """Stores each block's address, and gives the bytes that they take together."""
    b, distinct = indices.builder, {size: k for k, size in enumerate(dict.fromkeys(blocks))}
    b.module.table("blocks", [distinct[size] for size in blocks])
    lengths, used = b.allocate(I64, len(distinct)), b.variable(I64, 0)
    for size, k in distinct.items():
        length = sizes.round_up(size, CACHE_LINE)  # A region that does not run may have any sizes.
        b.store(b.intrinsic("smax", indices.value(length), 0), word(lengths, k))
    for block in b.loop(0, len(blocks)):
        b.store(b.offset(arena, I8, used.get()), word(addresses, block))
        which = b.load(I32, b.offset(b.symbol("blocks"), I32, block)).cast("zext", I64)
        used.set(b.intrinsic("sadd.sat", used.get(), b.load(I64, word(lengths, which))))
    return used.get()


def _write_entry(
    b: Builder, program: LoopProgram, functions: Sequence[KernelFunction], first_block: int
) -> None:
    (frame,) = b.parameters
    control = word(frame, first_block + len(program.memory.blocks))
    arena = b.load(PTR, word(control, ControlWord.ARENA))
    capacity = b.load(I64, word(control, ControlWord.CAPACITY))
    indices = frame_reader(frame, (*program.symbols, THREADS))
    value, shares = indices.value, (x.scratch_bytes for x in functions)
    for size in dict.fromkeys([*program.memory.blocks, *shares]):
        if sizes.bounds(size)[1] > MOST_BYTES:
            with b.when(indices.roughly(size) > MOST_BYTES):
                b.leave(-_HOPELESS)

    zero = b.constant(I64, 0)
    used = _lay_out(indices, program.memory.blocks, arena, word(frame, first_block))
    scratch_bytes, plans = zero, b.allocate(I64, KernelPlan.WORDS * len(functions))
    for k, function in enumerate(functions):
        scratch_bytes = b.intrinsic("smax", scratch_bytes, value(function.scratch_bytes))
        tasks = function.tasks
        count = value(tasks.count)
        sharers = b.intrinsic("smin", value(tasks.threads), count)
        plan = b.symbol(function.name), count, sharers, value(tasks.chunk)
        for field, content in enumerate(plan):
            b.store(content, word(plans, k * KernelPlan.WORDS + field))
    each = scratch_bytes + thread_pool.TICKET_BYTES
    needed = b.intrinsic("sadd.sat", used, each * value(THREADS))
    with b.when(needed > capacity):
        b.leave(-needed)

    job = b.allocate(I64, Job.WORDS)
    for field, content in {
        Job.FRAME: frame,
        Job.PLANS: plans,
        Job.MEMORY: b.offset(arena, I8, used),
        Job.MEMORY_BYTES: each,
        Job.THREADS: value(THREADS),
        Job.DEADLINE: zero,
        Job.PAUSED: zero,
        Job.ROUND: zero,
        Job.SERVICES: b.load(PTR, word(control, ControlWord.SERVICES)),
        Job.TIMES: b.load(PTR, word(control, ControlWord.TIMES)),
        Job.STEP: b.load(I64, word(control, ControlWord.STEP)),
        Job.FINISHED: b.load(I64, word(control, ControlWord.TASKS_DONE)),
    }.items():
        b.store(content, word(job, field))
    patience = b.load(I64, word(control, ControlWord.PATIENCE))
    with b.when(patience > 0):
        b.store(thread_pool.now(job) + patience, word(job, Job.DEADLINE))
    for _, stop in b.forever():
        b.call(b.symbol("walk"), VOID, job, b.constant(I64, 1))
        step = thread_pool.StepTableRow(job, b.load(I64, word(job, Job.STEP)))
        stop(step.number.equals(len(program.steps)))
        with b.when(thread_pool.is_paused(job) | (step.kind < 0)):
            b.store(step.number, word(control, ControlWord.STEP))
            b.store(b.load(I64, word(job, Job.FINISHED)), word(control, ControlWord.TASKS_DONE))
            b.leave(b.select(thread_pool.is_paused(job), PAUSED, step.number + 1))
        b.store(zero, word(job, Job.ARRIVED))
        b.store(thread_pool.this_thread(job), word(job, Job.CALLER))
        thread_pool.post_tickets(job, 0, value(THREADS))
        parallel = thread_pool.service(job, Service.PARALLEL)
        threads = value(THREADS).cast("trunc", I32)
        b.call(parallel, VOID, b.symbol("worker"), job, threads, b.constant(I32, 0))
    b.finish(0)
