"""Sweeps ONNX's node tests, and fails on whatever differs from the ledger. A crash costs one case.

With no patterns, it runs every case on the CPU, and a seeded sample in each dialect.
"""

import argparse
import fnmatch
import os
import sys
import zlib

from isolation import Crash, isolated

from onnx_conformance import ledger
from onnx_conformance.cases import DIALECTS, all_cases, is_ordinary, outcome

TARGETS = "cpu", "linalg", "stablehlo", "tosa"


def chosen_cases(options):
    cases, known = all_cases(), ledger.read()
    names = [
        name
        for name, case in cases.items()
        if any(fnmatch.fnmatchcase(name, x) for x in options.names or ["*"])
        if options.all_types or not options.names or is_ordinary(case)
    ]
    for target in options.target or TARGETS[: 1 if options.names else None]:
        due = [x for x in names if target not in DIALECTS or is_ordinary(cases[x])]
        if target in DIALECTS and not options.names:
            # By a hash, so that a case's coming or going changes little else.
            due = sorted(due, key=lambda x: zlib.crc32(f"{x} {target}".encode()))[: options.sample]
        # Of the other targets, only what passes on the CPU is asked.
        is_whole = target == "cpu" or options.names
        yield from ((target, x) for x in due if is_whole or x not in known.get("cpu", ()))


def main():
    parser = argparse.ArgumentParser("onnx_conformance", description=__doc__)
    parser.add_argument("names", nargs="*", help="patterns, such as 'resize*'")
    parser.add_argument(
        "--target", nargs="+", help=f"reference, triton, cpu, {', '.join(DIALECTS)}"
    )
    parser.add_argument("--all-types", action="store_true", help="with patterns: strings and so on")
    parser.add_argument("--sample", type=int, default=100, help="the cases for each dialect")
    parser.add_argument("--jobs", type=int, help="by default 2, or 1 with patterns")
    parser.add_argument("--write-ledger", action="store_true", help="from this run's results")
    options = parser.parse_args()
    os.environ |= {"RUSHLIGHT_CACHE_DIR": os.devnull, "OMP_NUM_THREADS": "1"}
    if not (cases := [*chosen_cases(options)]):
        parser.error("no case matches")
    jobs, known, results = options.jobs or (1 if options.names else 2), ledger.read(), {}
    surprises = 0
    for case, result in isolated(lambda x: outcome(all_cases()[x[1]], x[0]), cases, jobs, 120, 400):
        result = results[case] = (
            f"crashed: {result.reason}" if isinstance(result, Crash) else result
        )
        wanted = ledger.expected_kind(known, *case)
        surprises += (differs := ledger.kind_of(result) != wanted)
        if differs or (options.names and result != "pass"):
            note = f" (the ledger has {wanted})" * (differs and wanted != "pass")
            print(f"{' '.join(case)}: {result}{note}", flush=True)
    print(ledger.table(results, lambda name: is_ordinary(all_cases()[name])))
    if options.write_ledger:
        ledger.write(results)
    elif surprises:
        sys.exit(f"{surprises} cases differ from the ledger")


if __name__ == "__main__":
    main()
