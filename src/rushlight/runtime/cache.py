"""Compiled code, kept on disk between processes.

An entry is a checksum and its content, renamed into place, so processes need no lock. Whatever goes
wrong here costs a compilation and nothing else.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llvmlite

from rushlight.errors import FormatError, InputError
from rushlight.ir import Array
from rushlight.runtime import container
from rushlight.support import oserrors
from rushlight.support.files import replacing
from rushlight.support.platform import system
from rushlight.support.scratch import sweep
from rushlight.support.version import SOURCE_DIGEST

MOST_BYTES, MOST_FILE_BYTES = 1 << 30, 8 << 30
"""Beyond these, for code and for whole programs, the entries that have gone unused for longest
are removed."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OWN_NAME = re.compile(r"[0-9a-f]+|\.[0-9a-f]{16}\.partial")
"""A key, or what a killed writer of the first release left."""


def key_of(*parts: bytes) -> str:
    digest = hashlib.sha256(SOURCE_DIGEST + llvmlite.__version__.encode())
    for part in parts:
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.hexdigest()


def private_folder() -> Path:
    """Its entries are run, so it must be one that nobody else can write to."""
    home = os.environ.get("RUSHLIGHT_CACHE_DIR") or system.cache_home() / "rushlight"
    folder = Path(home, f"code-{system.user()}")
    with contextlib.suppress(FileExistsError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        system.make_private_folder(folder)
    if not system.is_private(folder):
        raise PermissionError(errno.EACCES, "the folder is not private", str(folder))
    return folder


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    try:
        data = (path := private_folder() / key).read_bytes()
    except OSError as error:
        oserrors.reason(error)
        return None
    if data[:_CHECKSUM_BYTES] != _checksum(key, data[_CHECKSUM_BYTES:]):
        return None
    with oserrors.suppressed():
        os.utime(path)
    return data[_CHECKSUM_BYTES:]


def write(key: str, content: bytes) -> None:
    with oserrors.suppressed(), contextlib.suppress(InputError):
        folder = private_folder()
        with replacing(folder / key) as scratch:
            scratch.write_bytes(_checksum(key, content) + content)
        trim(folder, MOST_BYTES)


def files_folder() -> Path:
    """Where whole programs are kept with their weights, in the format of a saved file."""
    (folder := private_folder() / "programs").mkdir(exist_ok=True)
    return folder


def read_file(key: str) -> tuple[Any, list[Array]] | None:
    """A header and its blocks, which are mapped."""
    with oserrors.suppressed(), contextlib.suppress(InputError, FormatError):
        _, header, blocks = container.read(path := files_folder() / key)
        os.utime(path)
        return (header, blocks) if header.get("key") == key else None
    return None


def write_file(key: str, header: dict[str, Any], blocks: Sequence[Array]) -> None:
    if (room := MOST_FILE_BYTES - sum(x.nbytes for x in blocks)) >= 0:
        with oserrors.suppressed(), contextlib.suppress(InputError):
            trim(folder := files_folder(), room)
            container.store(folder / key, header | {"key": key}, blocks, durable=False)


def trim(folder: Path, most_bytes: int) -> list[int]:
    """Gives the size of each entry that is left. Files that are not the cache's own are kept."""
    sweep(folder)
    entries = []
    for entry in os.scandir(folder):
        with oserrors.suppressed():  # Another process may be trimming too.
            if _OWN_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    entries.sort(reverse=True)
    excess, in_use = sum(size for _, size, _ in entries) - most_bytes, []
    while excess > 0 and entries:
        _, size, path = entries.pop()
        try:
            Path(path).unlink(missing_ok=True)
            excess -= size
        except PermissionError:  # Windows keeps a file that a process is reading.
            in_use.append(size)
    return [size for _, size, _ in entries] + in_use
