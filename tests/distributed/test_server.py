"""A group of ranks behind the real server."""

import contextlib
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.dynamo import MODEL_NAME, dynamo_fleet, with_end_token
from tests.support.fleet import EVENTS, cache_of, free_port, route, wait_until_ended
from tests.support.server import serve, wait_for

GENERATE = {"input_ids": list(range(40)), "sampling_params": {"temperature": 0, "max_new_tokens": 8}}


@pytest.mark.parametrize(
    ("fault", "timeout", "cause"),
    [(signal.SIGKILL, 600, "has ended"), (signal.SIGSTOP, 4, "did not answer within --dist-timeout")],
    ids=["dies", "hangs"],
)
def test_a_lost_rank_ends_the_group_with_errors_and_no_orphans(target, fault, timeout, cause):
    with serve("--attn-dp-size", 2, "--dist-timeout", timeout, "--no-speculative-adaptive", model=target) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        (rank,) = (process for process in family if "tercel.cli.rank" in process.cmdline())
        rank.send_signal(signal.SIGSTOP)  # so that the request below is still open when the fault comes
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(server.http.post, "/generate", json=GENERATE)
            wait_for(reply.running, "the request to be sent")
            rank.send_signal(fault)
        assert reply.result().status_code == 503
        assert server.process.wait(60) != 0
        assert f"another rank {cause}" in server.log()
        wait_until_ended(family)


@pytest.mark.parametrize("on_hangup", ["SIG_DFL", "SIG_IGN"], ids=["usual", "nohup"])
def test_a_suspended_rank_ends_with_its_engine(on_hangup):
    script = (
        f"import signal; signal.signal(signal.SIGHUP, signal.{on_hangup}); "
        "from tercel.core.config import EngineConfig; from tercel.distributed.processes import RankProcesses;"
        "ranks = RankProcesses(EngineConfig('model', tp_size=2), [1], 'tercel.engine.ranks'); "
        "ranks.forget_address(); print(ranks.children[1].pid, flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as engine:
        rank = psutil.Process(int(engine.stdout.readline()))
        rank.suspend()
        wait_for(lambda: rank.status() == psutil.STATUS_STOPPED, "the rank to stop")
        engine.kill()
    try:
        wait_until_ended([rank])
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.kill()


def check_the_router_sees_each_rank(server):
    with route([server.url]) as router:
        fresh = GENERATE | {"input_ids": list(range(40, 90))}
        server.http.post("/generate", json=fresh | {"routed_dp_rank": 1}).raise_for_status()
        wait_for(lambda: [cache_of(router, server.url, rank)["blocks"] for rank in (0, 1)] == [2, 5], "both streams")
        reply = router.http.post("/generate", json=fresh)
        assert (reply.json()["meta_info"]["dp_rank"], reply.headers["x-tercel-overlap-tokens"]) == (1, "48")


def test_two_nodes_meet_at_an_address(target):
    flags = ["--attn-dp-size", "2", "--nnodes", "2", "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    flags += ["--moe-a2a-backend", "deepep", *EVENTS]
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
@pytest.mark.skipif(sys.platform != "linux", reason="Dynamo has wheels for Linux only")
def test_dynamo_sees_each_rank(target, tmp_path):
    model = with_end_token(target, tmp_path)
    with dynamo_fleet("--attn-dp-size", 2, "--max-total-tokens", 1024, workers=1, model=model) as fleet:

        def ask(start, **pin):
            extensions = {"extra_fields": ["worker_id", "timing"], **pin}
            body = {"model": MODEL_NAME, "prompt": list(range(start, start + 65)), "max_tokens": 1, "nvext": extensions}
            reply = fleet.http.post("/v1/completions", json=body).raise_for_status().json()
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            return reply["nvext"]["worker_id"]["decode_dp_rank"], cached, reply["nvext"]["timing"].get("kv_hit_rate")

        for rank in (0, 1):
            start = rank
            pin = {"backend_instance_id": fleet.workers[0].id, "dp_rank": rank}
            assert ask(start, **pin)[:2] == (rank, 0)
            wait_for(lambda: ask(start, **pin)[2], "the router to apply the events")  # noqa: B023 (called at once)
            assert [ask(start)[:2] for _ in range(4)] == [(rank, 64)] * 4
