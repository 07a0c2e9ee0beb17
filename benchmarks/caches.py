"""Measures a small Llama's KV cache update, exported to linalg and run on IREE with one thread, at
several lengths of the cache. Prints a Markdown table."""

import argparse
import copy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from timing import block_seconds, print_machine, print_table

import rushlight

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from static_caches import CachedLlama, CacheUpdate, on_iree


def microseconds(model: Any, tokens: int, dynamic: bool) -> int:
    args = torch.randint(128, (1, tokens)), torch.tensor(5)
    shapes = [{1: torch.export.Dim.DYNAMIC}, None] if dynamic else None
    program = rushlight.export(copy.deepcopy(model).eval(), args, dynamic_shapes=shapes)
    run, held = on_iree(program.to_mlir("linalg", donate=True), state := model.state())
    seconds = min(block_seconds(lambda: run(*args)) for _ in range(3))
    with torch.no_grad():
        model(*args)
    for ours, eagers in zip(held, state, strict=True):
        torch.testing.assert_close(torch.tensor(ours.to_host()), eagers, atol=1e-4, rtol=1e-4)
    return round(seconds * 1e6)


def rows(lengths: list[int]) -> Iterator[dict[str, Any]]:
    for length in lengths:
        yield {
            "Cache length": length,
            "Update, 1 token (µs)": microseconds(CacheUpdate(length), 1, dynamic=False),
            "Update, 32 tokens, dynamic (µs)": microseconds(CacheUpdate(length), 32, dynamic=True),
            "Whole step, 1 token (µs)": microseconds(CachedLlama(length), 1, dynamic=False),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 4096, 65536])
    torch.set_num_threads(1)
    lengths = parser.parse_args().lengths
    print_machine()
    print_table(rows(lengths))


if __name__ == "__main__":
    main()
