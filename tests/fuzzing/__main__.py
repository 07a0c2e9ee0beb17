"""Fuzzes a range of seeds, each batch in a process of its own, and prints what fails, shrunk."""

import argparse
import contextlib
import logging
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

from fuzzing.checking import failure, shrunk
from fuzzing.planted import PLANTED
from fuzzing.programs import generate

BATCH = 25


def _work(connection, seeds, bug):
    with PLANTED[bug]() if bug else contextlib.nullcontext():
        for seed in seeds:
            primitives, program = set(), generate(seed)
            if error := failure(program, primitives=primitives):
                error = f"{type(error).__name__}: {error}\n{program if bug else shrunk(program)}"
            connection.send((seed, error, primitives))
            if bug and error:
                return


def outcomes(seeds, bug=None):
    """For each seed, its failure or None, and its primitives. A crash is a failure too."""
    found, context = [], multiprocessing.get_context("fork")
    while len(found) < len(seeds) and not (bug and found and found[-1][1]):
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(theirs, seeds[len(found) :], bug))
        process.start()
        while process.is_alive() or ours.poll():
            found += [ours.recv()] if ours.poll(0.1) else []
        if process.exitcode:
            seed = seeds[len(found)]
            found.append(
                (seed, f"the process ended with {process.exitcode}\n{generate(seed)}", set())
            )
    return found


def main():
    parser = argparse.ArgumentParser(prog="fuzzing", description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--plant", action="store_true", help="show that planted bugs are caught")
    options = parser.parse_args()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["RUSHLIGHT_CACHE_DIR"] = os.devnull
    failure(generate(0))  # So that no child has to import what this does.
    seeds = range(options.first, options.first + options.count)
    if options.plant:
        caught = {bug: outcomes(seeds, bug)[-1] for bug in PLANTED}
        for bug, (seed, error, _) in caught.items():
            print(f"{bug}: {f'caught by seed {seed}' if error else 'missed'}")
        sys.exit(not all(error for _, error, _ in caught.values()))
    failures, untraced, seen = 0, 0, set()
    batches = (seeds[k : k + BATCH] for k in range(0, len(seeds), BATCH))
    with ThreadPoolExecutor(options.jobs) as pool:
        for seed, error, primitives in (x for batch in pool.map(outcomes, batches) for x in batch):
            failures, untraced, seen = (
                failures + bool(error),
                untraced + (not primitives),
                seen | primitives,
            )
            if error or (seed + 1) % 500 == 0:
                print(f"seed {seed}: {error or f'{failures} failures so far'}", flush=True)
    print(f"{len(seeds)} programs, {failures} failures, {untraced} that PyTorch could not trace")
    print("primitives:", *sorted(seen))
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
