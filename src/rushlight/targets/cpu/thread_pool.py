"""The thread pool, in LLVM IR: workers share a graph's kernels within one parallel region.

The calling thread is the leader: it walks the steps, and runs the small ones alone. For a large one
it posts a ticket to as many workers as the work is worth. Each has a fixed share of the tasks, so
that it finds in its own cache what it wrote in the step before, and then turns to work stealing. A
step ends when its tasks have, so a worker that is slow, late or asleep holds nobody up.

The leader also watches the clock. To pause, it saves the tickets and dismisses the workers; the
next region restores them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from rushlight.runtime.threads import Service
from rushlight.targets.cpu.codegen.llvm import (
    I8,
    I32,
    I64,
    PTR,
    VOID,
    Builder,
    Module,
    Operand,
    Register,
    Type,
)
from rushlight.targets.cpu.machine import Machine

CHECK, EXTERN, JUMP, JUMP_UNLESS = -1, -2, -3, -4
"""The kinds of step that are not the number of a kernel."""
TICKET_BYTES = 128
"""A worker's own memory starts with its ticket, on a cache line that nothing else uses. Its scratch
follows, and the word before that tags its contents: see `Tasks.unless_cached`."""
_CLAIM_BITS, _ROUND_BITS = 32, 8
"""From the top, a ticket holds a step's number plus one, a round, which tells the turns of a loop
apart, and a count of the claims made on that share."""
_DISMISSED = -1 << 62
VICTIMS_A_CHUNK = 3
"""How many other shares a worker tries for each chunk of its own. A try is a cache miss, so in a
short step it tries a few, and in a long one all."""
_CHUNKS_A_RUN = 4
"""How many chunks a lone thread does between looks at the clock."""
_NAP_MICROSECONDS = 50, 500
"""A waiting thread's first sleep, and its longest."""

KernelPlan = IntEnum("KernelPlan", "FUNCTION TASKS THREADS CHUNK WORDS", start=0)
"""The words of a kernel's plan, which depends on the sizes."""


class Job(IntEnum):
    """The words that the workers share. The mutable ones have cache lines of their own."""

    FRAME, PLANS, MEMORY, MEMORY_BYTES, THREADS, CALLER, SERVICES, DEADLINE, TIMES = range(9)
    STEP, ARRIVED, PAUSED, ROUND = 16, 17, 18, 19
    FINISHED = 32
    """How many of the step's tasks have been done."""
    WORDS = 48


def word(record: Register, k: Operand) -> Register:
    return record.builder.offset(record, I64, k)


@dataclass(frozen=True)
class StepTableRow:
    """A row of the module's table of steps."""

    job: Register
    number: Register

    def _column(self, k: int) -> Register:
        b = self.job.builder
        at = b.offset(b.symbol("steps"), I32, self.number * 3 + k)
        return b.load(I32, at, unchanging=True).cast("sext", I64)

    @property
    def kind(self) -> Register:
        return self._column(0)

    @property
    def slots(self) -> Register:
        return self.job.builder.offset(self.job.builder.symbol("slots"), I32, self._column(1))

    @property
    def may_pause(self) -> Register:
        """Whether a call may pause within the step, which it may not if that writes an input."""
        return self._column(2).differs(0)

    @property
    def destination(self) -> Register:
        """A jump's, in the column where other steps say whether they may pause."""
        return self._column(2)

    def flag(self) -> Register:
        """The value of the step's first operand, which is a bool."""
        b = self.job.builder
        frame, slot = b.load(PTR, word(self.job, Job.FRAME)), b.load(I32, self.slots)
        return b.load(I8, b.load(PTR, word(frame, slot.cast("zext", I64)))).differs(0)

    def planned(self, field: KernelPlan) -> Register:
        b = self.job.builder
        at = word(b.load(PTR, word(self.job, Job.PLANS)), self.kind * KernelPlan.WORDS + field)
        return b.load(PTR if field is KernelPlan.FUNCTION else I64, at)

    def division(self) -> tuple[Register, Register, Register]:
        """How many tasks the kernel has, how many threads share them, and how many make a chunk."""
        planned = self.planned
        return planned(KernelPlan.TASKS), planned(KernelPlan.THREADS), planned(KernelPlan.CHUNK)

    def run(self, first: Operand, last: Register, worker: Operand) -> None:
        b = self.job.builder
        frame = b.load(PTR, word(self.job, Job.FRAME))
        scratch = b.offset(_ticket(self.job, worker), I8, TICKET_BYTES)
        function = self.planned(KernelPlan.FUNCTION)
        b.call(function, VOID, frame, self.slots, b.coerce(first, I64), last, scratch)


