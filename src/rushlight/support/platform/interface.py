"""What Rushlight asks of the operating system that it runs on."""

from __future__ import annotations

import ctypes
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO


def address_of(library: ctypes.CDLL, name: str) -> int:
    """The address of a function; or 0, if the library lacks it."""
    try:
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    except AttributeError:
        return 0


class System(ABC):
    # Processors

    @abstractmethod
    def allowed_cpus(self) -> int:
        """How many logical processors the process may be scheduled on."""

    def fast_cpus(self) -> int:
        """How many of those are worth a thread each."""
        return self.allowed_cpus()

    def cpu_quota(self) -> int | None:
        """The processor time that a container grants, in whole CPUs."""
        return None

    @abstractmethod
    def l2_bytes(self) -> int | None:
        """One core's share of its second-level cache, if the system says."""

    def arm_features(self) -> list[str]:
        """The dot-product extensions of an Arm processor, by LLVM's names. LLVM reports none."""
        return []

    # Libraries and memory

    @abstractmethod
    def c_function(self, name: str) -> int:
        """The address of a function of the C library's, or of the system's."""

    @abstractmethod
    def openmp_libraries(self) -> Iterator[ctypes.CDLL]:
        """Libraries that are already loaded, and through which an OpenMP runtime may be found.
        The one that PyTorch calls comes first."""

    @abstractmethod
    def library_of(self, address: int) -> str:
        """The file that a function was loaded from."""

    @abstractmethod
    def after_fork(self, function: Callable[[], object]) -> None:
        """Has each forked child call `function`."""

    def ask_for_huge_pages(self, address: int, size: int) -> None:  # noqa: B027
        """For fresh memory that is about to be filled, which would otherwise fault every 4 KiB."""

    # Files

    @abstractmethod
    def cache_home(self) -> Path:
        """The folder in which this user's programs keep their caches."""

    @abstractmethod
    def user(self) -> str:
        """An identifier of the user that is fit for a file's name."""

    def make_private_folder(self, folder: Path) -> None:
        """Raises `FileExistsError` if it is there."""
        folder.mkdir(0o700)

    def make_scratch_folder(self, folder: Path) -> None:
        """One for files that will be moved into its parent."""
        folder.mkdir(0o700)

    @abstractmethod
    def is_private(self, folder: Path) -> bool:
        """Whether a folder, which is no link, is this user's, and no other can write to it."""

    def names_a_stream(self, path: Path) -> bool:
        """By its name alone. These folders list a process's open files."""
        return bool(re.fullmatch(r"/dev/fd|/proc/\d+(/task/\d+)?/fd", str(path.parent)))

    def opener(self, path: str, flags: int) -> int:
        """For `open`. The file may be renamed or removed while it is open or mapped."""
        return os.open(path, flags, 0o666)

    @abstractmethod
    def lock(self, file: BinaryIO, wait: bool) -> None:
        """Locks a file until it is closed, or raises `OSError`."""

    def replace(self, new: Path, path: Path) -> None:
        """Renames a file over another, which may be mapped. `new` lies in a scratch folder."""
        os.replace(new, path)

    @abstractmethod
    def command_line(self, words: Sequence[str]) -> str:
        """A command for a user to paste into a shell."""

    def use_utf8(self) -> None:  # noqa: B027
        """Has the standard streams carry UTF-8, with line feeds alone, on every system."""
