"""A real router before mock SGLang workers, which come and go while it runs."""

import contextlib
import socket
import subprocess
import sys

import pytest

from tests.fleet.mock_sglang import MockWorker, letters
from tests.server.client import COMPLETIONS, complete, only, streamed
from tests.support.fleet import cache_of, described, route, router_metric, wait_until_followed
from tests.support.server import wait_for

PROMPT = list(range(41))


@pytest.fixture(scope="module")
def router():
    with route([], "--health-check-interval-secs", 0.05, wait=False) as started:
        refusal = started.http.post(COMPLETIONS, json={"prompt": PROMPT})
        assert (refusal.status_code, refusal.json()["message"]) == (503, "no worker is ready (none is listed)")
        yield started


@pytest.fixture
def join(router, tiny):
    with contextlib.ExitStack() as stack:

        def add(info=None, wait=True, model=tiny, **publishing):
            mock = MockWorker(stack, model, info or {}, **publishing)
            router.http.put("/workers", json={"url": mock.url + "/v1/"}).raise_for_status()
            stack.callback(router.http.request, "DELETE", "/workers", json={"url": mock.url})
            if wait:
                wait_until_followed(router, mock.url)
            return mock

        yield add


def ask(router, prompt=PROMPT, **fields):
    return router.http.post(COMPLETIONS, json={"prompt": prompt, "max_tokens": 5} | fields)


@pytest.mark.parametrize("incremental", [False, True])
def test_a_request_is_translated_and_so_is_its_stream(router, join, incremental):
    mock = join({"incremental_streaming_output": incremental})
    fields = {"max_tokens": 5, "logprobs": 1, "seed": 7, "stop": "x", "regex": ".*", "cache_salt": "tenant"}
    choices = streamed(complete(router, PROMPT, stream=True, **fields))
    assert "".join(choice["text"] for choice in choices) == letters(range(41, 46))
    assert [value for choice in choices for value in choice["logprobs"]["token_logprobs"]] == [
        -t / 8 for t in range(41, 46)
    ]
    assert choices[-1]["finish_reason"] == "length"
    (sent,) = mock.requests
    assert (sent["input_ids"], sent["cache_salt"], sent["top_logprobs_num"]) == (PROMPT, "tenant", 1)
    assert {"sampling_seed": 7, "stop": ["x"], "regex": ".*", "temperature": 0}.items() <= sent[
        "sampling_params"
    ].items()


@pytest.mark.parametrize(("algorithm", "contradicts"), [("nextn", False), (None, True), (["EAGLE"], True)])
def test_repeats_find_an_eagle_worker_whatever_its_card_says(router, join, algorithm, contradicts):
    mock = join({"speculative_algorithm": algorithm}, bigram=True)
    join()
    mock.events.store(PROMPT)
    wait_for(lambda: cache_of(router, mock.url)["blocks"] == 10, "the events")
    for _ in range(3):
        reply = ask(router)
        assert (reply.headers["x-tercel-worker"], reply.headers["x-tercel-overlap-tokens"]) == (mock.url, "36")
        assert reply.json()["usage"]["prompt_tokens_details"] == {"cached_tokens": 36}
    assert router_metric(router, "contradictions_total", worker=mock.url) == contradicts
    assert (f"{mock.url} has plain keys in blocks of 4 on its card, but bigram" in router.log()) == contradicts


def test_predictions_that_keep_failing_are_reported(router, join):
    mock = join()
    for reports_hits in (True, False, True):
        mock.reports_hits = reports_hits
        for _ in range(16):
            ask(router).raise_for_status()
        assert router_metric(router, "overlap_drifting") == (not reports_hits)
    assert router.log().count(f"Predicted overlap differs from the cached_tokens of {mock.url}") == 1


def test_an_unstarted_request_moves_on_and_a_started_one_ends_in_an_error(router, join):
    first = join()
    second = join()
    first.status = 500
    assert {ask(router, [token]).headers["x-tercel-worker"] for token in range(3)} == {second.url}
    assert first.requests
    first.status = 200
    first.fail_after = 2
    second.fail_after = 2
    *_, last = chunks = complete(router, PROMPT, stream=True)
    assert only(chunks[0])["text"] == letters([41, 42])
    assert last["error"]["code"] == 503
    assert "after 2 tokens, and no other can continue exactly" in last["error"]["message"]


