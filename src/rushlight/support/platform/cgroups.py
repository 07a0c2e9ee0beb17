"""The CPU quota of a Linux container or service, from cgroups of either version."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def cpu_quota() -> int | None:
    """The tightest quota of the process's cgroup and of those above it, in whole CPUs."""
    return min((math.ceil(quota) for quota in _quotas()), default=None)


def _quotas() -> Iterator[float]:
    """A container sees its own cgroup at the top of the tree, whatever path it is told."""
    listing, top = ROOT / "proc/self/cgroup", ROOT / "sys/fs/cgroup"
    for line in os.fsdecode(listing.read_bytes()).splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = PurePosixPath(path.lstrip("/"))
        for folder in (top / controllers / x for x in (own, *own.parents)):
            with contextlib.suppress(OSError):
                time, period = " ".join((folder / x).read_text("ascii") for x in names).split()
                if time not in ("max", "-1"):
                    yield int(time) / int(period)
