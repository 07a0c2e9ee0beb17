"""Windows, through ctypes where the standard library has no call."""

from __future__ import annotations

import _winapi
import contextlib
import ctypes
import errno
import functools
import io
import msvcrt
import os
import stat
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import BinaryIO

from rushlight.support import signals
from rushlight.support.platform.interface import System, address_of

assert sys.platform == "win32"
# These are our own objects, so the result types set here reach no other package.
_kernel, _security = (ctypes.WinDLL(x, use_last_error=True) for x in ("kernel32", "advapi32"))
_kernel.GetModuleHandleW.restype, _kernel.CreateFileW.restype = c_void_p, ctypes.c_ssize_t
_THIS_PROCESS, _TOKEN_QUERY = c_void_p(-1), 0x8

_RELATION_CACHE, _ALL_PROCESSOR_GROUPS = 2, 0xFFFF
_PROCESSOR_RECORD = struct.Struct("<QI4xBB2xI8x")
"""SYSTEM_LOGICAL_PROCESSOR_INFORMATION: a mask, a relation, and a cache's level, ways and size."""
_BY_ADDRESS_WITHOUT_REFERENCE = 0x6
_SHARE_ALL, _DELETE = 0x7, 0x10000
_FIRST_BUILD_TO_SPAN_GROUPS = 20348
_PAUSES = [0.001 * 1.5**k for k in range(16)]
"""The seconds between attempts to replace a file, 1.3 in all."""

_FILE_OBJECT, _OWNER_AND_DACL, _TOKEN_USER, _ACCESS_ALLOWED = 1, 0x5, 1, 0
_WRITE_RIGHTS = 0x500D0156
"""The rights to add, change or delete what a folder holds, or to change who may."""
_SYSTEM, _ADMINISTRATORS, _CREATOR_OWNER, _OWNER_RIGHTS = (
    "S-1-5-18",
    "S-1-5-32-544",
    "S-1-3-0",
    "S-1-3-4",
)


def _checked(succeeded: int, path: Path | None = None) -> None:
    if not succeeded:
        error = ctypes.WinError(ctypes.get_last_error())
        error.filename = path and str(path)
        raise error


def _sid_text(address: int | None) -> str:
    text = ctypes.c_wchar_p()
    _checked(_security.ConvertSidToStringSidW(c_void_p(address), byref(text)))
    try:
        return str(text.value)
    finally:
        _kernel.LocalFree(text)


@functools.cache
def _own_sid() -> str:
    token, record = c_void_p(), (c_void_p * 32)()  # A TOKEN_USER, which starts with its SID.
    _checked(_security.OpenProcessToken(_THIS_PROCESS, _TOKEN_QUERY, byref(token)))
    try:
        room = ctypes.sizeof(record), byref(c_uint32())
        _checked(_security.GetTokenInformation(token, _TOKEN_USER, record, *room))
    finally:
        _kernel.CloseHandle(token)
    return _sid_text(record[0])


def _writers(folder: Path) -> set[str] | None:
    """The SIDs of a folder's owner and of all who may write to it or its files; None for anyone."""
    owner, acl, descriptor, entry = (c_void_p() for _ in range(4))
    wanted = byref(owner), None, byref(acl), None, byref(descriptor)
    if code := _security.GetNamedSecurityInfoW(str(folder), _FILE_OBJECT, _OWNER_AND_DACL, *wanted):
        error = ctypes.WinError(code)
        error.filename = str(folder)
        raise error
    try:
        if not (acl.value and owner.value):
            return None
        found = {_sid_text(owner.value)}
        for k in range(ctypes.c_uint16.from_address(acl.value + 4).value):  # The ACL's AceCount.
            _checked(_security.GetAce(acl, k, byref(entry)))
            kind, rights = struct.unpack("<B3xI", ctypes.string_at(entry, 8))
            if kind == _ACCESS_ALLOWED and rights & _WRITE_RIGHTS:
                found.add(_sid_text((entry.value or 0) + 8))
        return found
    finally:
        _kernel.LocalFree(descriptor)


def _open(path: str | Path, access: int, disposition: int = _winapi.OPEN_EXISTING) -> int:
    """A handle that denies others nothing. Before Python 3.13, _winapi's takes no Unicode name."""
    name = os.fspath(path)
    handle: int = _kernel.CreateFileW(
        name, c_uint32(access), _SHARE_ALL, None, disposition, 0, None
    )
    if handle == -1:
        error = ctypes.WinError(ctypes.get_last_error())
        if error.errno == errno.ENOENT:  # In the words that `open` has for any other file.
            error.strerror = os.strerror(errno.ENOENT)
        error.filename = name
        raise error
    return handle


def _replace(new: Path, path: Path, old: Path) -> None:
    """A mapped file cannot be replaced, but it can be moved. It goes into the scratch folder,
    which a later writer removes if this one cannot."""
    with contextlib.suppress(PermissionError):
        return os.replace(new, path)
    with signals.deferred():
        # If it is `new` that something holds, this fails, and the old file stays.
        _winapi.CloseHandle(_open(new, _DELETE))
        os.rename(path, old)
        try:
            os.replace(new, path)
        except OSError:
            with contextlib.suppress(FileExistsError):  # Another writer's file has come.
                os.rename(old, path)
            raise
        finally:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                old.chmod(stat.S_IWRITE)  # A read-only file cannot be removed.


