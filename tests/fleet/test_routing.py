"""A real router before real workers, one for each kind of speculation, on a tiny random model."""

import random
import re
import signal

import httpx
import psutil
import pytest

from tercel.backends.topology import allowed_cpus, read_cores
from tests.fleet.mock_sglang import letters
from tests.server.client import CHAT, COMPLETIONS, complete, only, open_stream, post, unread_request
from tests.support.fleet import (
    EVENTS,
    cache_of,
    described,
    free_port,
    route,
    router_metric,
    serve_all,
    wait_until_ended,
    wait_until_followed,
)
from tests.support.heads import write_head
from tests.support.server import engine_of, serve, wait_for

FAST = ("--health-check-interval-secs", 0.1)
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 4000, "speculate": False}
SEEDED = {"prompt": [1, 2, 3], "max_tokens": 2000, "seed": 1, "temperature": 1}
COMMON = (*EVENTS, "--threads", 1, "--max-total-tokens", 8192)


@pytest.fixture(scope="module")
def workers(tiny, tmp_path_factory):
    def drafting(algorithm, draft):
        return "--speculative-algorithm", algorithm, "--speculative-draft-model-path", draft

    kinds = [
        drafting("EAGLE", write_head(tmp_path_factory.mktemp("head"), tiny, "EAGLE")),
        (*drafting("EAGLE3", write_head(tmp_path_factory.mktemp("head"), tiny)), "--page-size", 64),
        (*drafting("STANDALONE", tiny), "--page-size", 5),
        ("--speculative-algorithm", "NGRAM"),
    ]
    with serve_all(*[(*COMMON, "--max-running-requests", 1, *kind) for kind in kinds], model=tiny) as started:
        yield started


@pytest.fixture(scope="module")
def router(workers):
    limits = ("--max-request-bytes", 10_000, "--max-queued-requests", 8)
    with route([worker.url for worker in workers], *FAST, *limits, api_key="sesame") as started:
        yield started


def prompt(seed, length=321):
    return random.Random(seed).choices(range(96), k=length)


def placed(router, tokens, **fields):
    """The worker, the predicted overlap and the reported one."""
    reply = router.http.post(COMPLETIONS, json={"prompt": tokens, "max_tokens": 1} | fields).raise_for_status()
    cached = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply.headers["x-tercel-worker"], int(reply.headers["x-tercel-overlap-tokens"]), cached


def streamed_text(reply):
    return "".join(line.split('"text":"')[1].split('"')[0] for line in reply.iter_lines() if '"text"' in line)


def listening_ports(process):
    return {each.laddr.port for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN}


def wait_until_indexed(router, worker):
    def agrees():
        info = worker.http.get("/server_info").json()
        pages = info["internal_states"][0]["load"]["evictable_tokens"] // info["page_size"]
        return cache_of(router, worker.url)["blocks"] == pages

    wait_for(agrees, "the index to match the cache")


def open_requests(workers):
    loads = [worker.http.get("/v1/loads").json()["loads"][0] for worker in workers]
    return sum(load["num_running_reqs"] + load["num_waiting_reqs"] for load in loads)


def generated(workers):
    return sum(
        each.http.get("/server_info").json()["internal_states"][0]["load"]["generated_tokens"] for each in workers
    )


@pytest.mark.parametrize("namespace", [{}, {"cache_salt": "a"}, {"extra_key": "a"}], ids=str)
def test_a_repeat_finds_its_worker_under_every_key_scheme_and_page_size(router, workers, namespace):
    for worker, expected in zip(workers, (304, 256, 320, 320), strict=True):
        tokens = prompt(worker.url)
        complete(worker, tokens, max_tokens=1, **namespace)
        wait_until_indexed(router, worker)
        for _ in range(2):
            assert placed(router, tokens, **namespace) == (worker.url, expected, expected)
    assert router_metric(router, "contradictions_total") == router_metric(router, "index_degraded") == 0


def test_new_prompts_spread_and_a_flush_reaches_every_index(router, workers):
    assert {placed(router, prompt(seed))[0] for seed in range(4)} == {worker.url for worker in workers}
    for worker in workers:
        wait_until_indexed(router, worker)
    assert router_metric(router, "indexed_blocks") > 0
    assert router.http.post("/flush_cache").status_code == 200
    wait_for(lambda: router_metric(router, "indexed_blocks") == 0, "the flush")
    assert placed(router, prompt(0))[1:] == (0, 0)


