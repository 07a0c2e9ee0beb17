"""Gives generated code its threads and its clock. `targets/cpu/thread_pool.py` shares out the work.

The threads are those of the OpenMP runtime that the process has already loaded, since a second pool
would fight PyTorch's for the cores. Without one, they are the standing threads of `workers.ll`.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Callable, Sequence
from enum import IntEnum
from importlib import resources

import llvmlite.binding as llvm

from rushlight.runtime import cache
from rushlight.support.platform import abi, cpu_quota, linking, system
from rushlight.support.platform.interface import address_of


class Service(IntEnum):
    """The words of the table through which generated code reaches the operating system."""

    PARALLEL = 0
    """`parallel(function, argument, threads, flags)`, which does as `GOMP_parallel` does."""
    CLOCK_GETTIME, PTHREAD_SELF, SCHED_YIELD, USLEEP = range(1, 5)
    """Functions that do as POSIX's do."""
    CLOCK = 5
    """Which clock to read."""
    SPINS, YIELDS = 6, 7
    """After how many looks a waiting thread yields its processor, and after how many it sleeps."""


POSIX_FUNCTIONS = [Service(k).name.lower() for k in range(Service.CLOCK_GETTIME, Service.CLOCK)]
PATIENT, POLITE = (400, 4000), (0, 50)
"""`SPINS` and `YIELDS` where each thread has a processor, and where threads must take turns."""
_ReadClock = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
_forked: list[None] = []
_never_unloaded: list[object] = []
"""Code that threads sleep in, and tables that a running call may hold."""


@functools.cache
def services(wanted: int) -> tuple[int, int]:
    """For a call that wants some threads: how many it gets, and the address of its table.

    PyTorch's count ignores a container's quota. It is cut to that unless the user has set it in
    the environment. OpenMP would then stop and start threads at each change of count, so the cut
    threads are our own; unless the caller is pinned, as they would be with it.
    """
    count = wanted if "OMP_NUM_THREADS" in os.environ else min(wanted, cpu_quota())
    placed = _placed_cpus()
    suits_openmp = count == wanted or placed > 0
    parallel = 0 if count == 1 else (suits_openmp and _openmp_parallel()) or _standing_pool()
    is_passive = os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive"
    is_crowded = count > min(placed or system.allowed_cpus(), cpu_quota())
    waiting = POLITE if is_passive or is_crowded else PATIENT
    words = parallel, *_posix_functions().values(), linking.ABI.monotonic_clock, *waiting
    _never_unloaded.append(table := (ctypes.c_int64 * len(Service))(*words))
    return count, ctypes.addressof(table)


def now() -> int:
    """The time in nanoseconds, by the clock that generated code reads."""
    time = (ctypes.c_int64 * 2)()
    _ReadClock(_posix_functions()["clock_gettime"])(linking.ABI.monotonic_clock, time)
    return int(time[0] * 1_000_000_000 + time[1])


def _linked(text: str, names: Sequence[str], find: Callable[[str], int]) -> list[int]:
    """The addresses of functions in some LLVM IR. `find` gives those of the ones it declares."""
    text += abi.for_the_linker(linking.TRIPLE)
    key = cache.key_of(text.encode(), linking.TRIPLE.encode())
    if (code := cache.read(key)) is None:  # LLVM's code generator would take 20 MB of memory.
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple = linking.TRIPLE
            cache.write(key, code := linking.target_machine().emit_object(module))
    imports = {x: find(x) for x in re.findall(r"^declare .*?@(\w+)", text, re.MULTILINE)}
    _never_unloaded.append(library := linking.Linked(code, names, imports))
    return library.addresses


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("ascii")


@functools.cache
def _posix_functions() -> dict[str, int]:
    own = linking.ABI
    if not own.adapters:
        return {name: system.c_function(name) for name in POSIX_FUNCTIONS}
    text, names = own.adapter_text(in_object_file=False), [*map(own.function, POSIX_FUNCTIONS)]
    return dict(zip(POSIX_FUNCTIONS, _linked(text, names, system.c_function), strict=True))


@functools.cache
def _standing_pool() -> int:
    def find(name: str) -> int:
        is_yield = name == "yield"
        return _posix_functions()["sched_yield"] if is_yield else address_of(ctypes.pythonapi, name)

    return _linked(_source("workers.ll"), ["parallel"], find)[0]


def _openmp() -> tuple[ctypes.CDLL, str] | None:
    """The loaded runtime, and its entry point. On Windows, Intel's lacks GNU's."""
    for library in () if _forked else system.openmp_libraries():
        for name in ("GOMP_parallel", "__kmpc_fork_call"):
            if address_of(library, name):
                return library, name
    return None


@functools.cache
def _openmp_parallel() -> int:
    if not (found := _openmp()):
        return 0
    find = functools.partial(address_of, found[0])
    return find("GOMP_parallel") or _linked(_source("kmpc.ll"), ["parallel"], find)[0]


def _placed_cpus() -> int:
    """Under `OMP_PROC_BIND`, the processors that OpenMP has, having pinned the caller to one."""
    found = _openmp()
    return int(found[0].omp_get_num_procs()) if found and found[0].omp_get_proc_bind() else 0


def runtime_file() -> str | None:
    """The library of the OpenMP runtime whose threads generated code runs on."""
    return system.library_of(address_of(*found)) if (found := _openmp()) else None


def _after_fork() -> None:
    """In the child, either pool would wait for threads that were not copied."""
    _forked.append(None)
    for function in (services, _openmp_parallel, _standing_pool):
        function.cache_clear()


system.after_fork(_after_fork)
