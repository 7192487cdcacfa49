"""Workers on real weights are killed under open requests."""

import contextlib
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.client import CHAT, COMPLETIONS, post
from tests.support.fleet import EVENTS, route, router_metric, serve_all, wait_until_followed
from tests.support.server import engine_of, serve, wait_for
from tests.support.thinking_model import BOS, write_thinking_model

FLAGS = (*EVENTS, "--threads", 1, "--max-total-tokens", 4096)
STORY = {"prompt": "Once upon a time", "max_tokens": 48, "ignore_eos": True, "logprobs": 2}
KINDS = [
    STORY | {"temperature": 0, "echo": True},
    STORY | {"temperature": 1.2, "seed": 5, "frequency_penalty": 0.7, "repetition_penalty": 1.3},
    STORY | {"temperature": 1, "seed": 6, "regex": "( [a-z]{2,5} [0-9é😀]){40}"},
    STORY | {"temperature": 1, "seed": 7, "stop": [" the end of", " a nonsense"]},
    STORY | {"temperature": 1},  # the router picks the seed
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_thinking_model(tmp_path_factory.mktemp("thinking"))


def stream(server, body, chunks):
    with server.http.stream(
        "POST", COMPLETIONS, json=body | {"stream": True, "stream_options": {"include_usage": True}}
    ) as reply:
        assert reply.status_code == 200, reply.read()
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                chunks.append(json.loads(line[6:]))
        return reply.headers["x-tercel-worker"]


@contextlib.contextmanager
def engine_paused(worker):
    """The worker takes requests but makes no tokens, so none ends while the test is busy elsewhere."""
    engine = engine_of(worker)
    engine.suspend()
    try:
        yield
    finally:
        engine.resume()


def whole(chunks):
    """What a reply that is not streamed would say."""
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    logprobs = {
        key: [entry for choice in choices for entry in choice["logprobs"][key]] for key in choices[0]["logprobs"]
    }
    return [choices[-1] | {"text": "".join(choice["text"] for choice in choices), "logprobs": logprobs}], chunks[-1][
        "usage"
    ]


def test_twenty_open_requests_outlive_a_worker_which_then_rejoins(model):
    with (
        serve_all((*FLAGS, "--speculative-algorithm", "NONE", "--page-size", 32), FLAGS, model=model) as (
            victim,
            survivor,
        ),
        route([victim.url, survivor.url], "--policy", "round_robin", "--health-check-interval-secs", 0.2) as router,
        ThreadPoolExecutor(20) as pool,
    ):
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        ids = post(survivor, "/tokenize", {"prompt": f"{BOS}Hello<think>", "add_special_tokens": False})["tokens"]
        counts = {post(server, CHAT, chat)["usage"]["prompt_tokens"] for server in (router, router, survivor)}
        assert counts == {len(ids)}, "one BOS, on every path"

        for worker in (victim, survivor):  # the first grammar is slow to compile
            post(worker, COMPLETIONS, KINDS[2] | {"max_tokens": 1})
        bodies = []
        received = []
        futures = []

        def send(body):
            bodies.append(body)
            received.append([])
            futures.append(pool.submit(stream, router, body, received[-1]))
            if body["max_tokens"] > 2:
                wait_for(lambda: router_metric(router, "open_requests") == len(bodies), "the request to be placed")

        with engine_paused(survivor):
            with engine_paused(victim):
                for kind in KINDS:  # in pairs, so that each worker runs one of each kind
                    send(kind)
                    send(kind)
            wait_for(lambda: sum(len(chunks) >= 3 for chunks in received) == 5, "the victim's streams to start")
            victim.process.send_signal(signal.SIGSTOP)  # so that the next ones are sure not to start there
        for _ in range(10):
            send(KINDS[1] | {"max_tokens": 2})
        wait_for(lambda: router_metric(router, "open_requests", worker=victim.url) == 10, "the rest to be placed")
        victim.process.kill()
        first_workers = [future.result() for future in futures]

        assert (
            first_workers[:10].count(victim.url) == router_metric(router, "failovers_total", outcome="continued") == 5
        )
        assert first_workers[10:] == [survivor.url] * 10
        assert router_metric(router, "failovers_total", outcome="retried") == 5
        assert re.search(r"Failover .* the connection failed \(\w", router.log())
        for body, chunks in zip(bodies, received, strict=True):
            assert chunks[-1]["usage"]["completion_tokens"] == body["max_tokens"], chunks[-1]
        direct = pool.map(lambda body: post(survivor, COMPLETIONS, body), KINDS[:4])
        for index, expected in enumerate(direct):
            assert (
                whole(received[2 * index]) == whole(received[2 * index + 1]) == (expected["choices"], expected["usage"])
            )

        # It returns with other numerics, so it takes new requests but must not continue an old one.
        with serve(*FLAGS, "--port", victim.url.rpartition(":")[2], "--quantization", "int8", model=model) as reborn:
            wait_until_followed(router, reborn.url)
            received = [[], []]
            with engine_paused(survivor):
                futures = [pool.submit(stream, router, KINDS[1], chunks) for chunks in received]
                wait_for(lambda: any(received), "the new worker's stream to start")
            wait_for(lambda: all(received), "both streams to start")
            survivor.process.kill()
            last = {future.result(): chunks[-1] for future, chunks in zip(futures, received, strict=True)}
            assert last[reborn.url]["usage"]["completion_tokens"] == 48
            assert "no other can continue exactly" in last[survivor.url]["error"]["message"]
        assert router.http.post(COMPLETIONS, json=STORY).status_code == 503
        wait_for(lambda: router.http.get("/health").status_code == 503, "health to say so")
