"""Runs ONNX's node tests. A crash costs one case."""

import argparse
import collections
import fnmatch
import functools
import os

from isolation import Crash, isolated

from onnx_conformance.cases import all_cases, is_ordinary, outcome


def main():
    parser = argparse.ArgumentParser("onnx_conformance", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns, such as 'resize*'")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--all-types", action="store_true")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    os.environ["RUSHLIGHT_CACHE_DIR"] = os.devnull
    names = [
        name
        for name, case in all_cases().items()
        if any(fnmatch.fnmatch(name, x) for x in options.names)
        if options.all_types or is_ordinary(case)
    ]
    counts, judge = collections.Counter(), functools.partial(outcome, target=options.target)
    for name, result in isolated(judge, names, options.jobs, timeout=60, jobs_per_worker=400):
        result = f"crashed: {result.reason}" if isinstance(result, Crash) else result
        counts[result.partition(":")[0]] += 1
        if result != "pass":
            print(f"{name}: {result}", flush=True)
    print(dict(counts))


main()
