"""MiniLM under Wine and on Linux, in two resident processes that take turns, on two threads."""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timing
import torch
import workloads

import rushlight
from rushlight.runtime import threads

SIZES = (1, 16), (8, 128)
THREADS = 2
FILES = "config.json", "model.safetensors"


def compiled_calls(folder: str) -> dict[str, Callable[[], Any]]:
    """Each way in at each size, checked against this system's eager PyTorch."""
    model, calls = workloads.pretrained("AutoModel", folder), {}

    def encode(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, attention_mask=mask).last_hidden_state

    options: Any = {"freeze": True, "fallback": "error"}
    for batch, length in SIZES:
        torch.manual_seed(0)
        args = workloads.padded_tokens(batch, length)
        ways = {
            "torch.compile": torch.compile(
                encode, backend="rushlight", fullgraph=True, dynamic=False, options=options
            ),
            "export": rushlight.export(
                workloads.Workload(encode, args, model).module(), args
            ).compile(),
        }
        for way, run in ways.items():
            torch.testing.assert_close(run(*args), encode(*args), rtol=1e-4, atol=1e-4)
            calls[f"{batch}×{length}, {way}"] = functools.partial(run, *args)
    return calls


@torch.no_grad()
def serve(folder: str) -> None:
    """Prints the names of its cases, and then the time of each that is asked for."""
    torch.set_num_threads(THREADS)
    calls = compiled_calls(folder)
    assert threads.services(THREADS)[0] == torch.get_num_threads() == THREADS
    print(json.dumps([Path(threads.runtime_file() or "").name, *calls]), flush=True)
    for line in sys.stdin:
        print(timing.block_seconds(calls[json.loads(line)]), flush=True)


def ask(server: subprocess.Popen[str], case: str | None = None) -> Any:
    assert server.stdin and server.stdout
    if case:
        print(json.dumps(case), file=server.stdin, flush=True)
    if not (line := server.stdout.readline()):
        sys.exit(f"{server.args!r} ended with status {server.wait()}")
    return json.loads(line)


def main() -> None:
    import huggingface_hub

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the script that runs Windows' Python")
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    timing.print_machine()
    files = (huggingface_hub.hf_hub_download(workloads.MINILM, x) for x in FILES)
    (folder,), script = {Path(x).parent for x in files}, os.path.abspath(__file__)
    # Intel's OpenMP would spin for 200 ms after a call, into the other process's turn.
    environment = {"KMP_BLOCKTIME": "20"} | os.environ
    settings: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment}
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(subprocess.Popen(command, text=True, **settings))
            for command in (
                [sys.executable, script, "--serve", str(folder)],
                [options.python, f"Z:{script}", "--serve", f"Z:{folder}"],
            )
        ]
        (linux_openmp, *cases), (windows_openmp, *_) = map(ask, servers)
        print(f"Both match eager, on the threads of {linux_openmp} and of {windows_openmp}.")

        def row(case: str) -> dict[str, Any]:
            rounds = ([ask(x, case) for x in servers] for _ in range(options.rounds))
            linux, windows = zip(*rounds, strict=True)
            return {
                "MiniLM": case,
                "Linux, ms": statistics.median(linux) * 1e3,
                "Wine, ms": statistics.median(windows) * 1e3,
                "× Linux's speed": timing.speed(windows, linux),
            }

        timing.print_table(map(row, cases))


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main()
