"""Compiles a model with every stage kept, and times its steps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from rushlight.errors import FallbackWarning, InputError
from rushlight.frontend.torch.compat import for_compile
from rushlight.frontend.torch.dynamo.backend import backend
from rushlight.frontend.torch.export.reader import take_snapshot
from rushlight.frontend.torch.export.sources import Exported, exported, is_exported
from rushlight.frontend.torch.export.training import warn_if_training
from rushlight.frontend.torch.tensors import copies
from rushlight.program.executable import Executable
from rushlight.program.program import Program
from rushlight.runtime.devices import HOST
from rushlight.runtime.gpu.devices import InterpretedGpu
from rushlight.runtime.native import Run
from rushlight.support.dump import Dump, Stage
from rushlight.support.files import output_path, replacing
from rushlight.support.formats import warn_if_misnamed
from rushlight.targets.cpu.machine import host
from rushlight.targets.triton.launcher import TritonGraph
from rushlight.tools import ceilings
from rushlight.tools.explain import page, table
from rushlight.tools.explain.facts import Compiled, Facts, Limit, StageText
from rushlight.tools.explain.steps import blocks_of, steps_of
from rushlight.tools.standins import standing_in

_FEWEST_CALLS, _MOST_CALLS, _SECONDS = 3, 25, 1.0


class Explanation:
    """What `explain` found. It prints as a table."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts

    def __repr__(self) -> str:
        return table.text_of(self._facts)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page, which needs no other file, with charts and each stage's IR."""
        with replacing(output_path(path)) as scratch:
            scratch.write_bytes(page.html_of(self._facts).encode("ascii", "xmlcharrefreplace"))
        warn_if_misnamed(Path(path), "a web page", ".html", stacklevel=2)

    def to_dict(self) -> dict[str, Any]:
        """All but the IR, as JSON can hold it."""
        facts = dataclasses.asdict(self._facts)
        for stage in (stage for graph in facts["graphs"] for stage in graph["stages"]):
            del stage["text"]
        if not facts["layers"]:
            del facts["layers"]
        return facts


def explain(source: Any, args: Sequence[Any] = ()) -> Explanation:
    """A module or a function goes through `torch.compile`, and an exported one through `export`.

    It is called several times, without gradients, on copies of its tensors and of `args`. Loading
    a .pt2 file unpickles it, which can run any code: use only one that you trust.
    """
    if not isinstance(args, tuple | list):
        kind = type(args).__name__
        raise InputError(f"args must be a tuple of the model's arguments, not {kind}")
    return explain_as(_name(source), source, args, {})


