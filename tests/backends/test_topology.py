"""Which cores threads and processes get, on machines that are described by made-up /sys trees."""

import os
from collections import Counter

import psutil
import pytest

from tercel.backends import threads as thread_counts
from tercel.backends import topology
from tercel.backends.cpu import CpuBackend
from tercel.backends.topology import ThreadPlace, on_own_cores, place_threads, read_cores, share_of_cores

ALLOWED = os.sched_getaffinity(0)
needs_two_cores = pytest.mark.skipif(len(read_cores(ALLOWED)) < 2, reason="needs two cores")


@pytest.fixture
def small_pools_pinned(monkeypatch):
    monkeypatch.setattr(topology, "_LEAST_PINNED", 1)


def machine(root, siblings, nodes=(), atoms=None, capacities=(), allowed=None):
    """`siblings` has each core's CPUs, and `nodes` each node's list as Linux writes it."""
    files = {f"system/node/node{node}/cpulist": cpus for node, cpus in enumerate(nodes)}
    for core in siblings:
        files |= {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": ",".join(map(str, core)) for cpu in core}
    files |= {f"system/cpu/cpu{cpu}/cpu_capacity": capacity for cpu, capacity in enumerate(capacities)}
    if atoms:
        files["cpu_atom/cpus"] = atoms
    for name, text in files.items():
        path = root / "sys/devices" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return read_cores(allowed or {cpu for core in siblings for cpu in core}, root)


def two_sockets(root, allowed=None):
    """2 x 32 cores with two hardware threads each, and a third node that has only memory."""
    return machine(root, [(core, core + 64) for core in range(64)], ["0-31,64-95", "32-63,96-127", ""], allowed=allowed)


def laptop(root):
    """6 performance cores with two hardware threads each, and 8 efficient ones."""
    siblings = [(cpu, cpu + 1) for cpu in range(0, 12, 2)] + [(cpu,) for cpu in range(12, 20)]
    return machine(root, siblings, ["0-19"], atoms="12-19")


def test_a_whole_server_gets_one_core_for_each_thread(tmp_path):
    assert place_threads(64, two_sockets(tmp_path)) == [(core // 32, [core, core + 64]) for core in range(64)]


@pytest.mark.parametrize("count", [8, 16, 128])
def test_other_counts_are_spread_over_the_nodes_and_move_within_them(tmp_path, count):
    first = ThreadPlace(0, [*range(32), *range(64, 96)])
    second = ThreadPlace(1, [*range(32, 64), *range(96, 128)])
    assert place_threads(count, two_sockets(tmp_path)) == [first] * (count // 2) + [second] * (count // 2)


def test_too_few_threads_and_too_many_are_left_to_the_system(tmp_path):
    cores = two_sockets(tmp_path)
    assert place_threads(7, cores) == [(None, list(range(128)))] * 7
    assert place_threads(129, cores) == [ThreadPlace()] * 129


def test_pinning_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.setenv("TERCEL_PIN_THREADS", "0")
    assert place_threads(64, two_sockets(tmp_path)) == [ThreadPlace()] * 64
    with on_own_cores(0, 2, threads=1):
        assert os.sched_getaffinity(0) == ALLOWED


def test_nodes_whose_cpus_alternate_still_get_adjacent_threads(tmp_path, small_pools_pinned):
    cores = machine(tmp_path, [(cpu,) for cpu in range(6)], ["0,2,4", "1,3,5"])
    assert place_threads(6, cores) == [(0, [0]), (0, [2]), (0, [4]), (1, [1]), (1, [3]), (1, [5])]


def test_an_affinity_mask_is_kept(tmp_path, small_pools_pinned):
    cores = two_sockets(tmp_path, allowed={30, 31, 95, 32})
    assert place_threads(3, cores) == [(0, [30]), (0, [31, 95]), (1, [32])]


def test_performance_cores_come_first(tmp_path):
    cores = laptop(tmp_path)
    performance = [(None, [cpu, cpu + 1]) for cpu in range(0, 12, 2)]
    assert place_threads(4, cores) == [(None, list(range(12)))] * 4
    assert place_threads(8, cores) == performance + [(None, list(range(12, 20)))] * 2
    assert place_threads(14, cores) == performance + [(None, [cpu]) for cpu in range(12, 20)]


def test_arm_cores_are_told_apart_by_their_capacity(tmp_path):
    cores = machine(tmp_path, [(cpu,) for cpu in range(6)], capacities=[380, 380, 380, 870, 870, 1024])
    assert [place.cpus for place in place_threads(3, cores)] == [[3, 4, 5]] * 3


def test_without_a_tree_every_cpu_is_a_core(tmp_path):
    assert place_threads(8, read_cores(range(8), tmp_path)) == [(None, [cpu]) for cpu in range(8)]


@pytest.mark.parametrize("describe", [two_sockets, laptop])
@pytest.mark.parametrize("count", [2, 3, 4, 7])
def test_shares_are_about_equal_and_have_no_core_in_common(tmp_path, describe, count):
    cores = describe(tmp_path)
    shares = [share_of_cores(cores, index, count) for index in range(count)]
    assert sorted(core for share in shares for core in share) == cores
    assert min(map(len, shares)) == len(cores) // count


def test_a_share_lies_in_one_node_and_has_both_kinds_of_core(tmp_path):
    server = two_sockets(tmp_path / "server")
    assert [{core.node for core in share_of_cores(server, index, 4)} for index in range(4)] == [{0}, {0}, {1}, {1}]
    assert Counter(core.efficient for core in share_of_cores(laptop(tmp_path / "laptop"), 1, 2)) == {False: 3, True: 4}


@pytest.mark.parametrize(
    ("allowed", "quotas", "count"),
    [(range(128), [], 64), ([0, 1, 64, 65], [], 2), (range(128), [2.5], 2), (range(128), [0.5], 1)],
)
def test_the_default_thread_count_respects_every_limit(tmp_path, monkeypatch, allowed, quotas, count):
    monkeypatch.setattr(thread_counts.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(thread_counts, "read_cores", lambda _: two_sockets(tmp_path, set(allowed)))
    monkeypatch.setattr(thread_counts, "cpu_quotas", lambda: quotas)
    assert thread_counts.thread_count(None) == count


@needs_two_cores
def test_helpers_are_pinned_and_the_caller_is_not(small_pools_pinned):
    cores = read_cores(ALLOWED)
    before = {thread.id for thread in psutil.Process().threads()}
    backend = CpuBackend(len(cores))
    helpers = {thread.id for thread in psutil.Process().threads()} - before
    pins = {tuple(sorted(os.sched_getaffinity(helper))) for helper in helpers}
    assert len(pins) == backend.threads - 1
    assert pins < {core.cpus for core in cores}
    assert os.sched_getaffinity(0) == ALLOWED


@needs_two_cores
def test_a_process_keeps_to_its_share_only_if_its_threads_fit():
    shares = []
    for index in range(2):
        with on_own_cores(index, 2, threads=1):
            shares.append(os.sched_getaffinity(0))
    assert shares[0].isdisjoint(shares[1])
    with on_own_cores(0, 2, threads=len(ALLOWED)):
        assert os.sched_getaffinity(0) == ALLOWED
