"""Runs one case: an entry on one target, in one dtype, with static or dynamic sizes."""

import contextlib
import re
import traceback
import warnings
from typing import NamedTuple

import torch
from consumers import ConsumerError

import rushlight
from conformance import entries, targets
from conformance.compare import Expected, WrongAnswerError
from conformance.gradients import Gradients

BATCH = 12
"""Samples are compiled together, since much of a small compilation's time is fixed."""


class Case(NamedTuple):
    target: str
    sizes: str
    dtype: str
    entry: str

    @property
    def sweep(self):
        return " ".join(self[:3])

    @property
    def has_gradients(self):
        return self.target.endswith("-gradients")


class Outcome(NamedTuple):
    """`kind` is one of `_WORST_FIRST`. A consumer's fault is one in IREE, XLA or TOSA's tools."""

    kind: str
    reason: str = ""


_WORST_FIRST = ["crash", "wrong", "error", "consumer", "unsupported", "pass", "untraceable"]


def run_case(case, most_samples=None, verbose=False):
    """An entry is untraceable only if PyTorch can trace none of its samples."""
    runner = _Runner(case, verbose)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        prepared = []
        settings = getattr(torch, case.dtype), most_samples, case.has_gradients
        for sample in entries.samples(case.entry, *settings):
            with contextlib.suppress(Exception):  # A sample that eager refuses specifies nothing.
                prepared.append(runner.prepare(sample))
        for start in range(0, len(prepared), BATCH):
            runner.run(prepared[start : start + BATCH])
    untried = Outcome("untraceable", "it has no sample that eager runs")
    return min(runner.outcomes, key=lambda x: _WORST_FIRST.index(x.kind), default=untried)


def _brief(error):
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, rushlight.UnsupportedError):
        lines = dict.fromkeys(re.sub(r",? at \S+:\d+", "", line) for line in lines[1:] or lines)
        return "; ".join(line for line in lines if "fallback set" not in line)[:160]
    if isinstance(error, ConsumerError):
        lines = [line.partition("error: ")[2] for line in lines if "error: " in line] or lines
    return re.sub(r"\S*/\S+\.py\S*|0x[0-9a-f]+", "", lines[0] if lines else "")[:160]


class _Runner:
    def __init__(self, case, verbose):
        self.case, self.verbose, self.outcomes = case, verbose, []
        self.dynamic, self.fallback = case.sizes == "dynamic", "error"
        # Offsets that were repeated would no longer rise.
        self.resizes = self.dynamic and not re.search("embedding_?bag|segment", case.entry.lower())

    def prepare(self, sample):
        """The sample, with what eager makes of it at its own sizes and, if it can, at others."""
        function = sample.traceable()
        if self.case.has_gradients:
            function = Gradients(function, [x.requires_grad for x in sample.tensors])
        first = second = Expected.of(self.case.entry, function, sample.tensors)
        for tensors in entries.resizings(self.case.entry, sample.tensors) if self.resizes else ():
            with contextlib.suppress(Exception):
                second = Expected.of(self.case.entry, function, tensors)
                break
        return sample, first, second

    def _attempt(self, batch):
        _, firsts, seconds = zip(*batch, strict=True)
        functions, target = (
            [x.function for x in firsts],
            self.case.target.removesuffix("-gradients"),
        )
        if target == "lazy":
            run, admits = targets.lazy(functions, self.fallback)
        elif target in targets.NATIVE:
            run, admits = targets.native(functions, target, self.dynamic, self.fallback)
        else:
            run, admits = targets.dialect(functions, target, self.dynamic, firsts)
        run(firsts)
        if self.dynamic and not admits(seconds):
            seconds = [
                x if admits([*firsts[:k], x, *firsts[k + 1 :]]) else firsts[k]
                for k, x in enumerate(seconds)
            ]
        if any(a is not b for a, b in zip(firsts, seconds, strict=True)):
            run(seconds)

    def run(self, batch):
        """A batch that fails is halved, down to the sample at fault."""
        if not self.verbose and any(x.kind in _WORST_FIRST[:4] for x in self.outcomes):
            return
        try:
            self._attempt(batch)
            return self.outcomes.append(Outcome("pass"))
        except Exception as caught:
            error = caught
        if isinstance(error, rushlight.UnsupportedError) and self.fallback == "error":
            self.outcomes.append(Outcome("unsupported", _brief(error)))
            if self.case.target in targets.NATIVE:  # It must still be right with PyTorch's help.
                self.fallback = "allow"
                self.run(batch)
        elif len(batch) > 1:
            self.run(batch[: len(batch) // 2])
            self.run(batch[len(batch) // 2 :])
        else:
            sample, first, _ = batch[0]
            suspect = type(error) in (RuntimeError, AssertionError, WrongAnswerError)
            suspect = suspect and not self.case.target.startswith("lazy")
            if suspect and targets.capture_is_wrong([first.function], [first], self.dynamic):
                error = targets.UntraceableError("PyTorch's own graph differs from eager")
            self._record(error, sample)

    def _record(self, error, sample):
        kinds = {targets.UntraceableError: "untraceable", ConsumerError: "consumer"}
        kind = {**kinds, WrongAnswerError: "wrong"}.get(type(error), "error")
        named = f"{type(error).__name__}: " if kind == "error" else ""
        self.outcomes.append(Outcome(kind, named + _brief(error)))
        if self.verbose and kind != "untraceable":
            lines = traceback.format_exception(error)[-5:]
            detail = lines if kind == "error" else [str(error)[:600]]
            print(f"{self.case.entry}: {kind} on {sample}\n{''.join(detail)}", flush=True)
