"""Times the steps of a model that has been compiled with every stage kept."""

from __future__ import annotations

import dataclasses
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rushlight.program.snapshot import LayerReport
from rushlight.runtime.devices import HOST
from rushlight.runtime.native import Run
from rushlight.support.dump import Stage
from rushlight.support.files import output_path, replacing
from rushlight.support.formats import warn_if_misnamed
from rushlight.targets.cpu.machine import host
from rushlight.tools import ceilings
from rushlight.tools.explain import page, table
from rushlight.tools.explain.facts import Compiled, Facts, Limit, StageText
from rushlight.tools.explain.steps import blocks_of, steps_of

if TYPE_CHECKING:
    from rushlight.runtime.gpu.devices import InterpretedGpu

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


def measured(
    name: str,
    fresh: Callable[[], Callable[[], Any]],
    stages: Sequence[Stage],
    threads: Callable[[], int],
    layers: tuple[LayerReport, ...],
) -> Facts:
    """Times the calls that `fresh` gives. By the end of the first, `stages` has their code."""
    fresh()()
    programs = [stage.result for stage in stages if stage.name == "program"]
    gpu = next((x.device for x in programs if _is_on_triton(x)), None)
    seconds = statistics.median(_times(fresh, gpu))
    logs: list[list[list[Run]]] = []
    _times(fresh, gpu, before=lambda: logs.append(_new_logs(programs)))
    own_stages = _by_program(stages)[: len(programs)]
    graphs = (_graph(own, [x[k] for x in logs]) for k, own in enumerate(own_stages))
    limit = _gpu_limit(gpu) if gpu else _limit(threads())
    return Facts(name, seconds, limit, tuple(filter(None, graphs)), (), (), layers)


def _is_on_triton(program: object) -> bool:
    """Importing the launcher would import PyTorch."""
    launcher = sys.modules.get("rushlight.targets.triton.launcher")
    return isinstance(program, getattr(launcher, "TritonGraph", ()))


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