def _ticket(job: Register, worker: Operand) -> Register:
    b = job.builder
    each = b.load(I64, word(job, Job.MEMORY_BYTES))
    return b.offset(b.load(PTR, word(job, Job.MEMORY)), I8, each * worker)


def service(job: Register, which: Service, type: Type = PTR) -> Register:
    b = job.builder
    return b.load(type, word(b.load(PTR, word(job, Job.SERVICES)), which))


def this_thread(job: Register) -> Register:
    return job.builder.call(service(job, Service.PTHREAD_SELF), I64)


def now(job: Register) -> Register:
    """The time by the job's clock, in nanoseconds."""
    b = job.builder
    clock, time = service(job, Service.CLOCK, I32), b.allocate(I64, 2)
    b.call(service(job, Service.CLOCK_GETTIME), I32, clock, time)
    return b.load(I64, time) * 1_000_000_000 + b.load(I64, word(time, 1))


def is_paused(job: Register) -> Register:
    return job.builder.load(I64, word(job, Job.PAUSED)).differs(0)


def _pause_if_overdue(job: Register, may_pause: Register) -> None:
    """Pauses the job if its deadline has passed. Only the leader calls this."""
    b = job.builder
    deadline = b.load(I64, word(job, Job.DEADLINE))
    with b.when(may_pause & deadline.differs(0)), b.when(now(job) > deadline):
        b.store(b.constant(I64, 1), word(job, Job.PAUSED))


def scratch_tag(scratch: Register) -> Register:
    return word(scratch, -1)


def _clear_scratch_tag(job: Register, worker: Operand) -> None:
    b = job.builder
    b.store(b.constant(I64, -1), scratch_tag(b.offset(_ticket(job, worker), I8, TICKET_BYTES)))


def _fetch_add(counter: Register, amount: Operand) -> Register:
    b = counter.builder
    return b.effect(I64, f"atomicrmw add {counter}, {b.coerce(amount, I64)} acq_rel")


def post_tickets(job: Register, ticket: Operand, workers: Register) -> None:
    b = job.builder
    for worker in b.loop(0, workers):
        b.do(f"store atomic {b.coerce(ticket, I64)}, {_ticket(job, worker)} release, align 8")


def _save_tickets(job: Register) -> None:
    """Dismisses the workers. Each ticket is saved in the word after its own."""
    b = job.builder
    for worker in b.loop(0, b.load(I64, word(job, Job.THREADS))):
        place = _ticket(job, worker)
        ticket = b.effect(I64, f"atomicrmw xchg {place}, i64 {_DISMISSED} acq_rel")
        b.store(ticket, word(place, 1))


def _restore_tickets(job: Register) -> None:
    b = job.builder
    for worker in b.loop(0, b.load(I64, word(job, Job.THREADS))):
        place = _ticket(job, worker)
        b.do(f"store atomic {b.load(I64, word(place, 1))}, {place} release, align 8")