def explain_as(name: str, source: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Explanation:
    """`explain`, under this title. Only an exported program takes `kwargs`."""
    stages: list[Stage] = []
    with (
        torch.no_grad(),
        standing_in(source, args) as restart,
        for_compile.graph_breaks() as breaks,
        _fallbacks() as fallbacks,
    ):
        run, args, kwargs = _compiled(source, args, kwargs, stages)

        def fresh() -> Callable[[], Any]:
            """A call that starts from the model's first state."""
            restart()
            if isinstance(run, Executable):
                return functools.partial(run.fresh(), *copies(args), **copies(kwargs))
            return functools.partial(run, *copies(args))

        fresh()()
        programs = [stage.result for stage in stages if stage.name == "program"]
        gpu = next((x.device for x in programs if isinstance(x, TritonGraph)), None)
        seconds = statistics.median(_times(fresh, gpu))
        logs: list[list[list[Run]]] = []
        _times(fresh, gpu, before=lambda: logs.append(_new_logs(programs)))
    own_stages = _by_program(stages)[: len(programs)]
    graphs = (_graph(own, [x[k] for x in logs]) for k, own in enumerate(own_stages))
    reasons = dict.fromkeys(
        why.partition("\n")[0] + "".join(f", at {x.filename}:{x.lineno}" for x in stack[-1:])
        for why, stack in breaks
    )
    limit, ran = (
        _gpu_limit(gpu) if gpu else _limit(torch.get_num_threads()),
        tuple(filter(None, graphs)),
    )
    layers = source._snapshot.layers if isinstance(source, Program) else ()
    facts = Facts(
        name, seconds, limit, ran, tuple(reasons), tuple(dict.fromkeys(fallbacks)), layers
    )
    return Explanation(facts)


def _compiled(
    source: Any, args: Sequence[Any], kwargs: dict[str, Any], stages: list[Stage]
) -> tuple[Callable[..., Any], Sequence[Any], Any]:
    """The compiled source and its arguments. An exported program given none takes its example's."""
    if is_exported(source):
        program = exported(source, (), None, None).program
        if not (args or kwargs) and program.example_inputs:
            args, kwargs = program.example_inputs
        warn_if_training(source, program)
        source = Program(take_snapshot(Exported(program), (), Dump(stages)))
    if isinstance(source, Program):
        run = source._compile(None, "warn", Dump(stages))
        return run, args, source._with_constants(args, kwargs)
    if not callable(source):
        raise InputError(
            "explain takes a module, a function, a Program, an ExportedProgram or the path of a"
            f" .pt2 file, not {type(source).__name__}"
        )
    watched = functools.partial(backend, stages=stages)
    return for_compile.compiled_apart(source, lambda *x: watched(*x)), args, {}


def _name(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return Path(source).name
    return str(getattr(source, "__name__", type(source).__name__))


@contextlib.contextmanager
def _fallbacks() -> Iterator[list[str]]:
    """Yields a list that afterwards holds the lines of every `FallbackWarning`."""
    lines: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        yield lines
    for x in caught:
        if x.category is FallbackWarning:
            head, *listing = str(x.message).split("\n  ")
            lines += [line + " (and the rest of its graph)" * ("whole" in head) for line in listing]
        else:
            warnings.warn_explicit(x.message, x.category, x.filename, x.lineno)


def _times(
    fresh: Callable[[], Callable[[], Any]],
    gpu: InterpretedGpu | None,
    before: Callable[[], None] = lambda: None,
) -> list[float]:
    times, wait = list[float](), functools.partial((gpu or HOST).raise_errors, wait=True)
    while len(times) < _FEWEST_CALLS or (len(times) < _MOST_CALLS and sum(times) < _SECONDS):
        call = fresh()
        before()
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return times


def _new_logs(programs: Sequence[Any]) -> list[list[Run]]:
    for program in programs:
        program.log = []
    return [program.log for program in programs]


def _by_program(stages: Sequence[Stage]) -> list[list[Stage]]:
    ends = [k for k, stage in enumerate(stages) if stage.name == "program"]
    return [list(stages[start + 1 : end]) for start, end in zip([-1, *ends], ends, strict=False)]


def _graph(stages: Sequence[Stage], calls: Sequence[Sequence[Run]]) -> Compiled | None:
    """One program's facts, or None if it has not run, as a branch that is not taken has not."""
    if not (calls := [runs for runs in calls if runs]):
        return None
    made = {stage.name: stage.result for stage in stages}
    program, sizes = made["memory"], calls[0][0].sizes
    seconds = [
        statistics.median(sum(run.seconds[k] for run in runs) for runs in calls)
        for k in range(len(program.steps))
    ]
    texts = (
        StageText(name, time, f"{len(x):,} bytes" if isinstance(x, bytes) else str(x))
        for name, x, time in stages
    )
    tiles = made["llvm" if "llvm" in made else "triton"].tiles
    return Compiled(
        tuple(steps_of(program, tiles, calls[0], seconds, "llvm" in made)),
        tuple(blocks_of(program, sizes)),
        sum(not isinstance(home, int) for home in program.memory.homes.values()),
        tuple(texts),
    )


@functools.cache
def _limit(threads: int) -> Limit:
    return Limit(host().cpu, threads, ceilings.flops(threads), ceilings.bandwidth(threads))


@functools.cache
def _gpu_limit(gpu: InterpretedGpu) -> Limit:
    return Limit(gpu.model, 0, *ceilings.of_gpu(gpu))
