"""The threads that generated code runs on.

They are those of the OpenMP runtime that the process has already loaded, since a second pool would
fight PyTorch's for the cores. `GOMP_parallel` is in GNU's runtime, and in LLVM's and Intel's too.
"""

import ctypes
import functools
import os

_LIBRARIES = ("libgomp.so.1", "libomp.so", "libomp.so.5", "libiomp5.so", "libomp.dylib")
_first_process = os.getpid()


@functools.cache
def _loaded_runtime() -> int:
    for name in _LIBRARIES:
        try:
            library = ctypes.CDLL(name, mode=getattr(os, "RTLD_NOLOAD", 0))
            return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0
        except (OSError, AttributeError):
            continue
    return 0


def team(wanted: int) -> tuple[int, int]:
    """The address of `parallel(function, argument, threads, flags)`, and the threads to ask for."""
    # In a forked child, OpenMP would wait for threads that were not copied.
    parallel = _loaded_runtime() if os.getpid() == _first_process else 0
    return parallel, wanted if parallel else 1