def _wait(
    job: Register, machine: Machine, watched: Register, ready: Callable[[Register], Register]
) -> Register:
    """Waits with backoff (spin, yield, sleep) until a word is `ready`, and returns its value."""
    b = watched.builder
    seen = b.variable(I64)
    spins, yields = (service(job, x, I64) for x in (Service.SPINS, Service.YIELDS))
    for turn, stop in b.forever():
        seen.set(value := b.effect(I64, f"load atomic i64, {watched} acquire, align 8"))
        stop(ready(value))
        if machine.triple.startswith("x86"):
            b.do(b.invocation("llvm.x86.sse2.pause", VOID))
        else:
            b.do(b.invocation("llvm.aarch64.isb", VOID, b.constant(I32, 15)))  # `yield` is a no-op.
        with b.when(turn > spins):
            b.call(service(job, Service.SCHED_YIELD), I32)
        with b.when(turn > yields):
            first, longest = _NAP_MICROSECONDS
            nap = b.intrinsic("smin", turn - yields + first, longest)
            b.call(service(job, Service.USLEEP), I32, nap.cast("trunc", I32))
    return seen.get()


def write_functions(module: Module, machine: Machine, step_count: int) -> None:
    """Emits `walk(job, workers)`, and `worker(job)`, the function that every worker runs."""
    _write_drain(module)
    _write_walk(module.function("walk", VOID, PTR, I64), machine, step_count)
    b = module.function("worker", VOID, PTR)
    (job,) = b.parameters
    threads = b.load(I64, word(job, Job.THREADS))
    with b.when(this_thread(job).equals(b.load(I64, word(job, Job.CALLER)))):
        b.call(b.symbol("walk"), VOID, job, threads)
        post_tickets(job, _DISMISSED, threads)
        b.leave()
    worker, latest = _fetch_add(word(job, Job.ARRIVED), 1) + 1, b.variable(I64, 0)
    own = _ticket(job, worker)
    for _, stop in b.forever():
        seen = latest.get()
        ticket = _wait(job, machine, own, lambda x: (x >> _CLAIM_BITS).differs(seen))  # noqa: B023
        stop(ticket < 0)
        latest.set(ticket >> _CLAIM_BITS)
        _take_part(_step_of(job, ticket), worker, latest.get())
    b.finish()


def _step_of(job: Register, ticket: Register) -> StepTableRow:
    return StepTableRow(job, (ticket >> _CLAIM_BITS + _ROUND_BITS) - 1)


def _take_part(step: StepTableRow, worker: Register, posted: Register) -> None:
    """A worker drains its share and then its neighbours', until it has a newer ticket."""
    job, b = step.job, step.job.builder
    tasks, threads, chunk = step.division()
    chunks = b.binary("udiv", tasks, threads * chunk) + 1
    for k, stop in b.forever():
        b.call(b.symbol("drain"), VOID, job, b.binary("urem", worker + k, threads), worker)
        stop(k >= b.intrinsic("smin", threads - 1, chunks * VICTIMS_A_CHUNK))
        latest = b.effect(I64, f"load atomic i64, {_ticket(job, worker)} monotonic, align 8")
        stop((latest >> _CLAIM_BITS).differs(posted))


def _write_drain(module: Module) -> None:
    """`drain(job, owner, worker)` claims tasks from the owner's share until none is left."""
    b = module.function("drain", VOID, PTR, I64, I64)
    job, owner, worker = b.parameters
    done = b.variable(I64, 0)
    _clear_scratch_tag(job, worker)
    for _, stop in b.forever():
        ticket = _fetch_add(_ticket(job, owner), 1)
        stop(ticket < 1 << _CLAIM_BITS)
        step = _step_of(job, ticket)
        tasks, threads, chunk = step.division()
        start, end = (b.binary("udiv", tasks * (owner + k) + threads - 1, threads) for k in (0, 1))
        first = start + (ticket & (1 << _CLAIM_BITS) - 1) * chunk
        stop(first >= end)
        step.run(first, last := b.intrinsic("smin", first + chunk, end), worker)
        done.set(done.get() + last - first)
        with b.when(worker.equals(0)):
            _pause_if_overdue(job, step.may_pause)
            stop(is_paused(job))
    with b.when(done.get() > 0):  # The step cannot end before this, so the tasks are all its own.
        _fetch_add(word(job, Job.FINISHED), done.get())
    b.finish()


