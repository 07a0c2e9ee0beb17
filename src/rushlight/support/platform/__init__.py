"""All that differs between operating systems. No other module asks which one this is.

- `system` is the one that this process runs on: its processors, libraries and files.
- `abi` has what code for a system must obey, which may be compiled on any other.
- `linking` puts object code into this process.
"""

import functools
import sys

from rushlight.support.platform.interface import System

system: System
if sys.platform == "win32":
    from rushlight.support.platform.windows import Windows

    system = Windows()
else:
    from rushlight.support.platform.posix import Linux, MacOS

    system = MacOS() if sys.platform == "darwin" else Linux()


@functools.cache
def cpu_quota() -> int:
    """More threads than this would use up each period's time early, and then wait for the next."""
    return system.cpu_quota() or sys.maxsize


def usable_cpus() -> int:
    """How many threads to run where nobody has said."""
    return min(system.fast_cpus(), cpu_quota())
