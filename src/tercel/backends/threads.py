"""How many threads this process can keep busy."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from tercel.backends.topology import allowed_cpus, read_cores
from tercel.core.cgroups import cgroup_folders, read_setting
from tercel.core.config import MAX_THREADS
from tercel.core.errors import LoadError

_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def thread_count(requested: int | None) -> int:
    """Check a requested count. The default is one per physical core, within the affinity mask and the CPU quota."""
    if requested is None:
        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
        allowed = len(read_cores(allowed_cpus()))
        # Rounded down: threads that spin past the quota get the whole process throttled.
        return max(1, int(min(cores, allowed, *cpu_quotas())))
    if not 1 <= requested <= MAX_THREADS:
        raise LoadError(f"the thread count must be between 1 and {MAX_THREADS}, not {requested}")
    return requested


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """Yield the limits, in cores, of this process's cgroups."""
    for folder, version in cgroup_folders("cpu", root):
        match " ".join(read_setting(folder / name) for name in _QUOTA_FILES[version]).split():
            case [quota, period] if quota.isdigit() and int(quota) and int(period):  # no limit is "max" or -1
                yield int(quota) / int(period)