SAMPLED = {"seed": 3, "temperature": 1, "max_tokens": 12, "frequency_penalty": 0.5, "logit_bias": {"7": 2}}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, SAMPLED | {"prompt": [[1, 2, 3], [4, 5]], "n": 3, "echo": True, "logprobs": 2}),
        (COMPLETIONS, {"prompt": [1, 2, 3], "max_tokens": 0, "echo": True, "logprobs": 0}),
        (CHAT, SAMPLED | {"messages": [{"role": "user", "content": letters([1, 2])}], "logprobs": True}),
        ("/v1/tokenize", {"prompt": letters([5, 6])}),
    ],
)
def test_replies_are_those_of_a_worker(router, workers, path, body):
    direct, routed = (post(server, path, body) | {"id": "", "created": 0} for server in (workers[0], router))
    assert routed == direct


def test_the_key_and_the_limits_apply(router, workers):
    with httpx.Client(base_url=router.url, trust_env=False) as stranger:
        assert {stranger.get(path).status_code for path in ("/workers", "/metrics", "/server_info", COMPLETIONS)} == {
            401
        }
        assert stranger.get("/health_generate").status_code == 200
    info = router.http.get("/server_info")
    assert "sesame" not in info.text + router.log()
    assert "speculative_algorithm" not in info.json()  # the workers differ in it
    for body, status, cause in (
        ({"prompt": [1] * 9000}, 413, "--max-request-bytes"),
        ({"prompt": [1], "n": 13}, 400, "the limit for one call is 12"),
        ({"prompt": [96]}, 400, "outside the vocabulary"),
        ({"prompt": [1], "regex": "(", "stream": True}, 400, "grammar"),
    ):
        reply = router.http.post(COMPLETIONS, json=body)
        assert (reply.status_code, cause in reply.json()["message"]) == (status, True), reply.text
    with unread_request(router, ENDLESS | {"n": 12}):
        wait_for(lambda: open_requests(workers) > 1, "the requests to start")
        assert "the request queue is full" in router.http.post(COMPLETIONS, json=ENDLESS).json()["message"]
    wait_for(lambda: open_requests(workers) == 0, "the aborts")


@pytest.mark.parametrize(
    "change",
    [{"choice": -1}, {"prompt": [96]}, {"sampling": {"top_p": 2}}, {"rid": "x" * 999}, {"logprobs": {"top": "x"}}],
    ids=lambda change: next(iter(change)),
)
def test_a_worker_checks_what_is_relayed_to_it(workers, change):
    fingerprint = workers[0].http.get("/server_info").json()["numerics_fingerprint"]
    body = {"version": 1, "numerics_fingerprint": fingerprint, "request": {"rid": "r", "prompt": [1]} | change}
    assert workers[0].http.post("/relay", json=body).status_code == 400
    assert workers[0].http.post("/relay", json=body | {"numerics_fingerprint": "other"}).status_code == 503


@pytest.mark.parametrize("fields", [{"stream": True}, {}, {"n": 3}], ids=["streamed", "whole", "queued choices"])
def test_generation_ends_with_its_client(router, workers, fields):
    before = generated(workers)
    with unread_request(router, ENDLESS | fields):
        wait_for(lambda: open_requests(workers) == fields.get("n", 1), "the requests to start")
    wait_for(lambda: open_requests(workers) == router_metric(router, "open_requests") == 0, "the aborts")
    assert generated(workers) - before < ENDLESS["max_tokens"]


def test_abort_by_id(router):
    with open_stream(router, ENDLESS | {"rid": "mine"}) as events:
        router.http.post("/abort_request", json={"rid": "mine"}).raise_for_status()
        assert '"finish_reason":"abort"' in list(events)[-2]


def test_the_index_is_right_after_a_restart_on_either_side(tiny):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    tokens = prompt(0)
    no_history = '{"publisher": "zmq", "endpoint": "tcp://127.0.0.1:0", "buffer_steps": 1}'
    with route([url], *FAST, wait=False) as early:
        assert early.http.get("/health").status_code == 503
        with serve(*COMMON, "--port", port, "--kv-events-config", no_history, model=tiny) as worker:
            wait_until_followed(early, url)
            placed(early, tokens[:100])
            placed(early, tokens[:200])
            with route([url], *FAST) as late:
                assert placed(late, tokens) == (url, 192, 192)
                wait_until_indexed(late, worker)
                assert placed(late, tokens) == (url, 320, 320)
        assert early.http.post(COMPLETIONS, json=ENDLESS).status_code == 503
        wait_for(lambda: not described(early, url)["caches"], "the router to forget the worker")
        head = write_head(tiny.parent / "restart-head", tiny)
        with serve(
            *COMMON, "--port", port, "--speculative-draft-model-path", head, "--page-size", 8, model=tiny
        ) as worker:
            wait_until_followed(early, url)
            assert placed(early, tokens) == (url, 0, 0)
            wait_until_indexed(early, worker)
            assert placed(early, tokens) == (url, 312, 312)


