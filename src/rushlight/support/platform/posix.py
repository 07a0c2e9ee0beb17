"""Linux and macOS."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import platform
import shlex
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from rushlight.support.platform import cgroups
from rushlight.support.platform.interface import System, address_of

assert sys.platform != "win32"
_process = ctypes.CDLL(None)


def _loaded(names: Iterable[str]) -> Iterator[ctypes.CDLL]:
    """Without `RTLD_LOCAL`, macOS would make a library's symbols global."""
    for name in names:
        with contextlib.suppress(OSError):
            yield ctypes.CDLL(name, mode=os.RTLD_NOLOAD | os.RTLD_LOCAL)


class Posix(System):
    def c_function(self, name: str) -> int:
        return address_of(_process, name)

    def library_of(self, address: int) -> str:
        found = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the file's name.
        _process.dladdr(ctypes.c_void_p(address), found)
        return os.fsdecode(found[0] or b"?")

    def after_fork(self, function: Callable[[], object]) -> None:
        os.register_at_fork(after_in_child=function)

    def user(self) -> str:
        return str(os.getuid())

    def is_private(self, folder: Path) -> bool:
        found = folder.lstat()
        is_own = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
        return is_own and not found.st_mode & 0o077

    def lock(self, file: BinaryIO, wait: bool) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))

    def command_line(self, words: Sequence[str]) -> str:
        return shlex.join(words)


_AT_HWCAP, _AT_HWCAP2 = 16, 26
_HWCAP_BITS = {
    "dotprod": (_AT_HWCAP, 20),
    "sve": (_AT_HWCAP, 22),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}


class Linux(Posix):
    def allowed_cpus(self) -> int:
        return len(os.sched_getaffinity(0))

    def cpu_quota(self) -> int | None:
        return cgroups.cpu_quota()

    def l2_bytes(self) -> int | None:
        try:
            text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text("ascii").strip()
            return int(text[:-1]) << {"K": 10, "M": 20}[text[-1]]
        except (OSError, ValueError, LookupError):
            return None

    def arm_features(self) -> list[str]:
        bits = _HWCAP_BITS.items() if platform.machine() == "aarch64" else ()
        return [x for x, (kind, k) in bits if _process.getauxval(ctypes.c_ulong(kind)) >> k & 1]

    def openmp_libraries(self) -> Iterator[ctypes.CDLL]:
        yield _process  # A runtime in LD_PRELOAD takes PyTorch's calls, and so must take ours.
        yield from _loaded(["libgomp.so.1", "libomp.so", "libomp.so.5", "libiomp5.so"])

    def ask_for_huge_pages(self, address: int, size: int) -> None:
        if advice := getattr(mmap, "MADV_HUGEPAGE", 0):  # Some builds of Python lack it.
            start = address + -address % mmap.PAGESIZE
            _process.madvise(*map(ctypes.c_size_t, (start, address + size - start)), advice)

    def cache_home(self) -> Path:
        return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


@functools.cache
def sysctl(name: str) -> int:
    """An integer that macOS's kernel publishes, of 32 or 64 bits; or 0 for an unknown name."""
    value, length, zero = ctypes.c_uint64(), ctypes.c_size_t(8), ctypes.c_size_t()
    _process.sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(length), None, zero)
    return value.value


class MacOS(Posix):
    """Level 0 of `hw.perflevel` is the performance cores."""

    def allowed_cpus(self) -> int:
        return os.cpu_count() or 1

    def fast_cpus(self) -> int:
        """The efficiency cores are left out, as PyTorch leaves them."""
        return sysctl("hw.perflevel0.physicalcpu") or self.allowed_cpus()

    def l2_bytes(self) -> int | None:
        """A cluster of cores shares one cache."""
        sharers = sysctl("hw.perflevel0.cpusperl2") or 1
        return sysctl("hw.perflevel0.l2cachesize") // sharers or None

    def arm_features(self) -> list[str]:
        return [
            x.lower() for x in ("DotProd", "I8MM", "BF16") if sysctl(f"hw.optional.arm.FEAT_{x}")
        ]

    def openmp_libraries(self) -> Iterator[ctypes.CDLL]:
        """PyTorch's libomp is not global, its install name is no real path, and other packages
        bring their own. A search from PyTorch's library reaches the one that it is bound to."""
        if file := getattr(sys.modules.get("torch"), "__file__", None):
            yield from _loaded([os.path.join(os.path.dirname(file), "lib", "libtorch_cpu.dylib")])

    def cache_home(self) -> Path:
        return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/Library/Caches"))
