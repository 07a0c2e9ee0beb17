"""Each workload on a GPU, beside eager PyTorch and Inductor."""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import contenders
import timing
import torch
import workloads


def finished(call: Callable[[], torch.Tensor]) -> torch.Tensor:
    result = call()
    torch.cuda.synchronize()
    return result


@torch.no_grad()
def measured(name: str, rounds: int) -> dict[str, Any]:
    workload = workloads.load(name)
    if workload.model is not None:
        workload.model.cuda()
    workload = workloads.Workload(workload.function, tuple(x.cuda() for x in workload.args))
    calls, row = {"Eager": functools.partial(workload.function, *workload.args)}, {}
    expected = finished(calls["Eager"])
    for peer in ("Inductor", "Rushlight"):
        start, calls[peer] = time.perf_counter(), contenders.CONTENDERS[peer](workload)
        error = (finished(calls[peer]) - expected).abs().max() / expected.abs().max()
        row[f"{peer}: first result, s"] = f"{time.perf_counter() - start:.1f}"
    times = timing.race({k: functools.partial(finished, x) for k, x in calls.items()}, rounds)
    eager = times.pop("Eager")
    speeds = {f"{peer}, × eager": timing.speed(each, eager) for peer, each in times.items()}
    first = {"Workload": name, "Eager, ms": statistics.median(eager) * 1e3}
    return first | speeds | row | {"Rushlight's error": f"{float(error):.0e}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(workloads.WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU, and a build of PyTorch for it.")
    torch.backends.cudnn.allow_tf32 = False  # So that all three compute in float32.
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    timing.print_table(measured(name, options.rounds) for name in options.names)


if __name__ == "__main__":
    main()
