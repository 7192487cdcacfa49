"""The card, KV routing, and what happens to a worker whose card would mislead the router."""

import time

import psutil
import pytest

from tercel.debug.reverts import VARIABLE
from tests.support.dynamo import MODEL_NAME, dynamo_fleet

pytestmark = pytest.mark.dynamo

PAGE = 16
SHARED_PAGES = 6


def route(fleet, prompt, **fields):
    """The worker, the router's own idea of the hit rate, and the worker's count of cached tokens."""
    body = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": 1, "nvext": {"extra_fields": ["worker_id", "timing"]}}
    reply = fleet.http.post("/v1/completions", json=body | fields).raise_for_status().json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["nvext"]["worker_id"]["decode_worker_id"], reply["nvext"]["timing"]["kv_hit_rate"], cached


def stored_events(fleet):
    lines = fleet.http.get("/metrics").text.splitlines()
    return sum(int(line.split()[-1]) for line in lines if 'event_type="stored",status="ok"' in line)


def wait_for_events(fleet, before):
    fleet.frontend.wait_until(lambda: stored_events(fleet) > before, "the router to apply the events")
    time.sleep(0.2)  # for the rest of the same batch


def repeat(fleet, start, **fields):
    """Route a cold prompt, wait until the router has applied its events, and route eight that share six pages."""
    shared = list(range(start, start + SHARED_PAGES * PAGE + 1))
    before = stored_events(fleet)
    first = route(fleet, [*shared, 10], **fields)
    wait_for_events(fleet, before)
    return first, [route(fleet, [*shared, 11 + number], **fields) for number in range(8)]


def assert_repeats_hit(fleet, start, **fields):
    (worker, rate, cached), repeats = repeat(fleet, start, **fields)
    assert (rate, cached) == (0, 0)
    assert repeats == [(worker, pytest.approx(SHARED_PAGES / (SHARED_PAGES + 1)), SHARED_PAGES * PAGE)] * 8


def test_repeats_stay_on_one_eagle_worker(fleet):
    assert_repeats_hit(fleet, 1000)


def test_each_salt_has_its_own_hits(fleet):
    assert_repeats_hit(fleet, 2000, cache_salt="one")
    assert_repeats_hit(fleet, 2000, cache_salt="two")


def test_without_enable_eagle_the_router_matches_nothing(eagle_flags):
    with dynamo_fleet(*eagle_flags, env={VARIABLE: "eagle-not-advertised"}) as fleet:
        _, repeats = repeat(fleet, 1000)
    assert [rate for _, rate, _ in repeats] == [0] * 8
    assert any(cached for _, _, cached in repeats)  # the caches work; only the router is blind


def test_plain_workers_are_routed_by_plain_keys_from_a_given_socket(small_flags):
    events = '{"publisher": "zmq", "endpoint": "tcp://127.0.0.1:0", "topic": "kv"}'
    with dynamo_fleet(*small_flags, "--kv-events-config", events, workers=1) as fleet:
        assert [card["runtime_config"]["enable_eagle"] for card in fleet.cards()] == [False]
        assert_repeats_hit(fleet, 1000)


def test_the_card_describes_the_engine(fleet):
    cards = [card for card in fleet.cards() if card["display_name"] == MODEL_NAME]
    expected = {"enable_eagle": True, "total_kv_blocks": 128, "max_num_seqs": 48, "max_num_batched_tokens": 512}
    expected |= {"context_length": 2048, "data_parallel_start_rank": 0, "data_parallel_size": 1}
    assert [card["kv_cache_block_size"] for card in cards] == [PAGE, PAGE]
    assert [{name: card["runtime_config"][name] for name in expected} for card in cards] == [expected, expected]


@pytest.mark.parametrize("stream", [False, True])
def test_the_frontend_holds_requests_to_the_token_budget(fleet, stream):
    body = {"model": MODEL_NAME, "prompt": [1, 2], "max_tokens": 2047, "stream": stream}
    reply = fleet.http.post("/v1/completions", json=body)
    assert (reply.status_code, reply.json()["details"]["limit"]) == (400, 2048)


def test_a_worker_that_disagrees_with_its_peers_refuses_to_start(fleet, small_flags, eagle_flags):
    before = len(fleet.cards())
    workers = {
        "enable_eagle=true, and this one has false": fleet.start_worker(*small_flags),
        "kv_cache_block_size=16, and this one has 8": fleet.start_worker(*eagle_flags, "--page-size", 8),
    }
    for cause, worker in workers.items():
        assert worker.process.wait(600) == 1
        assert cause in worker.log()
        assert "Traceback" not in worker.log()
    assert len(fleet.cards()) == before


def test_every_socket_is_on_loopback(fleet):
    route(fleet, [1, 2, 3])
    roots = [psutil.Process(member.process.pid) for member in (fleet.frontend, *fleet.workers)]
    sockets = [each for root in roots for process in (root, *root.children()) for each in process.net_connections()]
    assert {address.ip for each in sockets for address in (each.laddr, each.raddr) if address} == {"127.0.0.1"}
