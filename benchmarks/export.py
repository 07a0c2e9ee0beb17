"""Measures export to MLIR beside the torch-mlir package, and prints Markdown tables.

First the time to export with dynamic sizes; then how fast IREE runs each one's static linalg.
Every measurement has a process of its own, and they run one after another.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import workloads
from timing import block_seconds, print_machine

import rushlight

TORCH_MLIR = Path(sys.prefix) / "torch-mlir"
"""Where `make bench-export` installs it."""
DIALECTS = {"linalg": "linalg-on-tensors", "stablehlo": "stablehlo", "tosa": "tosa"}
BATCH, LENGTH = torch.export.Dim("batch", max=64), torch.export.Dim("length", max=512)
DYNAMIC = {
    "minilm-8x128": [{0: BATCH, 1: LENGTH}] * 2,
    "resnet-50": [{0: BATCH}],
    "distilgpt2-1x64": [{1: LENGTH}],
}
RACED = ("minilm-1x16", "minilm-8x128", "resnet-50")


def exported(name: str, dynamic: bool) -> tuple[torch.export.ExportedProgram, float]:
    workload = workloads.load(name)
    args = workload.args
    for module in workload.model.modules():  # torch-mlir fails on a buffer that is not persistent.
        module._non_persistent_buffers_set.clear()
    if dynamic and name == "resnet-50":  # Export would fix a batch of one.
        args = (args[0].repeat(2, 1, 1, 1),)
    start = time.perf_counter()
    shapes = (tuple(DYNAMIC[name]),) if dynamic else None
    program = torch.export.export(workload.module(), args, dynamic_shapes=shapes)
    return program, time.perf_counter() - start


def write(exporter: str, name: str, dialect: str, dynamic: bool, path: str) -> dict[str, Any]:
    """The seconds that `torch.export.export` takes, and those from there to the file."""
    if exporter == "torch-mlir":
        sys.path.append(str(TORCH_MLIR))
        from torch_mlir import fx
    program, capture = exported(name, dynamic)
    start = time.perf_counter()
    if exporter == "torch-mlir":
        Path(path).write_text(str(fx.export_and_import(program, output_type=DIALECTS[dialect])))
    elif dynamic:
        rushlight.export(program).save_mlir(path, dialect)
    else:  # With the weights in the text, as torch-mlir has them.
        Path(path).write_text(rushlight.export(program).to_mlir(dialect))
    return {
        "capture": capture,
        "seconds": time.perf_counter() - start,
        "bytes": os.path.getsize(path),
    }


def race(name: str, paths: dict[str, str], rounds: int) -> dict[str, Any]:
    import iree.compiler
    import iree.runtime as rt

    workload, config = workloads.load(name), rt.Config("local-task")
    expected = workload.function(*workload.args).numpy()
    arrays = tuple(rt.asdevicearray(config.device, x.numpy()) for x in workload.args)
    functions, errors = {}, {}
    for exporter, path in paths.items():
        flags = ["--iree-llvmcpu-target-cpu=host"]
        binary = iree.compiler.compile_file(path, target_backends=["llvm-cpu"], extra_args=flags)
        module = rt.load_vm_module(rt.VmModule.copy_buffer(config.vm_instance, binary), config)
        functions[exporter] = module.main
        errors[exporter] = float(
            abs(module.main(*arrays).to_host() - expected).max() / abs(expected).max()
        )
    times: dict[str, list[float]] = {exporter: [] for exporter in paths}
    for _ in range(rounds):
        for exporter, function in functions.items():
            times[exporter].append(block_seconds(functools.partial(function, *arrays)))
    return {"errors": errors, "times": times}


def in_fresh_process(function: str, *args: Any) -> Any:
    """None if it fails."""
    command = [sys.executable, __file__, "--child", json.dumps([function, args])]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(f"{function}{args[:3]} failed: {done.stderr.strip()[-300:]}", file=sys.stderr)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def export_times(folder: str, dialects: list[str]) -> None:
    row(
        "Model",
        "Dialect",
        "torch.export, s",
        "Rushlight, s",
        "Text, MB",
        "torch-mlir, s",
        "Text, MB",
    )
    print("|---" * 7 + "|")
    for name in DYNAMIC:
        for dialect in dialects:
            ours, theirs = (
                in_fresh_process(
                    "write",
                    exporter,
                    name,
                    dialect,
                    True,
                    f"{folder}/{name}.{exporter}.{dialect}.mlir",
                )
                for exporter in ("rushlight", "torch-mlir")
            )
            cells = [
                cell
                for x in (ours, theirs)
                for cell in (
                    (f"{x['seconds']:.1f}", f"{x['bytes'] / 1e6:.2f}") if x else ("fails", "")
                )
            ]
            row(
                name.rpartition("-")[0] if "x" in name else name,
                dialect,
                f"{ours['capture']:.1f}",
                *cells,
            )


def iree_times(folder: str, rounds: int) -> None:
    row("Workload", "From torch-mlir, ms", "From Rushlight, × that time", "Rushlight's error")
    print("|---" * 4 + "|")
    for name in RACED:
        paths = {exporter: f"{folder}/{exporter}.mlir" for exporter in ("rushlight", "torch-mlir")}
        for exporter, path in paths.items():
            in_fresh_process("write", exporter, name, "linalg", False, path)
        result = in_fresh_process("race", name, paths, rounds)
        ours, theirs = result["times"].values()
        ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
        row(
            name,
            f"{statistics.median(theirs) * 1e3:.1f}",
            f"{ratio:.2f}",
            f"{result['errors']['rushlight']:.0e}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["export", "iree"])
    parser.add_argument("--dialects", nargs="+", choices=DIALECTS, default=list(DIALECTS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        function, args = json.loads(options.child)
        warnings.simplefilter("ignore")
        with torch.no_grad():
            print(json.dumps({"write": write, "race": race}[function](*args)))
        return
    print_machine()
    print()
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "iree":
            export_times(folder, options.dialects)
            print()
        if options.only != "export":
            iree_times(folder, options.rounds)


if __name__ == "__main__":
    main()
