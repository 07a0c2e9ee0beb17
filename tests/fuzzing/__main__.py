"""Fuzzes a range of seeds in worker processes, and prints what fails, shrunk."""

import argparse
import contextlib
import functools
import logging
import os
import sys
import warnings

import torch
from isolation import Crash, isolated

from fuzzing.checking import check, check_lazily, failure, shrunk
from fuzzing.planted import PLANTED
from fuzzing.programs import generate


def outcome(seed, bug=None, target=None):
    """The failure or None, and the primitives that were compiled."""
    primitives, program = set(), generate(seed)
    targets = [target] if target else ["reference", "cpu"]
    how = functools.partial(check, primitives=primitives, targets=targets)
    how = check_lazily if target == "lazy" else how
    with PLANTED[bug]() if bug else contextlib.nullcontext():
        if error := failure(program, how):
            error = f"{type(error).__name__}: {error}\n{program if bug else shrunk(program, how)}"
    return error, primitives


def outcomes(seeds, jobs, **settings):
    """A crash is a failure too."""
    for seed, result in isolated(functools.partial(outcome, **settings), seeds, jobs, 600, 400):
        crashed = isinstance(result, Crash)
        yield seed, *((f"{result.reason}\n{generate(seed)}", set()) if crashed else result)


def main():
    parser = argparse.ArgumentParser(prog="fuzzing", description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--plant", action="store_true", help="show that planted bugs are caught")
    parser.add_argument(
        "--target", choices=["lazy", "triton"], help="not the CPU and its reference"
    )
    options = parser.parse_args()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["RUSHLIGHT_CACHE_DIR"] = os.devnull
    # This imports all that the workers need.
    failure(next(x for x in map(generate, range(100)) if x.is_dynamic))
    seeds = range(options.first, options.first + options.count)
    if options.plant:
        for bug in PLANTED:
            caught = next(
                (x for x, error, _ in outcomes(seeds, options.jobs, bug=bug) if error), None
            )
            if caught is None:
                sys.exit(f"{bug}: missed")
            print(f"{bug}: caught by seed {caught}")
        return
    failures, untraced, seen = 0, 0, set()
    for seed, error, primitives in outcomes(seeds, options.jobs, target=options.target):
        failures += bool(error)
        untraced += not (primitives or error or options.target == "lazy")
        seen |= primitives
        if error or (seed + 1) % 250 == 0:
            print(f"seed {seed}: {error or f'{failures} failures so far'}", flush=True)
    print(f"{len(seeds)} programs, {failures} failures, {untraced} that PyTorch could not trace")
    print("primitives:", *sorted(seen))
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
