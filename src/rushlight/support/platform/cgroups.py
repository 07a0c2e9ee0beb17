"""The CPU quota of a Linux container or service, from cgroups of either version."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def cpu_quota() -> int | None:
    """The tightest quota of the process's cgroup and of those above it, in whole CPUs."""
    with contextlib.suppress(OSError, ValueError):  # The files may be hidden, or another kernel's.
        return min((math.ceil(quota) for quota in _quotas()), default=None)
    return None


def _quotas() -> Iterator[float]:
    """A container sees its own cgroup at the top of the tree, whatever path it is told."""
    for line in os.fsdecode((ROOT / "proc/self/cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # Some kernels list the controllers in another order than their mount's. `cpu` links to it.
        tops = [
            ROOT / "sys/fs/cgroup" / x for x in ((controllers, "cpu") if controllers else ("",))
        ]
        own = PurePosixPath(path.lstrip("/"))
        for folder in (top / x for top in tops for x in (own, *own.parents)):
            with contextlib.suppress(OSError):
                time, period = " ".join((folder / x).read_text("ascii") for x in names).split()
                if time not in ("max", "-1"):
                    yield int(time) / int(period)