@pytest.mark.parametrize("part", ["front end", "engine"])
def test_a_stream_leaves_a_hung_worker(workers, part):
    pair = workers[0], workers[3]
    with route([worker.url for worker in pair], *FAST, "--watchdog-timeout", 3) as router:
        with router.http.stream("POST", COMPLETIONS, json=SEEDED | {"stream": True}) as reply:
            hung = next(worker for worker in pair if worker.url == reply.headers["x-tercel-worker"])
            process = engine_of(hung) if part == "engine" else hung.process
            process.send_signal(signal.SIGSTOP)
            try:
                text = streamed_text(reply)
            finally:
                process.send_signal(signal.SIGCONT)
        assert router_metric(router, "failovers_total", outcome="continued") == 1
        assert ("its engine hangs" in router.log()) == (part == "engine")
        wait_until_followed(router, hung.url)
    assert text == only(post(hung, COMPLETIONS, SEEDED))["text"]


def test_a_stream_outlives_the_removal_of_its_worker_and_a_signal_to_the_router(workers):
    with route([workers[0].url], *FAST) as router:
        with open_stream(router, ENDLESS | {"max_tokens": 1500}) as events:
            assert router.http.request("DELETE", "/workers", json={"url": workers[0].url}).json() == {"workers": []}
            assert router.http.post(COMPLETIONS, json=ENDLESS).status_code == 503
            router.process.terminate()
            assert '"finish_reason":"length"' in list(events)[-2]
        assert router.process.wait(60) == 0


def test_a_router_that_is_short_of_files_lowers_its_limit_and_blames_no_worker(workers):
    def ask(count):
        return router.http.post(COMPLETIONS, json={"prompt": [[1, 2]] * count, "max_tokens": 1})

    with route([], *FAST, wait=False) as router:
        process = psutil.Process(router.process.pid)
        process.rlimit(psutil.RLIMIT_NOFILE, (288, 288))
        router.http.put("/workers", json={"url": workers[3].url})
        advertised = int(wait_for(lambda: re.search(r"open requests (\d+)\n", router.log()), "the limits")[1])
        assert advertised < 288 / 2
        assert [ask(count).status_code for count in (advertised + 1, advertised)] == [400, 200]

        process.rlimit(psutil.RLIMIT_NOFILE, (3, 288))  # the client's connection is open already
        refusal = ask(1)
        assert (refusal.status_code, "the router is out of file descriptors" in refusal.text) == (503, True)
        wait_for(lambda: "was not checked" in router.log(), "a check to fail")
        process.rlimit(psutil.RLIMIT_NOFILE, (288, 288))
        assert ask(1).status_code == 200
        assert "gets no requests" not in router.log()
        assert "Failover" not in router.log()


def test_replicas_serve_as_one_are_replaced_and_end_with_their_router(tiny):
    timeouts = ("--watchdog-timeout", 3, "--drain-timeout", 0)
    with serve("--dp-size", 2, "--max-total-tokens", 4096, *timeouts, model=tiny) as server:
        urls = {placed(server, prompt(seed))[0] for seed in range(2)}
        assert len(urls) == 2
        assert len(re.findall(r"device cpu, instruction_set \w+, threads \d+, weight_format \w+", server.log())) == 2
        assert {httpx.get(f"{url}/server_info", trust_env=False).status_code for url in urls} == {401}
        wait_for(lambda: router_metric(server, "indexed_blocks") == 40, "the events")
        assert placed(server, prompt(0))[1:] == (320, 320)
        family = psutil.Process(server.process.pid)
        engines = [set(replica.children()[0].cpu_affinity()) for replica in family.children()]
        assert engines[0].isdisjoint(engines[1]) or len(read_cores(allowed_cpus())) < 2
        with server.http.stream("POST", COMPLETIONS, json=SEEDED | {"stream": True}) as reply:
            port = httpx.URL(reply.headers["x-tercel-worker"]).port
            (hung,) = [child for child in family.children() if port in listening_ports(child)]
            hung.suspend()
            text = streamed_text(reply)
        assert router_metric(server, "failovers_total", outcome="continued") == 1
        assert text == only(post(server, COMPLETIONS, SEEDED))["text"]

        def is_replaced():
            ready = {worker["url"] for worker in server.http.get("/workers").json()["workers"] if worker["ready"]}
            return len(ready) == 2 and ready != urls

        wait_for(is_replaced, "a new replica", timeout=300)
        descendants = family.children(recursive=True)
        assert len(descendants) == 4
        for process in descendants:
            process.suspend()
        server.process.kill()
    wait_until_ended(descendants)
