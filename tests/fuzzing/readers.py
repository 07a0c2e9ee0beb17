"""Mangles Graph texts and saved files. Each must be read or refused, under caps on time and memory.

A batch has 2 GiB, and 10 s for its reading. Making an input can take longer than reading it, and is
not counted.
"""

import argparse
import contextlib
import copy
import functools
import os
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
from graphs import RandomGraph
from isolation import isolated

from rushlight import FormatError
from rushlight.ir.parse import parse_graph
from rushlight.program import loading
from rushlight.runtime import container

SAVED = [
    Path(__file__).parents[1] / "saved" / name
    for name in ("format-1/relu.rush", "format-1/mutation.rush", "format-2/panels.rush")
]
ODD_TEXT = [
    "",
    "-1",
    "0",
    "9" * 18,
    "9" * 5000,
    "(" * 999,
    "[" * 999,
    "{\n" * 99,
    "\0",
    "é",
    "1e999",
    " // 0",
    '"',
]
ODD_VALUES = [None, True, -1, 10**18, 1e300, "", "1 // 0", "9" * 99, [], {}, [[]], [10**9] * 9]
BATCH = 100
SECONDS = 10


def mangled_text(text, numbers):
    words = re.findall(r"\w+|\W", text)
    for _ in range(numbers.randint(1, 3)):
        at, other = (numbers.randrange(len(words)) for _ in "ab")
        run = "".join(words[other : other + numbers.randint(1, 30)])
        words[at] = numbers.choice([numbers.choice(ODD_TEXT), words[other], run, run * 200])
    return "".join(words)


def mangled_json(value, numbers):
    if not (isinstance(value, dict | list) and value and numbers.random() < 0.85):
        return (
            mangled_text(value, numbers)
            if isinstance(value, str) and value
            else numbers.choice(ODD_VALUES)
        )
    key, value = (
        numbers.choice([*value] if isinstance(value, dict) else range(len(value))),
        copy.copy(value),
    )
    value[key] = mangled_json(value[key], numbers)
    return value


def write_mangled(path, numbers):
    """Mostly with checksums that match, so that the reader gets past them."""
    version, header, blocks = container.read(original := numbers.choice(SAVED))
    write = mock.patch.object(container, "VERSION", version)(container.write)
    match numbers.randrange(4):
        case 0:
            data = bytearray(original.read_bytes())
            data[numbers.randrange(numbers.choice([24, len(data)]))] = numbers.randrange(256)
            path.write_bytes(data[: numbers.choice([None, numbers.randrange(len(data))])])
        case 1:
            text = mangled_text(blocks[0].tobytes().decode(), numbers).encode()
            write(path, header, [np.frombuffer(text, np.uint8), *blocks[1:]])
        case _:
            key = numbers.choice([*header])
            write(path, header | {key: mangled_json(header[key], numbers)}, blocks)


@functools.cache
def cap_memory():
    pages = int(Path("/proc/self/statm").read_text("utf-8").split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (2 << 30),) * 2)


def attempt(read, source, seconds):
    """The seconds that are left afterwards. If they run out, SIGALRM ends the process."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        with contextlib.suppress(FormatError):
            read(source)
    finally:
        seconds, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    return seconds


def batch(seed):
    """None, or what was raised that should not have been."""
    cap_memory()
    numbers, text, seconds = random.Random(seed), str(RandomGraph(seed).graph), SECONDS
    try:
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(BATCH):
                seconds = attempt(parse_graph, mangled_text(text, numbers), seconds)
                write_mangled(path := Path(folder) / "a", numbers)
                seconds = attempt(loading.read, path, seconds)
    except Exception:
        return traceback.format_exc(-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help=f"batches of {BATCH} of each")
    seeds = range(parser.parse_args().count)
    failures = [x for x in isolated(batch, seeds, os.cpu_count(), timeout=10 * SECONDS) if x[1]]
    for seed, error in failures:
        print(f"seed {seed}: {error}")
    print(f"{len(seeds) * BATCH} texts and as many files, {len(failures)} failures")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