def _write_walk(b: Builder, machine: Machine, step_count: int) -> None:
    """`walk(job, workers)` runs steps from the job's current one. It returns at the end, at a
    pause, or at a step that it cannot take: an extern call, a check that fails, or a parallel
    kernel while there is only one worker."""
    job, workers = b.parameters
    times = b.load(PTR, word(job, Job.TIMES))
    for _, stop in b.forever():
        step = StepTableRow(job, number := b.load(I64, word(job, Job.STEP)))
        stop(number.equals(step_count) | is_paused(job))
        with b.when(times.differs(b.null())):
            _note_start(job, times, number)
        stop(step.kind.equals(EXTERN))
        following = b.variable(I64, number + 1)
        with b.when(step.kind.equals(CHECK)):
            stop(~step.flag())
        with b.when(step.kind.equals(JUMP)):
            following.set(step.destination)
        with b.when(step.kind.equals(JUMP_UNLESS)):
            following.set(b.select(step.flag(), number + 1, step.destination))
        with b.when(step.kind >= 0):
            shared = step.planned(KernelPlan.THREADS) > 1
            with b.when(~shared):
                _run_alone(step)
            stop(shared & workers.equals(1))
            with b.when(shared):
                _run_shared(step, machine)
            b.store(b.constant(I64, 0), word(job, Job.FINISHED))
        b.store(following.get(), word(job, Job.STEP))
        _pause_if_overdue(job, following.get() < step_count)
    b.finish()


def _note_start(job: Register, times: Register, number: Register) -> None:
    """Ends the timing of the step before, in the words that `ControlWord.TIMES` describes."""
    b = job.builder
    since, running, time = b.load(I64, times), b.load(I64, word(times, 1)), now(job)
    spent, turns = word(times, running * 2 + 2), word(times, number * 2 + 3)
    b.store(b.load(I64, spent) + b.select(since.equals(0), 0, time - since), spent)
    b.store(
        b.load(I64, turns) + (since.equals(0) | running.differs(number)).cast("zext", I64), turns
    )
    b.store(time, times)
    b.store(number, word(times, 1))


def _run_alone(step: StepTableRow) -> None:
    job, b = step.job, step.job.builder
    tasks, chunk = step.planned(KernelPlan.TASKS), step.planned(KernelPlan.CHUNK) * _CHUNKS_A_RUN
    _clear_scratch_tag(job, 0)
    for _, stop in b.forever():
        first = b.load(I64, word(job, Job.FINISHED))
        stop(first >= tasks)
        with b.when(is_paused(job)):
            b.leave()
        step.run(first, last := b.intrinsic("smin", first + chunk, tasks), 0)
        b.store(last, word(job, Job.FINISHED))
        _pause_if_overdue(job, step.may_pause & (last < tasks))


def _run_shared(step: StepTableRow, machine: Machine) -> None:
    job, b, workers = step.job, step.job.builder, step.planned(KernelPlan.THREADS)
    resumed = b.load(I64, finished := word(job, Job.FINISHED)) > 0
    with b.when(resumed):
        _restore_tickets(job)
    with b.when(~resumed):
        round = b.load(I64, word(job, Job.ROUND)) + 1 & (1 << _ROUND_BITS) - 1
        b.store(round, word(job, Job.ROUND))
        post_tickets(job, (step.number + 1 << _ROUND_BITS | round) << _CLAIM_BITS, workers)
    for owner in b.loop(0, workers):
        b.call(b.symbol("drain"), VOID, job, owner, b.constant(I64, 0))
        with b.when(is_paused(job)):
            _save_tickets(job)
            b.leave()
    _wait(job, machine, finished, step.planned(KernelPlan.TASKS).equals)
