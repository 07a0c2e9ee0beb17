"""Scratch folders beside a file that is being written, and the removal of abandoned ones.

A writer locks a file, and then makes the folder of the same stem. The system drops the lock when
the writer dies, so a lock that can be taken marks an abandoned folder. No name is used twice.
"""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from rushlight.support import oserrors
from rushlight.support.platform import system

_LOCK_NAME = re.compile(r"\.rushlight-[0-9a-f]{16}\.lock")


def _folder_of(lock: Path) -> Path:
    return lock.with_suffix(".partial")


def _remove(lock: Path) -> None:
    """Remove a folder and then its lock, so that `sweep` finishes a removal that was cut short."""
    with oserrors.suppressed():
        if _folder_of(lock).exists() and not _folder_of(lock).is_symlink():
            shutil.rmtree(_folder_of(lock))
        lock.unlink()


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a new folder in `parent`, and removes it afterwards.

    It is a folder so that it also holds the temporary files that a library makes beside its output.
    """
    while True:
        lock = parent / f".rushlight-{secrets.token_hex(8)}.lock"
        try:
            with open(lock, "xb", opener=system.opener) as file:
                with oserrors.suppressed():  # Where nobody can lock, nobody sweeps.
                    system.lock(file, wait=True)
                if lock.exists():  # Otherwise a sweep took it before it was locked.
                    system.make_scratch_folder(_folder_of(lock))
                    yield _folder_of(lock)
                    return
        finally:
            _remove(lock)


def sweep(parent: Path) -> None:
    """Removes the scratch folders in `parent` whose writers have died."""
    with oserrors.suppressed():
        for name in filter(_LOCK_NAME.fullmatch, os.listdir(parent)):
            with oserrors.suppressed(), open(parent / name, "r+b", opener=system.opener) as file:
                system.lock(file, wait=False)
                _remove(parent / name)
