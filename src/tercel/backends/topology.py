"""This machine's cores, and which of them each compute thread and each process runs on."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tercel.core.cgroups import read_setting

# The fewest threads on each NUMA node for which weights are spread over the nodes. Fewer threads cannot even out each
# other's work, and one node's memory is fast enough for them.
_LEAST_TEAM = 4
# The fewest threads that are pinned to single cores. A smaller pool is better left free to move, to make way for the
# server's other work.
_LEAST_PINNED = 8
_EFFICIENT_CAPACITY = 0.75  # of the fastest core's. Arm's middle cores are above it, and its small ones below.


@dataclass(frozen=True, order=True, slots=True)
class Core:
    efficient: bool  # the slower kind in a hybrid CPU
    node: int
    cpus: tuple[int, ...]  # those of its hardware threads that this process may use


class ThreadPlace(NamedTuple):
    node: int | None = None  # where its weights go, if that is not left to the system
    cpus: Sequence[int] = ()  # none means any


def allowed_cpus() -> Collection[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def read_cores(allowed: Collection[int], root: Path = Path("/")) -> list[Core]:
    """List the cores that have these CPUs: performance cores first, and then by NUMA node."""
    devices = root / "sys/devices"
    nodes = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in devices.glob("system/node/node[0-9]*")
        for cpu in _read_list(folder / "cpulist")
    }
    capacities = {cpu: int(read_setting(devices / f"system/cpu/cpu{cpu}/cpu_capacity") or 1) for cpu in allowed}
    least_capacity = _EFFICIENT_CAPACITY * max(capacities.values())
    atoms = _read_list(devices / "cpu_atom/cpus")
    cores = set()
    for cpu in allowed:
        siblings = _read_list(devices / f"system/cpu/cpu{cpu}/topology/thread_siblings_list") or [cpu]
        cpus = tuple(sibling for sibling in siblings if sibling in allowed)
        cores.add(Core(cpu in atoms or capacities[cpu] < least_capacity, nodes.get(cpu, 0), cpus))
    return sorted(cores)


def place_threads(count: int, cores: Sequence[Core]) -> list[ThreadPlace]:
    """Spread threads evenly over the nodes, and list them node by node.

    A thread is pinned to one core only if its pool takes all such cores of the node. Otherwise it may use any of them,
    since several small servers on one machine would all choose the same cores.
    """
    if count > sum(len(core.cpus) for core in cores) or not _may_pin():
        return [ThreadPlace()] * count
    nodes = len({core.node for core in cores})
    numa = nodes > 1 and count >= min(_LEAST_TEAM * nodes, len(cores))
    if not numa:
        cores = [replace(core, node=0) for core in cores]
    alike = defaultdict[tuple[int, bool], list[Core]](list)
    for core in cores:
        alike[core.node, core.efficient].append(core)
    chosen = _choose_cores(count, cores)
    taken = Counter((core.node, core.efficient) for core in chosen)
    places = []
    for core in sorted(chosen, key=lambda core: core.node):
        kind = core.node, core.efficient
        usable = [core] if count >= _LEAST_PINNED and taken[kind] == len(alike[kind]) else alike[kind]
        places.append(ThreadPlace(core.node if numa else None, sorted(cpu for one in usable for cpu in one.cpus)))
    return places


def share_of_cores(cores: Sequence[Core], index: int, count: int) -> Sequence[Core]:
    """Cut the cores into `count` shares of about equal size, and return the one at `index`.

    On a hybrid CPU each share gets cores of both kinds. Otherwise a share spans as few NUMA nodes as possible.
    """
    if len({core.efficient for core in cores}) > 1:
        return cores[index::count]
    return cores[index * len(cores) // count : (index + 1) * len(cores) // count]


@contextmanager
def on_own_cores(index: int, count: int, threads: int) -> Iterator[None]:
    """Restrict this thread to share `index` of `count`. Threads and processes that it starts meanwhile inherit that.

    Nothing is restricted if any share has fewer CPUs than `threads`.
    """
    allowed = allowed_cpus()
    cores = read_cores(allowed)
    shares = [[cpu for core in share_of_cores(cores, number, count) for cpu in core.cpus] for number in range(count)]
    if min(map(len, shares)) < threads or not _may_pin():
        yield
        return
    os.sched_setaffinity(0, shares[index])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _may_pin() -> bool:
    return hasattr(os, "sched_setaffinity") and os.environ.get("TERCEL_PIN_THREADS") != "0"


def _choose_cores(count: int, cores: Sequence[Core]) -> list[Core]:
    """A core for each thread: performance cores, then efficient ones, then second hardware threads."""
    performance = [core for core in cores if not core.efficient]
    efficient = [core for core in cores if core.efficient]
    again = [core for core in cores for _ in core.cpus[1:]]
    chosen = list[Core]()
    for tier in (performance, efficient, again):
        wanted = min(count - len(chosen), len(tier))
        chosen += [tier[index * len(tier) // wanted] for index in range(wanted)]
    return chosen


def _read_list(path: Path) -> list[int]:
    """Read Linux's lists of CPUs, such as 0-3,8."""
    ranges = [part.split("-") for part in read_setting(path).strip().split(",") if part]
    return [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]
