"""Saved MiniLM with dynamic sizes, in a venv that has no PyTorch and in this one beside PyTorch."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import timing
import torch
import workloads

import rushlight

SIZES = (1, 16), (8, 128)
SERVER = """
import importlib.util, json, statistics, sys, time
folder, beside_torch = sys.argv[1], sys.argv[2] == "True"
assert beside_torch == bool(importlib.util.find_spec("torch"))
if beside_torch:
    import torch
import numpy as np, rushlight
run, figures = rushlight.load(folder + "/minilm.rush"), []
for name in sys.argv[3:]:
    ids, mask, expected = np.load(f"{folder}/{name}.npz").values()
    result, times = run(ids, mask), []
    figures = figures or [time.time()]
    assert abs(result - expected).max() < 1e-4
    while sum(times) < 0.5:
        start = time.perf_counter()
        run(ids, mask)
        times.append(time.perf_counter() - start)
    figures.append(statistics.median(times))
print(json.dumps(figures))
"""


def serve(python: str, folder: str, names: list[str]) -> list[float]:
    """The seconds from the start of a process to its first result, and then for each size."""
    command, start = [python, "-c", SERVER, folder, str(python == sys.executable)], time.time()
    first, *calls = json.loads(subprocess.check_output([*command, *names]))
    return [first - start, *calls]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="that of the venv without PyTorch")
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    timing.print_machine()
    minilm, names = workloads.minilm(4, 48), [f"{batch}×{length}" for batch, length in SIZES]
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    program = rushlight.export(minilm.module(), minilm.args, dynamic_shapes=[(axes, axes)])
    with tempfile.TemporaryDirectory() as folder:
        program.compile().save(Path(folder) / "minilm.rush")
        for name, size in zip(names, SIZES, strict=True):
            args = workloads.padded_tokens(*size)
            np.savez(Path(folder) / name, *args, minilm.function(*args))
        pythons = options.python, sys.executable
        rounds = np.array(
            [[serve(x, folder, names) for x in pythons] for _ in range(options.rounds)]
        )
    (first, *alone), (_, *beside) = rounds.transpose(1, 2, 0)
    rows = {"From the start of the process to the first result, s": statistics.median(first)}
    for name, ours, theirs in zip(names, alone, beside, strict=True):
        rows[f"At {name}, × its speed beside PyTorch"] = timing.speed(ours, theirs)
    timing.print_table({"Measure": name, "Figure": float(x)} for name, x in rows.items())


if __name__ == "__main__":
    main()