class Windows(System):
    def allowed_cpus(self) -> int:
        """A mask covers one group of at most 64. From Windows 11 and Server 2022 on, a process that
        is not confined spans all groups."""
        own, whole = c_size_t(), c_size_t()
        _checked(_kernel.GetProcessAffinityMask(_THIS_PROCESS, byref(own), byref(whole)))
        spans_groups = sys.getwindowsversion().build >= _FIRST_BUILD_TO_SPAN_GROUPS
        if own.value and not (spans_groups and own.value == whole.value):
            return own.value.bit_count()
        return int(_kernel.GetActiveProcessorCount(_ALL_PROCESSOR_GROUPS))

    def l2_bytes(self) -> int | None:
        length = c_uint32()
        _kernel.GetLogicalProcessorInformation(None, byref(length))
        records = ctypes.create_string_buffer(length.value)
        _kernel.GetLogicalProcessorInformation(records, byref(length))
        rows = _PROCESSOR_RECORD.iter_unpack(records.raw)
        caches = (n for _, kind, level, _, n in rows if (kind, level) == (_RELATION_CACHE, 2))
        return next(caches, None)

    def c_function(self, name: str) -> int:
        """The mathematics is that of the Universal C Runtime, which eager PyTorch calls too."""
        libraries = ctypes.CDLL("ucrtbase"), ctypes.CDLL("ntdll"), _kernel
        return next(filter(None, (address_of(x, name) for x in libraries)))

    def openmp_libraries(self) -> Iterator[ctypes.CDLL]:
        for name in ("libiomp5md.dll", "libomp140.x86_64.dll", "libomp.dll"):
            if handle := _kernel.GetModuleHandleW(name):
                yield ctypes.CDLL(name, handle=handle)

    def library_of(self, address: int) -> str:
        module, flags = c_void_p(), _BY_ADDRESS_WITHOUT_REFERENCE
        _checked(_kernel.GetModuleHandleExW(flags, c_void_p(address), byref(module)))
        return _winapi.GetModuleFileName(module.value or 0)

    def after_fork(self, function: Callable[[], object]) -> None:
        """There is no fork."""

    def cache_home(self) -> Path:
        return Path(os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/AppData/Local"))

    def user(self) -> str:
        """The last part of the user's SID."""
        return _own_sid().rpartition("-")[2]

    def make_private_folder(self, folder: Path) -> None:
        """`mkdir(0o700)` does nothing before Python 3.11.10. Later it grants access to the owner,
        which in an elevated shell is not the user."""
        grants = "".join(f"(A;OICI;FA;;;{x})" for x in (_SYSTEM, _ADMINISTRATORS, _own_sid()))
        convert, descriptor = (
            _security.ConvertStringSecurityDescriptorToSecurityDescriptorW,
            c_void_p(),
        )
        _checked(convert(f"D:P{grants}", 1, byref(descriptor), None))
        try:
            attributes = (c_void_p * 3)(24, descriptor, 0)  # SECURITY_ATTRIBUTES, with its length.
            _checked(_kernel.CreateDirectoryW(str(folder), attributes), folder)
        finally:
            _kernel.LocalFree(descriptor)

    def make_scratch_folder(self, folder: Path) -> None:
        """A file keeps the permissions of the folder that it is made in, so this one inherits."""
        folder.mkdir()

    def is_private(self, folder: Path) -> bool:
        """The system and its administrators can write anywhere, so they are no other users."""
        found = folder.lstat()
        if (
            not stat.S_ISDIR(found.st_mode)
            or found.st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT
        ):
            return False
        trusted = {_own_sid(), _SYSTEM, _ADMINISTRATORS, _CREATOR_OWNER, _OWNER_RIGHTS}
        return (writers := _writers(folder)) is not None and writers <= trusted

    def names_a_stream(self, path: Path) -> bool:
        """Windows makes a path in its namespace of devices out of NUL, CON and the like."""
        is_device = os.path.abspath(path).startswith("\\\\.\\") and not path.drive.endswith(":")
        return is_device or path.name.upper() in ("NUL", "CONIN$", "CONOUT$")

    def opener(self, path: str, flags: int) -> int:
        """`os.open` would deny others the right to delete, which a rename needs too."""
        writes = flags & (os.O_WRONLY | os.O_RDWR)
        access = _winapi.GENERIC_READ | (_winapi.GENERIC_WRITE if writes else 0)
        disposition = 1 if flags & os.O_EXCL else _winapi.OPEN_EXISTING  # 1 is CREATE_NEW.
        handle = _open(path, access, disposition)
        return msvcrt.open_osfhandle(handle, flags & ~(os.O_CREAT | os.O_EXCL))

    def lock(self, file: BinaryIO, wait: bool) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)

    def replace(self, new: Path, path: Path) -> None:
        """Another writer, a reader or a virus scanner may hold the file for a moment."""
        for attempt, seconds in enumerate(_PAUSES):
            with contextlib.suppress(PermissionError, FileNotFoundError):
                return _replace(new, path, new.with_name(f"old{attempt}"))
            time.sleep(seconds)
        _replace(new, path, new.with_name("old"))

    def command_line(self, words: Sequence[str]) -> str:
        return subprocess.list2cmdline(words)

    def use_utf8(self) -> None:
        """Pipes and files would get a legacy code page."""
        for stream, newline in (sys.stdin, None), (sys.stdout, "\n"), (sys.stderr, "\n"):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors, newline=newline)
