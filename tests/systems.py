"""What tests ask of the operating system, in each system's own way."""

import ctypes
import os
import signal
import sys
from ctypes import byref, c_size_t, c_uint32, c_void_p
from pathlib import Path

WINDOWS, LINUX = sys.platform == "win32", sys.platform == "linux"
SPARE_SIGNAL = signal.SIGBREAK if WINDOWS else signal.SIGUSR1
"""One that neither Python nor pytest handles."""
CI, MINGW = Path(__file__).parents[1] / ".ci", "x86_64-w64-mingw32-gcc"
_system = ctypes.WinDLL("kernel32") if WINDOWS else ctypes.CDLL(None)
_PAGE_NOACCESS, _DACL = 1, 4


def forbid(address, size):
    """Makes any access to some pages crash."""
    pages = c_void_p(address), c_size_t(size)
    if WINDOWS:
        assert _system.VirtualProtect(*pages, _PAGE_NOACCESS, byref(c_uint32()))
    else:
        assert _system.mprotect(*pages, 0) == 0


def child_environment(**more):
    """For a Python that can import whatever this one can."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | more


def _process():
    import psutil

    return psutil.Process()


def thread_ids():
    return sorted(x.id for x in _process().threads())


def resident_bytes():
    return _process().memory_info().rss


def let_others_write(folder):
    if not WINDOWS:
        return os.chmod(folder, 0o777)
    set_access(folder, "(A;OICI;FA;;;OW)(A;OICI;FA;;;WD)")


def set_access(path, entries):
    """Gives a file on Windows an access control list, in the Security Descriptor Definition
    Language."""
    security, descriptor = ctypes.WinDLL("advapi32"), c_void_p()
    parse = security.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse(f"D:P{entries}", 1, byref(descriptor), None)
    assert security.SetFileSecurityW(str(path), _DACL, descriptor)
