"""How well each model's work divides among many threads, by counting tasks. It needs one core.

Each kernel is timed on one thread, and its time is spread evenly over the tasks that it has for a
given number of threads. A replay of the pool's rules (shares, chunks, stealing) then says when the
last task would end. Memory bandwidth and repeated packing are left out, so the figures are bounds.
"""

import argparse
import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import timing
import torch
import workloads

import rushlight
from rushlight.ir import sizes
from rushlight.runtime import cache
from rushlight.runtime.native import NativeGraph
from rushlight.targets.cpu import entry, target
from rushlight.targets.cpu.codegen.indices import THREADS
from rushlight.targets.cpu.codegen.tasks import Tasks
from rushlight.targets.cpu.thread_pool import VICTIMS_A_CHUNK

HANDOVER_SECONDS = 2e-6
"""What is assumed for posting a step's tickets and hearing that it has ended."""
MACHINES = {
    "8 cores": [1.0] * 8,
    "16 cores": [1.0] * 16,
    "64 cores": [1.0] * 64,
    "8 fast + 16 at half speed": [1.0, 0.5, 0.5] * 8,
}


@dataclass(frozen=True)
class TimedKernel:
    kind: str
    tasks: Tasks
    seconds: float

    def division(self, threads: int) -> tuple[int, int, int]:
        """How many tasks it has, how many threads share them, and how many make a chunk."""
        facts = self.tasks.count, self.tasks.threads, self.tasks.chunk
        count, sharers, chunk = (sizes.evaluate(x, {THREADS: threads}) for x in facts)
        return count, min(sharers, count), chunk

    def seconds_on(self, speeds: Sequence[float]) -> float:
        count, sharers, chunk = self.division(len(speeds))
        if sharers <= 1:
            return self.seconds
        return self.seconds / count * makespan(count, chunk, speeds[:sharers]) + HANDOVER_SECONDS


def makespan(count: int, chunk: int, speeds: Sequence[float]) -> float:
    """When the last task ends, in the time of one task at speed 1. Worker 0 is the leader."""
    n, end = len(speeds), 0.0
    left = [math.ceil(count * (k + 1) / n) - math.ceil(count * k / n) for k in range(n)]
    victims = min(n - 1, (count // (n * chunk) + 1) * VICTIMS_A_CHUNK)
    idle = [(0.0, worker, 0) for worker in range(n)]
    while idle:
        time, worker, k = heapq.heappop(idle)
        end, owner = max(end, time), (worker + k) % n
        if claimed := min(chunk, left[owner]):
            left[owner] -= claimed
            heapq.heappush(idle, (time + claimed / speeds[worker], worker, k))
        elif k < (victims if worker else n - 1):
            heapq.heappush(idle, (time, worker, k + 1))
    return end


def timed_kernels(workload: workloads.Workload) -> list[TimedKernel]:
    tasks, programs, graphs = {}, [], []
    write_kernel, generate = entry.write_kernel, entry.generate

    def writing(*args: Any) -> Any:
        function = write_kernel(*args)
        tasks.update(dict.fromkeys(args[3].words, function.tasks))
        return function

    with (
        mock.patch.object(cache, "read", lambda _: None),
        mock.patch.object(cache, "read_file", lambda _: None),
        mock.patch.object(entry, "write_kernel", writing),
        mock.patch.object(entry, "generate", lambda *x: programs.append(x[0]) or generate(*x)),
        mock.patch.object(
            target, "NativeGraph", lambda *x: graphs.append(NativeGraph(*x)) or graphs[-1]
        ),
    ):
        run = rushlight.export(workload.module(), workload.args).compile()
    graphs[-1].log = log = []
    for _ in range(7):
        run(*workload.args)
    times = map(min, zip(*(x.seconds for x in log), strict=True))
    steps = zip(programs[-1].steps, times, strict=True)
    return [TimedKernel(type(x.nests[0]).__name__, tasks[x], t) for x, t in steps if x in tasks]


def rows(names: Sequence[str], worst: int) -> Iterator[dict[str, Any]]:
    for name in names:
        kernels = timed_kernels(workloads.load(name))
        total = sum(x.seconds for x in kernels)
        by_count, passed = sorted((x.division(64)[0], x.seconds) for x in kernels), 0.0
        count, seconds = next(x for x in by_count if (passed := passed + x[1]) >= total / 2)
        row = {"Model": name, "Median tasks": count, "µs each": round(seconds / count * 1e6)}
        for title, speeds in MACHINES.items():
            row[title] = f"{total / sum(x.seconds_on(speeds) for x in kernels):.1f}×"
        yield row
        costs: dict[tuple[Any, ...], float] = {}
        for x in kernels:
            key = x.kind, *x.division(64)
            costs[key] = costs.get(key, 0) + x.seconds_on(MACHINES["64 cores"])
        for key in sorted(costs, key=costs.__getitem__, reverse=True)[:worst]:
            share = costs[key] / sum(costs.values())
            yield {
                "Model": "{}: {} tasks, {} threads, chunks of {}".format(*key),
                "64 cores": f"{share:.0%}",
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*workloads.MODELS])
    parser.add_argument(
        "--worst", type=int, default=0, help="list the costliest kernels on 64 cores"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    timing.print_machine()
    with torch.no_grad():
        timing.print_table(rows(options.workloads, options.worst))


if __name__ == "__main__":
    main()
