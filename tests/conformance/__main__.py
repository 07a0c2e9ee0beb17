"""Sweeps PyTorch's OpInfo and ModuleInfo entries, and fails on whatever differs from the ledger.

A crash costs one case. Results are kept as they come, so a sweep can be resumed.
"""

import argparse
import fnmatch
import functools
import itertools
import json
import logging
import os
import sys
from pathlib import Path

import torch
from isolation import Crash, isolated

from conformance import entries, ledger, targets
from conformance.cases import Case, Outcome, run_case

SWEEPS = [
    *itertools.product(["cpu"], ["static", "dynamic"], ["float32"]),
    *itertools.product(["cpu"], ["static"], ["float64", "bfloat16", "int64", "uint8", "bool"]),
    ("reference", "static", "float32"),
    ("triton", "static", "float32"),
    ("cpu-gradients", "static", "float32"),
    ("lazy", "dynamic", "float32"),
    ("lazy-gradients", "static", "float32"),
    ("linalg", "dynamic", "float32"),
    ("linalg-llvm", "dynamic", "float32"),
    ("stablehlo", "dynamic", "float32"),
    ("tosa", "static", "float32"),
]


def outcomes(cases, options):
    """Yields each case with its outcome, as it ends."""
    run = functools.partial(run_case, most_samples=options.samples, verbose=options.verbose)
    for case, outcome in isolated(run, cases, options.jobs, options.timeout):
        yield case, Outcome("crash", outcome.reason) if isinstance(outcome, Crash) else outcome


def chosen_cases(options):
    given = options.target, options.sizes, options.dtype
    sweeps = SWEEPS
    for k, wanted in enumerate(given):
        sweeps = [sweep for sweep in sweeps if not wanted or sweep[k] in wanted]
    if all(given) or set(options.target or ()) & set(targets.FOREIGN):
        usual = ["cpu"], ["static"], ["float32"]
        sweeps = itertools.product(*(x or y for x, y in zip(given, usual, strict=True)))
    # Of the other targets, only what passes on the CPU is asked.
    failing = ledger.read_ledger()["cpu static float32"]
    return [
        Case(*sweep, name)
        for sweep in sweeps
        for name in entries.names(getattr(torch, sweep[2]), Case(*sweep, "").has_gradients)
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.entries or ["*"])
        if sweep[0] == "cpu" or name not in failing
    ]


def warm_up(cases):
    """What the children would each have to import, or set up."""
    torch.set_num_threads(1)
    os.environ["RUSHLIGHT_CACHE_DIR"] = os.devnull
    logging.disable(logging.CRITICAL)
    run_case(Case("cpu", "dynamic", "float32", "add"), 1)
    if any(case.has_gradients for case in cases):
        run_case(Case("cpu-gradients", "static", "float32", "add"), 1)
    if any(case.target in targets.DIALECTS for case in cases):
        import iree.runtime  # noqa: F401
        import jax  # noqa: F401

        run_case(Case("tosa", "static", "float32", "add"), 1)


def main():
    parser = argparse.ArgumentParser(prog="conformance", description=__doc__)
    parser.add_argument("entries", nargs="*", help="names or patterns: sort, 'nn.*', 'module.*'")
    parser.add_argument("--target", nargs="+", choices=targets.NATIVE + targets.DIALECTS)
    parser.add_argument("--sizes", nargs="+", choices=["static", "dynamic"])
    parser.add_argument("--dtype", nargs="+")
    parser.add_argument("--samples", type=int, help="at most this many of each entry's")
    parser.add_argument("--resume", action="store_true", help="skip the cases that have results")
    parser.add_argument("--ledger", type=Path, default=ledger.LEDGER, help="a target's own")
    parser.add_argument("--results", type=Path, help="by default, in build/, one for each ledger")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for one case")
    parser.add_argument("--verbose", action="store_true", help="show every sample that fails")
    parser.add_argument("--write-ledger", action="store_true", help="from the results so far")
    parser.add_argument("--write-table", action="store_true", help="likewise, in docs/coverage.md")
    options = parser.parse_args()
    owner = options.ledger.resolve().parent.name
    options.results = options.results or ledger.ROOT / "build" / f"{owner}.jsonl"
    results = ledger.read_results(options.results)
    if options.write_ledger:
        return ledger.write_ledger(results, options.ledger)
    if options.write_table:
        return ledger.write_table(results)
    if not (cases := chosen_cases(options)):
        parser.error("no entry matches")
    known = ledger.read_ledger(options.ledger)
    due = [x for x in cases if not (options.resume and x in results)]
    warm_up(due)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for done, (case, outcome) in enumerate(outcomes(due, options), 1):
        results[case] = outcome
        with options.results.open("a") as log:
            print(json.dumps([*case, *outcome]), file=log)
        if outcome.kind != (wanted := ledger.expected_kind(known, case)):
            news = f"{outcome.kind}, not {wanted}: {outcome.reason}"
            print(f"[{done}/{len(due)}] {' '.join(case)}: {news}", flush=True)
    print(ledger.table({case: results[case] for case in cases}))
    if surprises := sum(results[x].kind != ledger.expected_kind(known, x) for x in cases):
        sys.exit(f"{surprises} cases differ from the ledger")


if __name__ == "__main__":
    main()
