"""A group of ranks behind the real server."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.dynamo import MODEL_NAME, dynamo_fleet
from tests.support.fleet import EVENTS, cache_of, route
from tests.support.server import serve, wait_for

GENERATE = {"input_ids": list(range(40)), "sampling_params": {"temperature": 0, "max_new_tokens": 8}}


def gone(processes):
    return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_lost_rank_ends_the_group_with_errors_and_no_orphans(target, fault):
    with serve("--attn-dp-size", 2, "--dist-timeout", 4, model=target) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        (rank,) = (process for process in family if "tercel.cli.rank" in process.cmdline())
        rank.send_signal(signal.SIGSTOP)  # so that the request below is still open when the fault comes
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(server.http.post, "/generate", json=GENERATE)
            wait_for(reply.running, "the request to be sent")
            rank.send_signal(fault)
        assert reply.result().status_code == 503
        assert server.process.wait(60) != 0
        assert "another rank" in server.log()
        wait_for(lambda: gone(family), "every process to end")


def check_the_router_sees_each_rank(server):
    with route([server.url]) as router:
        fresh = GENERATE | {"input_ids": list(range(40, 90))}
        server.http.post("/generate", json=fresh | {"routed_dp_rank": 1}).raise_for_status()
        wait_for(lambda: [cache_of(router, server.url, rank)["blocks"] for rank in (0, 1)] == [2, 5], "both streams")
        reply = router.http.post("/generate", json=fresh)
        assert (reply.json()["meta_info"]["dp_rank"], reply.headers["x-tercel-overlap-tokens"]) == (1, "48")


def test_two_nodes_meet_at_an_address(target):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [
        "--attn-dp-size",
        "2",
        "--nnodes",
        "2",
        "--dist-init-addr",
        address,
        "--moe-a2a-backend",
        "deepep",
        *EVENTS,
    ]
    second = subprocess.Popen([sys.executable, "-m", "tercel", "serve", str(target), *flags, "--node-rank", "1"])
    try:
        with serve(*flags, model=target) as server:
            replies = [
                server.http.post("/generate", json=GENERATE | {"routed_dp_rank": rank}).json() for rank in (0, 1)
            ]
            assert [reply["meta_info"]["dp_rank"] for reply in replies] == [0, 1]
            assert replies[0]["output_ids"] == replies[1]["output_ids"]
            assert [load["kv_evictable_tokens"] for load in server.http.get("/v1/loads").json()["loads"]] == [32, 32]
            assert "own all-to-all" in server.log()
            check_the_router_sees_each_rank(server)
        second.wait(60)
    finally:
        second.kill()
        second.wait()


@pytest.mark.dynamo
def test_dynamo_sees_each_rank():
    with dynamo_fleet("--attn-dp-size", 2, "--max-total-tokens", 1024, workers=1) as fleet:

        def ask(start, **pin):
            extensions = {"extra_fields": ["worker_id", "timing"], **pin}
            body = {"model": MODEL_NAME, "prompt": list(range(start, start + 65)), "max_tokens": 1, "nvext": extensions}
            reply = fleet.http.post("/v1/completions", json=body).raise_for_status().json()
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            return reply["nvext"]["worker_id"]["decode_dp_rank"], cached, reply["nvext"]["timing"].get("kv_hit_rate")

        for rank in (0, 1):
            start, pin = 1000 * (rank + 1), {"backend_instance_id": fleet.workers[0].id, "dp_rank": rank}
            assert ask(start, **pin)[:2] == (rank, 0)
            wait_for(lambda: ask(start, **pin)[2], "the router to apply the events")  # noqa: B023 (called at once)
            assert [ask(start)[:2] for _ in range(4)] == [(rank, 64)] * 4