def test_a_grammar_that_generate_cannot_express_is_refused(router, join):
    mock = join({"served_model_name": "with tools", "tool_call_parser": "qwen25"})
    wait_for(lambda: "with tools" in router.http.get("/v1/models").text, "the model")
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    body = {"messages": [{"role": "user", "content": letters([1])}], "tools": tools, "tool_choice": "required"}
    assert "needs a Tercel worker" in router.http.post("/v1/chat/completions", json=body).json()["message"]
    assert not mock.requests


def test_a_workers_refusal_reaches_the_client_and_is_not_retried(router, join):
    mocks = join(), join()
    for mock in mocks:
        mock.status = 400
    reply = ask(router)
    assert (reply.status_code, reply.json()["message"]) == (400, "the mock refuses")
    assert sum(len(mock.requests) for mock in mocks) == 1


def test_a_request_goes_only_where_it_fits_and_only_to_the_fleets_model(router, join):
    small = join({"max_req_len": 20})
    large = join()
    stranger = join({"served_model_name": "other"}, wait=False)
    broken = join({"max_req_len": "x"}, wait=False)
    for mock, cause in ((stranger, "it serves 'other'"), (broken, "max_req_len must be an integer")):
        wait_for(lambda: cause in described(router, mock.url)["problem"], cause)  # noqa: B023
    assert {ask(router, [token] * 30).headers["x-tercel-worker"] for token in range(4)} == {large.url}
    assert router.http.request("DELETE", "/workers", json={"url": large.url}).is_success
    assert ask(router, [1]).headers["x-tercel-worker"] == small.url
    error = ask(router).json()["error"]
    assert (error["code"], "20 tokens" in error["message"]) == ("context_length_exceeded", True)


def test_a_workers_own_refusal_of_a_long_prompt_keeps_its_code(router, join):
    mock = join()
    mock.status = 400
    mock.refusal = "Input length (30 tokens) exceeds the maximum allowed length (20 tokens)."
    assert ask(router).json()["error"]["code"] == "context_length_exceeded"


def test_the_model_changes_once_no_worker_of_the_old_one_is_left(router, join):
    mock = join()
    mock.info["served_model_name"] = "next"
    wait_for(lambda: '"id":"next"' in router.http.get("/v1/models").text, "the new model")
    assert ask(router).json()["model"] == "next"


def test_a_rank_is_pinned_on_a_worker_with_several(router, join):
    mock = join(
        {"kv_events": {"dp_size": 2, "endpoint_host": "*", "endpoint_port_base": 1}, "disable_radix_cache": True}
    )
    for _ in range(4):
        ask(router).raise_for_status()
    for _ in range(2):
        ask(router, routed_dp_rank=1).raise_for_status()
    assert [sent["routed_dp_rank"] for sent in mock.requests] == [0, 1, 0, 1, 1, 1]
    assert "routed_dp_rank must be from 0 to 1" in ask(router, routed_dp_rank=2).json()["message"]
    assert f"{mock.url} publishes no KV events" in router.log()


@pytest.mark.parametrize(
    ("method", "body", "status"),
    [
        ("PUT", {"url": "nowhere"}, 400),
        ("PUT", {}, 400),
        ("DELETE", {"url": "http://localhost"}, 404),
        ("POST", {}, 405),
    ],
)
def test_bad_changes_to_the_list_are_refused(router, method, body, status):
    assert router.http.request(method, "/workers", json=body).status_code == status
    assert router.http.get("/workers").json() == {"workers": []}


def test_the_wait_for_a_first_card_is_bounded():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        flags = ["--worker-urls", url, "--port", "0", "--worker-startup-timeout-secs", "0.2", "--log-level", "error"]
        run = subprocess.run([sys.executable, "-m", "tercel", "route", *flags], capture_output=True, text=True)
    assert run.returncode == 1
    assert run.stderr.startswith(f"error: no worker is ready ({url}: it does not answer")
