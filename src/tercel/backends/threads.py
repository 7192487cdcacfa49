"""How many threads this process can keep busy."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from tercel.core.errors import LoadError

MAX_THREADS = 4096


def thread_count(requested: int | None) -> int:
    """By default one per physical core, within the affinity mask and the cgroup's CPU quota."""
    if requested is None:
        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
        # Rounded down: threads that spin past the quota get the whole process throttled.
        return max(1, int(min(cores, allowed, *cpu_quotas())))
    if not 1 <= requested <= MAX_THREADS:
        raise LoadError(f"the thread count must be between 1 and {MAX_THREADS}, not {requested}")
    return requested


def cpu_quotas(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[float]:
    """The limits, in cores, of this process's cgroups and their ancestors, version 1 or 2."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(path.lstrip("/"))
        for folder in [group, *group.parents]:
            try:
                quota, period = " ".join((root / controllers / folder / name).read_text() for name in names).split()
            except OSError:
                continue
            if quota not in ("max", "-1"):
                yield int(quota) / int(period)
