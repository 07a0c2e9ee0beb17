"""Measures each workload beside eager PyTorch and Inductor, and prints a Markdown table.

Every measurement has a process of its own, and they run one after another.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import workloads

COMPILERS = ("inductor", "rushlight")
TOLERANCE = 1e-4
BLOCK_SECONDS = 0.3
PAUSE_SECONDS = 0.05
"""Lets the threads of one contender stop spinning before the next is timed."""


def compiled(workload: workloads.Workload, compiler: str, dynamic: bool) -> Callable[..., Any]:
    options = {"fallback": "error"} if compiler == "rushlight" else None
    return torch.compile(
        workload.function, backend=compiler, fullgraph=True, dynamic=dynamic, options=options
    )


def cold_seconds(name: str, compiler: str, dynamic: bool) -> float:
    """From the call to `torch.compile` to the first result."""
    workload = workloads.load(name)
    start = time.perf_counter()
    compiled(workload, compiler, dynamic)(*workload.args)
    return time.perf_counter() - start


def block_seconds(function: Callable[..., Any], args: tuple[Any, ...]) -> float:
    """The median time of a call, within one block of them."""
    time.sleep(PAUSE_SECONDS)
    function(*args)
    times: list[float] = []
    while len(times) < 3 or sum(times) < BLOCK_SECONDS:
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(name: str, compilers: list[str], dynamic: bool, rounds: int) -> dict[str, Any]:
    workload = workloads.load(name)
    contenders = {compiler: compiled(workload, compiler, dynamic) for compiler in compilers}
    expected = workload.function(*workload.args)
    errors = {
        compiler: float((function(*workload.args) - expected).abs().max() / expected.abs().max())
        for compiler, function in contenders.items()
    }
    contenders["eager"] = workload.function
    times: dict[str, list[float]] = {contender: [] for contender in contenders}
    for _ in range(rounds):
        for contender, function in contenders.items():
            times[contender].append(block_seconds(function, workload.args))
    return {"errors": errors, "times": times}


def in_fresh_process(cache: str, function: str, *args: Any) -> Any:
    command = [sys.executable, __file__, "--child", json.dumps([function, args])]
    environment = os.environ | {
        "TORCHINDUCTOR_CACHE_DIR": cache,
        "TMPDIR": cache,
        "RUSHLIGHT_CACHE_DIR": cache,
    }
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} ({torch.backends.cpu.get_cpu_capability()})"


def report(names: list[str], compilers: list[str], dynamic: bool, rounds: int) -> bool:
    """Prints the table, and says whether every answer of Rushlight's was right."""
    print(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    titles = [compiler.capitalize() for compiler in compilers]
    columns = ["Workload", "Eager, ms", *(f"{title}, × eager" for title in titles)]
    columns += [*(f"{title} cold, s" for title in titles), "Rushlight's error"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    right = True
    for name in names:
        # The cache starts empty, and the race then finds Inductor's kernels in it.
        with tempfile.TemporaryDirectory() as cache:
            cold = [in_fresh_process(cache, "cold_seconds", name, c, dynamic) for c in compilers]
            result = in_fresh_process(cache, "race", name, compilers, dynamic, rounds)
        eager, errors = result["times"]["eager"], result["errors"]
        cells = [name, f"{statistics.median(eager) * 1e3:.1f}"]
        for compiler in compilers:
            ratios = [a / b for a, b in zip(eager, result["times"][compiler], strict=True)]
            wrong = "" if errors[compiler] <= TOLERANCE else " (wrong)"
            cells.append(f"{statistics.median(ratios):.2f}{wrong}")
        cells += [*(f"{seconds:.1f}" for seconds in cold), f"{errors['rushlight']:.0e}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        right &= errors["rushlight"] <= TOLERANCE
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(workloads.WORKLOADS)}")
    parser.add_argument("--dynamic", action="store_true", help="compile with dynamic=True")
    parser.add_argument("--no-inductor", action="store_true", help="it needs a C++ compiler")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        function, args = json.loads(options.child)
        warnings.simplefilter("ignore", UserWarning)
        with torch.no_grad():
            print(json.dumps({"cold_seconds": cold_seconds, "race": race}[function](*args)))
        return
    if unknown := set(options.names) - set(workloads.WORKLOADS):
        parser.error(f"unknown workload: {', '.join(sorted(unknown))}")
    names = options.names or list(workloads.WORKLOADS)
    if not report(names, list(COMPILERS[options.no_inductor :]), options.dynamic, options.rounds):
        sys.exit(f"Rushlight's answer was further than {TOLERANCE} from eager's.")


if __name__ == "__main__":
    main()
