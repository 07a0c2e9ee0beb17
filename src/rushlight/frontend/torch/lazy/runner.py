"""Runs the lazy device's one tape: at `mark_step`, or early, and op by op after a failure."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from rushlight.errors import UnsupportedError
from rushlight.frontend.torch import compat
from rushlight.frontend.torch.adapter import TorchAdapter
from rushlight.frontend.torch.compat import for_lazy
from rushlight.frontend.torch.lazy.plans import Plan, Tracer
from rushlight.frontend.torch.lazy.steps import StepCache
from rushlight.frontend.torch.lazy.tape import FIRST_LIMIT, Cell, Entry, Place, Recording, next_cut
from rushlight.frontend.torch.trace.capture import users_line
from rushlight.ir.unsupported import Unsupported
from rushlight.program.options import Options
from rushlight.runtime.devices import HOST
from rushlight.support import signals
from rushlight.targets import registry

_MOST_PLANS = 1 << 14
_MOST_UPLOADED_BYTES = 1 << 27


@dataclass
class Metrics:
    compilations: int = 0
    cache_hits: int = 0
    early_runs: Counter[str] = field(default_factory=Counter)
    fallbacks: Counter[str] = field(default_factory=Counter)


class _Thread(threading.local):
    op_by_op = False


class _Started(NamedTuple):
    """A step that has not left the tape yet."""

    recording: Recording
    work: Iterator[None]
    """Runs the rest of the step, and yields wherever a signal handler may run."""


def _raising(error: Exception) -> Iterator[None]:
    yield from ()
    raise error


class StepRunner:
    """The device's state: its tape, caches and metrics. Every user must hold `lock`."""

    def __init__(self) -> None:
        self.lock, self.thread = threading.RLock(), _Thread()
        self.options, self.metrics = Options(), Metrics()
        self.adapter, self.place = TorchAdapter(), compat.CPU
        """The adapter's device is where steps run, and `place` is PyTorch's name for it."""
        self._memory, self._has_moved = HOST, False
        self.plans: dict[Any, Plan] = {}
        self.tape: list[Entry] = []
        self.number = 0
        """How many tapes there have been before this one."""
        self.marked, self.last_early_run = 0, ""
        """The number of the first tape after `mark_step`, and why a tape last ran before it."""
        self.started: _Started | None = None
        self._tracer: Tracer | None = None
        self._steps = StepCache()
        self._limit, self._cuts, self._uploaded = FIRST_LIMIT, False, 0
        self._unreported: BaseException | None = None
        self._reported: set[Unsupported] = set()

    @property
    def tracer(self) -> Tracer:
        if self._tracer is None or len(self.plans) > _MOST_PLANS:
            self._tracer, self.plans = Tracer(), {}
        return self._tracer

    def configure(self, device: Any, **options: Any) -> None:
        Options.parse(None, options)
        chosen = replace(self.options, **options)
        name = self.adapter.device.name if device is None else registry.checked_device(device)
        if not registry.runs_on(chosen.target, name):  # The one that was not named gives way.
            name = HOST.name if device is None else name
            chosen = chosen if "target" in options else replace(chosen, target=None)
        is_default = name == HOST.name and chosen.target is None
        self._memory = found = HOST if is_default else registry.find(chosen.target, name).device
        self.adapter, self.options = TorchAdapter().on(found), chosen
        self.place, self._has_moved = self.adapter.place, self._has_moved or found is not HOST
        self._reported.clear()

    def record(self, entry: Entry) -> None:
        for place in entry.operands:
            if place.cell.error:
                self._raise(place.cell.error)
            place.cell.read_in = self.number
        for k in entry.plan.written:
            entry.operands[k].cell.written_in = self.number
        self.tape.append(entry)
        if self.thread.op_by_op:
            self.run()
        elif len(self.tape) >= self._limit:
            if not self._cuts:
                self._limit, self._cuts = next_cut(self.tape)
            if len(self.tape) >= self._limit:
                self.run("a long tape", anywhere=True)

    def uploading(self, size: int) -> None:
        """Count an upload's bytes: the tape keeps what it reads, even when the user does not."""
        if self.tape and self._uploaded > _MOST_UPLOADED_BYTES:
            self.run("a tape that holds much memory", anywhere=True)
        self._uploaded += size if self.tape else 0

    def read(self, place: Place, why: str, writes: bool = False) -> torch.Tensor:
        """The place's own memory, up to date once the device has done its work. If the caller
        `writes` to that, a target's copy of it is dropped."""
        if place.cell.written_in == self.number:
            self.run(why, reading=True)
        if place.cell.error:
            self._raise(place.cell.error)
        with for_lazy.plain_dispatch():
            self._bring([place])
            tensor = place.real()
        if writes:
            place.cell.buffer = None
        return tensor

    def _bring(self, places: Sequence[Place]) -> None:
        """Moves data that was made before the device last changed."""
        for place in places if self._has_moved else ():
            cell = place.cell
            if cell.buffer and cell.buffer.device is not self._memory:
                place.real()
                cell.buffer = None
            if cell.data is not None and cell.data.device != self.place:
                cell.data = torch.empty_like(cell.data, device=self.place).copy_(cell.data)

    def mark_step(self) -> None:
        self.run(marks=True)
        self.marked = self.number
        if self._unreported:
            self._raise(self._unreported)

    def run(
        self, why: str = "", anywhere: bool = False, reading: bool = False, marks: bool = False
    ) -> None:
        """Run the tape. `why` explains an early run. In one for `reading`, an error can wait."""
        if not self.tape:
            return
        if why and not self.started:
            reason = why if anywhere else "{} at {}:{}".format(why, *users_line())
            self.metrics.early_runs[reason] += 1
            self.last_early_run = reason
        try:
            first, can_wait = self._finish(self.started or self._start(marks))
        except BaseException:
            # A signal's handler has raised. A step with no effects can start again, without the
            # results that are dropped meanwhile; any other goes on when the device is next used.
            if self.started and not self.started.recording.has_effects:
                self.started = None
            raise
        if first and not (reading and can_wait):
            self._raise(first)

    def finish_interrupted(self) -> None:
        """Nothing may be added to the tape, or read from it, while a step on it is half done."""
        if self.started:
            self.run()

    def _start(self, marks: bool) -> _Started:
        recording = Recording(self.tape, Cell.is_live, takes_zeros=lambda _: True)
        for place in () if marks else (*recording.inputs, *recording.outputs):
            if place.cell.met_in < self.marked:
                place.cell.met_in = self.number
        try:
            with for_lazy.plain_dispatch():
                return _Started(recording, self._prepared(recording))
        except Exception as error:
            if signals.raised_by_handler(error):
                raise
            return _Started(recording, _raising(error))

    def _finish(self, started: _Started) -> tuple[BaseException | None, bool]:
        """Run the step, and take it off the tape. Gives its first error, and whether that can wait.

        Signal handlers run only where the work yields, so no part of a step is lost or done twice.
        A handler may itself use the device, and then finishes the step.
        """
        self.started = started
        while self.started is started:
            with signals.deferred() as arrived, for_lazy.plain_dispatch():
                failure = None
                try:
                    if any(arrived for _ in started.work):
                        continue
                except Exception as error:
                    failure = error
                self.tape, self.number, self.started = [], self.number + 1, None
                self._limit, self._cuts, self._uploaded = FIRST_LIMIT, False, 0
                first, can_wait = (
                    self._salvage(started.recording, failure) if failure else (None, True)
                )
                self._unreported = self._unreported or first
                return first, can_wait
        return None, True

    def _raise(self, error: BaseException) -> None:
        if error is self._unreported:
            self._unreported = None
        raise error

    def report(self, left: Sequence[Unsupported]) -> None:
        """Report ops that PyTorch is about to run. Each line of the program is warned of once."""
        options = self.options
        if self.thread.op_by_op and options.fallback == "allow":
            options = replace(options, fallback="warn")
        if options.fallback == "error" or not self._reported.issuperset(left):
            options.report(left, whole_graph=False)
        self._reported.update(left if options.fallback == "warn" else ())
        self.metrics.fallbacks.update(x.what for x in left)

    def _prepared(self, recording: Recording) -> Iterator[None]:
        if not recording.entries:
            return iter(())
        self.report([Unsupported(x, e.source) for e in recording.entries for x in e.plan.fallbacks])
        self._bring(recording.inputs)
        target = self.options.target, self.adapter.device.name
        step, values, is_new = self._steps.find(recording, self.tracer, target)
        self.metrics.compilations += is_new
        self.metrics.cache_hits += not is_new
        return step.run(recording, values)

    def _salvage(self, recording: Recording, failure: BaseException) -> tuple[BaseException, bool]:
        """Run a step that failed an op at a time. Gives its first error, and whether that can wait.

        A tensor that an error reaches goes back to its value before the step, or else keeps the
        last that it had.
        """
        before = {x.cell: x.real().clone() for x in recording.updated}
        pending, errors = recording.entries[::-1], list[BaseException]()
        vars(recording).clear()  # So that each result is freed after its last use.
        while pending:
            entry = pending.pop()
            error = next((x.cell.error for x in entry.operands if x.cell.error), None)
            try:
                if error is None:
                    list(self._prepared(Recording([entry], lambda _: True)))
            except Exception as raised:
                # The whole step's error lists every op that is unsupported.
                listed = isinstance(raised, UnsupportedError) and type(failure) is type(raised)
                errors.append(error := failure if listed else raised)
                if not listed:
                    raised.add_note(f"It comes from {entry.source.op}, at {entry.source}.")
            for place in entry.changed if error else ():
                if place.cell.has_value:
                    before.setdefault(place.cell, place.real())
                place.cell.error = error
        restored = [cell for cell in before if cell.error]
        for cell in restored:
            cell.data, cell.buffer, cell.error = before[cell], None, None
        return (errors[0], not restored) if errors else (failure, False)


RUNNER = StepRunner()
