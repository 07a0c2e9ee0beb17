"""The roofline: measures this machine's peak FLOP/s and memory bandwidth, on every thread."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from rushlight.support.platform.linking import Linked
from rushlight.targets.cpu.codegen.assemble import assemble
from rushlight.targets.cpu.codegen.llvm import F32, I64, PTR, VOID, Module
from rushlight.targets.cpu.machine import host

if TYPE_CHECKING:
    from rushlight.runtime.gpu.devices import InterpretedGpu

_CHAINS, _STREAMS, _TRIALS = 12, 8, 5


def _best_seconds(module: Module, addresses: list[int], count: int) -> float:
    """The best time of `probe(address, count)`, run at once on one thread for each address."""
    linked = Linked(assemble(module, host()), ["probe"])
    probe = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(*linked.addresses)
    times = []
    with ThreadPoolExecutor(len(addresses)) as pool:
        for _ in range(_TRIALS):
            start = time.perf_counter()
            list(pool.map(probe, addresses, [count] * len(addresses)))
            times.append(time.perf_counter() - start)
    return min(times)


def flops(threads: int) -> float:
    """Float32 operations a second, counting two for each multiply-add."""
    b = Module().function("probe", VOID, PTR, I64, public=True)
    (memory, count), vector = b.parameters, F32.times(host().lanes())
    cells = [b.offset(memory, vector, k) for k in range(_CHAINS)]
    sums, factor = [b.variable(vector, b.load(vector, x)) for x in cells], b.load(vector, memory)
    for _ in b.loop(0, count):
        for total in sums:
            total.set(b.multiply_add(factor, factor, total.get()))
    for total, cell in zip(sums, cells, strict=True):
        b.store(total.get(), cell)
    b.finish()
    rows, steps = np.zeros((threads, 4096), np.float32), 10_000_000
    seconds = _best_seconds(b.module, [row.ctypes.data for row in rows], steps)
    return 2 * threads * steps * _CHAINS * vector.lanes / seconds


def bandwidth(threads: int) -> float:
    """Bytes a second, read from a gigabyte."""
    b = Module().function("probe", VOID, PTR, I64, public=True)
    (memory, count), line = b.parameters, I64.times(8)
    total = b.variable(line, 0)
    for k in b.loop(0, count):
        for stream in range(_STREAMS):
            total.set(total.get() ^ b.load(line, b.offset(memory, line, count * stream + k)))
    b.store(total.get(), memory)
    b.finish()
    lines = (1 << 30) // (threads * _STREAMS * 64) | 1
    rows = np.ones((threads, _STREAMS * lines * 8), np.int64)
    return rows.nbytes / _best_seconds(b.module, [row.ctypes.data for row in rows], lines)


def of_gpu(gpu: InterpretedGpu) -> tuple[float, float]:
    """The FLOP/s of the vendor's large float16 GEMM, and the bytes a second of a large copy."""
    import torch

    side = 64 if gpu.is_interpreted else 4096
    x, y = (torch.zeros(4 * side, side, dtype=torch.float16, device=gpu.place) for _ in range(2))

    def seconds(work: Callable[[], object]) -> float:
        start = gpu.now()
        work()
        return gpu.seconds_between(start, gpu.now())

    product, copy = (
        min(seconds(work) for _ in range(5))
        for work in (lambda: torch.mm(x, x[:side], out=y), lambda: y.copy_(x))
    )
    return 2 * x.numel() * side / product, 2 * x.nbytes / copy
